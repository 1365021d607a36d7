//! The time from connecting to receiving the complete history of a long conversation.

use super::harness::{Harness, Measurement, Participants, with_timeout};
use super::payload::{PartHeader, Payload};
use super::stream_tracker::PartSender;
use crate::client::{Client, Event, Received};
use anyhow::{Result, bail};
use std::time::Duration;
use tokio::time::Instant;

pub(super) async fn run(harness: &mut Harness, parts: u64, joins: u64, payload: &Payload) -> Measurement {
    let Participants { agent, mut clients } = harness.open(1, 1, 1).await?.remove(0);
    // Without a client, the gateway would release the agent's session.
    harness.spawn(async move {
        loop {
            clients[0].next_event().await?;
        }
    });
    harness.start_phase("writing", parts);
    let (mut part_sender, mut expected_text) = (PartSender::text(agent.sender(), None), String::new());
    for index in 0..parts {
        let part = payload.write(PartHeader { index, sent_at: 0 });
        with_timeout(harness.timeout, "the history to be stored", part_sender.send(&part)).await?;
        expected_text.push_str(&part);
        harness.bar.inc(1);
    }
    with_timeout(harness.timeout, "the history to be stored", part_sender.end_message()).await?;
    with_timeout(harness.timeout, "the history to be stored", agent.flush()).await?;

    harness.start_phase("joining", joins);
    let mut elapsed = Duration::ZERO;
    for _ in 0..joins {
        let start = Instant::now();
        let history = with_timeout(harness.timeout, "the history", read_history(harness)).await?;
        harness.statistics.record_latency("join", harness.statistics.to_micros(start));
        elapsed += start.elapsed();
        let text: String = history.iter().map(Received::text).collect();
        harness.statistics.counts().expected += 1;
        if text == expected_text {
            harness.statistics.counts().delivered += 1;
        } else if expected_text.ends_with(&text) {
            harness
                .statistics
                .record_error("the start of the history is missing; it may exceed --max-conversation-size");
        } else {
            harness.statistics.counts().corrupt += 1;
        }
        harness.bar.inc(1);
    }
    Ok(("joins", elapsed))
}

async fn read_history(harness: &Harness) -> Result<Vec<Received>> {
    let (mut client, mut frames) = (Client::connect(harness.options.clone(), harness.build_join(0)).await?, Vec::new());
    loop {
        match client.next_event().await? {
            Event::Frame(frame) => frames.push(frame),
            Event::Joined { .. } => return Ok(frames),
            Event::Error(fault) => bail!("the gateway sent {fault}"),
            _ => {}
        }
    }
}
