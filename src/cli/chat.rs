//! `haip chat`.

use super::client::{CliClient, ConnectionArgs, ConversationArgs};
use super::output::{EXIT_INTERRUPTED, OutputWriter};
use crate::client::{Error, Event, History, Join, Received};
use crate::wire::{Channel, Kind};
use anyhow::{Context, Result, bail, ensure};
use std::io::IsTerminal;
use std::process::ExitCode;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader, Stdin};
use tokio::signal::unix::{Signal, SignalKind, signal};

/// The default of `--max-conversation-size`, which bounds any message.
const MAX_MESSAGE_BYTES: usize = 64 << 20;
const PROMPT: &str = "> ";

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    conversation_args: ConversationArgs,
    /// Send all of the input as one message, not each line as one
    #[arg(long)]
    whole: bool,
    #[command(flatten)]
    connection: ConnectionArgs,
}

pub(super) async fn run(args: Args) -> Result<ExitCode> {
    let mut output = OutputWriter::new();
    let result = async {
        let is_interactive = output.is_terminal && std::io::stdin().is_terminal();
        let join =
            Join::from(args.conversation_args).history(if is_interactive { History::Compact } else { History::None });
        let client = CliClient::connect(&args.connection, join).await?;
        let input = Input { reader: BufReader::new(tokio::io::stdin()), buffer: Vec::new(), is_whole: args.whole };
        let interrupts = signal(SignalKind::interrupt())?;
        Chat { client, output: &mut output, interrupts, is_interactive }.run(input).await
    }
    .await;
    output.finish_output(result)
}

struct Chat<'a> {
    client: CliClient,
    output: &'a mut OutputWriter,
    interrupts: Signal,
    is_interactive: bool,
}

enum Outcome {
    Answered,
    Cancelled,
    Failed(String),
    /// The user pressed Ctrl-C again before the cancel took effect.
    Abandoned,
}

