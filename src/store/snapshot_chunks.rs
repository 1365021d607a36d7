//! Splits a large snapshot into chunks, so that a checkpoint writes only those that have changed.
//!
//! The boundaries depend on the content, so bytes that are inserted in one place leave every other chunk as it was.
//! In place of such a snapshot a backend stores a *manifest*: a zero byte, then the hash of each chunk.

use super::error::StoreError;
use super::key::Key;
use fastcdc::v2020::FastCDC;
use sha2::{Digest, Sha256};
use std::borrow::Cow;

/// A snapshot up to this size is stored whole.
const MAX_INLINE_BYTES: usize = 64 << 10;
const MIN_CHUNK_BYTES: usize = 1 << 10;
const AVERAGE_CHUNK_BYTES: usize = 4 << 10;
const MAX_CHUNK_BYTES: usize = 12 << 10;
const MANIFEST_MARKER: u8 = 0;

pub(super) type ChunkHash = [u8; 16];

pub(super) struct SplitSnapshot<'a> {
    /// The manifest, or the snapshot itself if it has no chunks.
    pub root: Cow<'a, [u8]>,
    pub chunks: Vec<(ChunkHash, &'a [u8])>,
}

pub(super) fn split_snapshot(snapshot: &[u8]) -> SplitSnapshot<'_> {
    if snapshot.len() <= MAX_INLINE_BYTES && snapshot.first() != Some(&MANIFEST_MARKER) {
        return SplitSnapshot { root: snapshot.into(), chunks: Vec::new() };
    }
    let chunks: Vec<(ChunkHash, &[u8])> = FastCDC::new(snapshot, MIN_CHUNK_BYTES, AVERAGE_CHUNK_BYTES, MAX_CHUNK_BYTES)
        .map(|chunk| &snapshot[chunk.offset..][..chunk.length])
        .map(|bytes| (hash_chunk(bytes), bytes))
        .collect();
    let manifest = [MANIFEST_MARKER].into_iter().chain(chunks.iter().flat_map(|(hash, _)| *hash));
    SplitSnapshot { root: manifest.collect(), chunks }
}

/// The chunks that `root` lists, in order.
pub(super) fn list_chunks(root: &[u8]) -> &[ChunkHash] {
    root.strip_prefix(&[MANIFEST_MARKER]).map_or(&[], |hashes| hashes.as_chunks().0)
}

/// Rebuilds the snapshot of conversation `key`. `read_chunk` is called for each of [`list_chunks`], in order.
pub(super) fn join_snapshot(
    key: Key,
    root: Vec<u8>,
    mut read_chunk: impl FnMut(&ChunkHash) -> Result<Option<Vec<u8>>, StoreError>,
) -> Result<Vec<u8>, StoreError> {
    let hashes = list_chunks(&root);
    if hashes.is_empty() {
        return Ok(root);
    }
    let mut snapshot = Vec::with_capacity(hashes.len() * AVERAGE_CHUNK_BYTES);
    for hash in hashes {
        let corrupt = || StoreError::Corrupt(format!("a snapshot chunk of conversation {key} is missing or changed"));
        snapshot.extend(read_chunk(hash)?.filter(|bytes| hash_chunk(bytes) == *hash).ok_or_else(corrupt)?);
    }
    Ok(snapshot)
}

/// Cryptographic, since a snapshot has users' text, and a collision would replace one chunk with another.
fn hash_chunk(bytes: &[u8]) -> ChunkHash {
    let hash = Sha256::digest(bytes);
    std::array::from_fn(|index| hash[index])
}
