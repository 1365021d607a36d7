//! Appends entries to the log, including the frames that the gateway generates to end messages and runs.

use crate::conversation::effect::Effect;
use crate::conversation::messages::OpenMessage;
use crate::conversation::runs::LastChannelEntry;
use crate::conversation::sessions::Sessions;
use crate::conversation::state::Conversation;
use crate::format::v2::{ConversationMetadata, Entry, Visibility};
use crate::format::{Offset, SessionEpoch, SessionNumber};
use crate::wire::{EncodedFrame, ErrorCode, Fault, Frame, Kind, PeerRole, Seq, derive_uuid, json};

/// The source of a frame: a session, or a REST request, which has the client role.
#[derive(Clone, Copy)]
pub(super) struct Sender<'a> {
    pub role: PeerRole,
    pub session: Option<SessionNumber>,
    /// The bytes that the frame was charged for.
    pub size: u32,
    /// `None` for a session, which has its own.
    pub identity: Option<Identity<'a>>,
}

/// What a verified token says about a sender.
#[derive(Clone, Copy)]
pub(super) struct Identity<'a> {
    pub subject: &'a str,
    /// The token's payload, as JSON.
    pub claims: Option<&'a str>,
}

impl<'a> Sender<'a> {
    fn resolve_identity(
        self,
        sessions: &'a Sessions,
        metadata: Option<&'a ConversationMetadata>,
    ) -> Option<Identity<'a>> {
        self.identity.or_else(|| {
            let session = sessions.get(self.session?)?;
            let subject: &str = if session.is_built_in { &metadata?.agent } else { &session.subject };
            Some(Identity { subject, claims: session.claims.as_deref() })
        })
    }
}

/// The run and the message that a frame belongs to.
#[derive(Clone, Copy, Default)]
pub(super) struct EntryContext<'a> {
    pub run: Option<Offset>,
    pub message: Option<Offset>,
    pub is_audio: bool,
    pub visibility: Visibility,
    /// For a `TOOL_ASSIGN`: the subject that may answer the call.
    pub addressee: Option<&'a str>,
}

impl EntryContext<'_> {
    pub fn for_run(run: Offset) -> Self {
        Self { run: Some(run), ..Self::default() }
    }

    pub fn for_message(run: Option<Offset>, message: Offset) -> Self {
        Self { run, message: Some(message), ..Self::default() }
    }
}

impl Conversation {
    /// `sender` is `None` for the gateway.
    pub(super) fn append_entry(
        &mut self,
        sender: Option<Sender<'_>>,
        context: EntryContext<'_>,
        frame: &EncodedFrame<'_>,
    ) -> Offset {
        let EntryContext { run, message, is_audio, visibility, addressee } = context;
        let (offset, channel) = (self.log.end(), frame.channel);
        let (role, sender_session) = (sender.map(|sender| sender.role), sender.and_then(|sender| sender.session));
        let is_from_agent = role == Some(PeerRole::Agent);
        let mut event = None;
        if let Some(run) = run.and_then(|run| self.runs.get_mut(run)).filter(|run| run.end.is_none()) {
            run.is_claimed |= is_from_agent;
            if frame.kind.ends_run() || is_from_agent && (message.is_some() || frame.kind.is_tool()) {
                run.events += 1;
                event = Some(run.events);
            }
            if !frame.kind.ends_run() {
                run.record_entry(LastChannelEntry { channel, is_audio, offset, sole_writer: sender_session });
            }
            if let Some((role, number)) = role.zip(sender_session) {
                self.pending_prompts.record_frame(run.start, role, number, frame.kind, visibility);
            }
        }
        match sender.filter(|_| visibility != Visibility::Imported) {
            Some(Sender { role: PeerRole::Client, size, .. }) => self.agent.record_client_frame(offset, channel, size),
            Some(Sender { role: PeerRole::Agent, .. }) => self.agent.record_agent_frame(offset),
            None if frame.kind == Kind::RunCancel => self.agent.record_client_frame(offset, channel, 0),
            None => {}
        }
        let identity = sender.filter(|_| frame.kind.has_sender());
        let identity = identity.and_then(|sender| sender.resolve_identity(&self.sessions, self.metadata.as_ref()));
        let subject = identity.map(|identity| identity.subject).or(addressee);
        let is_client_input = role == Some(PeerRole::Client) && visibility != Visibility::Imported;
        let claims = identity
            .filter(|_| is_client_input && frame.kind == Kind::MessageStart)
            .and_then(|identity| identity.claims);
        let ends_input = is_client_input && (is_audio || frame.kind == Kind::MessageEnd);
        if let Some(subject) = subject.filter(|_| ends_input && self.is_shared()) {
            self.agent.set_latest_subject(subject);
        }
        let (at, frame) = (self.now, frame.clone());
        self.log.push(&Entry {
            offset,
            at,
            role,
            sender_session,
            is_audio,
            run,
            message,
            event,
            frame,
            visibility,
            subject,
            claims,
        });
        self.last_frame_at = self.now;
        offset
    }

