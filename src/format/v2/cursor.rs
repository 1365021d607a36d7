//! A session's read position.

use super::macros::message;
use crate::format::Offset;
use crate::wire::Channel;

message! {
    /// A session's position in the log. Every entry before `next` was sent or is not addressed to the session,
    /// except on blocked channels and for deferred run ends.
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub struct Cursor {
        1 => pub(crate) next: Offset,
        /// Channels that stopped at an entry: without credit, paused, or waiting for the entry's `RUN_STARTED`.
        2 => pub(crate) blocked_channels: Vec<(Channel, Offset)>,
        3 => pub(crate) deferred_run_ends: Vec<DeferredRunEnd>,
        /// Whether the session has yet to be sent `HISTORY_END`.
        4 => pub(crate) awaits_history_end: bool,
        /// The history entries that are partly sent, at most one for each channel, with the bytes of text sent.
        5 => pub(crate) partial_entries: Vec<(Offset, usize)>,
    }
}

message! {
    /// A terminal frame that waits for its run's frames on a blocked channel, without blocking its own channel.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct DeferredRunEnd {
        1 => pub offset: Offset,
        2 => pub run: Offset,
        3 => pub channel: Channel,
    }
}

impl Cursor {
    /// A cursor that has yet to read every entry from `next`.
    pub fn at(next: Offset) -> Self {
        Self { next, ..Self::default() }
    }

    /// The lowest offset that may still have to be sent.
    pub fn min_offset(&self) -> Offset {
        let blocked = self.blocked_channels.iter().map(|(_, offset)| *offset);
        blocked.chain(self.deferred_run_ends.iter().map(|deferred| deferred.offset)).fold(self.next, Offset::min)
    }

    /// Whether the entry at `offset` on `channel` is behind the cursor.
    pub(crate) fn has_passed(&self, channel: Channel, offset: Offset) -> bool {
        offset < self.blocked_at(channel).unwrap_or(self.next)
            && self.deferred_run_ends.iter().all(|deferred| deferred.offset != offset)
    }

    pub(crate) fn blocked_at(&self, channel: Channel) -> Option<Offset> {
        self.blocked_channels.iter().find(|(blocked, _)| *blocked == channel).map(|(_, offset)| *offset)
    }
}
