//! A conversation's entries: a short tail in memory, and an index of the sealed blocks before it.

use super::compaction::compact_block;
use crate::format::v2::macros::message;
use crate::format::v2::{Block, Entry, Limits};
use crate::format::{BlobId, BlobKind, Offset};
use crate::prefetch;
use crate::wire::Timestamp;
use bytes::Bytes;
use std::collections::VecDeque;
use std::ops::Range;

/// The tail is sealed at one to two times this size, which bounds the memory of a streaming conversation.
const MIN_SEAL_BYTES: usize = 16 << 10;
/// Frames expire a block at a time, so a block must not contain many more than a session can always replay.
const MAX_BLOCK_ENTRIES: usize = 1000;
/// A stream at this rate gets larger blocks. The node's throughput bounds the number of such streams.
const HIGH_RATE_BYTES_PER_MS: u64 = 64;
const HIGH_RATE_BLOCK_FACTOR: usize = 6;
/// A size limit is enforced to within one block, so a conversation with a lower limit keeps small blocks.
const MIN_LIMIT_FOR_LARGE_BLOCKS: u64 = 8 << 20;
/// Audio blocks are this many times larger, which amortises the cost of each block over audio's higher rate.
const AUDIO_BLOCK_FACTOR: usize = 4;
/// A joiner's history is built from this much at a time, or from one larger block.
const MAX_SEGMENT_BYTES: u64 = 256 << 10;
/// Added to a block's size wherever blocks are read together, so that their number is bounded too.
const BLOCK_READ_COST: u64 = 1 << 10;

message! {
    /// A sealed block. A size of zero means that the blob was never written, or has been deleted.
    #[derive(Clone, Copy, Debug)]
    pub struct BlockInfo {
        1 => block_id: u64,
        /// Its first offset.
        2 => pub first: Offset,
        /// The offset after its last.
        3 => pub end: Offset,
        4 => text_size: u32,
        5 => audio_size: u32,
        /// A compacted blob is written only if it is under half of `text_size`.
        6 => compacted_size: u32,
        /// The first offset of its segment, once a session has joined after it. Eviction does not change it.
        7 => segment_start: Option<Offset>,
    }
}

impl BlockInfo {
    fn text_blob(&self) -> Option<BlobId> {
        (self.text_size > 0).then(|| BlobId::new(self.block_id, BlobKind::Text))
    }

    fn audio_blob(&self) -> Option<BlobId> {
        (self.audio_size > 0).then(|| BlobId::new(self.block_id, BlobKind::Audio))
    }

    /// The blobs that contain its unmodified entries.
    pub fn blobs(&self) -> impl Iterator<Item = BlobId> + use<> {
        self.text_blob().into_iter().chain(self.audio_blob())
    }

    /// The blob from which history is built.
    pub fn history_blob(&self) -> Option<BlobId> {
        (self.compacted_size > 0).then(|| BlobId::new(self.block_id, BlobKind::Compacted)).or(self.text_blob())
    }

    /// The total size of its [`blobs`](Self::blobs).
    pub fn size(&self) -> u64 {
        u64::from(self.text_size) + u64::from(self.audio_size)
    }

    fn history_read_cost(&self) -> u64 {
        self.history_size() + BLOCK_READ_COST
    }

    /// The size of its [`history_blob`](Self::history_blob).
    pub fn history_size(&self) -> u64 {
        u64::from(if self.compacted_size > 0 { self.compacted_size } else { self.text_size })
    }
}

/// The blob changes that no checkpoint has saved yet.
#[derive(Debug, Default)]
pub struct PendingBlobWrites {
    /// New blobs.
    pub puts: Vec<(BlobId, Bytes)>,
    /// Blobs that are no longer referenced.
    pub deletes: Vec<BlobId>,
    /// The newly sealed blocks, which live readers may not have finished.
    pub sealed: Vec<(BlockInfo, Block)>,
}

message! {
    /// When the tail last reached its size threshold, and whether it did so at [`HIGH_RATE_BYTES_PER_MS`].
    #[derive(Debug, Default)]
    struct FillRate {
        1 => last_filled_at: Timestamp,
        2 => is_high: bool,
    }
}

