//! The error type of every store operation.

use crate::format::DecodeError;

/// Why a store operation failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    /// A retry may succeed: a write failed, or a connection was lost.
    #[error("the store is unavailable: {0}")]
    Unavailable(String),
    /// The write was refused for lack of space, and had no effect.
    #[error("the store is full: {0}")]
    Full(String),
    /// Stored data differs from what was written, or does not decode.
    #[error("stored data is corrupt: {0}")]
    Corrupt(String),
    /// The store cannot be used with its current configuration.
    #[error("{0}")]
    InvalidConfig(String),
}

impl StoreError {
    pub(super) fn unavailable(cause: impl std::fmt::Display) -> Self {
        Self::Unavailable(cause.to_string())
    }
}

impl From<DecodeError> for StoreError {
    fn from(error: DecodeError) -> Self {
        match error {
            DecodeError::Malformed(_) => Self::Corrupt(error.to_string()),
            // The data is intact, so it must not be quarantined, and an upgraded node can serve it.
            DecodeError::UnsupportedVersion { .. } => {
                tracing::error!(%error, "cannot read a conversation");
                Self::unavailable(error)
            }
        }
    }
}
