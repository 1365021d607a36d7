//! The agent's tool calls: each is assigned to one session, and answered once, by the subject of its run.

use super::append::{EntryContext, Sender};
use crate::conversation::id_hash::hash_topic;
use crate::conversation::session::Session;
use crate::conversation::state::Conversation;
use crate::conversation::tool_calls::PendingCall;
use crate::format::{Offset, SessionNumber};
use crate::wire::{EncodedFrame, ErrorCode, Extension, Fault, Frame, Kind, PeerRole};
use std::time::Duration;

/// How long an assignee may be detached before another session takes over its calls.
pub(super) const TAKEOVER_DELAY: Duration = Duration::from_secs(2);

impl Conversation {
    /// Appends the agent's tool `frame`, in the open `run` or in none.
    pub(super) fn append_agent_tool_frame(
        &mut self,
        sender: Sender<'_>,
        run: Option<Offset>,
        frame: &EncodedFrame<'_>,
    ) {
        let id_hash = hash_topic(frame);
        match frame.kind {
            Kind::ToolCall => self.add_pending_call(run, frame),
            Kind::ToolDone => self.tool_calls.mark_answered(id_hash),
            // The client may still confirm the cancellation with a `TOOL_DONE`.
            Kind::ToolCancel => self.tool_calls.close_calls(|call| call.id_hash == id_hash),
            _ => {}
        }
        self.append_entry(Some(sender), EntryContext { run, ..EntryContext::default() }, frame);
        if frame.kind == Kind::ToolCall {
            self.enforce_waiting_limit();
        }
    }

    /// Validates and records a client's tool `frame`. Returns false if its call is already answered.
    pub(super) fn accept_client_tool_frame(
        &mut self,
        sender: Sender<'_>,
        frame: &EncodedFrame<'_>,
    ) -> Result<bool, Fault> {
        if matches!(frame.kind, Kind::ToolList | Kind::ToolSchema) {
            return Ok(true);
        }
        let (id_hash, subject) = (hash_topic(frame), self.get_subject(sender));
        let (is_authorized, is_answered) = match self.tool_calls.find_call(id_hash) {
            Some(call) => (call.subject.is_none_or(|owner| owner == subject), call.is_answered),
            None => (self.may_address_unknown_call(subject, frame), false),
        };
        if frame.kind == Kind::ToolCall {
            // The id now names the client's own call.
            if is_authorized {
                self.tool_calls.remove_closed_call(id_hash);
            }
            return Ok(true);
        }
        if !is_authorized {
            let message = format!("`call_id` {:?} is not a call of the agent to this subject", frame.topic());
            return Err(Fault::new(ErrorCode::Unauthorized, message));
        }
        if frame.kind != Kind::ToolUpdate {
            self.tool_calls.mark_answered(id_hash);
        }
        Ok(!is_answered)
    }

    /// An unknown call may be another subject's that is no longer tracked, so its answer is forwarded only where
    /// that is impossible. A `TOOL_CANCEL` is also how a client withdraws a call of its own.
    fn may_address_unknown_call(&self, subject: &str, frame: &EncodedFrame<'_>) -> bool {
        let run = frame.run_id().and_then(|id| self.runs.find_by_id(&id));
        let is_own_run = run.is_none_or(|run| run.subject.as_deref().is_none_or(|owner| owner == subject));
        // Format 1 did not track calls, so the call of an older run is unknown.
        let is_untracked_run = run.is_some_and(|run| !run.has_tracked_calls);
        !self.is_shared() || is_own_run && (frame.kind == Kind::ToolCancel || is_untracked_run)
    }

