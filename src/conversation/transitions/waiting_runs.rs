//! The open runs that wait for a client: for its answer to a tool call, or for the rest of its prompt.

use crate::conversation::runs::Run;
use crate::conversation::session::Session;
use crate::conversation::state::Conversation;
use crate::format::Offset;
use crate::wire::{ErrorCode, Fault, Frame};

/// Waiting runs do not count towards `max_runs`, so this bounds them.
const MAX_WAITING_RUNS: usize = 64;

impl Conversation {
    /// Whether `run` is open, and cannot continue until a client acts.
    pub fn is_waiting(&self, run: &Run) -> bool {
        run.end.is_none() && (self.tool_calls.has_pending_call(run.start) || self.is_prompt_interrupted(run))
    }

    /// Whether the client of `run` disconnected in the middle of its prompt. It may still resume.
    pub(super) fn is_prompt_interrupted(&self, run: &Run) -> bool {
        let writer = self.pending_prompts.find_writer(run.start);
        writer.is_some_and(|number| !self.session(number).is_some_and(Session::is_attached))
    }

    /// The number of runs that count towards `max_runs`.
    pub(super) fn count_active_runs(&self) -> usize {
        self.runs.open().filter(|run| !self.is_waiting(run)).count()
    }

    /// Cancels the oldest waiting runs beyond [`MAX_WAITING_RUNS`].
    pub(super) fn enforce_waiting_limit(&mut self) {
        let starts: Vec<Offset> = self.runs.open().filter(|run| self.is_waiting(run)).map(|run| run.start).collect();
        for start in &starts[..starts.len().saturating_sub(MAX_WAITING_RUNS)] {
            self.abort_run(*start, |id| Frame::run_finished(id, "CANCELLED"));
        }
    }

    /// Ends the runs whose prompt can no longer be finished, because its session was removed.
    pub(super) fn end_abandoned_runs(&mut self) {
        for start in self.pending_prompts.take_timed_out_runs(self.now) {
            let fault = Fault::new(ErrorCode::ClientLost, "the client's session ended before its prompt was complete");
            self.abort_run(start, |id| Frame::run_error(id, &fault));
        }
    }
}