impl Chat<'_> {
    async fn run(mut self, mut input: Input) -> Result<ExitCode> {
        let (mut has_joined, mut needs_prompt) = (false, false);
        let code = loop {
            if std::mem::take(&mut needs_prompt) && self.is_interactive {
                self.output.end_line()?;
                self.output.write_text(PROMPT)?;
            }
            let message = tokio::select! {
                _ = self.interrupts.recv() => break EXIT_INTERRUPTED.into(),
                message = input.read_message(), if has_joined => message?,
                event = self.client.next_event(self.output) => {
                    let event = event?;
                    needs_prompt = self.handle_idle_event(&event, has_joined)? && (has_joined || is_joined(&event));
                    has_joined |= is_joined(&event);
                    continue;
                }
            };
            let Some(message) = message else { break ExitCode::SUCCESS };
            let text = if input.is_whole { &message } else { message.lines().next().unwrap_or_default() };
            self.output.record_enter();
            match if text.is_empty() { Outcome::Answered } else { self.send_prompt(text).await? } {
                // Each answer ends as its line did, so that the output of `echo` equals the input.
                Outcome::Answered if !self.output.is_terminal => self.output.write_text(&message[text.len()..])?,
                Outcome::Answered => self.output.end_line()?,
                Outcome::Cancelled if self.is_interactive => self.output.write_status("cancelled")?,
                Outcome::Failed(cause) if self.is_interactive => self.output.write_status(cause)?,
                Outcome::Failed(cause) => bail!(cause),
                Outcome::Cancelled | Outcome::Abandoned => break EXIT_INTERRUPTED.into(),
            }
            needs_prompt = true;
        };
        self.client.inner.close().await;
        Ok(code)
    }

    /// Prints history and other devices' messages. Returns whether the prompt must be printed again.
    fn handle_idle_event(&mut self, event: &Event, has_joined: bool) -> Result<bool> {
        match event {
            Event::Error(fault) => self.output.write_status(fault)?,
            _ if !self.is_interactive => {}
            Event::Connected(capabilities) if !has_joined => {
                if let (Some(conversation), Some(agent)) = (&capabilities.conversation, &capabilities.agent) {
                    let keys = "Ctrl-C stops an answer, Ctrl-D leaves";
                    self.output
                        .write_status(format_args!("conversation {} with {}; {keys}", conversation.name, agent.name))?;
                }
            }
            Event::Frame(frame) => {
                self.print_frame(frame)?;
                return Ok(frame.kind == Kind::MessageEnd && frame.channel == Channel::AGENT);
            }
            _ => {}
        }
        Ok(!matches!(event, Event::Reconnecting { .. }))
    }

    fn print_frame(&mut self, frame: &Received) -> Result<()> {
        if frame.kind == Kind::MessageStart {
            self.output.end_line()?;
            self.output.write_text(if frame.channel == Channel::USER { PROMPT } else { "" })?;
        }
        self.output.write_text(&frame.text())?;
        if frame.kind == Kind::ToolCall {
            self.output.write_status(format_args!("tool call {}", frame.payload()))?;
        }
        Ok(())
    }

    async fn send_prompt(&mut self, prompt: &str) -> Result<Outcome> {
        let sender = self.client.inner.sender();
        let (run, mut stored) = sender.ask(prompt).await?;
        let (mut is_stored, mut is_cancelling, mut rejection) = (false, false, None);
        let failure = loop {
            let event = tokio::select! {
                event = self.client.next_event(self.output) => event?,
                outcome = &mut stored, if !is_stored => match outcome {
                    Ok(()) => { is_stored = true; continue }
                    Err(error) => break error.to_string(),
                },
                _ = self.interrupts.recv() => {
                    if std::mem::replace(&mut is_cancelling, true) {
                        return Ok(Outcome::Abandoned);
                    }
                    sender.cancel(&run, None).await?;
                    if !self.client.is_connected() {
                        self.output.write_status("the answer stops once the gateway is back; Ctrl-C again leaves")?;
                    }
                    continue;
                }
            };
            let frame = match event {
                Event::Frame(frame) => frame,
                Event::HistoryLost => break "the answer was lost".into(),
                Event::Error(fault) if is_stored => {
                    self.output.write_status(fault)?;
                    continue;
                }
                // The receipt reports a rejection, unless the cancel that follows it arrives first.
                Event::Error(fault) => {
                    rejection.get_or_insert(Error::from(fault));
                    continue;
                }
                _ => continue,
            };
            // An agent need not know about runs.
            let is_runless = frame.run_id.is_none() && frame.channel == Channel::AGENT;
            if self.is_interactive || is_runless || frame.is_in(&run) && frame.channel != Channel::USER {
                self.print_frame(&frame)?;
            }
            match frame.ending().filter(|_| frame.is_in(&run)) {
                Some(Ok(status)) if status == "CANCELLED" && is_cancelling => return Ok(Outcome::Cancelled),
                Some(Ok(status)) if status == "OK" && is_cancelling && !self.is_interactive => {
                    return Ok(Outcome::Cancelled);
                }
                Some(Ok(status)) if status == "OK" => return Ok(Outcome::Answered),
                Some(Ok(status)) => {
                    let rejection = rejection.filter(|_| !is_stored).map(|error| error.to_string());
                    return Ok(Outcome::Failed(rejection.unwrap_or_else(|| format!("the answer ended as {status}"))));
                }
                Some(Err(fault)) => return Ok(Outcome::Failed(format!("the answer failed: {fault}"))),
                None if is_runless && frame.kind == Kind::MessageEnd => {
                    _ = sender.finish_run(&run, Ok(())).await?.await;
                    return Ok(Outcome::Answered);
                }
                None => {}
            }
        };
        // The run would otherwise stay open, and count against the conversation's limit.
        _ = sender.cancel(&run, None).await?.await;
        Ok(Outcome::Failed(failure))
    }
}

fn is_joined(event: &Event) -> bool {
    matches!(event, Event::Joined { .. })
}

struct Input {
    reader: BufReader<Stdin>,
    /// The partial next message, which survives a cancelled read.
    buffer: Vec<u8>,
    is_whole: bool,
}

impl Input {
    /// The next message with its line ending, or `None` at the end of the input.
    async fn read_message(&mut self) -> Result<Option<String>> {
        loop {
            let remaining_bytes = (MAX_MESSAGE_BYTES + 1 - self.buffer.len()) as u64;
            let mut reader = (&mut self.reader).take(remaining_bytes);
            let count = reader.read_until(b'\n', &mut self.buffer).await.context("cannot read the input")?;
            ensure!(self.buffer.len() <= MAX_MESSAGE_BYTES, "a message exceeds the limit of 64 MiB");
            if count == 0 || !self.is_whole {
                let message = String::from_utf8(std::mem::take(&mut self.buffer)).context("the input is not UTF-8")?;
                return Ok(Some(message).filter(|message| !message.is_empty()));
            }
        }
    }
}
