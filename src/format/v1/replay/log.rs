//! Appends entries, and seals and evicts blocks. The thresholds depend on the sizes of format-1 entries.

use crate::format::v1::types::{BlockInfo, Entry, Log, append_entry, decode_entries};
use crate::format::{BlobId, BlobKind};
use crate::wire::Kind;

const MIN_SEAL_BYTES: usize = 16 << 10;
const MAX_PART_BYTES: usize = (1 << 20) - (8 << 10);

impl BlockInfo {
    pub fn history_size(&self) -> u64 {
        u64::from(if self.compacted_size > 0 { self.compacted_size } else { self.text_size })
    }
}

impl Log {
    /// The blobs that the state references.
    pub fn list_blobs(&self) -> impl Iterator<Item = BlobId> {
        let entry_blobs = self.blocks.iter().flat_map(|block| {
            [
                (BlobKind::Text, block.text_size),
                (BlobKind::Audio, block.audio_size),
                (BlobKind::Compacted, block.compacted_size),
            ]
            .into_iter()
            .filter(|(_, size)| *size > 0)
            .map(|(kind, _)| BlobId::new(block.block_id, kind))
        });
        entry_blobs.chain(self.sent_log_block_ids.iter().map(|block_id| BlobId::new(*block_id, BlobKind::SentLog)))
    }

    pub fn push(&mut self, entry: &Entry<'_>) {
        let start = self.tail.len();
        if entry.is_audio {
            self.tail_audio_indexes.push(self.tail_starts.len() as u32);
        }
        self.tail_starts.push(start as u32);
        append_entry(&mut self.tail, entry);
        self.unsealed_size += (self.tail.len() - start) / if entry.is_audio { 4 } else { 1 };
        self.end = self.end.next();
    }

    pub fn should_seal(&self, seed: u64) -> bool {
        let jitter = (seed.rotate_left((self.next_block_id % 64) as u32) as usize) % MIN_SEAL_BYTES;
        let threshold = (MIN_SEAL_BYTES + jitter) * if self.is_high_rate { 6 } else { 1 };
        self.unsealed_size >= threshold || self.tail_starts.len() >= 1000
    }

    pub fn seal_block(&mut self, sent_log_blob: Vec<u8>) {
        let block_id = self.next_block_id;
        (self.next_block_id, self.unsealed_size) = (block_id + 1, 0);
        if self.put_blob(block_id, BlobKind::SentLog, sent_log_blob) > 0 {
            self.sent_log_block_ids.push(block_id);
        }
        let tail = std::mem::take(&mut self.tail);
        (self.tail_starts, self.tail_audio_indexes) = Default::default();
        let entries = decode_entries(&tail).expect("the tail was validated before the replay");
        let Some(first) = entries.first().map(|entry| entry.offset) else { return };
        let (mut text, mut audio) = (Vec::new(), Vec::new());
        entries.iter().for_each(|entry| append_entry(if entry.is_audio { &mut audio } else { &mut text }, entry));
        let compacted = Some(compact_entries(entries)).filter(|compacted| compacted.len() < text.len() / 2);
        let info = BlockInfo {
            block_id,
            first,
            end: self.end,
            text_size: self.put_blob(block_id, BlobKind::Text, text),
            audio_size: self.put_blob(block_id, BlobKind::Audio, audio),
            compacted_size: self.put_blob(block_id, BlobKind::Compacted, compacted.unwrap_or_default()),
        };
        self.text_size += u64::from(info.text_size);
        self.audio_size += u64::from(info.audio_size);
        self.history_size += info.history_size();
        self.blocks.push_back(info);
    }

    fn put_blob(&mut self, block_id: u64, kind: BlobKind, blob: Vec<u8>) -> u32 {
        let size = blob.len() as u32;
        self.new_blobs.push((BlobId::new(block_id, kind), blob));
        size
    }

    pub fn first_unmodified_block(&self) -> Option<&BlockInfo> {
        self.blocks.iter().find(|block| block.end > self.start_offset)
    }

    pub fn advance_start_offset(&mut self) {
        let Some(block) = self.blocks.iter_mut().find(|block| block.end > self.start_offset) else { return };
        self.start_offset = block.end;
        self.text_size -= u64::from(block.text_size);
        self.audio_size -= u64::from(std::mem::take(&mut block.audio_size));
        if block.compacted_size > 0 {
            block.text_size = 0;
        }
    }

    pub fn advance_history_start_offset(&mut self) {
        if self.blocks.front().is_some_and(|block| block.end > self.start_offset) {
            self.advance_start_offset();
        }
        if let Some(block) = self.blocks.pop_front() {
            self.history_start_offset = block.end;
            self.history_size -= block.history_size();
        }
    }

    pub fn retain_audio(&mut self, mut is_needed: impl FnMut(&BlockInfo, u64) -> bool) {
        self.blocks.retain_mut(|block| {
            if block.audio_size > 0 && !is_needed(block, self.audio_size) {
                self.audio_size -= u64::from(std::mem::take(&mut block.audio_size));
            }
            block.audio_size > 0 || block.history_size() > 0
        });
    }

    pub fn clear(&mut self) {
        (self.tail, self.tail_starts, self.tail_audio_indexes) = Default::default();
        while !self.blocks.is_empty() {
            self.advance_history_start_offset();
        }
        (self.start_offset, self.history_start_offset) = (self.end, self.end);
    }
}

/// The text entries as a blob, with each part merged into its message's previous entry.
fn compact_entries(entries: Vec<Entry<'_>>) -> Vec<u8> {
    let mut merged: Vec<(Entry<'_>, Option<Vec<u8>>)> = Vec::new();
    for entry in entries.into_iter().filter(|entry| !entry.is_audio && entry.frame.kind != Kind::Error) {
        if entry.message.is_some()
            && entry.frame.kind != Kind::MessageEnd
            && let Some((previous, merged_text)) =
                merged.iter_mut().rfind(|(previous, _)| previous.message == entry.message)
        {
            let (previous_text, text) = (previous.frame.escaped_text(), entry.frame.escaped_text());
            let added_bytes = merged_text.as_ref().map_or(0, |merged_text| merged_text.len() - previous_text.len());
            if previous.frame.payload().len() + added_bytes + text.len() <= MAX_PART_BYTES {
                merged_text.get_or_insert_with(|| previous_text.into()).extend_from_slice(text);
                continue;
            }
        }
        merged.push((entry, None));
    }
    let mut blob = Vec::new();
    for (mut entry, merged_text) in merged {
        if let Some(text) = merged_text {
            let mut frame = entry.frame.unpack();
            frame.set_escaped_text(str::from_utf8(&text).unwrap_or_default());
            entry.frame = frame.into();
        }
        append_entry(&mut blob, &entry);
    }
    blob
}
