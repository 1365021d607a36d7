//! Reorders inbound frames, and decides when to request missing ones.

use super::Policy;
use crate::wire::{Body, Channel, ErrorCode, Fault, InboundFrame, Seq, Timestamp};
use std::collections::BTreeMap;
use std::time::Duration;
use xxhash_rust::xxh3::xxh3_64;

const MAX_SEQ_DISTANCE: u64 = 1000;
/// A frame further ahead than this is taken as loss, not reordering.
const REORDER_THRESHOLD: u64 = 10;
const REORDER_DELAY: Duration = Duration::from_millis(500);
const REPLAY_REQUEST_INTERVAL: Duration = Duration::from_secs(1);
const GAP_TIMEOUT: Duration = Duration::from_secs(10);
/// The fixed cost of a buffered frame, so that the number of tiny frames is bounded too.
const BUFFERED_FRAME_OVERHEAD: usize = 512;
/// The buffer limit for one channel of a link without quotas.
const UNMETERED_BUFFER_BYTES: usize = 16 << 20;
/// Whatever a peer's credit is, a `REPLAY_REQUEST` behind a gap must fit in the buffer, or both ends deadlock.
const MIN_PEER_BUFFER_BYTES: usize = 512 << 10;
const MAX_RETAINED_BYTES: usize = 4 << 20;

/// Buffers at most one quota of bytes plus one frame for each channel, excluding [`RetainedFrames`].
#[derive(Debug)]
pub(super) struct ReorderBuffer {
    received: Seq,
    /// The hash of the id of the frame at `received`, if it is known.
    newest_id: Option<u64>,
    buffered: BTreeMap<Seq, BufferedFrame>,
    buffered_bytes: Vec<(Channel, usize)>,
    /// The highest seq seen, buffered or not.
    highest: Seq,
    /// When the current gap appeared, `received` last advanced, or slow input was last recorded.
    progress_at: Timestamp,
    last_request: Option<ReplayRequest>,
    /// The seq of the peer's `HAI`, while earlier frames are expected to be resent without a request.
    resend_before: Seq,
    /// Set only on a client or worker, after a disconnect during a gap.
    retained: Option<Box<RetainedFrames>>,
}

/// Out-of-order frames from earlier sockets. The peer resends them all, and a retained copy replaces one that is lost
/// again. Without them, each socket on a lossy network would advance only to its own first loss.
#[derive(Debug)]
struct RetainedFrames {
    frames: BTreeMap<Seq, Box<InboundFrame<'static>>>,
    /// The seq of the peer's `HAI` on this socket, once it is received.
    hello: Option<Seq>,
}

#[derive(Debug)]
struct BufferedFrame {
    /// `None` for a control frame that was handled on arrival, and only occupies its seq.
    inbound: Option<Box<InboundFrame<'static>>>,
    received_at: Timestamp,
}

#[derive(Clone, Copy, Debug)]
struct ReplayRequest {
    to: Seq,
    at: Timestamp,
}

pub(super) enum SeqClass {
    InOrder,
    OutOfOrder,
    Duplicate,
    Conflicting,
    OutsideWindow,
}

impl ReorderBuffer {
    pub fn new(received: Seq) -> Self {
        Self {
            received,
            newest_id: None,
            buffered: BTreeMap::new(),
            buffered_bytes: Vec::new(),
            highest: received,
            progress_at: Timestamp::default(),
            last_request: None,
            resend_before: Seq(0),
            retained: None,
        }
    }

    pub fn for_next_socket(mut self) -> Self {
        // A peer that lost its state reuses seqs. Only its next `HAI` shows which ones.
        let confirmed = self.retained.take().filter(|retained| retained.hello.is_some());
        let mut frames =
            confirmed.map(|mut retained| retained.frames.split_off(&self.received.next())).unwrap_or_default();
        let buffered_frames = self.buffered.extract_if(.., |_, buffered| buffered.inbound.is_some());
        frames.extend(buffered_frames.filter_map(|(seq, buffered)| Some((seq, buffered.inbound?))));
        let mut bytes = 0;
        frames.retain(|_, inbound| {
            bytes += compute_buffer_cost(Some(inbound)).1;
            bytes <= MAX_RETAINED_BYTES
        });
        let retained = (!frames.is_empty()).then(|| Box::new(RetainedFrames { frames, hello: None }));
        self.buffered_bytes = vec![(Channel::SYSTEM, self.buffered.len() * BUFFERED_FRAME_OVERHEAD)];
        Self { highest: self.received, last_request: None, retained, ..self }
    }

