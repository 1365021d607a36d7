//! The frames received from the peer under test in one session.

use crate::testkit::parcel::get_kind;
use crate::wire::{Body, Channel, Control, Frame, Hello, InboundFrame, Kind, Seq, json};
use std::collections::BTreeMap;
use std::sync::Arc;

/// A frame that arrived.
pub(super) struct ReceivedFrame {
    pub packet: InboundFrame<'static>,
    /// Its envelope, as written.
    pub text: String,
}

#[derive(Default)]
pub(super) struct ReceiveLog {
    /// Every frame in arrival order, including duplicates.
    pub arrived: Vec<Arc<ReceivedFrame>>,
    pub in_order: Vec<Arc<ReceivedFrame>>,
    pub acked: Seq,
    out_of_order: BTreeMap<Seq, Arc<ReceivedFrame>>,
}

/// A position in a [`ReceiveLog`]: the lengths of both of its lists.
#[derive(Clone, Copy, Default)]
pub(super) struct LogPosition {
    arrived: usize,
    pub in_order: usize,
}

impl ReceiveLog {
    /// Returns whether the frame is new.
    pub fn record(&mut self, received: Arc<ReceivedFrame>) -> bool {
        self.arrived.push(received.clone());
        self.acked = self.acked.max(received.packet.ack.unwrap_or_default());
        let is_new = received.seq() > self.received() && !self.out_of_order.contains_key(&received.seq());
        if is_new {
            self.out_of_order.insert(received.seq(), received);
        }
        while let Some(next) = self.out_of_order.remove(&self.received().next()) {
            self.in_order.push(next);
        }
        is_new
    }

    pub fn received(&self) -> Seq {
        Seq(self.in_order.len() as u64)
    }

    /// The first missing `seq`, if later frames have arrived.
    pub fn first_missing_seq(&self) -> Option<Seq> {
        (!self.out_of_order.is_empty()).then(|| self.received().next())
    }

    pub fn position(&self) -> LogPosition {
        LogPosition { arrived: self.arrived.len(), in_order: self.in_order.len() }
    }

    /// Discards the frames since `position`, as if they had been lost.
    pub fn truncate(&mut self, position: LogPosition) {
        self.in_order.truncate(position.in_order);
        self.out_of_order.clear();
    }

    pub fn arrived_since(&self, position: LogPosition) -> impl Iterator<Item = &Arc<ReceivedFrame>> {
        self.arrived.iter().skip(position.arrived)
    }

    pub fn controls_since(&self, position: LogPosition) -> impl Iterator<Item = &Control> {
        self.arrived_since(position).filter_map(|received| received.control())
    }

    /// The data frames on one channel, in order.
    pub fn frames_since(&self, position: LogPosition, channel: Channel) -> impl Iterator<Item = &Frame<'static>> {
        self.in_order
            .iter()
            .skip(position.in_order)
            .filter_map(|received| received.frame())
            .filter(move |f| f.channel == channel)
    }

    /// The text of each message that has ended on `channel`.
    pub fn messages_since(&self, position: LogPosition, channel: Channel) -> Vec<String> {
        let (mut open, mut ended) = (BTreeMap::<_, String>::new(), Vec::new());
        for frame in self.frames_since(position, channel) {
            open.entry(frame.topic()).or_default().push_str(frame.escaped_text());
            if frame.kind == Kind::MessageEnd {
                ended.extend(open.remove(&frame.topic()).map(|escaped| json::unescape(&escaped).into_owned()));
            }
        }
        ended.retain(|text| !text.is_empty());
        ended
    }
}

impl ReceivedFrame {
    /// Zero, if it cannot be read.
    pub fn seq(&self) -> Seq {
        self.packet.seq.unwrap_or_default()
    }

    pub fn kind(&self) -> Option<Kind> {
        get_kind(&self.packet)
    }

    pub fn frame(&self) -> Option<&Frame<'static>> {
        if let Body::Data(frame) = &self.packet.body { Some(frame) } else { None }
    }

    pub fn control(&self) -> Option<&Control> {
        if let Body::Control(control) = &self.packet.body { Some(control) } else { None }
    }

    pub fn hello(&self) -> Option<&Hello> {
        if let Control::Hello(hello) = self.control()? { Some(hello) } else { None }
    }

    /// Whether `copy` is a retransmission of this frame. Its `ack` and `ts` may differ.
    pub fn is_same_frame(&self, copy: &Self) -> bool {
        let content =
            |received: &Self| received.frame().map(|f| (f.kind, f.channel, f.payload().to_owned(), f.audio.clone()));
        self.packet.id == copy.packet.id && self.control() == copy.control() && content(self) == content(copy)
    }
}
