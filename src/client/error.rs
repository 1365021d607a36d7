//! Why a send failed, or why a session stopped.

use crate::wire::Fault;
use reqwest::StatusCode;
use rustls::CertificateError::{BadSignature, UnknownIssuer, UnsupportedSignatureAlgorithmForPublicKeyContext};

/// Why a send failed, or why a session stopped.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The URL or the CA file cannot be used.
    #[error("{0}")]
    Options(String),
    /// The token function failed, or returned an invalid token.
    #[error("cannot get a token: {0}")]
    Token(String),
    /// No socket could be opened.
    #[error("cannot reach the gateway: {0}")]
    Unreachable(String),
    /// The socket was lost.
    #[error("the connection was lost: {0}")]
    Disconnected(String),
    /// The gateway refused the connection, a request or a frame.
    #[error("the gateway refused: {0}")]
    Refused(Box<Fault>),
    /// The token has expired, and there is no token function to renew it.
    #[error("the token has expired")]
    TokenExpired,
    /// The token function returned a token with another `sub`. Queued sends and unread events were dropped.
    #[error("the token's `sub` has changed")]
    SubjectChanged,
    /// The session was resumed on a newer socket.
    #[error("the session was resumed on another socket")]
    Replaced,
    /// The session has ended: its conversation was deleted or has expired, or is no longer assigned to this worker.
    #[error("the session has ended: {}", .0.message)]
    Ended(Box<Fault>),
    /// The session was lost with audio in flight. History has no audio, so its delivery is unknown.
    #[error("the session was lost, and this audio may not have arrived")]
    AudioLost,
    /// A frame is over a size limit.
    #[error("a frame is too large: {0}")]
    TooLarge(String),
    /// An HTTP response does not conform to the REST API.
    #[error("invalid response from the gateway: {0}")]
    BadResponse(String),
    /// The client or worker was closed or dropped.
    #[error("the connection was closed")]
    Closed,
}

impl Error {
    /// Whether another attempt can succeed.
    pub(super) fn is_retryable(&self) -> bool {
        matches!(self, Self::Unreachable(_) | Self::Disconnected(_) | Self::Token(_))
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self::Refused(Box::new(fault))
    }
}

/// Whether a request that failed with `status` can succeed unchanged later.
pub(super) fn is_transient_status(status: StatusCode) -> bool {
    status.is_server_error() && status != StatusCode::INSUFFICIENT_STORAGE
        || matches!(status, StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_EARLY | StatusCode::TOO_MANY_REQUESTS)
}

/// The message of the innermost cause, which is the actionable one.
pub(crate) fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    // The source of an I/O error is not the error that it wraps, but that one's source.
    let causes = std::iter::successors(Some(error), |error| match error.downcast_ref::<std::io::Error>() {
        Some(wrapper) => wrapper.get_ref().map(|inner| inner as _),
        None => error.source(),
    });
    let root = causes.last().unwrap_or(error);
    match root.downcast_ref() {
        // The last two come from a trusted authority that has the issuer's name and another key.
        Some(rustls::Error::InvalidCertificate(
            UnknownIssuer | BadSignature | UnsupportedSignatureAlgorithmForPublicKeyContext { .. },
        )) => "its certificate is from no trusted authority; a private one needs its CA certificate".into(),
        _ => root.to_string(),
    }
}
