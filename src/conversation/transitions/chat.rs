//! The `chat` extension: turns and their request messages, events, imports and superseded ranges.

use super::append::{EntryContext, Sender};
use crate::conversation::id_hash::hash_id;
use crate::conversation::messages::OpenMessage;
use crate::conversation::runs::{ChatRun, Run};
use crate::conversation::state::Conversation;
use crate::format::Offset;
use crate::format::v2::Visibility;
use crate::wire::{
    Channel, ChatTurn, EncodedFrame, ErrorCode, Extension, Fault, Frame, MessageImport, PeerRole, Role,
    is_request_start, json,
};

/// A `RUN_STARTED` whose `chat` member is valid.
pub(super) struct AcceptedTurn {
    pub chat_run: ChatRun,
    /// The start of the range that it supersedes.
    pub superseded_from: Option<Offset>,
}

impl Conversation {
    pub(super) fn has_extension(&self, sender: Sender<'_>, extension: Extension) -> bool {
        let session = sender.session.and_then(|number| self.session(number));
        session.is_some_and(|session| session.extensions.contains(extension))
    }

    /// `feature` names what the sender used, for the error.
    fn require_chat(&self, sender: Sender<'_>, role: PeerRole, feature: &str) -> Result<(), Fault> {
        if !self.has_extension(sender, Extension::Chat) {
            let message = format!("{feature} requires `chat` in the `capabilities.extensions` of the session's HAI");
            return Err(Fault::new(ErrorCode::UnsupportedType, message));
        }
        if sender.role != role {
            let owner = if role == PeerRole::Client { "a client" } else { "the agent" };
            return Err(Fault::new(ErrorCode::Unauthorized, format!("only {owner} can send {feature}")));
        }
        Ok(())
    }

    /// Records that a client's session starts a run or a message at the end of the log.
    pub(super) fn record_writer(&mut self, sender: Sender<'_>) {
        if sender.role == PeerRole::Client && sender.session.is_some() {
            self.writers.record_start(hash_id(self.get_subject(sender)), self.log.end());
        }
    }

    fn is_sole_writer_since(&self, sender: Sender<'_>, from: Offset) -> bool {
        !self.is_shared()
            || from >= self.log.end()
            || self.writers.is_sole_writer_since(hash_id(self.get_subject(sender)), from)
    }

    /// Validates the `chat` member of a `RUN_STARTED`, if it has one.
    pub(super) fn check_turn(
        &self,
        sender: Sender<'_>,
        frame: &EncodedFrame<'_>,
    ) -> Result<Option<AcceptedTurn>, Fault> {
        let Some(turn) = ChatTurn::from_payload(frame.payload())? else { return Ok(None) };
        self.require_chat(sender, PeerRole::Client, "a RUN_STARTED with `chat`")?;
        let superseded_from = turn.supersedes.as_deref().and_then(|id| self.find_superseded_start(id));
        if superseded_from.is_some_and(|from| !self.is_sole_writer_since(sender, from)) {
            let message = "`chat.supersedes` would cover a run or a message of another subject";
            return Err(Fault::new(ErrorCode::Unauthorized, message));
        }
        let chain_start = match &turn.base {
            Some(id) => self.find_chain_start(id, superseded_from).ok_or_else(|| {
                let message = format!("`chat.base` {id:?} is unknown, incomplete, superseded or no longer retained");
                Fault::new(ErrorCode::BaseUnavailable, message)
            })?,
            None => self.log.end(),
        };
        let subject_hash = hash_id(self.get_subject(sender));
        let chat_run = ChatRun { chain_start, subject_hash, has_prompt: turn.has_prompt, has_request: false };
        Ok(Some(AcceptedTurn { chat_run, superseded_from }))
    }

    /// A message in a run is superseded with its whole run.
    fn find_superseded_start(&self, id: &str) -> Option<Offset> {
        let start =
            self.runs.find_by_id(id).map(|run| run.start).or_else(|| self.messages.find_turn_start(hash_id(id)));
        start.filter(|start| *start >= self.log.history_start_offset())
    }

    fn find_chain_start(&self, base_id: &str, superseded_from: Option<Offset>) -> Option<Offset> {
        let base = self.runs.find_by_id(base_id)?;
        let is_superseded =
            superseded_from.is_some_and(|from| from <= base.start) || self.superseded.contains(base.start);
        let chain_start = base.chat.filter(|chat| chat.has_request && !is_superseded)?.chain_start;
        (chain_start >= self.log.history_start_offset()).then_some(chain_start)
    }

    /// Cancels the open runs, and truncates the open messages, that start at or after `from`.
    pub(super) fn cancel_since(&mut self, from: Offset) {
        let covered = self.runs.open().filter(|run| run.start >= from);
        for start in covered.map(|run| run.start).collect::<Vec<_>>() {
            self.abort_run(start, |id| Frame::run_finished(id, "CANCELLED"));
        }
        self.truncate_messages(|message| message.run.unwrap_or(message.start) >= from, None);
        self.agent.remove_prompts(|prompt| prompt.run.unwrap_or(prompt.start) >= from);
    }

    /// Supersedes everything from `from` to the end of the log.
    pub(super) fn supersede_since(&mut self, from: Offset) {
        let newest_join_offset = self.sessions.iter().map(|session| session.join_offset).max().unwrap_or_default();
        self.superseded.insert(from, self.log.end(), newest_join_offset);
        self.is_context_stale = true;
    }

