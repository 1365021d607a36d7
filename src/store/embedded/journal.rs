//! Appends to the journal, and syncs it on a dedicated thread so that delivery never waits for the disk.

use super::clock_file::ClockFile;
use super::item::{self, IndexEntries};
use super::recovery::RecoveredJournal;
use super::recycled::RecycledSegments;
use super::reserve::{DiskReserve, is_out_of_space};
use super::segment::{self, GROUP_HEADER_SIZE, HEADER_SIZE, Segment};
use crate::store::contract::Position;
use crate::store::error::StoreError;
use crate::store::key::Key;
use crate::wire::Timestamp;
use parking_lot::{Condvar, Mutex};
use std::collections::{HashMap, VecDeque};

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use tokio::sync::watch;

/// The interval between syncs while none is requested.
const IDLE_SYNC_INTERVAL: Duration = Duration::from_millis(100);
/// The minimum interval between syncs, so that many waiters share one.
const MIN_SYNC_INTERVAL: Duration = Duration::from_millis(2);
/// A segment is closed at this age, since only a closed one can be deleted.
const MAX_SEGMENT_AGE: Duration = Duration::from_secs(5);
/// The capacity that a group buffer retains between writes.
const MAX_RETAINED_CAPACITY: usize = 1 << 20;

pub(super) struct Journal {
    directory: PathBuf,
    pending: Mutex<Pending>,
    writer: Mutex<Writer>,
    /// Closed segments: the number and the last position of each.
    closed: Mutex<VecDeque<(u64, Position)>>,
    pub recycled: RecycledSegments,
    pub reserve: DiskReserve,
    appended: AtomicU64,
    written: AtomicU64,
    synced: AtomicU64,
    /// Changes after each sync, and holds the error while the journal cannot be written.
    status: watch::Sender<Result<(), StoreError>>,
    signal: Mutex<Signal>,
    signalled: Condvar,
}

struct Pending {
    group: Vec<u8>,
    newest: Position,
    /// The first and last position of each conversation's batches that no checkpoint covers.
    unsaved: HashMap<Key, (Position, Position), foldhash::fast::RandomState>,
    /// Index entries that the archive does not have yet.
    index_entries: IndexEntries,
}

struct Writer {
    segment: Arc<Segment>,
    number: u64,
    length: u64,
    first_written_at: Option<Instant>,
    /// Empty, or a group whose write failed and is tried again.
    group: Vec<u8>,
    group_end: Position,
    /// After a failed sync the kernel may have dropped the data, so no later sync proves anything.
    failed_sync: Option<StoreError>,
}

#[derive(Default)]
struct Signal {
    is_sync_requested: bool,
    is_stopped: bool,
}

impl Journal {
    /// Starts a new segment after those `recovered`. `archived` is the newest position that the archive has.
    pub fn resume(
        directory: PathBuf,
        recovered: &RecoveredJournal,
        archived: Position,
        first_segment_number: u64,
        reserve: DiskReserve,
    ) -> Result<Self, StoreError> {
        let number = recovered.segments.back().map_or(first_segment_number, |(number, _)| number + 1);
        let segment = Arc::new(Segment::create(&directory, number, None).map_err(StoreError::unavailable)?);
        let newest = recovered.newest.unwrap_or(archived);
        let get_bounds = |batches: &Vec<(Position, Vec<u8>)>| Some((batches.first()?.0, batches.last()?.0));
        let unsaved =
            recovered.batches.iter().filter_map(|(key, batches)| Some((*key, get_bounds(batches)?))).collect();
        let journal = Self {
            recycled: RecycledSegments::open(&directory).map_err(StoreError::unavailable)?,
            reserve,
            directory,
            pending: Mutex::new(Pending {
                group: Vec::new(),
                newest,
                unsaved,
                index_entries: recovered.index_entries.clone(),
            }),
            writer: Mutex::new(Writer {
                segment,
                number,
                length: HEADER_SIZE as u64,
                first_written_at: None,
                group: Vec::new(),
                group_end: newest,
                failed_sync: None,
            }),
            closed: Mutex::new(recovered.segments.clone()),
            appended: newest.0.into(),
            written: newest.0.into(),
            synced: newest.0.into(),
            status: watch::Sender::new(Ok(())),
            signal: Mutex::default(),
            signalled: Condvar::new(),
        };
        if archived > newest {
            let mut pending = journal.pending.lock();
            pending.newest = Position(archived.0 - 1);
            journal.push_item(&mut pending, |group| item::encode_skip(Position(archived.0 + 1), group));
        }
        Ok(journal)
    }

