//! The data of a shared store that holds one conversation. The harness adds its latency and its failures.

use crate::conversation::BlobId;
use crate::store::{Checkpoint, Position, StoredConversation};
use crate::wire::Timestamp;
use std::time::Duration;

#[derive(Default)]
pub struct FakeStore {
    /// Every batch ever appended. The batch at index `n` has position `n + 1`.
    batches: Vec<Vec<u8>>,
    snapshot: Option<(Position, Vec<u8>)>,
    blobs: Vec<(BlobId, Vec<u8>)>,
    pub synced_position: Position,
    /// The longest that an operation takes. With zero, an append returns its position at once.
    pub max_latency: Duration,
    pub unavailable_until: Timestamp,
    /// The probability that saving a checkpoint or reading blobs fails.
    pub failure_probability: f64,
}

impl FakeStore {
    pub fn last_position(&self) -> Position {
        Position(self.batches.len() as u64)
    }

    pub fn append(&mut self, batch: Vec<u8>) -> Position {
        self.batches.push(batch);
        self.last_position()
    }

    /// The batches after position `after`, up to and including `last`.
    pub fn read_batches(&self, after: Position, last: Position) -> Vec<(Position, Vec<u8>)> {
        (after.0..last.0).map(|index| (Position(index + 1), self.batches[index as usize].clone())).collect()
    }

    pub fn open(&self) -> StoredConversation {
        let after = self.snapshot.as_ref().map_or(Position(0), |(position, _)| *position);
        StoredConversation { snapshot: self.snapshot.clone(), batches: self.read_batches(after, self.last_position()) }
    }

    pub fn save_checkpoint(&mut self, checkpoint: Checkpoint) {
        if self.snapshot.as_ref().is_none_or(|(position, _)| *position <= checkpoint.position) {
            self.snapshot = Some((checkpoint.position, checkpoint.snapshot));
            self.blobs.extend(checkpoint.puts.into_iter().map(|(id, bytes)| (id, bytes.to_vec())));
            self.blobs.retain(|(id, _)| !checkpoint.deletes.contains(id));
        }
    }

    pub fn read_blob(&self, blob_id: BlobId) -> Option<Vec<u8>> {
        self.blobs.iter().find(|(id, _)| *id == blob_id).map(|(_, bytes)| bytes.clone())
    }
}
