//! Validates a data frame against the conversation's messages and runs, and appends, drops or rejects it.

use super::append::{EntryContext, Sender};
use crate::conversation::agent::Prompt;
use crate::conversation::effect::Effect;
use crate::conversation::id_hash::{hash_id, hash_topic};
use crate::conversation::messages::OpenMessage;
use crate::conversation::runs::Run;
use crate::conversation::state::Conversation;
use crate::format::v2::Visibility;
use crate::format::{Offset, SessionEpoch};
use crate::wire::{EncodedFrame, ErrorCode, Extension, Fault, Frame, Kind, PeerRole, Seq, check_depth};
use std::borrow::Cow;

/// The run that a frame's `run_id` refers to.
enum RunReference {
    /// The frame is appended, in the open run with this start offset or in none.
    Valid(Option<Offset>),
    /// The run has ended, so the frame is dropped without an error.
    Ended,
}

impl Conversation {
    pub(super) fn receive_frame(&mut self, session_epoch: SessionEpoch, seq: Seq, size: u32, frame: &EncodedFrame<'_>) {
        let Some(session) = self.sessions.get_current(session_epoch) else { return };
        session.received = session.received.max(seq);
        let sender = Sender { role: session.role, session: Some(session.number), size, identity: None };
        if let Err(fault) = self.handle_frame(sender, frame) {
            self.reject_frame(session_epoch, seq, fault.with_related_id(&frame.id()));
        }
    }

    pub(super) fn handle_frame(&mut self, sender: Sender<'_>, frame: &EncodedFrame<'_>) -> Result<(), Fault> {
        if !frame.kind.is_message() {
            self.check_json_depth(frame)?;
        }
        match frame.kind {
            Kind::MessagePart | Kind::MessageEnd => self.continue_message(sender, frame),
            Kind::MessageStart => self.start_message(sender, frame),
            Kind::RunStarted => self.start_run(sender, frame, None),
            Kind::RunFinished | Kind::RunError => self.finish_run(sender, frame),
            Kind::RunCancel => self.cancel_run(sender, frame).map(drop),
            Kind::Event => {
                self.check_event(sender, frame)?;
                let run = self.require_run(&require_run_id(frame)?)?;
                if run.end.is_none() {
                    self.append_entry(Some(sender), EntryContext::for_run(run.start), frame);
                }
                Ok(())
            }
            Kind::MessageImport => {
                self.check_import(sender)?;
                let RunReference::Valid(run) = self.resolve_run(sender, frame)? else { return Ok(()) };
                self.check_run_writer(sender, run)?;
                self.import_message(sender, run, frame)
            }
            Kind::ToolAssign => Err(Fault::new(ErrorCode::UnsupportedType, "only the gateway sends TOOL_ASSIGN")),
            Kind::AudioChunk => self.handle_audio_chunk(sender, frame),
            _ => self.handle_tool_frame(sender, frame),
        }
    }

    fn handle_audio_chunk(&mut self, sender: Sender<'_>, frame: &EncodedFrame<'_>) -> Result<(), Fault> {
        let RunReference::Valid(run) = self.resolve_run(sender, frame)? else { return Ok(()) };
        let id_hash = hash_topic(frame);
        if !self.messages.is_discarding(id_hash, sender.session) {
            self.check_run_writer(sender, run)?;
            self.messages.open_audio_stream(id_hash, sender.role);
            self.append_entry(Some(sender), EntryContext { run, is_audio: true, ..EntryContext::default() }, frame);
        }
        Ok(())
    }

    fn handle_tool_frame(&mut self, sender: Sender<'_>, frame: &EncodedFrame<'_>) -> Result<(), Fault> {
        match (sender.role, self.resolve_run(sender, frame)?) {
            (PeerRole::Agent, RunReference::Valid(run)) => self.append_agent_tool_frame(sender, run, frame),
            (PeerRole::Agent, RunReference::Ended) => {}
            (PeerRole::Client, RunReference::Valid(run)) => {
                if self.accept_client_tool_frame(sender, frame)? {
                    self.append_entry(Some(sender), EntryContext { run, ..EntryContext::default() }, frame);
                }
            }
            // The frame is dropped, but its call must not be assigned again.
            (PeerRole::Client, RunReference::Ended) => _ = self.accept_client_tool_frame(sender, frame),
        }
        Ok(())
    }

