//! Decides when a conversation's snapshot and new blobs are saved.

use crate::conversation::{BlobId, Conversation};
use crate::store::{Checkpoint, Position};
use crate::wire::Timestamp;
use std::collections::HashSet;
use std::time::Duration;

/// New blobs are saved once they are this many times the snapshot's size, which bounds the cost of rewriting it.
/// The snapshot includes the tail, so that is usually just after a seal.
const BLOB_TO_SNAPSHOT_RATIO: usize = 12;
/// The ratio once `SLOW_STREAM_INTERVAL` has passed since the last checkpoint. Slow streams can be numerous, so the
/// memory of their unsaved blobs matters more.
const SLOW_STREAM_RATIO: usize = 2;
const SLOW_STREAM_INTERVAL: Duration = Duration::from_secs(1);
/// Batches count too, beyond this size, since frames that are dropped or rejected fill the store's log and no blob.
const MAX_UNSEALED_BATCH_BYTES: usize = 8 << 20;
const RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Checkpointer {
    /// The last batch that must be saved before this node closes the conversation.
    required_position: Position,
    saved_position: Position,
    /// The size of the last snapshot, without the log's tail.
    snapshot_size: usize,
    /// The size of the batches that were applied since the last checkpoint started.
    batch_bytes: usize,
    started_at: Timestamp,
    is_requested: bool,
    state: State,
}

#[derive(Default)]
enum State {
    #[default]
    Idle,
    /// The counts are the prefix of the conversation's pending blob writes that the checkpoint includes.
    Saving {
        position: Position,
        put_count: u32,
        delete_count: u32,
    },
    Failed {
        retry_at: Timestamp,
    },
}

impl Checkpointer {
    /// For a conversation restored from the snapshot at `position`.
    pub fn restored(position: Position, snapshot_size: usize, conversation: &Conversation) -> Self {
        let snapshot_size = snapshot_size.saturating_sub(conversation.log().tail().size());
        Self { saved_position: position, snapshot_size, ..Self::default() }
    }

    /// Keeps the conversation open until a checkpoint covers `position`.
    pub fn require(&mut self, position: Position) {
        self.required_position = position;
    }

    pub fn record_batch(&mut self, size: usize) {
        self.batch_bytes += size;
    }

    /// Makes the next checkpoint due, whatever the size of the new blobs.
    pub fn request(&mut self) {
        self.is_requested = true;
    }

    pub fn is_idle(&self) -> bool {
        self.required_position <= self.saved_position && !matches!(self.state, State::Saving { .. })
    }

    pub fn deadline(&self) -> Option<Timestamp> {
        if let State::Failed { retry_at } = self.state { Some(retry_at) } else { None }
    }

    /// Returns a checkpoint of `conversation` at `position`, if one is due.
    pub fn poll_checkpoint(
        &mut self,
        conversation: &mut Conversation,
        position: Position,
        now: Timestamp,
    ) -> Option<Box<Checkpoint>> {
        match self.state {
            State::Idle => {}
            State::Failed { retry_at } if retry_at <= now => {}
            State::Failed { .. } | State::Saving { .. } => return None,
        }
        let tail_size = conversation.log().tail().size();
        let writes = conversation.pending_writes();
        let is_slow = self.started_at + SLOW_STREAM_INTERVAL <= now;
        let ratio = if is_slow { SLOW_STREAM_RATIO } else { BLOB_TO_SNAPSHOT_RATIO };
        let blob_bytes: usize = writes.puts.iter().map(|(_, bytes)| bytes.len()).sum();
        let new_bytes = blob_bytes.max(self.batch_bytes.saturating_sub(MAX_UNSEALED_BATCH_BYTES));
        if !self.is_requested && new_bytes <= ratio * (self.snapshot_size + tail_size) {
            return None;
        }
        let (put_count, deletes) = (writes.puts.len() as u32, writes.deletes.clone());
        // A deletion on a full store must not need space for the blobs that it deletes.
        let deleted: HashSet<&BlobId> = deletes.iter().collect();
        let puts = writes.puts.iter().filter(|(id, _)| !deleted.contains(id)).cloned().collect();
        let snapshot = conversation.snapshot();
        self.state = State::Saving { position, put_count, delete_count: deletes.len() as u32 };
        (self.is_requested, self.batch_bytes, self.started_at) = (false, 0, now);
        self.snapshot_size = snapshot.len().saturating_sub(tail_size);
        Some(Box::new(Checkpoint { position, snapshot, puts, deletes, expires_at: conversation.expires_at() }))
    }

    pub fn handle_result(&mut self, is_saved: bool, conversation: &mut Conversation, now: Timestamp) {
        let State::Saving { position, put_count, delete_count } = self.state else { return };
        if is_saved {
            (self.state, self.saved_position) = (State::Idle, position);
            let writes = conversation.pending_writes();
            writes.puts = writes.puts.split_off(put_count as usize);
            writes.deletes = writes.deletes.split_off(delete_count as usize);
        } else {
            (self.state, self.is_requested) = (State::Failed { retry_at: now + RETRY_DELAY }, true);
        }
    }
}