message! {
    /// A conversation's entries.
    #[derive(Debug, Default)]
    pub struct Log {
        1 => end: Offset,
        2 => tail: Block,
        3 => tail_audio_indexes: Vec<u32>,
        /// The size of the tail and of the open sent-log pages, with audio divided by [`AUDIO_BLOCK_FACTOR`].
        4 => unsealed_size: usize,
        5 => fill_rate: FillRate,
        6 => next_block_id: u64,
        7 => blocks: VecDeque<BlockInfo>,
        /// The blocks whose sent-log blob exists, sorted.
        8 => sent_log_block_ids: Vec<u64>,
        9 => start_offset: Offset,
        10 => history_start_offset: Offset,
        11 => text_size: u64,
        12 => history_size: u64,
        13 => audio_size: u64,
        /// The size of each sent-log blob, by block id. Those that were converted from format 1 have no entry.
        14 => sent_log_sizes: Vec<(u64, u32)>,
    }
    transient {
        pending_writes: PendingBlobWrites,
    }
}

impl Log {
    /// The offset of the next entry.
    pub fn end(&self) -> Offset {
        self.end
    }

    /// The entries that have not been sealed.
    pub fn tail(&self) -> &Block {
        &self.tail
    }

    /// The first offset of the tail.
    pub fn tail_start(&self) -> Offset {
        Offset(self.end.0 - self.tail.len() as u64)
    }

    /// Entries before this offset are retained at most in compacted form.
    pub fn start_offset(&self) -> Offset {
        self.start_offset
    }

    /// Messages that start before this offset have been evicted from history.
    pub fn history_start_offset(&self) -> Offset {
        self.history_start_offset
    }

    /// The sealed blocks that end after `from`.
    pub fn blocks_from(&self, from: Offset) -> impl Iterator<Item = &BlockInfo> {
        self.blocks.range(self.blocks.partition_point(|block| block.end <= from)..)
    }

    /// The range of the block, or of the gap between blocks, that covers `offset`, and whether it has a history blob.
    pub fn locate_history_block(&self, offset: Offset) -> (Range<Offset>, bool) {
        let index = self.blocks.partition_point(|block| block.end <= offset);
        match self.blocks.get(index) {
            Some(block) if block.first <= offset => (block.first..block.end, block.history_blob().is_some()),
            later => {
                let start = index.checked_sub(1).map_or(Offset(0), |earlier| self.blocks[earlier].end);
                (start..later.map_or(self.tail_start(), |block| block.first), false)
            }
        }
    }

    /// Those with a history blob among the block at `offset` and its neighbours, which have at most `byte_count` bytes.
    pub fn list_history_blocks_around(&self, offset: Offset, byte_count: u64) -> Vec<BlockInfo> {
        let index = self.blocks.partition_point(|block| block.end <= offset);
        let add_cost = |total: &mut u64, block: &BlockInfo| {
            *total += block.history_read_cost();
            (*total <= byte_count / 2).then_some(*block)
        };
        let earlier = self.blocks.range(..index).rev().scan(0, add_cost);
        let later = self.blocks.range(index..).skip(1).scan(0, add_cost);
        let blocks = earlier.chain(self.blocks.get(index).copied()).chain(later);
        blocks.filter(|block| block.history_blob().is_some()).collect()
    }

    /// The offsets of the first segment that ends after `offset`. It is empty if there is none.
    pub(super) fn find_segment(&self, offset: Offset) -> Range<Offset> {
        let Some(start) = self.blocks_from(offset).next().and_then(|block| block.segment_start) else {
            return self.end..self.end;
        };
        let end_index = self.blocks.partition_point(|block| block.segment_start.is_some_and(|other| other <= start));
        start..self.blocks[end_index - 1].end
    }

    /// Adds each block that is in no segment to the last one, or to a new one if that is full.
    pub(super) fn assign_segments(&mut self) {
        let index = self.blocks.partition_point(|block| block.segment_start.is_some());
        let mut start = index.checked_sub(1).and_then(|last| self.blocks[last].segment_start);
        let last_segment = self.blocks.range(..index).rev().take_while(|block| block.segment_start == start);
        let mut size: u64 = last_segment.map(BlockInfo::history_read_cost).sum();
        for block in self.blocks.range_mut(index..) {
            size += block.history_read_cost();
            if start.is_none() || size > MAX_SEGMENT_BYTES {
                (start, size) = (Some(block.first), block.history_read_cost());
            }
            block.segment_start = start;
        }
    }

