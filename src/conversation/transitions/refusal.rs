//! Handles a client's frame that its node refused without storing it.

use crate::conversation::id_hash::hash_id;
use crate::conversation::state::Conversation;
use crate::format::v2::RefusedFrame;
use crate::wire::{Frame, Kind};

impl Conversation {
    /// Reports the fault, and abandons the message and the unclaimed run that would otherwise lack the frame.
    pub(super) fn refuse_frame(&mut self, refused: RefusedFrame) {
        let RefusedFrame { session_epoch, seq, kind, run_id, topic, fault } = refused;
        let Some(session) = self.sessions.get_current(session_epoch) else { return };
        session.received = session.received.max(seq);
        let (writer, role, subject) = (Some(session.number), session.role, session.subject.clone());
        let mut run = run_id.as_deref().and_then(|id| self.runs.find_by_id(id)).map(|run| run.start);
        // One error covers a whole message, and a whole run that was refused.
        let mut is_reported = run_id.as_deref().is_some_and(|id| self.runs.was_rejected(id));
        if kind.is_message() {
            let id_hash = hash_id(&topic);
            if kind != Kind::MessageStart && self.messages.is_discarding(id_hash, writer) {
                return;
            }
            let open = self.messages.find_open(id_hash).filter(|open| open.role == role && open.subject == subject);
            if let Some(open) = open.filter(|_| kind != Kind::MessageStart) {
                run = run.or(open.run);
                self.truncate_messages(|open| open.id_hash == id_hash, None);
            }
            self.messages.start_discarding(id_hash, writer);
        } else if let (Kind::RunStarted, Some(id)) = (kind, &run_id) {
            // A client that lost its session may repeat the start of a run that exists.
            is_reported = run.take().is_some();
            if !is_reported {
                self.runs.record_rejection(id);
            }
        }
        if let Some(run) = run.and_then(|start| self.runs.get(start))
            && run.end.is_none()
            && run.opener == writer
            && !run.is_claimed
        {
            self.abort_run(run.start, |id| Frame::run_error(id, &fault));
        }
        if !is_reported {
            self.reject_frame(session_epoch, seq, fault);
        }
    }
}
