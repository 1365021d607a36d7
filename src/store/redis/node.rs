//! The state that the Redis store's tasks share.

use super::due_queue::DueQueue;
use super::keys::{Bucket, FencingToken};
use super::membership::{self, Membership};
use super::replication::ReplicationTracker;
use super::routes::Routes;
use super::scripts::prepare_release;
use crate::clock::StoreClock;
use crate::conversation::NodeId;
use crate::store::error::StoreError;
use crate::store::key::Key;
use crate::wire::Timestamp;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};

pub(super) struct Node {
    pub id: NodeId,
    pub clock: Arc<StoreClock>,
    /// The size of the batches that are appended here, and not yet stored in Redis.
    pub pending_bytes: Arc<AtomicUsize>,
    pub routes: Routes,
    pub replication: ReplicationTracker,
    pub membership: Membership,
    pub due_queue: DueQueue,
    token_count: AtomicU32,
}

impl Node {
    pub fn new() -> Self {
        let id = membership::generate_node_id();
        // It only moves forward, so it starts at zero until the store time is read from Redis.
        let clock = Arc::new(StoreClock::starting_at(Timestamp(0)));
        Self {
            id,
            pending_bytes: Arc::default(),
            routes: Routes::new(),
            replication: ReplicationTracker::new(),
            membership: Membership::new(id, clock.clone()),
            clock,
            due_queue: DueQueue::default(),
            token_count: AtomicU32::new(0),
        }
    }

    pub fn issue_token(&self) -> FencingToken {
        FencingToken::new(self.id, self.token_count.fetch_add(1, Relaxed))
    }

    /// Fails unless every shard and its replicas respond.
    pub fn check_connectivity(&self) -> Result<(), StoreError> {
        self.routes.check_health()?;
        self.membership.check_health()?;
        self.replication.check_health()
    }

    pub fn check_health(&self) -> Result<(), StoreError> {
        self.check_connectivity().and_then(|()| self.routes.check_capacity())
    }

    /// Removes a dead node's follower, which makes the conversation due.
    pub async fn evict_follower(&self, key: Key, token: FencingToken) -> Result<(), StoreError> {
        self.routes.get_shard(Bucket::of(key))?.invoke(&prepare_release(key, token, None, None, self.clock.now())).await
    }

    /// Evicts the `followers` whose node is not in the membership hash, as after a failover that lost its entry.
    pub fn evict_unlisted_followers(self: &Arc<Self>, key: Key, followers: &str) {
        let tokens = followers.split_whitespace().filter_map(|token| FencingToken::parse(token.as_bytes()));
        for token in tokens.filter(|token| token.node().is_some_and(|node| self.membership.is_unlisted(node))) {
            let node = self.clone();
            tokio::spawn(async move { node.evict_follower(key, token).await });
        }
    }
}
