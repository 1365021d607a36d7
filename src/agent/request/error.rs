//! Why a request cannot be rebuilt.

use crate::wire::{ErrorCode, Fault};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum RebuildError {
    #[error("the run has no stored request")]
    NotFound,
    /// The client recovers from this one by sending its whole list.
    #[error("the request's `base` is not stored, or its chain copies too much; send the request with no `base`")]
    BaseUnavailable,
    #[error("the request message is invalid: {0}")]
    Invalid(String),
    #[error("the request exceeds the limit of {0}")]
    TooLarge(&'static str),
}

impl From<serde_json::Error> for RebuildError {
    fn from(error: serde_json::Error) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl From<RebuildError> for Fault {
    fn from(error: RebuildError) -> Self {
        let message = error.to_string();
        match error {
            RebuildError::NotFound | RebuildError::BaseUnavailable => Self::custom("BASE_UNAVAILABLE", message),
            RebuildError::Invalid(_) => Self::new(ErrorCode::ProtocolViolation, message),
            RebuildError::TooLarge(_) => Self::new(ErrorCode::LimitExceeded, message),
        }
    }
}
