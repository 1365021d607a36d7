//! Creates and resumes sessions: the handshake's table of outcomes in `docs/protocol.md`.

use crate::conversation::effect::{Effect, Outcome};
use crate::conversation::id_hash::hash_id;
use crate::conversation::selection::Selection;
use crate::conversation::sent_log::SentLog;
use crate::conversation::session::{ConnectionState, Session, View};
use crate::conversation::state::Conversation;
use crate::format::v2::{Attach, Cursor};
use crate::format::{Offset, SessionEpoch};
use crate::link::validate_resume;
use crate::wire::{ErrorCode, Extension, ExtensionSet, Fault, History, PeerRole, Seq};

pub(super) const DELETED_MESSAGE: &str = "the conversation was deleted";

impl Conversation {
    pub(super) fn attach_session(&mut self, attach: Attach) -> Result<Outcome, Fault> {
        let role = attach.role;
        let outcome = self.create_or_resume_session(attach)?;
        if let (PeerRole::Client, Outcome::Attached { session_epoch, .. }) = (role, &outcome) {
            self.assign_waiting_calls(session_epoch.number);
        }
        Ok(outcome)
    }

    fn create_or_resume_session(&mut self, attach: Attach) -> Result<Outcome, Fault> {
        let Some(hello) = &attach.hello else { return self.create_agent_session(attach) };
        let (seq, hello_hash, last_rx, extensions) = (hello.seq, hash_id(&hello.id), hello.last_rx, hello.extensions);
        let subject = attach.subject.as_deref().unwrap_or_default();
        let existing = self.find_session(attach.role, subject, &attach.id);
        let is_first_hello = seq == Seq(1) && existing.is_none_or(|session| session.first_hello_hash != hello_hash);
        if attach.role == PeerRole::Client {
            if is_first_hello && last_rx.is_none() {
                return self.create_client_session(attach, hello_hash);
            }
            if existing.is_none() {
                // A deletion also ends the sessions that are too old to have a tombstone of their own.
                let is_deleted = !self.exists() && !self.tombstones.is_empty();
                if self.has_tombstone(subject, &attach.id) || is_deleted && last_rx != Some(Seq(0)) {
                    return Err(Fault::new(ErrorCode::SessionEnded, DELETED_MESSAGE));
                }
                if last_rx == Some(Seq(0)) {
                    return self.create_client_session(attach, hello_hash);
                }
            }
        }
        let session = existing.ok_or_else(|| unknown_session_fault(&attach.id))?;
        // The frames that it is replayed may need them.
        if let Some(missing) = session.extensions.iter().find(|extension| !extensions.contains(*extension)) {
            let message = format!("the session has the extension `{missing}`, which `capabilities.extensions` lacks");
            return Err(Fault::new(ErrorCode::ResumeFailed, message));
        }
        let restarts_seq = is_first_hello && last_rx.is_some();
        if !restarts_seq && seq <= session.received {
            return Err(Fault::new(ErrorCode::ResumeFailed, format!("seq {seq} was already used in this session")));
        }
        // A `HAI` that was delayed on a dropped socket must not take the session from that socket's successor.
        if !restarts_seq && seq < session.last_hello_seq {
            let message =
                format!("the session was resumed with seq {}, which is newer than {seq}", session.last_hello_seq);
            return Err(Fault::new(ErrorCode::ResumeFailed, message));
        }
        if let Some(last_rx) = last_rx {
            validate_resume(last_rx, session.sent_log.oldest(), session.sent_log.sent())?;
        }
        let session =
            self.sessions.get_current(session.session_epoch()).ok_or_else(|| unknown_session_fault(&attach.id))?;
        session.set_connection(ConnectionState::Attached(attach.node));
        session.claims = attach.hello.and_then(|hello| hello.claims);
        session.last_hello_seq = seq;
        if restarts_seq {
            (session.received, session.first_hello_hash) = (Seq(0), hello_hash);
            session.rejections.clear();
        }
        if session.role == PeerRole::Agent {
            session.extensions = extensions;
            self.agent.mark_present();
        }
        Ok(Outcome::Attached { session_epoch: session.session_epoch(), is_new: false })
    }

