//! Settings from the environment and the TOML file. Each flag is declared once, and gets both from here.
//!
//! A flag overrides `HAIP_<FLAG>`, which overrides the file.

use super::message::describe_usage_error;
use crate::wire::{Channel, ChannelSpec, Channels, Credit, PeerRole};
use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Arg, Command};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// The commands that take all of the gateway's settings from `--config`.
const FULLY_CONFIGURED_COMMANDS: [&str; 3] = ["serve", "config", "token"];
/// The settings that any other command takes from it. Its other flags are its own, whatever their names.
const COMMON_SETTINGS: [&str; 4] = ["data_dir", "jwt_secret", "jwt_issuer", "jwt_audience"];
/// The file's keys that have no corresponding flag.
pub(super) const TABLES: [&str; 2] = ["agents", "channels"];

/// The settings that only the file can contain.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Tables {
    channels: BTreeMap<String, ChannelTable>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ChannelTable {
    sender: Option<PeerRole>,
    frames: Option<u32>,
    bytes: Option<toml::Value>,
}

impl Tables {
    pub fn read(path: Option<&Path>) -> Result<Self> {
        path.map_or_else(|| Ok(Self::default()), read)
    }

    pub fn channels(&self) -> Result<Channels> {
        let mut channels = Channels::default();
        for (name, table) in &self.channels {
            let channel = Channel::intern(name)
                .with_context(|| format!("channel {name:?} must be named with letters, digits, _ or -"))?;
            let default_spec = channels.get(channel).copied();
            ensure!(
                default_spec.is_none() || table.sender.is_none(),
                "the sender of the standard channel {name} is fixed"
            );
            let quota = default_spec.map_or(Credit::new(100, 1 << 20), |spec| spec.quota);
            let bytes =
                table.bytes.as_ref().map(|bytes| parse_size(&format_scalar(bytes)?).map_err(|error| anyhow!(error)));
            let bytes = bytes.transpose().with_context(|| format!("`bytes` of channel {name}"))?;
            let quota = Credit::new(
                table.frames.map_or(quota.frames, i64::from),
                bytes.map_or(Ok(quota.bytes), i64::try_from)?,
            );
            ensure!(quota.is_available(), "the quota of channel {name} must be above zero");
            channels.set(ChannelSpec { channel, sender: default_spec.map_or(table.sender, |spec| spec.sender), quota });
        }
        Ok(channels)
    }
}

/// Gives every flag of the gateway its environment variable, and the file's value as its default.
pub(super) fn with_file_defaults(command: Command) -> Result<Command> {
    let variable = |arg: Arg| {
        let name = arg.get_long().map(|long| format!("HAIP_{}", long.to_uppercase().replace('-', "_")));
        if let Some(name) = name { arg.env(name).hide_env_values(true) } else { arg }
    };
    let with_variables = |subcommand: Command| subcommand.mut_args(variable);
    let mut command = command.mut_subcommand("serve", with_variables).mut_subcommand("config", with_variables);
    let Some(path) = find_config_path(&command) else { return Ok(command) };
    let serve = command.find_subcommand("serve").context("no serve command")?.clone();
    let mut seen = Vec::new();
    for (key, value) in read::<toml::Table>(&path)?.iter().filter(|(key, _)| !TABLES.contains(&key.as_str())) {
        let (id, values) = parse_setting(&serve, key, value).with_context(|| format!("in {}", path.display()))?;
        ensure!(!seen.contains(&id), "in {}: `{key}` is given twice, once with - and once with _", path.display());
        seen.push(id.clone());
        command = with_default(command, &id, &values);
    }
    Ok(command)
}

fn with_default(command: Command, id: &clap::Id, values: &[String]) -> Command {
    let applies = FULLY_CONFIGURED_COMMANDS.contains(&command.get_name()) || COMMON_SETTINGS.contains(&id.as_str());
    let set = |arg: Arg| {
        // The value may be a secret, so `--help` must not show it.
        let takes_value = arg.get_action().takes_values();
        if applies && arg.get_id() == id { arg.default_values(values).hide_default_value(takes_value) } else { arg }
    };
    command.mut_args(set).mut_subcommands(|subcommand| with_default(subcommand, id, values))
}

fn find_config_path(command: &Command) -> Option<PathBuf> {
    let matches = command.clone().ignore_errors(true).try_get_matches().ok()?;
    let innermost = std::iter::successors(Some(&matches), |matches| Some(matches.subcommand()?.1)).last()?;
    innermost.try_get_one::<PathBuf>("config").ok()?.cloned()
}

/// The flag that corresponds to `key`, and its values, which the flag's own parser has accepted.
fn parse_setting(serve: &Command, key: &str, value: &toml::Value) -> Result<(clap::Id, Vec<String>)> {
    let long = key.replace('_', "-");
    let arg = serve.get_arguments().find(|arg| arg.get_long() == Some(&long) && long != "config");
    let arg = arg.with_context(|| format!("unknown key `{key}`"))?;
    let values = match value {
        toml::Value::Array(values) if matches!(arg.get_action(), clap::ArgAction::Append) => {
            values.iter().map(format_scalar).collect()
        }
        value => format_scalar(value).map(|value| vec![value]),
    };
    let values: Vec<String> = values.with_context(|| format!("`{key}`"))?;
    for value in &values {
        let single_flag_command = Command::new("")
            .no_binary_name(true)
            .arg(Arg::new("value").long(&long).value_parser(arg.get_value_parser().clone()));
        single_flag_command
            .try_get_matches_from([format!("--{long}={value}")])
            .map_err(|error| anyhow!(describe_usage_error(&error)))?;
    }
    Ok((arg.get_id().clone(), values))
}

fn format_scalar(value: &toml::Value) -> Result<String> {
    match value {
        toml::Value::String(text) => Ok(text.clone()),
        toml::Value::Integer(_) | toml::Value::Float(_) | toml::Value::Boolean(_) => Ok(value.to_string()),
        other => bail!("expected a string, a number or a boolean, and found: {}", other.type_str()),
    }
}

pub(super) fn read<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    let text =
        std::fs::read_to_string(path).with_context(|| format!("cannot read {} as UTF-8 text", path.display()))?;
    // The library's own rendering quotes the line, which may hold a secret.
    toml::from_str(&text).map_err(|error| {
        let line =
            error.span().and_then(|span| text.get(..span.start)).map_or(0, |before| before.matches('\n').count());
        anyhow!("in {}, line {}: {}", path.display(), line + 1, error.message())
    })
}

/// A size such as `64MiB`, above zero.
pub(super) fn parse_size(text: &str) -> Result<u64, String> {
    let bytes = text.parse::<bytesize::ByteSize>().ok().map(|size| size.as_u64()).filter(|bytes| *bytes > 0);
    bytes.ok_or_else(|| "expected a size above zero, such as 512KiB or 64MiB".into())
}

/// A duration such as `5m`, above zero and up to ten years.
pub(super) fn parse_duration(text: &str) -> Result<std::time::Duration, String> {
    let duration =
        humantime::parse_duration(text).ok().filter(|duration| (1..=315_576_000_000).contains(&duration.as_millis()));
    duration.ok_or_else(|| "expected a duration such as 500ms, 2s or 5m, up to ten years".into())
}
