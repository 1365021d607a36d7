//! Migrates a data directory from format 1.
//!
//! The old archive and journal are only read, and their contents are converted into a temporary archive. Renaming that
//! over the old one is the commit point. Before it the directory is still of format 1, and a rerun starts afresh. After
//! it the old segments are covered, and [`remove_migrated_segments`] deletes them.

use super::archive::{self, ARCHIVE_FILE, Archive};
use super::recovery::{self, RecoveredJournal};
use super::schema;
use super::segment::{self, Header, JOURNAL_DIRECTORY};
use super::summaries::write_summary;
use crate::store::contract::{Checkpoint, Position};
use crate::store::error::StoreError;
use crate::store::key::Key;
use crate::store::migration::{
    MigrationProgress, add_preview, build_summary, convert_blob, convert_conversation, log_corrupt_conversation,
};
use crate::wire::Timestamp;
use rusqlite::types::Value;
use rusqlite::{Connection, params};
use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

const TEMPORARY_FILE: &str = "migrating.sqlite";
/// Conversations per transaction.
const TRANSACTION_SIZE: usize = 64;

struct Migration<'a> {
    /// `None` if the directory has only a journal.
    source: Option<&'a Archive>,
    journal: &'a RecoveredJournal,
    target: Archive,
}

/// Migrates `directory` if it is of format 1.
pub(super) fn migrate_directory(directory: &Path, discard_corrupt: bool) -> Result<(), StoreError> {
    let (path, journal_directory) = (directory.join(ARCHIVE_FILE), directory.join(JOURNAL_DIRECTORY));
    let source = path.exists().then(|| Archive::open_reader(&path)).transpose()?;
    let version = source.as_ref().map_or(Ok(0), |source| schema::read_version(source.connection()))?;
    if version != 1 && (version != 0 || !has_format_1_segment(&journal_directory).map_err(StoreError::unavailable)?) {
        return Ok(());
    }
    let source = source.filter(|_| version == 1);
    let journal = recovery::read_journal(&journal_directory, source.as_ref(), 1, discard_corrupt)?;
    let progress = write_and_commit(directory, source, &journal).map_err(|error| {
        _ = remove_temporary_files(directory);
        let directory = directory.display();
        StoreError::InvalidConfig(format!("cannot migrate {directory} to format 2, and its data is unchanged: {error}"))
    })?;
    segment::sync_directory(directory).map_err(StoreError::unavailable)?;
    progress.finish();
    Ok(())
}

/// Deletes the segments numbered below `first_segment_number`.
pub(super) fn remove_migrated_segments(journal_directory: &Path, first_segment_number: u64) -> io::Result<()> {
    let mut migrated =
        segment::list_numbers(journal_directory)?.into_iter().filter(|number| *number < first_segment_number);
    migrated.try_for_each(|number| fs::remove_file(segment::build_path(journal_directory, number)))
}

fn has_format_1_segment(journal_directory: &Path) -> io::Result<bool> {
    let Some(number) = segment::list_numbers(journal_directory)?.pop() else { return Ok(false) };
    Ok(Header::parse(&fs::read(segment::build_path(journal_directory, number))?)
        .is_some_and(|header| header.version == 1))
}

fn remove_temporary_files(directory: &Path) -> io::Result<()> {
    let paths = ["-wal", "-shm", "-journal", ""].map(|suffix| directory.join(format!("{TEMPORARY_FILE}{suffix}")));
    paths.iter().filter(|path| path.exists()).try_for_each(fs::remove_file)
}

fn write_and_commit(
    directory: &Path,
    source: Option<Archive>,
    journal: &RecoveredJournal,
) -> Result<MigrationProgress, StoreError> {
    let (path, temporary_path) = (directory.join(ARCHIVE_FILE), directory.join(TEMPORARY_FILE));
    remove_temporary_files(directory).map_err(StoreError::unavailable)?;
    let progress =
        Migration { source: source.as_ref(), journal, target: Archive::open_writer(&temporary_path)? }.run()?;
    drop(source);
    // SQLite would apply a leftover write-ahead log to the new file.
    archive::truncate_wal(&Connection::open(&path)?)?;
    segment::sync_directory(directory)
        .and_then(|()| fs::rename(temporary_path, path))
        .map_err(StoreError::unavailable)?;
    Ok(progress)
}

