//! Behaviour under kills, restarts, power loss, disk faults and load.

mod crash;
mod disk;
mod formats;
#[cfg(target_os = "linux")]
mod full_store;
#[cfg(target_os = "linux")]
mod load;
#[cfg(target_os = "linux")]
mod raw_client;
mod startup;

use crate::support::*;
use std::path::{Path, PathBuf};

/// Reads a test's size from the environment variable `variable`, or returns `default`.
fn read_scale(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |text| text.parse().unwrap())
}

/// Sends SIGTERM, and waits for a clean exit.
async fn terminate(gateway: &mut Gateway) {
    let kill = format!("kill -TERM {}", gateway.process.id().unwrap());
    assert!(tokio::process::Command::new("sh").args(["-c", &kill]).status().await.unwrap().success());
    let exit = tokio::time::timeout(Duration::from_secs(5), gateway.process.wait()).await;
    assert!(exit.expect("the drain took over 5 s").unwrap().success(), "{}", gateway.output());
}

/// The status of `/ready`, or `None` if nothing answers.
async fn get_ready_status(gateway: &Gateway) -> Option<u16> {
    Some(gateway.http("GET", "/ready", &json!({})).send().await.ok()?.status().as_u16())
}

/// The files under `directory`, recursively, sorted by path.
fn list_files(directory: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> = paths.flat_map(|path| if path.is_dir() { list_files(&path) } else { vec![path] }).collect();
    files.sort();
    files
}

fn measure_disk_bytes(gateway: &Gateway) -> u64 {
    list_files(&gateway.data_dir()).iter().filter_map(|path| Some(path.metadata().ok()?.len())).sum()
}

fn list_segments(gateway: &Gateway) -> Vec<PathBuf> {
    let mut files = list_files(&gateway.data_dir().join("journal"));
    files.retain(|path| path.extension().is_some_and(|extension| extension == "log"));
    files
}
