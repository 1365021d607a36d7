//! The routing table: which shard serves each bucket.

use super::keys::{BUCKET_COUNT, Bucket};
use super::shard::Shard;
use crate::store::error::StoreError;
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub(super) struct Routes {
    buckets: [Mutex<Route>; BUCKET_COUNT],
    /// Why some bucket has no shard.
    failure: Mutex<Option<StoreError>>,
    /// Set while some shard is out of memory.
    capacity_error: Mutex<Option<StoreError>>,
    /// Whether `capacity_error` is set, for readers that must not take a lock.
    is_full: AtomicBool,
}

#[derive(Default)]
struct Route {
    shard: Option<Arc<Shard>>,
    /// Whether this node is subscribed to the bucket's channel. A shard unsubscribes it when the slot moves.
    is_subscribed: bool,
}

impl Routes {
    pub fn new() -> Self {
        Self {
            buckets: std::array::from_fn(|_| Mutex::default()),
            failure: Mutex::new(None),
            capacity_error: Mutex::new(None),
            is_full: AtomicBool::new(false),
        }
    }

    pub fn check_health(&self) -> Result<(), StoreError> {
        self.failure.lock().clone().map_or(Ok(()), Err)
    }

    pub fn check_capacity(&self) -> Result<(), StoreError> {
        self.capacity_error.lock().clone().map_or(Ok(()), Err)
    }

    pub fn is_full(&self) -> bool {
        self.is_full.load(Relaxed)
    }

    /// Returns the previous failure.
    pub fn replace_failure(&self, failure: Option<StoreError>) -> Option<StoreError> {
        std::mem::replace(&mut *self.failure.lock(), failure)
    }

    /// Returns the previous error.
    pub fn replace_capacity_error(&self, error: Option<StoreError>) -> Option<StoreError> {
        self.is_full.store(error.is_some(), Relaxed);
        std::mem::replace(&mut *self.capacity_error.lock(), error)
    }

    pub fn get_shard(&self, bucket: Bucket) -> Result<Arc<Shard>, StoreError> {
        let moving = || StoreError::Unavailable(format!("slot {} is moving between servers", bucket.slot()));
        self.buckets[bucket.0].lock().shard.clone().ok_or_else(|| self.check_health().err().unwrap_or_else(moving))
    }

    /// Lists every shard with one of its buckets, chosen at random so that one slot's move delays no caller for long.
    pub fn list_shards(&self) -> Result<Vec<(Arc<Shard>, Bucket)>, StoreError> {
        let mut shards = Vec::new();
        for bucket in Bucket::all_from_random_start() {
            let shard = self.get_shard(bucket)?;
            if !shards.iter().any(|(known, _)| Arc::ptr_eq(known, &shard)) {
                shards.push((shard, bucket));
            }
        }
        Ok(shards)
    }

    /// The bucket's channel must be subscribed to on `shard`.
    pub fn set_shard(&self, bucket: Bucket, shard: Option<Arc<Shard>>) {
        let _previous =
            std::mem::replace(&mut *self.buckets[bucket.0].lock(), Route { is_subscribed: shard.is_some(), shard });
    }

    pub fn mark_unsubscribed(&self, bucket: Bucket) {
        self.buckets[bucket.0].lock().is_subscribed = false;
    }

    pub fn is_served_by(&self, bucket: Bucket, shard: &Arc<Shard>) -> bool {
        let route = self.buckets[bucket.0].lock();
        route.is_subscribed && route.shard.as_ref().is_some_and(|known| Arc::ptr_eq(known, shard))
    }
}
