//! The record of which frame each `seq` of a session carried.

use super::codec::{Field, FieldReader, Message, Oneof};
use super::macros::{message, oneof};
use crate::format::{DecodeError, Offset, SessionNumber};
use crate::wire::{Control, Timestamp};
use std::borrow::Cow;
use std::ops::Range;

/// A sent-log blob repeats this field: a session's number and its page of [`SentItem`]s.
const PAGE_TAG: u32 = 1;

oneof! {
    /// One or more frames with consecutive `seq`s.
    #[derive(Clone, Debug)]
    pub enum SentItem {
        /// Consecutive entries of the log: the first offset and the count.
        1 => Entries(1 => first: Offset, 2 => count: u64),
        /// A control frame, and its `ts`.
        2 => Control(1 => timestamp: Timestamp, 2 => control: Control),
        /// A history entry with only these bytes of its escaped text.
        3 => TextSlice(1 => offset: Offset, 2 => start: usize, 3 => end: usize),
    }
}

impl SentItem {
    /// The number of frames.
    pub fn frame_count(&self) -> u64 {
        match self {
            Self::Entries(_, count) => *count,
            Self::Control(..) | Self::TextSlice(..) => 1,
        }
    }
}

/// The lowest and the highest offset of a set of entries, or `None` if it is empty.
pub(crate) type OffsetRange = Option<(Offset, Offset)>;

pub(crate) fn merge_ranges(left: OffsetRange, right: OffsetRange) -> OffsetRange {
    left.zip(right).map(|(left, right)| (left.0.min(right.0), left.1.max(right.1))).or(left).or(right)
}

message! {
    /// The frames that one `Progress` command records as sent to a session.
    #[derive(Clone, Debug, Default)]
    pub struct SentBatch<'a> {
        1 => pub(crate) frame_count: u64,
        2 => pub(crate) offsets: OffsetRange,
        /// Encoded [`SentItem`]s.
        3 => pub(crate) items: Cow<'a, [u8]>,
    }
    transient {
        /// Consecutive entries that are not in `items` yet.
        pending_entries: Option<(Offset, u64)>,
    }
}

impl SentBatch<'_> {
    /// Adds the entry at `offset`.
    pub fn push_entry(&mut self, offset: Offset) {
        self.frame_count += 1;
        self.offsets = merge_ranges(self.offsets, Some((offset, offset)));
        match &mut self.pending_entries {
            Some((first, count)) if first.0 + *count == offset.0 => *count += 1,
            _ => {
                self.close();
                self.pending_entries = Some((offset, 1));
            }
        }
    }

    /// Adds the history entry at `offset`, with only the bytes `range` of its escaped text.
    pub fn push_text_slice(&mut self, offset: Offset, range: Range<usize>) {
        self.close();
        self.frame_count += 1;
        self.offsets = merge_ranges(self.offsets, Some((offset, offset)));
        self.push_item(&SentItem::TextSlice(offset, range.start, range.end));
    }

    /// Adds a control frame.
    pub fn push_control(&mut self, timestamp: Timestamp, control: Control) {
        self.close();
        self.frame_count += 1;
        self.push_item(&SentItem::Control(timestamp, control));
    }

    /// Call once after the last addition.
    pub fn close(&mut self) {
        if let Some((first, count)) = self.pending_entries.take() {
            self.push_item(&SentItem::Entries(first, count));
        }
    }

    fn push_item(&mut self, item: &SentItem) {
        let items = self.items.to_mut();
        items.reserve(item.body_len());
        item.encode_body(items);
    }

    /// Whether any frame is an entry of the log.
    pub fn has_entries(&self) -> bool {
        self.offsets.is_some()
    }

    /// Whether there are no frames.
    pub fn is_empty(&self) -> bool {
        self.frame_count == 0
    }
}

/// Decodes the items of a page.
#[derive(Debug)]
pub struct SentItems<'a>(pub &'a [u8]);

impl Iterator for SentItems<'_> {
    type Item = Result<SentItem, DecodeError>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut input = std::mem::take(&mut self.0);
        (!input.is_empty()).then(|| {
            // Skipping an unknown item would shift every later `seq`.
            let item = SentItem::read_variant(&mut input)?.ok_or(DecodeError::Malformed("a sent item is unknown"))?;
            self.0 = input;
            Ok(item)
        })
    }
}

/// Appends one session's page to a sent-log `blob`.
pub(crate) fn append_sent_page(blob: &mut Vec<u8>, session_number: SessionNumber, items: &[u8]) {
    (session_number, items).encode_field(PAGE_TAG, blob);
}

/// One session's page in a sent-log `blob`.
pub fn find_sent_page(blob: &[u8], session_number: SessionNumber) -> Result<&[u8], DecodeError> {
    let mut reader = FieldReader::new(blob);
    while let Some((owner, items)) = reader.read_value::<(SessionNumber, &[u8])>(PAGE_TAG)? {
        if owner == session_number {
            return Ok(items);
        }
    }
    Err(DecodeError::Malformed("a sent-log blob has no page for the session"))
}
