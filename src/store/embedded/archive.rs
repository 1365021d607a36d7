//! The queries on conversations and index entries. Except for `read_snapshot`, the read queries also work on an archive of format 1.

use super::item::IndexEntries;
use super::schema;
use crate::conversation::BlobId;
use crate::store::contract::{Checkpoint, Position};
use crate::store::error::StoreError;
use crate::store::key::Key;
use crate::store::snapshot_chunks::{ChunkHash, SplitSnapshot, join_snapshot, split_snapshot};
use crate::wire::Timestamp;
use rusqlite::{Connection, OpenFlags, OptionalExtension, params};
use std::collections::HashSet;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

pub(super) const ARCHIVE_FILE: &str = "archive.sqlite";
/// A due conversation that is not opened becomes due again after this delay.
const DUE_RETRY_DELAY: Duration = Duration::from_mins(1);
const DUE_BATCH_SIZE: i64 = 512;

pub(super) struct Archive(Connection);

impl Archive {
    /// Opens or creates the archive for writing. Whatever the last process had open becomes due.
    pub fn open_writer(path: &Path) -> Result<Self, StoreError> {
        // SQLite gives its side files the mode of this one.
        File::options().append(true).create(true).mode(0o600).open(path).map_err(StoreError::unavailable)?;
        let connection = Connection::open(path)?;
        schema::prepare_schema(&connection, path)?;
        connection.execute("UPDATE conversations SET due = 0 WHERE due IS NULL", [])?;
        Ok(Self(connection))
    }

    pub fn open_reader(path: &Path) -> Result<Self, StoreError> {
        let connection =
            Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
        connection.execute_batch("PRAGMA cache_size = -512")?;
        Ok(Self(connection))
    }

    pub fn connection(&self) -> &Connection {
        &self.0
    }

    pub fn read_newest_position(&self) -> Result<Position, StoreError> {
        Ok(Position(self.0.query_row("SELECT newest FROM journal", [], |row| row.get::<_, i64>(0))? as u64))
    }

    pub fn read_first_segment_number(&self) -> Result<u64, StoreError> {
        Ok(self.0.query_row("SELECT first_segment FROM journal", [], |row| row.get::<_, i64>(0))? as u64)
    }

    pub fn read_saved_position(&self, key: Key) -> Result<Position, StoreError> {
        let mut query = self.0.prepare_cached("SELECT position FROM conversations WHERE key = ?")?;
        Ok(Position(query.query_row([key.0], |row| row.get::<_, i64>(0)).optional()?.unwrap_or(0) as u64))
    }

    pub fn read_snapshot(&self, key: Key) -> Result<Option<(Position, Vec<u8>)>, StoreError> {
        self.with_transaction(|| {
            let Some((position, root)) = self.read_snapshot_root(key)? else { return Ok(None) };
            let mut query = self.0.prepare_cached("SELECT bytes FROM snapshot_chunks WHERE key = ? AND hash = ?")?;
            let snapshot = join_snapshot(key, root, |hash| {
                Ok(query.query_row([key.0, *hash], |row| row.get::<_, Vec<u8>>(0)).optional()?)
            })?;
            Ok(Some((position, snapshot)))
        })
    }

    /// Reads the snapshot, or if it is split into chunks, its manifest.
    pub fn read_snapshot_root(&self, key: Key) -> Result<Option<(Position, Vec<u8>)>, StoreError> {
        let mut query = self.0.prepare_cached(
            "SELECT position, checksum, snapshot FROM conversations WHERE key = ? AND snapshot IS NOT NULL",
        )?;
        let row = query.query_row([key.0], |row| Ok((row.get::<_, i64>(0)? as u64, row.get(1)?, row.get(2)?)));
        let verify =
            |(position, checksum, bytes)| Ok((Position(position), verify_row(key, position, checksum, bytes)?));
        row.optional()?.map(verify).transpose()
    }

    pub fn read_blobs(&self, key: Key, ids: &[BlobId]) -> Result<Vec<Option<Vec<u8>>>, StoreError> {
        self.with_transaction(|| ids.iter().map(|id| self.read_blob(key, *id)).collect())
    }

    pub fn read_blob(&self, key: Key, id: BlobId) -> Result<Option<Vec<u8>>, StoreError> {
        let mut query = self.0.prepare_cached("SELECT checksum, bytes FROM blobs WHERE key = ? AND id = ?")?;
        let row = query.query_row(params![key.0, id.0 as i64], |row| Ok((row.get(0)?, row.get(1)?))).optional()?;
        let decompress = |compressed: Vec<u8>| {
            lz4_flex::block::decompress_size_prepended(&compressed).map_err(|error| {
                StoreError::Corrupt(format!("blob {} of conversation {key} does not decompress: {error}", id.0))
            })
        };
        row.map(|(checksum, bytes)| verify_row(key, id.0, checksum, bytes).and_then(decompress)).transpose()
    }