    fn push_item(&self, pending: &mut Pending, encode_item: impl FnOnce(&mut Vec<u8>)) -> Position {
        if pending.group.is_empty() {
            pending.group.resize(GROUP_HEADER_SIZE, 0);
        }
        encode_item(&mut pending.group);
        pending.newest.0 += 1;
        self.appended.store(pending.newest.0, Ordering::Release);
        pending.newest
    }

    pub fn append(&self, key: Key, batch: &[u8]) -> Position {
        let mut pending = self.pending.lock();
        let position = self.push_item(&mut pending, |group| item::encode_batch(key, batch, group));
        pending.unsaved.entry(key).or_insert((position, position)).1 = position;
        position
    }

    pub fn put_index_entry(&self, lookup_key: Key, key: Key, expires_at: Timestamp) {
        let mut pending = self.pending.lock();
        self.push_item(&mut pending, |group| item::encode_index_entry(lookup_key, key, expires_at, group));
        pending.index_entries.insert(lookup_key, (key, expires_at));
    }

    pub fn get_index_entry(&self, lookup_key: Key) -> Option<Key> {
        self.pending.lock().index_entries.get(&lookup_key).map(|(key, _)| *key)
    }

    /// Writes everything appended to the segment file, unless `position` is written already.
    pub fn flush(&self, position: Position) -> Result<(), StoreError> {
        let target = position.0.min(self.appended.load(Ordering::Acquire));
        if self.written.load(Ordering::Acquire) >= target {
            return Ok(());
        }
        let result = self.write_pending(&mut self.writer.lock(), target);
        result.inspect_err(|error| self.report_status(Err(error.clone())))
    }

    fn write_pending(&self, writer: &mut Writer, target: u64) -> Result<(), StoreError> {
        writer.failed_sync.clone().map_or(Ok(()), Err)?;
        while self.written.load(Ordering::Acquire) < target {
            if writer.group.is_empty() {
                let mut pending = self.pending.lock();
                std::mem::swap(&mut pending.group, &mut writer.group);
                writer.group_end = pending.newest;
            }
            let first = Position(self.written.load(Ordering::Acquire) + 1);
            match writer.segment.write_group(&mut writer.group, first, writer.length) {
                Err(error) if is_out_of_space(&error) && self.reserve.release_file() => continue,
                result => result.map_err(StoreError::unavailable)?,
            }
            self.reserve.record_write(writer.group.len());
            writer.length += writer.group.len() as u64;
            writer.first_written_at.get_or_insert_with(Instant::now);
            writer.group.clear();
            writer.group.shrink_to(MAX_RETAINED_CAPACITY);
            self.written.store(writer.group_end.0, Ordering::Release);
        }
        Ok(())
    }

    pub fn synced_position(&self) -> Position {
        Position(self.synced.load(Ordering::Acquire))
    }

    pub async fn sync(&self, position: Position) -> Result<(), StoreError> {
        let mut status = self.status.subscribe();
        while self.synced_position() < position {
            status.borrow_and_update().clone()?;
            self.signal.lock().is_sync_requested = true;
            self.signalled.notify_one();
            if self.synced_position() < position {
                status.changed().await.map_err(StoreError::unavailable)?;
            }
        }
        Ok(())
    }

    /// As [`sync`](Self::sync), for a thread that may block.
    pub fn sync_now(&self, position: Position) -> Result<(), StoreError> {
        futures::executor::block_on(self.sync(position))
    }

    pub fn check_health(&self) -> Result<(), StoreError> {
        self.status.borrow().clone()
    }

    pub fn check_liveness(&self) -> Result<(), StoreError> {
        self.writer.lock().failed_sync.clone().map_or(Ok(()), Err)
    }

    fn report_status(&self, status: Result<(), StoreError>) {
        match (self.status.send_replace(status.clone()), status) {
            (Ok(()), Err(error)) => tracing::error!(%error, "the journal cannot be written; nothing is acknowledged"),
            (Err(_), Ok(())) => tracing::info!("the journal is writable again"),
            _ => {}
        }
    }

    pub fn stop(&self) {
        self.signal.lock().is_stopped = true;
        self.signalled.notify_one();
    }

    /// `clock_file` is saved before each sync, so that no step of the wall clock can expire an acknowledged batch.
    pub fn sync_until_stopped(&self, mut clock_file: ClockFile) {
        let mut refreshed_at = Instant::now();
        loop {
            let mut signal = self.signal.lock();
            self.signalled.wait_while_for(
                &mut signal,
                |signal| !signal.is_sync_requested && !signal.is_stopped,
                IDLE_SYNC_INTERVAL,
            );
            signal.is_sync_requested = false;
            let is_stopped = signal.is_stopped;
            drop(signal);
            let started_at = Instant::now();
            if started_at - refreshed_at >= IDLE_SYNC_INTERVAL / 2 || !self.reserve.has_write_budget() {
                self.reserve.refresh();
                refreshed_at = started_at;
            }
            let clock_result = clock_file.save_if_stale().map_err(StoreError::unavailable);
            self.report_status(clock_result.and_then(|()| self.sync_once()).and_then(|()| self.rotate_if_due()));
            if is_stopped {
                let writer = self.writer.lock();
                _ = writer.segment.file.set_len(writer.length);
                return;
            }
            std::thread::sleep(MIN_SYNC_INTERVAL.saturating_sub(started_at.elapsed()));
        }
    }

