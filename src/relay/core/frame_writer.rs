//! Numbers and encodes one session's outgoing frames: control frames, replays, and new log entries.

use super::connection::Capacity;
use super::log_view::LogView;
use crate::conversation::{
    BlockSource, Conversation, DecodeError, Entry, EntrySink, Offset, PageLocation, SentBatch, SentItem, SentItems,
    Session, SinkStatus, find_sent_page, slice_entry,
};
use crate::link::Link;
use crate::metrics::Metrics;
use crate::relay::buffer_pool;
use crate::relay::encoder::Encoder;
use crate::wire::{Channel, Control, Credit, ErrorCode, Fault, FrameTypeSet, Kind, Seq, SessionHeader, Timestamp};
use std::ops::Range;

/// An estimate of an envelope's size without its payload.
const ENVELOPE_BYTES: usize = 256;
const MAX_PREALLOCATED_BYTES: usize = 32 << 10;

/// The frames that a session is sent in one step.
#[derive(Default)]
pub(super) struct Output {
    pub bytes: Vec<u8>,
    /// The record of the new frames, for the sent log.
    pub sent: SentBatch<'static>,
    /// Whether more frames wait for capacity in the send queue.
    pub is_write_blocked: bool,
    /// The first data frame allocates for this many like it, so that the buffer is not copied as it grows.
    pub expected_frame_count: usize,
}

pub(super) struct FrameWriter<'a> {
    pub link: &'a mut Link,
    pub conversation: &'a Conversation,
    pub session: &'a Session,
    pub escaped_session_id: &'a str,
    pub id_seed: u64,
    pub encoder: &'a dyn Encoder,
    pub capacity: Capacity,
    pub output: &'a mut Output,
    pub metrics: &'a Metrics,
    pub now: Timestamp,
    pub wall_time: Timestamp,
}