    fn resolve_run(&self, sender: Sender<'_>, frame: &EncodedFrame<'_>) -> Result<RunReference, Fault> {
        let Some(id) = &frame.run_id() else { return Ok(RunReference::Valid(None)) };
        match self.runs.find_by_id(id) {
            Some(run) if run.end.is_some() => Ok(RunReference::Ended),
            Some(run) => Ok(RunReference::Valid(Some(run.start))),
            // The prompt of a rejected run must not be answered as a message without a run.
            None if sender.role == PeerRole::Client && self.runs.was_rejected(id) => {
                // A chat client sends a whole turn at once, and handles the rejection of its `RUN_STARTED`.
                if self.has_extension(sender, Extension::Chat) {
                    Ok(RunReference::Ended)
                } else {
                    Err(run_not_found_fault(id))
                }
            }
            None => Ok(RunReference::Valid(None)),
        }
    }

    fn start_message(&mut self, sender: Sender<'_>, frame: &EncodedFrame<'_>) -> Result<(), Fault> {
        let id = frame.topic();
        let id_hash = hash_id(&id);
        if let Some(message) = self.messages.find_open(id_hash) {
            if message.writer != sender.session {
                // A new session is resending it from the start, which would duplicate the text.
                self.messages.start_discarding(id_hash, sender.session);
            }
            return Err(Fault::new(ErrorCode::ProtocolViolation, format!("`message_id` {id:?} has already started")));
        }
        let size = frame.escaped_text().len() as u64;
        let checked = self.check_new_message(sender, &id, id_hash).and_then(|()| self.check_message_frame(frame, size));
        let request_run = self.check_request_start(sender, frame);
        if let (Err(fault), Ok(run)) = (&checked, &request_run) {
            self.fail_turn(*run, fault);
        }
        let resolved = checked.and_then(|()| match request_run? {
            Some(run) => Ok((RunReference::Valid(Some(run)), true)),
            None => {
                let reference = self.resolve_run(sender, frame)?;
                if let RunReference::Valid(run) = reference {
                    self.check_run_writer(sender, run)?;
                }
                Ok((reference, false))
            }
        });
        let (run, is_request) = match resolved {
            Ok((RunReference::Valid(run), is_request)) => (run, is_request),
            dropped => {
                self.messages.start_discarding(id_hash, sender.session);
                return dropped.map(drop);
            }
        };
        let (start, subject) = (self.log.end(), self.get_subject(sender).into());
        let (id, channel, role, writer) = (id.into(), frame.channel, sender.role, sender.session);
        let message = OpenMessage { id, id_hash, start, channel, role, subject, writer, run, size, is_request };
        let context = build_entry_context(&message);
        self.messages.start_message(message);
        self.record_writer(sender);
        self.append_entry(Some(sender), context, frame);
        Ok(())
    }

    fn check_new_message(&self, sender: Sender<'_>, id: &str, id_hash: u64) -> Result<(), Fault> {
        let limit = self.limits.max_open_messages;
        if self.messages.has_ended(id_hash) {
            let message = format!("`message_id` {id:?} has already ended in this conversation");
            Err(Fault::new(ErrorCode::DuplicateMessage, message))
        } else if self.messages.open().filter(|message| message.writer == sender.session).count() >= limit as usize {
            Err(Fault::new(
                ErrorCode::LimitExceeded,
                format!("the session has reached its limit of {limit} open messages"),
            ))
        } else {
            Ok(())
        }
    }

    /// Checks a frame after which its message has `message_size` bytes of text.
    fn check_message_frame(&self, frame: &EncodedFrame<'_>, message_size: u64) -> Result<(), Fault> {
        self.check_message_size(message_size)?;
        self.check_json_depth(frame)
    }

    fn check_json_depth(&self, frame: &EncodedFrame<'_>) -> Result<(), Fault> {
        check_depth(frame.payload(), self.limits.max_json_depth as usize)
    }

