//! `haip conversations`.

use super::output::OutputWriter;
use super::target::GatewayArgs;
use crate::client::{ConversationInfo, Conversations};
use crate::server::TokenRole;
use crate::wire::Role;
use anyhow::Result;
use serde_json::json;
use std::process::ExitCode;

/// The largest page that the gateway returns.
const MAX_PAGE_SIZE: u32 = 1000;

#[derive(clap::Subcommand)]
pub(super) enum Subcommand {
    /// List conversations, the most recently active first
    List {
        /// The most conversations to list [default: all]
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
        limit: Option<u32>,
        #[command(flatten)]
        common: CommonArgs,
    },
    /// Print a conversation's messages
    Show {
        /// The conversation's name
        name: String,
        #[command(flatten)]
        common: CommonArgs,
    },
    /// Delete a conversation
    Delete {
        /// The conversation's name
        name: String,
        #[command(flatten)]
        common: CommonArgs,
    },
}

#[derive(clap::Args)]
pub(super) struct CommonArgs {
    /// Act for this user. A --token then needs the role `service`
    #[arg(long, value_name = "SUB")]
    subject: Option<String>,
    /// Act on this shared conversation. A --token then needs the role `service`
    #[arg(long, value_name = "NAME")]
    shared: Option<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: GatewayArgs,
}

impl CommonArgs {
    fn create_client(&self) -> Result<Conversations> {
        let role = if self.subject.is_some() || self.shared.is_some() { TokenRole::Service } else { TokenRole::User };
        let mut client = Conversations::new(self.target.options(role)?)?;
        if let Some(subject) = &self.subject {
            client = client.for_subject(subject);
        }
        if let Some(name) = &self.shared {
            client = client.for_shared(name);
        }
        Ok(client)
    }
}

pub(super) async fn run(subcommand: Subcommand) -> Result<ExitCode> {
    let mut output = OutputWriter::new();
    let result = execute_subcommand(subcommand).await.and_then(|text| Ok(output.write_text(&text)?));
    output.finish_output(result.map(|()| ExitCode::SUCCESS))
}

/// Returns the text to print.
async fn execute_subcommand(subcommand: Subcommand) -> Result<String> {
    match subcommand {
        Subcommand::List { limit, common } => {
            let conversations = list_conversations(&common.create_client()?, limit.unwrap_or(u32::MAX)).await?;
            if common.json {
                return Ok(format!("{}\n", json!({"conversations": conversations})));
            }
            Ok(conversations.iter().map(format_row).collect())
        }
        Subcommand::Show { name, common } => {
            let transcript = common.create_client()?.get(&name).await?;
            if common.json {
                return Ok(format!("{}\n", serde_json::to_string(&transcript)?));
            }
            let lines = transcript.messages.iter().map(|message| {
                format!("{}: {}\n", if message.role == Role::User { "user" } else { "assistant" }, message.text)
            });
            Ok(lines.collect())
        }
        Subcommand::Delete { name, common } => {
            common.create_client()?.delete(&name).await?;
            Ok(if common.json { format!("{}\n", json!({"deleted": name})) } else { String::new() })
        }
    }
}

async fn list_conversations(client: &Conversations, limit: u32) -> Result<Vec<ConversationInfo>> {
    let (mut conversations, mut cursor) = (Vec::new(), None::<String>);
    loop {
        let page_size = limit.saturating_sub(conversations.len() as u32).min(MAX_PAGE_SIZE);
        let page = client.list(Some(page_size), cursor.as_deref()).await?;
        conversations.extend(page.conversations);
        cursor = page.next_cursor;
        if cursor.is_none() || conversations.len() >= limit as usize {
            return Ok(conversations);
        }
    }
}

/// One line of tab-separated fields, whatever characters they contain.
fn format_row(conversation: &ConversationInfo) -> String {
    let ConversationInfo { name, agent, updated_at, preview, active_run } = conversation;
    let state = if active_run.is_some() { "running" } else { "idle" };
    let fields = [name.as_str(), agent, updated_at, state, preview].map(|field| field.replace(char::is_control, " "));
    format!("{}\n", fields.join("\t"))
}
