//! The outbox, in a database of its own, so that a delivery never waits for a transaction of checkpoints.

use super::archive::{to_sql_time, truncate_wal};
use super::segment::sync_directory;
use crate::clock::StoreClock;
use crate::store::error::StoreError;
use crate::store::key::Key;
use crate::store::outbox::{EventKey, OutboxEvent, OutboxStore};
use crate::wire::Timestamp;
use async_trait::async_trait;
use parking_lot::Mutex;
use rusqlite::{Connection, params};
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

const OUTBOX_FILE: &str = "outbox.sqlite";

/// A body has its own table, so that an attempt does not rewrite it. The last process's leases end at once.
const SETUP: &str = "
    PRAGMA auto_vacuum = INCREMENTAL;
    PRAGMA journal_mode = WAL;
    PRAGMA secure_delete = ON;
    PRAGMA cache_size = -512;
    BEGIN;
    CREATE TABLE IF NOT EXISTS events (number INTEGER PRIMARY KEY, owner BLOB NOT NULL, id BLOB NOT NULL,
        created_at INTEGER NOT NULL, due INTEGER NOT NULL, attempt_count INTEGER NOT NULL, size INTEGER NOT NULL,
        UNIQUE (owner, id));
    CREATE INDEX IF NOT EXISTS events_by_due ON events (due);
    CREATE INDEX IF NOT EXISTS events_by_owner ON events (owner);
    CREATE TABLE IF NOT EXISTS owners (owner BLOB PRIMARY KEY, size INTEGER NOT NULL) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS owners_by_size ON owners (size);
    CREATE TABLE IF NOT EXISTS bodies (number INTEGER PRIMARY KEY, body BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS totals AS SELECT 0 AS event_count, 0 AS size;
    CREATE TRIGGER IF NOT EXISTS event_inserted AFTER INSERT ON events BEGIN
        UPDATE totals SET event_count = event_count + 1, size = size + new.size;
        INSERT INTO owners VALUES (new.owner, new.size) ON CONFLICT (owner) DO UPDATE SET size = size + new.size;
    END;
    CREATE TRIGGER IF NOT EXISTS event_deleted AFTER DELETE ON events BEGIN
        UPDATE totals SET event_count = event_count - 1, size = size - old.size;
        UPDATE owners SET size = size - old.size WHERE owner = old.owner;
        DELETE FROM owners WHERE owner = old.owner AND size = 0;
        DELETE FROM bodies WHERE number = old.number;
    END;
    UPDATE events SET due = 0;
    COMMIT;
";

pub(super) struct Outbox {
    directory: PathBuf,
    clock: Arc<StoreClock>,
    /// The file is created for the first event.
    database: Arc<Mutex<Option<Database>>>,
}

struct Database {
    connection: Connection,
    /// Whether bodies were deleted whose bytes may still be in the write-ahead log.
    has_deletions: bool,
}

impl Outbox {
    pub fn new(directory: &Path, clock: Arc<StoreClock>) -> Self {
        Self { directory: directory.into(), clock, database: Arc::default() }
    }

    /// Without a file, and unless `creates_file`, the result is the default.
    async fn query<T: Default + Send + 'static>(
        &self,
        creates_file: bool,
        query: impl FnOnce(&mut Database) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (database, directory) = (self.database.clone(), self.directory.clone());
        let task = tokio::task::spawn_blocking(move || {
            let mut database = database.lock();
            if database.is_none() && (creates_file || directory.join(OUTBOX_FILE).exists()) {
                *database = Some(Database::open(&directory)?);
            }
            database.as_mut().map_or_else(|| Ok(T::default()), query)
        });
        task.await.map_err(StoreError::unavailable)?
    }
}

#[async_trait]
impl OutboxStore for Outbox {
    async fn enqueue_events(&self, events: Vec<OutboxEvent>, max_bytes: u64) -> Result<u64, StoreError> {
        self.query(true, move |database| database.enqueue_events(&events, max_bytes)).await
    }

    async fn claim_events(&self, lease_end: Timestamp, limit: usize) -> Result<Vec<OutboxEvent>, StoreError> {
        let now = self.clock.now();
        self.query(false, move |database| database.claim_events(now, lease_end, limit)).await
    }

    async fn release_event(&self, key: EventKey, retry_at: Option<Timestamp>) -> Result<(), StoreError> {
        self.query(false, move |database| database.release_event(key, retry_at)).await
    }

    async fn remove_events(&self, owner: Key) -> Result<(), StoreError> {
        self.query(false, move |database| {
            database.connection.execute("DELETE FROM events WHERE owner = ?", [owner.0])?;
            database.release_free_pages()
        })
        .await
    }

