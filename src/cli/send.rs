//! `haip send`.

use super::client::{CliClient, ConnectionArgs, ConversationArgs};
use super::config::parse_duration;
use super::output::{EXIT_INTERRUPTED, OutputWriter};
use crate::client::{Event, History, Join, Sender};
use crate::wire::{Channel, Kind, new_id};
use anyhow::{Context, Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressStyle};
use std::fs::{self, Metadata, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;
use tempfile::TempPath;
use tokio::io::AsyncReadExt;
use tokio::signal::unix::{SignalKind, signal};

const READ_BYTES: usize = 256 << 10;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The recording to send, such as a WAV, Opus, WebM or MP3 file
    #[arg(long, value_name = "FILE")]
    audio: PathBuf,
    /// The output file for the agent's audio. It appears only when complete
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// The recording's MIME type [default: by its extension]
    #[arg(long, value_name = "TYPE")]
    mime: Option<String>,
    /// Fail when the gateway is connected but nothing has arrived for this long
    #[arg(long, default_value = "1m", value_parser = parse_duration, value_name = "DURATION")]
    timeout: Duration,
    #[command(flatten)]
    conversation_args: ConversationArgs,
    #[command(flatten)]
    connection: ConnectionArgs,
}

pub(super) async fn run(args: Args) -> Result<ExitCode> {
    let (mut output, mut interrupts, mut terminations) =
        (OutputWriter::new(), signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    // Dropping the exchange removes the unfinished file, which a signal's default action would not.
    let result = tokio::select! {
        result = exchange_audio(args, &mut output) => result.map(|()| ExitCode::SUCCESS),
        _ = interrupts.recv() => Ok(EXIT_INTERRUPTED.into()),
        _ = terminations.recv() => Err(anyhow!("terminated")),
    };
    output.finish_output(result)
}

async fn exchange_audio(args: Args, output: &mut OutputWriter) -> Result<()> {
    let describe_read_error = || format!("cannot read {}", args.audio.display());
    let describe_write_error = || format!("cannot write {}", args.out.display());
    let recording = tokio::fs::File::open(&args.audio).await.with_context(describe_read_error)?;
    let metadata = recording.metadata().await.with_context(describe_read_error)?;
    let mut output_file = OutputFile::create(&args.out, &metadata).with_context(describe_write_error)?;
    let mut client =
        CliClient::connect(&args.connection, Join::from(args.conversation_args).history(History::None)).await?;
    let style = ProgressStyle::with_template("{wide_bar} {bytes} received of {total_bytes}, {bytes_per_sec}")?;
    output.progress_bar = ProgressBar::new(metadata.len()).with_style(style);

    let mime = args.mime.as_deref().unwrap_or_else(|| guess_mime_type(&args.audio));
    let sender = client.inner.sender();
    let sending = async {
        upload_recording(recording, mime, sender).await.context(format!("cannot send {}", args.audio.display()))
    };
    let (sent, received) = tokio::try_join!(sending, async {
        let mut received = 0;
        while let Some(audio) = receive_audio(&mut client, output, args.timeout).await? {
            output_file.file.write_all(&audio).with_context(describe_write_error)?;
            received += audio.len() as u64;
            output.progress_bar.set_position(received);
        }
        ensure!(received > 0, "the agent answered with no audio");
        Ok(received)
    })?;
    output_file.finish().with_context(describe_write_error)?;
    client.inner.close().await;
    output.progress_bar.finish_and_clear();
    Ok(output.write_status(format_args!(
        "sent {}, wrote {} to {}",
        ByteSize(sent),
        ByteSize(received),
        args.out.display()
    ))?)
}

/// Returns the bytes sent, once all are stored.
async fn upload_recording(mut recording: tokio::fs::File, mime: &str, sender: Sender) -> Result<u64> {
    let (id, mut buffer, mut sent) = (new_id(), vec![0; READ_BYTES], 0);
    while let count @ 1.. = recording.read(&mut buffer).await? {
        sender.send_audio(&id, mime, &buffer[..count], None).await?;
        sent += count as u64;
    }
    ensure!(sent > 0, "it is empty");
    sender.end_audio(&id, None).await?.await?;
    Ok(sent)
}

/// The next chunk of the agent's audio, or `None` at its end. Prints the agent's text meanwhile.
async fn receive_audio(
    client: &mut CliClient,
    output: &mut OutputWriter,
    timeout: Duration,
) -> Result<Option<Vec<u8>>> {
    loop {
        let Ok(event) = tokio::time::timeout(timeout, client.next_event(output)).await else {
            ensure!(!client.is_connected(), "nothing came from the agent for {}", humantime::format_duration(timeout));
            continue;
        };
        match event? {
            Event::Frame(received) if received.is_history || received.channel == Channel::USER => {}
            Event::Frame(received) => match (received.ending(), received.kind, received.channel) {
                (Some(Err(fault)), ..) => bail!("the answer failed: {fault}"),
                (Some(Ok(status)), ..) if status != "OK" => bail!("the answer ended as {status}"),
                (Some(Ok(_)), ..) | (_, Kind::MessageEnd, Channel::AUDIO_OUT) => return Ok(None),
                (_, Kind::AudioChunk, _) => return Ok(received.frame.audio.map(|audio| audio.bytes.into_owned())),
                _ => output.write_text(&received.text())?,
            },
            Event::Joined { is_rejoin: true } => bail!("the session was lost, and audio with it"),
            Event::Error(fault) => bail!(fault),
            _ => {}
        }
    }
}

fn guess_mime_type(path: &Path) -> &'static str {
    match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
        Some("wav") => "audio/wav",
        Some("opus") => "audio/ogg; codecs=opus",
        Some("ogg" | "oga") => "audio/ogg",
        Some("webm" | "weba") => "audio/webm",
        Some("mp3") => "audio/mpeg",
        Some("m4a") => "audio/mp4",
        Some("flac") => "audio/flac",
        _ => "application/octet-stream",
    }
}

/// A temporary file that is renamed to its final path when complete.
struct OutputFile {
    file: fs::File,
    /// A device or a pipe is written directly.
    rename: Option<(TempPath, PathBuf)>,
}

impl OutputFile {
    fn create(path: &Path, input: &Metadata) -> Result<Self> {
        let mut mode = 0o666;
        if let Ok(existing) = fs::metadata(path) {
            ensure!((existing.dev(), existing.ino()) != (input.dev(), input.ino()), "it is the recording itself");
            if !existing.is_file() {
                return Ok(Self { file: fs::File::options().write(true).open(path)?, rename: None });
            }
            mode = existing.mode();
        }
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let directory = fs::canonicalize(path.parent().context("it is not a file path")?)?;
        let mut builder = tempfile::Builder::new();
        builder.prefix(".haip-").suffix(".part").permissions(Permissions::from_mode(mode));
        let (file, temporary) = builder.tempfile_in(directory)?.into_parts();
        Ok(Self { file, rename: Some((temporary, path)) })
    }

    fn finish(self) -> Result<()> {
        if let Some((temporary, path)) = self.rename {
            self.file.sync_all()?;
            temporary.persist(path)?;
        }
        Ok(())
    }
}
