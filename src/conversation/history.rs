//! Reads compact history, in which each message's parts are merged.
//!
//! History is built from compacted blobs, so its cost depends on the size of the text and not on the number of parts.

use super::compaction::{MergedEntry, PartOrder, build_block, merge_parts};
use super::legacy_subjects::LegacySubjects;
use super::session::{Session, View};
use super::state::Conversation;
use super::superseded::SupersededFilter;
use super::text_slice::MAX_HISTORY_TEXT_BYTES;
use crate::format::v2::{Block, Entry, Visibility};
use crate::format::{BlobId, DecodeError, Offset};
use crate::wire::{Channel, Extension, ExtensionSet, Kind, MAX_PART_BYTES, PastMessage, PeerRole, Role};
use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

pub use super::selection::Selection;

/// The maximum bytes of ended messages in the `HAI` of a new agent session.
pub const CONTEXT_BYTES: u64 = 256 << 10;
/// The bytes that a message takes in that `HAI` beside its id, subject and text.
const MESSAGE_OVERHEAD_BYTES: u64 = 80;

/// The blobs to read for a [`Selection`], and how to combine them. The caller does the I/O.
#[derive(Debug)]
pub struct HistoryReadPlan {
    selection: Selection,
    superseded: SupersededFilter,
    legacy_subjects: LegacySubjects,
    history_start_offset: Offset,
    until: Offset,
    /// Whether it omits earlier segments of the selection.
    is_later_segment: bool,
    blobs: Vec<BlobId>,
    tail: Block,
}

/// A text message with its parts merged.
#[derive(Debug)]
pub struct Message {
    /// Its id, role and text.
    pub past: PastMessage,
    /// Its start offset.
    pub start: Offset,
    /// The start offset of its run.
    pub run: Option<Offset>,
    /// Whether its sender ended it.
    pub is_complete: bool,
    /// Whether it was appended whole, and is neither a prompt nor the agent's answer.
    pub is_imported: bool,
}

impl Conversation {
    /// Plans a read of the entries of `selection` before `until`.
    pub fn plan_history_read(&self, selection: Selection, until: Offset) -> HistoryReadPlan {
        let range = selection.start()..until;
        self.plan_ranges_read(selection, until, [range])
    }

    /// The offsets of the segment of `session`'s compact history that is read for `offset`. Parts are merged only
    /// within a segment, so it can be built alone.
    pub fn find_segment(&self, session: &Session, offset: Offset) -> Range<Offset> {
        if !session.reads_segments_at(offset) {
            return Offset(0)..session.join_offset;
        }
        let segment = self.log.find_segment(offset);
        segment.start.min(session.join_offset)..segment.end.min(session.join_offset)
    }

    /// Plans a read of the [segment](Self::find_segment) that starts at `start`.
    pub fn plan_segment_read(&self, session: &Session, start: Offset) -> Option<HistoryReadPlan> {
        let View::Compact(selection) = &session.view else { return None };
        let range = start.max(selection.start())..self.find_segment(session, start).end;
        let plan = self.plan_ranges_read(selection.clone(), session.join_offset, [range]);
        Some(HistoryReadPlan { is_later_segment: start > selection.start(), ..plan })
    }

    /// Reads only the blocks that overlap `ranges`.
    fn plan_ranges_read(
        &self,
        selection: Selection,
        until: Offset,
        ranges: impl IntoIterator<Item = Range<Offset>>,
    ) -> HistoryReadPlan {
        let (mut blobs, mut needs_tail) = (BTreeMap::new(), false);
        for range in ranges.into_iter().filter(|range| !range.is_empty()) {
            let blocks = self.log.blocks_from(range.start).take_while(|block| block.first < range.end);
            blobs.extend(blocks.filter_map(|block| Some((block.first, block.history_blob()?))));
            needs_tail |= range.end > self.log.tail_start();
        }
        let blobs = blobs.into_values().collect();
        let tail = if needs_tail { self.log.tail().clone() } else { Block::default() };
        let superseded = if selection.includes_superseded {
            SupersededFilter::default()
        } else {
            self.superseded.build_filter(until)
        };
        HistoryReadPlan {
            selection,
            superseded,
            legacy_subjects: self.legacy_subjects.clone(),
            history_start_offset: self.log.history_start_offset(),
            until,
            is_later_segment: false,
            blobs,
            tail,
        }
    }

    /// Plans a read of the newest ended messages that an agent's `session` will not get as frames.
    pub fn plan_context_read(&self, session: &Session) -> HistoryReadPlan {
        let handover_starts: &[Offset] = if let View::Handover(starts) = &session.view { starts } else { &[] };
        self.plan_context_read_before(session.join_offset, handover_starts)
    }

    /// Plans a read of the newest messages that ended before `until`, except those at the sorted `excluded_starts`.
    pub fn plan_context_read_before(&self, until: Offset, excluded_starts: &[Offset]) -> HistoryReadPlan {
        let superseded = self.superseded.build_filter(until);
        let candidates = self.messages.ended_newest_first().filter(|message| {
            message.end < until
                && !message.is_excluded_from_context
                && !superseded.contains(message.run.unwrap_or(message.start))
                // A message that alone exceeds the limit must not displace the older ones.
                && message.size + MESSAGE_OVERHEAD_BYTES <= CONTEXT_BYTES
                && excluded_starts.binary_search(&message.start).is_err()
        });
        let mut remaining_bytes = CONTEXT_BYTES;
        let ranges = candidates.map_while(|message| {
            remaining_bytes = remaining_bytes.checked_sub(message.size + MESSAGE_OVERHEAD_BYTES)?;
            Some(message.start..message.end.next())
        });
        let ranges: Vec<Range<Offset>> = ranges.collect();
        let selection = Selection::new(until, ranges.iter().map(|range| range.start));
        self.plan_ranges_read(selection, until, ranges)
    }
}

