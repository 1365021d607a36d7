//! `haip replay`.

use super::chaos::{read_text, stop_signal};
use super::target::GatewayArgs;
use crate::client::Worker;
use crate::server::TokenRole;
use crate::testkit::recording::{self, Answers, Speed};
use anyhow::{Context, Result};
use std::path::PathBuf;
use std::process::ExitCode;

#[derive(clap::Args)]
pub(super) struct Args {
    /// A file from `haip record`
    file: PathBuf,
    /// The agent's name, which clients pass as `agent`
    #[arg(long, default_value = "replay")]
    name: String,
    /// The playback speed, as a multiple of the recorded speed
    #[arg(long, default_value = "1", value_name = "FACTOR")]
    speed: Speed,
    #[command(flatten)]
    target: GatewayArgs,
}

pub(super) async fn run(args: Args) -> Result<ExitCode> {
    let name = args.file.display();
    let entries = recording::read(&read_text(&args.file)?).with_context(|| format!("in {name}"))?;
    let answers =
        Answers::from_entries(&entries).with_context(|| format!("{name} contains no data frame from an agent"))?;
    drop(entries);
    let worker = Worker::connect(args.target.options(TokenRole::Agent)?, &args.name).await?;
    let stop = stop_signal()?;
    println!("serving the agent {:?}; recorded answers: {}", args.name, answers.count());
    tokio::select! {
        error = recording::replay(worker, &answers, args.speed) => Err(error.into()),
        () = stop => Ok(ExitCode::SUCCESS),
    }
}
