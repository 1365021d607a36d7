//! The protocol state machine of one session on one socket.

use super::acks::{AckTracker, TailLossProbe};
use super::handshake::{HANDSHAKE_TIMEOUT, HandshakeState, validate_handshake, validate_resume};
use super::receive_window::ReceiveWindow;
use super::reorder::{ReorderBuffer, SeqClass};
use super::retransmit::RetransmitRanges;
use super::send_window::SendWindow;
use super::{FrameSink, Policy};
use crate::wire::{
    Body, Channel, Control, Credit, ErrorCode, ExtensionSet, Fault, FrameTypeSet, InboundFrame, Kind,
    MAX_CONTROL_BYTES, Seq, Timestamp,
};
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

/// How long a frame sent without credit may wait for capacity.
const STALL_TIMEOUT: Duration = Duration::from_secs(1);
/// The number of queued control frames, of up to 4 KiB each, at which the link stalls reading.
const MAX_QUEUED_CONTROL_FRAMES: usize = 128;

/// The protocol state of one session on one socket.
///
/// Pass it frames with [`receive`](Self::receive). Afterwards, and at its [`deadline`](Self::deadline), call
/// [`advance`](Self::advance) and drain [`poll_control`](Self::poll_control) and [`next_replay`](Self::next_replay). An
/// `Err` is fatal for the socket, not for the session.
#[derive(Debug)]
pub struct Link {
    policy: Arc<Policy>,
    handshake: HandshakeState,
    reorder_buffer: ReorderBuffer,
    receive_window: ReceiveWindow,
    acks: AckTracker,
    stalled_since: Option<Timestamp>,
    /// The newest data frame delivered to the sink.
    delivered: Seq,
    /// Control frames to send, each after the data frame with the paired seq has been applied.
    control_queue: VecDeque<(Seq, Control)>,
    sent: Seq,
    send_window: SendWindow,
    retransmit_ranges: RetransmitRanges,
    probe: TailLossProbe,
}

impl Link {
    /// A link for a session that has `received` and `sent` these frames so far.
    pub fn new(policy: Arc<Policy>, received: Seq, sent: Seq, now: Timestamp) -> Self {
        Self {
            policy,
            handshake: HandshakeState::Pending { deadline: now + HANDSHAKE_TIMEOUT },
            reorder_buffer: ReorderBuffer::new(received),
            receive_window: ReceiveWindow::default(),
            acks: AckTracker::new(received),
            stalled_since: None,
            delivered: Seq(0),
            control_queue: VecDeque::new(),
            sent,
            send_window: SendWindow::default(),
            retransmit_ranges: RetransmitRanges::default(),
            probe: TailLossProbe::default(),
        }
    }

    /// The link for the session's next socket. It remembers which out-of-order frames were already handled.
    #[must_use]
    pub fn for_next_socket(self, now: Timestamp) -> Self {
        let fresh = Self::new(self.policy, self.reorder_buffer.received(), self.sent, now);
        Self { reorder_buffer: self.reorder_buffer.for_next_socket(), ..fresh }
    }