    /// Encodes a generated `frame` with an id and a timestamp that are the same on every node.
    pub(super) fn encode_generated_frame(&self, mut frame: Frame<'_>) -> EncodedFrame<'static> {
        frame.id = derive_uuid(self.seed(), self.log.end().0).to_string().into();
        frame.ts = self.now;
        frame.into()
    }

    /// Encodes a `frame` that the gateway generates for a REST request with this `identity`.
    pub(super) fn encode_request_frame<'a>(
        &self,
        identity: Identity<'a>,
        frame: Frame<'static>,
    ) -> (Sender<'a>, EncodedFrame<'static>) {
        let size = frame.payload().len() as u32;
        let sender = Sender { role: PeerRole::Client, session: None, size, identity: Some(identity) };
        (sender, self.encode_generated_frame(frame))
    }

    pub(super) fn get_subject<'a>(&'a self, sender: Sender<'a>) -> &'a str {
        sender.resolve_identity(&self.sessions, self.metadata.as_ref()).map_or("", |identity| identity.subject)
    }

    pub(super) fn check_message_size(&self, size: u64) -> Result<(), Fault> {
        let limit = self.limits.max_message_size;
        if size > limit {
            let message = format!("the message has {size} bytes of text, which exceeds the limit of {limit} bytes");
            return Err(Fault::new(ErrorCode::LimitExceeded, message));
        }
        Ok(())
    }

    fn append_gateway_frame(&mut self, context: EntryContext<'_>, frame: Frame<'static>) {
        self.append_entry(None, context, &self.encode_generated_frame(frame));
    }

    pub(super) fn notify_clients(&mut self, fault: &Fault) {
        self.append_gateway_frame(EntryContext::default(), Frame::logged_error(fault));
    }

    pub(super) fn reject_frame(&mut self, session_epoch: SessionEpoch, seq: Seq, fault: Fault) {
        if let Some(session) = self.sessions.get_current(session_epoch).filter(|session| !session.is_built_in) {
            session.rejections.push((seq, fault.clone()));
        }
        self.effects.push(Effect::FrameRejected(session_epoch, seq, fault));
    }

    /// Truncates the open messages that `matches` selects. The agent's get a `MESSAGE_END` and then `fault`. A
    /// client's gets no end, so that it is never taken for a complete prompt.
    pub(super) fn truncate_messages(&mut self, matches: impl Fn(&OpenMessage) -> bool, fault: Option<&Fault>) {
        self.messages.abort_client_messages(&matches);
        let id_hashes: Vec<u64> = self.messages.open().filter(|open| matches(open)).map(|open| open.id_hash).collect();
        for id_hash in id_hashes {
            let Some(message) = self.messages.end_message(id_hash, self.log.end()) else { continue };
            self.messages.start_discarding(id_hash, None);
            let run_id = message.run.and_then(|run| self.runs.get(run)).map(|run| &*run.id);
            let end_frame = Frame::message_end(message.channel, &message.id).in_run(run_id);
            self.append_gateway_frame(EntryContext::for_message(message.run, message.start), end_frame);
            if let Some(fault) = fault {
                self.notify_clients(&fault.clone().with_related_id(&message.id));
            }
        }
    }

