//! The state machine of a client's or a worker's end of a session.

use super::buffers::{EndpointBuffers, SentFrame};
use super::output::{Event, Transmit, UnackedFrame};
use super::send_queue::{SendId, SendQueue};
use crate::link::{FrameSink, Link, Policy};
use crate::wire::{
    Body, Capabilities, Channel, Control, Credit, ErrorCode, ExtensionSet, Fault, Frame, Hello, InboundFrame, Timestamp,
};
use crate::wire::{Seq, SessionHeader, json};
use std::sync::Arc;

/// The gateway closes a socket on a frame 1,000 ahead of a gap. The remainder is reserved for control frames.
const MAX_IN_FLIGHT: u64 = 900;
/// After a loss, credit does not measure what is buffered behind a gap, and more sent frames are replay requests.
const MAX_UNACKNOWLEDGED_AFTER_LOSS: u64 = 600;
/// Each `REPLAY_REQUEST` counts for this many new frames. While more than two count, the link is treated as lossy.
const LOSS_WINDOW_FRAMES: u32 = 1000;
const MAX_TRACKED_LOSSES: u32 = 8;

/// A client's or a worker's end of a session. It outlives sockets.
///
/// Call [`open`](Self::open) and [`disconnect`](Self::disconnect) for each socket. After any call, and at the
/// [`deadline`](Self::deadline), drain [`poll_transmit`](Self::poll_transmit). Credit is returned to the peer as
/// [`poll_event`](Self::poll_event) yields frames.
#[derive(Debug)]
pub struct Endpoint {
    session: String,
    escaped_session: String,
    seed: u64,
    policy: Arc<Policy>,
    extensions: ExtensionSet,
    link: Option<Link>,
    socket: SocketState,
    queue: SendQueue,
    paused: Vec<Channel>,
    buffers: EndpointBuffers,
    /// The sum of the remaining loss windows, in frames.
    recent_loss: u32,
    /// The second copy of the frame that was just sent.
    duplicate: Option<Transmit>,
    /// The frame that is assumed to have caused a close with code 1009.
    oversized_seq: Option<Seq>,
    /// The highest seq seen on this socket.
    highest_seen: Seq,
    /// A `(seq, ack)` pair: `ack` is applied once frames up to `seq` have been received in order.
    deferred_ack: Option<(Seq, Seq)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum SocketState {
    Absent,
    HelloPending,
    Open,
}

impl Endpoint {
    /// A new session. At most `quota` is queued for [`poll_event`](Self::poll_event) on each channel.
    pub fn new(session: String, quota: Option<Credit>) -> Self {
        Self {
            escaped_session: json::escape(&session).into_owned(),
            session,
            seed: rand::random(),
            policy: Arc::new(Policy::Peer { quota }),
            extensions: ExtensionSet::NONE,
            link: None,
            socket: SocketState::Absent,
            queue: SendQueue::default(),
            paused: Vec::new(),
            buffers: EndpointBuffers::default(),
            recent_loss: 0,
            duplicate: None,
            oversized_seq: None,
            highest_seen: Seq(0),
            deferred_ack: None,
        }
    }

    /// Requests `extensions` in each `HAI`.
    #[must_use]
    pub fn with_extensions(self, extensions: ExtensionSet) -> Self {
        Self { extensions, ..self }
    }

    /// The session's id.
    pub fn session(&self) -> &str {
        &self.session
    }

    /// Starts on a new socket, with a `HAI` that resumes the session if it had one before.
    pub fn open(&mut self, now: Timestamp) {
        let mut link = match self.link.take() {
            Some(link) => link.for_next_socket(now),
            None => Link::new(self.policy.clone(), Seq(0), Seq(0), now),
        };
        link.set_stored(link.received());
        self.paused.iter().for_each(|channel| link.queue_control(Control::Pause(*channel)));
        (self.link, self.socket, self.duplicate) = (Some(link), SocketState::HelloPending, None);
        (self.highest_seen, self.deferred_ack) = (Seq(0), None);
    }

    /// Records that the socket has closed.
    pub fn disconnect(&mut self) {
        (self.socket, self.duplicate) = (SocketState::Absent, None);
    }

    /// Whether both ends have sent `HAI` on the current socket.
    pub fn is_connected(&self) -> bool {
        self.socket == SocketState::Open && self.link.as_ref().is_some_and(Link::is_handshake_complete)
    }

