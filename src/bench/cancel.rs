//! The time from a client's cancel to the run's terminal frame at that client, while the agent is still streaming.

use super::harness::{Harness, Measurement, Participants, REQUEST_CONCURRENCY};
use super::payload::{PartHeader, Payload};
use super::statistics::Statistics;
use super::stream_tracker::PartSender;
use super::streams::next_frame;
use crate::client::{Client, Conversation};
use crate::wire::Kind;
use anyhow::Result;
use std::sync::Arc;
use std::time::Duration;
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval_at};

pub(super) async fn run(
    harness: &mut Harness,
    conversations: usize,
    after: u64,
    rate: f64,
    duration: Duration,
    payload: &Payload,
) -> Measurement {
    let all_participants = harness.open(conversations, 1, REQUEST_CONCURRENCY).await?;
    let (start, mut tasks) = (Instant::now(), JoinSet::new());
    for Participants { agent, mut clients } in all_participants {
        harness.spawn(stream_until_cancelled(agent, payload.clone(), Duration::from_secs_f64(1.0 / rate)));
        tasks.spawn(cancel_runs(clients.remove(0), harness.statistics.clone(), after, start + duration));
    }
    harness.join_tasks(duration, tasks).await;
    Ok(("cancels", start.elapsed()))
}

/// Streams in each run until it receives the cancel.
async fn stream_until_cancelled(mut agent: Conversation, payload: Payload, period: Duration) -> Result<()> {
    let mut ticks = interval_at(Instant::now() + period.mul_f64(rand::random()), period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    let (mut part_sender, part) = (None, payload.write(PartHeader { index: 0, sent_at: 0 }));
    loop {
        tokio::select! {
            frame = next_frame(&mut agent) => match frame? {
                Some(frame) if frame.kind == Kind::RunStarted => {
                    part_sender = Some(PartSender::text(agent.sender(), frame.frame.run_id.map(Into::into)));
                }
                Some(frame) if frame.kind == Kind::RunCancel => part_sender = None,
                _ => {}
            },
            _ = ticks.tick() => {
                if let Some(part_sender) = &mut part_sender {
                    part_sender.send(&part).await?;
                }
            }
        }
    }
}

async fn cancel_runs(mut client: Client, statistics: Arc<Statistics>, after: u64, end: Instant) -> Result<()> {
    while Instant::now() < end {
        let (run_id, _) = client.ask("Talk until you are stopped.").await?;
        let (mut parts, mut cancelled_at) = (0, None);
        statistics.counts().expected += 1;
        let status = loop {
            let Some(frame) = next_frame(&mut client).await? else { continue };
            match frame.ending() {
                // Earlier runs have had their terminal frame, and no frame may follow that.
                Some(_) if !frame.is_in(&run_id) => statistics.counts().duplicate += 1,
                None if !frame.is_in(&run_id) => statistics.counts().reordered += 1,
                Some(status) => break status?,
                None => parts += u64::from(frame.kind == Kind::MessagePart),
            }
            if parts >= after && cancelled_at.is_none() {
                cancelled_at = Some(statistics.to_micros(Instant::now()));
                client.cancel(&run_id, None).await?;
            }
        };
        match cancelled_at.filter(|_| status == "CANCELLED") {
            Some(since) => {
                statistics.record_latency("cancel", since);
                statistics.counts().delivered += 1;
            }
            None => statistics.counts().corrupt += 1,
        }
    }
    Ok(())
}
