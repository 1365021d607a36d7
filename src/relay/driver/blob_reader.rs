//! Reads a conversation's blobs, and decodes large ones off the runtime's threads.

use crate::conversation::{BlobId, DecodeError};
use crate::store::{Key, Store, StoreError};

/// The blobs to read, each with its bytes if this node has them unsaved.
pub(super) type BlobRequests = Vec<(BlobId, Option<Vec<u8>>)>;

/// Reads the blobs that `plan` requests, and returns them in that order with the rest of its result. A blob may expire
/// during the read, so `plan` can be called more than once.
pub(super) async fn read_blobs<T>(
    store: &dyn Store,
    key: Key,
    mut plan: impl FnMut() -> (BlobRequests, T),
) -> Result<(Vec<Vec<u8>>, T), StoreError> {
    let find_missing = |blobs: &BlobRequests| -> Vec<BlobId> {
        blobs.iter().filter(|(_, bytes)| bytes.is_none()).map(|(id, _)| *id).collect()
    };
    let mut missing_id = None;
    loop {
        let (mut blobs, planned) = plan();
        if let Some(id) = missing_id.filter(|missing| blobs.iter().any(|(id, _)| id == missing)) {
            return Err(StoreError::Corrupt(format!("blob {id:?} of conversation {key} is missing")));
        }
        let saved_ids = find_missing(&blobs);
        if !saved_ids.is_empty() {
            let saved = store.read_blobs(key, saved_ids).await?;
            blobs.iter_mut().filter(|(_, bytes)| bytes.is_none()).zip(saved).for_each(|(blob, bytes)| blob.1 = bytes);
        }
        missing_id = find_missing(&blobs).first().copied();
        if missing_id.is_none() {
            return Ok((blobs.into_iter().filter_map(|(_, bytes)| bytes).collect(), planned));
        }
        store.catch_up(key).await?;
    }
}

/// Joining a long conversation's text takes too long for a thread that also serves sockets.
pub(super) async fn run_blocking<T: Send + 'static>(
    decode: impl FnOnce() -> Result<T, DecodeError> + Send + 'static,
) -> Result<T, StoreError> {
    Ok(tokio::task::spawn_blocking(decode).await.map_err(|error| StoreError::Unavailable(error.to_string()))??)
}
