//! The entries of a conversation's log, and the blocks that contain them.

use super::codec::{
    Field, FieldReader, Message, Value, decode_bytes, decode_varint, delimited_len, encode_bytes, encode_varint,
};
use super::macros::message;
use super::scalars::{impl_bytes, impl_varint};
use crate::format::{DecodeError, Offset, SessionNumber};
use crate::prefetch;
use crate::wire::{EncodedFrame, Extension, ExtensionSet, PeerRole, Timestamp};
use prost::encoding::{WireType, encoded_len_varint};

const OFFSET_TAG: u32 = 1;
const LENGTH_BYTES: usize = size_of::<u32>();
/// The encoded size of an entry without its frame, unless its offsets are large.
const TYPICAL_HEADER_BYTES: usize = 32;

message! {
    /// A data frame in the log, with the context that the state machine resolved for it.
    #[derive(Clone, Debug)]
    pub struct Entry<'a> {
        /// Its index in the log.
        1 => pub offset: Offset,
        /// When it was appended.
        2 => pub at: Timestamp,
        /// The sender's role, or `None` for the gateway, whose frames go to clients only.
        3 => pub role: Option<PeerRole>,
        /// The session that sent it.
        4 => pub sender_session: Option<SessionNumber>,
        /// Whether it is audio, or the end of an audio stream. Those expire early and are not in compact history.
        5 => pub is_audio: bool,
        /// The start offset of its run.
        6 => pub run: Option<Offset>,
        /// The start offset of its text message.
        7 => pub message: Option<Offset>,
        /// Its `sequence` among its run's SSE events.
        8 => pub event: Option<u64>,
        /// The frame.
        9 => pub frame: EncodedFrame<'a>,
        /// Who receives the frames of its message.
        10 => pub visibility: Visibility,
        /// The sender's subject, unless the frame is a `MESSAGE_PART` or an `EVENT`. For a `TOOL_ASSIGN`, the subject
        /// that may answer the call.
        11 => pub subject: Option<&'a str>,
        /// For a client's `MESSAGE_START`: the payload of its token, as JSON. Compaction drops it.
        12 => pub claims: Option<&'a str>,
    }
}

impl Entry<'_> {
    /// Whether `extensions` has those that a peer needs to receive it.
    #[inline]
    pub fn is_visible_with(&self, extensions: ExtensionSet) -> bool {
        let required =
            if self.visibility == Visibility::Request { Some(Extension::Chat) } else { self.frame.kind.extension() };
        required.is_none_or(|extension| extensions.contains(extension))
    }
}

/// Who receives the frames of a message. Each discriminant is a stored code, which must not change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Visibility {
    /// Every peer.
    #[default]
    Normal = 0,
    /// The request of a chat turn: only peers with the `chat` extension.
    Request = 1,
    /// A message that was appended whole and is not a prompt: only clients. Its channel gives its role.
    Imported = 2,
}

impl_varint! {
    Visibility: |visibility| visibility as u64, |code| decode_visibility(code);
}

fn decode_visibility(code: u64) -> Option<Visibility> {
    [Visibility::Normal, Visibility::Request, Visibility::Imported].into_iter().find(|known| *known as u64 == code)
}

/// The entries of a range of offsets, in order. Some offsets may have no entry.
///
/// Each entry is a little-endian `u32` length and its fields. A blob has the same bytes.
#[derive(Clone, Debug, Default)]
pub struct Block {
    bytes: Vec<u8>,
    /// The index in `bytes` of each entry's length.
    starts: Vec<u32>,
}

impl_bytes! {
    Block: |block| block.bytes.as_slice(), |bytes| Block::from_blobs([bytes.to_vec()]);
}

impl Block {
    /// The entries of `blobs`, merged in offset order.
    pub fn from_blobs(blobs: impl IntoIterator<Item = Vec<u8>>) -> Result<Self, DecodeError> {
        let mut blobs = blobs.into_iter();
        let mut bytes = blobs.next().unwrap_or_default();
        blobs.for_each(|blob| bytes.extend(blob));
        let (mut index, mut start) = (Vec::new(), 0);
        while start < bytes.len() {
            let encoded = encoded_entry_at(&bytes, start).ok_or(DecodeError::Malformed("a block is truncated"))?;
            index.push((decode_offset(encoded)?, start as u32));
            start += LENGTH_BYTES + encoded.len();
        }
        index.sort();
        Ok(Self { bytes, starts: index.into_iter().map(|(_, start)| start).collect() })
    }