    pub fn read_index_entry(&self, lookup_key: Key) -> Result<Option<Key>, StoreError> {
        let mut query = self.0.prepare_cached("SELECT key FROM names WHERE name = ?")?;
        Ok(query.query_row([lookup_key.0], |row| row.get(0)).optional()?.map(Key))
    }

    pub fn with_transaction<T>(&self, work: impl FnOnce() -> Result<T, StoreError>) -> Result<T, StoreError> {
        let transaction = self.0.unchecked_transaction()?;
        let result = work()?;
        transaction.commit()?;
        Ok(result)
    }

    /// Returns the number of rows changed.
    pub fn execute(&self, statement: &str, values: impl rusqlite::Params) -> Result<usize, StoreError> {
        Ok(self.0.prepare_cached(statement)?.execute(values)?)
    }

    pub fn save_checkpoint(&self, key: Key, checkpoint: &Checkpoint) -> Result<(), StoreError> {
        let Checkpoint { position, snapshot, puts, deletes, expires_at } = checkpoint;
        let upsert =
            "INSERT INTO conversations (key, position, expires, checksum, snapshot) VALUES (?1, ?2, ?3, ?4, ?5)
                      ON CONFLICT DO UPDATE
                      SET position = ?2, due = NULL, expires = ?3, is_quarantined = 0, checksum = ?4, snapshot = ?5
                      WHERE position <= ?2";
        let SplitSnapshot { root, chunks } = split_snapshot(snapshot);
        let (checksum, root) = (compute_checksum(key, position.0, &root), &*root);
        if self.execute(upsert, params![key.0, position.0 as i64, to_sql_time(*expires_at), checksum, root])? == 0 {
            return Ok(());
        }
        self.replace_snapshot_chunks(key, &chunks)?;
        for (id, bytes) in puts {
            self.put_blob(key, *id, bytes)?;
        }
        for id in deletes {
            self.execute("DELETE FROM blobs WHERE key = ? AND id = ?", params![key.0, id.0 as i64])?;
        }
        self.advance_position(*position)
    }

    /// Writes only the `chunks` that are not stored yet, and deletes every other chunk of `key`.
    fn replace_snapshot_chunks(&self, key: Key, chunks: &[(ChunkHash, &[u8])]) -> Result<(), StoreError> {
        let mut query = self.0.prepare_cached("SELECT hash FROM snapshot_chunks WHERE key = ?")?;
        let mut stored: HashSet<ChunkHash> = query.query_map([key.0], |row| row.get(0))?.collect::<Result<_, _>>()?;
        let required: HashSet<ChunkHash> = chunks.iter().map(|(hash, _)| *hash).collect();
        for hash in stored.difference(&required) {
            self.execute("DELETE FROM snapshot_chunks WHERE key = ? AND hash = ?", [key.0, *hash])?;
        }
        for (hash, bytes) in chunks.iter().filter(|(hash, _)| stored.insert(*hash)) {
            self.execute("INSERT INTO snapshot_chunks VALUES (?, ?, ?)", params![key.0, hash, bytes])?;
        }
        Ok(())
    }

    pub fn put_blob(&self, key: Key, id: BlobId, bytes: &[u8]) -> Result<(), StoreError> {
        // Entries repeat their ids, and each byte saved here is one that SQLite would write twice.
        let compressed = lz4_flex::block::compress_prepend_size(bytes);
        let values = params![key.0, id.0 as i64, compute_checksum(key, id.0, &compressed), compressed];
        self.execute("INSERT OR REPLACE INTO blobs (key, id, checksum, bytes) VALUES (?, ?, ?, ?)", values).map(drop)
    }

    /// Records that the journal has reached `position`.
    pub fn advance_position(&self, position: Position) -> Result<(), StoreError> {
        self.execute("UPDATE journal SET newest = ?1 WHERE newest < ?1", [position.0 as i64]).map(drop)
    }

    pub fn set_due(&self, key: Key, due: Option<Timestamp>) -> Result<(), StoreError> {
        let statement = "UPDATE conversations SET due = ?2 WHERE key = ?1 AND due IS NOT ?2";
        self.execute(statement, params![key.0, due.map_or(-1, to_sql_time)]).map(drop)
    }

    /// Covers the batches of `key` up to `position` without their contents, so that the journal can drop them. The
    /// snapshot then fails its checksum: alone, it would look like a complete conversation.
    pub fn abandon_batches(&self, key: Key, position: Position) -> Result<(), StoreError> {
        let upsert = "INSERT INTO conversations (key, position, snapshot) VALUES (?1, ?2, x'') ON CONFLICT DO UPDATE
                      SET position = ?2, checksum = NULL, snapshot = coalesce(snapshot, x'') WHERE position < ?2";
        self.execute(upsert, params![key.0, position.0 as i64])?;
        self.advance_position(position)
    }

