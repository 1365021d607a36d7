//! The interface between a connection and its sessions, and the reasons for which a socket ends.

use super::shared_session::{SessionError, SharedSession};
use super::{Error, Options};
use crate::wire::{CloseCode, ErrorCode, Fault, InboundFrame, Timestamp};
use std::sync::Arc;
use std::time::Duration;
use url::Url;

/// Routes a connection's frames to its sessions: one for a client, many for a worker.
pub(super) trait SessionHandler: Send + 'static {
    /// The size of the socket's read buffer. Each read zeroes it first, so only a busy socket needs a large one.
    const READ_BUFFER_BYTES: usize;
    /// Whether the gateway may send no frame on a socket that it has accepted.
    const MAY_HAVE_NO_SESSIONS: bool;

    fn url(&self, options: &Options) -> Url;
    /// Returns whether `inbound` proves that the gateway has accepted the socket.
    fn receive(&mut self, inbound: InboundFrame<'_>, now: Timestamp) -> Result<bool, Disconnect>;
    /// Handles the fatal `error` of `session`. `Ok` keeps the socket open.
    fn handle_session_error(
        &mut self,
        session: &Arc<SharedSession>,
        error: SessionError,
        now: Timestamp,
    ) -> Result<(), Disconnect>;
    fn sessions(&self) -> impl Iterator<Item = &Arc<SharedSession>>;
    fn on_accepted(&mut self) {}
    fn on_disconnect(&mut self, cause: &Error, delay: Duration);
    fn stop(&mut self, error: &Error);
}

/// Why a socket ended, and whether to reconnect.
pub(super) enum Disconnect {
    RetryImmediately(Error),
    /// The backoff is reset if the gateway had accepted this socket.
    RetryResetBackoff(Error),
    RetryKeepBackoff(Error),
    Stop(Error),
}

impl Disconnect {
    pub fn from_transport_error(cause: impl ToString) -> Self {
        Self::RetryResetBackoff(Error::Disconnected(cause.to_string()))
    }

    /// Classifies a fatal error that does not replace the session.
    pub fn from_fault(fault: Fault) -> Self {
        use ErrorCode::{FlowControlViolation, ProtocolViolation, ResumeFailed, SeqViolation, SessionEnded};
        if [SeqViolation, FlowControlViolation, ProtocolViolation, ResumeFailed].iter().any(|code| fault.is(*code)) {
            Self::RetryKeepBackoff(fault.into())
        } else if fault.is(SessionEnded) {
            Self::Stop(Error::Ended(Box::new(fault)))
        } else {
            Self::Stop(fault.into())
        }
    }

    pub fn from_close_frame(code: u16, reason: &str) -> Self {
        let has_code = |expected: CloseCode| code == expected as u16;
        if has_code(CloseCode::Refused) {
            let is_error_code =
                !reason.is_empty() && reason.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'_');
            let fault = is_error_code.then(|| Fault::custom(reason, "the socket was closed with code 1008"));
            Self::from_fault(fault.unwrap_or_else(|| Fault::new(ErrorCode::Unauthorized, reason)))
        } else if has_code(CloseCode::TooLarge) {
            Self::RetryResetBackoff(Error::TooLarge(reason.into()))
        } else if has_code(CloseCode::Replaced) {
            Self::Stop(Error::Replaced)
        } else if has_code(CloseCode::TokenExpired) {
            Self::RetryResetBackoff(Error::TokenExpired)
        } else if has_code(CloseCode::TryLater) {
            Self::RetryKeepBackoff(Error::Disconnected(reason.into()))
        } else if reason.is_empty() {
            Self::from_transport_error(format!("the gateway closed the socket with code {code}"))
        } else {
            Self::from_transport_error(reason)
        }
    }
}
