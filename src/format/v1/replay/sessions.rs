//! Creates, resumes and detaches sessions, and records their progress.

use super::components::{find_current_session, hash_id};
use crate::format::v1::types::{
    Attach, ConnectionState, Conversation, Cursor, History, Metadata, Page, Progress, SentLog, Session, View,
};
use crate::format::v2::merge_ranges;
use crate::format::{Offset, SessionEpoch, SessionNumber};
use crate::wire::{PeerRole, Seq};

impl Conversation {
    pub(super) fn create_if_absent(&mut self, metadata: Metadata) {
        if self.metadata.is_none() {
            (self.metadata, self.agent.absent_since) = (Some(metadata), Some(self.now));
            (self.last_frame_at, self.lookup_keys_indexed_at) = (self.now, self.now);
        }
    }

    fn find_session_index(&self, role: PeerRole, subject: &str, id: &str) -> Option<usize> {
        self.sessions
            .iter()
            .position(|session| session.role == role && &*session.id == id && &*session.subject == subject)
    }

    pub(super) fn attach_session(&mut self, attach: Attach) {
        let Some((seq, hello_id, last_rx)) = &attach.hello else { return self.create_agent_session(attach) };
        let (seq, hello_hash, last_rx) = (*seq, hash_id(hello_id), *last_rx);
        let index = self.find_session_index(attach.role, attach.subject.as_deref().unwrap_or_default(), &attach.id);
        let is_first_hello =
            seq == Seq(1) && index.is_none_or(|index| self.sessions[index].first_hello_hash != hello_hash);
        let is_new = is_first_hello && last_rx.is_none() || index.is_none() && last_rx == Some(Seq(0));
        if is_new && attach.role == PeerRole::Client {
            return self.create_client_session(attach, hello_hash);
        }
        let Some(session) = index.map(|index| &mut self.sessions[index]) else { return };
        let restarts_seq = is_first_hello && last_rx.is_some();
        if !restarts_seq && seq <= session.received
            || last_rx.is_some_and(|seq| !session.sent_log.can_resume_after(seq))
        {
            return;
        }
        (session.epoch, session.connection) = (session.epoch + 1, ConnectionState::Attached(attach.node));
        if restarts_seq {
            (session.received, session.first_hello_hash, session.rejections) = (Seq(0), hello_hash, Vec::new());
        }
        if session.role == PeerRole::Agent {
            self.agent.absent_since = None;
        }
    }

    fn create_client_session(&mut self, mut attach: Attach, hello_hash: u64) {
        let Some((metadata, history)) = attach.join.take() else { return };
        let Some((start, view)) = self.select_history(&history) else { return };
        self.replace_session(attach.subject.as_deref().unwrap_or_default(), &attach.id);
        if self.sessions.len() - usize::from(self.agent.session_number.is_some()) < self.limits.max_sessions as usize {
            self.create_if_absent(metadata);
            if matches!(view, View::Compact(..)) && !self.log.tail.is_empty() {
                self.seal_block();
            }
            self.insert_session(attach, hello_hash, start, view);
        }
    }

    fn select_history(&self, history: &History) -> Option<(Offset, View)> {
        let history_start = self.log.history_start_offset;
        let (from, mut starts) = match history {
            History::All => return Some((self.log.start_offset, View::Raw)),
            History::Compact => (history_start, Vec::new()),
            History::None => (self.log.end, Vec::new()),
            History::After(id) => (self.messages.find_history_after(hash_id(id)))
                .or_else(|| (!self.messages.has_evicted).then(|| (history_start, Vec::new())))?,
        };
        starts.extend(self.open_starts());
        starts.retain(|start| (history_start..from).contains(start));
        starts.sort();
        let start = starts.first().copied().unwrap_or(from);
        Some((start, if start < self.log.end { View::Compact(from, starts) } else { View::Raw }))
    }

    fn needs_agent(&self) -> bool {
        let has_pending_input = !self.agent.backlog.is_empty() || !self.agent.prompts.is_empty();
        let is_waiting = |session: &Session| has_pending_input || session.detached_since().is_none();
        self.agent.session_number.is_none()
            && (!self.runs.open_starts.is_empty() || self.sessions.iter().any(is_waiting))
    }

