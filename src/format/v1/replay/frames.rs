//! Validates data frames.

use super::append::{EntryContext, Sender};
use super::components::{hash_id, push_bounded};
use crate::format::Offset;
use crate::format::v1::types::{Channel, Conversation, OpenMessage, Prompt, Run};
use crate::wire::{EncodedFrame, ErrorCode, Fault, Frame, Kind, PeerRole, json};
use std::borrow::Cow;

impl Conversation {
    pub(super) fn handle_frame(&mut self, sender: Sender, frame: &EncodedFrame<'_>) -> Result<(), Fault> {
        if !frame.kind.is_message() {
            self.check_frame(frame, 0)?;
        }
        match frame.kind {
            Kind::MessagePart | Kind::MessageEnd => self.continue_message(sender, frame),
            Kind::MessageStart => self.start_message(sender, frame),
            Kind::RunStarted => self.start_run(sender, frame, None),
            Kind::RunFinished | Kind::RunError => self.finish_run(sender, frame),
            Kind::RunCancel => self.cancel_run(sender, frame),
            kind => {
                let Some(run) = self.resolve_run(sender, frame)? else { return Ok(()) };
                let is_audio = kind == Kind::AudioChunk;
                if is_audio {
                    let stream = (hash_id(&frame.topic()), sender.role);
                    if self.messages.is_discarding(stream.0, sender.session) {
                        return Ok(());
                    }
                    if !self.messages.open_audio_streams.contains(&stream) {
                        push_bounded(&mut self.messages.open_audio_streams, stream, 256);
                    }
                }
                self.append_entry(Some(sender), EntryContext { run, message: None, is_audio }, frame);
                Ok(())
            }
        }
    }

    fn check_frame(&self, frame: &EncodedFrame<'_>, message_size: u64) -> Result<(), Fault> {
        let (max_size, max_depth) = (self.limits.max_message_size, self.limits.max_json_depth as usize);
        let message = if message_size > max_size {
            format!("the message is longer than the limit of {max_size} bytes")
        } else if json::exceeds_depth(frame.payload(), max_depth) {
            format!("the payload nests deeper than the limit of {max_depth} levels")
        } else {
            return Ok(());
        };
        Err(Fault::new(ErrorCode::LimitExceeded, message))
    }

    /// The frame's open run, if it has one; or `None` if its run has ended.
    fn resolve_run(&self, sender: Sender, frame: &EncodedFrame<'_>) -> Result<Option<Option<Offset>>, Fault> {
        let Some(id) = &frame.run_id() else { return Ok(Some(None)) };
        match self.runs.find_by_id(id) {
            Some(run) => Ok(run.end.is_none().then_some(Some(run.start))),
            None if sender.role == PeerRole::Client && self.runs.rejected_id_hashes.contains(&hash_id(id)) => {
                Err(run_not_found_fault())
            }
            None => Ok(Some(None)),
        }
    }

    fn get_subject(&self, sender: Sender) -> Box<str> {
        self.get_session(sender.session).map(|session| session.subject.clone()).unwrap_or_default()
    }

    fn start_message(&mut self, sender: Sender, frame: &EncodedFrame<'_>) -> Result<(), Fault> {
        let (id, size) = (frame.topic(), frame.escaped_text().len() as u64);
        let (id_hash, writer, limit) = (hash_id(&id), sender.session, self.limits.max_open_messages);
        if let Some(message) = self.messages.find_open(id_hash) {
            if message.writer != writer {
                self.messages.start_discarding(id_hash, writer);
            }
            return Err(Fault::new(ErrorCode::ProtocolViolation, "the message has already started"));
        }
        let resolved = if self.messages.ended.iter().any(|ended| ended.id_hash == id_hash) {
            Err(Fault::new(
                ErrorCode::DuplicateMessage,
                "a message with this id has already ended in this conversation",
            ))
        } else if self.messages.open.iter().filter(|message| message.writer == writer).count() >= limit as usize {
            Err(Fault::new(ErrorCode::LimitExceeded, format!("the session has its limit of {limit} open messages")))
        } else {
            self.check_frame(frame, size).and_then(|()| self.resolve_run(sender, frame))
        };
        let Ok(Some(run)) = resolved else {
            self.messages.start_discarding(id_hash, writer);
            return resolved.map(drop);
        };
        let (id, start, channel, subject) = (id.into(), self.log.end, Channel(frame.channel), self.get_subject(sender));
        self.messages.stop_discarding(id_hash, writer);
        self.messages.open.push(OpenMessage {
            id,
            id_hash,
            start,
            channel,
            role: sender.role,
            subject,
            writer,
            run,
            size,
        });
        self.append_entry(Some(sender), EntryContext::for_text(run, Some(start)), frame);
        Ok(())
    }

