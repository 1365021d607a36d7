//! The parts of a delivered entry that depend on its recipient.

use super::session::Session;
use super::state::Conversation;
use crate::format::v2::Entry;
use crate::wire::{EncodedFrame, Extension, Frame, Kind, PeerRole, SenderRef};

impl Conversation {
    /// The `sender` field that `recipient` gets with `entry`, if any.
    #[inline]
    pub fn get_sender<'a>(&'a self, entry: &Entry<'a>, recipient: &Session) -> Option<SenderRef<'a>> {
        let kind = entry.frame.kind;
        (kind.has_sender() && recipient.extensions.contains(Extension::Sender)).then(|| SenderRef {
            claims: entry.claims.filter(|_| recipient.role == PeerRole::Agent),
            ..self.legacy_subjects.identify_sender(entry)
        })
    }
}

impl Session {
    /// Whether this client's session may receive `entry`, which another party sent.
    #[inline]
    pub(super) fn may_observe(&self, entry: &Entry<'_>) -> bool {
        match entry.frame.kind {
            // Without `sender`, another client's would be indistinguishable from the agent's.
            Kind::ToolCall | Kind::ToolList | Kind::ToolSchema => {
                entry.role != Some(PeerRole::Client) || self.extensions.contains(Extension::Sender)
            }
            Kind::ToolAssign => self.has_call_subject(entry) || !entry.frame.unpack().is_takeover(),
            _ => true,
        }
    }

    /// The frame that this session gets instead of that of `entry`, if they differ.
    #[inline]
    pub fn redact_frame(&self, entry: &Entry<'_>) -> Option<EncodedFrame<'static>> {
        match entry.frame.kind {
            // Only the agent writes a result.
            Kind::RunFinished if entry.role == Some(PeerRole::Client) && self.role == PeerRole::Client => {
                let mut frame = entry.frame.unpack();
                frame.remove_member("summary").ok().map(|()| frame.into())
            }
            // Session ids are unique only within a subject, so another subject's could equal this session's.
            Kind::ToolAssign if !self.has_call_subject(entry) => {
                let original = entry.frame.unpack();
                let mut frame: Frame<'_> = Frame::tool_assign(original.channel, &original.topic(), None, false);
                (frame.id, frame.ts, frame.run_id) = (original.id, original.ts, original.run_id);
                Some(frame.into())
            }
            _ => None,
        }
    }

    fn has_call_subject(&self, assignment: &Entry<'_>) -> bool {
        assignment.subject.is_none_or(|subject| *subject == *self.subject)
    }
}
