//! The archive's tables and settings.

use crate::store::contract::FORMAT_VERSION;
use crate::store::error::StoreError;
use rusqlite::{Connection, ErrorCode};
use std::path::Path;

/// The schema of format 2, as steps that are each applied once, in order. To add a table or a column, append a step.
///
/// In `conversations`:
/// - `due` is NULL while the conversation is open, and -1 once it is empty. An empty conversation's row stays until
///   the journal has none of its batches, which a restart would otherwise replay.
/// - `expires` is the end of its retention, and `is_quarantined` is set when it has failed to load.
/// - `snapshot` is NULL once it is discarded. `checksum` is NULL if the batches after `snapshot` were dropped.
/// - A large `snapshot` is a manifest of rows in `snapshot_chunks`.
///
/// In `journal`, segments numbered below `first_segment` are of format 1, and have been migrated.
const SCHEMA_STEPS: &[&str] = &["
    CREATE TABLE schema (step_count INTEGER NOT NULL);
    INSERT INTO schema VALUES (0);
    CREATE TABLE conversations (key BLOB PRIMARY KEY, position INTEGER NOT NULL, due INTEGER, expires INTEGER,
                                is_quarantined INTEGER NOT NULL DEFAULT 0, checksum INTEGER, snapshot BLOB);
    CREATE INDEX conversations_by_due ON conversations (due);
    CREATE TABLE blobs (key BLOB NOT NULL, id INTEGER NOT NULL, checksum INTEGER NOT NULL, bytes BLOB NOT NULL,
                        PRIMARY KEY (key, id));
    CREATE TABLE names (name BLOB PRIMARY KEY, key BLOB NOT NULL, until INTEGER NOT NULL) WITHOUT ROWID;
    CREATE INDEX names_by_expiry ON names (until);
    CREATE TABLE journal (newest INTEGER NOT NULL, first_segment INTEGER NOT NULL);
    INSERT INTO journal VALUES (0, 1);
", "
    CREATE TABLE snapshot_chunks (key BLOB NOT NULL, hash BLOB NOT NULL, bytes BLOB NOT NULL, PRIMARY KEY (key, hash));
    CREATE TABLE summaries (key BLOB PRIMARY KEY, owner BLOB NOT NULL, stored_bytes INTEGER NOT NULL,
                            active_at INTEGER NOT NULL, expires_at INTEGER NOT NULL, listing BLOB NOT NULL) WITHOUT ROWID;
    CREATE INDEX summaries_by_activity ON summaries (owner, active_at, key);
    CREATE TABLE owners (owner BLOB PRIMARY KEY, stored_bytes INTEGER NOT NULL) WITHOUT ROWID;
    CREATE TRIGGER summary_inserted AFTER INSERT ON summaries BEGIN
        INSERT INTO owners VALUES (new.owner, new.stored_bytes)
        ON CONFLICT DO UPDATE SET stored_bytes = stored_bytes + new.stored_bytes;
    END;
    CREATE TRIGGER summary_updated AFTER UPDATE ON summaries BEGIN
        UPDATE owners SET stored_bytes = stored_bytes + new.stored_bytes - old.stored_bytes WHERE owner = new.owner;
    END;
    CREATE TRIGGER summary_deleted AFTER DELETE ON summaries BEGIN
        UPDATE owners SET stored_bytes = stored_bytes - old.stored_bytes WHERE owner = old.owner;
        DELETE FROM owners WHERE owner = old.owner AND NOT EXISTS (SELECT 1 FROM summaries WHERE owner = old.owner);
    END;
"];

/// The `page_size` of [`WRITER_SETTINGS`].
pub(super) const PAGE_BYTES: u64 = 16_384;

/// Commits are not synced, since the journal has the same data until the archive's next sync. The write-ahead log is
/// kept smaller than the disk reserve, since moving it into the archive can need as much space again.
///
/// `secure_delete = FAST` would leave a freed page's bytes in place, and they survive when the page is reused. Since
/// SQLite 3.55, `ON` also zeroes the stale copies of rows that rebalancing leaves in a page.
const WRITER_SETTINGS: &str = "
    PRAGMA page_size = 16384;
    PRAGMA auto_vacuum = INCREMENTAL;
    PRAGMA journal_mode = WAL;
    PRAGMA wal_autocheckpoint = 512;
    PRAGMA synchronous = NORMAL;
    PRAGMA secure_delete = ON;
    PRAGMA cache_size = -1024;
";

/// Returns the archive's format version, or 0 if it is empty.
pub(super) fn read_version(connection: &Connection) -> Result<u32, StoreError> {
    Ok(connection.pragma_query_value(None, "user_version", |row| row.get(0))?)
}

/// Configures `connection` for writing, and applies the schema steps that the archive at `path` lacks.
pub(super) fn prepare_schema(connection: &Connection, path: &Path) -> Result<(), StoreError> {
    let applied_count: u32 = match read_version(connection)? {
        0 => 0,
        FORMAT_VERSION => connection.query_row("SELECT step_count FROM schema", [], |row| row.get(0))?,
        version => return Err(unsupported_version(path, version)),
    };
    let (step_count, path) = (SCHEMA_STEPS.len(), path.display());
    let Some(steps) = SCHEMA_STEPS.get(applied_count as usize..) else {
        let cause = format!("{path} has {applied_count} schema steps, and this gateway knows {step_count}; upgrade it");
        return Err(StoreError::InvalidConfig(cause));
    };
    connection.execute_batch(WRITER_SETTINGS)?;
    if !steps.is_empty() {
        let record = format!("UPDATE schema SET step_count = {step_count}; PRAGMA user_version = {FORMAT_VERSION};");
        connection.execute_batch(&format!("BEGIN; {} {record} COMMIT;", steps.concat()))?;
    }
    Ok(())
}

pub(super) fn unsupported_version(path: &Path, version: u32) -> StoreError {
    let path = path.display();
    StoreError::InvalidConfig(format!("{path} has format version {version}, and this gateway reads {FORMAT_VERSION}"))
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) | None => {
                Self::Corrupt(format!("archive: {error}"))
            }
            Some(_) => Self::Unavailable(format!("archive: {error}")),
        }
    }
}
