//! The hashes that represent ids in indexes. They are stored, so they must not change.

use crate::wire::EncodedFrame;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

pub(super) fn hash_id(id: &str) -> u64 {
    xxh3_64(id.as_bytes())
}

/// The [`hash_id`] of a frame's topic.
pub(super) fn hash_topic(frame: &EncodedFrame<'_>) -> u64 {
    xxh3_64(&frame.topic_bytes())
}

/// A session id is unique only within its `subject`.
pub(super) fn hash_session(subject: &str, id: &str) -> u64 {
    xxh3_64_with_seed(id.as_bytes(), hash_id(subject))
}
