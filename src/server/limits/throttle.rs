//! The frame rates of one client's socket. A fast client is read more slowly, and loses nothing.

use super::quota::QuotaTracker;
use super::rate::{Cost, RateLimiter};
use crate::clock;
use crate::relay::OutboundQueue;
use crate::wire::{Body, Control, InboundFrame, Seq, Timestamp};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

/// Added to each pause, so that a throttled socket is read in batches.
const BATCH_DELAY: Duration = Duration::from_millis(10);
/// A `PONG` is stored for replays with its `PING`'s payload, so beyond a nonce's size each few bytes count as a frame.
const FREE_PING_BYTES: usize = 64;
const PING_BYTES_PER_FRAME: usize = 16;
const UNPAUSED: Timestamp = Timestamp(0);
/// Replay requests per second that overlap the previous request. A client that lost frames sends one per second.
const REPEATED_REPLAY_RATE: u32 = 8;
/// Above that rate, requests are coalesced for this long. The jitter keeps many sockets from waking together.
const REPEATED_REPLAY_PAUSE: Range<Duration> = Duration::from_millis(250)..Duration::from_millis(750);

#[derive(Default)]
pub(in crate::server) struct Throttle {
    frames: RateLimiter,
    controls: RateLimiter,
    paused_until: Timestamp,
    replays: Option<Box<ReplayRate>>,
}

#[derive(Default)]
struct ReplayRate {
    last: (Seq, Seq),
    repeats: RateLimiter,
    is_over_rate: bool,
}

impl Throttle {
    pub fn is_open(&self) -> bool {
        self.paused_until == UNPAUSED || clock::now() >= self.paused_until
    }

    /// Counts a frame that has been read. If that pauses the reading, `queue` is woken when the pause is over.
    pub fn record_frame(
        &mut self,
        frame: &InboundFrame<'_>,
        quotas: &QuotaTracker,
        queue: &Arc<OutboundQueue>,
        now: Timestamp,
    ) {
        let mut pause = self.frames.acquire(quotas.frame_cost, now);
        if !matches!(frame.body, Body::Data(_) | Body::Control(Control::Grant(..))) {
            let ping_size = if let Body::Control(Control::Ping(payload)) = &frame.body { payload.len() } else { 0 };
            let weight = 1 + ping_size.saturating_sub(FREE_PING_BYTES) / PING_BYTES_PER_FRAME;
            pause = pause.max(self.controls.acquire(quotas.control_cost.multiply(weight), now));
        }
        if let Body::Control(Control::Replay(from, to)) = frame.body {
            self.replays.get_or_insert_default().record_request(from, to.unwrap_or(Seq(u64::MAX)), now);
        }
        self.paused_until = UNPAUSED;
        pause.inspect(|until| self.pause(*until + BATCH_DELAY, queue));
    }

    /// Call after a batch of frames is processed. If it exceeded `REPEATED_REPLAY_RATE`, reads and writes are paused,
    /// so that later requests are coalesced with the queued replay.
    pub fn finish_read_batch(&mut self, queue: &Arc<OutboundQueue>, now: Timestamp) {
        if self.replays.as_mut().is_some_and(|replays| std::mem::take(&mut replays.is_over_rate)) {
            queue.pause();
            self.pause(self.paused_until.max(now + rand::random_range(REPEATED_REPLAY_PAUSE)), queue);
        }
    }

    fn pause(&mut self, until: Timestamp, queue: &Arc<OutboundQueue>) {
        self.paused_until = until;
        let queue = queue.clone();
        tokio::spawn(async move {
            tokio::time::sleep_until(clock::to_instant(until)).await;
            queue.resume();
        });
    }
}

impl ReplayRate {
    fn record_request(&mut self, from: Seq, to: Seq, now: Timestamp) {
        let (last_from, last_to) = std::mem::replace(&mut self.last, (from, to));
        if from <= last_to && last_from <= to {
            self.is_over_rate |= !self.repeats.try_acquire(Cost::at_rate(REPEATED_REPLAY_RATE), now);
        }
    }
}
