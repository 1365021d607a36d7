//! Full segments that the archive covers, kept briefly to be overwritten. A busy journal that made new files would
//! spend more on the kernel's fresh pages and blocks than on its writes.

use super::segment;
use parking_lot::Mutex;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

const EXTENSION: &str = "spare";
/// Short, since a recycled segment still has the frames of conversations that may have been deleted.
const TTL: Duration = Duration::from_secs(3);

/// Oldest first.
pub(super) struct RecycledSegments(Mutex<Vec<(PathBuf, Instant)>>);

impl RecycledSegments {
    /// Deletes the recycled segments that the last process left in `directory`.
    pub fn open(directory: &Path) -> io::Result<Self> {
        for file in fs::read_dir(directory)? {
            let path = file?.path();
            if path.extension().is_some_and(|extension| extension == EXTENSION) {
                fs::remove_file(path)?;
            }
        }
        Ok(Self(Mutex::default()))
    }

    /// Removes `segment` from the journal, and keeps its file if it is full.
    pub fn retire(&self, segment: &Path) -> io::Result<()> {
        if segment.metadata()?.len() < segment::MAX_SEGMENT_BYTES {
            return fs::remove_file(segment);
        }
        let recycled_path = segment.with_extension(EXTENSION);
        fs::rename(segment, &recycled_path)?;
        self.0.lock().push((recycled_path, Instant::now()));
        Ok(())
    }

    pub fn take(&self) -> Option<PathBuf> {
        self.0.lock().pop().map(|(path, _)| path)
    }

    /// On a full disk, every one has expired.
    pub fn delete_expired(&self, is_disk_full: bool) -> io::Result<()> {
        let unused: Vec<_> =
            self.0.lock().extract_if(.., |(_, since)| is_disk_full || since.elapsed() >= TTL).collect();
        unused.into_iter().map(|(path, _)| fs::remove_file(path)).fold(Ok(()), Result::and)
    }
}
