//! The workloads, and the function that runs one.

use super::harness::{Deployment, Harness};
use super::{Payload, Report, Streams, cancel, join, streams};
use anyhow::{Result, anyhow};
use std::time::Duration;

/// A kind of load.
pub enum Workload {
    /// Agents stream to their clients.
    Streams(Streams),
    /// Each client starts runs, and cancels each once it has `after` parts.
    Cancel { conversations: usize, after: u64, rate: f64, duration: Duration, payload: Payload },
    /// Clients join a conversation of `parts` parts, one at a time.
    Join { parts: u64, joins: u64, payload: Payload },
    /// Clients connect, each to a new conversation, and get one part.
    Connect { connections: usize, concurrency: usize },
}

/// Runs the load until it is done or `interrupt` completes, and then deletes the conversations that it created.
pub async fn run(workload: &Workload, deployment: Deployment, interrupt: impl Future) -> Result<Report> {
    let mut harness = Harness::new(deployment).await?;
    let load = async {
        match workload {
            Workload::Streams(streams) => streams.run(&mut harness).await,
            Workload::Cancel { conversations, after, rate, duration, payload } => {
                cancel::run(&mut harness, *conversations, *after, *rate, *duration, payload).await
            }
            Workload::Join { parts, joins, payload } => join::run(&mut harness, *parts, *joins, payload).await,
            Workload::Connect { connections, concurrency } => {
                streams::connect(&mut harness, *connections, *concurrency).await
            }
        }
    };
    let measurement = tokio::select! {
        measurement = load => measurement,
        _ = interrupt => Err(anyhow!("interrupted")),
    };
    let statistics = harness.statistics.clone();
    let undeleted_count = harness.clean_up().await;
    measurement.map(|(unit, elapsed)| Report { undeleted_count, ..statistics.report(unit, elapsed) })
}