    /// Handles a frame from the socket. After an `Err`, drop the socket. The session can resume on the next one, unless
    /// the error is `RESUME_FAILED` or another rejection of the handshake.
    pub fn receive(&mut self, mut inbound: InboundFrame<'_>, now: Timestamp) -> Result<(), Fault> {
        let Some(link) = self.link.as_mut().filter(|_| self.socket != SocketState::Absent) else { return Ok(()) };
        if !link.is_handshake_complete() {
            match &inbound.body {
                // An earlier socket's `HAI`, retransmitted with the current `ack`. This socket's own is lost or late.
                Body::Control(Control::Hello(hello)) if hello.last_rx.is_some() && inbound.ack > hello.last_rx => {
                    return Ok(());
                }
                Body::Control(Control::Hello(hello)) => {
                    self.buffers.push_event(Event::HandshakeComplete(hello.clone()));
                    self.buffers.peer_received = hello.last_rx.unwrap_or_default();
                    if let Some(oversized_seq) =
                        self.oversized_seq.take().filter(|oversized_seq| *oversized_seq > self.buffers.peer_received)
                    {
                        self.buffers.discard_oversized(oversized_seq, &mut self.queue, now);
                    }
                }
                // The rejection of a handshake belongs to no session, so it must not consume a seq.
                Body::Control(Control::Error(fault)) => return Err((**fault).clone()),
                // It overtook the `HAI`, and will be requested.
                _ => return Ok(()),
            }
        }
        if inbound.session != self.session {
            inbound.reject(Fault::new(ErrorCode::ProtocolViolation, "the frame is for another session"));
        }
        if let Body::Control(Control::Replay(from, _)) = &mut inbound.body {
            // A late request can name frames that its sender has since acknowledged. That is no error.
            *from = self.buffers.oldest_retained().max(*from);
            self.recent_loss = (self.recent_loss + LOSS_WINDOW_FRAMES).min(MAX_TRACKED_LOSSES * LOSS_WINDOW_FRAMES);
        }
        self.highest_seen = self.highest_seen.max(inbound.seq.unwrap_or_default());
        link.receive(inbound, now, &mut self.buffers)?;
        // Retained frames may have filled a gap.
        link.advance(now, &mut self.buffers)?;
        link.set_stored(link.received());
        let acknowledged = link.acknowledged();
        while let Some((_, to)) = link.next_replay().filter(|(from, _)| *from <= acknowledged) {
            link.on_replayed(to.min(acknowledged), now);
        }
        // An `ack` also covers rejected frames, and the rejection may be among the frames that are still missing.
        let latest = (self.highest_seen, acknowledged);
        for (after, ack) in self.deferred_ack.take().into_iter().chain([latest]) {
            if after > link.received() {
                self.deferred_ack = Some((after, ack));
                break;
            }
            self.buffers.acknowledge_through(ack);
        }
        Ok(())
    }

    /// The scaled size of the largest unacknowledged data frame, if there is one.
    pub fn largest_unacked_size(&self) -> Option<usize> {
        self.buffers.largest_unacked().map(|(size, _)| size)
    }

    /// Call this after a close with code 1009, which identifies no frame. Unless the next `HAI` shows that the largest
    /// unacknowledged frame was received, a `PING` replaces it and it is [discarded](Event::Discarded). So is the rest
    /// of its message, because text with a gap must never appear complete.
    pub fn mark_largest_oversized(&mut self) {
        self.oversized_seq = self.buffers.largest_unacked().map(|(_, seq)| seq);
    }

    /// See [`Link::record_slow_input`].
    pub fn record_slow_input(&mut self, at: Timestamp) {
        self.link.iter_mut().for_each(|link| link.record_slow_input(at));
    }

    /// Queues a data frame. [`Event::Acked`] follows when the peer has acknowledged it.
    pub fn send(&mut self, frame: Frame<'static>) -> SendId {
        self.queue.push(frame)
    }

    /// Sends a control frame on the current socket, if there is one.
    pub fn send_control(&mut self, control: Control) {
        if let Some(link) = &mut self.link {
            link.queue_control(control);
        }
    }

    /// Asks the peer to pause `channel`, on this socket and later ones, or to resume it.
    pub fn set_paused(&mut self, channel: Channel, is_paused: bool) {
        self.paused.retain(|paused| *paused != channel);
        self.paused.extend(is_paused.then_some(channel));
        self.send_control(if is_paused { Control::Pause(channel) } else { Control::Resume(channel) });
    }

    /// The next frame for the socket. An `Err` is as in [`receive`](Self::receive).
    ///
    /// On a lossy link each frame is sent twice, because a gateway repairs only one gap per round trip, and discards
    /// its reorder buffer at a disconnect.
    pub fn poll_transmit(&mut self, now: Timestamp) -> Result<Option<Transmit>, Fault> {
        if let Some(duplicate) = self.duplicate.take() {
            return Ok(Some(duplicate));
        }
        let should_duplicate = self.socket == SocketState::Open && self.recent_loss > 2 * LOSS_WINDOW_FRAMES;
        let Some(transmit) = self.next_transmit(now)? else { return Ok(None) };
        self.duplicate = should_duplicate.then(|| transmit.clone());
        Ok(Some(transmit))
    }