    fn continue_message(&mut self, sender: Sender<'_>, frame: &EncodedFrame<'_>) -> Result<(), Fault> {
        let (id_hash, is_end) = (hash_topic(frame), frame.kind == Kind::MessageEnd);
        let ends_audio = is_end && self.messages.close_audio_stream(id_hash, sender.role);
        if self.messages.is_discarding(id_hash, sender.session) {
            if is_end {
                self.messages.stop_discarding(id_hash, sender.session);
            }
            return Ok(());
        }
        let message = self.messages.find_open(id_hash).filter(|message| message.role == sender.role);
        let Some((writer, size, run)) = message.map(|message| (message.writer, message.size, message.run)) else {
            let RunReference::Valid(run) = self.resolve_run(sender, frame)? else { return Ok(()) };
            if !ends_audio {
                return Err(no_open_message_fault(frame));
            }
            self.check_json_depth(frame)?;
            self.check_run_writer(sender, run)?;
            self.append_entry(Some(sender), EntryContext { run, is_audio: true, ..EntryContext::default() }, frame);
            return Ok(());
        };
        let size = size + frame.escaped_text().len() as u64;
        let mut checked = self.check_message_frame(frame, size);
        // A message that started outside a run joins the first open run that one of its frames names.
        let run = run.or_else(|| {
            let start = self.runs.find_by_id(&frame.run_id()?).filter(|run| run.end.is_none())?.start;
            self.check_run_writer(sender, Some(start)).map_err(|fault| checked = Err(fault)).ok().map(|()| start)
        });
        // Another session can continue the message only if it has the same subject.
        let new_subject: Option<Box<str>> = (writer != sender.session).then(|| self.get_subject(sender).into());
        let message = self.messages.find_open(id_hash);
        let Some(message) = message.filter(|message| new_subject.is_none_or(|subject| subject == message.subject))
        else {
            return Err(no_open_message_fault(frame));
        };
        (message.run, message.writer) = (run, sender.session);
        if let Err(fault) = checked {
            let request_run = run.filter(|_| message.is_request);
            self.truncate_messages(|message| message.id_hash == id_hash, Some(&fault));
            self.fail_turn(request_run, &fault);
            return Err(fault);
        }
        message.size = size;
        let (start, context) = (message.start, build_entry_context(message));
        let end = self.append_entry(Some(sender), context, frame);
        if is_end {
            self.messages.end_message(id_hash, end);
            if context.visibility == Visibility::Request {
                self.complete_request_message(id_hash, run);
            }
            let has_run_ended = run.and_then(|run| self.runs.get(run)).is_some_and(|run| run.end.is_some());
            if sender.role == PeerRole::Client && !has_run_ended {
                let subject = (run.is_none() && self.is_shared()).then(|| self.get_subject(sender).into());
                self.agent.add_prompt(Prompt { start, end, run, at: self.now, subject });
            }
        }
        Ok(())
    }

    pub(super) fn start_run(
        &mut self,
        sender: Sender<'_>,
        frame: &EncodedFrame<'_>,
        idempotency_key_hash: Option<u64>,
    ) -> Result<(), Fault> {
        let id = &*require_run_id(frame)?;
        if let Some(run) = self.runs.find_by_id(id) {
            // An agent may announce a run that it was assigned, and a client that lost its session may repeat one.
            if run.end.is_none() && run.opener == sender.session {
                return Err(Fault::new(ErrorCode::ProtocolViolation, format!("`run_id` {id:?} has already started")));
            }
            return Ok(());
        }
        let turn = self.check_turn(sender, frame).inspect_err(|_| self.runs.record_rejection(id))?;
        let superseded_from = turn.as_ref().and_then(|turn| turn.superseded_from);
        superseded_from.inspect(|from| self.cancel_since(*from));
        // A built-in agent receives no errors and cannot retry, so clients' runs must not use up its limit.
        let is_built_in =
            sender.session.and_then(|number| self.session(number)).is_some_and(|session| session.is_built_in);
        let own_run_count = || self.runs.open().filter(|run| run.opener == sender.session).count();
        let run_count = if is_built_in { own_run_count() } else { self.count_active_runs() };
        if run_count >= self.limits.max_runs as usize {
            self.runs.record_rejection(id);
            let message = format!("the conversation has reached its limit of {} open runs", self.limits.max_runs);
            return Err(Fault::new(ErrorCode::RunLimitExceeded, message));
        }
        self.enforce_waiting_limit();
        superseded_from.inspect(|from| self.supersede_since(*from));
        self.record_writer(sender);
        let start = self.log.end();
        let run = Run {
            id: id.into(),
            start,
            at: self.now,
            end: None,
            events: 0,
            start_channel: frame.channel,
            opener: sender.session,
            idempotency_key_hash,
            is_claimed: false,
            is_audio_discarded: false,
            last_entries: Vec::new(),
            chat: turn.map(|turn| turn.chat_run),
            subject: self.select_run_subject(sender, frame),
            is_opened_by_agent: sender.role == PeerRole::Agent,
            has_tracked_calls: true,
        };
        if sender.role == PeerRole::Client {
            self.close_stale_calls(run.subject.as_deref());
            if let Some(number) = sender.session {
                self.pending_prompts.insert_run(start, number, run.chat.is_some());
            }
        }
        self.effects.extend(self.run_lookup_key(&run).map(Effect::IndexLookupKey));
        self.runs.start_run(run);
        self.append_entry(Some(sender), EntryContext::for_run(start), frame);
        Ok(())
    }

