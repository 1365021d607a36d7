//! Tracks the lost frames of one session in one direction, until they are recovered.

use super::{FaultStats, Recovery};
use crate::wire::{Kind, Seq, Timestamp};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// How long a receiver has to request a lost frame before that is reported.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);
/// Frames further than this past a gap are not tracked.
const MAX_SEQ_DISTANCE: u64 = 10_000;

#[derive(Debug, Default)]
pub(super) struct LossTracker {
    /// Every frame up to this `seq` was delivered to the receiver.
    in_order: Seq,
    out_of_order: BTreeSet<Seq>,
    /// Frames past the receiver's `last_rx_seq` that were delivered on an earlier socket. It may have retained them,
    /// and then need not request them.
    retained: BTreeSet<Seq>,
    lost: BTreeMap<Seq, Loss>,
    /// When the first gap became visible to the receiver.
    gap_since: Option<Timestamp>,
    /// The highest `seq` of a delivered data frame.
    newest_data: Seq,
}

#[derive(Debug)]
pub(super) struct Loss {
    pub kind: Option<Kind>,
    pub at: Timestamp,
    pub recovery: Recovery,
    is_reported: bool,
}

impl LossTracker {
    /// Returns whether this is a new loss of a frame that the receiver does not have.
    pub fn record_loss(&mut self, seq: Seq, kind: Option<Kind>, now: Timestamp) -> bool {
        if self.retained.contains(&seq) {
            self.record_delivery(seq, kind, now);
            return false;
        }
        let is_new = self.is_tracked(seq) && !self.out_of_order.contains(&seq) && !self.lost.contains_key(&seq);
        if is_new {
            self.lost.insert(seq, Loss { kind, at: now, recovery: Recovery::Unrequested, is_reported: false });
        }
        is_new
    }

    /// Returns the loss that this delivery recovers, if any.
    pub fn record_delivery(&mut self, seq: Seq, kind: Option<Kind>, now: Timestamp) -> Option<Loss> {
        if kind.is_some_and(Kind::is_data) {
            self.newest_data = self.newest_data.max(seq);
        }
        if self.is_tracked(seq) {
            self.out_of_order.insert(seq);
        }
        while self.out_of_order.remove(&self.in_order.next()) {
            (self.in_order, self.gap_since) = (self.in_order.next(), None);
        }
        if !self.out_of_order.is_empty() {
            self.gap_since.get_or_insert(now);
        }
        self.lost.remove(&seq)
    }

    fn is_tracked(&self, seq: Seq) -> bool {
        (1..=MAX_SEQ_DISTANCE).contains(&seq.distance_from(self.in_order))
    }

    pub fn record_request(&mut self, from: Seq, to: Option<Seq>, recovery: Recovery) {
        let requested = self.lost.range_mut(from..).take_while(|(seq, _)| to.is_none_or(|to| **seq <= to));
        requested.for_each(|(_, loss)| loss.recovery = recovery);
    }

    /// Applies the receiver's `last_rx_seq`, which excludes frames that were in flight when its socket closed.
    pub fn resume(&mut self, last_rx: Seq) {
        self.retained.append(&mut self.out_of_order);
        self.retained.extend((last_rx.next().0..=self.in_order.0).take(MAX_SEQ_DISTANCE as usize).map(Seq));
        self.retained.retain(|seq| (1..=MAX_SEQ_DISTANCE).contains(&seq.distance_from(last_rx)));
        (self.in_order, self.gap_since) = (last_rx, None);
        self.record_request(last_rx.next(), None, Recovery::Resume);
    }

    /// Returns the first lost frame, once, if it has not been requested within [`REQUEST_TIMEOUT`].
    pub fn poll_overdue(&mut self, now: Timestamp) -> Option<(Seq, &Loss)> {
        let (&seq, loss) = self.lost.iter_mut().next()?;
        // A lost trailing control frame, such as a `PONG`, is harmless and leaves no visible gap.
        let since = self.gap_since.or(loss.kind.is_some_and(Kind::is_data).then_some(loss.at))?;
        let is_overdue = loss.recovery == Recovery::Unrequested && !loss.is_reported && now >= since + REQUEST_TIMEOUT;
        loss.is_reported |= is_overdue;
        is_overdue.then_some((seq, loss))
    }

    /// Adds the frames that are still lost to `stats`. A control frame counts only if a data frame is blocked behind
    /// it or its timeout has expired, since a correct peer may disconnect before it notices such a loss.
    pub fn add_open_losses(&self, stats: &mut FaultStats) {
        for (seq, loss) in &self.lost {
            if loss.kind.is_some_and(Kind::is_data) || *seq < self.newest_data || loss.is_reported {
                stats.unrecovered += 1;
                stats.never_requested += u64::from(loss.recovery == Recovery::Unrequested);
            }
        }
    }

    /// Whether a frame is still unrequested after its timeout.
    pub fn has_overdue_loss(&self) -> bool {
        self.lost.values().any(|loss| loss.is_reported && loss.recovery == Recovery::Unrequested)
    }
}