    fn create_agent_session(&mut self, attach: Attach) {
        if !self.needs_agent() {
            return;
        }
        let open_starts = self.messages.open.iter().filter(|open| open.role == PeerRole::Client).map(|open| open.start);
        let mut starts: Vec<Offset> = self.agent.prompts.iter().map(|prompt| prompt.start).chain(open_starts).collect();
        starts.retain(|start| *start >= self.log.start_offset);
        starts.sort();
        let pending_offsets =
            starts.iter().chain(&self.runs.open_starts).copied().chain(self.agent.first_unsent_offset());
        let start = pending_offsets.fold(self.log.end, Offset::min).max(self.log.start_offset);
        self.agent.is_built_in = attach.subject.is_none();
        self.insert_session(attach, 0, start, View::Handover(starts));
        self.agent.session_number = Some(SessionNumber(self.last_session_number));
    }

    fn insert_session(&mut self, attach: Attach, first_hello_hash: u64, start: Offset, view: View) {
        self.last_session_number += 1;
        let session = Session {
            number: SessionNumber(self.last_session_number),
            epoch: 0,
            id: attach.id,
            is_built_in: attach.subject.is_none(),
            subject: attach.subject.unwrap_or_default(),
            role: attach.role,
            connection: ConnectionState::Attached(attach.node),
            first_hello_hash,
            received: Seq(0),
            rejections: Vec::new(),
            sent_log: SentLog::default(),
            cursor: Cursor { next: start, ..Cursor::default() },
            start,
            join_offset: self.log.end,
            view,
        };
        self.lookup_keys.extend(session.lookup_key());
        self.sessions.push(session);
    }

    pub(super) fn detach_session(&mut self, session_epoch: SessionEpoch) {
        let Some(session) = find_current_session(&mut self.sessions, session_epoch) else { return };
        (session.epoch, session.connection) = (session.epoch + 1, ConnectionState::Detached(self.now));
        if session.role == PeerRole::Agent {
            self.agent.absent_since.get_or_insert(self.now);
        }
        if session.is_built_in {
            self.handle_agent_loss(session_epoch.number);
        }
    }

    pub(super) fn replace_session(&mut self, subject: &str, id: &str) {
        if let Some(index) = self.find_session_index(PeerRole::Client, subject, id) {
            self.remove_session(self.sessions[index].number);
        }
    }

    pub(super) fn release_idle_agent(&mut self) {
        if let (Some(number), 1) = (self.agent.session_number, self.sessions.len())
            && self.runs.open_starts.is_empty()
            && self.agent.backlog.is_empty()
        {
            self.agent.prompts.clear();
            self.truncate_messages(|message| message.role == PeerRole::Agent, None);
            self.remove_session(number);
        }
    }

    pub(super) fn record_progress(&mut self, progress: Progress<'_>) {
        let Some(session) = find_current_session(&mut self.sessions, progress.session_epoch) else { return };
        (session.received, session.cursor) = (session.received.max(progress.received), progress.cursor);
        session.rejections.retain(|(seq, _)| *seq > progress.rejections_sent_through);
        if progress.frame_count > 0 {
            let sent_log = &mut session.sent_log;
            let new_page = Page { first: sent_log.sent.next(), last_sent_at: self.now, offsets: None };
            let page = sent_log.open_page.get_or_insert(new_page);
            (page.last_sent_at, page.offsets) = (self.now, merge_ranges(page.offsets, progress.offsets));
            sent_log.open_items.extend_from_slice(progress.items);
            sent_log.sent = sent_log.sent.plus(progress.frame_count);
        }
        self.log.unsealed_size += progress.items.len();
        if session.role == PeerRole::Agent {
            if session.received > Seq(0) || session.is_built_in {
                self.agent.absent_since = None;
            }
            self.agent.remove_from_backlog(|channel, offset| session.cursor.has_passed(channel, offset));
            self.agent.remove_answered_prompts();
        }
    }
}
