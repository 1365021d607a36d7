//! [`EmbeddedStore`]: the store contract, implemented on the journal, the archive and their threads.

use super::archive::{ARCHIVE_FILE, Archive};
use super::checkpoint_writer::{CheckpointWriter, Job, Reply};
use super::clock_file::ClockFile;
use super::journal::Journal;
use super::lock::DirectoryLock;
use super::migration;
use super::outbox::Outbox;
use super::recovery::{self, UnsavedBatches};
use super::reserve::DiskReserve;
use super::segment::{self, JOURNAL_DIRECTORY};
use super::summaries::Summaries;
use crate::clock::StoreClock;
use crate::conversation::{BlobId, NodeId};
use crate::store::contract::{
    Checkpoint, ClusterMembership, FORMAT_VERSION, IndexStore, LogStore, Position, Store, StoredConversation,
    Subscriber,
};
use crate::store::error::StoreError;
use crate::store::key::Key;
use crate::store::outbox::OutboxStore;
use crate::store::summary::{ConversationSummary, SummaryCursor, SummaryStore};
use crate::wire::Timestamp;
use async_trait::async_trait;
use parking_lot::Mutex;
use std::fs::{DirBuilder, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::{Arc, Weak, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;
use tokio::sync::oneshot;

const DUE_POLL_INTERVAL: Duration = Duration::from_millis(250);

type ReadJob = Box<dyn FnOnce(&Archive) + Send>;

/// A [`Store`] in a directory, for one process at a time.
pub struct EmbeddedStore {
    node_id: NodeId,
    clock: Arc<StoreClock>,
    journal: Arc<Journal>,
    writer: CheckpointWriter,
    summaries: Arc<Summaries>,
    outbox: Outbox,
    read_jobs: Option<mpsc::Sender<ReadJob>>,
    /// The batches that the last process had not saved.
    recovered: Mutex<UnsavedBatches>,
    /// The conversations in `recovered` that have not been reported as due.
    unreported: Mutex<Vec<Key>>,
    threads: Vec<JoinHandle<()>>,
    _lock: DirectoryLock,
}

impl EmbeddedStore {
    /// Opens `directory`, or creates it with access for its owner alone. It blocks while it reads the journal, and
    /// while it migrates data of format 1.
    ///
    /// A write that a power cut left incomplete is dropped. Corruption of synced data is an error, unless
    /// `discard_corrupt` is set: the journal is then truncated at the corruption.
    pub fn open(directory: &Path, discard_corrupt: bool) -> Result<Self, StoreError> {
        let unusable = |error| {
            StoreError::InvalidConfig(format!("cannot use the data directory {}: {error}", directory.display()))
        };
        let journal_directory = directory.join(JOURNAL_DIRECTORY);
        DirBuilder::new().recursive(true).mode(0o700).create(&journal_directory).map_err(unusable)?;
        let lock = DirectoryLock::acquire(directory).map_err(|error| match error {
            TryLockError::WouldBlock => StoreError::InvalidConfig(format!(
                "another gateway is using the data directory {}",
                directory.display()
            )),
            TryLockError::Error(error) => unusable(error),
        })?;
        let reserve = DiskReserve::open(directory).map_err(unusable)?;
        migration::migrate_directory(directory, discard_corrupt)?;

        let clock_file = ClockFile::open(directory).map_err(unusable)?;
        let clock = clock_file.clock().clone();
        let path = directory.join(ARCHIVE_FILE);
        let archive = Archive::open_writer(&path)?;
        let reader = Archive::open_reader(&path)?;
        let (first_segment_number, archived) = (archive.read_first_segment_number()?, archive.read_newest_position()?);
        migration::remove_migrated_segments(&journal_directory, first_segment_number).map_err(unusable)?;
        let recovered = recovery::read_journal(&journal_directory, Some(&archive), FORMAT_VERSION, discard_corrupt)?;
        recovered.truncate_segments().map_err(StoreError::unavailable)?;
        let journal =
            Arc::new(Journal::resume(journal_directory, &recovered, archived, first_segment_number, reserve)?);
        segment::sync_directory(directory).map_err(unusable)?;

        let (read_jobs, read_queue) = mpsc::channel::<ReadJob>();
        let summaries = Arc::new(Summaries::default());
        let (writer, run_writer) = CheckpointWriter::new(archive, journal.clone(), summaries.clone(), clock.clone());
        let synced_journal = journal.clone();
        let threads = vec![
            spawn_thread("haip-sync", move || synced_journal.sync_until_stopped(clock_file))?,
            spawn_thread("haip-archive", run_writer)?,
            spawn_thread("haip-read", move || read_queue.into_iter().for_each(|job| job(&reader)))?,
        ];
        Ok(Self {
            node_id: NodeId(rand::random()),
            outbox: Outbox::new(directory, clock.clone()),
            clock,
            journal,
            writer,
            summaries,
            read_jobs: Some(read_jobs),
            unreported: Mutex::new(recovered.batches.keys().copied().collect()),
            recovered: Mutex::new(recovered.batches),
            threads,
            _lock: lock,
        })
    }

    async fn query_archive<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Archive) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (reply, result) = oneshot::channel();
        if let Some(read_jobs) = &self.read_jobs {
            _ = read_jobs.send(Box::new(move |archive| _ = reply.send(query(archive))));
        }
        result.await.map_err(|_| thread_exited())?
    }

    async fn run_job(&self, build_job: impl FnOnce(Reply) -> Job) -> Result<(), StoreError> {
        let (reply, result) = oneshot::channel();
        self.writer.send(build_job(reply));
        result.await.map_err(|_| thread_exited())?
    }

    fn check_threads(&self) -> Result<(), StoreError> {
        if self.threads.iter().any(JoinHandle::is_finished) { Err(thread_exited()) } else { Ok(()) }
    }

    fn release_recovered(&self, key: Key) {
        let mut recovered = self.recovered.lock();
        if recovered.remove(&key).is_some() && recovered.is_empty() {
            recovered.shrink_to_fit();
        }
    }
}

