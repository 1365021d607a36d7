//! Operations on one component of the state.

use crate::format::v1::types::{
    Agent, Channel, ConnectionState, Conversation, Cursor, EndedMessage, Messages, OpenMessage, Page, Prompt, Run,
    Runs, SentLog, Session,
};
use crate::format::{LookupKey, Offset, SessionEpoch, SessionNumber};
use crate::wire::{PeerRole, Seq, Timestamp};
use std::time::Duration;

pub fn hash_id(id: &str) -> u64 {
    xxhash_rust::xxh3::xxh3_64(id.as_bytes())
}

pub fn push_bounded<T>(list: &mut Vec<T>, item: T, max_len: usize) {
    if list.len() >= max_len {
        list.remove(0);
    }
    list.push(item);
}

pub fn find_current_session(sessions: &mut [Session], session_epoch: SessionEpoch) -> Option<&mut Session> {
    sessions.iter_mut().find(|session| (session.number, session.epoch) == (session_epoch.number, session_epoch.epoch))
}

impl Conversation {
    pub fn seed(&self) -> u64 {
        self.metadata.as_ref().map_or(0, |metadata| metadata.seed)
    }

    pub fn lookup_key_ttl(&self) -> Duration {
        self.limits.retention.saturating_add(self.limits.session_ttl).saturating_mul(2)
    }

    pub fn get_session(&self, number: Option<SessionNumber>) -> Option<&Session> {
        self.sessions.iter().find(|session| Some(session.number) == number)
    }

    pub fn open_starts(&self) -> impl Iterator<Item = Offset> {
        self.messages.open.iter().map(|message| message.start).chain(self.runs.open_starts.iter().copied())
    }

    pub fn run_lookup_key(&self, run_id: &str) -> Option<LookupKey> {
        let metadata = self.metadata.as_ref().filter(|metadata| !metadata.is_shared)?;
        Some(LookupKey::Run(metadata.subject.clone(), run_id.into()))
    }
}

impl Session {
    pub fn detached_since(&self) -> Option<Timestamp> {
        if let ConnectionState::Detached(since) = self.connection { Some(since) } else { None }
    }

    pub fn lookup_key(&self) -> Option<LookupKey> {
        (!self.is_built_in).then(|| LookupKey::Session(self.role, self.subject.clone(), self.id.clone()))
    }
}

impl Cursor {
    pub fn min_offset(&self) -> Offset {
        let blocked = self.blocked_channels.iter().map(|(_, offset)| *offset);
        blocked.chain(self.deferred_run_ends.iter().map(|(offset, ..)| *offset)).fold(self.next, Offset::min)
    }

    pub fn has_passed(&self, channel: Channel, offset: Offset) -> bool {
        let blocked = self.blocked_channels.iter().find(|(blocked, _)| *blocked == channel);
        offset < blocked.map_or(self.next, |(_, blocked_at)| *blocked_at)
            && self.deferred_run_ends.iter().all(|(deferred, ..)| *deferred != offset)
    }
}

impl SentLog {
    pub fn pages(&self) -> impl Iterator<Item = &Page> {
        self.sealed_pages.iter().map(|(_, page)| page).chain(&self.open_page)
    }

    pub fn can_resume_after(&self, last_rx: Seq) -> bool {
        last_rx <= self.sent && self.pages().next().map_or(self.sent.next(), |page| page.first) <= last_rx.next()
    }

    pub fn deadline(&self, replay_window: Duration) -> Option<Timestamp> {
        let (_, oldest) = self.sealed_pages.front()?;
        let later_frame_count = self.sent.next().0.saturating_sub(self.pages().nth(1)?.first.0);
        (later_frame_count >= 1000).then(|| oldest.last_sent_at + replay_window)
    }
}

impl Messages {
    pub fn find_open(&mut self, id_hash: u64) -> Option<&mut OpenMessage> {
        self.open.iter_mut().find(|message| message.id_hash == id_hash)
    }

