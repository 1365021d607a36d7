//! Sends a stream of numbered parts, and verifies them at each receiver.

use super::payload::{PartHeader, Payload};
use super::statistics::{SequenceChecker, Statistics};
use crate::client::{MessageWriter, Sender};
use crate::wire::new_id;
use anyhow::Result;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout_at};

/// A message ends when it reaches either limit, like a long answer.
const MESSAGE_PARTS: usize = 1000;
const MESSAGE_BYTES: usize = 1 << 20;
/// The resolution of the runtime's timer. Any further delay of a paced part counts toward its latency, since a
/// generator that falls behind would otherwise hide the highest latencies.
const TIMER_SLACK: Duration = Duration::from_millis(2);

/// How fast each stream sends.
#[derive(Clone, Copy)]
pub enum SendRate {
    /// An open loop, at this many parts per second.
    PerSecond(f64),
    /// A closed loop, with this many parts in flight.
    Unthrottled(u64),
}

pub(super) struct StreamTracker {
    statistics: Arc<Statistics>,
    payload: Payload,
    receivers: u64,
    sent: AtomicU64,
    arrived: AtomicU64,
    progress: Notify,
}

impl StreamTracker {
    pub fn new(statistics: &Arc<Statistics>, payload: &Payload, receivers: usize) -> Arc<Self> {
        let (statistics, payload, receivers) = (statistics.clone(), payload.clone(), receivers as u64);
        Arc::new(Self { statistics, payload, receivers, sent: 0.into(), arrived: 0.into(), progress: Notify::new() })
    }

    /// Sends from `start` until `end`. A paced stream is shifted by `phase`, a fraction of its period.
    pub async fn send_parts(
        &self,
        mut part_sender: PartSender,
        send_rate: SendRate,
        phase: f64,
        start: Instant,
        end: Instant,
    ) -> Result<()> {
        loop {
            let index = self.sent.load(Relaxed);
            let sent_at = match send_rate {
                SendRate::PerSecond(rate) => {
                    let due = start + Duration::from_secs_f64((index as f64 + phase) / rate);
                    if due >= end {
                        break;
                    }
                    sleep_until(due).await;
                    Instant::now().min(due + TIMER_SLACK)
                }
                SendRate::Unthrottled(_) if Instant::now() >= end => break,
                SendRate::Unthrottled(max_in_flight)
                    if index >= self.arrived.load(Relaxed) / self.receivers + max_in_flight =>
                {
                    _ = timeout_at(end, self.progress.notified()).await;
                    continue;
                }
                SendRate::Unthrottled(_) => Instant::now(),
            };
            self.send(&mut part_sender, sent_at).await?;
        }
        part_sender.end_message().await
    }

    /// Sends the next part, with the timestamp `sent_at`.
    pub async fn send(&self, part_sender: &mut PartSender, sent_at: Instant) -> Result<()> {
        let header = PartHeader { index: self.sent.fetch_add(1, Relaxed), sent_at: self.statistics.to_micros(sent_at) };
        self.statistics.counts().expected += self.receivers;
        part_sender.send(&self.payload.write(header)).await
    }

    /// Verifies `part` at the receiver that owns `checker`.
    pub fn receive(&self, checker: &mut SequenceChecker, part: &str) {
        let Some(header) = self.payload.read(part).filter(|header| header.index < self.sent.load(Relaxed)) else {
            self.statistics.counts().corrupt += 1;
            return;
        };
        let is_new = checker.record_arrival(header.index, &mut self.statistics.counts());
        if is_new {
            self.statistics.record_latency("delivery", header.sent_at);
            self.arrived.fetch_add(1, Relaxed);
            self.progress.notify_one();
        }
    }
}

/// Sends parts as text messages, or as audio.
pub(super) struct PartSender {
    sender: Sender,
    run_id: Option<String>,
    audio_id: Option<String>,
    /// The open message, with its parts and bytes so far.
    message: Option<(MessageWriter, usize, usize)>,
}

impl PartSender {
    pub fn text(sender: Sender, run_id: Option<String>) -> Self {
        Self { sender, run_id, audio_id: None, message: None }
    }

    pub fn audio(sender: Sender) -> Self {
        Self { audio_id: Some(new_id()), ..Self::text(sender, None) }
    }

    pub async fn send(&mut self, part: &str) -> Result<()> {
        if let Some(id) = &self.audio_id {
            self.sender.send_audio(id, "audio/pcm", part.as_bytes(), None).await?;
            return Ok(());
        }
        let begin = || (self.sender.stream_text(self.run_id.as_deref()), 0, 0);
        let (writer, parts, bytes) = self.message.get_or_insert_with(begin);
        writer.write(part).await?;
        (*parts, *bytes) = (*parts + 1, *bytes + part.len());
        if *parts >= MESSAGE_PARTS || *bytes >= MESSAGE_BYTES { self.end_message().await } else { Ok(()) }
    }

    pub async fn end_message(&mut self) -> Result<()> {
        if let Some((writer, ..)) = self.message.take() {
            writer.end().await?;
        }
        Ok(())
    }
}