    fn sync_once(&self) -> Result<(), StoreError> {
        let mut writer = self.writer.lock();
        self.write_pending(&mut writer, self.appended.load(Ordering::Acquire))?;
        let (segment, length, newest) = (writer.segment.clone(), writer.length, writer.group_end);
        drop(writer);
        self.sync_segment(&segment, length, newest)
    }

    fn sync_segment(&self, segment: &Segment, length: u64, newest: Position) -> Result<(), StoreError> {
        if newest > self.synced_position() {
            if let Err(error) = segment.file.sync_data() {
                let error = StoreError::Unavailable(format!("a sync failed, and only a restart can recover: {error}"));
                self.writer.lock().failed_sync = Some(error.clone());
                return Err(error);
            }
            self.synced.store(newest.0, Ordering::Release);
            segment.write_header(length).map_err(StoreError::unavailable)?;
        }
        Ok(())
    }

    fn rotate_if_due(&self) -> Result<(), StoreError> {
        let writer = self.writer.lock();
        let is_due = writer.length >= segment::MAX_SEGMENT_BYTES
            || writer.first_written_at.is_some_and(|at| at.elapsed() >= MAX_SEGMENT_AGE);
        let number = writer.number;
        drop(writer);
        if !is_due {
            return Ok(());
        }
        let recycled_path = self.recycled.take();
        let next = Arc::new(
            Segment::create(&self.directory, number + 1, recycled_path.as_deref()).map_err(StoreError::unavailable)?,
        );
        let mut writer = self.writer.lock();
        let segment = std::mem::replace(&mut writer.segment, next);
        let length = std::mem::replace(&mut writer.length, HEADER_SIZE as u64);
        // A recycled file keeps its old frames until it is closed, so its age counts even if nothing is written.
        (writer.number, writer.first_written_at) = (number + 1, recycled_path.map(|_| Instant::now()));
        let newest = Position(self.written.load(Ordering::Acquire));
        drop(writer);
        let synced = self.sync_segment(&segment, length, newest);
        let trimmed = segment.file.set_len(length).map_err(StoreError::unavailable);
        self.closed.lock().push_back((number, newest));
        synced.and(trimmed)
    }

    /// Returns the position of the last batch of `key`, unless a checkpoint covers it.
    pub fn get_last_unsaved(&self, key: Key) -> Option<Position> {
        self.pending.lock().unsaved.get(&key).map(|(_, last)| *last)
    }

    /// Records that a checkpoint covers the batches of `key` up to `position`.
    pub fn mark_saved(&self, key: Key, position: Position) {
        let unsaved = &mut self.pending.lock().unsaved;
        match unsaved.get_mut(&key) {
            Some((first, last)) if *last > position => *first = Position(position.0 + 1).max(*first),
            _ => drop(unsaved.remove(&key)),
        }
    }

    /// Returns the last position of the closed segments that checkpoints cover, and the index entries to save first.
    pub fn find_reclaimable(&self) -> Option<(Position, IndexEntries)> {
        let closed = self.closed.lock();
        closed.front()?;
        let pending = self.pending.lock();
        let needed = pending.unsaved.values().map(|(first, _)| *first).min();
        let (_, last) = closed.iter().take_while(|(_, last)| needed.is_none_or(|needed| *last < needed)).last()?;
        Some((*last, pending.index_entries.clone()))
    }

    /// Retires the segments up to `position`, now that the archive has them and `index_entries` on the disk.
    pub fn reclaim_segments(&self, position: Position, index_entries: &IndexEntries) -> Result<(), StoreError> {
        let mut pending = self.pending.lock();
        pending.index_entries.retain(|lookup_key, entry| index_entries.get(lookup_key) != Some(entry));
        pending.index_entries.shrink_to_fit();
        drop(pending);
        let oldest = || self.closed.lock().front().copied().filter(|(_, last)| *last <= position);
        while let Some((number, _)) = oldest() {
            self.recycled.retire(&segment::build_path(&self.directory, number)).map_err(StoreError::unavailable)?;
            self.closed.lock().pop_front();
            // One at a time, so that no power cut restores a segment without its successor.
            segment::sync_directory(&self.directory).map_err(StoreError::unavailable)?;
        }
        Ok(())
    }
}
