//! The thread that writes the archive, many checkpoints per transaction, and deletes the journal segments that it covers.

use super::archive::{Archive, truncate_wal};
use super::journal::Journal;
use super::low_space;
use super::summaries::{Summaries, SummaryChange};
use crate::clock::StoreClock;
use crate::store::contract::{Checkpoint, Position};
use crate::store::error::StoreError;
use crate::store::key::Key;
use crate::wire::Timestamp;
use parking_lot::Mutex;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use tokio::sync::oneshot;

/// Above this size of queued checkpoints the store applies backpressure, which bounds their memory.
const MAX_QUEUED_BYTES: usize = 32 << 20;
/// A transaction rewrites much of the index, so it waits this long for more checkpoints, or for [`BATCH_BYTES`].
const BATCH_DELAY: Duration = Duration::from_millis(200);
const BATCH_BYTES: usize = MAX_QUEUED_BYTES / 2;
const BATCH_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// A transaction yields its core to socket threads, but only for this long: a busy core would starve it.
const MAX_YIELD_DURATION: Duration = Duration::from_millis(25);
/// No conversation can be opened while one batch of empty conversations is removed.
const REMOVAL_BATCH_SIZE: usize = 128;
const GARBAGE_COLLECTION_INTERVAL: Duration = Duration::from_secs(1);

pub(super) type Reply = oneshot::Sender<Result<(), StoreError>>;

pub(super) enum Job {
    Save(Key, Checkpoint, Reply),
    Close(Key, Option<Timestamp>),
    /// `last_unsaved` is the position of the conversation's last batch that no checkpoint covers.
    Quarantine {
        key: Key,
        last_unsaved: Option<Position>,
        default_expires_at: Timestamp,
    },
    Discard(Key, Reply),
    /// Replies once the earlier jobs for the key are committed.
    Barrier(Key, Reply),
    TakeDue(Timestamp, oneshot::Sender<Vec<Key>>),
}

impl Job {
    fn key(&self) -> Option<Key> {
        match self {
            Self::Save(key, ..) | Self::Close(key, _) | Self::Discard(key, _) | Self::Barrier(key, _) => Some(*key),
            Self::Quarantine { key, .. } => Some(*key),
            Self::TakeDue(..) => None,
        }
    }

    fn checkpoint(&self) -> Option<&Checkpoint> {
        if let Self::Save(_, checkpoint, _) = self { Some(checkpoint) } else { None }
    }

    fn size(&self) -> usize {
        self.checkpoint().map_or(0, Checkpoint::size)
    }
}

pub(super) struct CheckpointWriter {
    jobs: Option<mpsc::Sender<Job>>,
    status: Arc<WriterStatus>,
}

#[derive(Default)]
struct WriterStatus {
    queued_bytes: AtomicUsize,
    /// Each conversation's opens, minus its committed closes and quarantines.
    open_counts: KeyCounts,
    pending_quarantines: KeyCounts,
    /// The error of the last transaction that had a checkpoint.
    failure: Mutex<Option<StoreError>>,
}

#[derive(Default)]
struct KeyCounts(Mutex<HashMap<Key, u32>>);

impl KeyCounts {
    fn increment(&self, key: Key) {
        *self.0.lock().entry(key).or_default() += 1;
    }

    fn decrement(&self, key: Key) {
        let mut counts = self.0.lock();
        match counts.get_mut(&key) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(counts.remove(&key)),
        }
    }
}

struct WriterThread {
    archive: Archive,
    journal: Arc<Journal>,
    summaries: Arc<Summaries>,
    clock: Arc<StoreClock>,
    status: Arc<WriterStatus>,
    reclaimed: Position,
    /// Closes and quarantines whose transaction failed.
    retries: Vec<Job>,
    /// Whether rows were deleted whose bytes stay in the files until the next sync.
    needs_sync: bool,
}

/// What a transaction's jobs return.
#[derive(Default)]
struct JobOutput {
    due: Vec<Key>,
    refused_discards: Vec<Key>,
    saved_summaries: Vec<(Key, SummaryChange)>,
}

impl CheckpointWriter {
    /// Returns the handle, and the body of its thread.
    pub fn new(
        archive: Archive,
        journal: Arc<Journal>,
        summaries: Arc<Summaries>,
        clock: Arc<StoreClock>,
    ) -> (Self, impl FnOnce() + Send) {
        let ((jobs, queue), status) = (mpsc::channel(), Arc::new(WriterStatus::default()));
        let handle = Self { jobs: Some(jobs), status: status.clone() };
        let thread = WriterThread {
            archive,
            journal,
            summaries,
            clock,
            status,
            reclaimed: Position(0),
            retries: Vec::new(),
            needs_sync: false,
        };
        (handle, move || thread.run(&queue))
    }

