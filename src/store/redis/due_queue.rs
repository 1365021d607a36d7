//! The conversations that are due on this node for a reason that Redis does not record.

use crate::store::key::Key;
use parking_lot::Mutex;
use std::collections::HashSet;
use tokio::sync::Notify;

/// Failed conversations returned at a time, so that a dispatch does not wait behind all of them.
const FAILED_BATCH_SIZE: usize = 4096;

#[derive(Default)]
pub(super) struct DueQueue {
    /// Dispatched here by other nodes.
    dispatched: Mutex<HashSet<Key>>,
    /// Those whose subscription failed. Each stays until it is opened again.
    failed: Mutex<HashSet<Key>>,
    dispatch_signal: Notify,
}

impl DueQueue {
    pub fn push_dispatched(&self, key: Key) {
        self.dispatched.lock().insert(key);
        self.dispatch_signal.notify_one();
    }

    pub async fn wait_for_dispatch(&self) {
        self.dispatch_signal.notified().await;
    }

    pub fn take_dispatched(&self) -> HashSet<Key> {
        std::mem::take(&mut *self.dispatched.lock())
    }

    pub fn insert_failed(&self, key: Key) {
        self.failed.lock().insert(key);
    }

    pub fn remove_failed(&self, key: Key) {
        self.failed.lock().remove(&key);
    }

    pub fn list_failed(&self) -> Vec<Key> {
        self.failed.lock().iter().take(FAILED_BATCH_SIZE).copied().collect()
    }
}
