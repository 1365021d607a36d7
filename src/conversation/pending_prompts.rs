//! The open runs whose client has not finished its prompt.

use crate::format::v2::Visibility;
use crate::format::v2::macros::message;
use crate::format::{Offset, SessionNumber};
use crate::wire::{Kind, PeerRole, Timestamp};
use std::time::Duration;

/// How long a client's new session has to resend a prompt, after the session that started it was removed. It
/// exceeds the clients' maximum reconnect delay of 3 s.
const RESEND_TIMEOUT: Duration = Duration::from_secs(5);

message! {
    #[derive(Debug, Default)]
    pub(super) struct PendingPrompts {
        1 => prompts: Vec<PendingPrompt>,
    }
}

message! {
    #[derive(Debug)]
    struct PendingPrompt {
        1 => run: Offset,
        /// The session that opened the run, or sent the latest frame of its prompt.
        2 => writer: SessionNumber,
        3 => has_started: bool,
        /// The prompt of a chat turn ends with its request message.
        4 => needs_request: bool,
        5 => timeout_at: Option<Timestamp>,
    }
}

impl PendingPrompts {
    pub fn insert_run(&mut self, run: Offset, writer: SessionNumber, needs_request: bool) {
        self.prompts.push(PendingPrompt { run, writer, has_started: false, needs_request, timeout_at: None });
    }

    pub fn remove_run(&mut self, run: Offset) {
        self.prompts.retain(|prompt| prompt.run != run);
    }

    /// Records a frame that the session `number` sent in `run`.
    #[inline]
    pub fn record_frame(
        &mut self,
        run: Offset,
        role: PeerRole,
        number: SessionNumber,
        kind: Kind,
        visibility: Visibility,
    ) {
        let Some(prompt) = self.prompts.iter_mut().find(|prompt| prompt.run == run) else { return };
        let is_complete = match role {
            // An agent that works on a run with no message needs none.
            PeerRole::Agent => !prompt.has_started,
            PeerRole::Client if kind.is_message() || kind == Kind::AudioChunk => {
                (prompt.writer, prompt.has_started, prompt.timeout_at) = (number, true, None);
                let last_message = if prompt.needs_request { Visibility::Request } else { Visibility::Normal };
                kind == Kind::MessageEnd && visibility == last_message
            }
            PeerRole::Client => false,
        };
        if is_complete {
            self.remove_run(run);
        }
    }

    /// The session that has started the prompt of `run`, and has not finished it.
    pub fn find_writer(&self, run: Offset) -> Option<SessionNumber> {
        self.prompts.iter().find(|prompt| prompt.run == run && prompt.has_started).map(|prompt| prompt.writer)
    }

    /// Starts the timeouts of the removed session `number`. A run with no message gets `agent_grace`, in which the
    /// agent may still start on it.
    pub fn start_timeouts(&mut self, number: SessionNumber, now: Timestamp, agent_grace: Duration) {
        for prompt in self.prompts.iter_mut().filter(|prompt| prompt.writer == number) {
            prompt.timeout_at = Some(now + if prompt.has_started { RESEND_TIMEOUT } else { agent_grace });
        }
    }

    pub fn deadline(&self) -> Option<Timestamp> {
        self.prompts.iter().filter_map(|prompt| prompt.timeout_at).min()
    }

    /// Removes the runs that have timed out at `now`, and returns their start offsets.
    pub fn take_timed_out_runs(&mut self, now: Timestamp) -> Vec<Offset> {
        let has_timed_out = |prompt: &mut PendingPrompt| prompt.timeout_at.is_some_and(|timeout_at| timeout_at <= now);
        self.prompts.extract_if(.., has_timed_out).map(|prompt| prompt.run).collect()
    }
}