    /// If `frame` starts a request message, returns the start offset of its run.
    ///
    /// That run may have ended: an agent without `chat` answers the visible message while the request is arriving.
    pub(super) fn check_request_start(
        &self,
        sender: Sender<'_>,
        frame: &EncodedFrame<'_>,
    ) -> Result<Option<Offset>, Fault> {
        if sender.role != PeerRole::Client || !is_request_start(frame.payload())? {
            return Ok(None);
        }
        self.require_chat(sender, PeerRole::Client, "a request message")?;
        let run_id = frame.run_id().unwrap_or_default();
        if self.runs.was_rejected(&run_id) {
            return Ok(None);
        }
        let subject_hash = hash_id(self.get_subject(sender));
        let awaits_request = |run: &&Run| {
            run.chat.is_some_and(|chat| chat.subject_hash == subject_hash && !chat.has_request)
                && !self.messages.open().any(|open| open.is_request && open.run == Some(run.start))
        };
        let run = self.runs.find_by_id(&run_id).filter(awaits_request).ok_or_else(|| {
            let message = format!("`run_id` {run_id:?} is not a chat turn of this subject that lacks its request");
            Fault::new(ErrorCode::ProtocolViolation, message)
        })?;
        Ok(Some(run.start))
    }

    /// Ends the run of a request message that was rejected with `fault`, since no agent could answer it.
    pub(super) fn fail_turn(&mut self, run: Option<Offset>, fault: &Fault) {
        if let Some(start) = run.filter(|start| self.runs.get(*start).is_some_and(|run| run.end.is_none())) {
            self.abort_run(start, |id| Frame::run_error(id, fault));
        }
    }

    pub(super) fn complete_request_message(&mut self, id_hash: u64, run: Option<Offset>) {
        self.messages.exclude_from_context(id_hash);
        if let Some(chat) = run.and_then(|start| self.runs.get_mut(start)?.chat.as_mut()) {
            chat.has_request = true;
        }
    }

    /// Validates an `EVENT`, except for its run.
    pub(super) fn check_event(&self, sender: Sender<'_>, frame: &EncodedFrame<'_>) -> Result<(), Fault> {
        self.require_chat(sender, PeerRole::Agent, "EVENT")?;
        if frame.channel != Channel::AGENT {
            let message = format!("EVENT must be on the channel AGENT, not {}", frame.channel);
            return Err(Fault::new(ErrorCode::ProtocolViolation, message));
        }
        Ok(())
    }

    pub(super) fn check_import(&self, sender: Sender<'_>) -> Result<(), Fault> {
        self.require_chat(sender, PeerRole::Client, "MESSAGE_IMPORT")
    }

    pub(super) fn import_message(
        &mut self,
        sender: Sender<'_>,
        run: Option<Offset>,
        frame: &EncodedFrame<'_>,
    ) -> Result<(), Fault> {
        let import = MessageImport::from_payload(frame.payload())?;
        if !self.is_sole_writer_since(sender, self.log.history_start_offset()) {
            let message = "MESSAGE_IMPORT is not allowed once another subject has written to the conversation";
            return Err(Fault::new(ErrorCode::Unauthorized, message));
        }
        // Other members would receive it on `AGENT`, where a peer without `sender` cannot tell it from the agent's.
        if import.role != Role::User && self.metadata().is_some_and(|metadata| metadata.is_shared) {
            return Ok(());
        }
        let (start, text) = (self.log.end(), json::unescape(import.escaped_text()));
        if self.append_finished_message(Some(sender), run, &frame.topic(), import.role, &text)? {
            self.writers.record_start(hash_id(self.get_subject(sender)), start);
        }
        Ok(())
    }

    /// Appends a complete message that is not a prompt. Clients receive its frames, on `USER` or `AGENT` by `role`.
    /// The agent does not: it has the message in the context of its next session. `sender` is `None` for the gateway.
    ///
    /// Returns false, and appends nothing, if the conversation already has a message with this `id`.
    pub(super) fn append_finished_message(
        &mut self,
        sender: Option<Sender<'_>>,
        run: Option<Offset>,
        id: &str,
        role: Role,
        text: &str,
    ) -> Result<bool, Fault> {
        let (id_hash, size) = (hash_id(id), json::escape(text).len() as u64);
        if self.messages.has_ended(id_hash) || self.messages.find_open(id_hash).is_some() {
            return Ok(false);
        }
        self.check_message_size(size)?;
        let (start, channel) = (self.log.end(), if role == Role::User { Channel::USER } else { Channel::AGENT });
        let run_id = run.and_then(|start| self.runs.get(start)).map(|run| run.id.clone());
        let context = EntryContext { visibility: Visibility::Imported, ..EntryContext::for_message(run, start) };
        let mut end = start;
        for frame in Frame::message(channel, id, text) {
            end = self.append_entry(sender, context, &self.encode_generated_frame(frame.in_run(run_id.as_deref())));
        }
        let (id, role, subject) =
            (id.into(), PeerRole::Client, sender.map_or("", |sender| self.get_subject(sender)).into());
        let message =
            OpenMessage { id, id_hash, start, channel, role, subject, writer: None, run, size, is_request: false };
        self.messages.start_message(message);
        self.messages.end_message(id_hash, end);
        self.is_context_stale = true;
        Ok(true)
    }

    /// A turn without a prompt has nothing that an agent without `chat` could answer.
    pub(super) fn reject_unsupported_turns(&mut self) {
        let Some(session) = self.agent_session().filter(|session| !session.extensions.contains(Extension::Chat)) else {
            return;
        };
        let is_unsupported =
            |run: &&Run| run.is_continuation() && session.cursor.has_passed(run.start_channel, run.start);
        for start in self.runs.open().filter(is_unsupported).map(|run| run.start).collect::<Vec<_>>() {
            let message = "the agent lacks the `chat` extension, so it cannot answer a turn without a prompt";
            self.terminate_run(start, |id| Frame::run_error(id, &Fault::new(ErrorCode::UnsupportedType, message)));
        }
    }
}