    /// Makes a corrupt conversation due at its expiry, and returns that time. Returns `None` if it is discarded already.
    pub fn quarantine(&self, key: Key, default_expires_at: Timestamp) -> Result<Option<Timestamp>, StoreError> {
        let mut query = self.0.prepare_cached(
            "UPDATE conversations SET is_quarantined = 1, expires = coalesce(expires, ?2), due = coalesce(expires, ?2)
             WHERE key = ?1 AND snapshot IS NOT NULL RETURNING CAST(expires AS INTEGER)",
        )?;
        let expires_at = query.query_row(params![key.0, to_sql_time(default_expires_at)], |row| row.get::<_, i64>(0));
        Ok(expires_at.optional()?.map(|expires_at| Timestamp(expires_at.max(0) as u64)))
    }

    /// Erases a quarantined conversation. Returns false, with nothing changed, if it has a snapshot and is not quarantined.
    pub fn discard(&self, key: Key) -> Result<bool, StoreError> {
        let statement = "UPDATE conversations SET due = -1, expires = NULL, is_quarantined = 0, snapshot = NULL
                         WHERE key = ? AND is_quarantined";
        if self.execute(statement, [key.0])? > 0 {
            self.replace_snapshot_chunks(key, &[])?;
            return self.execute("DELETE FROM blobs WHERE key = ?", [key.0]).map(|_| true);
        }
        let mut query = self.0.prepare_cached("SELECT 1 FROM conversations WHERE key = ? AND snapshot IS NOT NULL")?;
        Ok(!query.exists([key.0])?)
    }

    pub fn take_due(&self, now: Timestamp) -> Result<Vec<Key>, StoreError> {
        let mut query = self.0.prepare_cached(
            "UPDATE conversations SET due = ?2
             WHERE key IN (SELECT key FROM conversations WHERE due BETWEEN 0 AND ?1 ORDER BY due LIMIT ?3) RETURNING key",
        )?;
        let values = [to_sql_time(now), to_sql_time(now + DUE_RETRY_DELAY), DUE_BATCH_SIZE];
        Ok(query.query_map(values, |row| row.get(0).map(Key))?.collect::<Result<_, _>>()?)
    }

    pub fn put_index_entry(&self, lookup_key: Key, key: Key, expires_at: Timestamp) -> Result<(), StoreError> {
        let values = params![lookup_key.0, key.0, to_sql_time(expires_at)];
        self.execute("INSERT OR REPLACE INTO names (name, key, until) VALUES (?, ?, ?)", values).map(drop)
    }

    /// Saves the `entries` that the journal holds up to `position`.
    pub fn save_index_entries(&self, position: Position, entries: &IndexEntries) -> Result<(), StoreError> {
        for (lookup_key, (key, expires_at)) in entries {
            self.put_index_entry(*lookup_key, *key, *expires_at)?;
        }
        self.advance_position(position)
    }

    /// Lists the empty conversations that have no batch after `reclaimed`.
    pub fn list_erased(&self, reclaimed: Position) -> Result<Vec<Key>, StoreError> {
        let mut query = self.0.prepare_cached("SELECT key FROM conversations WHERE due < 0 AND position <= ?")?;
        let keys = query.query_map([reclaimed.0 as i64], |row| row.get(0).map(Key))?;
        Ok(keys.collect::<Result<_, _>>()?)
    }

    pub fn remove_conversation(&self, key: Key) -> Result<(), StoreError> {
        self.replace_snapshot_chunks(key, &[])?;
        self.execute("DELETE FROM blobs WHERE key = ?", [key.0])?;
        self.execute("DELETE FROM conversations WHERE key = ?", [key.0]).map(drop)
    }

    /// Returns whether any entry had expired.
    pub fn expire_index_entries(&self, now: Timestamp) -> Result<bool, StoreError> {
        Ok(self.execute("DELETE FROM names WHERE until < ?", [to_sql_time(now)])? > 0)
    }
}

/// Moves the write-ahead log into the database file, and empties it.
pub(super) fn truncate_wal(connection: &Connection) -> Result<(), StoreError> {
    match connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0))? {
        0_i64 => Ok(()),
        _ => Err(StoreError::Unavailable("another process is reading the archive".into())),
    }
}

pub(super) fn to_sql_time(time: Timestamp) -> i64 {
    i64::try_from(time.0).unwrap_or(i64::MAX)
}

/// Covers `key` and the row's position or blob id too, so that one row's bytes fail as another's.
fn compute_checksum(key: Key, number: u64, bytes: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    [key.0.as_slice(), &number.to_le_bytes(), bytes].into_iter().for_each(|part| hasher.update(part));
    hasher.finalize()
}

fn verify_row(key: Key, number: u64, checksum: Option<u32>, bytes: Vec<u8>) -> Result<Vec<u8>, StoreError> {
    if checksum == Some(compute_checksum(key, number, &bytes)) {
        Ok(bytes)
    } else {
        Err(StoreError::Corrupt(format!("a row of conversation {key} in the archive fails its checksum")))
    }
}
