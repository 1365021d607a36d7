//! A data frame as the gateway stores it: contiguous bytes, which the log copies once and reads in place.
//!
//! ```text
//! kind u8 | channel u8 | presence u8 | topic span | text span | ts u64 | id as a UUID? | optional field... | payload
//! span:           start in the payload u32 | length u32
//! optional field: length u32 | bytes
//! ```
//!
//! Numbers are little-endian. Bit *n* of `presence` is set if [`OptionalField`] *n* is present. Strings are
//! [escaped](json), ready to be written. Formats 1 and 2 share this layout, so it can only gain optional fields, which
//! an older reader skips.

use super::write::Parts;
use super::{Audio, Channel, Frame, Kind, SessionHeader, Span, Timestamp, json};
use std::borrow::Cow;
use uuid::Uuid;

const TOPIC_OFFSET: usize = 3;
const TEXT_OFFSET: usize = 11;
const TS_OFFSET: usize = 19;
const HEADER_BYTES: usize = 27;
const UUID_BYTES: usize = 16;

/// The fields that only some frames have, in stored order. Each discriminant is a bit of `presence`.
#[derive(Clone, Copy)]
enum OptionalField {
    /// An id that is not a UUID in canonical form.
    Id = 0,
    /// The name of a custom channel.
    Channel = 1,
    RunId = 2,
    ThreadId = 3,
    Mime = 4,
    Audio = 5,
}

/// A [`Frame`] in its stored form.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EncodedFrame<'a> {
    /// Its type.
    pub kind: Kind,
    /// Its channel.
    pub channel: Channel,
    payload_offset: u32,
    bytes: Cow<'a, [u8]>,
}

impl<'a> EncodedFrame<'a> {
    /// Encodes `frame` in `buffer`, whose contents it replaces.
    pub fn new(frame: &Frame<'_>, buffer: &'a mut Vec<u8>) -> Self {
        let (uuid, standard) = (parse_canonical_uuid(&frame.id), frame.channel.standard_number());
        let mut header = [0; HEADER_BYTES];
        (header[0], header[1]) = (frame.kind as u8, standard.unwrap_or_default());
        header[TOPIC_OFFSET..TEXT_OFFSET].copy_from_slice(&frame.topic.to_bytes());
        header[TEXT_OFFSET..TS_OFFSET].copy_from_slice(&frame.text.to_bytes());
        header[TS_OFFSET..].copy_from_slice(&frame.ts.0.to_le_bytes());
        buffer.clear();
        buffer.extend_from_slice(&header);
        match uuid {
            Some(uuid) => buffer.extend_from_slice(uuid.as_bytes()),
            None => push_text_field(buffer, OptionalField::Id, &frame.id),
        }
        if standard.is_none() {
            push_text_field(buffer, OptionalField::Channel, frame.channel.name());
        }
        frame.run_id.iter().for_each(|id| push_text_field(buffer, OptionalField::RunId, id));
        frame.thread_id.iter().for_each(|id| push_text_field(buffer, OptionalField::ThreadId, id));
        if let Some(audio) = &frame.audio {
            push_text_field(buffer, OptionalField::Mime, &audio.mime);
            push_field(buffer, OptionalField::Audio, &audio.bytes);
        }
        let payload_offset = buffer.len() as u32;
        buffer.extend_from_slice(frame.payload.as_bytes());
        Self { kind: frame.kind, channel: frame.channel, payload_offset, bytes: buffer.as_slice().into() }
    }

    /// The frame that [`as_bytes`](Self::as_bytes) returned, or `None` if `bytes` are invalid.
    #[inline]
    pub fn from_bytes(bytes: &'a [u8]) -> Option<Self> {
        let &[kind, channel, presence_bits, ..] = bytes.first_chunk::<HEADER_BYTES>()?;
        let payload_offset = (bytes.len() - skip_optional_fields(bytes, presence_bits.count_ones())?.len()) as u32;
        let (kind, channel) = (Kind::from_code(kind)?, Channel::standard(channel)?);
        let mut encoded = Self { kind, channel, payload_offset, bytes: bytes.into() };
        if let Some(name) = encoded.optional_field(OptionalField::Channel) {
            encoded.channel = Channel::intern(&text(name))?;
        }
        Some(encoded)
    }

    #[inline]
    fn optional_field(&self, field: OptionalField) -> Option<&[u8]> {
        let (presence_bits, bit) = (self.bytes[2], 1 << field as u8);
        if presence_bits & bit == 0 {
            return None;
        }
        Some(split_optional_field(skip_optional_fields(&self.bytes, (presence_bits & (bit - 1)).count_ones())?)?.0)
    }

    fn read_header_field<const N: usize>(&self, offset: usize) -> [u8; N] {
        *self.bytes[offset..].first_chunk().expect("`from_bytes` checked the header length")
    }

    fn read_span(&self, offset: usize) -> &[u8] {
        self.payload().get(Span::from_bytes(self.read_header_field(offset)).range()).unwrap_or_default()
    }

    fn uuid(&self) -> Uuid {
        Uuid::from_bytes(self.read_header_field(HEADER_BYTES))
    }