    /// The sent-log blob of block `block_id`, if it is retained.
    pub fn sent_log_blob(&self, block_id: u64) -> Option<BlobId> {
        self.sent_log_block_ids.binary_search(&block_id).ok().map(|_| BlobId::new(block_id, BlobKind::SentLog))
    }

    pub(super) fn text_size(&self) -> u64 {
        self.text_size
    }

    pub(super) fn history_size(&self) -> u64 {
        self.history_size
    }

    pub(super) fn audio_size(&self) -> u64 {
        self.audio_size
    }

    /// The size of every blob, and of what is not sealed yet.
    pub(super) fn compute_stored_bytes(&self) -> u64 {
        let blocks = self.blocks.iter().map(|block| block.size() + u64::from(block.compacted_size));
        let sent_logs = self.sent_log_sizes.iter().map(|(_, size)| u64::from(*size));
        blocks.chain(sent_logs).sum::<u64>() + self.unsealed_size.max(self.tail.size()) as u64
    }

    pub(super) fn next_block_id(&self) -> u64 {
        self.next_block_id
    }

    pub(super) fn first_block(&self) -> Option<&BlockInfo> {
        self.blocks.front()
    }

    pub(super) fn pending_writes(&mut self) -> &mut PendingBlobWrites {
        &mut self.pending_writes
    }

    pub(super) fn push(&mut self, entry: &Entry<'_>) {
        let previous_size = self.tail.size();
        if entry.is_audio {
            self.tail_audio_indexes.push(self.tail.len() as u32);
        }
        self.tail.push(entry);
        self.unsealed_size += (self.tail.size() - previous_size) / if entry.is_audio { AUDIO_BLOCK_FACTOR } else { 1 };
        self.end = self.end.next();
    }

    pub(super) fn prefetch(&self, size: usize) {
        self.tail.prefetch(size);
        prefetch::prefetch_spare_capacity(&self.tail_audio_indexes, 1);
    }

    pub(super) fn add_sent_log_size(&mut self, size: usize) {
        self.unsealed_size += size;
    }

    /// `seed` adds jitter, so that streams that started together do not seal at the same time.
    fn seal_threshold(&self, seed: u64) -> usize {
        let jitter = (seed.rotate_left((self.next_block_id % 64) as u32) as usize) % MIN_SEAL_BYTES;
        (MIN_SEAL_BYTES + jitter) * if self.fill_rate.is_high { HIGH_RATE_BLOCK_FACTOR } else { 1 }
    }

    pub(super) fn should_seal(&self, seed: u64) -> bool {
        self.unsealed_size >= self.seal_threshold(seed) || self.tail.len() >= MAX_BLOCK_ENTRIES
    }

    /// Call when [`should_seal`](Self::should_seal) is true, before sealing.
    pub(super) fn update_fill_rate(&mut self, now: Timestamp, limits: &Limits) {
        let allows_large_blocks = limits.max_size.min(limits.max_audio_size) >= MIN_LIMIT_FOR_LARGE_BLOCKS;
        let elapsed_ms = now.0 - self.fill_rate.last_filled_at.0;
        let is_high = allows_large_blocks && self.unsealed_size as u64 / HIGH_RATE_BYTES_PER_MS >= elapsed_ms;
        self.fill_rate = FillRate { last_filled_at: now, is_high };
    }

    /// Preallocates a tail like the block that was just sealed.
    pub(super) fn reserve_tail(&mut self, seed: u64) {
        let entry_count = self.blocks.back().map_or(0, |block| (block.end.0 - block.first.0) as usize);
        let has_audio = self.blocks.back().is_some_and(|block| block.audio_size > 0);
        let size = (self.seal_threshold(seed) + MIN_SEAL_BYTES / 4) * if has_audio { AUDIO_BLOCK_FACTOR } else { 1 };
        self.tail.reserve(size, entry_count);
    }