    pub fn received(&self) -> Seq {
        self.received
    }

    pub fn buffered_bytes(&self) -> usize {
        self.buffered_bytes.iter().map(|(_, bytes)| bytes).sum()
    }

    pub fn classify_seq(&self, seq: Seq, id: &str, hello: Seq) -> SeqClass {
        if seq == self.received && self.newest_id.is_some_and(|newest| newest != xxh3_64(id.as_bytes())) {
            SeqClass::Conflicting
        } else if seq <= self.received || self.buffered.contains_key(&seq) {
            SeqClass::Duplicate
        } else if seq == self.received.next() {
            SeqClass::InOrder
        } else if seq.distance_from(self.received.max(hello)) > MAX_SEQ_DISTANCE {
            SeqClass::OutsideWindow
        } else {
            SeqClass::OutOfOrder
        }
    }

    /// The `last_rx_seq` in this end's `HAI` has already requested every frame before the peer's `hello`.
    pub fn expect_resend(&mut self, hello: Seq, now: Timestamp) {
        self.last_request = Some(ReplayRequest { to: hello.previous(), at: now });
        (self.progress_at, self.resend_before) = (now, hello);
        if let Some(retained) = &mut self.retained {
            retained.frames.split_off(&hello);
            retained.hello = Some(hello);
        }
    }

    pub fn has_capacity(&self, inbound: &InboundFrame<'_>, policy: &Policy) -> bool {
        let (channel, _) = compute_buffer_cost(Some(inbound));
        let min_limit = if policy.is_gateway() { 0 } else { MIN_PEER_BUFFER_BYTES };
        let limit = policy.quota(channel).map_or(UNMETERED_BUFFER_BYTES, |quota| quota.bytes as usize).max(min_limit);
        self.buffered_bytes.iter().all(|(buffered_channel, bytes)| *buffered_channel != channel || *bytes < limit)
    }

    pub fn buffer_frame(&mut self, seq: Seq, inbound: Option<InboundFrame<'_>>, now: Timestamp) {
        self.record_seq(seq, now);
        self.insert(seq, inbound.map(|inbound| Box::new(inbound.into_owned())), now);
    }

    fn insert(&mut self, seq: Seq, inbound: Option<Box<InboundFrame<'static>>>, now: Timestamp) {
        let (channel, bytes) = compute_buffer_cost(inbound.as_deref());
        match self.buffered_bytes.iter_mut().find(|(buffered_channel, _)| *buffered_channel == channel) {
            Some((_, total)) => *total += bytes,
            None => self.buffered_bytes.push((channel, bytes)),
        }
        self.buffered.insert(seq, BufferedFrame { inbound, received_at: now });
    }

    /// Records that frame `seq` exists, so that it is requested even if it is not buffered.
    pub fn record_seq(&mut self, seq: Seq, now: Timestamp) {
        if self.highest <= self.received {
            self.progress_at = now;
        }
        self.highest = self.highest.max(seq);
        self.restore_retained_frames(seq, now);
        if seq < self.resend_before && seq.distance_from(self.received) > REORDER_THRESHOLD {
            // The retransmission has skipped a frame, so that frame was lost again.
            (self.last_request, self.resend_before) = (None, Seq(0));
        }
    }

    /// Moves the retained frames below `seq` to the buffer.
    fn restore_retained_frames(&mut self, seq: Seq, now: Timestamp) {
        let Some(mut retained) = self.retained.take_if(|retained| retained.hello != Some(seq)) else { return };
        for (retained_seq, inbound) in retained.frames.extract_if(..seq, |_, _| true) {
            if retained_seq > self.received && !self.buffered.contains_key(&retained_seq) {
                self.insert(retained_seq, Some(inbound), now);
            }
        }
        self.retained = Some(retained);
    }

    /// The buffered frame that is next in order.
    pub fn peek(&self) -> Option<(Seq, Option<&InboundFrame<'static>>)> {
        let (&seq, buffered) = self.buffered.first_key_value()?;
        (seq == self.received.next()).then_some((seq, buffered.inbound.as_deref()))
    }