    async fn read_outbox_size(&self) -> Result<(u64, u64), StoreError> {
        self.query(false, |database| read_totals(&database.connection)).await
    }
}

impl Database {
    fn open(directory: &Path) -> Result<Self, StoreError> {
        let path = directory.join(OUTBOX_FILE);
        // SQLite gives its side files the mode of this one.
        File::options().append(true).create(true).mode(0o600).open(&path).map_err(StoreError::unavailable)?;
        sync_directory(directory).map_err(StoreError::unavailable)?;
        let connection = Connection::open(path)?;
        connection.execute_batch(SETUP)?;
        Ok(Self { connection, has_deletions: true })
    }

    fn enqueue_events(&mut self, events: &[OutboxEvent], max_bytes: u64) -> Result<u64, StoreError> {
        // Only this commit is synced. The loss of any other repeats an attempt.
        self.connection.execute_batch("PRAGMA synchronous = FULL")?;
        let transaction = self.connection.transaction()?;
        for OutboxEvent { key, created_at, attempt_count, body } in events {
            let insert = "INSERT OR IGNORE INTO events VALUES (NULL, ?1, ?2, ?3, ?3, ?4, ?5)";
            let values = params![key.owner.0, key.id.0, to_sql_time(*created_at), attempt_count, body.len() as i64];
            if transaction.prepare_cached(insert)?.execute(values)? > 0 {
                let values = params![transaction.last_insert_rowid(), body];
                transaction.prepare_cached("INSERT INTO bodies VALUES (?, ?)")?.execute(values)?;
            }
        }
        let delete = "DELETE FROM events WHERE number = (SELECT min(number) FROM events
                      WHERE owner = (SELECT owner FROM owners ORDER BY size DESC LIMIT 1))";
        let mut dropped_count = 0;
        while read_totals(&transaction)?.1 > max_bytes && transaction.execute(delete, [])? > 0 {
            dropped_count += 1;
        }
        transaction.commit()?;
        self.connection.execute_batch("PRAGMA synchronous = NORMAL")?;
        self.has_deletions |= dropped_count > 0;
        Ok(dropped_count)
    }

    fn claim_events(
        &mut self,
        now: Timestamp,
        lease_end: Timestamp,
        limit: usize,
    ) -> Result<Vec<OutboxEvent>, StoreError> {
        let claim = "UPDATE events SET due = ?2, attempt_count = attempt_count + 1
                     WHERE number IN (SELECT number FROM events WHERE due <= ?1 ORDER BY due LIMIT ?3)
                     RETURNING owner, id, created_at, attempt_count,
                               (SELECT body FROM bodies WHERE bodies.number = events.number)";
        let events: Vec<OutboxEvent> = (self.connection.prepare_cached(claim)?)
            .query_map([to_sql_time(now), to_sql_time(lease_end), limit as i64], |row| {
                let key = EventKey { owner: Key(row.get(0)?), id: Key(row.get(1)?) };
                let created_at = Timestamp(row.get::<_, i64>(2)?.cast_unsigned());
                Ok(OutboxEvent { key, created_at, attempt_count: row.get(3)?, body: row.get(4)? })
            })?
            .collect::<Result<_, _>>()?;
        if events.is_empty() && self.has_deletions {
            self.release_free_pages()?;
        }
        Ok(events)
    }

    fn release_event(
        &mut self,
        EventKey { owner, id }: EventKey,
        retry_at: Option<Timestamp>,
    ) -> Result<(), StoreError> {
        self.has_deletions |= retry_at.is_none();
        match retry_at.map(to_sql_time) {
            Some(due) => (self.connection.prepare_cached("UPDATE events SET due = ? WHERE owner = ? AND id = ?")?)
                .execute(params![due, owner.0, id.0])?,
            None => self
                .connection
                .prepare_cached("DELETE FROM events WHERE owner = ? AND id = ?")?
                .execute([owner.0, id.0])?,
        };
        Ok(())
    }

    /// Shrinks the file, and empties the write-ahead log, so that no deleted body stays on disk.
    fn release_free_pages(&mut self) -> Result<(), StoreError> {
        self.connection.prepare("PRAGMA incremental_vacuum")?.query_map([], |_| Ok(()))?.collect::<Result<(), _>>()?;
        truncate_wal(&self.connection)?;
        self.has_deletions = false;
        Ok(())
    }
}

fn read_totals(connection: &Connection) -> Result<(u64, u64), StoreError> {
    let mut query = connection.prepare_cached("SELECT event_count, size FROM totals")?;
    Ok(query.query_row([], |row| Ok((row.get::<_, i64>(0)?.cast_unsigned(), row.get::<_, i64>(1)?.cast_unsigned())))?)
}
