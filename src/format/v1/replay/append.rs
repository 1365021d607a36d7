//! Appends entries, ends messages and runs, and removes sessions.

use super::components::find_current_session;
use crate::format::v1::types::{self, Channel, Conversation, Entry, LastChannelEntry, OpenMessage};
use crate::format::{Offset, SessionEpoch, SessionNumber};
use crate::wire::{EncodedFrame, ErrorCode, Fault, Frame, PeerRole, Seq, derive_uuid};

#[derive(Clone, Copy)]
pub struct Sender {
    pub role: PeerRole,
    pub session: Option<SessionNumber>,
    pub size: u32,
}

#[derive(Clone, Copy, Default)]
pub struct EntryContext {
    pub run: Option<Offset>,
    pub message: Option<Offset>,
    pub is_audio: bool,
}

impl EntryContext {
    pub fn for_text(run: Option<Offset>, message: Option<Offset>) -> Self {
        Self { run, message, is_audio: false }
    }
}

impl Conversation {
    pub(super) fn append_entry(
        &mut self,
        sender: Option<Sender>,
        context: EntryContext,
        frame: &EncodedFrame<'_>,
    ) -> Offset {
        let EntryContext { run, message, is_audio } = context;
        let (offset, channel) = (self.log.end, Channel(frame.channel));
        let (role, sender_session) = (sender.map(|sender| sender.role), sender.and_then(|sender| sender.session));
        let is_from_agent = role == Some(PeerRole::Agent);
        let mut event = None;
        if let Some(run) = run.and_then(|run| self.runs.get_mut(run)).filter(|run| run.end.is_none()) {
            run.is_claimed |= is_from_agent;
            if frame.kind.ends_run() || is_from_agent && (message.is_some() || frame.kind.is_tool()) {
                run.events += 1;
                event = Some(run.events);
            }
            match run.last_entries.iter_mut().find(|last| (last.channel, last.is_audio) == (channel, is_audio)) {
                _ if frame.kind.ends_run() => {}
                Some(last) => {
                    (last.offset, last.sole_writer) =
                        (offset, sender_session.filter(|_| sender_session == last.sole_writer))
                }
                None => {
                    run.last_entries.push(LastChannelEntry { channel, is_audio, offset, sole_writer: sender_session })
                }
            }
        }
        if let Some(Sender { role: PeerRole::Client, size, .. }) = sender {
            self.agent.backlog.push((offset, channel, size));
            match self.agent.backlog_totals.iter_mut().find(|(key, _)| *key == channel) {
                Some((_, total)) => *total = (total.0 + 1, total.1 + i64::from(size)),
                None => self.agent.backlog_totals.push((channel, (1, size.into()))),
            }
        } else if is_from_agent && !self.agent.is_built_in {
            self.agent.answered_before = offset;
            self.agent.remove_answered_prompts();
        }
        let frame = frame.clone();
        self.log.push(&Entry { offset, at: self.now, role, sender_session, is_audio, run, message, event, frame });
        self.last_frame_at = self.now;
        offset
    }

    pub(super) fn encode_generated_frame(&self, mut frame: Frame<'_>) -> EncodedFrame<'static> {
        (frame.id, frame.ts) = (derive_uuid(self.seed(), self.log.end.0).to_string().into(), self.now);
        frame.into()
    }

    pub(super) fn notify_clients(&mut self, fault: &Fault) {
        self.append_entry(None, EntryContext::default(), &self.encode_generated_frame(Frame::logged_error(fault)));
    }

    pub(super) fn reject_frame(&mut self, session_epoch: SessionEpoch, seq: Seq, fault: Fault) {
        if let Some(session) =
            find_current_session(&mut self.sessions, session_epoch).filter(|session| !session.is_built_in)
        {
            let fault = types::Fault {
                code: fault.code,
                message: fault.message,
                related_id: fault.related_id,
                oldest_seq: None,
            };
            session.rejections.push((seq, fault));
        }
    }

    pub(super) fn truncate_messages(&mut self, matches: impl Fn(&OpenMessage) -> bool, fault: Option<&Fault>) {
        self.messages.abort_client_messages(&matches);
        while let Some(id_hash) = self.messages.open.iter().find(|open| matches(open)).map(|open| open.id_hash)
            && let Some(message) = self.messages.end_message(id_hash, self.log.end)
        {
            self.messages.start_discarding(id_hash, None);
            let run_id = message.run.and_then(|run| self.runs.get(run)).map(|run| &*run.id);
            let frame = self.encode_generated_frame(Frame::message_end(message.channel.0, &message.id).in_run(run_id));
            self.append_entry(None, EntryContext::for_text(message.run, Some(message.start)), &frame);
            if let Some(fault) = fault {
                self.notify_clients(&fault.clone().with_related_id(&message.id));
            }
        }
    }

    pub(super) fn terminate_run(&mut self, start: Offset, build_frame: impl FnOnce(&str) -> Frame<'static>) {
        if let Some(terminal_frame) = self.runs.get(start).map(|run| build_frame(&run.id)) {
            self.end_run(start, None, terminal_frame);
        }
    }

    pub(super) fn end_run(&mut self, start: Offset, sender: Option<Sender>, terminal_frame: Frame<'_>) {
        self.truncate_messages(|message| message.run == Some(start), None);
        let frame = if sender.is_some() { terminal_frame.into() } else { self.encode_generated_frame(terminal_frame) };
        let end = self.append_entry(sender, EntryContext::for_text(Some(start), None), &frame);
        self.runs.open_starts.retain(|open_start| *open_start != start);
        if let Some(run) = self.runs.get_mut(start) {
            run.end = Some(end);
        }
        self.agent.prompts.retain(|prompt| prompt.run != Some(start));
    }

    pub(super) fn remove_session(&mut self, number: SessionNumber) {
        let Some(index) = self.sessions.iter().position(|session| session.number == number) else { return };
        if self.sessions.remove(index).role == PeerRole::Client {
            self.messages.abort_client_messages(|message| message.writer == Some(number));
        } else {
            self.agent.session_number = None;
            self.agent.absent_since.get_or_insert(self.now);
        }
    }

    pub(super) fn handle_agent_loss(&mut self, number: SessionNumber) {
        self.remove_session(number);
        let fault = Fault::new(ErrorCode::AgentLost, "the agent was lost before it finished");
        for start in self.runs.open().filter(|run| run.is_claimed).map(|run| run.start).collect::<Vec<_>>() {
            self.terminate_run(start, |id| Frame::run_error(id, &fault));
        }
        self.truncate_messages(|message| message.role == PeerRole::Agent, Some(&fault));
    }
}
