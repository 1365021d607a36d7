//! An endpoint's event queue and retransmission buffer.

use super::send_queue::{SendId, SendQueue};
use super::{Event, Transmit};
use crate::link::FrameSink;
use crate::wire::{
    self, Channel, Control, Credit, Fault, Frame, MAX_BINARY_BYTES, MAX_TEXT_BYTES, Seq, SessionHeader, Timestamp,
};
use std::cmp::Reverse;
use std::collections::VecDeque;

/// Events that the owner has not polled, and frames that the peer has not acknowledged.
#[derive(Debug, Default)]
pub(super) struct EndpointBuffers {
    pub events: VecDeque<(Event, Credit)>,
    unconsumed: Vec<(Channel, Credit)>,
    /// The first of these has the seq after `acknowledged`.
    pub unacknowledged: VecDeque<SentFrame>,
    acknowledged: Seq,
    /// The `last_rx_seq` of the peer's latest `HAI`. Those frames were received, but may not be stored yet.
    pub peer_received: Seq,
}

#[derive(Debug)]
pub(super) enum SentFrame {
    Data(SendId, Frame<'static>),
    Control(Timestamp, Control),
}

impl SentFrame {
    fn frame(&self) -> Option<&Frame<'static>> {
        if let Self::Data(_, frame) = self { Some(frame) } else { None }
    }

    pub fn encode(&self, header: SessionHeader<'_>, seed: u64, binary: bool) -> Transmit {
        let mut text = Vec::new();
        let audio = match self {
            Self::Data(_, frame) => wire::write_frame(&mut text, header, frame, binary).map(<[u8]>::to_vec),
            Self::Control(ts, control) => {
                wire::write_control(&mut text, header, seed, *ts, control);
                None
            }
        };
        Transmit { text: String::from_utf8(text).expect("frames are written from strings"), audio }
    }
}

impl EndpointBuffers {
    pub fn push_event(&mut self, event: Event) {
        self.events.push_back((event, Credit::default()));
    }

    pub fn acknowledge_through(&mut self, up_to: Seq) {
        while self.acknowledged < up_to {
            self.acknowledged = self.acknowledged.next();
            if let Some(SentFrame::Data(send_id, _)) = self.unacknowledged.pop_front() {
                self.push_event(Event::Acked(send_id));
            }
        }
    }

    /// The scaled size and the seq of the largest data frame that is not known to have been received.
    pub fn largest_unacked(&self) -> Option<(usize, Seq)> {
        let sequenced =
            self.unacknowledged.iter().zip(self.oldest_retained().0..).filter(|(_, seq)| *seq > self.peer_received.0);
        let sizes = sequenced.filter_map(|(sent, seq)| Some((compute_scaled_size(sent.frame()?), Seq(seq))));
        sizes.min_by_key(|(size, _)| Reverse(*size))
    }

    /// Discards frame `oversized`, and the other frames of its message that the peer has not received.
    pub fn discard_oversized(&mut self, oversized: Seq, queue: &mut SendQueue, now: Timestamp) {
        let index = |seq: Seq| seq.distance_from(self.oldest_retained()) as usize;
        let (oversized, first_missing) = (index(oversized), index(self.peer_received.next()));
        let frame = self.unacknowledged.get(oversized).and_then(SentFrame::frame);
        let message = frame.filter(|frame| frame.kind.is_message()).map(|frame| frame.topic().into_owned());
        let is_same_message = |frame: &Frame<'_>| frame.kind.is_message() && message.as_deref() == Some(&frame.topic());
        let mut send_ids = Vec::new();
        for (index, sent) in self.unacknowledged.iter_mut().enumerate().skip(first_missing) {
            if let SentFrame::Data(send_id, frame) = sent
                && (index == oversized || is_same_message(frame))
            {
                send_ids.push(*send_id);
                *sent = SentFrame::Control(now, Control::Ping("{}".into()));
            }
        }
        send_ids.extend(queue.remove(is_same_message));
        send_ids.into_iter().for_each(|send_id| self.push_event(Event::Discarded(send_id)));
    }

    pub fn unconsumed_mut(&mut self, channel: Channel) -> &mut Credit {
        let index = self.unconsumed.iter().position(|(known, _)| *known == channel).unwrap_or_else(|| {
            self.unconsumed.push((channel, Credit::default()));
            self.unconsumed.len() - 1
        });
        &mut self.unconsumed[index].1
    }
}

impl FrameSink for EndpointBuffers {
    fn unconsumed(&self, channel: Channel) -> Credit {
        self.unconsumed.iter().find(|(known, _)| *known == channel).map_or_else(Credit::default, |(_, load)| *load)
    }

    fn oldest_retained(&self) -> Seq {
        self.acknowledged.next()
    }

    fn deliver(&mut self, seq: Seq, frame: Frame<'_>, cost: Credit) {
        *self.unconsumed_mut(frame.channel) += cost;
        self.events.push_back((Event::Frame(seq, frame.into_owned()), cost));
    }

    fn handle_error(&mut self, fault: Fault) {
        self.push_event(Event::Error(fault));
    }

    fn handle_history_end(&mut self) {
        self.push_event(Event::HistoryEnd);
    }
}

/// The size of `frame`, with audio scaled by the ratio of the text limit to the binary limit.
fn compute_scaled_size(frame: &Frame<'_>) -> usize {
    let audio = frame.audio.as_ref().map_or(0, |audio| audio.bytes.len());
    frame.payload().len().max(audio / (MAX_BINARY_BYTES / MAX_TEXT_BYTES))
}
