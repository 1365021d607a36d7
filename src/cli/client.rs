//! A client for a command: it reports the connection's state, and fails if reconnecting times out.

use super::config::parse_duration;
use super::output::OutputWriter;
use super::target::GatewayArgs;
use crate::client::{Client, Error, Event, Join};
use crate::server::TokenRole;
use anyhow::{Result, bail};
use std::time::{Duration, Instant};

/// The flags of a command that joins a conversation.
#[derive(clap::Args)]
pub(super) struct ConnectionArgs {
    /// Fail when the gateway has been unreachable for this long
    #[arg(long, default_value = "5m", value_parser = parse_duration, value_name = "DURATION")]
    reconnect_for: Duration,
    #[command(flatten)]
    pub target: GatewayArgs,
}

/// The flags that choose a conversation and its agent.
#[derive(clap::Args)]
pub(super) struct ConversationArgs {
    /// The conversation to continue [default: a new one]
    #[arg(long, short, value_name = "NAME")]
    pub conversation: Option<String>,
    /// The conversation's agent [default: the one that it has, or else the gateway's]
    #[arg(long, short, value_name = "NAME")]
    pub agent: Option<String>,
}

impl From<ConversationArgs> for Join {
    fn from(ConversationArgs { conversation, agent }: ConversationArgs) -> Self {
        Self { conversation, agent, ..Self::default() }
    }
}

pub(super) struct CliClient {
    pub inner: Client,
    reconnect_for: Duration,
    disconnected_since: Option<Instant>,
    has_connected: bool,
}

impl CliClient {
    pub async fn connect(connection: &ConnectionArgs, join: Join) -> Result<Self> {
        let mut options = connection.target.options(TokenRole::User)?;
        options.runs_tools = false;
        let client = Client::connect(options, join).await?;
        Ok(Self {
            inner: client,
            reconnect_for: connection.reconnect_for,
            disconnected_since: None,
            has_connected: false,
        })
    }

    /// The client's next event, after printing any status line for it. It is cancel-safe.
    pub async fn next_event(&mut self, output: &mut OutputWriter) -> Result<Event> {
        let event = self.inner.next_event().await?;
        match &event {
            // Token renewal is not worth reporting.
            Event::Reconnecting { cause: Error::TokenExpired, .. } if self.disconnected_since.is_none() => {}
            Event::Reconnecting { cause, .. } => match self.disconnected_since {
                Some(since) if since.elapsed() >= self.reconnect_for => {
                    bail!("gave up after {}: {cause}", humantime::format_duration(self.reconnect_for))
                }
                Some(_) => {}
                None => {
                    self.disconnected_since = Some(Instant::now());
                    output.write_status(format_args!("reconnecting: {cause}"))?;
                }
            },
            Event::Connected(capabilities) => {
                if self.disconnected_since.take().is_some() {
                    output.write_status("reconnected")?;
                }
                let is_first = !std::mem::replace(&mut self.has_connected, true);
                if let Some(agent) = capabilities.agent.as_ref().filter(|agent| is_first && !agent.connected) {
                    output.write_status(format_args!("the agent {} is not connected", agent.name))?;
                }
            }
            Event::HistoryLost => output.write_status("the gateway no longer has all of the conversation")?,
            Event::Frame(_) | Event::Joined { .. } | Event::Error(_) => {}
        }
        Ok(event)
    }

    /// Whether the client has a socket, according to its events so far.
    pub fn is_connected(&self) -> bool {
        self.disconnected_since.is_none()
    }
}
