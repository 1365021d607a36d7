//! Times out a detached agent, and the runs and prompts that wait for an agent.

use crate::conversation::state::Conversation;
use crate::format::{Offset, SessionNumber};
use crate::wire::{ErrorCode, Fault, Frame, Seq, Timestamp};
use std::time::Duration;

/// A worker that never answered the `HAI` may not know the session, so it is replaced sooner.
const MAX_HANDSHAKE_GRACE: Duration = Duration::from_secs(3);

impl Conversation {
    /// The agent's session and when it expires, if it is detached.
    fn agent_session_expiry(&self) -> Option<(SessionNumber, Timestamp)> {
        let (session, grace) = (self.agent_session()?, self.limits.agent_grace);
        let grace = if session.received > Seq(0) { grace } else { grace.min(MAX_HANDSHAKE_GRACE) };
        Some((session.number, session.detached_since()? + grace))
    }

    /// When a run or prompt that has waited for an agent since `waiting_since` times out.
    fn agent_timeout_at(&self, waiting_since: Timestamp) -> Option<Timestamp> {
        Some(self.agent.absent_since()?.max(waiting_since) + self.limits.agent_grace)
    }

    fn has_timed_out(&self, waiting_since: Timestamp) -> bool {
        self.agent_timeout_at(waiting_since).is_some_and(|deadline| deadline <= self.now)
    }

    pub(super) fn agent_deadline(&self) -> Option<Timestamp> {
        self.agent.absent_since()?;
        let prompt_at = self.agent.first_unnotified_prompt().map(|prompt| prompt.at);
        let timeouts = self.runs.open().map(|run| run.at).chain(prompt_at).filter_map(|at| self.agent_timeout_at(at));
        timeouts.chain(self.agent_session_expiry().map(|(_, expires_at)| expires_at)).min()
    }

    pub(super) fn enforce_agent_grace(&mut self) {
        if let Some((number, _)) = self.agent_session_expiry().filter(|(_, expires_at)| *expires_at <= self.now) {
            self.handle_agent_loss(number, None);
        }
        let message = format!("no agent served the conversation within {} ms", self.limits.agent_grace.as_millis());
        let fault = Fault::new(ErrorCode::AgentLost, message);
        let timed_out: Vec<Offset> =
            self.runs.open().filter(|run| self.has_timed_out(run.at)).map(|run| run.start).collect();
        for start in timed_out {
            self.terminate_run(start, |id| Frame::run_error(id, &fault));
        }
        while let Some(prompt) = self.agent.first_unnotified_prompt().filter(|prompt| self.has_timed_out(prompt.at)) {
            self.agent.mark_notified(&prompt);
            if prompt.run.is_none() {
                self.notify_clients(&fault);
            }
        }
    }
}
