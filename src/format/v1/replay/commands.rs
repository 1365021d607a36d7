//! Dispatches the commands of a batch, and handles REST requests and deadlines.

use super::append::Sender;
use super::components::{find_current_session, hash_id};
use crate::format::v1::types::{Command, Conversation, CreateRun, Session, decode_next};
use crate::format::{DecodeError, SessionNumber};
use crate::wire::{Channel, EncodedFrame, ErrorCode, Fault, Frame, PeerRole, Seq, Timestamp, json};
use std::time::Duration;

impl Conversation {
    pub fn apply_batch(&mut self, mut batch: &[u8]) -> Result<(), DecodeError> {
        let (_origin, at): (u32, Timestamp) = decode_next(&mut batch)?;
        self.now = self.now.max(at);
        let first_new_offset = self.log.end;
        while !batch.is_empty() {
            self.dirty_since.get_or_insert(self.now);
            self.apply_command(decode_next(&mut batch)?);
        }
        self.release_idle_agent();
        if self.log.should_seal(self.seed()) {
            self.log.is_high_rate = self.limits.max_size.min(self.limits.max_audio_size) >= 8 << 20
                && self.log.unsealed_size as u64 / 64 >= self.now.0.saturating_sub(self.log.last_filled_at.0);
            self.log.last_filled_at = self.now;
            self.seal_block();
            self.enforce_size_limits(first_new_offset);
        }
        Ok(())
    }

    fn apply_command(&mut self, command: Command<'_>) {
        match command {
            Command::Frame(session_epoch, seq, size, frame) => {
                let Some(session) = find_current_session(&mut self.sessions, session_epoch) else { return };
                session.received = session.received.max(seq);
                let sender = Sender { role: session.role, session: Some(session.number), size };
                if let Err(fault) = self.handle_frame(sender, &frame) {
                    self.reject_frame(session_epoch, seq, fault.with_related_id(&frame.id()));
                }
            }
            Command::Progress(progress) => self.record_progress(progress),
            Command::SetLimits(limits) => self.limits = limits,
            Command::Attach(_, attach) => self.attach_session(attach),
            Command::Detach(session_epoch) => self.detach_session(session_epoch),
            Command::ReplaceSession { subject, id } => self.replace_session(subject, id),
            Command::StartResponse(session_epoch, message_start) => {
                if find_current_session(&mut self.sessions, session_epoch).is_some()
                    && let Some(index) = self.agent.prompts.iter().position(|prompt| prompt.start == message_start)
                    && let Some(run) =
                        self.agent.prompts.remove(index).and_then(|prompt| self.runs.get_mut(prompt.run?))
                {
                    run.is_claimed = true;
                }
            }
            Command::CreateRun(_, request) => _ = self.create_run(request),
            Command::CancelRun(_, run_id) => {
                if self.runs.find_by_id(run_id).is_some_and(|run| run.end.is_none()) {
                    let (sender, frame) = self.encode_request_frame(Frame::run_cancel(run_id, None));
                    _ = self.cancel_run(sender, &frame);
                }
            }
            Command::Erase(_) => {
                self.erase_state();
                self.collect_garbage();
            }
            Command::Tick => self.handle_tick(),
        }
    }

    fn create_run(&mut self, request: CreateRun) -> Result<(), Fault> {
        let key_hash = request.key.as_deref().map(hash_id);
        if key_hash.is_some() && self.runs.runs.iter().any(|run| run.idempotency_key_hash == key_hash)
            || !self.runs.open_starts.is_empty()
            || json::escape(&request.prompt).len() as u64 > self.limits.max_message_size
        {
            return Ok(());
        }
        self.create_if_absent(request.metadata);
        let (sender, frame) = self.encode_request_frame(Frame::run_started(&request.run_id));
        self.start_run(sender, &frame, key_hash)?;
        Frame::message(Channel::USER, &request.message_id, &request.prompt).try_for_each(|frame| {
            let (sender, frame) = self.encode_request_frame(frame.in_run(Some(&request.run_id)));
            self.handle_frame(sender, &frame)
        })
    }

