//! Writes to the archive in steps that fit the free disk space.
//!
//! A transaction needs space in the write-ahead log for every page that it changes, including each page that a deletion
//! overwrites with zeros. So on a nearly full disk, one large transaction could free nothing.

use super::archive::{Archive, truncate_wal};
use super::reserve::{DiskReserve, disk_full_error};
use super::schema::PAGE_BYTES;
use crate::conversation::BlobId;
use crate::store::contract::Checkpoint;
use crate::store::error::StoreError;
use crate::store::key::Key;
use rusqlite::{OptionalExtension, params};

/// The index pages and other bookkeeping that a small transaction changes.
const TRANSACTION_OVERHEAD: u64 = 16 * PAGE_BYTES;
/// The size of a deleted blob is not known without a query. Few are larger than this.
const LARGE_BLOB_BYTES: u64 = 1 << 20;
/// Covers the write-ahead log of earlier transactions, and what the journal writes meanwhile.
const SPACE_MARGIN: u64 = 32 << 20;

/// Whether `checkpoints` can safely share one transaction.
pub(super) fn fits_one_transaction<'a>(
    reserve: &DiskReserve,
    checkpoints: impl Iterator<Item = &'a Checkpoint>,
) -> bool {
    let estimate_size =
        |checkpoint: &Checkpoint| 2 * checkpoint.size() as u64 + checkpoint.deletes.len() as u64 * LARGE_BLOB_BYTES;
    !reserve.is_full() && reserve.can_grow_by(checkpoints.map(estimate_size).sum::<u64>() + SPACE_MARGIN)
}

/// Deletes the blobs that `checkpoint` deletes, and checks that there is space for the rest of it. The journal must
/// have synced the batches that it covers, so that after a crash their replay drops the references to those blobs.
pub(super) fn prepare_checkpoint(
    archive: &Archive,
    reserve: &DiskReserve,
    key: Key,
    checkpoint: &Checkpoint,
) -> Result<(), StoreError> {
    if !checkpoint.deletes.is_empty() && archive.read_saved_position(key)? <= checkpoint.position {
        delete_blobs(archive, reserve, key, &checkpoint.deletes)?;
        release_free_pages(archive, reserve)?;
    }
    // One with no new blobs only replaces a snapshot, as that of a deletion or an expiry does.
    if checkpoint.puts.is_empty() {
        reserve.make_available(TRANSACTION_OVERHEAD);
    } else if !reserve.can_grow_by(2 * checkpoint.size() as u64) {
        return Err(disk_full_error());
    }
    Ok(())
}

fn delete_blobs(archive: &Archive, reserve: &DiskReserve, key: Key, ids: &[BlobId]) -> Result<(), StoreError> {
    let mut query = archive.connection().prepare_cached("SELECT length(bytes) FROM blobs WHERE key = ? AND id = ?")?;
    for id in ids {
        let values = params![key.0, id.0 as i64];
        let Some(size) = query.query_row(values, |row| row.get::<_, i64>(0)).optional()? else { continue };
        let required = size as u64 + TRANSACTION_OVERHEAD;
        if !reserve.can_grow_by(required) {
            truncate_wal(archive.connection())?;
            reserve.make_available(required);
        }
        archive.execute("DELETE FROM blobs WHERE key = ? AND id = ?", values)?;
    }
    Ok(())
}

/// Shrinks the archive's file by its free pages, and makes every commit durable.
pub(super) fn release_free_pages(archive: &Archive, reserve: &DiskReserve) -> Result<(), StoreError> {
    let connection = archive.connection();
    if !reserve.can_grow_by(SPACE_MARGIN) {
        truncate_wal(connection)?;
    }
    loop {
        let free_count = connection.pragma_query_value(None, "freelist_count", |row| row.get::<_, i64>(0))? as u64;
        // Releasing a page moves another, and changes the pages that refer to it.
        let step_count = (reserve.read_available_bytes() / (4 * PAGE_BYTES)).clamp(1, i32::MAX as u64);
        let mut vacuum = connection.prepare(&format!("PRAGMA incremental_vacuum({step_count})"))?;
        vacuum.query_map([], |_| Ok(()))?.collect::<Result<(), _>>()?;
        truncate_wal(connection)?;
        if free_count <= step_count {
            return Ok(());
        }
    }
}
