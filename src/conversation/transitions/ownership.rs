//! Which subject a run belongs to. Only a shared conversation records it: a private one has a single subject.

use super::append::Sender;
use crate::conversation::state::Conversation;
use crate::format::Offset;
use crate::wire::{EncodedFrame, ErrorCode, Fault, PeerRole, json};

impl Conversation {
    /// The subject of the run that `sender` opens with the `RUN_STARTED` `frame`.
    pub(super) fn select_run_subject(&self, sender: Sender<'_>, frame: &EncodedFrame<'_>) -> Option<Box<str>> {
        if !self.is_shared() {
            return None;
        }
        if sender.role == PeerRole::Client {
            return Some(self.get_subject(sender).into());
        }
        let frame = frame.unpack();
        let members = json::parse_members(frame.payload()).unwrap_or_default();
        let named = members.get("subject").and_then(|subject| json::parse_string(subject.get()));
        named.as_deref().or_else(|| self.agent.find_addressed_subject()).map(Into::into)
    }

    /// The subject of the agent's frame in `run`, or in no run.
    pub(super) fn find_addressed_subject(&self, run: Option<Offset>) -> Option<&str> {
        match run.and_then(|start| self.runs.get(start)) {
            Some(run) => run.subject.as_deref(),
            None => self.agent.find_addressed_subject(),
        }
    }

    /// Rejects a client's input to a `run` that another subject opened. The agent would act on it for that subject.
    pub(super) fn check_run_writer(&self, sender: Sender<'_>, run: Option<Offset>) -> Result<(), Fault> {
        let run = run.filter(|_| sender.role == PeerRole::Client).and_then(|start| self.runs.get(start));
        let is_other_subject = |subject: &str| subject != self.get_subject(sender);
        match run.filter(|run| !run.is_opened_by_agent && run.subject.as_deref().is_some_and(is_other_subject)) {
            Some(run) => {
                Err(Fault::new(ErrorCode::Unauthorized, format!("`run_id` {:?} belongs to another subject", run.id)))
            }
            None => Ok(()),
        }
    }
}
