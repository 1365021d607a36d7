//! Keeps disk space for start-up, deletion and expiry, which must all write before they free anything.
//!
//! Against the gateway's own writes there is a threshold of free space, below which it accepts no new data. Against
//! other writers there are preallocated files, which are deleted one at a time as space runs out.

use crate::store::error::StoreError;
use parking_lot::Mutex;
use rustix::fs::FallocateFlags;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::{fs, io};

const FILE_COUNT: usize = 4;
/// The size of each file, and the free space beside them below which the disk is full, as a share of the file system
/// up to a maximum.
const FILE_SHARE: u64 = 32;
const MAX_FILE_BYTES: u64 = 4 << 20;
const THRESHOLD_SHARE: u64 = 8;
const MAX_THRESHOLD_BYTES: u64 = 64 << 20;
/// A byte in the journal is also written to the archive's write-ahead log and to the archive.
const WRITE_AMPLIFICATION: u64 = 3;
/// With no length, the files add nothing to a copy or a backup of the directory.
#[cfg(target_os = "linux")]
const ALLOCATION_FLAGS: FallocateFlags = FallocateFlags::KEEP_SIZE;
#[cfg(not(target_os = "linux"))]
const ALLOCATION_FLAGS: FallocateFlags = FallocateFlags::empty();

pub(super) struct DiskReserve {
    directory: PathBuf,
    file_size: u64,
    threshold: u64,
    /// The number of files that are allocated.
    file_count: Mutex<usize>,
    is_full: AtomicBool,
    /// What the journal may write before the free space must be measured again.
    write_budget: AtomicI64,
}

impl DiskReserve {
    pub fn open(directory: &Path) -> io::Result<Self> {
        let status = rustix::fs::statvfs(directory)?;
        let capacity = status.f_blocks.saturating_mul(status.f_frsize);
        let reserve = Self {
            directory: directory.into(),
            file_size: (capacity / FILE_SHARE).min(MAX_FILE_BYTES),
            threshold: (capacity / THRESHOLD_SHARE).min(MAX_THRESHOLD_BYTES),
            file_count: Mutex::new(0),
            is_full: AtomicBool::new(false),
            write_budget: AtomicI64::new(i64::MAX),
        };
        let is_allocated = |index: &usize| reserve.build_path(*index).metadata().is_ok_and(|file| file.blocks() > 0);
        *reserve.file_count.lock() = (0..FILE_COUNT).take_while(is_allocated).count();
        reserve.refresh();
        Ok(reserve)
    }

    fn build_path(&self, index: usize) -> PathBuf {
        self.directory.join(format!("reserve.{index}"))
    }

    pub fn is_full(&self) -> bool {
        self.is_full.load(Relaxed)
    }

    pub fn check_capacity(&self) -> Result<(), StoreError> {
        if self.is_full() { Err(disk_full_error()) } else { Ok(()) }
    }

    pub fn has_write_budget(&self) -> bool {
        self.write_budget.load(Relaxed) > 0
    }

    pub fn record_write(&self, size: usize) {
        self.write_budget.fetch_sub(size as i64, Relaxed);
    }

    /// The free bytes outside the reserve's files. A file system that reports no size is taken to be unlimited.
    pub fn read_available_bytes(&self) -> u64 {
        let status = rustix::fs::statvfs(&self.directory).ok().filter(|status| status.f_blocks > 0);
        status.map_or(i64::MAX as u64, |status| status.f_bavail.saturating_mul(status.f_frsize).min(i64::MAX as u64))
    }

    /// Whether `size` bytes can be written without the next refresh deleting a file.
    pub fn can_grow_by(&self, size: u64) -> bool {
        self.read_available_bytes() >= size + self.file_size
    }

    /// Deletes files until `size` bytes are available, or none is left.
    pub fn make_available(&self, size: u64) {
        while self.read_available_bytes() < size && self.release_file() {}
    }

    /// Deletes one file. Returns false if none is left.
    pub fn release_file(&self) -> bool {
        let mut file_count = self.file_count.lock();
        let Some(index) = file_count.checked_sub(1) else { return false };
        *file_count = index;
        _ = fs::remove_file(self.build_path(index));
        true
    }

    /// Measures the free space, and deletes or allocates files to suit it.
    pub fn refresh(&self) {
        self.make_available(self.file_size / 2);
        let mut file_count = self.file_count.lock();
        let (mut available, mut is_refused) = (self.read_available_bytes(), false);
        while *file_count < FILE_COUNT && available >= 3 * self.file_size && !is_refused {
            // A file system that cannot preallocate has only the threshold. A disk quota shows only as this error.
            is_refused = self.allocate_file(*file_count).is_err_and(|error| is_out_of_space(&error));
            *file_count += usize::from(!is_refused);
            available = self.read_available_bytes();
        }
        // The margin keeps readiness from flapping.
        let required = self.threshold + if self.is_full() { self.threshold / 8 } else { 0 };
        let is_full = is_refused || available < required;
        let budget = (available.saturating_sub(self.threshold) / WRITE_AMPLIFICATION).max(self.threshold / 64).max(1);
        self.write_budget.store(if is_full { 0 } else { budget as i64 }, Relaxed);
        match (self.is_full.swap(is_full, Relaxed), is_full) {
            (false, true) => tracing::error!(available, "the disk is full; only reads, deletion and expiry work"),
            (true, false) => tracing::info!(available, "the disk has free space again"),
            _ => {}
        }
    }

    fn allocate_file(&self, index: usize) -> io::Result<()> {
        let path = self.build_path(index);
        let result = rustix::fs::fallocate(fs::File::create(&path)?, ALLOCATION_FLAGS, 0, self.file_size);
        Ok(result.inspect_err(|_| _ = fs::remove_file(&path))?)
    }
}

pub(super) fn is_out_of_space(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

pub(super) fn disk_full_error() -> StoreError {
    StoreError::Full("the free disk space is down to the reserve".into())
}
