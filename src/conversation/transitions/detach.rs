//! Detaches and removes sessions, and ends the work of a lost agent.

use super::tools::TAKEOVER_DELAY;
use crate::conversation::agent::Prompt;
use crate::conversation::effect::Effect;
use crate::conversation::id_hash::hash_session;
use crate::conversation::session::ConnectionState;
use crate::conversation::state::Conversation;
use crate::format::{Offset, SessionEpoch, SessionNumber};
use crate::wire::{ErrorCode, Fault, Frame, PeerRole};

impl Conversation {
    pub(super) fn detach_session(&mut self, session_epoch: SessionEpoch) {
        let Some(session) = self.sessions.get_current(session_epoch) else { return };
        session.set_connection(ConnectionState::Detached(self.now));
        match session.role {
            PeerRole::Client => self.tool_calls.schedule_takeover(session.number, self.now + TAKEOVER_DELAY),
            PeerRole::Agent => self.agent.mark_absent(self.now),
        }
        if session.is_built_in {
            // A built-in agent cannot resume, so it gets no grace period.
            self.handle_agent_loss(session_epoch.number, None);
        }
    }

    /// Removes the client session whose `id` a new session of `subject` reuses.
    pub(super) fn replace_session(&mut self, subject: &str, id: &str) {
        if let Some(number) = self.find_session(PeerRole::Client, subject, id).map(|session| session.number) {
            self.remove_session(number, None);
        }
        self.tombstones.remove(hash_session(subject, id));
    }

    pub(super) fn remove_session(&mut self, number: SessionNumber, fault: Option<Fault>) {
        let Some(session) = self.sessions.remove(number) else { return };
        match session.role {
            PeerRole::Client => {
                self.messages.abort_client_messages(|message| message.writer == Some(number));
                self.pending_prompts.start_timeouts(number, self.now, self.limits.agent_grace);
                self.tool_calls.schedule_takeover(number, self.now);
                self.tombstones.record_removal(hash_session(&session.subject, &session.id));
            }
            PeerRole::Agent => self.agent.clear_session(self.now),
        }
        self.effects.push(Effect::SessionRemoved(Box::new(session), fault));
    }

    pub(super) fn release_idle_agent(&mut self) {
        if let (Some(number), 1) = (self.agent.session_number(), self.sessions.len())
            && self.runs.open_count() == 0
            && !self.has_backlog()
        {
            let fault = Fault::new(ErrorCode::SessionEnded, "the conversation has no client session and no open run");
            self.agent.remove_prompts(|_| true);
            self.truncate_messages(|message| message.role == PeerRole::Agent, None);
            self.remove_session(number, Some(fault));
        }
    }

    /// Replaces an agent whose context is stale, once there is a new message for it and it has no work in progress.
    /// Its successor gets the current context, so an agent needs no code for edits and imports.
    pub(super) fn release_stale_agent(&mut self) {
        let Some(number) = self.agent.session_number().filter(|_| self.is_context_stale) else { return };
        let has_open_message = |role| self.messages.open().any(|open| open.role == role);
        let is_unsent = |prompt: &Prompt| self.agent.backlog().contains(prompt.end);
        let has_input = has_open_message(PeerRole::Client) || self.agent.prompts().any(is_unsent);
        let is_busy = || {
            has_open_message(PeerRole::Agent)
                || self.runs.open().any(|run| run.is_claimed)
                || self.agent.prompts().any(|prompt| prompt.run.is_some() && !is_unsent(prompt))
        };
        if has_input && !is_busy() {
            let fault = Fault::new(ErrorCode::SessionEnded, "the conversation's messages have changed");
            self.remove_session(number, Some(fault));
        }
    }

    /// Removes the agent's session, and ends its messages and claimed runs. Other runs stay open for a successor.
    pub(super) fn handle_agent_loss(&mut self, number: SessionNumber, session_fault: Option<Fault>) {
        self.remove_session(number, session_fault);
        let fault = Fault::new(ErrorCode::AgentLost, "the agent was lost before it finished");
        let claimed_starts: Vec<Offset> = self.runs.open().filter(|run| run.is_claimed).map(|run| run.start).collect();
        for start in claimed_starts {
            self.terminate_run(start, |id| Frame::run_error(id, &fault));
        }
        self.truncate_messages(|message| message.role == PeerRole::Agent, Some(&fault));
    }
}
