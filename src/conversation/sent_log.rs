//! Which frame each `seq` of a session carried, so that it can be retransmitted exactly.

use crate::format::v2::macros::message;
use crate::format::v2::{OffsetRange, SentBatch, append_sent_page, merge_ranges};
use crate::format::{Offset, SessionNumber};
use crate::prefetch;
use crate::wire::{Seq, Timestamp};
use std::collections::VecDeque;
use std::time::Duration;

/// This many frames can be replayed, regardless of their age.
const MIN_RETAINED_FRAMES: u64 = 1000;
/// Below this size, a session's first page grows by [`SMALL_PAGE_HEADROOM`] bytes at a time.
const SMALL_PAGE_BYTES: usize = 1024;
const SMALL_PAGE_HEADROOM: usize = 48;

message! {
    /// A session's sent frames, in pages. Only the open page's items are in memory; sealing moves them to a blob.
    #[derive(Clone, Debug, Default)]
    pub struct SentLog {
        1 => sent: Seq,
        /// Each with the id of the block whose sent-log blob has its items.
        2 => sealed_pages: VecDeque<(u64, Page)>,
        3 => open_page: Option<Page>,
        4 => open_items: Vec<u8>,
    }
}

message! {
    #[derive(Clone, Copy, Debug)]
    struct Page {
        1 => first: Seq,
        2 => last_sent_at: Timestamp,
        3 => offsets: OffsetRange,
    }
}

/// Where the items of a page are.
#[derive(Debug)]
pub enum PageLocation<'a> {
    /// In memory.
    Open(&'a [u8]),
    /// In the sent-log blob of the block with this id.
    Sealed(u64),
}

impl SentLog {
    /// The newest frame sent.
    pub fn sent(&self) -> Seq {
        self.sent
    }

    /// The oldest frame that can be retransmitted.
    pub fn oldest(&self) -> Seq {
        self.pages().next().map_or(self.sent.next(), |page| page.first)
    }

    /// The first seq and the location of the page that contains `seq`.
    pub fn locate(&self, seq: Seq) -> Option<(Seq, PageLocation<'_>)> {
        if let Some(page) = self.open_page.filter(|page| seq >= page.first) {
            return Some((page.first, PageLocation::Open(&self.open_items)));
        }
        let index = self.sealed_pages.partition_point(|(_, page)| page.first <= seq).checked_sub(1)?;
        let (block_id, page) = self.sealed_pages[index];
        Some((page.first, PageLocation::Sealed(block_id)))
    }

    pub(super) fn prefetch(&self) {
        prefetch::prefetch_spare_capacity(&self.open_items, 8);
    }

    fn pages(&self) -> impl Iterator<Item = &Page> {
        self.sealed_pages.iter().map(|(_, page)| page).chain(&self.open_page)
    }

    pub(super) fn extend(&mut self, sends: &SentBatch<'_>, now: Timestamp) {
        if sends.is_empty() {
            return;
        }
        let page = self.open_page.get_or_insert(Page { first: self.sent.next(), last_sent_at: now, offsets: None });
        (page.last_sent_at, page.offsets) = (now, merge_ranges(page.offsets, sends.offsets));
        let required_bytes = self.open_items.len() + sends.items.len();
        if self.sealed_pages.is_empty() && (self.open_items.capacity() + 1..SMALL_PAGE_BYTES).contains(&required_bytes)
        {
            // The first page has the `HAI`, and doubling it for a few more bytes would cost every idle session.
            self.open_items.reserve_exact(sends.items.len() + SMALL_PAGE_HEADROOM);
        }
        self.open_items.extend_from_slice(&sends.items);
        self.sent = self.sent.plus(sends.frame_count);
    }

    /// Closes the open page, and appends it to `blob`, the sent-log blob of block `block_id`.
    pub(super) fn seal_page(&mut self, block_id: u64, session_number: SessionNumber, blob: &mut Vec<u8>) {
        if let Some(page) = self.open_page.take() {
            self.sealed_pages.push_back((block_id, page));
            append_sent_page(blob, session_number, &std::mem::take(&mut self.open_items));
        }
    }

    /// When the oldest page leaves `replay_window`, if at least [`MIN_RETAINED_FRAMES`] frames follow it.
    pub(super) fn deadline(&self, replay_window: Duration) -> Option<Timestamp> {
        let (_, oldest) = self.sealed_pages.front()?;
        let later_frame_count = self.sent.next().distance_from(self.pages().nth(1)?.first);
        (later_frame_count >= MIN_RETAINED_FRAMES).then(|| oldest.last_sent_at + replay_window)
    }

    pub(super) fn remove_expired(&mut self, replay_window: Duration, now: Timestamp) {
        while self.deadline(replay_window).is_some_and(|deadline| deadline <= now) {
            self.sealed_pages.pop_front();
        }
    }

    /// Removes the last sealed page whose offset range `is_evicted`, and all pages before it.
    pub(super) fn remove_evicted(&mut self, is_evicted: impl Fn(Offset, Offset) -> bool) {
        let matches = |(_, page): &(u64, Page)| page.offsets.is_some_and(|(min, max)| is_evicted(min, max));
        if let Some(index) = self.sealed_pages.iter().rposition(matches) {
            self.sealed_pages.drain(..=index);
        }
    }

    pub(super) fn block_ids(&self) -> impl Iterator<Item = u64> {
        self.sealed_pages.iter().map(|(block_id, _)| *block_id)
    }

    pub(super) fn offset_ranges(&self) -> impl Iterator<Item = (Offset, Offset)> {
        self.pages().filter_map(|page| page.offsets)
    }
}
