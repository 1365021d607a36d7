//! A subset of a conversation's history.

use crate::format::Offset;
use crate::format::v2::macros::message;
use crate::format::v2::{Entry, Visibility};
use crate::wire::Kind;

message! {
    /// The messages, runs and other entries that a history read includes.
    #[derive(Clone, Debug)]
    pub struct Selection {
        1 => from: Offset,
        /// The start offsets of the included messages and runs before `from`, sorted.
        2 => earlier_starts: Vec<Offset>,
        /// For a reader that has earlier history, and applies each `supersedes` itself.
        3 => pub(super) includes_superseded: bool,
        /// Whether a session reads it a segment at a time, in slices of text. It is false for a session from format 1,
        /// whose sent log refers to frames that were merged over the whole history.
        4 => pub(super) is_segmented: bool,
    }
}

impl Selection {
    /// Everything that starts at `from` or later, and the messages and runs with these `starts`.
    pub fn new(from: Offset, starts: impl Iterator<Item = Offset>) -> Self {
        let mut earlier_starts: Vec<Offset> = starts.filter(|start| *start < from).collect();
        earlier_starts.sort();
        Self { from, earlier_starts, includes_superseded: false, is_segmented: false }
    }

    /// Everything that starts at `from` or later.
    pub fn since(from: Offset) -> Self {
        Self { from, earlier_starts: Vec::new(), includes_superseded: false, is_segmented: false }
    }

    /// Its lowest offset.
    pub fn start(&self) -> Offset {
        self.earlier_starts.first().copied().unwrap_or(self.from)
    }

    /// The offset from which everything is included.
    pub(super) fn contiguous_start(&self) -> Offset {
        self.from
    }

    fn includes_start(&self, start: Offset) -> bool {
        start >= self.from || self.earlier_starts.binary_search(&start).is_ok()
    }

    pub(super) fn includes(&self, entry: &Entry<'_>) -> bool {
        let kind = entry.frame.kind;
        let is_included_with_run = kind.is_tool() || kind == Kind::Event || entry.visibility == Visibility::Request;
        self.includes_start(entry.message.unwrap_or(entry.offset))
            || is_included_with_run && entry.run.is_some_and(|run| self.includes_start(run))
    }
}