    /// Ends the open run at `start` with the terminal frame that `build_frame` generates from the run's id.
    pub(super) fn terminate_run(&mut self, start: Offset, build_frame: impl FnOnce(&str) -> Frame<'static>) {
        if let Some(terminal_frame) = self.runs.get(start).map(|run| build_frame(&run.id)) {
            self.end_run(start, None, terminal_frame);
        }
    }

    /// Appends the `RUN_CANCEL` `frame`, and ends the run at `start` if it is open. Returns whether it was.
    pub(super) fn append_cancellation(&mut self, start: Offset, sender: Sender<'_>, frame: &EncodedFrame<'_>) -> bool {
        let was_open = self.append_cancel_frame(start, Some(sender), frame);
        if was_open {
            self.terminate_run(start, |id| Frame::run_finished(id, "CANCELLED"));
        }
        was_open
    }

    /// As [`terminate_run`](Self::terminate_run), after a `RUN_CANCEL` from the gateway that stops the agent.
    pub(super) fn abort_run(&mut self, start: Offset, build_frame: impl FnOnce(&str) -> Frame<'static>) {
        let Some(run) = self.runs.get(start) else { return };
        let frame = self.encode_generated_frame(Frame::run_cancel(&run.id, None));
        if self.append_cancel_frame(start, None, &frame) {
            self.terminate_run(start, build_frame);
        }
    }

    /// Returns whether the run at `start` is open.
    fn append_cancel_frame(&mut self, start: Offset, sender: Option<Sender<'_>>, frame: &EncodedFrame<'_>) -> bool {
        let Some(run) = self.runs.get_mut(start) else { return false };
        run.is_audio_discarded = true;
        let is_open = run.end.is_none();
        self.cancelled_before = self.append_entry(sender, EntryContext::for_run(start), frame).next();
        self.tool_calls.close_calls(|call| call.run == Some(start));
        is_open
    }

    pub(super) fn end_run(&mut self, start: Offset, sender: Option<Sender<'_>>, terminal_frame: Frame<'_>) {
        let run_id = terminal_frame.run_id.as_deref().unwrap_or_default().into();
        let status = get_status_label(&terminal_frame);
        self.effects.push(Effect::RunEnded(run_id, status));
        self.record_run_report(start, &terminal_frame, sender.is_some_and(|sender| sender.role == PeerRole::Client));
        // An agent may finish its run with calls that a client answers afterwards.
        if status != "finished" {
            self.tool_calls.close_calls(|call| call.run == Some(start));
        }
        self.pending_prompts.remove_run(start);
        // An agent without `chat` can finish while the request is arriving. Later turns need that as their base.
        let keeps_request = sender.is_some_and(|sender| sender.role == PeerRole::Agent);
        self.truncate_messages(|message| message.run == Some(start) && !(message.is_request && keeps_request), None);
        let frame = if sender.is_some() { terminal_frame.into() } else { self.encode_generated_frame(terminal_frame) };
        let end = self.append_entry(sender, EntryContext::for_run(start), &frame);
        self.runs.end_run(start, end);
        self.agent.remove_prompts(|prompt| prompt.run == Some(start));
    }
}

fn get_status_label(terminal_frame: &Frame<'_>) -> &'static str {
    let members = json::parse_members(terminal_frame.payload()).unwrap_or_default();
    match (terminal_frame.kind, members.get("status").and_then(|status| json::strip_quotes(status.get()))) {
        (Kind::RunError, _) | (_, Some("ERROR")) => "error",
        (_, Some("CANCELLED")) => "cancelled",
        _ => "finished",
    }
}
