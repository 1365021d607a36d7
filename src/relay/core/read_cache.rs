//! Data read back from the store, for readers that are behind the log's in-memory tail.

use crate::conversation::{Block, BlockInfo, Offset, SessionNumber};
use crate::store::StoreError;
use crate::wire::{PastMessage, Timestamp};
use std::cell::{Cell, RefCell};
use std::time::Duration;

/// How long an unused item is retained.
const CACHE_TTL: Duration = Duration::from_millis(500);
/// Above this size, the TTL drops to `OVERSIZED_CACHE_TTL`.
const TARGET_CACHE_BYTES: usize = 4 << 20;
const OVERSIZED_CACHE_TTL: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CacheKey {
    /// The log block that starts at this offset.
    Block(Offset),
    /// The sent-log blob with this block id.
    SentLog(u64),
    /// The compacted form of the log block that starts at this offset.
    Compacted(Offset),
    /// The segment of a session's compact history that starts at this offset.
    History(SessionNumber, Offset),
    /// The messages for an agent session's `HAI`.
    Context(SessionNumber),
}

pub(crate) enum CacheValue {
    Entries(Block),
    SentLog(Vec<u8>),
    Context(Vec<PastMessage>),
}

/// The result of one load, which may read ahead.
pub(crate) type CacheItems = Vec<(CacheKey, CacheValue)>;

/// A lookup takes `&self`, since scans hold references to cached blocks. A miss queues a load.
#[derive(Default)]
pub(super) struct ReadCache {
    items: Vec<Item>,
    pending_loads: RefCell<Vec<CacheKey>>,
    running_loads: Vec<CacheKey>,
    /// The size of the items after the last eviction.
    byte_count: usize,
    miss_count: Cell<u32>,
    failure_count: u32,
    last_failure: Option<Box<StoreError>>,
}

struct Item {
    key: CacheKey,
    value: CacheValue,
    used_at: Cell<Timestamp>,
    /// For a block that was sealed since the last call of `evict_sealed`: the offset after it.
    sealed_end: Option<Offset>,
}

impl ReadCache {
    pub fn get(&self, key: CacheKey, now: Timestamp) -> Option<&CacheValue> {
        let Some(item) = self.items.iter().rfind(|item| item.key == key) else {
            self.miss_count.update(|count| count.wrapping_add(1));
            let mut pending_loads = self.pending_loads.borrow_mut();
            if !pending_loads.contains(&key) && !self.running_loads.contains(&key) {
                pending_loads.push(key);
            }
            return None;
        };
        item.used_at.set(now);
        Some(&item.value)
    }

    /// Changes with each miss, so a reader can tell whether it must wait for a load.
    pub fn miss_count(&self) -> u32 {
        self.miss_count.get()
    }

    /// Caches a block that has just left the tail, for the readers that have not finished it.
    pub fn insert_sealed(&mut self, info: &BlockInfo, block: Block, now: Timestamp) {
        self.insert(CacheKey::Block(info.first), CacheValue::Entries(block), Some(info.end), now);
    }

    fn insert(&mut self, key: CacheKey, value: CacheValue, sealed_end: Option<Offset>, now: Timestamp) {
        self.items.retain(|item| item.key != key);
        self.items.push(Item { key, value, used_at: Cell::new(now), sealed_end });
    }

    /// Returns a key that must be loaded, and counts its load as running.
    pub fn poll_load(&mut self) -> Option<CacheKey> {
        let pending_loads = self.pending_loads.get_mut();
        let key = (!pending_loads.is_empty()).then(|| pending_loads.remove(0))?;
        pending_loads.shrink_to_fit();
        self.running_loads.push(key);
        Some(key)
    }

    pub fn handle_load_result(&mut self, key: CacheKey, result: Result<CacheItems, StoreError>, now: Timestamp) {
        self.running_loads.retain(|running| *running != key);
        if let CacheKey::History(session_number, _) = key {
            self.evict_passed_segments(session_number);
        }
        match result {
            Ok(items) => items.into_iter().for_each(|(key, value)| self.insert(key, value, None, now)),
            Err(error) => {
                (self.failure_count, self.last_failure) = (self.failure_count.wrapping_add(1), Some(Box::new(error)));
            }
        }
    }

    /// Retains only the segments that the session's last scan used: one, or one for each blocked channel.
    fn evict_passed_segments(&mut self, session_number: SessionNumber) {
        let is_own = |item: &Item| matches!(item.key, CacheKey::History(number, _) if number == session_number);
        let last_used_at = self.items.iter().filter(|item| is_own(item)).map(|item| item.used_at.get()).max();
        self.items.retain(|item| !is_own(item) || Some(item.used_at.get()) == last_used_at);
    }

    pub fn byte_count(&self) -> usize {
        self.byte_count
    }

    pub fn is_loading(&self) -> bool {
        !self.running_loads.is_empty() || !self.pending_loads.borrow().is_empty()
    }

    pub fn failure_count(&self) -> u32 {
        self.failure_count
    }

    /// The error of the last load, if any has failed since `failure_count` was read.
    pub fn failure_since(&self, failure_count: u32) -> Option<&StoreError> {
        self.last_failure.as_deref().filter(|_| self.failure_count != failure_count)
    }

    pub fn clear(&mut self) {
        self.items = Vec::new();
    }

    /// Evicts the newly sealed blocks whose end every reader has passed, which is true of most.
    pub fn evict_sealed(&mut self, is_fully_read: impl Fn(Offset) -> bool) {
        if self.items.extract_if(.., |item| item.sealed_end.take().is_some_and(&is_fully_read)).count() > 0 {
            self.items.shrink_to_fit();
        }
    }

    /// Returns when the next item expires.
    pub fn evict_expired(&mut self, now: Timestamp) -> Option<Timestamp> {
        if self.items.is_empty() {
            self.byte_count = 0;
            return None;
        }
        let is_oversized = self.items.iter().map(Item::size).sum::<usize>() > TARGET_CACHE_BYTES;
        let expires_at = |item: &Item| item.used_at.get() + if is_oversized { OVERSIZED_CACHE_TTL } else { CACHE_TTL };
        self.items.retain(|item| expires_at(item) > now);
        self.items.shrink_to(2 * self.items.len());
        self.byte_count = self.items.iter().map(Item::size).sum();
        self.items.iter().map(expires_at).min()
    }
}

impl Item {
    fn size(&self) -> usize {
        match &self.value {
            CacheValue::Entries(block) => block.size(),
            CacheValue::SentLog(blob) => blob.len(),
            CacheValue::Context(messages) => messages.iter().map(|message| message.escaped_text().len()).sum(),
        }
    }
}
