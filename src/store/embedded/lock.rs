//! The file lock that limits a data directory to one gateway.

use std::fs::{File, TryLockError};
use std::path::Path;

pub(super) struct DirectoryLock(File);

impl DirectoryLock {
    pub fn acquire(directory: &Path) -> Result<Self, TryLockError> {
        let file = File::create(directory.join("lock")).map_err(TryLockError::Error)?;
        file.try_lock().map(|()| Self(file))
    }
}

/// Closing the file is not enough: a child that another thread is starting has a copy of it until its `exec`.
impl Drop for DirectoryLock {
    fn drop(&mut self) {
        _ = self.0.unlock();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_of_the_descriptor_does_not_keep_the_directory_locked() {
        let directory = tempfile::tempdir().unwrap();
        let lock = DirectoryLock::acquire(directory.path()).unwrap();
        let _inherited = lock.0.try_clone().unwrap();
        assert!(matches!(DirectoryLock::acquire(directory.path()), Err(TryLockError::WouldBlock)));
        drop(lock);
        assert!(DirectoryLock::acquire(directory.path()).is_ok());
    }
}