impl Store for EmbeddedStore {
    fn clock(&self) -> &Arc<StoreClock> {
        &self.clock
    }

    fn outbox(&self) -> &dyn OutboxStore {
        &self.outbox
    }

    fn check_health(&self) -> Result<(), StoreError> {
        self.check_availability()?;
        self.journal.reserve.check_capacity().and_then(|()| self.writer.check_health())
    }

    fn check_availability(&self) -> Result<(), StoreError> {
        self.check_threads().and_then(|()| self.journal.check_health())
    }

    fn check_liveness(&self) -> Result<(), StoreError> {
        self.check_threads().and_then(|()| self.journal.check_liveness())
    }
}

#[async_trait]
impl LogStore for EmbeddedStore {
    async fn open(&self, key: Key, _: Weak<dyn Subscriber>) -> Result<StoredConversation, StoreError> {
        if self.writer.is_quarantine_pending(key) {
            // Committed later, it would apply to whatever is stored after this open.
            self.run_job(|reply| Job::Barrier(key, reply)).await.map_err(StoreError::unavailable)?;
        }
        self.writer.record_open(key);
        let snapshot = self.query_archive(move |archive| archive.read_snapshot(key)).await.inspect_err(|error| {
            if !matches!(error, StoreError::Corrupt(_)) {
                self.writer.cancel_open(key);
            }
        })?;
        Ok(StoredConversation { snapshot, batches: self.recovered.lock().get(&key).cloned().unwrap_or_default() })
    }

    fn append(&self, key: Key, batch: &[u8]) -> Option<Position> {
        Some(self.journal.append(key, batch))
    }

    fn flush(&self, position: Position) -> Result<(), StoreError> {
        self.journal.flush(position)
    }

    fn synced_position(&self) -> Position {
        self.journal.synced_position()
    }

