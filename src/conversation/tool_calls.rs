//! The agent's recent tool calls: who may answer each, and which session runs it.

use super::bounded::push_bounded;
use crate::format::v2::macros::message;
use crate::format::{Offset, SessionNumber};
use crate::wire::{Channel, Timestamp};

const MAX_PENDING_CALLS: usize = 256;
const MAX_CLOSED_CALLS: usize = 256;

message! {
    #[derive(Debug, Default)]
    pub(super) struct ToolCalls {
        /// Oldest first.
        1 => pending: Vec<PendingCall>,
        2 => closed: Vec<ClosedCall>,
        /// When a detached or removed assignee must next be replaced.
        3 => takeover_at: Option<Timestamp>,
    }
}

message! {
    /// A call that a client is expected to run.
    #[derive(Clone, Debug)]
    pub(super) struct PendingCall {
        1 => pub id: Box<str>,
        2 => pub id_hash: u64,
        3 => pub run: Option<Offset>,
        /// The only subject that may answer it, or `None` for any client.
        4 => pub subject: Option<Box<str>>,
        5 => pub channel: Channel,
        /// The session that was assigned it last.
        6 => pub assignee: Option<SessionNumber>,
        /// Whether it waits for a session of its subject to attach.
        7 => pub needs_assignee: bool,
    }
}

message! {
    /// A call that is no longer assigned to anyone. Its subject may still answer it, unless it `is_answered`.
    #[derive(Debug)]
    struct ClosedCall {
        1 => id_hash: u64,
        2 => subject: Option<Box<str>>,
        3 => is_answered: bool,
    }
}

/// What is known about a pending or closed call.
pub(super) struct KnownCall<'a> {
    pub subject: Option<&'a str>,
    pub is_answered: bool,
}

impl PendingCall {
    pub fn belongs_to(&self, subject: &str) -> bool {
        self.subject.as_deref().is_none_or(|owner| owner == subject)
    }
}

impl ToolCalls {
    pub fn pending(&self) -> &[PendingCall] {
        &self.pending
    }

    pub fn has_pending_call(&self, run: Offset) -> bool {
        self.pending.iter().any(|call| call.run == Some(run))
    }

    pub fn find_call(&self, id_hash: u64) -> Option<KnownCall<'_>> {
        let pending = self.pending.iter().find(|call| call.id_hash == id_hash);
        pending.map(|call| KnownCall { subject: call.subject.as_deref(), is_answered: false }).or_else(|| {
            let call = self.closed.iter().find(|call| call.id_hash == id_hash)?;
            Some(KnownCall { subject: call.subject.as_deref(), is_answered: call.is_answered })
        })
    }

    /// Adds `call`, which replaces any earlier call with its id.
    pub fn insert_call(&mut self, call: PendingCall) {
        self.pending.retain(|pending| pending.id_hash != call.id_hash);
        self.remove_closed_call(call.id_hash);
        if self.pending.len() >= MAX_PENDING_CALLS {
            let oldest_id_hash = self.pending[0].id_hash;
            self.close_calls(|pending| pending.id_hash == oldest_id_hash);
        }
        self.pending.push(call);
    }

    /// Stops assigning the calls that `matches` selects.
    pub fn close_calls(&mut self, matches: impl Fn(&PendingCall) -> bool) {
        for PendingCall { id_hash, subject, .. } in self.pending.extract_if(.., |call| matches(call)) {
            push_bounded(&mut self.closed, ClosedCall { id_hash, subject, is_answered: false }, MAX_CLOSED_CALLS);
        }
    }

    pub fn mark_answered(&mut self, id_hash: u64) {
        self.close_calls(|call| call.id_hash == id_hash);
        self.closed.iter_mut().filter(|call| call.id_hash == id_hash).for_each(|call| call.is_answered = true);
    }

    pub fn remove_closed_call(&mut self, id_hash: u64) {
        self.closed.retain(|call| call.id_hash != id_hash);
    }

    /// Assigns the pending call at `index` to `assignee`, or with `None` makes it wait for one.
    pub fn set_assignee(&mut self, index: usize, assignee: Option<SessionNumber>) {
        let call = &mut self.pending[index];
        (call.assignee, call.needs_assignee) = (assignee.or(call.assignee), assignee.is_none());
    }

    /// Sets the deadline to at most `takeover_at`, if the session `number` is an assignee.
    pub fn schedule_takeover(&mut self, number: SessionNumber, takeover_at: Timestamp) {
        if self.pending.iter().any(|call| call.assignee == Some(number) && !call.needs_assignee) {
            self.takeover_at = Some(self.takeover_at.map_or(takeover_at, |earlier| earlier.min(takeover_at)));
        }
    }

    pub fn deadline(&self) -> Option<Timestamp> {
        self.takeover_at
    }

    /// Clears the deadline and returns true, if it has passed at `now`.
    pub fn take_due_deadline(&mut self, now: Timestamp) -> bool {
        self.takeover_at.take_if(|takeover_at| *takeover_at <= now).is_some()
    }
}
