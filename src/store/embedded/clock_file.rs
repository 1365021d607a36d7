//! Carries the store's clock from one process to the next, as a [`ClockAnchor`] in the file `clock`.

use super::segment::sync_directory;
use crate::clock::{self, ClockAnchor, StoreClock};
use crate::wire::Timestamp;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

const CLOCK_FILE: &str = "clock";
/// Bounds how far the store time goes back if the wall clock is set back between two processes.
const REFRESH_INTERVAL: Duration = Duration::from_mins(1);

pub(super) struct ClockFile {
    directory: PathBuf,
    clock: Arc<StoreClock>,
    saved: ClockAnchor,
}

impl ClockFile {
    /// Without the file, the store time is the wall time.
    pub fn open(directory: &Path) -> io::Result<Self> {
        let wall_time = clock::wall_time();
        let saved = match fs::read(directory.join(CLOCK_FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                ClockAnchor { store_time: wall_time, reference_time: wall_time }
            }
            result => {
                let invalid = |error| io::Error::other(format!("the file `{CLOCK_FILE}` is corrupt: {error}"));
                let [store_time, reference_time] =
                    serde_json::from_slice::<[u64; 2]>(&result?).map_err(invalid)?.map(Timestamp);
                ClockAnchor { store_time, reference_time }
            }
        };
        Ok(Self {
            directory: directory.into(),
            clock: Arc::new(StoreClock::starting_at(saved.extrapolate(wall_time))),
            saved,
        })
    }

    pub fn clock(&self) -> &Arc<StoreClock> {
        &self.clock
    }

    /// Saves a new anchor if the wall clock has stepped, or if the saved one is old. Only the former must succeed.
    pub fn save_if_stale(&mut self) -> io::Result<()> {
        let anchor = ClockAnchor { store_time: self.clock.now(), reference_time: clock::wall_time() };
        if anchor.has_step_since(self.saved) {
            self.write_anchor(anchor)?;
            self.saved = anchor;
        } else if self.saved.store_time + REFRESH_INTERVAL <= anchor.store_time {
            _ = self.write_anchor(anchor);
            self.saved = anchor;
        }
        Ok(())
    }

    fn write_anchor(&self, anchor: ClockAnchor) -> io::Result<()> {
        let temporary_path = self.directory.join("clock.tmp");
        let mut file = fs::File::create(&temporary_path)?;
        file.write_all(format!("[{}, {}]\n", anchor.store_time.0, anchor.reference_time.0).as_bytes())?;
        file.sync_all()?;
        fs::rename(temporary_path, self.directory.join(CLOCK_FILE))?;
        sync_directory(&self.directory)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_store_time_continues_after_a_step_of_the_wall_clock_and_a_restart() {
        let (directory, step) = (tempfile::tempdir().unwrap(), Duration::from_hours(48));
        for store_time in [Timestamp(clock::wall_time().0 - step.as_millis() as u64), clock::wall_time() + step] {
            // After a step, the running store's clock and the wall clock differ like this.
            let mut file = ClockFile::open(directory.path()).unwrap();
            file.clock = Arc::new(StoreClock::starting_at(store_time));
            file.save_if_stale().unwrap();
            let resumed = ClockFile::open(directory.path()).unwrap().clock().now();
            assert!(resumed.0.abs_diff(store_time.0) < 60_000, "{resumed:?} after {store_time:?}");
        }
    }
}
