//! Removes JWTs from frames, including those that are split across frames. No I/O and no clock.

use super::seq_order::SeqOrder;
use super::token_scanner::{Redaction, TokenScanner, count_token_bytes};
use crate::testkit::Direction;
use crate::wire::{Body, Frame, InboundFrame, Kind, json};
use std::collections::{HashMap, HashSet, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

/// Past this, the oldest frame is released without waiting for the rest of a candidate token.
const MAX_BUFFERED_BYTES: usize = 8 << 20;
/// Payload fields that identify or describe a frame, and are never streamed.
const PROTOCOL_FIELDS: [&str; 6] = ["message_id", "call_id", "tool", "status", "author", "mime"];

/// A queue that returns frames in order, each with its `T`, with every JWT replaced.
///
/// The frames of one message, audio stream or tool call are a *stream*, in which each string field is scanned as the
/// concatenation of its values in `seq` order. A frame that is behind a gap, or ends in a candidate token, is buffered
/// until a later frame decides it, and so are all frames after it.
pub(super) struct Redactor<T> {
    buffered: VecDeque<BufferedFrame<T>>,
    buffered_bytes: usize,
    /// The index of the first buffered frame.
    first_index: usize,
    /// The frame order of each direction of each session.
    senders: HashMap<u64, SeqOrder>,
    /// The streams that end in a candidate token.
    streams: HashMap<u64, Stream>,
    /// For each frame of a stream, whether it contains a fragment of a token or is still buffered.
    is_sensitive: HashMap<u64, bool>,
    hasher: RandomState,
}

struct BufferedFrame<T> {
    text: String,
    redactions: Vec<Redaction>,
    /// Its keys in `streams` and `is_sensitive`.
    keys: Option<(u64, u64)>,
    pending_scan: Option<PendingScan>,
    size: usize,
    metadata: T,
}

/// A frame of a stream that has not been scanned yet, because it is behind a gap.
struct PendingScan {
    kind: Kind,
    values: Vec<StringValue>,
    sender_key: u64,
    stream_key: u64,
    /// The key of the same stream in the opposite direction, which a terminal frame also ends.
    reverse_key: u64,
}

#[derive(Default)]
struct Stream {
    newest_kind: Option<Kind>,
    /// A scanner for each field that ends in a candidate token, by [`StringValue::path`].
    scanners: HashMap<u64, TokenScanner>,
}

struct StringValue {
    /// A hash of the keys that lead to the value. Array indexes are not part of it.
    path: u64,
    /// The value's bytes in the frame's text, without the quotes.
    range: Range<usize>,
}

impl<T> Redactor<T> {
    pub fn new() -> Self {
        let (buffered, senders, streams, is_sensitive, hasher) = Default::default();
        Self { buffered, buffered_bytes: 0, first_index: 0, senders, streams, is_sensitive, hasher }
    }

    /// Adds a valid frame, of `size` bytes with its audio. A retransmitted fragment of a token is omitted, since the
    /// fragments that identify it as one are not retransmitted with it.
    pub fn push(&mut self, text: &str, packet: &InboundFrame<'_>, direction: Direction, size: usize, metadata: T) {
        let (seq, sender_key) = (packet.seq.unwrap_or_default(), self.hasher.hash_one((&packet.session, direction)));
        let (mut keys, mut pending_scan) = (None, None);
        if let Body::Data(frame) = &packet.body
            && (frame.kind.is_message() || frame.kind.is_tool() || frame.kind == Kind::AudioChunk)
        {
            let [stream_key, reverse_key] = [direction, direction.reverse()].map(|direction| {
                self.hasher.hash_one((&packet.session, direction, frame.kind.is_tool(), frame.topic()))
            });
            let frame_key = self.hasher.hash_one((stream_key, seq.0, &packet.id));
            match self.is_sensitive.get(&frame_key) {
                Some(true) => return,
                Some(false) => {}
                None => {
                    self.is_sensitive.insert(frame_key, true);
                    let values = self.find_streamed_values(text, frame).unwrap_or_default();
                    pending_scan = Some(PendingScan { kind: frame.kind, values, sender_key, stream_key, reverse_key });
                    keys = Some((stream_key, frame_key));
                }
            }
        }
        let (index, text, redactions) = (self.first_index + self.buffered.len(), text.into(), Vec::new());
        self.buffered_bytes += size;
        self.buffered.push_back(BufferedFrame { text, redactions, keys, pending_scan, size, metadata });
        let ready = self.senders.entry(sender_key).or_default().push(seq, &packet.id, index);
        ready.into_iter().for_each(|index| _ = self.scan_frame(index));
    }

    fn scan_frame(&mut self, index: usize) -> Option<()> {
        let frame = self.buffered.get_mut(index.checked_sub(self.first_index)?)?;
        let PendingScan { kind, values, stream_key, reverse_key, .. } = frame.pending_scan.take()?;
        let (mut stream, mut redactions) = (self.streams.remove(&stream_key).unwrap_or_default(), Vec::new());
        stream.scan(index, &frame.text, kind, &values, &mut redactions);
        if matches!(kind, Kind::MessageEnd | Kind::ToolDone) {
            self.streams.remove(&reverse_key);
        } else if !stream.scanners.is_empty() {
            self.streams.insert(stream_key, stream);
        }
        self.assign_redactions(redactions);
        Some(())
    }

    /// Removes the next frame, unless it depends on later frames. With `is_final`, none does.
    pub fn pop(&mut self, is_final: bool) -> Option<(String, T)> {
        let can_wait = !is_final && self.buffered_bytes <= MAX_BUFFERED_BYTES;
        if let Some(PendingScan { sender_key, .. }) = &self.buffered.front()?.pending_scan {
            if can_wait {
                return None;
            }
            let ready = self.senders.get_mut(sender_key)?.skip_gaps();
            ready.into_iter().for_each(|index| _ = self.scan_frame(index));
        }
        let stream = self.buffered.front()?.keys.and_then(|(stream_key, _)| self.streams.get_mut(&stream_key));
        let mut redactions = Vec::new();
        for scanner in stream.into_iter().flat_map(|stream| stream.scanners.values_mut()) {
            if scanner.is_blocking(self.first_index) {
                if can_wait {
                    return None;
                }
                scanner.force_decision(&mut redactions);
            }
        }
        self.assign_redactions(redactions);
        let BufferedFrame { text, redactions, keys, size, metadata, .. } = self.buffered.pop_front()?;
        (self.first_index, self.buffered_bytes) = (self.first_index + 1, self.buffered_bytes - size);
        self.is_sensitive.extend(keys.map(|(_, frame_key)| (frame_key, !redactions.is_empty())));
        let text = apply_redactions(&text, redactions);
        // A complete token can also be in the envelope, in a key, or in a frame that is in no stream.
        let mut redactions = Vec::new();
        TokenScanner::default().scan(0, &text, 0..text.len(), &mut redactions);
        Some((apply_redactions(&text, redactions), metadata))
    }

    fn assign_redactions(&mut self, redactions: Vec<Redaction>) {
        for redaction in redactions {
            self.buffered[redaction.frame_index - self.first_index].redactions.push(redaction);
        }
    }

    /// Returns the string values of the payload in `text`, at any depth, without [`PROTOCOL_FIELDS`] and audio.
    fn find_streamed_values(&self, text: &str, frame: &Frame<'_>) -> Option<Vec<StringValue>> {
        let payload = json::parse_members(text).ok()?.remove("payload")?.get();
        let mut offset = payload.as_ptr().addr() - text.as_ptr().addr();
        let (end, bytes) = (offset + payload.len(), text.as_bytes());
        let (mut values, mut parent_paths, mut path, mut is_streamed) = (Vec::new(), Vec::new(), 0, true);
        while offset < end {
            match bytes[offset] {
                b'{' | b'[' => parent_paths.push(path),
                b'}' | b']' => path = parent_paths.pop()?,
                b'"' => {
                    let start = offset + 1;
                    offset = start;
                    while bytes[offset] != b'"' {
                        offset += if bytes[offset] == b'\\' { 2 } else { 1 };
                    }
                    if text[offset + 1..].trim_ascii_start().starts_with(':') {
                        let key = &text[start..offset];
                        path = self.hasher.hash_one((parent_paths.last(), key));
                        if parent_paths.len() == 1 {
                            let is_audio = key == "data" && frame.kind == Kind::AudioChunk;
                            is_streamed = !is_audio && !PROTOCOL_FIELDS.contains(&key);
                        }
                    } else if is_streamed {
                        values.push(StringValue { path, range: start..offset });
                    }
                }
                _ => {}
            }
            offset += 1;
        }
        Some(values)
    }
}

impl Stream {
    fn scan(&mut self, index: usize, text: &str, kind: Kind, values: &[StringValue], redactions: &mut Vec<Redaction>) {
        if self.newest_kind.replace(kind) != Some(kind) {
            self.move_candidate(text, values);
        }
        let mut scanned_paths = HashSet::new();
        for StringValue { path, range } in values {
            let mut scanner = self.scanners.remove(path).unwrap_or_default();
            // The elements of an array may be fragments of one token, or separate values.
            if !scanned_paths.insert(path) && scanner.is_complete() {
                scanner = TokenScanner::default();
            }
            scanner.scan(index, text, range.clone(), redactions);
            if scanner.candidate_length() > 0 {
                self.scanners.insert(*path, scanner);
            }
        }
    }

    /// A stream can change fields with the frame type, as from `partial` to `result`. This moves the longest
    /// candidate whose field is not in `values` to the field that could continue it the furthest.
    fn move_candidate(&mut self, text: &str, values: &[StringValue]) -> Option<()> {
        let paths: HashSet<u64> = values.iter().map(|value| value.path).collect();
        let sources = self.scanners.iter().filter(|(path, scanner)| !paths.contains(path) && !scanner.is_complete());
        let (&source, _) = sources.max_by_key(|(_, scanner)| scanner.candidate_length())?;
        let targets = values.iter().filter(|value| !self.scanners.contains_key(&value.path));
        let target = targets.max_by_key(|value| count_token_bytes(&text[value.range.clone()]))?.path;
        let scanner = self.scanners.remove(&source)?;
        self.scanners.insert(target, scanner);
        Some(())
    }
}

fn apply_redactions(text: &str, mut redactions: Vec<Redaction>) -> String {
    redactions.sort_by_key(|redaction| redaction.range.start);
    let (mut redacted, mut offset) = (String::with_capacity(text.len()), 0);
    for Redaction { range, replacement, .. } in redactions {
        redacted.extend([&text[offset..range.start], replacement]);
        offset = range.end;
    }
    redacted + &text[offset..]
}
