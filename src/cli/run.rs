//! `haip run`.

use super::client::ConversationArgs;
use super::output::{EXIT_INTERRUPTED, OutputWriter};
use super::target::GatewayArgs;
use crate::client::{RunEventKind, RunUpdate, Runs};
use crate::server::TokenRole;
use crate::wire::new_id;
use anyhow::{Context, Result, bail, ensure};
use std::process::ExitCode;
use tokio::signal::unix::{SignalKind, signal};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The prompt
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    prompt: String,
    #[command(flatten)]
    conversation_args: ConversationArgs,
    /// Print each event as a line of JSON, not the answer's text
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: GatewayArgs,
}

pub(super) async fn run(args: Args) -> Result<ExitCode> {
    let mut output = OutputWriter::new();
    let result = execute_run(args, &mut output).await;
    output.finish_output(result)
}

async fn execute_run(args: Args, output: &mut OutputWriter) -> Result<ExitCode> {
    let runs = Runs::new(args.target.options(TokenRole::User)?)?;
    let conversation =
        args.conversation_args.conversation.or_else(|| args.target.shared_conversation()).unwrap_or_else(new_id);
    let mut interrupts = signal(SignalKind::interrupt())?;
    let mut start = std::pin::pin!(runs.start(&conversation, args.conversation_args.agent.as_deref(), &args.prompt));
    let started = tokio::select! {
        run_id = &mut start => Some(run_id?),
        _ = interrupts.recv() => None,
    };
    if let Some(run_id) = &started {
        tokio::select! {
            outcome = print_events(&runs, run_id, args.json, output) => return outcome.map(|()| ExitCode::SUCCESS),
            _ = interrupts.recv() => {}
        }
    }
    // A run that is still being started must be cancelled too, and for that its id is needed.
    let cancel = async { runs.cancel(&if let Some(run_id) = started { run_id } else { start.await? }).await };
    tokio::select! {
        cancelled = cancel => match cancelled.context("the run may still be active, since the cancel failed")? {
            true => output.write_status("cancelled")?,
            false => output.write_status("the run had ended")?,
        },
        _ = interrupts.recv() => output.write_status("the run may still be active")?,
    }
    Ok(EXIT_INTERRUPTED.into())
}

async fn print_events(runs: &Runs, run_id: &str, as_json: bool, output: &mut OutputWriter) -> Result<()> {
    let (mut events, mut is_disconnected, mut has_text) = (runs.follow(run_id, 0), false, false);
    while let Some(update) = events.next().await? {
        let event = match update {
            RunUpdate::Event(event) => event,
            RunUpdate::Reconnecting(cause) => {
                if !std::mem::replace(&mut is_disconnected, true) {
                    output.write_status(format_args!("reconnecting: {cause}"))?;
                }
                continue;
            }
        };
        if std::mem::take(&mut is_disconnected) {
            output.write_status("reconnected")?;
        }
        let text = if as_json { format!("{}\n", event.data).into() } else { event.text() };
        has_text |= !text.is_empty();
        output.write_text(&text)?;
        match &event.kind {
            RunEventKind::Activity { .. } => {}
            RunEventKind::Result { outcome, summary } => {
                output.write_text(if has_text { "" } else { summary })?;
                ensure!(matches!(outcome.as_str(), "OK" | ""), "the run ended as {outcome}");
            }
            RunEventKind::Cancelled(reason) => bail!("{reason}"),
            RunEventKind::Error(fault) => bail!("the run failed: {fault}"),
        }
    }
    Ok(())
}
