//! The runs of a conversation.

use super::bounded::push_bounded;
use super::id_hash::hash_id;
use crate::format::v2::macros::message;
use crate::format::{Offset, SessionNumber};
use crate::wire::{Channel, Timestamp};
use std::collections::{HashMap, VecDeque};

/// This many runs stay indexed after their frames are evicted, so that a late reader gets 410 and not 404.
const MAX_EVICTED_RUNS: usize = 256;
const MAX_REJECTED_RUNS: usize = 64;

message! {
    /// One unit of agent work.
    #[derive(Clone, Debug)]
    pub struct Run {
        /// Its id.
        1 => pub id: Box<str>,
        /// The offset of its `RUN_STARTED`, which also identifies it in entries.
        2 => pub start: Offset,
        /// When it was accepted.
        3 => pub at: Timestamp,
        /// The offset of its terminal frame.
        4 => pub end: Option<Offset>,
        /// The number of its SSE events.
        5 => pub events: u64,
        6 => pub(super) start_channel: Channel,
        7 => pub(super) opener: Option<SessionNumber>,
        8 => pub(super) idempotency_key_hash: Option<u64>,
        /// Whether an agent has started on it, so that no other agent can take it over.
        9 => pub(super) is_claimed: bool,
        /// Whether a cancellation has discarded its unsent audio.
        10 => pub(super) is_audio_discarded: bool,
        11 => pub(super) last_entries: Vec<LastChannelEntry>,
        12 => pub(super) chat: Option<ChatRun>,
        /// In a shared conversation: the subject that answers its tool calls.
        13 => pub(super) subject: Option<Box<str>>,
        14 => pub(super) is_opened_by_agent: bool,
        /// False for a run from format 1.
        15 => pub(super) has_tracked_calls: bool,
    }
}

message! {
    /// The state of a run whose `RUN_STARTED` has `chat`.
    #[derive(Clone, Copy, Debug)]
    pub(super) struct ChatRun {
        /// The start offset of the first run whose request is needed to rebuild this one's.
        1 => pub chain_start: Offset,
        2 => pub subject_hash: u64,
        3 => pub has_prompt: bool,
        /// Whether its request message has ended.
        4 => pub has_request: bool,
    }
}

message! {
    /// A run's last entry on one channel. Audio is tracked separately.
    #[derive(Clone, Copy, Debug)]
    pub(super) struct LastChannelEntry {
        1 => pub channel: Channel,
        2 => pub is_audio: bool,
        3 => pub offset: Offset,
        /// The session that sent all of the run's entries on the channel, if there is one. It is sent none of them.
        4 => pub sole_writer: Option<SessionNumber>,
    }
}

impl Run {
    /// Whether it is a chat turn whose only input is its request.
    pub(super) fn is_continuation(&self) -> bool {
        self.chat.is_some_and(|chat| !chat.has_prompt)
    }

    pub(super) fn record_entry(&mut self, entry: LastChannelEntry) {
        let key = (entry.channel, entry.is_audio);
        match self.last_entries.iter_mut().find(|last| (last.channel, last.is_audio) == key) {
            Some(last) => {
                last.offset = entry.offset;
                last.sole_writer.take_if(|writer| Some(*writer) != entry.sole_writer);
            }
            None => self.last_entries.push(entry),
        }
    }

    fn index_keys(&self) -> impl Iterator<Item = u64> + use<> {
        [hash_id(&self.id)].into_iter().chain(self.idempotency_key_hash.map(|key_hash| !key_hash))
    }
}

message! {
    #[derive(Debug, Default)]
    pub(super) struct Runs {
        /// Sorted by `start`.
        1 => runs: VecDeque<Run>,
        2 => open_starts: Vec<Offset>,
        3 => rejected_id_hashes: Vec<u64>,
    }
    transient {
        /// By id hash, and by the bitwise complement of the idempotency key's hash.
        start_by_hash: HashMap<u64, Offset>,
    }
}

impl Runs {
    pub fn rebuild_index(&mut self) {
        self.start_by_hash = self.runs.iter().flat_map(|run| run.index_keys().map(|key| (key, run.start))).collect();
    }

    pub fn iter(&self) -> impl Iterator<Item = &Run> {
        self.runs.iter()
    }

    pub fn open(&self) -> impl Iterator<Item = &Run> {
        self.open_starts.iter().filter_map(|start| self.get(*start))
    }

    pub fn open_count(&self) -> usize {
        self.open_starts.len()
    }

    fn index_of(&self, start: Offset) -> Option<usize> {
        let last_index = self.runs.len().checked_sub(1).filter(|index| self.runs[*index].start == start);
        last_index.or_else(|| self.runs.binary_search_by_key(&start, |run| run.start).ok())
    }

    pub fn get(&self, start: Offset) -> Option<&Run> {
        self.index_of(start).map(|index| &self.runs[index])
    }

    pub fn get_mut(&mut self, start: Offset) -> Option<&mut Run> {
        self.index_of(start).map(|index| &mut self.runs[index])
    }

    pub fn find_by_id(&self, id: &str) -> Option<&Run> {
        self.runs.back().filter(|last| &*last.id == id).or_else(|| self.get(*self.start_by_hash.get(&hash_id(id))?))
    }

    pub fn find_by_idempotency_key(&self, key_hash: u64) -> Option<&Run> {
        self.get(*self.start_by_hash.get(&!key_hash)?)
    }

    pub fn start_run(&mut self, run: Run) {
        self.rejected_id_hashes.retain(|id_hash| *id_hash != hash_id(&run.id));
        self.start_by_hash.extend(run.index_keys().map(|key| (key, run.start)));
        self.open_starts.push(run.start);
        self.runs.push_back(run);
    }

    pub fn end_run(&mut self, start: Offset, end: Offset) {
        self.open_starts.retain(|open_start| *open_start != start);
        if let Some(run) = self.get_mut(start) {
            run.end = Some(end);
        }
    }

    pub fn record_rejection(&mut self, id: &str) {
        push_bounded(&mut self.rejected_id_hashes, hash_id(id), MAX_REJECTED_RUNS);
    }

    pub fn was_rejected(&self, id: &str) -> bool {
        self.rejected_id_hashes.contains(&hash_id(id))
    }

    /// Removes the runs that ended before `offset`, except for the newest [`MAX_EVICTED_RUNS`].
    pub fn evict_before(&mut self, offset: Offset) {
        let is_evicted = |run: &Run| run.end.is_some_and(|end| end < offset);
        let mut excess_count = self.runs.iter().filter(|run| is_evicted(run)).count().saturating_sub(MAX_EVICTED_RUNS);
        self.runs.retain(|run| {
            let is_removed = excess_count > 0 && is_evicted(run);
            if is_removed {
                excess_count -= 1;
                run.index_keys().for_each(|key| _ = self.start_by_hash.remove(&key));
            }
            !is_removed
        });
    }
}
