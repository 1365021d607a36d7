//! Read access to a conversation's log, whether an entry is in the tail or in the read cache.

use super::read_cache::{CacheKey, CacheValue, ReadCache};
use crate::conversation::transcript::HistorySource;
use crate::conversation::{Block, BlockSource, Conversation, Offset, Session, SessionNumber};
use crate::wire::{PastMessage, Timestamp};
use std::ops::Range;
use std::sync::LazyLock;

static EMPTY_BLOCK: LazyLock<Block> = LazyLock::new(Block::default);

/// A method that returns `None` has missed the cache and queued a load. Call it again once that has finished.
#[derive(Clone, Copy)]
pub(crate) struct LogView<'a> {
    pub conversation: &'a Conversation,
    cache: &'a ReadCache,
    now: Timestamp,
}

impl<'a> LogView<'a> {
    pub(super) fn new(conversation: &'a Conversation, cache: &'a ReadCache, now: Timestamp) -> Self {
        Self { conversation, cache, now }
    }

    /// The log block that covers `offset`, never compact history, and the offset after it.
    pub fn log_block_at(&self, offset: Offset) -> Option<(&'a Block, Offset)> {
        let log = self.conversation.log();
        if offset >= log.tail_start() {
            return Some((log.tail(), log.end()));
        }
        if offset < log.start_offset() {
            return Some((&EMPTY_BLOCK, log.start_offset()));
        }
        match log.blocks_from(offset).next() {
            Some(info) if info.first <= offset => Some((self.cached_block(CacheKey::Block(info.first))?, info.end)),
            // A block that held only audio leaves a gap when it expires.
            later => Some((&EMPTY_BLOCK, later.map_or(log.tail_start(), |info| info.first))),
        }
    }

    pub(super) fn sent_log_blob(&self, block_id: u64) -> Option<&'a [u8]> {
        let value = self.cache.get(CacheKey::SentLog(block_id), self.now)?;
        if let CacheValue::SentLog(blob) = value { Some(blob) } else { None }
    }

    pub(super) fn context_messages(&self, session_number: SessionNumber) -> Option<&'a [PastMessage]> {
        let value = self.cache.get(CacheKey::Context(session_number), self.now)?;
        if let CacheValue::Context(messages) = value { Some(messages) } else { None }
    }

    pub(super) fn miss_count(&self) -> u32 {
        self.cache.miss_count()
    }

    fn cached_block(&self, key: CacheKey) -> Option<&'a Block> {
        if let CacheValue::Entries(block) = self.cache.get(key, self.now)? { Some(block) } else { None }
    }
}

impl BlockSource for LogView<'_> {
    fn block_at(&self, session: &Session, offset: Offset) -> Option<(&Block, Offset)> {
        if session.reads_history_at(offset) {
            let segment = self.conversation.find_segment(session, offset);
            Some((self.cached_block(CacheKey::History(session.number, segment.start))?, segment.end))
        } else {
            self.log_block_at(offset)
        }
    }
}

impl HistorySource for LogView<'_> {
    fn history_block_at(&self, offset: Offset) -> Option<(&Block, Range<Offset>)> {
        let log = self.conversation.log();
        if offset >= log.tail_start() {
            return Some((log.tail(), log.tail_start()..log.end()));
        }
        let (range, has_blob) = log.locate_history_block(offset);
        Some((if has_blob { self.cached_block(CacheKey::Compacted(range.start))? } else { &EMPTY_BLOCK }, range))
    }
}
