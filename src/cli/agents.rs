//! The flags and tables that add built-in agents.

use super::config::{self, parse_duration, parse_size};
use crate::agent::{ChatProtocol, HttpAgent, HttpAgentSettings, OpenAi, OpenAiSettings};
use crate::server::{Gateway, Settings};
use crate::wire::MAX_ID_CHARS;
use anyhow::{Context, Result, bail, ensure};
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

/// The name of the agent that the flags configure.
const FLAG_AGENT_NAME: &str = "openai";
const DEFAULT_KEY_VARIABLE: &str = "OPENAI_API_KEY";

/// Reads a key from the environment variable with the given name.
type KeyReader = fn(&str) -> Result<Option<String>>;

#[derive(clap::Args)]
#[group(id = "agent-flags")]
pub(super) struct Args {
    /// Answer with this OpenAI-compatible server, such as http://localhost:11434/v1. Its key is read from
    /// OPENAI_API_KEY
    #[arg(long, value_name = "URL", help_heading = "Model")]
    openai_url: Option<String>,
    /// The name of the model
    #[arg(long, value_name = "NAME", help_heading = "Model")]
    openai_model: Option<String>,
    /// The system prompt
    #[arg(long, value_name = "TEXT", help_heading = "Model")]
    openai_system: Option<String>,
    /// How long the server may send nothing before the run fails [default: 2m]
    #[arg(long, value_name = "TIME", value_parser = parse_duration, help_heading = "Model")]
    openai_stall_timeout: Option<Duration>,
    /// The limit on the history in a request; lower it for a small context [default and maximum: 256KiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, help_heading = "Model")]
    openai_max_history: Option<u64>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ConfigFile {
    agents: BTreeMap<String, AgentTable>,
}

/// `[agents.NAME]`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AgentTable {
    #[serde(default)]
    protocol: Protocol,
    url: String,
    model: Option<String>,
    /// It has no default: `OPENAI_API_KEY` must not be sent to a server that it was not issued for.
    key_env: Option<String>,
    system: Option<String>,
    #[serde(default, deserialize_with = "deserialize_duration")]
    stall_timeout: Option<Duration>,
    #[serde(default, deserialize_with = "deserialize_size")]
    max_history: Option<u64>,
    options: Option<serde_json::Map<String, serde_json::Value>>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Protocol {
    #[default]
    #[serde(rename = "openai")]
    OpenAi,
    AiSdk,
    AgUi,
}

enum ConfiguredAgent {
    Model(OpenAi),
    Http(HttpAgent),
}

impl Args {
    /// The default agent, unless `--default-agent` names one.
    pub fn default_agent(&self) -> String {
        if self.openai_url.is_some() { FLAG_AGENT_NAME.into() } else { Settings::default().default_agent }
    }

    pub fn add_to(&self, mut gateway: Gateway, config: Option<&Path>) -> Result<Gateway> {
        for (name, agent) in self.build_agents(config, |variable| read_key(variable).map(Some))? {
            gateway = match agent {
                ConfiguredAgent::Model(agent) => gateway.agent(name, agent),
                ConfiguredAgent::Http(agent) => gateway.agent(name, agent),
            };
        }
        Ok(gateway)
    }

    /// Reports the errors of [`add_to`](Self::add_to), except a missing key: only the service's environment may have it.
    pub fn check(&self, config: Option<&Path>) -> Result<()> {
        self.build_agents(config, |_| Ok(None)).map(drop)
    }

    fn build_agents(&self, config: Option<&Path>, key_reader: KeyReader) -> Result<Vec<(String, ConfiguredAgent)>> {
        let mut tables = config.map(config::read::<ConfigFile>).transpose()?.unwrap_or_default().agents;
        if let Some(table) = self.build_flag_table()? {
            let replaced = tables.insert(FLAG_AGENT_NAME.into(), table);
            ensure!(
                replaced.is_none(),
                "--openai-url and [agents.{FLAG_AGENT_NAME}] configure the same agent; remove one"
            );
        }
        let mut agents = Vec::new();
        for (name, table) in tables {
            let is_valid_name = (1..=MAX_ID_CHARS).contains(&name.chars().count());
            ensure!(is_valid_name, "the agent name {name:?} must have 1 to {MAX_ID_CHARS} characters");
            let agent = table.into_agent(key_reader).with_context(|| format!("agent {name:?}"))?;
            agents.push((name, agent));
        }
        Ok(agents)
    }

