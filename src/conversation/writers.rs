//! Which part of a shared conversation only one subject has written.

use crate::format::Offset;
use crate::format::v2::macros::message;

message! {
    /// Summarises the starts of clients' runs and messages, in constant space.
    #[derive(Debug, Default)]
    pub(super) struct Writers {
        /// False for a conversation from format 1, whose writers are unknown, until its next write.
        1 => is_tracked: bool,
        2 => last_subject_hash: u64,
        /// The offset after the newest start.
        3 => written_before: Offset,
        /// The offset after the newest start from a subject other than the last.
        4 => others_written_before: Offset,
    }
}

impl Writers {
    pub fn for_new_conversation() -> Self {
        Self { is_tracked: true, ..Self::default() }
    }

    pub fn record_start(&mut self, subject_hash: u64, offset: Offset) {
        if !std::mem::replace(&mut self.is_tracked, true) {
            self.others_written_before = offset;
        } else if self.last_subject_hash != subject_hash {
            self.others_written_before = self.written_before;
        }
        (self.last_subject_hash, self.written_before) = (subject_hash, offset.next());
    }

    /// Whether no other subject has started a run or a message at or after `from`.
    pub fn is_sole_writer_since(&self, subject_hash: u64, from: Offset) -> bool {
        let is_last = self.last_subject_hash == subject_hash;
        self.is_tracked && from >= if is_last { self.others_written_before } else { self.written_before }
    }
}