    fn encode_request_frame(&self, frame: Frame<'static>) -> (Sender, EncodedFrame<'static>) {
        let sender = Sender { role: PeerRole::Client, session: None, size: frame.payload().len() as u32 };
        (sender, self.encode_generated_frame(frame))
    }

    fn erase_state(&mut self) {
        self.log.clear();
        (self.metadata, self.sessions, self.messages, self.runs, self.agent) = Default::default();
    }

    /// A time no later than the first deadline, or `None` if the conversation does not exist.
    pub fn first_deadline(&self) -> Option<Timestamp> {
        self.metadata.as_ref()?;
        let is_active = self.dirty_since.is_some()
            || !self.runs.open_starts.is_empty()
            || self.agent.first_unnotified_prompt().is_some()
            || !self.sessions.is_empty();
        let reindex_deadline = self.lookup_keys_indexed_at + self.lookup_key_ttl() / 2;
        Some(
            self.retention_deadline()
                .filter(|_| !is_active)
                .map_or(self.now, |deadline| deadline.min(reindex_deadline)),
        )
    }

    fn retention_deadline(&self) -> Option<Timestamp> {
        let has_history = self.log.history_start_offset < self.log.end;
        if has_history {
            Some(self.last_frame_at + self.limits.retention)
        } else {
            self.sessions.is_empty().then_some(self.now)
        }
    }

    fn handle_tick(&mut self) {
        let is_expired = |session: &&Session| {
            session.role == PeerRole::Client
                && session.detached_since().is_some_and(|since| since + self.limits.session_ttl <= self.now)
        };
        let expired: Vec<SessionNumber> =
            self.sessions.iter().filter(is_expired).map(|session| session.number).collect();
        expired.into_iter().for_each(|number| self.remove_session(number));
        self.enforce_agent_grace();
        self.release_idle_agent();
        if self.retention_deadline().is_some_and(|deadline| deadline <= self.now) {
            let is_attached_client =
                |session: &Session| session.role == PeerRole::Client && session.detached_since().is_none();
            if self.sessions.iter().any(is_attached_client) && self.open_starts().next().is_none() {
                self.seal_block();
                self.log.clear();
                self.handle_truncation(true);
                self.runs = Default::default();
            } else {
                self.erase_state();
            }
        }
        if self.metadata.is_some() && self.lookup_keys_indexed_at + self.lookup_key_ttl() / 2 <= self.now {
            self.lookup_keys_indexed_at = self.now;
            let run_keys = self.runs.runs.iter().filter_map(|run| self.run_lookup_key(&run.id));
            self.lookup_keys = self.sessions.iter().filter_map(Session::lookup_key).chain(run_keys).collect();
        }
        self.collect_garbage();
    }

    fn enforce_agent_grace(&mut self) {
        let (now, grace) = (self.now, self.limits.agent_grace);
        if let Some(session) = self.get_session(self.agent.session_number)
            && let Some(since) = session.detached_since()
            && since + if session.received > Seq(0) { grace } else { grace.min(Duration::from_secs(3)) } <= now
        {
            self.handle_agent_loss(session.number);
        }
        let Some(absent_since) = self.agent.absent_since else { return };
        let has_timed_out = |waiting_since: Timestamp| absent_since.max(waiting_since) + grace <= now;
        let fault = Fault::new(ErrorCode::AgentLost, "no agent served the conversation within the grace");
        for start in self.runs.open().filter(|run| has_timed_out(run.at)).map(|run| run.start).collect::<Vec<_>>() {
            self.terminate_run(start, |id| Frame::run_error(id, &fault));
        }
        while let Some(prompt) = self.agent.first_unnotified_prompt().filter(|prompt| has_timed_out(prompt.at)) {
            self.agent.notified_before = prompt.end.next();
            if prompt.run.is_none() {
                self.notify_clients(&fault);
            }
        }
    }
}