    fn require_run(&self, id: &str) -> Result<&Run, Fault> {
        self.runs.find_by_id(id).ok_or_else(|| run_not_found_fault(id))
    }

    fn finish_run(&mut self, sender: Sender<'_>, frame: &EncodedFrame<'_>) -> Result<(), Fault> {
        let run = self.require_run(&require_run_id(frame)?)?;
        if run.end.is_some() {
            return Ok(());
        }
        if sender.role == PeerRole::Client && run.opener != sender.session {
            let message = "only the agent or the session that opened a run can end it; others send RUN_CANCEL";
            return Err(Fault::new(ErrorCode::Unauthorized, message));
        }
        let (start, terminal_frame) = (run.start, frame.unpack());
        let rejected_id_hashes = if sender.role == PeerRole::Agent {
            self.list_rejected_messages(start, &terminal_frame)
        } else {
            Vec::new()
        };
        self.end_run(start, Some(sender), terminal_frame);
        rejected_id_hashes.into_iter().for_each(|id_hash| self.messages.exclude_from_context(id_hash));
        Ok(())
    }

    /// An agent's `RUN_ERROR` rejects the message that its `related_id` names, and with it the run's partial
    /// messages. Returns the hashes of their ids.
    fn list_rejected_messages(&self, run: Offset, terminal_frame: &Frame<'_>) -> Vec<u64> {
        let fault = (terminal_frame.kind == Kind::RunError).then(|| Fault::from_payload(terminal_frame.payload()));
        let prompt = fault.and_then(|fault| fault.related_id).map(|id| hash_id(&id));
        let Some(prompt) = prompt.filter(|id_hash| self.messages.has_ended(*id_hash)) else { return Vec::new() };
        self.messages.open().filter(|open| open.run == Some(run)).map(|open| open.id_hash).chain([prompt]).collect()
    }

    /// Returns whether the run was open.
    pub(super) fn cancel_run(&mut self, sender: Sender<'_>, frame: &EncodedFrame<'_>) -> Result<bool, Fault> {
        if sender.role == PeerRole::Agent {
            let message = "only a client can cancel a run; the agent ends one with RUN_FINISHED";
            return Err(Fault::new(ErrorCode::Unauthorized, message));
        }
        let start = self.require_run(&frame.topic())?.start;
        Ok(self.append_cancellation(start, sender, frame))
    }
}

fn build_entry_context(message: &OpenMessage) -> EntryContext<'static> {
    let visibility = if message.is_request { Visibility::Request } else { Visibility::Normal };
    EntryContext { visibility, ..EntryContext::for_message(message.run, message.start) }
}

fn require_run_id<'f>(frame: &'f EncodedFrame<'_>) -> Result<Cow<'f, str>, Fault> {
    frame.run_id().ok_or_else(|| {
        Fault::new(ErrorCode::ProtocolViolation, format!("{} requires `run_id` in its envelope", frame.kind))
    })
}

fn run_not_found_fault(id: &str) -> Fault {
    Fault::new(ErrorCode::RunNotFound, format!("this conversation has no run with `run_id` {id:?}"))
}

fn no_open_message_fault(frame: &EncodedFrame<'_>) -> Fault {
    let message = format!("{}: this sender has no open message with `message_id` {:?}", frame.kind, frame.topic());
    Fault::new(ErrorCode::ProtocolViolation, message)
}
