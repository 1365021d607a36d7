//! Restores the `seq` order of one sender's frames, as their receiver does. No I/O and no clock.

use crate::wire::Seq;
use std::collections::BTreeMap;

/// Orders frames, which the caller identifies by an index. Unlike a link, it can start in the middle of a session.
#[derive(Default)]
pub(super) struct SeqOrder {
    next_seq: Option<u64>,
    /// The `id` of the frame with `seq` 1.
    first_id: String,
    /// The index of each frame behind a gap, by `seq`.
    out_of_order: BTreeMap<u64, usize>,
}

impl SeqOrder {
    /// Returns the indexes of the frames that are now in order. A frame with a used `seq` is returned immediately.
    pub fn push(&mut self, Seq(seq): Seq, id: &str, index: usize) -> Vec<usize> {
        let mut ready = Vec::new();
        // A reloaded page restarts its `seq` at 1, with a new `id`.
        if seq == 1 && id != self.first_id {
            ready = self.skip_gaps();
            (self.next_seq, self.first_id) = (None, id.into());
        }
        let next_seq = self.next_seq.get_or_insert(seq);
        if seq < *next_seq || self.out_of_order.contains_key(&seq) {
            ready.push(index);
        } else {
            self.out_of_order.insert(seq, index);
        }
        while let Some(index) = self.out_of_order.remove(next_seq) {
            ready.push(index);
            *next_seq = next_seq.saturating_add(1);
        }
        ready
    }

    /// Stops waiting for the missing frames, and returns the indexes of all frames behind them.
    pub fn skip_gaps(&mut self) -> Vec<usize> {
        self.next_seq = self.out_of_order.keys().next_back().map(|seq| seq.saturating_add(1)).or(self.next_seq);
        std::mem::take(&mut self.out_of_order).into_values().collect()
    }
}