    /// The stored bytes.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The frame's own id.
    pub fn id(&self) -> Cow<'_, str> {
        self.optional_field(OptionalField::Id).map_or_else(|| self.uuid().to_string().into(), text)
    }

    /// The run that it belongs to.
    #[inline]
    pub fn run_id(&self) -> Option<Cow<'_, str>> {
        self.optional_field(OptionalField::RunId).map(text)
    }

    /// As [`Frame::payload`].
    pub fn payload(&self) -> &[u8] {
        &self.bytes[self.payload_offset as usize..]
    }

    /// As [`Frame::topic`].
    pub fn topic(&self) -> Cow<'_, str> {
        text(self.read_span(TOPIC_OFFSET))
    }

    /// The bytes of [`topic`](Self::topic), without UTF-8 validation.
    #[inline]
    pub fn topic_bytes(&self) -> Cow<'_, [u8]> {
        let escaped = self.read_span(TOPIC_OFFSET);
        if json::has_escape(escaped) { self.topic().into_owned().into_bytes().into() } else { escaped.into() }
    }

    /// As [`Frame::escaped_text`].
    pub fn escaped_text(&self) -> &[u8] {
        self.read_span(TEXT_OFFSET)
    }

    /// How many bytes of audio it has, if it is an `AUDIO_CHUNK`.
    pub fn audio_size(&self) -> Option<usize> {
        self.optional_field(OptionalField::Audio).map(<[u8]>::len)
    }

    /// The encoded size.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// Decodes the frame.
    pub fn unpack(&self) -> Frame<'_> {
        let audio = self.optional_field(OptionalField::Mime).zip(self.optional_field(OptionalField::Audio));
        Frame {
            id: self.id(),
            ts: Timestamp(u64::from_le_bytes(self.read_header_field(TS_OFFSET))),
            channel: self.channel,
            kind: self.kind,
            run_id: self.run_id(),
            thread_id: self.optional_field(OptionalField::ThreadId).map(text),
            payload: str::from_utf8(self.payload()).unwrap_or_default().into(),
            topic: Span::from_bytes(self.read_header_field(TOPIC_OFFSET)),
            text: Span::from_bytes(self.read_header_field(TEXT_OFFSET)),
            audio: audio.map(|(mime, bytes)| Audio { mime: text(mime), bytes: bytes.into() }),
            sender: None,
        }
    }

    /// As [`write_frame`](super::write_frame).
    pub fn write(&self, out: &mut Vec<u8>, header: SessionHeader<'_>, binary: bool) -> Option<&[u8]> {
        let mut uuid_text = Uuid::encode_buffer();
        let parts = Parts {
            id: self
                .optional_field(OptionalField::Id)
                .unwrap_or_else(|| self.uuid().hyphenated().encode_lower(&mut uuid_text).as_bytes()),
            ts: Timestamp(u64::from_le_bytes(self.read_header_field(TS_OFFSET))),
            channel: self.channel,
            kind: self.kind,
            run_id: self.optional_field(OptionalField::RunId),
            thread_id: self.optional_field(OptionalField::ThreadId),
            payload: self.payload(),
        };
        parts.write(
            out,
            header,
            self.optional_field(OptionalField::Mime).zip(self.optional_field(OptionalField::Audio)),
            binary,
        )
    }
}

impl From<Frame<'_>> for EncodedFrame<'static> {
    fn from(frame: Frame<'_>) -> Self {
        let mut bytes = Vec::new();
        let EncodedFrame { kind, channel, payload_offset, .. } = EncodedFrame::new(&frame, &mut bytes);
        Self { kind, channel, payload_offset, bytes: bytes.into() }
    }
}

/// The UUID that has `id` as its canonical form.
fn parse_canonical_uuid(id: &str) -> Option<Uuid> {
    let uuid_text: &[u8; 36] = id.as_bytes().try_into().ok()?;
    let has_uppercase = uuid_text.iter().fold(false, |found, byte| found | byte.is_ascii_uppercase());
    Uuid::try_parse_ascii(uuid_text).ok().filter(|_| !has_uppercase)
}

fn push_field(buffer: &mut Vec<u8>, field: OptionalField, bytes: &[u8]) {
    buffer[2] |= 1 << field as u8;
    buffer.extend_from_slice(&(bytes.len() as u32).to_le_bytes());
    buffer.extend_from_slice(bytes);
}

fn push_text_field(buffer: &mut Vec<u8>, field: OptionalField, text: &str) {
    push_field(buffer, field, json::escape(text).as_bytes());
}

fn text(escaped: &[u8]) -> Cow<'_, str> {
    json::unescape(str::from_utf8(escaped).unwrap_or_default())
}

/// The bytes after the first `count` optional fields of an encoded frame.
#[inline]
fn skip_optional_fields(encoded: &[u8], count: u32) -> Option<&[u8]> {
    let has_uuid = encoded[2] & 1 << OptionalField::Id as u8 == 0;
    let rest = encoded.get(if has_uuid { HEADER_BYTES + UUID_BYTES } else { HEADER_BYTES }..)?;
    (0..count).try_fold(rest, |rest, _| Some(split_optional_field(rest)?.1))
}

#[inline]
fn split_optional_field(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = bytes.split_first_chunk()?;
    rest.split_at_checked(u32::from_le_bytes(*length) as usize)
}
