//! What the backends' migrations from format 1 share.

use super::key::Key;
use super::summary::{ConversationSummary, owner_key};
use crate::conversation::{BlobId, Conversation};
use crate::format::v1::{self, ConvertedConversation};
use std::time::{Duration, Instant};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

/// Converts a snapshot and the batches after it. Returns `None`, and logs the cause, if they do not decode.
pub(super) fn convert_conversation<'a>(
    key: Key,
    snapshot: Option<&[u8]>,
    batches: impl IntoIterator<Item = &'a [u8]>,
) -> Option<ConvertedConversation> {
    v1::convert_conversation(snapshot, batches).inspect_err(|error| log_corrupt_conversation(key, error)).ok()
}

/// Adds the preview, which format 1 lacks, to the snapshot. `read_old_blob` returns a stored blob of format 1.
pub(super) fn add_preview(converted: &mut ConvertedConversation, read_old_blob: impl Fn(BlobId) -> Option<Vec<u8>>) {
    let Ok(mut conversation) = Conversation::restore(&converted.snapshot) else { return };
    conversation.restore_preview(|id| {
        let new_blob = converted.new_blobs.iter().find(|(new_id, _)| *new_id == id).map(|(_, blob)| blob.clone());
        new_blob.or_else(|| v1::convert_blob(id, &read_old_blob(id)?).ok())
    });
    converted.snapshot = conversation.snapshot();
}

/// Returns the owner and the summary of `converted`, unless it has been erased.
pub(super) fn build_summary(converted: &ConvertedConversation) -> Option<(Key, ConversationSummary)> {
    let conversation = Conversation::restore(&converted.snapshot).ok()?;
    Some((owner_key(conversation.metadata()?), ConversationSummary::from_conversation(&conversation)?))
}

pub(super) fn log_corrupt_conversation(key: Key, error: &dyn std::error::Error) {
    tracing::warn!(conversation = %key, %error, "a corrupt conversation is not converted; it stays until it expires");
}

/// Returns `None` for a missing or corrupt `blob`. It is left out, so that only the reads that need it fail.
pub(super) fn convert_blob(key: Key, id: BlobId, blob: Option<&[u8]>) -> Option<Vec<u8>> {
    let converted = blob.and_then(|blob| v1::convert_blob(id, blob).ok());
    if converted.is_none() {
        tracing::warn!(conversation = %key, blob = id.0, "a missing or corrupt blob is not converted");
    }
    converted
}

/// Logs a migration's start, its progress once per [`PROGRESS_INTERVAL`], and its end.
pub(super) struct MigrationProgress {
    total: usize,
    done: usize,
    logged_at: Instant,
}

impl MigrationProgress {
    pub fn start(total: usize) -> Self {
        tracing::info!(total, "migrating conversations from format 1 to format 2");
        Self { total, done: 0, logged_at: Instant::now() }
    }

    pub fn advance(&mut self, conversation_count: usize) {
        self.done += conversation_count;
        if self.logged_at.elapsed() >= PROGRESS_INTERVAL {
            tracing::info!(done = self.done, total = self.total, "migrating conversations");
            self.logged_at = Instant::now();
        }
    }

    pub fn finish(self) {
        tracing::info!(total = self.total, "the migration to format 2 is complete");
    }
}
