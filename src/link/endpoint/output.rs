//! The values that an endpoint returns to its owner.

use super::SendId;
use crate::wire::{Fault, Frame, Hello, Seq};

/// An event for the owner of an [`Endpoint`](super::Endpoint).
#[derive(Clone, Debug)]
pub enum Event {
    /// The peer's `HAI` on the current socket.
    HandshakeComplete(Box<Hello>),
    /// The next data frame.
    Frame(Seq, Frame<'static>),
    /// The gateway's `HISTORY_END`: the following frames are live.
    HistoryEnd,
    /// An `ERROR` from the peer.
    Error(Fault),
    /// The peer has stored the frame with this id.
    Acked(SendId),
    /// The frame with this id will never be delivered. See
    /// [`Endpoint::mark_largest_oversized`](super::Endpoint::mark_largest_oversized).
    Discarded(SendId),
}

/// One frame for the socket: a text message, then perhaps a binary one.
#[derive(Clone, Debug)]
pub struct Transmit {
    /// The envelope.
    pub text: String,
    /// The audio, which must be the next message.
    pub audio: Option<Vec<u8>>,
}

/// A data frame that the peer never acknowledged.
#[derive(Debug)]
pub struct UnackedFrame {
    /// What [`Endpoint::send`](super::Endpoint::send) returned for it.
    pub send_id: SendId,
    /// The frame.
    pub frame: Frame<'static>,
    /// Whether it was sent, and so may have been received.
    pub was_sent: bool,
}