    /// Records the agent's `TOOL_CALL` `frame`, and appends the `TOOL_ASSIGN` that precedes it.
    fn add_pending_call(&mut self, run: Option<Offset>, frame: &EncodedFrame<'_>) {
        let mut call = PendingCall {
            id: frame.topic().into(),
            id_hash: hash_topic(frame),
            run,
            subject: self.find_addressed_subject(run).map(Into::into),
            channel: frame.channel,
            assignee: None,
            needs_assignee: true,
        };
        // The opener needs no extension: without one, it runs every call.
        let opener = run.and_then(|start| self.session(self.runs.get(start)?.opener?));
        let opener = opener.filter(|session| session.role == PeerRole::Client && session.is_attached());
        call.assignee = opener.map(|session| session.number).or_else(|| self.find_newest_candidate(&call));
        call.needs_assignee = call.assignee.is_none();
        self.append_assignment(&call, false);
        self.tool_calls.insert_call(call);
    }

    fn find_newest_candidate(&self, call: &PendingCall) -> Option<SessionNumber> {
        self.sessions.clients().filter(|session| can_take_over(session, call)).map(|session| session.number).max()
    }

    fn append_assignment(&mut self, call: &PendingCall, is_takeover: bool) {
        let session_id = call.assignee.and_then(|number| self.session(number)).map(|session| &*session.id);
        let run = call.run.and_then(|start| self.runs.get(start)).filter(|run| run.end.is_none());
        let frame = Frame::tool_assign(call.channel, &call.id, session_id, is_takeover).in_run(run.map(|run| &*run.id));
        let context = EntryContext {
            run: run.map(|run| run.start),
            addressee: call.subject.as_deref(),
            ..EntryContext::default()
        };
        self.append_entry(None, context, &self.encode_generated_frame(frame));
    }

    /// Assigns the pending call at `index` to `assignee`, and announces that unless it already had the call.
    fn reassign_call(&mut self, index: usize, assignee: Option<SessionNumber>) {
        let is_takeover = assignee.is_some() && assignee != self.tool_calls.pending()[index].assignee;
        self.tool_calls.set_assignee(index, assignee);
        if is_takeover {
            let call = self.tool_calls.pending()[index].clone();
            self.append_assignment(&call, true);
        }
    }

    /// Assigns the calls that wait for an assignee to the client's session `number`, which has just attached.
    pub(super) fn assign_waiting_calls(&mut self, number: SessionNumber) {
        for index in 0..self.tool_calls.pending().len() {
            let call = &self.tool_calls.pending()[index];
            let is_candidate = |session: &Session| call.assignee == Some(number) || can_take_over(session, call);
            if call.needs_assignee && self.session(number).is_some_and(is_candidate) {
                self.reassign_call(index, Some(number));
            }
        }
    }

    /// Replaces the assignees that were removed, or have been detached for [`TAKEOVER_DELAY`].
    pub(super) fn replace_lost_assignees(&mut self) {
        if !self.tool_calls.take_due_deadline(self.now) {
            return;
        }
        for index in 0..self.tool_calls.pending().len() {
            let call = &self.tool_calls.pending()[index];
            let Some(number) = call.assignee.filter(|_| !call.needs_assignee) else { continue };
            let takeover_at = match self.session(number) {
                Some(session) => session.detached_since().map(|since| since + TAKEOVER_DELAY),
                None => Some(self.now),
            };
            match takeover_at {
                Some(takeover_at) if takeover_at <= self.now => {
                    let assignee = self.find_newest_candidate(call);
                    self.reassign_call(index, assignee);
                }
                Some(takeover_at) => self.tool_calls.schedule_takeover(number, takeover_at),
                None => {}
            }
        }
    }

    /// A client's new run closes its subject's calls that are in no open run, so that a reload does not repeat them.
    pub(super) fn close_stale_calls(&mut self, subject: Option<&str>) {
        let is_in_open_run =
            |call: &PendingCall| call.run.and_then(|start| self.runs.get(start)).is_some_and(|run| run.end.is_none());
        let is_own = |call: &PendingCall| subject.is_none_or(|subject| call.belongs_to(subject));
        self.tool_calls.close_calls(|call| is_own(call) && !is_in_open_run(call));
    }
}

fn can_take_over(session: &Session, call: &PendingCall) -> bool {
    session.is_attached() && session.extensions.contains(Extension::ToolAssignment) && call.belongs_to(&session.subject)
}