    fn build_flag_table(&self) -> Result<Option<AgentTable>> {
        let Some(url) = self.openai_url.clone() else {
            let has_model_flags = self.openai_model.is_some() || self.openai_system.is_some();
            let has_limit_flags = self.openai_stall_timeout.is_some() || self.openai_max_history.is_some();
            ensure!(!has_model_flags && !has_limit_flags, "the --openai-* flags require --openai-url");
            return Ok(None);
        };
        let has_key = std::env::var_os(DEFAULT_KEY_VARIABLE).is_some_and(|key| !key.is_empty());
        Ok(Some(AgentTable {
            protocol: Protocol::OpenAi,
            url,
            model: Some(self.openai_model.clone().context("--openai-url requires --openai-model")?),
            key_env: has_key.then(|| DEFAULT_KEY_VARIABLE.into()),
            system: self.openai_system.clone(),
            stall_timeout: self.openai_stall_timeout,
            max_history: self.openai_max_history,
            options: None,
        }))
    }
}

impl AgentTable {
    fn into_agent(self, key_reader: KeyReader) -> Result<ConfiguredAgent> {
        let key = self.key_env.as_deref().map_or(Ok(None), key_reader)?;
        match self.protocol {
            Protocol::OpenAi => self.into_model_agent(key).map(ConfiguredAgent::Model),
            Protocol::AiSdk => self.into_http_agent(ChatProtocol::AiSdk, key).map(ConfiguredAgent::Http),
            Protocol::AgUi => self.into_http_agent(ChatProtocol::AgUi, key).map(ConfiguredAgent::Http),
        }
    }

    fn into_http_agent(self, protocol: ChatProtocol, key: Option<String>) -> Result<HttpAgent> {
        let model_keys = [
            ("model", self.model.is_some()),
            ("system", self.system.is_some()),
            ("max_history", self.max_history.is_some()),
            ("options", self.options.is_some()),
        ];
        for (name, is_set) in model_keys {
            ensure!(!is_set, "`{name}` applies only to `protocol = \"openai\"`; an {protocol} route chooses its own");
        }
        let defaults = HttpAgentSettings::new(protocol, self.url);
        let stall_timeout = self.stall_timeout.unwrap_or(defaults.stall_timeout);
        Ok(HttpAgent::new(HttpAgentSettings { key, stall_timeout, ..defaults })?)
    }

    fn into_model_agent(self, key: Option<String>) -> Result<OpenAi> {
        let model = self.model.context("missing field `model`; for a chat route, set `protocol` to ai-sdk or ag-ui")?;
        let defaults = OpenAiSettings::new(self.url, model);
        Ok(OpenAi::new(OpenAiSettings {
            key,
            system: self.system,
            stall_timeout: self.stall_timeout.unwrap_or(defaults.stall_timeout),
            max_history: self.max_history.map_or(Ok(defaults.max_history), usize::try_from)?,
            options: self.options.unwrap_or_default(),
            ..defaults
        })?)
    }
}

fn read_key(variable: &str) -> Result<String> {
    // A value that is not a variable name is not quoted in the error, since it is probably the key itself.
    let is_variable_name = variable.bytes().all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_'));
    match std::env::var(variable) {
        Ok(key) if !key.trim().is_empty() => Ok(key.trim().into()),
        _ if is_variable_name => bail!("`key_env` is {variable}, and that environment variable is unset or empty"),
        _ => bail!("`key_env` must name an environment variable that contains the key"),
    }
}

fn deserialize_duration<'de, D: Deserializer<'de>>(value: D) -> Result<Option<Duration>, D::Error> {
    parse_duration(&String::deserialize(value)?).map(Some).map_err(D::Error::custom)
}

fn deserialize_size<'de, D: Deserializer<'de>>(value: D) -> Result<Option<u64>, D::Error> {
    parse_size(&String::deserialize(value)?).map(Some).map_err(D::Error::custom)
}
