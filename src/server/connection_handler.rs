//! The interface between a transport and the sessions that one of its connections carries.

use super::limits::SubjectHash;
use crate::conversation::{Attach, NodeId, PeerHello};
use crate::link::validate_handshake;
use crate::relay::{OutboundQueue, SessionEvent};
use crate::wire::{Body, CloseCode, Control, ExtensionSet, Fault, InboundFrame, PeerRole, Timestamp, new_id};
use std::ops::ControlFlow;
use tokio::time::Instant;

/// The code and reason with which a connection is closed.
pub(super) struct Close {
    pub code: u16,
    pub reason: String,
}

impl Close {
    pub fn new(code: CloseCode, reason: impl Into<String>) -> Self {
        Self { code: code as u16, reason: reason.into() }
    }

    pub fn refused(reason: impl Into<String>) -> Self {
        Self::new(CloseCode::Refused, reason)
    }
}

/// Routes a connection's frames to its sessions: a client's one, or a worker's many. Each `now` is in process time.
pub(super) trait ConnectionHandler {
    /// Whether it accepts more frames now.
    fn is_ready(&self) -> bool;

    /// The subject whose share of the memory budget the connection uses. A worker has none.
    fn subject(&self) -> Option<SubjectHash> {
        None
    }

    /// Called before the connection is read, which leaves time to prefetch memory.
    fn prefetch(&self) {}

    fn handle_frame(&mut self, frame: InboundFrame<'_>, now: Timestamp);

    /// Stores and forwards the frames received since the last call.
    fn flush_received(&mut self, now: Timestamp);

    /// Bytes are arriving, but a large message is still incomplete.
    fn handle_slow_input(&mut self, now: Timestamp);

    fn handle_event(&mut self, event: SessionEvent, now: Timestamp) -> ControlFlow<Close>;

    /// When the peer's `HAI` must have arrived, until it has.
    fn handshake_deadline(&self) -> Option<Instant> {
        None
    }

    fn handle_handshake_timeout(&mut self) {}

    /// The connection is about to close, so no new session may be dispatched to it.
    fn handle_closing(&mut self) {}

    fn handle_closed(&mut self, now: Timestamp);
}

/// Builds the `Attach` command for a peer's first frame, which must be a valid and compatible `HAI`.
pub(super) fn build_attach(
    frame: &InboundFrame<'_>,
    role: PeerRole,
    subject: &str,
    claims: Option<Box<str>>,
    node: NodeId,
) -> Result<Attach, Fault> {
    let (seq, hello) = validate_handshake(frame)?;
    let extensions = hello.extensions.intersection(ExtensionSet::SUPPORTED);
    let (id, hello) = (
        (*frame.session).into(),
        Some(PeerHello { seq, id: (*frame.id).into(), last_rx: hello.last_rx, extensions, claims }),
    );
    Ok(Attach { node, role, subject: Some(subject.into()), id, hello, join: None })
}

/// Rejects a peer's first `frame` with `fault`.
pub(super) fn reject_handshake(queue: &OutboundQueue, frame: &InboundFrame<'_>, fault: Fault) {
    let last_rx = if let Body::Control(Control::Hello(hello)) = &frame.body { hello.last_rx } else { None };
    let session_id = if frame.session.is_empty() { new_id().into() } else { frame.session.clone() };
    queue.reject_handshake(&session_id, last_rx, fault);
}
