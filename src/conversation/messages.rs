//! The text messages of a conversation: those that are open, and an index of those that have ended.

use super::bounded::{push_back_compactly, push_bounded};
use crate::format::v2::macros::message;
use crate::format::{Offset, SessionNumber};
use crate::prefetch;
use crate::wire::{Channel, PeerRole};
use std::collections::{HashMap, VecDeque};

const MAX_DISCARDED_MESSAGES: usize = 256;
const MAX_OPEN_AUDIO_STREAMS: usize = 256;

message! {
    #[derive(Debug, Default)]
    pub(super) struct Messages {
        1 => open: Vec<OpenMessage>,
        /// Sorted by `end`.
        2 => ended: VecDeque<EndedMessage>,
        3 => has_evicted: bool,
        /// Messages whose further frames are dropped without another error: from one session, or with `None` from all.
        4 => discarded: Vec<(u64, Option<SessionNumber>)>,
        /// Audio streams, which have no `MESSAGE_START` but may have a `MESSAGE_END`.
        5 => open_audio_streams: Vec<(u64, PeerRole)>,
    }
    transient {
        end_by_id_hash: HashMap<u64, Offset>,
    }
}

message! {
    #[derive(Debug)]
    pub(super) struct OpenMessage {
        1 => pub id: Box<str>,
        2 => pub id_hash: u64,
        3 => pub start: Offset,
        4 => pub channel: Channel,
        5 => pub role: PeerRole,
        6 => pub subject: Box<str>,
        /// The session that sent its latest frame.
        7 => pub writer: Option<SessionNumber>,
        8 => pub run: Option<Offset>,
        /// The bytes of its text.
        9 => pub size: u64,
        /// Whether it is the request of a chat turn.
        10 => pub is_request: bool,
    }
}

message! {
    #[derive(Clone, Copy, Debug)]
    pub(super) struct EndedMessage {
        1 => id_hash: u64,
        2 => pub start: Offset,
        3 => pub end: Offset,
        /// The bytes of its id, subject and text.
        4 => pub size: u64,
        5 => pub is_excluded_from_context: bool,
        6 => pub run: Option<Offset>,
    }
}

impl Messages {
    pub fn rebuild_index(&mut self) {
        self.end_by_id_hash = self.ended.iter().map(|ended| (ended.id_hash, ended.end)).collect();
    }

    pub fn prefetch(&self) {
        prefetch::prefetch_value(&*self.open);
        prefetch::prefetch_value(&*self.open_audio_streams);
    }

    pub fn open(&self) -> impl Iterator<Item = &OpenMessage> {
        self.open.iter()
    }

    pub fn find_open(&mut self, id_hash: u64) -> Option<&mut OpenMessage> {
        self.open.iter_mut().find(|message| message.id_hash == id_hash)
    }

    pub fn start_message(&mut self, message: OpenMessage) {
        self.stop_discarding(message.id_hash, message.writer);
        self.open.reserve_exact(1);
        self.open.push(message);
    }

    /// Ends an open message with the entry at `end`.
    pub fn end_message(&mut self, id_hash: u64, end: Offset) -> Option<OpenMessage> {
        let message = self.open.remove(self.open.iter().position(|message| message.id_hash == id_hash)?);
        let (start, size, run) =
            (message.start, message.size + (message.id.len() + message.subject.len()) as u64, message.run);
        let ended = EndedMessage { id_hash, start, end, size, is_excluded_from_context: false, run };
        push_back_compactly(&mut self.ended, ended);
        self.end_by_id_hash.insert(id_hash, end);
        Some(message)
    }

    /// Removes the clients' open messages that `matches` selects. They get no end, so their ids can be retried.
    pub fn abort_client_messages(&mut self, matches: impl Fn(&OpenMessage) -> bool) {
        for message in self.open.extract_if(.., |message| message.role == PeerRole::Client && matches(message)) {
            // Only for its writer: any other session must get an error for a message that is not open.
            push_bounded(&mut self.discarded, (message.id_hash, message.writer), MAX_DISCARDED_MESSAGES);
        }
    }