impl HistoryReadPlan {
    /// The blobs to read.
    pub fn blobs(&self) -> &[BlobId] {
        &self.blobs
    }

    /// Whether there is nothing to read.
    pub fn is_empty(&self) -> bool {
        self.blobs.is_empty() && self.tail.is_empty()
    }

    /// The selection as frames for a session with `extensions`, given the contents of [`blobs`](Self::blobs).
    pub fn frames(&self, blobs: Vec<Vec<u8>>, extensions: ExtensionSet) -> Result<Block, DecodeError> {
        let blocks = decode_blocks(blobs)?;
        let max_bytes = if self.selection.is_segmented { MAX_HISTORY_TEXT_BYTES } else { MAX_PART_BYTES };
        let order = if extensions.contains(Extension::Chat) { PartOrder::Preserved } else { PartOrder::Ignored };
        let mut entries = self.merge_selected(&blocks, |entry| entry.is_visible_with(extensions), order, max_bytes)?;
        // Tool frames from before the selection are included only if their call is still pending.
        let is_earlier_tool_frame =
            |entry: &Entry<'_>| entry.offset < self.selection.contiguous_start() && entry.frame.kind.is_tool();
        let list_calls = |kinds: &[Kind]| -> HashSet<String> {
            let entries = entries.iter().map(|merged| &merged.entry);
            let matching = entries.filter(|entry| is_earlier_tool_frame(entry) && kinds.contains(&entry.frame.kind));
            matching.map(|entry| entry.frame.topic().into_owned()).collect()
        };
        let mut completed_calls = list_calls(&[Kind::ToolDone, Kind::ToolCancel]);
        if self.is_later_segment {
            // A call in an earlier segment has been sent, so its completion must be too.
            completed_calls = &completed_calls & &list_calls(&[Kind::ToolCall]);
        }
        entries.retain(|MergedEntry { entry, .. }| {
            !is_earlier_tool_frame(entry) || !completed_calls.contains(&*entry.frame.topic())
        });
        Ok(build_block(entries))
    }

    /// The selection's text messages, given the contents of [`blobs`](Self::blobs).
    pub fn messages(&self, blobs: Vec<Vec<u8>>) -> Result<Vec<Message>, DecodeError> {
        let blocks = decode_blocks(blobs)?;
        let is_visible_text = |entry: &Entry<'_>| entry.message.is_some() && entry.visibility != Visibility::Request;
        Ok(self.collect_messages(&self.merge_selected(&blocks, is_visible_text, PartOrder::Ignored, usize::MAX)?))
    }

    pub(super) fn merge_selected<'a>(
        &'a self,
        blocks: &'a [Block],
        includes: impl Fn(&Entry<'_>) -> bool,
        order: PartOrder,
        max_payload_bytes: usize,
    ) -> Result<Vec<MergedEntry<'a>>, DecodeError> {
        let is_selected = |entry: &Entry<'_>| {
            entry.offset < self.until
                && entry.message.is_none_or(|start| start >= self.history_start_offset)
                && self.selection.includes(entry)
                && includes(entry)
                && !self.superseded.contains(entry.run.or(entry.message).unwrap_or(entry.offset))
        };
        merge_parts(blocks.iter().chain([&self.tail]).flat_map(Block::entries), is_selected, order, max_payload_bytes)
    }

    /// The visible messages in `entries`, which were merged with no size limit and [`PartOrder::Ignored`].
    pub(super) fn collect_messages(&self, entries: &[MergedEntry<'_>]) -> Vec<Message> {
        let mut messages = Vec::<Message>::new();
        for merged in entries {
            let entry = &merged.entry;
            let Some(start) = entry.message.filter(|_| entry.visibility != Visibility::Request) else { continue };
            let is_imported = entry.visibility == Visibility::Imported;
            if entry.frame.kind == Kind::MessageStart {
                let past = describe_message(entry, merged.escaped_text(), &self.legacy_subjects);
                messages.push(Message { past, start, run: entry.run, is_complete: false, is_imported });
            } else if let Ok(index) = messages.binary_search_by_key(&start, |message| message.start) {
                (messages[index].is_complete, messages[index].run) = (entry.role.is_some() || is_imported, entry.run);
            }
        }
        messages
    }
}

/// The message that `start`, a `MESSAGE_START`, begins.
pub(super) fn describe_message(start: &Entry<'_>, escaped_text: &str, legacy_subjects: &LegacySubjects) -> PastMessage {
    let is_user = match start.visibility {
        Visibility::Imported => start.frame.channel == Channel::USER,
        _ => start.role == Some(PeerRole::Client),
    };
    let role = if is_user { Role::User } else { Role::Assistant };
    let mut message = PastMessage::from_escaped(start.frame.topic().into_owned(), role, escaped_text);
    message.sender = Some(legacy_subjects.identify_sender(start).into());
    message
}

pub(super) fn decode_blocks(blobs: Vec<Vec<u8>>) -> Result<Vec<Block>, DecodeError> {
    blobs.into_iter().map(|blob| Block::from_blobs([blob])).collect()
}