    /// Handles a frame from the socket. The first must be the peer's `HAI`.
    pub fn receive(
        &mut self,
        mut inbound: InboundFrame<'_>,
        now: Timestamp,
        sink: &mut impl FrameSink,
    ) -> Result<(), Fault> {
        let hello = match self.handshake {
            HandshakeState::Complete { hello, .. } => hello,
            HandshakeState::Pending { .. } => self.handle_hello(&inbound, now, sink)?,
        };
        let Some(seq) = inbound.seq.filter(|seq| seq.0 > 0) else {
            if let Body::Invalid(fault) = inbound.body {
                self.queue_control((*fault).into());
            }
            return Ok(());
        };
        if let Some(ack) = inbound.ack {
            if ack > self.sent {
                let message = format!("`ack` is {ack}, but the newest frame sent is {}", self.sent);
                return Err(Fault::new(ErrorCode::SeqViolation, message).with_related_id(&inbound.id));
            }
            self.probe.on_ack(ack);
        }
        if let Some(fault) = inbound.credit_channel.and_then(|channel| self.policy.check_sender(channel)) {
            inbound.credit_channel = None;
            inbound.reject(fault);
        }
        match self.reorder_buffer.classify_seq(seq, &inbound.id, hello) {
            SeqClass::InOrder if self.can_accept(&inbound, seq, sink) => {
                self.accept_frame(seq, inbound, now, sink);
                self.drain_reorder_buffer(now, sink);
            }
            SeqClass::InOrder => {
                self.stalled_since.get_or_insert(now);
                self.reorder_buffer.buffer_frame(seq, Some(inbound), now);
            }
            SeqClass::OutOfOrder => self.buffer_frame(seq, inbound, now, sink),
            SeqClass::Duplicate => {}
            SeqClass::Conflicting => {
                let message = format!("seq {seq} was already used by a frame with another id");
                self.queue_control(Fault::new(ErrorCode::SeqViolation, message).with_related_id(&inbound.id).into());
            }
            SeqClass::OutsideWindow if self.policy.is_gateway() => {
                let message = format!("seq {seq} is too far ahead of {}, the last in order", self.received());
                return Err(Fault::new(ErrorCode::SeqViolation, message).with_related_id(&inbound.id));
            }
            SeqClass::OutsideWindow => {
                self.reorder_buffer.record_seq(seq, now);
                // The request will be resent, but handling it twice avoids a deadlock between two gaps.
                if let Body::Control(request @ Control::Replay(..)) = inbound.body {
                    self.handle_control(seq, request, &inbound.id, sink);
                }
            }
        }
        Ok(())
    }

    fn handle_hello(
        &mut self,
        inbound: &InboundFrame<'_>,
        now: Timestamp,
        sink: &impl FrameSink,
    ) -> Result<Seq, Fault> {
        let (seq, hello) = validate_handshake(inbound)?;
        if let Some(last_rx) = hello.last_rx {
            validate_resume(last_rx, sink.oldest_retained(), self.sent)?;
            // The peer cannot have missed a `HAI` that was sent on this socket.
            self.retransmit_ranges.add(last_rx.next(), self.probe.own_hello().map_or(self.sent, Seq::previous));
        }
        self.handshake = HandshakeState::Complete {
            hello: seq,
            accepts: hello.accepts,
            binary_frames: hello.binary_frames,
            extensions: hello.extensions,
        };
        self.send_window = SendWindow::new(hello.credit);
        self.reorder_buffer.expect_resend(seq, now);
        Ok(seq)
    }

    fn buffer_frame(&mut self, seq: Seq, inbound: InboundFrame<'_>, now: Timestamp, sink: &mut impl FrameSink) {
        if !self.reorder_buffer.has_capacity(&inbound, &self.policy) {
            return self.reorder_buffer.record_seq(seq, now);
        }
        match inbound.body {
            // These are handled out of order, or two peers that both lost frames would deadlock.
            Body::Control(control @ (Control::Ping(_) | Control::Replay(..) | Control::Error(_))) => {
                self.handle_control(seq, control, &inbound.id, sink);
                self.reorder_buffer.buffer_frame(seq, None, now);
            }
            _ => self.reorder_buffer.buffer_frame(seq, Some(inbound), now),
        }
    }

    /// Accepts the buffered frames that are now in order.
    fn drain_reorder_buffer(&mut self, now: Timestamp, sink: &mut impl FrameSink) {
        while let Some((seq, buffered)) = self.reorder_buffer.peek() {
            if buffered.is_some_and(|inbound| !self.can_accept(inbound, seq, sink)) {
                self.stalled_since.get_or_insert(now);
                return;
            }
            self.stalled_since = None;
            match self.reorder_buffer.pop() {
                Some(inbound) => self.accept_frame(seq, inbound, now, sink),
                None => self.reorder_buffer.advance_to(seq, "", now),
            }
        }
    }

    fn can_accept(&self, inbound: &InboundFrame<'_>, seq: Seq, sink: &impl FrameSink) -> bool {
        inbound
            .credit_channel
            .is_none_or(|channel| self.receive_window.can_accept(channel, self.is_stale(seq), &self.policy, sink))
    }

    /// Frames numbered before this socket's `HAI` cost nothing, and their grants and pauses have no effect.
    fn is_stale(&self, seq: Seq) -> bool {
        matches!(self.handshake, HandshakeState::Complete { hello, .. } if seq < hello)
    }

