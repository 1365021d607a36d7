//! Acknowledgements: when to send one, and how to probe for a missing one.

use crate::wire::{Seq, Timestamp};
use std::time::Duration;

/// Within the protocol's 500 ms, with a margin for a frame that just missed the previous sync.
const ACK_DELAY: Duration = Duration::from_millis(300);
/// At this many unacknowledged frames, an `ack` is sent immediately so that the sender can free them.
const ACK_BACKLOG: u64 = 4096;
const INITIAL_PROBE_DELAY: Duration = Duration::from_secs(1);
/// With the delay doubling, the probes span a minute. The keep-alive detects a dead socket sooner.
const MAX_PROBES: u32 = 6;

/// Tracks which received frames this end has yet to acknowledge.
#[derive(Debug)]
pub(super) struct AckTracker {
    stored: Seq,
    /// The highest `ack` sent.
    last_sent: Seq,
    /// The newest frame that needs an `ack`.
    pending: Seq,
    /// The newest frame whose sender is probably waiting for its `ack`.
    urgent: Seq,
    due: Option<Timestamp>,
}

impl AckTracker {
    /// Frames up to `received` arrived on an earlier socket, whose last `ack` may have been lost.
    pub fn new(received: Seq) -> Self {
        Self { stored: Seq(0), last_sent: Seq(0), pending: received, urgent: received, due: None }
    }

    pub fn stored(&self) -> Seq {
        self.stored
    }

    pub fn set_stored(&mut self, seq: Seq) {
        self.stored = self.stored.max(seq);
    }

    pub fn require_ack(&mut self, seq: Seq, is_urgent: bool, now: Timestamp) {
        self.pending = seq;
        self.due.get_or_insert(now + ACK_DELAY);
        if is_urgent || self.urgent <= self.last_sent && seq.distance_from(self.last_sent) >= ACK_BACKLOG {
            self.urgent = seq;
        }
    }

    /// Records that a frame was sent, which carried the current `ack`.
    pub fn on_frame_sent(&mut self, now: Timestamp) {
        if self.stored > self.last_sent {
            self.last_sent = self.stored;
            self.due = (self.pending > self.last_sent).then(|| now + ACK_DELAY);
        }
    }

    fn is_requested(&self, now: Timestamp) -> bool {
        self.urgent > self.last_sent || self.due.is_some_and(|due| now >= due)
    }

    pub fn is_due(&self, now: Timestamp) -> bool {
        let covers_urgent = self.urgent > self.last_sent && self.stored >= self.urgent;
        covers_urgent || self.stored > self.last_sent && self.due.is_some_and(|due| now >= due)
    }

    pub fn awaits_storage(&self, now: Timestamp) -> bool {
        self.is_requested(now) && !self.is_due(now)
    }

    pub fn deadline(&self) -> Option<Timestamp> {
        self.due
    }
}

/// The loss of the last frame leaves no gap to detect. A later `PING` creates one.
#[derive(Debug, Default)]
pub(super) struct TailLossProbe {
    /// `None` until the peer has sent an `ack`, which is optional for it.
    peer_ack: Option<Seq>,
    own_hello: Option<Seq>,
    /// The newest sent frame whose loss must be detected.
    tail_seq: Seq,
    since: Timestamp,
    count: u32,
}

impl TailLossProbe {
    pub fn on_hello_sent(&mut self, hello: Seq) {
        self.own_hello = Some(hello);
    }

    pub fn own_hello(&self) -> Option<Seq> {
        self.own_hello
    }

    pub fn peer_ack(&self) -> Seq {
        self.peer_ack.unwrap_or_default()
    }

    pub fn on_ack(&mut self, ack: Seq) {
        self.peer_ack = self.peer_ack.max(Some(ack));
    }

    pub fn arm(&mut self, seq: Seq, now: Timestamp) {
        self.tail_seq = self.tail_seq.max(seq);
        (self.since, self.count) = (now, 0);
    }

    /// A gateway always sends `ack`, so toward one `expects_acks` holds from the start.
    pub fn deadline(&self, expects_acks: bool) -> Option<Timestamp> {
        let is_missing = (expects_acks || self.peer_ack.is_some()) && self.tail_seq > self.peer_ack();
        (is_missing && self.count < MAX_PROBES).then(|| self.since + INITIAL_PROBE_DELAY * (1 << self.count))
    }

    pub fn poll_probe(&mut self, now: Timestamp, expects_acks: bool) -> bool {
        let is_due = self.deadline(expects_acks).is_some_and(|deadline| now >= deadline);
        if is_due {
            (self.since, self.count) = (now, self.count + 1);
        }
        is_due
    }
}
