//! Dispatches the commands of a batch.

use crate::conversation::effect::{Effect, Outcome};
use crate::conversation::state::Conversation;
use crate::format::v2::{Batch, Command, Cursor, SentBatch};
use crate::format::{DecodeError, Offset, RequestId, SessionEpoch};
use crate::wire::{PeerRole, Seq};

impl Conversation {
    /// Applies `batch`. Returns whether any session may now have more frames to send or more credit to grant, other
    /// than a client session that it has created.
    pub fn apply(&mut self, batch: Batch<'_>) -> Result<bool, DecodeError> {
        self.now = self.now.max(batch.at);
        let (mut has_changes, first_new_offset) = (false, self.log.end());
        for command in batch {
            has_changes |= self.apply_command(command?);
        }
        self.release_idle_agent();
        self.release_stale_agent();
        if self.log.should_seal(self.seed()) {
            self.log.update_fill_rate(self.now, &self.limits);
            self.seal_block();
            self.log.reserve_tail(self.seed());
            // No session has been able to read this batch's entries yet.
            self.enforce_size_limits(first_new_offset);
        }
        let is_part_of_join = |effect: &Effect| {
            matches!(
                effect,
                Effect::IndexLookupKey(_) | Effect::RequestCompleted(_, Outcome::Attached { is_new: true, .. })
            )
        };
        Ok(has_changes || !self.effects.iter().all(is_part_of_join))
    }

    #[inline]
    fn apply_command(&mut self, command: Command<'_>) -> bool {
        self.dirty_since.get_or_insert(self.now);
        self.record_listing_change(&command);
        match command {
            Command::Frame { session_epoch, seq, size, frame } => self.receive_frame(session_epoch, seq, size, &frame),
            Command::Progress { session_epoch, received, rejections_sent_through, cursor, sends } => {
                return self.record_progress(session_epoch, received, rejections_sent_through, cursor, &sends);
            }
            Command::RefuseFrame(refused) => self.refuse_frame(*refused),
            Command::SetLimits(limits) => self.limits = limits,
            Command::Attach(request_id, attach) => {
                let (role, log_end) = (attach.role, self.log.end());
                self.complete_request(request_id, |this| {
                    this.attach_session(*attach).unwrap_or_else(Outcome::Rejected)
                });
                return role == PeerRole::Agent || self.log.end() != log_end;
            }
            Command::Detach(session_epoch) => self.detach_session(session_epoch),
            Command::ReplaceSession { subject, id } => self.replace_session(subject, id),
            Command::StartResponse { session_epoch, message } => self.start_response(session_epoch, message),
            Command::CreateRun(request_id, request) => {
                self.complete_request(request_id, |this| this.create_run(*request))
            }
            Command::CancelRun(request_id, run_id, subject) => {
                self.complete_request(request_id, |this| this.cancel_run_by_id(run_id, subject))
            }
            Command::Erase(request_id) => self.complete_request(request_id, Self::delete_conversation),
            Command::SetExtensions(session_epoch, extensions) => {
                if let Some(session) = self.sessions.get_current(session_epoch) {
                    session.extensions = extensions;
                }
            }
            Command::PostMessages(request_id, request) => {
                self.complete_request(request_id, |this| {
                    this.post_messages(*request).unwrap_or_else(Outcome::Rejected)
                });
            }
            Command::RemoveRunReports(request_id, through) => {
                self.complete_request(request_id, |this| this.remove_run_reports(through));
            }
            Command::Tick => self.handle_tick(),
        }
        true
    }

    fn complete_request(&mut self, request_id: RequestId, execute: impl FnOnce(&mut Self) -> Outcome) {
        let outcome = execute(self);
        self.effects.push(Effect::RequestCompleted(request_id, outcome));
    }

    /// Returns whether the session was fenced, or clients have more credit.
    fn record_progress(
        &mut self,
        session_epoch: SessionEpoch,
        received: Seq,
        rejections_sent_through: Seq,
        cursor: Cursor,
        sends: &SentBatch<'_>,
    ) -> bool {
        let Some(session) = self.sessions.get_current(session_epoch) else {
            self.effects.push(Effect::Fenced(session_epoch));
            return true;
        };
        session.received = session.received.max(received);
        session.rejections.retain(|(seq, _)| *seq > rejections_sent_through);
        session.cursor = cursor;
        session.sent_log.extend(sends, self.now);
        self.log.add_sent_log_size(sends.items.len());
        let frees_credit = session.role == PeerRole::Agent && self.agent.record_progress(session);
        if frees_credit {
            self.reject_unsupported_turns();
        }
        frees_credit
    }

    fn start_response(&mut self, session_epoch: SessionEpoch, message_start: Offset) {
        let prompt = self.sessions.get_current(session_epoch).and_then(|_| self.agent.take_prompt(message_start));
        let Some(prompt) = prompt else { return };
        if let Some(subject) = &prompt.subject {
            self.agent.set_latest_subject(subject);
        }
        if let Some(run) = prompt.run.and_then(|start| self.runs.get_mut(start)) {
            run.is_claimed = true;
        }
    }
}