    pub fn send(&self, job: Job) {
        self.status.queued_bytes.fetch_add(job.size(), Ordering::Relaxed);
        if let Job::Quarantine { key, .. } = job {
            self.status.pending_quarantines.increment(key);
        }
        _ = self.jobs.as_ref().map(|jobs| jobs.send(job));
    }

    /// Call before reading the conversation. Follow with [`Job::Close`], [`Job::Quarantine`] or
    /// [`cancel_open`](Self::cancel_open).
    pub fn record_open(&self, key: Key) {
        self.status.open_counts.increment(key);
    }

    pub fn cancel_open(&self, key: Key) {
        self.status.open_counts.decrement(key);
    }

    pub fn is_quarantine_pending(&self, key: Key) -> bool {
        self.status.pending_quarantines.0.lock().contains_key(&key)
    }

    pub fn is_backpressured(&self) -> bool {
        self.status.queued_bytes.load(Ordering::Relaxed) > MAX_QUEUED_BYTES
    }

    pub fn check_health(&self) -> Result<(), StoreError> {
        self.status.failure.lock().clone().map_or(Ok(()), Err)
    }

    pub fn stop(&mut self) {
        self.jobs = None;
    }
}

impl WriterThread {
    fn run(mut self, queue: &mpsc::Receiver<Job>) {
        let mut collected_at = Instant::now();
        loop {
            match queue.recv_timeout(GARBAGE_COLLECTION_INTERVAL) {
                Ok(first) => {
                    if matches!(first, Job::Save(..) | Job::Close(..)) {
                        self.wait_for_batch();
                    }
                    let retries = std::mem::take(&mut self.retries);
                    self.commit_jobs(retries.into_iter().chain([first]).chain(queue.try_iter()).collect());
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            if collected_at.elapsed() >= GARBAGE_COLLECTION_INTERVAL {
                if let Err(error) = self.collect_garbage() {
                    tracing::warn!(%error, "garbage collection of the data directory failed, and will be retried");
                }
                collected_at = Instant::now();
            }
        }
    }

    /// It polls, since waking this thread for each checkpoint would cost the socket threads a system call.
    fn wait_for_batch(&self) {
        let started_at = Instant::now();
        while started_at.elapsed() < BATCH_DELAY && self.status.queued_bytes.load(Ordering::Relaxed) < BATCH_BYTES {
            std::thread::sleep(BATCH_POLL_INTERVAL);
        }
    }

    fn commit_jobs(&mut self, mut jobs: Vec<Job>) {
        // In index order, so that each page is read and written once. The sort is stable for one key's jobs.
        jobs.sort_by_key(|job| job.key().map_or([u8::MAX; 16], |key| key.0));
        let has_checkpoint = jobs.iter().any(|job| job.checkpoint().is_some());
        let result = if has_checkpoint
            && !low_space::fits_one_transaction(&self.journal.reserve, jobs.iter().filter_map(Job::checkpoint))
        {
            self.commit_separately(jobs)
        } else {
            self.commit_together(jobs)
        };
        if has_checkpoint {
            let previous = std::mem::replace(&mut *self.status.failure.lock(), result.clone().err());
            if let (None, Err(error)) = (previous, &result) {
                tracing::error!(%error, "the archive cannot be written");
            }
        }
    }

    /// Gives each job a transaction, so that a checkpoint that does not fit cannot fail one that frees space.
    fn commit_separately(&mut self, jobs: Vec<Job>) -> Result<(), StoreError> {
        let (journal, mut result) = (self.journal.clone(), Ok(()));
        for job in jobs {
            let prepared = match &job {
                Job::Save(key, checkpoint, _) => journal
                    .sync_now(checkpoint.position)
                    .and_then(|()| low_space::prepare_checkpoint(&self.archive, &journal.reserve, *key, checkpoint)),
                _ => Ok(()),
            };
            let committed = match prepared {
                Ok(()) => self.commit_together(vec![job]),
                Err(_) => {
                    self.complete_job(job, &prepared, &mut JobOutput::default());
                    prepared
                }
            };
            // The next job's check of the free space must include what this one has added to the archive.
            result = result.and(committed).and(truncate_wal(self.archive.connection()));
        }
        self.needs_sync = true;
        result
    }

    fn commit_together(&mut self, jobs: Vec<Job>) -> Result<(), StoreError> {
        let (mut output, started_at) = (JobOutput::default(), Instant::now());
        let result = self.archive.with_transaction(|| {
            jobs.iter().try_for_each(|job| {
                self.execute_job(job, &mut output)?;
                if matches!(job, Job::Save(..)) && started_at.elapsed() < MAX_YIELD_DURATION {
                    std::thread::yield_now();
                }
                Ok(())
            })
        });
        if result.is_ok() {
            output.saved_summaries.iter().for_each(|(key, change)| self.summaries.mark_saved(*key, change));
        }
        jobs.into_iter().for_each(|job| self.complete_job(job, &result, &mut output));
        result
    }

    fn execute_job(&self, job: &Job, output: &mut JobOutput) -> Result<(), StoreError> {
        match job {
            Job::Save(key, checkpoint, _) => self.archive.save_checkpoint(*key, checkpoint)?,
            Job::Close(key, due) => self.archive.set_due(*key, *due)?,
            Job::Quarantine { key, last_unsaved, default_expires_at } => {
                // No checkpoint can cover these batches, so they would keep every later segment forever.
                last_unsaved.map_or(Ok(()), |position| self.archive.abandon_batches(*key, position))?;
                if self.archive.quarantine(*key, *default_expires_at)?.is_some_and(|expiry| expiry <= self.clock.now())
                {
                    self.discard(*key)?;
                }
            }
            Job::Discard(key, _) => output.refused_discards.extend((!self.discard(*key)?).then_some(*key)),
            Job::Barrier(..) => {}
            Job::TakeDue(now, _) => output.due.extend(self.archive.take_due(*now)?),
        }
        if let Some(key) = job.key() {
            output.saved_summaries.extend(self.summaries.save(&self.archive, key)?.map(|change| (key, change)));
        }
        Ok(())
    }

    /// Returns false if the conversation is not quarantined.
    fn discard(&self, key: Key) -> Result<bool, StoreError> {
        let is_discarded = self.archive.discard(key)?;
        if is_discarded {
            self.summaries.remove(&self.archive, key)?;
        }
        Ok(is_discarded)
    }

    fn complete_job(&mut self, job: Job, result: &Result<(), StoreError>, output: &mut JobOutput) {
        self.status.queued_bytes.fetch_sub(job.size(), Ordering::Relaxed);
        self.needs_sync |= matches!(job, Job::Quarantine { .. } | Job::Discard(..));
        match job {
            Job::Save(key, checkpoint, reply) => {
                if result.is_ok() {
                    self.journal.mark_saved(key, checkpoint.position);
                }
                _ = reply.send(result.clone());
            }
            Job::Close(..) | Job::Quarantine { .. } if result.is_err() => self.retries.push(job),
            Job::Close(key, _) => self.status.open_counts.decrement(key),
            Job::Quarantine { key, last_unsaved, .. } => {
                last_unsaved.inspect(|position| self.journal.mark_saved(key, *position));
                self.status.open_counts.decrement(key);
                self.status.pending_quarantines.decrement(key);
            }
            Job::Discard(key, reply) if output.refused_discards.contains(&key) => {
                _ = reply.send(Err(StoreError::Unavailable(format!("conversation {key} is not quarantined"))));
            }
            Job::Discard(_, reply) | Job::Barrier(_, reply) => _ = reply.send(result.clone()),
            Job::TakeDue(_, reply) => _ = reply.send(std::mem::take(&mut output.due)),
        }
    }

    /// A reopened conversation continues from its empty snapshot, so its row must stay until it is saved again.
    fn remove_erased(&mut self) -> Result<(), StoreError> {
        for keys in self.archive.list_erased(self.reclaimed)?.chunks(REMOVAL_BATCH_SIZE) {
            let open_counts = self.status.open_counts.0.lock();
            let is_unused = |key: &Key| !open_counts.contains_key(key) && self.journal.get_last_unsaved(*key).is_none();
            let unused: Vec<Key> = keys.iter().copied().filter(is_unused).collect();
            self.archive
                .with_transaction(|| unused.iter().try_for_each(|key| self.archive.remove_conversation(*key)))?;
            self.needs_sync |= !unused.is_empty();
        }
        Ok(())
    }

    fn collect_garbage(&mut self) -> Result<(), StoreError> {
        self.journal.recycled.delete_expired(self.journal.reserve.is_full()).map_err(StoreError::unavailable)?;
        self.remove_erased()?;
        self.needs_sync |= self.archive.expire_index_entries(self.clock.now())?;
        match self.journal.find_reclaimable() {
            Some((position, entries)) => {
                self.archive.with_transaction(|| self.archive.save_index_entries(position, &entries))?;
                low_space::release_free_pages(&self.archive, &self.journal.reserve)?;
                self.journal.reclaim_segments(position, &entries)?;
                self.reclaimed = position;
            }
            None if self.needs_sync => low_space::release_free_pages(&self.archive, &self.journal.reserve)?,
            None => {}
        }
        self.needs_sync = false;
        Ok(())
    }
}