    pub fn pop(&mut self) -> Option<InboundFrame<'static>> {
        let (_, buffered) = self.buffered.pop_first()?;
        let (channel, bytes) = compute_buffer_cost(buffered.inbound.as_deref());
        if let Some((_, total)) =
            self.buffered_bytes.iter_mut().find(|(buffered_channel, _)| *buffered_channel == channel)
        {
            *total -= bytes;
        }
        buffered.inbound.map(|inbound| *inbound)
    }

    pub fn advance_to(&mut self, seq: Seq, id: &str, now: Timestamp) {
        self.received = seq;
        self.newest_id = (!id.is_empty()).then(|| xxh3_64(id.as_bytes()));
        self.progress_at = now;
        self.retained.take_if(|retained| retained.hello.is_some_and(|hello| seq >= hello));
    }

    pub fn record_progress(&mut self, at: Timestamp) {
        self.progress_at = self.progress_at.max(at);
    }

    /// The first missing range.
    fn first_gap(&self) -> Option<(Seq, Seq)> {
        if self.highest <= self.received {
            return None;
        }
        let to = self.buffered.first_key_value().map_or(self.highest, |(seq, _)| seq.previous());
        (to > self.received).then_some((self.received.next(), to))
    }

    fn request_deadline(&self) -> Option<Timestamp> {
        let (from, _) = self.first_gap()?;
        Some(match self.last_request {
            Some(last_request) if from <= last_request.to => {
                last_request.at.max(self.progress_at) + REPLAY_REQUEST_INTERVAL
            }
            _ if self.highest.distance_from(self.received) > REORDER_THRESHOLD => self.progress_at,
            _ => {
                self.buffered.values().map(|buffered| buffered.received_at).min().unwrap_or(self.progress_at)
                    + REORDER_DELAY
            }
        })
    }

    pub fn poll_request(&mut self, now: Timestamp) -> Option<(Seq, Seq)> {
        let (from, to) = self.request_deadline().filter(|at| now >= *at).and(self.first_gap())?;
        self.last_request = Some(ReplayRequest { to, at: now });
        Some((from, to))
    }

    /// The next gap after those already requested, once enough frames have followed it. Requesting it before the first
    /// is filled saves a lossy link one round trip for each gap.
    pub fn poll_later_request(&mut self) -> Option<(Seq, Seq)> {
        let last_request = self
            .last_request
            .as_mut()
            .filter(|last_request| last_request.to > self.received && last_request.to >= self.resend_before)?;
        let mut buffered_frames = self.buffered.range(last_request.to.next()..).map(|(seq, _)| *seq);
        let to = loop {
            let next = buffered_frames.next()?;
            if next > last_request.to.next() {
                break next.previous();
            }
            last_request.to = next;
        };
        (self.highest.distance_from(to) > REORDER_THRESHOLD)
            .then(|| (std::mem::replace(&mut last_request.to, to).next(), to))
    }

    pub fn check_progress(&self, now: Timestamp) -> Result<(), Fault> {
        match self.first_gap() {
            Some((from, _)) if now >= self.progress_at + GAP_TIMEOUT => Err(Fault::new(
                ErrorCode::SeqViolation,
                format!("frame {from} was requested and not received within {} s", GAP_TIMEOUT.as_secs()),
            )),
            _ => Ok(()),
        }
    }

    pub fn deadline(&self) -> Option<Timestamp> {
        Some(self.request_deadline()?.min(self.progress_at + GAP_TIMEOUT))
    }
}

fn compute_buffer_cost(inbound: Option<&InboundFrame<'_>>) -> (Channel, usize) {
    let Some(inbound) = inbound else { return (Channel::SYSTEM, BUFFERED_FRAME_OVERHEAD) };
    let metadata_bytes = match &inbound.body {
        Body::Data(frame) => frame.audio.as_ref().map_or(0, |audio| audio.mime.len() + frame.payload().len()),
        _ => 0,
    };
    (inbound.credit_channel.unwrap_or(Channel::SYSTEM), inbound.size + metadata_bytes + BUFFERED_FRAME_OVERHEAD)
}
