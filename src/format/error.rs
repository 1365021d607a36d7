//! Why stored bytes cannot be decoded.

/// Stored bytes that this gateway cannot decode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    /// The bytes are corrupt.
    #[error("a conversation's stored data cannot be decoded: {0}")]
    Malformed(&'static str),
    /// A newer gateway wrote the bytes. They are intact, and must not be discarded.
    #[error(
        "a conversation's stored data requires state-machine version {required}, but this gateway supports up to \
         version {supported}; upgrade this node"
    )]
    UnsupportedVersion {
        /// The version in the batch or snapshot.
        required: u32,
        /// The newest version that this gateway implements.
        supported: u32,
    },
}
