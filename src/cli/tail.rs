//! `haip tail`.

use super::client::{CliClient, ConnectionArgs};
use super::output::OutputWriter;
use crate::client::{Event, History, Join, Received, Runs};
use crate::server::TokenRole;
use anyhow::Result;
use serde_json::json;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The last millisecond of the year 9999. A sender can write any `ts`, but no later one can be printed.
const MAX_TIMESTAMP_MS: u64 = 253_402_300_799_999;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The conversation's name
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    conversation: String,
    /// The history to show: compact, all, none or after:MESSAGE_ID
    #[arg(long, default_value = "compact")]
    history: History,
    /// Print each frame as a line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: ConnectionArgs,
}

pub(super) async fn run(args: Args) -> Result<ExitCode> {
    let mut output = OutputWriter::new();
    let result = print_frames(args, &mut output).await;
    output.finish_output(result)
}

async fn print_frames(args: Args, output: &mut OutputWriter) -> Result<ExitCode> {
    // Joining would create the conversation, and fix its agent before its own client could choose one.
    let runs = Runs::new(args.connection.target.options(TokenRole::User)?)?;
    if !runs.has_conversation(&args.conversation).await? {
        output
            .write_status(format_args!("this token has no conversation {} yet; waiting for it", args.conversation))?;
        while !runs.has_conversation(&args.conversation).await? {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
    let mut client =
        CliClient::connect(&args.connection, Join::conversation(args.conversation).history(args.history)).await?;
    loop {
        match client.next_event(output).await? {
            Event::Frame(frame) => {
                let line = if args.json { format_json(&frame) } else { format_text(&frame) };
                // In JSON a raw line break is only ever whitespace.
                output.write_text(&(line.replace(['\n', '\r'], " ") + "\n"))?;
            }
            Event::Joined { .. } => output.write_status("live")?,
            Event::Error(fault) => output.write_status(fault)?,
            _ => {}
        }
    }
}

fn format_text(frame: &Received) -> String {
    let time = SystemTime::UNIX_EPOCH + Duration::from_millis(frame.ts.0.min(MAX_TIMESTAMP_MS));
    let (time, run) = (humantime::format_rfc3339_millis(time), frame.run_id.as_deref().unwrap_or("-"));
    let audio = frame.audio.as_ref().map(|audio| format!(" + {} bytes", audio.bytes.len())).unwrap_or_default();
    format!("{time} {run:8.8} {:9} {:13} {}{audio}", frame.channel.name(), frame.kind.name(), frame.payload())
}

fn format_json(frame: &Received) -> String {
    let envelope = json!({
        "id": frame.id,
        "ts": frame.ts.0.to_string(),
        "channel": frame.channel.name(),
        "type": frame.kind.name(),
        "run_id": frame.run_id,
        "thread_id": frame.thread_id,
        "bin_len": frame.audio.as_ref().map(|audio| audio.bytes.len()),
        "history": frame.is_history,
    });
    // The payload is copied unparsed.
    format!("{{\"payload\":{},{}", frame.payload(), &envelope.to_string()[1..])
}