    /// Appends an entry.
    pub fn push(&mut self, entry: &Entry<'_>) {
        let start = self.bytes.len();
        // One reservation, so that a short tail is not reallocated several times for one entry.
        self.bytes.reserve(LENGTH_BYTES + TYPICAL_HEADER_BYTES + entry.frame.size());
        self.starts.push(start as u32);
        self.bytes.extend([0; LENGTH_BYTES]);
        entry.encode_body(&mut self.bytes);
        let length = (self.bytes.len() - start - LENGTH_BYTES) as u32;
        self.bytes[start..start + LENGTH_BYTES].copy_from_slice(&length.to_le_bytes());
    }

    /// Every entry.
    pub fn entries(&self) -> impl Iterator<Item = Result<Entry<'_>, DecodeError>> {
        self.decode_entries(&self.starts)
    }

    /// The entries at `from` and after it.
    pub fn entries_from(&self, from: Offset) -> impl Iterator<Item = Result<Entry<'_>, DecodeError>> {
        let offset_at = |start: &u32| decode_offset(self.encoded_entry(*start)).unwrap_or(Offset(0));
        // Most blocks have no gaps, so the index follows from the last entry's offset without a search.
        let direct_index = self.starts.last().and_then(|last| {
            let distance = usize::try_from(offset_at(last).0.checked_sub(from.0)?).ok()?;
            self.starts.len().checked_sub(distance + 1).filter(|index| offset_at(&self.starts[*index]) == from)
        });
        let first = direct_index.unwrap_or_else(|| self.starts.partition_point(|start| offset_at(start) < from));
        self.decode_entries(&self.starts[first..])
    }

    fn decode_entries<'a>(&'a self, starts: &'a [u32]) -> impl Iterator<Item = Result<Entry<'a>, DecodeError>> {
        starts.iter().map(|start| Entry::decode_body(self.encoded_entry(*start)))
    }

    fn encoded_entry(&self, start: u32) -> &[u8] {
        encoded_entry_at(&self.bytes, start as usize).unwrap_or_default()
    }

    /// Splits the block into a text blob and an audio blob. `audio_indexes` lists its audio entries, ascending.
    pub(crate) fn split_audio(&self, audio_indexes: &[u32]) -> (Vec<u8>, Vec<u8>) {
        if audio_indexes.is_empty() {
            return (self.bytes.clone(), Vec::new());
        }
        let mut blobs = [Vec::new(), Vec::with_capacity(self.bytes.len())];
        let mut audio_indexes = audio_indexes.iter().peekable();
        for (index, &start) in self.starts.iter().enumerate() {
            let with_length = &self.bytes[start as usize..][..LENGTH_BYTES + self.encoded_entry(start).len()];
            blobs[usize::from(audio_indexes.next_if_eq(&&(index as u32)).is_some())].extend_from_slice(with_length);
        }
        blobs.into()
    }

    pub(crate) fn prefetch(&self, size: usize) {
        prefetch::prefetch_spare_capacity(&self.bytes, size);
        prefetch::prefetch_spare_capacity(&self.starts, 1);
    }

    pub(crate) fn reserve(&mut self, byte_count: usize, entry_count: usize) {
        self.bytes.reserve(byte_count);
        self.starts.reserve(entry_count);
    }

    pub(crate) fn into_blob(self) -> Vec<u8> {
        self.bytes
    }

    /// The number of entries.
    pub fn len(&self) -> usize {
        self.starts.len()
    }

    /// Whether it has no entries.
    pub fn is_empty(&self) -> bool {
        self.starts.is_empty()
    }

    /// The encoded size of its entries.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }
}

#[inline]
fn decode_offset(encoded_entry: &[u8]) -> Result<Offset, DecodeError> {
    Offset::decode_field(&mut FieldReader::new(encoded_entry), OFFSET_TAG)
}

fn encoded_entry_at(bytes: &[u8], start: usize) -> Option<&[u8]> {
    let (length, rest) = bytes.get(start..)?.split_first_chunk()?;
    rest.get(..u32::from_le_bytes(*length) as usize)
}
