//! Converts one conversation. The functions are pure and deterministic, so a migration can repeat them.

use super::encode::{encode_entries, encode_sent_log_blob, encode_snapshot};
use super::types::{Conversation, decode_entries, decode_next};
use crate::format::{BlobId, BlobKind, DecodeError, LookupKey};
use crate::wire::Timestamp;
use std::collections::HashSet;

/// A conversation in format 2, except for the blobs that were already stored.
#[derive(Debug)]
pub struct ConvertedConversation {
    /// The snapshot, which covers every batch.
    pub snapshot: Vec<u8>,
    /// The stored blobs that it references. Each must pass through [`convert_blob`]; any other can be deleted.
    pub retained_blobs: Vec<BlobId>,
    /// The blobs that the batches sealed, in format 2.
    pub new_blobs: Vec<(BlobId, Vec<u8>)>,
    /// The index entries that the batches created.
    pub lookup_keys: Vec<LookupKey>,
    /// When those index entries expire.
    pub lookup_keys_expire_at: Timestamp,
    /// When a node must next open the conversation, or `None` if nothing of it needs to be stored.
    pub deadline: Option<Timestamp>,
    /// When its retention ends.
    pub expires_at: Timestamp,
}

/// Applies format-1 `batches` to a format-1 `snapshot`, and encodes the result in format 2.
pub fn convert_conversation<'a>(
    snapshot: Option<&[u8]>,
    batches: impl IntoIterator<Item = &'a [u8]>,
) -> Result<ConvertedConversation, DecodeError> {
    let mut state: Conversation =
        snapshot.map(|mut snapshot| decode_next(&mut snapshot)).transpose()?.unwrap_or_default();
    let first_new_block_id = state.log.next_block_id;
    decode_entries(&state.log.tail)?;
    // An empty batch only marks the position at which a corrupt conversation was discarded.
    batches.into_iter().filter(|batch| !batch.is_empty()).try_for_each(|batch| state.apply_batch(batch))?;
    let (retained_blobs, new_blob_ids): (Vec<BlobId>, Vec<BlobId>) =
        state.log.list_blobs().partition(|id| id.block_id() < first_new_block_id);
    let new_blob_ids: HashSet<BlobId> = new_blob_ids.into_iter().collect();
    let new_blobs = std::mem::take(&mut state.log.new_blobs).into_iter().filter(|(id, _)| new_blob_ids.contains(id));
    Ok(ConvertedConversation {
        snapshot: encode_snapshot(&state)?,
        retained_blobs,
        new_blobs: new_blobs.map(|(id, blob)| Ok((id, convert_blob(id, &blob)?))).collect::<Result<_, _>>()?,
        lookup_keys_expire_at: state.now + state.lookup_key_ttl(),
        deadline: state.first_deadline(),
        expires_at: state.last_frame_at + state.limits.retention,
        lookup_keys: state.lookup_keys,
    })
}

/// Converts a stored format-1 `blob` to format 2. Its `id` does not change.
pub fn convert_blob(id: BlobId, blob: &[u8]) -> Result<Vec<u8>, DecodeError> {
    if id.kind() == BlobKind::SentLog { encode_sent_log_blob(blob) } else { encode_entries(blob) }
}
