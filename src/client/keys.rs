//! Compact keys for the ids that a client must remember.

use crate::wire::{Frame, Kind};

/// A 64-bit key for `id`.
pub(super) fn hash_id(id: &str) -> u64 {
    xxhash_rust::xxh3::xxh3_64(id.as_bytes())
}

/// The key of the message of `frame`, or else of the frame. A run has one key for its start and one for its terminal
/// frame, whoever sent them.
pub(super) fn frame_key(frame: &Frame<'_>) -> u64 {
    let run = || hash_id(frame.run_id.as_deref().unwrap_or(&frame.id));
    match frame.kind {
        Kind::MessageStart | Kind::MessagePart | Kind::MessageEnd | Kind::AudioChunk => hash_id(&frame.topic()),
        Kind::RunStarted => run().wrapping_add(1),
        Kind::RunFinished | Kind::RunError => run().wrapping_add(2),
        _ => hash_id(&frame.id).wrapping_add(3),
    }
}
