//! Creates and cancels runs for REST requests, by generating the frames that a client would send.

use super::append::Identity;
use crate::conversation::effect::Outcome;
use crate::conversation::id_hash::hash_id;
use crate::conversation::state::Conversation;
use crate::format::v2::CreateRun;
use crate::wire::{Channel, Frame, json};

impl Conversation {
    pub(super) fn create_run(&mut self, request: CreateRun) -> Outcome {
        let key_hash = request.key.as_deref().map(hash_id);
        if let Some(run) = key_hash.and_then(|key_hash| self.runs.find_by_idempotency_key(key_hash)) {
            return Outcome::RunCreated(run.id.clone(), run.at);
        }
        if self.runs.open().any(|run| !self.is_prompt_interrupted(run)) {
            return Outcome::Conflict;
        }
        let size = json::escape(&request.prompt).len() as u64;
        if let Err(fault) = self.check_agent(&request.metadata).and_then(|()| self.check_message_size(size)) {
            return Outcome::Rejected(fault);
        }
        let identity = Identity { subject: &request.metadata.subject, claims: request.claims.as_deref() };
        self.create_if_absent(request.metadata.clone());
        self.writers.record_start(hash_id(identity.subject), self.log.end());
        let (sender, frame) = self.encode_request_frame(identity, Frame::run_started(&request.run_id));
        let mut result = self.start_run(sender, &frame, key_hash);
        for frame in Frame::message(Channel::USER, &request.message_id, &request.prompt) {
            let (sender, frame) = self.encode_request_frame(identity, frame.in_run(Some(&request.run_id)));
            result = result.and_then(|()| self.handle_frame(sender, &frame));
        }
        result.map_or_else(Outcome::Rejected, |()| Outcome::RunCreated(request.run_id, self.now))
    }

    pub(super) fn cancel_run_by_id(&mut self, run_id: &str, subject: &str) -> Outcome {
        match self.runs.find_by_id(run_id).map(|run| run.end) {
            None => Outcome::NotFound,
            Some(Some(_)) => Outcome::Cancelled(false),
            Some(None) => {
                let (sender, frame) =
                    self.encode_request_frame(Identity { subject, claims: None }, Frame::run_cancel(run_id, None));
                self.cancel_run(sender, &frame).map_or(Outcome::NotFound, Outcome::Cancelled)
            }
        }
    }
}