impl Migration<'_> {
    fn run(self) -> Result<MigrationProgress, StoreError> {
        let newest = self.source.map_or(Ok(Position(0)), Archive::read_newest_position)?;
        let newest = newest.max(self.journal.newest.unwrap_or_default());
        let conversations = self.list_conversations()?;
        let mut progress = MigrationProgress::start(conversations.len());
        self.target.with_transaction(|| {
            let first_segment = self.journal.segments.back().map_or(1, |(number, _)| number + 1);
            self.target.execute("UPDATE journal SET first_segment = ?", [first_segment as i64])?;
            let insert = "INSERT INTO names (name, key, until) VALUES (?, ?, ?)";
            self.copy_rows("SELECT name, key, until FROM names", [], insert)?;
            self.target.save_index_entries(newest, &self.journal.index_entries)
        })?;
        for chunk in conversations.chunks(TRANSACTION_SIZE) {
            self.target.with_transaction(|| {
                chunk.iter().try_for_each(|(key, due)| {
                    self.migrate_conversation(*key, *due, newest).map(|()| progress.advance(1))
                })
            })?;
        }
        archive::truncate_wal(self.target.connection()).map(|()| progress)
    }

    /// Lists each conversation that is not empty, with its due time. One that was open is due immediately.
    fn list_conversations(&self) -> Result<Vec<(Key, Timestamp)>, StoreError> {
        let mut due_times = BTreeMap::new();
        if let Some(source) = self.source {
            let select = "SELECT key, coalesce(due, 0) FROM conversations WHERE due IS NULL OR due >= 0";
            for row in source.connection().prepare(select)?.query_map([], |row| Ok((row.get(0)?, row.get(1)?)))? {
                let (key, due): ([u8; 16], i64) = row?;
                due_times.insert(key, Timestamp(due as u64));
            }
        }
        due_times.extend(self.journal.batches.keys().map(|key| (key.0, Timestamp(0))));
        Ok(due_times.into_iter().map(|(key, due)| (Key(key), due)).collect())
    }

    fn migrate_conversation(&self, key: Key, due: Timestamp, position: Position) -> Result<(), StoreError> {
        let snapshot = match self.source.map_or(Ok(None), |source| source.read_snapshot_root(key)) {
            Err(error @ StoreError::Corrupt(_)) => {
                log_corrupt_conversation(key, &error);
                return self.copy_corrupt_conversation(key, position);
            }
            result => result?.map(|(_, snapshot)| snapshot),
        };
        let batches = self.journal.batches.get(&key).into_iter().flatten().map(|(_, batch)| batch.as_slice());
        let Some(mut converted) = convert_conversation(key, snapshot.as_deref(), batches) else {
            return self.copy_corrupt_conversation(key, position);
        };
        let Some(deadline) = converted.deadline else { return Ok(()) };
        add_preview(&mut converted, |id| self.source?.read_blob(key, id).ok()?);
        if let Some((owner, summary)) = build_summary(&converted) {
            write_summary(&self.target, key, &(owner, Some(summary)))?;
        }
        for id in converted.retained_blobs {
            let blob = match self.source.map_or(Ok(None), |source| source.read_blob(key, id)) {
                Err(StoreError::Corrupt(_)) => None,
                result => result?,
            };
            if let Some(blob) = convert_blob(key, id, blob.as_deref()) {
                self.target.put_blob(key, id, &blob)?;
            }
        }
        for lookup_key in converted.lookup_keys.iter().map(Key::from) {
            // An existing entry is at least as new, and may point to another conversation.
            if self.target.read_index_entry(lookup_key)?.is_none() {
                self.target.put_index_entry(lookup_key, key, converted.lookup_keys_expire_at)?;
            }
        }
        let puts = converted.new_blobs.into_iter().map(|(id, blob)| (id, blob.into())).collect();
        let (snapshot, expires_at) = (converted.snapshot, converted.expires_at);
        self.target.save_checkpoint(key, &Checkpoint { position, snapshot, puts, deletes: Vec::new(), expires_at })?;
        self.target.set_due(key, Some(due.min(deadline)))
    }

    /// Keeps whatever is readable under a failing checksum. It is due immediately, which starts its quarantine.
    fn copy_corrupt_conversation(&self, key: Key, position: Position) -> Result<(), StoreError> {
        let insert = "INSERT INTO conversations (key, position, due, snapshot) VALUES (?, ?, 0, x'')";
        self.target.execute(insert, params![key.0, position.0 as i64])?;
        let copies = [
            (
                "SELECT key, CAST(snapshot AS BLOB) FROM conversations WHERE key = ?",
                "UPDATE conversations SET snapshot = ?2 WHERE key = ?1",
            ),
            (
                "SELECT key, id, checksum, bytes FROM blobs WHERE key = ?",
                "INSERT OR IGNORE INTO blobs (key, id, checksum, bytes) VALUES (?, ?, ?, ?)",
            ),
        ];
        copies.into_iter().try_for_each(|(select, insert)| match self.copy_rows(select, [key.0], insert) {
            Err(StoreError::Corrupt(_)) => Ok(()),
            result => result,
        })
    }

    /// Executes `insert` on the target for each row that `select` returns from the source.
    fn copy_rows(&self, select: &str, values: impl rusqlite::Params, insert: &str) -> Result<(), StoreError> {
        let Some(source) = self.source else { return Ok(()) };
        let mut query = source.connection().prepare_cached(select)?;
        let column_count = query.column_count();
        for row in query.query_map(values, |row| (0..column_count).map(|index| row.get(index)).collect())? {
            let columns: Vec<Value> = row?;
            self.target.execute(insert, rusqlite::params_from_iter(columns))?;
        }
        Ok(())
    }
}