impl FrameWriter<'_> {
    /// This step's `data_bytes` are not counted, or a stream of large frames would starve the control frames.
    pub fn check_control_capacity(&mut self, data_bytes: usize) -> bool {
        let has_capacity = self.capacity.allows_control(self.output.bytes.len() - data_bytes);
        self.output.is_write_blocked |= !has_capacity;
        has_capacity
    }

    pub fn write_control(&mut self, control: Control) {
        self.encode_control(self.link.next_seq_and_ack().0, self.wall_time, &control);
        self.link.on_control_sent(&control, self.now);
        if matches!(control, Control::Replay(..)) {
            self.metrics.gaps.inc();
        }
        self.output.sent.push_control(self.wall_time, control);
    }

    /// Retransmits the requested frames from the sent log. Returns whether none remains.
    pub fn write_replays(&mut self, log: LogView<'_>) -> Result<bool, Fault> {
        while let Some((from, to)) = self.link.next_replay() {
            if from > self.session.sent_log.sent() {
                return Ok(false);
            }
            let (mut next_seq, page) = match self.session.sent_log.locate(from).ok_or_else(|| evicted_fault(from))? {
                (first, PageLocation::Open(page)) => (first, page),
                (first, PageLocation::Sealed(block_id)) => match log.sent_log_blob(block_id) {
                    Some(blob) => (first, find_sent_page(blob, self.session.number)?),
                    None => return Ok(false),
                },
            };
            for item in SentItems(page) {
                let item = item?;
                let (start, end) = (next_seq, next_seq.plus(item.frame_count()));
                next_seq = end;
                for seq in (start.max(from).0..end.min(to.next()).0).map(Seq) {
                    if !self.retransmit(seq, &item, seq.distance_from(start), log)? {
                        return Ok(false);
                    }
                }
                if end > to {
                    break;
                }
            }
            if next_seq <= from {
                return Err(evicted_fault(from));
            }
        }
        Ok(true)
    }

    /// Writes the frame at `index` in `item`. Returns false if the send queue is full or its block is not loaded.
    fn retransmit(&mut self, seq: Seq, item: &SentItem, index: u64, log: LogView<'_>) -> Result<bool, Fault> {
        self.output.is_write_blocked = !self.capacity.allows_data(self.output.bytes.len());
        if self.output.is_write_blocked {
            return Ok(false);
        }
        match item {
            SentItem::Control(timestamp, control) => self.encode_control(seq, *timestamp, control),
            SentItem::Entries(first, _) | SentItem::TextSlice(first, ..) => {
                let offset = Offset(first.0 + index);
                let Some((block, _)) = log.block_at(self.session, offset) else { return Ok(false) };
                let entry = block.entries_from(offset).next().transpose()?;
                let entry = entry.filter(|entry| entry.offset == offset).ok_or_else(|| evicted_fault(seq))?;
                match item {
                    SentItem::TextSlice(_, start, end) => self.encode_data(seq, &slice_entry(&entry, *start..*end)),
                    _ => self.encode_data(seq, &entry),
                };
            }
        }
        self.link.on_replayed(seq, self.now);
        self.metrics.replayed_frames.inc();
        Ok(true)
    }

    /// Writes `entry`, or the bytes `slice` of its text, unless the send queue is full.
    #[inline]
    fn write_entry(&mut self, entry: &Entry<'_>, slice: Option<Range<usize>>) -> SinkStatus {
        let (written, channel) = (self.output.bytes.len(), entry.frame.channel);
        let has_capacity =
            if entry.is_audio { self.capacity.allows_audio(written) } else { self.capacity.allows_data(written) };
        self.output.is_write_blocked = !has_capacity;
        if !has_capacity {
            return SinkStatus::Full;
        }
        let seq = self.link.next_seq_and_ack().0;
        let size = match &slice {
            Some(range) => self.encode_data(seq, &slice_entry(entry, range.clone())),
            None => self.encode_data(seq, entry),
        };
        if entry.frame.kind == Kind::Error {
            self.link.on_unmetered_sent(self.now);
        } else {
            self.metrics.sent.count(channel, Credit::frame(size));
            if !self.link.on_data_sent(channel, size, self.now) {
                self.metrics.sent.stalls.inc();
            }
        }
        // One sample for the frames that are written together: the first, which has waited longest.
        if !self.output.sent.has_entries() && entry.offset >= self.session.join_offset {
            self.metrics.delivery_latency.observe(entry.at.duration_until(self.now).as_secs_f64());
        }
        match slice {
            Some(range) => self.output.sent.push_text_slice(entry.offset, range),
            None => self.output.sent.push_entry(entry.offset),
        }
        SinkStatus::Accepted
    }

    /// Returns the frame's cost in bytes of credit.
    fn encode_data(&mut self, seq: Seq, entry: &Entry<'_>) -> usize {
        let (redacted, sender) = (self.session.redact_frame(entry), self.conversation.get_sender(entry, self.session));
        let frame = redacted.as_ref().unwrap_or(&entry.frame);
        let size = frame.size() + ENVELOPE_BYTES;
        let expected_size = size.saturating_mul(std::mem::take(&mut self.output.expected_frame_count));
        self.reserve(expected_size.min(MAX_PREALLOCATED_BYTES).max(size));
        let header = SessionHeader { session: self.escaped_session_id, seq, ack: self.link.next_seq_and_ack().1 };
        let length = self.encoder.encode_data(&mut self.output.bytes, header, frame, sender, self.link.binary_frames());
        frame.audio_size().unwrap_or(length)
    }

    fn encode_control(&mut self, seq: Seq, timestamp: Timestamp, control: &Control) {
        self.reserve(ENVELOPE_BYTES);
        let header = SessionHeader { session: self.escaped_session_id, seq, ack: self.link.next_seq_and_ack().1 };
        self.encoder.encode_control(&mut self.output.bytes, header, self.id_seed, timestamp, control);
    }

    fn reserve(&mut self, byte_count: usize) {
        if self.output.bytes.capacity() == 0 {
            self.output.bytes = buffer_pool::take();
        }
        self.output.bytes.reserve(byte_count);
    }
}

impl EntrySink for FrameWriter<'_> {
    fn accepts(&self) -> FrameTypeSet {
        self.link.accepts()
    }

    fn is_open(&mut self, channel: Channel) -> bool {
        self.link.can_send(channel, self.now)
    }

    fn take(&mut self, entry: &Entry<'_>) -> SinkStatus {
        self.write_entry(entry, None)
    }

    fn take_slice(&mut self, entry: &Entry<'_>, range: Range<usize>) -> SinkStatus {
        self.write_entry(entry, Some(range))
    }

    fn end_history(&mut self) {
        self.write_control(Control::HistoryEnd);
    }
}

fn evicted_fault(seq: Seq) -> Fault {
    Fault::new(ErrorCode::ResumeFailed, format!("frame {seq} cannot be retransmitted: it is no longer retained"))
}

impl From<DecodeError> for Fault {
    fn from(error: DecodeError) -> Self {
        tracing::error!(%error, "closing a session whose stored frames do not decode");
        corrupt_data_fault()
    }
}

pub(crate) fn corrupt_data_fault() -> Fault {
    Fault::new(ErrorCode::ResumeFailed, "stored data that this session needs is corrupt")
}
