//! The ranges of frames that are queued for retransmission.

use crate::wire::Seq;

/// Beyond this count the ranges are merged into one, which bounds the list and resends a few extra frames.
const MAX_RANGES: usize = 64;

/// Inclusive ranges, in order and without overlap.
#[derive(Debug, Default)]
pub(super) struct RetransmitRanges(Vec<(Seq, Seq)>);

impl RetransmitRanges {
    pub fn add(&mut self, mut from: Seq, mut to: Seq) {
        if from > to {
            return;
        }
        let is_full = self.0.len() >= MAX_RANGES;
        self.0.retain(|&(start, end)| {
            let joins = is_full || start <= to.next() && from <= end.next();
            if joins {
                (from, to) = (from.min(start), to.max(end));
            }
            !joins
        });
        self.0.insert(self.0.partition_point(|(start, _)| *start < from), (from, to));
    }

    pub fn first(&self) -> Option<(Seq, Seq)> {
        self.0.first().copied()
    }

    pub fn remove_through(&mut self, seq: Seq) {
        match self.0.first_mut() {
            Some((from, to)) if seq < *to => *from = seq.next(),
            Some(_) => drop(self.0.remove(0)),
            None => {}
        }
    }
}