    fn accept_frame(&mut self, seq: Seq, inbound: InboundFrame<'_>, now: Timestamp, sink: &mut impl FrameSink) {
        self.reorder_buffer.advance_to(seq, &inbound.id, now);
        let cost = Credit::frame(inbound.size);
        if let Some(channel) = inbound.credit_channel {
            self.receive_window.charge(
                channel,
                if self.is_stale(seq) { Credit::default() } else { cost },
                &self.policy,
            );
            let streaming = matches!(&inbound.body, Body::Data(frame) if is_streamed(frame.kind));
            self.acks.require_ack(seq, !streaming && self.policy.is_gateway(), now);
        }
        match inbound.body {
            Body::Data(frame) => {
                self.delivered = seq;
                sink.deliver(seq, frame, cost);
            }
            Body::Control(control) => self.handle_control(seq, control, &inbound.id, sink),
            Body::Invalid(fault) => self.queue_control((*fault).into()),
        }
    }

    fn handle_control(&mut self, seq: Seq, control: Control, id: &str, sink: &mut impl FrameSink) {
        match control {
            Control::Ping(payload) => self.queue_control(Control::Pong(payload)),
            Control::Error(fault) => sink.handle_error(*fault),
            Control::Replay(from, _) if from < sink.oldest_retained() => {
                let oldest = sink.oldest_retained();
                let fault = Fault::new(
                    ErrorCode::ReplayTooOld,
                    format!("`from_seq` is {from}, but the oldest retained frame is {oldest}"),
                );
                self.queue_control(Fault { oldest_seq: Some(oldest), ..fault.with_related_id(id) }.into());
            }
            Control::Replay(from, to) => self.retransmit_ranges.add(from, to.map_or(self.sent, |to| to.min(self.sent))),
            // If this socket's `HAI` was lost, a retransmitted older one was accepted instead, with that socket's
            // pauses.
            Control::Hello(_) if !self.policy.is_gateway() && !self.is_stale(seq) => self.send_window.resume_all(),
            Control::HistoryEnd if self.policy.is_gateway() => {
                let fault = Fault::new(ErrorCode::UnsupportedType, "only the gateway sends HISTORY_END");
                self.queue_control(fault.with_related_id(id).into());
            }
            Control::HistoryEnd => sink.handle_history_end(),
            Control::Hello(_) | Control::Pong(_) => {}
            _ if self.is_stale(seq) => {}
            Control::Grant(channel, credit) => self.send_window.grant(channel, credit),
            Control::Pause(channel) => self.send_window.set_paused(channel, true),
            Control::Resume(channel) => self.send_window.set_paused(channel, false),
        }
    }

    /// An estimate of the memory of the frames that are behind a gap, and of the queued control frames.
    pub fn buffered_bytes(&self) -> usize {
        self.reorder_buffer.buffered_bytes() + self.control_queue.len() * MAX_CONTROL_BYTES
    }

    /// Queues `control`, to be sent after the data frames received so far have been applied.
    pub fn queue_control(&mut self, control: Control) {
        self.control_queue.push_back((self.delivered, control));
    }

    /// Rejects the already delivered frame `seq`. The error is sent before the responses to later frames.
    pub fn reject_delivered(&mut self, seq: Seq, fault: Fault) {
        let at = self.control_queue.partition_point(|(after, _)| *after < seq);
        self.control_queue.insert(at, (seq.previous(), fault.into()));
    }

    /// Accepts any stalled frame that now fits its quota, and enforces the timeouts.
    pub fn advance(&mut self, now: Timestamp, sink: &mut impl FrameSink) -> Result<(), Fault> {
        if matches!(self.handshake, HandshakeState::Pending { deadline } if now >= deadline) {
            return Err(Fault::new(
                ErrorCode::ProtocolViolation,
                format!("no HAI was received within {} s", HANDSHAKE_TIMEOUT.as_secs()),
            ));
        }
        self.drain_reorder_buffer(now, sink);
        if self.stall_deadline().is_some_and(|deadline| now >= deadline)
            && let Some((_, Some(inbound))) = self.reorder_buffer.peek()
        {
            let channel = inbound.credit_channel.unwrap_or(Channel::SYSTEM);
            let message = format!(
                "a frame was sent on {channel} without credit, and its quota stayed full for {STALL_TIMEOUT:?}"
            );
            return Err(Fault::new(ErrorCode::FlowControlViolation, message).with_related_id(&inbound.id));
        }
        self.reorder_buffer.check_progress(now)
    }