    fn next_transmit(&mut self, now: Timestamp) -> Result<Option<Transmit>, Fault> {
        let Some(link) = self.link.as_mut().filter(|_| self.socket != SocketState::Absent) else { return Ok(None) };
        link.advance(now, &mut self.buffers)?;
        let (seq, ack) = link.next_seq_and_ack();
        let (session, seed, binary) = (&*self.escaped_session, self.seed, link.binary_frames());
        let control = if self.socket == SocketState::HelloPending {
            self.socket = SocketState::Open;
            let flow_control = self.policy.initial_credit();
            let capabilities = Capabilities {
                binary_frames: true,
                flow_control,
                extensions: self.extensions,
                ..Capabilities::default()
            };
            Some(Control::Hello(Box::new(Hello::new(&capabilities, (seq > Seq(1)).then(|| link.received())))))
        } else if let Some((replay_seq, _)) = link.next_replay() {
            link.on_replayed(replay_seq, now);
            let sent = &self.buffers.unacknowledged[replay_seq.distance_from(self.buffers.oldest_retained()) as usize];
            return Ok(Some(sent.encode(SessionHeader { session, seq: replay_seq, ack }, seed, binary)));
        } else {
            link.poll_control(now, link.received(), &self.buffers)
        };
        let is_full = link.in_flight() >= MAX_IN_FLIGHT
            || self.recent_loss > 0 && link.sent().distance_from(link.acknowledged()) >= MAX_UNACKNOWLEDGED_AFTER_LOSS;
        let sent = match control {
            Some(control) => SentFrame::Control(now, control),
            None if is_full => return Ok(None),
            None => {
                let Some((send_id, mut frame)) = self.queue.pop(|channel| link.can_send(channel, now)) else {
                    return Ok(None);
                };
                if frame.ts == Timestamp::default() {
                    frame.ts = now;
                }
                SentFrame::Data(send_id, frame)
            }
        };
        let transmit = sent.encode(SessionHeader { session, seq, ack }, seed, binary);
        match &sent {
            SentFrame::Control(_, control) => link.on_control_sent(control, now),
            SentFrame::Data(_, frame) => {
                let size = frame.audio.as_ref().map_or(transmit.text.len(), |audio| audio.bytes.len());
                link.on_data_sent(frame.channel, size, now);
            }
        }
        self.buffers.unacknowledged.push_back(sent);
        self.recent_loss = self.recent_loss.saturating_sub(1);
        Ok(Some(transmit))
    }

    /// The next event for the owner.
    pub fn poll_event(&mut self) -> Option<Event> {
        let (event, cost) = self.take_event()?;
        if let Event::Frame(_, frame) = &event {
            self.release(frame.channel, cost);
        }
        Some(event)
    }

    /// As [`poll_event`](Self::poll_event), but a frame counts as unconsumed until its cost is
    /// [released](Self::release). This lets an owner process acknowledgements while the application lags.
    pub fn take_event(&mut self) -> Option<(Event, Credit)> {
        self.buffers.events.pop_front()
    }

    /// Returns to the peer the `cost` of a frame from [`take_event`](Self::take_event).
    pub fn release(&mut self, channel: Channel, cost: Credit) {
        *self.buffers.unconsumed_mut(channel) -= cost;
    }

    /// When [`poll_transmit`](Self::poll_transmit) must be called next, absent other input.
    pub fn deadline(&self) -> Option<Timestamp> {
        self.link.as_ref().filter(|_| self.socket != SocketState::Absent)?.deadline()
    }

    /// The number of data frames that have never been sent.
    pub fn queued_count(&self) -> usize {
        self.queue.len()
    }

    /// Ends the session, and returns the data frames that the peer never acknowledged, in [`SendId`] order.
    pub fn into_unacked(self) -> Vec<UnackedFrame> {
        let sent = self.buffers.unacknowledged.into_iter().filter_map(|sent| match sent {
            SentFrame::Data(send_id, frame) => Some(UnackedFrame { send_id, frame, was_sent: true }),
            SentFrame::Control(..) => None,
        });
        let unsent = self.queue.into_frames().map(|(send_id, frame)| UnackedFrame { send_id, frame, was_sent: false });
        let mut frames: Vec<_> = sent.chain(unsent).collect();
        frames.sort_by_key(|unacked| unacked.send_id);
        frames
    }
}
