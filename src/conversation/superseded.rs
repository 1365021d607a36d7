//! The parts of the log that an edit or a regeneration has replaced.

use crate::format::Offset;
use crate::format::v2::macros::message;

message! {
    /// Ranges `[from, to)` of the start offsets of superseded runs and messages, sorted by `to`, which is the offset
    /// of the superseding `RUN_STARTED`. They may overlap.
    #[derive(Debug, Default)]
    pub(super) struct SupersededRanges {
        1 => ranges: Vec<(Offset, Offset)>,
    }
}

impl SupersededRanges {
    /// A session's history must stay the same for its replays, so a range is merged into this one only if it ended
    /// at or after `newest_join_offset`.
    pub fn insert(&mut self, mut from: Offset, to: Offset, newest_join_offset: Offset) {
        while let Some(last) = self.ranges.pop_if(|(_, last_to)| *last_to >= from.max(newest_join_offset)) {
            from = from.min(last.0);
        }
        self.ranges.push((from, to));
    }

    pub fn contains(&self, start: Offset) -> bool {
        self.ranges.iter().rev().take_while(|(_, to)| start < *to).any(|(from, _)| *from <= start)
    }

    /// What was superseded by the entries before `until`.
    pub fn build_filter(&self, until: Offset) -> SupersededFilter {
        let mut disjoint: Vec<(Offset, Offset)> = Vec::new();
        for &(mut from, to) in self.ranges.iter().take_while(|(_, to)| *to < until) {
            while let Some(last) = disjoint.pop_if(|(_, last_to)| *last_to >= from) {
                from = from.min(last.0);
            }
            disjoint.push((from, to));
        }
        SupersededFilter(disjoint)
    }

    pub fn evict_before(&mut self, offset: Offset) {
        self.ranges.retain(|(_, to)| *to >= offset);
    }
}

/// Disjoint superseded ranges, sorted.
#[derive(Clone, Debug, Default)]
pub(super) struct SupersededFilter(Vec<(Offset, Offset)>);

impl SupersededFilter {
    /// `start` is the start offset of an entry's run, or else of its message, or else its own offset.
    pub fn contains(&self, start: Offset) -> bool {
        self.0.get(self.0.partition_point(|(_, to)| *to <= start)).is_some_and(|(from, _)| *from <= start)
    }
}