    /// Postpones the handshake and gap timeouts, and repeated replay requests, because the socket was still receiving
    /// one large message at `at`. The awaited frame is that message, or is queued behind it.
    pub fn record_slow_input(&mut self, at: Timestamp) {
        if let HandshakeState::Pending { deadline } = &mut self.handshake {
            *deadline = (*deadline).max(at + HANDSHAKE_TIMEOUT);
        }
        self.reorder_buffer.record_progress(at);
    }

    fn stall_deadline(&self) -> Option<Timestamp> {
        self.stalled_since.filter(|_| self.policy.enforces_credit()).map(|since| since + STALL_TIMEOUT)
    }

    /// The next control frame to send. `applied` is the newest delivered frame that has been applied.
    pub fn poll_control(&mut self, now: Timestamp, applied: Seq, sink: &impl FrameSink) -> Option<Control> {
        if let Some((_, control)) = self.control_queue.pop_front_if(|(after, _)| *after <= applied) {
            return Some(control);
        }
        let HandshakeState::Complete { accepts, .. } = self.handshake else { return None };
        // The protocol has the gateway request only the first gap.
        let request = self.reorder_buffer.poll_request(now);
        if let Some((from, to)) =
            request.or_else(|| (!self.policy.is_gateway()).then(|| self.reorder_buffer.poll_later_request())?)
        {
            return Some(Control::Replay(from, Some(to)));
        }
        let ack_is_due = self.acks.is_due(now);
        let grant = self.receive_window.poll_grant(ack_is_due, sink);
        if let Some((channel, credit)) = grant.or(ack_is_due.then_some((Channel::SYSTEM, Credit::default()))) {
            if accepts.contains(Kind::FlowUpdate) {
                return Some(Control::Grant(channel, credit));
            }
            self.acks.on_frame_sent(now);
        }
        if self.can_warn()
            && let Some(fault) = self.send_window.poll_warning(now)
        {
            return Some(fault.into());
        }
        self.probe.poll_probe(now, !self.policy.is_gateway()).then(|| Control::Ping("{}".into()))
    }

    /// While there is a gap, the grant that seems to be missing may be behind it.
    fn can_warn(&self) -> bool {
        self.policy.is_gateway() && self.reorder_buffer.deadline().is_none()
    }

    /// Whether a new data frame may be sent on `channel` now.
    pub fn can_send(&mut self, channel: Channel, now: Timestamp) -> bool {
        self.is_handshake_complete() && self.send_window.can_send(channel, now)
    }

    /// The `seq` and `ack` for the next frame. Follow with [`sent_data`](Self::on_data_sent) or
    /// [`sent_control`](Self::on_control_sent).
    pub fn next_seq_and_ack(&self) -> (Seq, Seq) {
        (self.sent.next(), self.acks.stored())
    }

    /// Records a new data frame, whose `size` is its audio bytes or else its encoded length. Returns whether `channel`
    /// has credit left.
    pub fn on_data_sent(&mut self, channel: Channel, size: usize, now: Timestamp) -> bool {
        self.on_unmetered_sent(now);
        self.send_window.charge(channel, Credit::frame(size))
    }

    /// Records a new frame that costs no credit and must not be lost.
    pub fn on_unmetered_sent(&mut self, now: Timestamp) {
        self.sent = self.sent.next();
        self.acks.on_frame_sent(now);
        self.probe.arm(self.sent, now);
    }

    /// Records a new control frame.
    pub fn on_control_sent(&mut self, control: &Control, now: Timestamp) {
        self.sent = self.sent.next();
        self.acks.on_frame_sent(now);
        match control {
            Control::Hello(_) => self.probe.on_hello_sent(self.sent),
            Control::Ping(_) | Control::Pong(_) | Control::Replay(..) => {}
            Control::Grant(_, credit) if *credit == Credit::default() => {}
            _ => self.probe.arm(self.sent, now),
        }
    }

    /// The first range of frames to retransmit. They are sent before any new data frame.
    pub fn next_replay(&self) -> Option<(Seq, Seq)> {
        self.retransmit_ranges.first()
    }

