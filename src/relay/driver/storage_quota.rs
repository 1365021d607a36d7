//! The owners that this node knows to have reached the storage quota.
//!
//! The store has the totals. A node learns one with each summary that it publishes, and at each handshake and request.

use crate::relay::core::{QuotaExceeded, StorageStatus};
use crate::store::{Key, Store, StoreError};
use parking_lot::Mutex;
use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

/// How soon this node notices that another has freed an owner's storage.
const REFRESH_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Debug, thiserror::Error)]
pub(crate) enum StorageError {
    #[error(transparent)]
    Quota(#[from] QuotaExceeded),
    #[error(transparent)]
    Store(#[from] StoreError),
}

pub(super) struct StorageQuota {
    quota: u64,
    /// Has no owner whose status is `Available`.
    statuses: Mutex<HashMap<Key, StorageStatus>>,
    /// Changes with `statuses`, so that a frame needs no lookup.
    generation: AtomicU32,
}

impl StorageQuota {
    pub fn new(quota: u64) -> Self {
        Self { quota, statuses: Mutex::default(), generation: AtomicU32::new(0) }
    }

    #[inline]
    pub fn generation(&self) -> u32 {
        self.generation.load(Ordering::Acquire)
    }

    pub fn get_status(&self, owner: Key) -> StorageStatus {
        self.statuses.lock().get(&owner).copied().unwrap_or_default()
    }

    pub fn record_total(&self, owner: Key, stored_bytes: u64) -> StorageStatus {
        let (status, mut statuses) = (StorageStatus::new(stored_bytes, self.quota), self.statuses.lock());
        let previous =
            if status == StorageStatus::Available { statuses.remove(&owner) } else { statuses.insert(owner, status) };
        if previous.unwrap_or_default() != status {
            tracing::info!(%owner, stored_bytes, ?status, "an owner's storage status has changed");
            self.generation.fetch_add(1, Ordering::Release);
        }
        status
    }

    pub async fn read_status(&self, owner: Key, store: &dyn Store) -> Result<StorageStatus, StoreError> {
        Ok(self.record_total(owner, store.read_stored_bytes(owner).await?))
    }

    /// It never returns.
    pub async fn refresh_periodically(&self, store: &dyn Store) {
        loop {
            tokio::time::sleep(REFRESH_INTERVAL).await;
            let owners: Vec<Key> = self.statuses.lock().keys().copied().collect();
            for owner in owners {
                _ = self.read_status(owner, store).await;
            }
        }
    }
}
