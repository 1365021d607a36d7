//! Positions, and how far replicas have confirmed them.
//!
//! A position is local to this node: it counts the batches that the node has read, over all conversations. Whatever has a
//! position is already on a primary, so one round of `WAIT` confirms all positions assigned before it.

use super::keys::{BUCKET_COUNT, Bucket};
use super::routes::Routes;
use crate::store::contract::Position;
use crate::store::error::StoreError;
use futures::future::try_join_all;
use parking_lot::Mutex;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};
use tokio::sync::Notify;

const ROUND_INTERVAL: Duration = Duration::from_millis(50);
/// Replicas that confirm nothing for this long make the store unhealthy.
const REPLICA_TIMEOUT: Duration = Duration::from_secs(5);
/// Positions are this far apart, and the remainder is their bucket.
const POSITION_STEP: u64 = BUCKET_COUNT as u64;

pub(super) struct ReplicationTracker {
    /// Above every position assigned.
    next: AtomicU64,
    /// Positions below this are confirmed.
    confirmed: AtomicU64,
    /// For each bucket, positions below this came from a shard that has failed.
    invalid_below: [AtomicU64; BUCKET_COUNT],
    expects_replicas: AtomicBool,
    /// Since when rounds have failed, and why.
    failing: Mutex<Option<(Instant, StoreError)>>,
    sync_requested: Notify,
    round_ended: Notify,
}

impl ReplicationTracker {
    pub fn new() -> Self {
        Self {
            next: AtomicU64::new(POSITION_STEP),
            confirmed: AtomicU64::new(POSITION_STEP),
            invalid_below: std::array::from_fn(|_| AtomicU64::new(0)),
            expects_replicas: AtomicBool::new(false),
            failing: Mutex::new(None),
            sync_requested: Notify::new(),
            round_ended: Notify::new(),
        }
    }

    /// Assigns a position to something that has just been read from `bucket`.
    pub fn assign_position(&self, bucket: Bucket) -> Position {
        let base = self.next.fetch_add(POSITION_STEP, SeqCst);
        if !self.expects_replicas.load(SeqCst) {
            self.confirmed.fetch_max(base + POSITION_STEP, SeqCst);
        }
        Position(base + bucket.0 as u64)
    }

    pub fn synced_position(&self) -> Position {
        Position(self.confirmed.load(SeqCst) - 1)
    }

    pub fn set_expects_replicas(&self, expects: bool) {
        self.expects_replicas.store(expects, SeqCst);
    }

    /// Fails every position assigned for `bucket` so far, since the next shard's replicas cannot confirm them.
    pub fn invalidate(&self, bucket: Bucket) {
        self.invalid_below[bucket.0].store(self.next.load(SeqCst), SeqCst);
    }

    pub fn check_health(&self) -> Result<(), StoreError> {
        match &*self.failing.lock() {
            Some((since, error)) if since.elapsed() > REPLICA_TIMEOUT => Err(error.clone()),
            _ => Ok(()),
        }
    }

    pub async fn sync(&self, position: Position) -> Result<(), StoreError> {
        loop {
            let (round_ended, is_confirmed) = (self.round_ended.notified(), position <= self.synced_position());
            if (1..self.invalid_below[(position.0 % POSITION_STEP) as usize].load(SeqCst)).contains(&position.0) {
                return Err(StoreError::Unavailable("the connection to Redis was lost".into()));
            }
            if is_confirmed {
                return Ok(());
            }
            self.check_health()?;
            self.sync_requested.notify_one();
            round_ended.await;
        }
    }

    /// Runs confirmation rounds for as long as it is polled.
    pub async fn run(&self, routes: &Routes) {
        loop {
            _ = tokio::time::timeout(ROUND_INTERVAL, self.sync_requested.notified()).await;
            let (target, started_at) = (self.next.load(SeqCst), Instant::now());
            let has_unconfirmed = target > self.confirmed.load(SeqCst);
            match if has_unconfirmed { wait_for_replicas(routes).await } else { Ok(()) } {
                Ok(()) => {
                    self.confirmed.fetch_max(target, SeqCst);
                    *self.failing.lock() = None;
                }
                Err(error) => {
                    self.failing.lock().get_or_insert_with(|| {
                        tracing::warn!(%error, "acks are delayed until replicas confirm");
                        (started_at, error)
                    });
                    tokio::time::sleep(ROUND_INTERVAL).await;
                }
            }
            self.round_ended.notify_waiters();
        }
    }
}

async fn wait_for_replicas(routes: &Routes) -> Result<(), StoreError> {
    let shards = routes.list_shards()?;
    let replicated = shards.iter().filter(|(shard, _)| shard.required_replicas() > 0);
    try_join_all(replicated.map(|(shard, bucket)| shard.wait_for_replicas(*bucket))).await.map(drop)
}