    pub fn has_ended(&self, id_hash: u64) -> bool {
        self.end_by_id_hash.contains_key(&id_hash)
    }

    fn ended_index(&self, id_hash: u64) -> Option<usize> {
        let end = self.end_by_id_hash.get(&id_hash)?;
        Some(self.ended.partition_point(|ended| ended.end < *end))
    }

    /// The start offsets of an open or ended message, and of its run.
    pub fn find_start(&self, id_hash: u64) -> Option<(Offset, Option<Offset>)> {
        let ended = self.ended_index(id_hash).map(|index| (self.ended[index].start, self.ended[index].run));
        ended.or_else(|| self.open().find(|open| open.id_hash == id_hash).map(|open| (open.start, open.run)))
    }

    /// The start offset of a message's run, or else its own.
    pub fn find_turn_start(&self, id_hash: u64) -> Option<Offset> {
        self.find_start(id_hash).map(|(start, run)| run.unwrap_or(start))
    }

    /// Excludes an ended message from the context of agents. Clients' history keeps it.
    pub fn exclude_from_context(&mut self, id_hash: u64) {
        if let Some(index) = self.ended_index(id_hash) {
            self.ended[index].is_excluded_from_context = true;
        }
    }

    pub fn ended_newest_first(&self) -> impl Iterator<Item = &EndedMessage> {
        self.ended.iter().rev()
    }

    /// The offset at which history continues after a message, and the starts of the messages that overlap it.
    pub fn find_history_after(&self, id_hash: u64) -> Option<(Offset, Vec<Offset>)> {
        let Some(anchor) = self.ended_index(id_hash).map(|index| self.ended[index]) else {
            let start = self.open.iter().find(|message| message.id_hash == id_hash)?.start;
            let later = self.ended.iter().filter(|ended| ended.end > start);
            return Some((start, later.map(|ended| ended.start).collect()));
        };
        let later = self.ended.iter().filter(|ended| ended.start > anchor.start || ended.end > anchor.end);
        Some((anchor.end.next(), later.map(|ended| ended.start).collect()))
    }

    /// Evicts the ended messages that start before `offset`. Returns the offset after their last entry.
    pub fn evict_before(&mut self, offset: Offset) -> Offset {
        let mut evicted_end = offset;
        self.ended.retain(|ended| {
            if ended.start < offset {
                self.end_by_id_hash.remove(&ended.id_hash);
                self.has_evicted = true;
                evicted_end = evicted_end.max(ended.end.next());
            }
            ended.start >= offset
        });
        evicted_end
    }

    pub fn has_evicted(&self) -> bool {
        self.has_evicted
    }

    pub fn start_discarding(&mut self, id_hash: u64, session: Option<SessionNumber>) {
        push_bounded(&mut self.discarded, (id_hash, session), MAX_DISCARDED_MESSAGES);
    }

    pub fn is_discarding(&self, id_hash: u64, session: Option<SessionNumber>) -> bool {
        self.discarded.iter().any(|discarded| *discarded == (id_hash, None) || *discarded == (id_hash, session))
    }

    pub fn stop_discarding(&mut self, id_hash: u64, session: Option<SessionNumber>) {
        self.discarded.retain(|discarded| *discarded != (id_hash, None) && *discarded != (id_hash, session));
    }

    pub fn open_audio_stream(&mut self, id_hash: u64, role: PeerRole) {
        if !self.open_audio_streams.iter().rev().any(|stream| *stream == (id_hash, role)) {
            push_bounded(&mut self.open_audio_streams, (id_hash, role), MAX_OPEN_AUDIO_STREAMS);
        }
    }

    /// Returns whether such a stream was open.
    pub fn close_audio_stream(&mut self, id_hash: u64, role: PeerRole) -> bool {
        self.open_audio_streams.extract_if(.., |stream| *stream == (id_hash, role)).count() > 0
    }
}