    fn create_client_session(&mut self, mut attach: Attach, hello_hash: u64) -> Result<Outcome, Fault> {
        let (metadata, history) = attach.join.take().ok_or_else(|| unknown_session_fault(&attach.id))?;
        self.check_agent(&metadata)?;
        let (start, view) = self.select_history(&history)?;
        self.replace_session(attach.subject.as_deref().unwrap_or_default(), &attach.id);
        let client_count = self.sessions.len() - usize::from(self.agent.session_number().is_some());
        if client_count >= self.limits.max_sessions as usize {
            let message = format!("the conversation has reached its limit of {} sessions", self.limits.max_sessions);
            return Err(Fault::new(ErrorCode::LimitExceeded, message));
        }
        self.create_if_absent(metadata);
        if matches!(view, View::Compact(_)) {
            // A replay rebuilds the history, and gets the same frames only from the same blocks and segments.
            if !self.log.tail().is_empty() {
                self.seal_block();
            }
            self.log.assign_segments();
        }
        Ok(Outcome::Attached { session_epoch: self.insert_session(attach, hello_hash, start, view), is_new: true })
    }

    /// The initial read position and the view of a new session that requests `history`.
    fn select_history(&self, history: &History) -> Result<(Offset, View), Fault> {
        let (history_start, end) = (self.log.history_start_offset(), self.log.end());
        let (from, overlapping_starts) = match history {
            History::All => return Ok((self.log.start_offset(), View::Raw)),
            History::Compact => (history_start, Vec::new()),
            History::None => (end, Vec::new()),
            History::After(id) => match self.messages.find_history_after(hash_id(id)) {
                Some(position) => position,
                None if self.messages.has_evicted() => {
                    let message = format!("`history` is after:{id}, but no retained message has that id");
                    return Err(Fault::new(ErrorCode::ResumeFailed, message));
                }
                None => (history_start, Vec::new()),
            },
        };
        let starts = overlapping_starts.into_iter().chain(self.open_starts()).filter(|start| *start >= history_start);
        let mut selection = Selection::new(from, starts);
        selection.includes_superseded = matches!(history, History::After(_)) && from != history_start;
        selection.is_segmented = true;
        let start = selection.start();
        Ok((start, if start < end { View::Compact(selection) } else { View::Raw }))
    }

    fn create_agent_session(&mut self, attach: Attach) -> Result<Outcome, Fault> {
        if !self.needs_agent() {
            return Err(Fault::new(ErrorCode::SessionEnded, "the conversation has an agent, or needs none"));
        }
        let log_start = self.log.start_offset();
        let open_starts = self.messages.open().filter(|open| open.role == PeerRole::Client).map(|open| open.start);
        let prompt_starts = self.agent.prompts().map(|prompt| prompt.start);
        let mut message_starts: Vec<Offset> =
            prompt_starts.chain(open_starts).filter(|start| *start >= log_start).collect();
        message_starts.sort();
        let pending_offsets = message_starts.first().copied().into_iter().chain(self.agent.backlog().first_offset());
        let start = pending_offsets.chain(self.runs.open().map(|run| run.start)).fold(self.log.end(), Offset::min);
        let is_built_in = attach.subject.is_none();
        let session_epoch = self.insert_session(attach, 0, start.max(log_start), View::Handover(message_starts));
        self.agent.assign_session(session_epoch.number, is_built_in);
        self.is_context_stale = false;
        Ok(Outcome::Attached { session_epoch, is_new: true })
    }

    fn insert_session(&mut self, attach: Attach, first_hello_hash: u64, start: Offset, view: View) -> SessionEpoch {
        let last_hello_seq = attach.hello.as_ref().map_or(Seq(0), |hello| hello.seq);
        let default_extensions = if attach.subject.is_none() { ExtensionSet::SUPPORTED } else { ExtensionSet::NONE };
        let (extensions, claims) =
            attach.hello.map_or((default_extensions, None), |hello| (hello.extensions, hello.claims));
        let awaits_history_end = attach.role == PeerRole::Client && extensions.contains(Extension::HistoryEnd);
        let is_shared = self.is_shared();
        let session = self.sessions.insert(|number| Session {
            number,
            epoch: 0,
            id: attach.id,
            is_built_in: attach.subject.is_none(),
            subject: attach.subject.unwrap_or_default(),
            role: attach.role,
            connection: ConnectionState::Attached(attach.node),
            first_hello_hash,
            last_hello_seq,
            received: Seq(0),
            rejections: Vec::new(),
            sent_log: SentLog::default(),
            cursor: Cursor { awaits_history_end, ..Cursor::at(start) },
            start,
            join_offset: self.log.end(),
            view,
            extensions,
            claims,
        });
        self.effects.extend(session.lookup_key(is_shared).map(Effect::IndexLookupKey));
        session.session_epoch()
    }
}

fn unknown_session_fault(id: &str) -> Fault {
    Fault::new(ErrorCode::ResumeFailed, format!("session {id:?} is unknown, or has expired"))
}