    fn continue_message(&mut self, sender: Sender, frame: &EncodedFrame<'_>) -> Result<(), Fault> {
        let (id_hash, is_end) = (hash_id(&frame.topic()), frame.kind == Kind::MessageEnd);
        let streams = &mut self.messages.open_audio_streams;
        let ends_audio = is_end && streams.extract_if(.., |stream| *stream == (id_hash, sender.role)).count() > 0;
        if self.messages.is_discarding(id_hash, sender.session) {
            if is_end {
                self.messages.stop_discarding(id_hash, sender.session);
            }
            return Ok(());
        }
        let not_open_fault =
            || Fault::new(ErrorCode::ProtocolViolation, format!("{} names no open message of this sender", frame.kind));
        let is_match = |message: &OpenMessage| message.id_hash == id_hash && message.role == sender.role;
        let Some(index) = self.messages.open.iter().position(is_match) else {
            let Some(run) = self.resolve_run(sender, frame)? else { return Ok(()) };
            if !ends_audio {
                return Err(not_open_fault());
            }
            self.check_frame(frame, 0)?;
            self.append_entry(Some(sender), EntryContext { run, message: None, is_audio: true }, frame);
            return Ok(());
        };
        let size = self.messages.open[index].size + frame.escaped_text().len() as u64;
        let (checked, subject) = (self.check_frame(frame, size), self.get_subject(sender));
        let message = &mut self.messages.open[index];
        if message.writer != sender.session && message.subject != subject {
            return Err(not_open_fault());
        }
        let named_run = frame.run_id().and_then(|id| self.runs.find_by_id(&id)).filter(|run| run.end.is_none());
        (message.run, message.writer) = (message.run.or(named_run.map(|run| run.start)), sender.session);
        if let Err(fault) = checked {
            self.truncate_messages(|message| message.id_hash == id_hash, Some(&fault));
            return Err(fault);
        }
        message.size = size;
        let (run, start) = (message.run, message.start);
        let end = self.append_entry(Some(sender), EntryContext::for_text(run, Some(start)), frame);
        if is_end {
            self.messages.end_message(id_hash, end);
        }
        if is_end && sender.role == PeerRole::Client {
            if self.agent.prompts.len() >= 1024 && !self.agent.is_unsent(self.agent.prompts[0].end) {
                self.agent.prompts.pop_front();
            }
            self.agent.prompts.push_back(Prompt { start, end, run, at: self.now });
        }
        Ok(())
    }

    pub(super) fn start_run(
        &mut self,
        sender: Sender,
        frame: &EncodedFrame<'_>,
        key_hash: Option<u64>,
    ) -> Result<(), Fault> {
        let id = &*require_run_id(frame)?;
        match self.runs.find_by_id(id) {
            Some(run) if run.end.is_none() && run.opener == sender.session => {
                return Err(Fault::new(ErrorCode::ProtocolViolation, "the run has already started"));
            }
            Some(_) => return Ok(()),
            None => {}
        }
        if self.runs.open_starts.len() >= self.limits.max_runs as usize {
            push_bounded(&mut self.runs.rejected_id_hashes, hash_id(id), 64);
            let message = format!("the conversation has its limit of {} open runs", self.limits.max_runs);
            return Err(Fault::new(ErrorCode::RunLimitExceeded, message));
        }
        let start = self.log.end;
        self.lookup_keys.extend(self.run_lookup_key(id));
        self.runs.rejected_id_hashes.retain(|id_hash| *id_hash != hash_id(id));
        self.runs.open_starts.push(start);
        self.runs.runs.push(Run {
            id: id.into(),
            start,
            at: self.now,
            end: None,
            events: 0,
            start_channel: Channel(frame.channel),
            opener: sender.session,
            idempotency_key_hash: key_hash,
            is_claimed: false,
            is_audio_discarded: false,
            last_entries: Vec::new(),
        });
        self.append_entry(Some(sender), EntryContext::for_text(Some(start), None), frame);
        Ok(())
    }

    fn finish_run(&mut self, sender: Sender, frame: &EncodedFrame<'_>) -> Result<(), Fault> {
        let run = self.runs.find_by_id(&require_run_id(frame)?).ok_or_else(run_not_found_fault)?;
        if run.end.is_some() {
            return Ok(());
        }
        if sender.role == PeerRole::Client && run.opener != sender.session {
            let message = "only the agent or the session that opened a run can end it; others send RUN_CANCEL";
            return Err(Fault::new(ErrorCode::Unauthorized, message));
        }
        self.end_run(run.start, Some(sender), frame.unpack());
        Ok(())
    }

    pub(super) fn cancel_run(&mut self, sender: Sender, frame: &EncodedFrame<'_>) -> Result<(), Fault> {
        if sender.role == PeerRole::Agent {
            let message = "only a client can cancel a run; the agent ends one with RUN_FINISHED";
            return Err(Fault::new(ErrorCode::Unauthorized, message));
        }
        let run = self.runs.runs.iter_mut().rfind(|run| *run.id == *frame.topic()).ok_or_else(run_not_found_fault)?;
        run.is_audio_discarded = true;
        let (start, was_open) = (run.start, run.end.is_none());
        self.cancelled_before =
            self.append_entry(Some(sender), EntryContext::for_text(Some(start), None), frame).next();
        if was_open {
            self.terminate_run(start, |id| Frame::run_finished(id, "CANCELLED"));
        }
        Ok(())
    }
}

fn require_run_id<'f>(frame: &'f EncodedFrame<'_>) -> Result<Cow<'f, str>, Fault> {
    let missing = || Fault::new(ErrorCode::ProtocolViolation, format!("{} needs `run_id` in its envelope", frame.kind));
    frame.run_id().ok_or_else(missing)
}

fn run_not_found_fault() -> Fault {
    Fault::new(ErrorCode::RunNotFound, "this conversation has no such run")
}