    /// Moves the tail and `sent_log_blob`, either of which may be empty, to pending blobs.
    pub(super) fn seal_block(&mut self, sent_log_blob: Vec<u8>) {
        let block_id = self.next_block_id;
        self.next_block_id += 1;
        self.unsealed_size = 0;
        if let size @ 1.. = self.put_blob(block_id, BlobKind::SentLog, sent_log_blob) {
            self.sent_log_block_ids.push(block_id);
            self.sent_log_sizes.push((block_id, size));
        }
        if self.tail.is_empty() {
            return;
        }
        let first = self.tail_start();
        let tail = std::mem::take(&mut self.tail);
        let (text, audio) = tail.split_audio(&std::mem::take(&mut self.tail_audio_indexes));
        let compacted = if text.is_empty() { None } else { compact_block(&tail, text.len() / 2) };
        let info = BlockInfo {
            block_id,
            first,
            end: self.end,
            text_size: self.put_blob(block_id, BlobKind::Text, text),
            audio_size: self.put_blob(block_id, BlobKind::Audio, audio),
            compacted_size: self.put_blob(block_id, BlobKind::Compacted, compacted.unwrap_or_default()),
            segment_start: None,
        };
        self.text_size += u64::from(info.text_size);
        self.audio_size += u64::from(info.audio_size);
        self.history_size += info.history_size();
        self.blocks.push_back(info);
        self.pending_writes.sealed.push((info, tail));
    }

    /// Queues `blob` unless it is empty. Returns its size.
    fn put_blob(&mut self, block_id: u64, kind: BlobKind, blob: Vec<u8>) -> u32 {
        let size = blob.len() as u32;
        if size > 0 {
            self.pending_writes.puts.push((BlobId::new(block_id, kind), blob.into()));
        }
        size
    }

    /// Evicts the unmodified entries of the block at `start_offset`. Its history is retained.
    pub(super) fn advance_start_offset(&mut self) {
        let index = self.blocks.partition_point(|block| block.end <= self.start_offset);
        let Some(block) = self.blocks.get_mut(index) else { return };
        self.start_offset = block.end;
        self.text_size -= u64::from(block.text_size);
        self.audio_size -= u64::from(block.audio_size);
        self.pending_writes.deletes.extend(block.audio_blob());
        block.audio_size = 0;
        if block.compacted_size > 0 {
            self.pending_writes.deletes.extend(block.text_blob());
            block.text_size = 0;
        }
    }

    /// Evicts the first block completely.
    pub(super) fn advance_history_start_offset(&mut self) {
        if self.blocks.front().is_some_and(|block| block.end > self.start_offset) {
            self.advance_start_offset();
        }
        if let Some(block) = self.blocks.pop_front() {
            self.history_start_offset = block.end;
            self.history_size -= block.history_size();
            self.pending_writes.deletes.extend(block.history_blob());
        }
    }

    /// Deletes the audio of each block that is not `is_needed`, which gets the block and the current audio size.
    pub(super) fn retain_audio(&mut self, mut is_needed: impl FnMut(&BlockInfo, u64) -> bool) {
        self.blocks.retain_mut(|block| {
            if block.audio_size > 0 && !is_needed(block, self.audio_size) {
                self.pending_writes.deletes.extend(block.audio_blob());
                self.audio_size -= u64::from(std::mem::take(&mut block.audio_size));
            }
            block.size() + block.history_size() > 0
        });
    }

    pub(super) fn retain_sent_log_blobs(&mut self, is_needed: impl Fn(u64) -> bool) {
        self.sent_log_sizes.retain(|(block_id, _)| is_needed(*block_id));
        let unreferenced = self.sent_log_block_ids.extract_if(.., |block_id| !is_needed(*block_id));
        self.pending_writes.deletes.extend(unreferenced.map(|block_id| BlobId::new(block_id, BlobKind::SentLog)));
    }

    /// Evicts every entry. Offsets are never reused.
    pub(super) fn clear(&mut self) {
        (self.tail, self.tail_audio_indexes) = Default::default();
        while !self.blocks.is_empty() {
            self.advance_history_start_offset();
        }
        (self.start_offset, self.history_start_offset) = (self.end, self.end);
    }
}