    /// Records that the frames of [`next_replay`](Self::next_replay) were sent, up to `seq`.
    pub fn on_replayed(&mut self, seq: Seq, now: Timestamp) {
        self.retransmit_ranges.remove_through(seq);
        self.probe.arm(seq, now);
    }

    /// Raises this end's `ack`: every frame up to `seq` is stored.
    pub fn set_stored(&mut self, seq: Seq) {
        self.acks.set_stored(seq);
    }

    /// Whether an `ack` is due and waits only for storage. The owner should request a sync, and call again.
    pub fn awaits_storage(&self, now: Timestamp) -> bool {
        self.acks.awaits_storage(now)
    }

    /// When [`advance`](Self::advance) and [`poll_control`](Self::poll_control) next have something to do.
    pub fn deadline(&self) -> Option<Timestamp> {
        self.deadlines().min()
    }

    /// As [`deadline`](Self::deadline), for an owner that cannot act on those that have passed.
    pub fn deadline_after(&self, now: Timestamp) -> Option<Timestamp> {
        self.deadlines().filter(|deadline| *deadline > now).min()
    }

    fn deadlines(&self) -> impl Iterator<Item = Timestamp> {
        let gateway = self.policy.is_gateway();
        let deadlines = match self.handshake {
            HandshakeState::Pending { deadline } => [Some(deadline), None, None, None, None],
            HandshakeState::Complete { .. } => [
                self.reorder_buffer.deadline(),
                self.acks.deadline(),
                self.stall_deadline(),
                self.send_window.deadline().filter(|_| self.can_warn()),
                self.probe.deadline(!gateway),
            ],
        };
        deadlines.into_iter().flatten()
    }

    /// Whether the owner should stop reading the socket for now.
    pub fn is_stalled(&self) -> bool {
        self.stalled_since.is_some() || self.control_queue.len() >= MAX_QUEUED_CONTROL_FRAMES
    }

    /// Empties the control queue and returns its errors. Call it before closing the socket.
    pub fn take_errors(&mut self) -> Vec<Control> {
        self.control_queue
            .drain(..)
            .map(|(_, control)| control)
            .filter(|control| control.kind() == Kind::Error)
            .collect()
    }

    /// The newest frame, at most `applied`, up to which every rejection has been sent.
    pub fn rejections_sent_through(&self, applied: Seq) -> Seq {
        self.control_queue.front().map_or(applied, |(after, _)| applied.min(*after))
    }

    /// Whether the peer's `HAI` has been received.
    pub fn is_handshake_complete(&self) -> bool {
        matches!(self.handshake, HandshakeState::Complete { .. })
    }

    /// The frame types that the peer accepts.
    pub fn accepts(&self) -> FrameTypeSet {
        match self.handshake {
            HandshakeState::Complete { accepts, .. } => accepts,
            HandshakeState::Pending { .. } => FrameTypeSet::ALL,
        }
    }

    /// The extensions in the peer's `HAI`, once that has been received.
    pub fn peer_extensions(&self) -> Option<ExtensionSet> {
        if let HandshakeState::Complete { extensions, .. } = self.handshake { Some(extensions) } else { None }
    }

    /// Whether the peer accepts audio as binary messages.
    pub fn binary_frames(&self) -> bool {
        matches!(self.handshake, HandshakeState::Complete { binary_frames: true, .. })
    }

    /// The newest frame received in order.
    pub fn received(&self) -> Seq {
        self.reorder_buffer.received()
    }

    /// The newest frame sent.
    pub fn sent(&self) -> Seq {
        self.sent
    }

    /// The newest frame that the peer has acknowledged.
    pub fn acknowledged(&self) -> Seq {
        self.probe.peer_ack()
    }

    /// An upper bound on the sent frames that the peer may be buffering behind a gap.
    pub fn in_flight(&self) -> u64 {
        self.sent.distance_from(self.acknowledged()).min(self.send_window.outstanding_frames())
    }
}

/// More frames usually follow these, so their `ack` can wait and cover several.
fn is_streamed(kind: Kind) -> bool {
    matches!(kind, Kind::MessageStart | Kind::MessagePart | Kind::AudioChunk | Kind::Event)
}
