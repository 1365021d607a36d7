//! Merges each message's parts into as few frames as possible.

use crate::format::v2::{Block, Entry};
use crate::format::{DecodeError, Offset};
use crate::wire::{Kind, MAX_PART_BYTES};
use std::collections::HashMap;

/// An entry, with the text of the parts that were merged into it.
pub(super) struct MergedEntry<'a> {
    pub entry: Entry<'a>,
    /// The escaped text of the entry and those parts, or `None` if no part was merged.
    merged_text: Option<Vec<u8>>,
}

impl MergedEntry<'_> {
    /// Each part's text is valid UTF-8, so their concatenation is too.
    pub fn escaped_text(&self) -> &str {
        str::from_utf8(self.merged_text.as_deref().unwrap_or(self.entry.frame.escaped_text())).unwrap_or_default()
    }

    /// Appends `text`, unless the payload would exceed `max_payload_bytes`.
    fn try_merge(&mut self, text: &[u8], max_payload_bytes: usize) -> bool {
        let frame = &self.entry.frame;
        let added_bytes = self.merged_text.as_ref().map_or(0, |merged| merged.len() - frame.escaped_text().len());
        let fits = frame.payload().len() + added_bytes + text.len() <= max_payload_bytes;
        if fits {
            self.merged_text.get_or_insert_with(|| frame.escaped_text().into()).extend_from_slice(text);
        }
        fits
    }
}

/// Whether a part can be merged across the `EVENT`s and tool frames that precede it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PartOrder {
    /// It cannot. A chat client shows them where they are in the text.
    Preserved,
    /// It can, so that a message takes as few frames as possible.
    Ignored,
}

/// Merges each part that `includes` selects into its message's previous entry. Omits audio, the gateway's errors and
/// `TOOL_ASSIGN`.
pub(super) fn merge_parts<'a>(
    entries: impl Iterator<Item = Result<Entry<'a>, DecodeError>>,
    includes: impl Fn(&Entry<'_>) -> bool,
    order: PartOrder,
    max_payload_bytes: usize,
) -> Result<Vec<MergedEntry<'a>>, DecodeError> {
    let (mut merged, mut index_by_message) = (Vec::<MergedEntry<'a>>::new(), HashMap::<Offset, usize>::new());
    let mut first_mergeable_index = 0;
    for entry in entries {
        let entry = entry?;
        if entry.is_audio || matches!(entry.frame.kind, Kind::Error | Kind::ToolAssign) || !includes(&entry) {
            continue;
        }
        if let Some(message) = entry.message.filter(|_| entry.frame.kind != Kind::MessageEnd) {
            let last_index = merged.len().checked_sub(1).filter(|index| merged[*index].entry.message == Some(message));
            if let Some(index) = last_index.or_else(|| index_by_message.get(&message).copied())
                && index >= first_mergeable_index
                && merged[index].try_merge(entry.frame.escaped_text(), max_payload_bytes)
            {
                continue;
            }
            index_by_message.insert(message, merged.len());
        } else if order == PartOrder::Preserved
            && matches!(entry.frame.kind, Kind::Event | Kind::ToolCall | Kind::ToolDone | Kind::ToolCancel)
        {
            first_mergeable_index = merged.len();
        }
        merged.push(MergedEntry { entry, merged_text: None });
    }
    Ok(merged)
}

pub(super) fn build_block(entries: Vec<MergedEntry<'_>>) -> Block {
    let mut block = Block::default();
    for mut merged in entries {
        if merged.merged_text.is_some() {
            let mut frame = merged.entry.frame.unpack();
            frame.set_escaped_text(merged.escaped_text());
            merged.entry.frame = frame.into();
        }
        merged.entry.claims = None;
        block.push(&merged.entry);
    }
    block
}

/// The compacted blob of `block`, if it is smaller than `max_bytes`.
pub(super) fn compact_block(block: &Block, max_bytes: usize) -> Option<Vec<u8>> {
    let entries = merge_parts(block.entries(), |_| true, PartOrder::Preserved, MAX_PART_BYTES).ok()?;
    let min_size =
        |merged: &MergedEntry<'_>| merged.merged_text.as_ref().map_or(merged.entry.frame.payload().len(), Vec::len);
    let may_fit = entries.iter().map(min_size).sum::<usize>() < max_bytes;
    may_fit.then(|| build_block(entries).into_blob()).filter(|blob| blob.len() < max_bytes)
}
