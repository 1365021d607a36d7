//! A client's state in its conversation, which outlives a session.

use super::Join;
use super::deduplicator::Deduplicator;
use super::tool_assignments::ToolAssignments;
use super::unfinished::{StoredFrameSet, UnfinishedMessages};
use crate::wire::{Capabilities, Extension, Frame, History, Kind};

pub(super) struct RejoinState {
    /// The current session's join parameters.
    pub join: Join,
    pub deduplicator: Deduplicator,
    pub unfinished: UnfinishedMessages,
    pub tool_assignments: ToolAssignments,
    conversation_id: Option<String>,
    /// `None` until the session's first `HAI`. While `HISTORY_END` is awaited, it is too large to reach zero.
    remaining_history: Option<u64>,
    /// From the loss of a session until the next has its history.
    rejoin: Option<PendingRejoin>,
    has_lost_session: bool,
    has_text: bool,
}

#[derive(Default)]
pub(super) struct PendingRejoin {
    pub stored_frames: StoredFrameSet,
    /// True until the history proves to overlap what this client has already received.
    pub has_gap: bool,
}

impl RejoinState {
    pub fn new(join: Join) -> Self {
        let mut deduplicator = Deduplicator::default();
        if let History::After(id) = &join.history {
            deduplicator.anchor = Some(id.as_str().into());
        }
        let unfinished = UnfinishedMessages::default();
        let (conversation_id, remaining_history, rejoin) = (None, None, None);
        Self {
            join,
            deduplicator,
            unfinished,
            tool_assignments: ToolAssignments::default(),
            conversation_id,
            remaining_history,
            rejoin,
            has_lost_session: false,
            has_text: false,
        }
    }

    pub fn has_history(&self) -> bool {
        self.remaining_history == Some(0)
    }

    /// Handles the gateway's `HAI`. Returns whether the history is now complete.
    pub fn on_handshake(&mut self, capabilities: &Capabilities) -> bool {
        if self.remaining_history.is_some() {
            return false;
        }
        if let Some(conversation) = &capabilities.conversation {
            self.join.conversation.get_or_insert_with(|| conversation.name.clone());
            // A new id means that the conversation expired. After a deletion, the resume gets `SESSION_ENDED`.
            let previous_id = self.conversation_id.replace(conversation.id.clone());
            if let Some(rejoin) = &mut self.rejoin
                && previous_id.is_some_and(|id| id != conversation.id)
            {
                (rejoin.has_gap, self.has_text) = (true, false);
                (self.deduplicator, self.tool_assignments) = Default::default();
            }
        }
        let has_history_end = capabilities.extensions.contains(Extension::HistoryEnd);
        self.remaining_history =
            Some(if has_history_end { u64::MAX } else { capabilities.history_frames.unwrap_or(0) });
        self.has_history()
    }

    /// Handles `HISTORY_END`. Returns whether the history was incomplete until now.
    pub fn on_history_end(&mut self) -> bool {
        self.remaining_history.replace(0) != Some(0)
    }

    /// Records `frame`. Returns its undelivered part, and whether it is history.
    pub fn handle_frame(&mut self, frame: Frame<'static>) -> (Option<Frame<'static>>, bool) {
        let is_history = !self.has_history();
        if is_history {
            self.remaining_history = self.remaining_history.map(|left| left - 1);
        }
        if let Some(rejoin) = &mut self.rejoin {
            rejoin.stored_frames.record_frame(&frame);
            // The gateway drops the oldest messages first, so after one that is known, none is missing.
            rejoin.has_gap &= !(self.has_text && frame.kind == Kind::MessageEnd && self.deduplicator.contains(&frame));
        }
        if frame.kind.ends_run() {
            self.unfinished.remove_run(frame.run_id.as_deref());
        } else if frame.kind == Kind::MessageEnd && self.rejoin.is_none() && self.deduplicator.contains(&frame) {
            self.has_text = true;
            if self.join.history == History::None {
                self.deduplicator.anchor.get_or_insert_with(|| frame.topic().into());
            }
        }
        (self.deduplicator.filter_duplicates(frame, self.has_lost_session), is_history)
    }

    /// Prepares to join with a new session. Returns false if that session is likely to be lost in the same way.
    pub fn on_session_lost(&mut self) -> bool {
        let remaining_history = self.remaining_history.take();
        let is_anchor_missing = remaining_history.is_none() && matches!(self.join.history, History::After(_));
        if is_anchor_missing {
            self.deduplicator.anchor = None;
        }
        if self.conversation_id.is_some() || is_anchor_missing {
            self.join.history =
                self.deduplicator.anchor.as_deref().map_or(History::Compact, |id| History::After(id.into()));
        }
        let has_gap = is_anchor_missing || self.has_text && self.deduplicator.anchor.is_none();
        (self.rejoin, self.has_lost_session) = (Some(PendingRejoin { has_gap, ..PendingRejoin::default() }), true);
        remaining_history == Some(0) || is_anchor_missing
    }

    pub fn finish_rejoin(&mut self) -> Option<PendingRejoin> {
        self.rejoin.take()
    }
}
