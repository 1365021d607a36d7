//! `haip record`.

use super::chaos::ProxyArgs;
use crate::testkit::recording::Recorder;
use anyhow::{Context, Result};
use std::fs::{self, OpenOptions};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

#[derive(clap::Args)]
#[command(after_help = "Point a client or a worker at --listen, use it, then press Ctrl-C.")]
pub(super) struct Args {
    /// The JSON Lines file to write, which must not exist yet
    file: PathBuf,
    #[command(flatten)]
    proxy: ProxyArgs,
}

pub(super) async fn run(args: Args) -> Result<ExitCode> {
    let name = args.file.display();
    // Only its owner may read it: it contains conversations.
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&args.file);
    let recorder = Arc::new(Recorder::new(file.with_context(|| format!("cannot create {name}"))?));
    let served = tokio::select! {
        served = args.proxy.serve(recorder.clone(), format!("recording to {name}"), async {}) => served,
        () = recorder.wait_for_failure() => Ok(()),
    };
    let served = served.and(recorder.finish().with_context(|| format!("cannot write {name}")));
    let frames = recorder.frame_count();
    if frames == 0 {
        // An empty file would make the next attempt fail, since a recording is never overwritten.
        fs::remove_file(&args.file).with_context(|| format!("cannot remove the empty {name}"))?;
    }
    served?;
    anyhow::ensure!(frames > 0, "no frame passed, so nothing was saved");
    println!("saved {frames} frames in {name}");
    Ok(ExitCode::SUCCESS)
}
