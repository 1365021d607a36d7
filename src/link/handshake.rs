//! The state and the validation of the `HAI` exchange.

use crate::wire::{Body, Control, ErrorCode, ExtensionSet, Fault, FrameTypeSet, Hello, InboundFrame, Seq, Timestamp};
use std::time::Duration;

/// How long the peer has to send its `HAI`.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug)]
pub(super) enum HandshakeState {
    Pending { deadline: Timestamp },
    Complete { hello: Seq, accepts: FrameTypeSet, binary_frames: bool, extensions: ExtensionSet },
}

/// Checks that a socket's first frame is a compatible `HAI`.
pub fn validate_handshake<'p>(inbound: &'p InboundFrame<'_>) -> Result<(Seq, &'p Hello), Fault> {
    match (&inbound.body, inbound.seq) {
        (Body::Control(Control::Hello(hello)), Some(seq)) if hello.compatible => Ok((seq, &**hello)),
        (Body::Control(Control::Hello(_)), _) => {
            Err(Fault::new(ErrorCode::VersionIncompatible, "`accept_major` lacks 1, the only supported major version"))
        }
        (Body::Invalid(fault), _) => Err(Fault::new(
            ErrorCode::ProtocolViolation,
            format!("the first frame must be a valid HAI: {}", fault.message),
        )),
        _ => Err(Fault::new(ErrorCode::ProtocolViolation, "the first frame must be HAI")),
    }
    .map_err(|fault| fault.with_related_id(&inbound.id))
}

/// Checks that everything after `last_rx` is among the frames from `oldest` to `newest`.
pub fn validate_resume(last_rx: Seq, oldest: Seq, newest: Seq) -> Result<(), Fault> {
    let cause = if last_rx > newest {
        format!("`last_rx_seq` is {last_rx}, but the newest recorded frame is {newest}")
    } else if last_rx.next() < oldest {
        format!("`last_rx_seq` is {last_rx}, but the oldest retained frame is {oldest}")
    } else {
        return Ok(());
    };
    Err(Fault::new(ErrorCode::ResumeFailed, cause))
}
