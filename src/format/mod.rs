//! The stored formats of a conversation's batches, snapshots and blobs.
//!
//! [`v2`] is the current format. [`v1`] only converts format 1 to it.

mod error;
mod ids;
pub mod v1;
pub mod v2;

pub use error::DecodeError;
pub use ids::{BlobId, BlobKind, LookupKey, NodeId, Offset, RequestId, SessionEpoch, SessionNumber};
