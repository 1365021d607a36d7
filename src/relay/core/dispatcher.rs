//! Decides when a conversation that has no agent asks for one.

use crate::conversation::{Conversation, Session};
use crate::wire::Timestamp;
use std::time::Duration;

/// How often selection is retried. A worker that connects to this node triggers it at once.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// How long the conversation waits for its next agent after a built-in one was detached.
const REATTACH_DELAY: Duration = Duration::from_secs(5);

/// The driver's response to [`SelectAgent`](super::action::Action::SelectAgent).
pub(crate) enum AgentSelection<C> {
    /// The gateway serves the agent itself.
    BuiltIn {
        session_id: Box<str>,
    },
    /// A worker on this node, whose token has the `sub` `subject`.
    Worker {
        session_id: Box<str>,
        connection: C,
        subject: Box<str>,
    },
    /// Another node has been asked to attach one of its workers.
    Remote,
    Unavailable,
}

#[derive(Default)]
pub(super) struct Dispatcher {
    next_attempt_at: Timestamp,
    /// Whether another node has asked for one of this node's workers.
    prefers_local_worker: bool,
    is_remote_dispatch_pending: bool,
    /// Whether an agent is being selected or attached.
    is_attaching: bool,
}

impl Dispatcher {
    /// If an agent should be selected now, returns whether it may be another node's.
    pub fn poll_selection(&mut self, conversation: &Conversation, now: Timestamp) -> Option<bool> {
        if !conversation.needs_agent() {
            (self.prefers_local_worker, self.is_remote_dispatch_pending) = (false, false);
            return None;
        }
        if self.is_attaching || now < self.next_attempt_at {
            return None;
        }
        self.is_attaching = true;
        // A node that received a dispatch request, or whose own went unanswered, does not forward the conversation.
        Some(!self.prefers_local_worker && !self.is_remote_dispatch_pending)
    }

    pub fn handle_selection<C>(&mut self, selection: &AgentSelection<C>, now: Timestamp) {
        self.is_remote_dispatch_pending = matches!(selection, AgentSelection::Remote);
        if matches!(selection, AgentSelection::Remote | AgentSelection::Unavailable) {
            (self.is_attaching, self.next_attempt_at) = (false, now + RETRY_INTERVAL);
        }
    }

    /// The selected agent's `Attach` has been applied, whether or not it succeeded.
    pub fn handle_attach_finished(&mut self) {
        self.is_attaching = false;
    }

    /// Another node has asked for one of this node's workers.
    pub fn handle_remote_request(&mut self, conversation: &Conversation) {
        self.prefers_local_worker = conversation.needs_agent();
        self.retry_now();
    }

    pub fn handle_local_agent_detached(&mut self, now: Timestamp) {
        self.next_attempt_at = now + REATTACH_DELAY;
    }

    pub fn retry_now(&mut self) {
        self.next_attempt_at = Timestamp(0);
    }

    /// When selection is next attempted, if the conversation is waiting for an agent.
    pub fn deadline(&self, conversation: &Conversation) -> Option<Timestamp> {
        (conversation.needs_agent() && !self.is_attaching).then_some(self.next_attempt_at)
    }

    /// Whether an agent is attached, or about to be.
    pub fn has_agent(&self, conversation: &Conversation) -> bool {
        conversation.agent_session().map_or(self.is_remote_dispatch_pending || self.is_attaching, Session::is_attached)
    }
}