    async fn sync(&self, position: Position) -> Result<(), StoreError> {
        self.journal.sync(position).await
    }

    async fn save_checkpoint(&self, key: Key, checkpoint: Checkpoint) -> Result<(), StoreError> {
        self.run_job(|reply| Job::Save(key, checkpoint, reply)).await.map(|()| self.release_recovered(key))
    }

    async fn read_blobs(&self, key: Key, ids: Vec<BlobId>) -> Result<Vec<Option<Vec<u8>>>, StoreError> {
        self.query_archive(move |archive| archive.read_blobs(key, &ids)).await
    }

    fn close(&self, key: Key, due: Option<Timestamp>) {
        self.writer.send(Job::Close(key, due));
    }

    fn quarantine(&self, key: Key, default_expires_at: Timestamp) {
        self.writer.send(Job::Quarantine { key, last_unsaved: self.journal.get_last_unsaved(key), default_expires_at });
        self.release_recovered(key);
    }

    async fn discard(&self, key: Key) -> Result<(), StoreError> {
        self.run_job(|reply| Job::Discard(key, reply)).await
    }

    fn is_backpressured(&self) -> bool {
        self.writer.is_backpressured() || !self.journal.reserve.has_write_budget()
    }
}

#[async_trait]
impl IndexStore for EmbeddedStore {
    fn put_index_entry(&self, lookup_key: Key, key: Key, expires_at: Timestamp) {
        self.journal.put_index_entry(lookup_key, key, expires_at);
    }

    async fn get_index_entry(&self, lookup_key: Key) -> Result<Option<Key>, StoreError> {
        match self.journal.get_index_entry(lookup_key) {
            Some(key) => Ok(Some(key)),
            None => self.query_archive(move |archive| archive.read_index_entry(lookup_key)).await,
        }
    }
}

#[async_trait]
impl SummaryStore for EmbeddedStore {
    async fn put_summary(&self, owner: Key, key: Key, summary: Option<ConversationSummary>) -> Result<u64, StoreError> {
        let summaries = self.summaries.clone();
        self.query_archive(move |archive| summaries.put(archive, key, (owner, summary))).await
    }

    async fn read_stored_bytes(&self, owner: Key) -> Result<u64, StoreError> {
        let summaries = self.summaries.clone();
        self.query_archive(move |archive| summaries.read_stored_bytes(archive, owner)).await
    }

    async fn list_summaries(
        &self,
        owner: Key,
        after: Option<SummaryCursor>,
        limit: usize,
    ) -> Result<Vec<(Key, ConversationSummary)>, StoreError> {
        let summaries = self.summaries.clone();
        self.query_archive(move |archive| summaries.list(archive, owner, after, limit)).await
    }
}

#[async_trait]
impl ClusterMembership for EmbeddedStore {
    fn node_id(&self) -> NodeId {
        self.node_id
    }

    async fn wait_for_due(&self) -> Vec<Key> {
        let mut due = std::mem::take(&mut *self.unreported.lock());
        while due.is_empty() {
            let (reply, keys) = oneshot::channel();
            self.writer.send(Job::TakeDue(self.clock.now(), reply));
            due = keys.await.unwrap_or_default();
            if due.is_empty() {
                tokio::time::sleep(DUE_POLL_INTERVAL).await;
            }
        }
        due
    }
}

impl Drop for EmbeddedStore {
    fn drop(&mut self) {
        // The reader closes first, since only a writer that is the last connection removes the write-ahead log.
        self.read_jobs = None;
        _ = self.threads.pop().map(JoinHandle::join);
        self.writer.stop();
        self.journal.stop();
        for thread in self.threads.drain(..) {
            _ = thread.join();
        }
    }
}

fn spawn_thread(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>, StoreError> {
    std::thread::Builder::new().name(name.into()).spawn(body).map_err(StoreError::unavailable)
}

fn thread_exited() -> StoreError {
    StoreError::Unavailable("a thread of the embedded store has exited".into())
}