    pub fn end_message(&mut self, id_hash: u64, end: Offset) -> Option<OpenMessage> {
        let message = self.open.remove(self.open.iter().position(|message| message.id_hash == id_hash)?);
        self.ended.push(EndedMessage {
            id_hash,
            start: message.start,
            end,
            size: message.size + message.id.len() as u64,
        });
        Some(message)
    }

    pub fn abort_client_messages(&mut self, matches: impl Fn(&OpenMessage) -> bool) {
        let is_aborted = |message: &mut OpenMessage| message.role == PeerRole::Client && matches(message);
        for message in self.open.extract_if(.., is_aborted).collect::<Vec<_>>() {
            self.start_discarding(message.id_hash, message.writer);
        }
    }

    pub fn find_history_after(&self, id_hash: u64) -> Option<(Offset, Vec<Offset>)> {
        let Some(anchor) = self.ended.iter().find(|ended| ended.id_hash == id_hash) else {
            let start = self.open.iter().find(|message| message.id_hash == id_hash)?.start;
            return Some((
                start,
                self.ended.iter().filter(|ended| ended.end > start).map(|ended| ended.start).collect(),
            ));
        };
        let later = self.ended.iter().filter(|ended| ended.start > anchor.start || ended.end > anchor.end);
        Some((anchor.end.next(), later.map(|ended| ended.start).collect()))
    }

    pub fn start_discarding(&mut self, id_hash: u64, session: Option<SessionNumber>) {
        push_bounded(&mut self.discarded, (id_hash, session), 256);
    }

    pub fn is_discarding(&self, id_hash: u64, session: Option<SessionNumber>) -> bool {
        self.discarded.contains(&(id_hash, None)) || self.discarded.contains(&(id_hash, session))
    }

    pub fn stop_discarding(&mut self, id_hash: u64, session: Option<SessionNumber>) {
        self.discarded.retain(|discarded| *discarded != (id_hash, None) && *discarded != (id_hash, session));
    }
}

impl Runs {
    pub fn get(&self, start: Offset) -> Option<&Run> {
        self.runs.iter().rfind(|run| run.start == start)
    }

    pub fn get_mut(&mut self, start: Offset) -> Option<&mut Run> {
        self.runs.iter_mut().rfind(|run| run.start == start)
    }

    pub fn find_by_id(&self, id: &str) -> Option<&Run> {
        self.runs.iter().rfind(|run| &*run.id == id)
    }

    pub fn open(&self) -> impl Iterator<Item = &Run> {
        self.open_starts.iter().filter_map(|start| self.get(*start))
    }
}

impl Agent {
    pub fn first_unsent_offset(&self) -> Option<Offset> {
        self.backlog.first().map(|(offset, ..)| *offset)
    }

    pub fn is_unsent(&self, offset: Offset) -> bool {
        self.backlog.binary_search_by_key(&offset, |(offset, ..)| *offset).is_ok()
    }

    /// Returns whether any entry was removed.
    pub fn remove_from_backlog(&mut self, matches: impl Fn(Channel, Offset) -> bool) -> bool {
        let previous_len = self.backlog.len();
        for (_, channel, size) in self.backlog.extract_if(.., |(offset, channel, _)| matches(*channel, *offset)) {
            if let Some((_, total)) = self.backlog_totals.iter_mut().find(|(key, _)| *key == channel) {
                *total = (total.0 - 1, total.1 - i64::from(size));
            }
        }
        self.backlog.len() < previous_len
    }

    pub fn remove_answered_prompts(&mut self) {
        while self
            .prompts
            .front()
            .is_some_and(|prompt| prompt.end < self.answered_before && !self.is_unsent(prompt.end))
        {
            self.prompts.pop_front();
        }
    }

    pub fn first_unnotified_prompt(&self) -> Option<Prompt> {
        self.prompts.iter().find(|prompt| prompt.end >= self.notified_before).copied()
    }
}
