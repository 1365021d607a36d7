//! Finds the conversations that need a node: those that are due, those of dead nodes, and those dispatched here.

use super::keys::{Bucket, FencingToken, format_node_id, parse_key};
use super::node::Node;
use super::scripts::POSTPONE_DUE;
use super::subscription::SubscriptionTable;

use crate::conversation::NodeId;
use crate::store::error::StoreError;
use crate::store::key::Key;
use crate::wire::Timestamp;
use futures::future::{join_all, try_join_all};
use parking_lot::Mutex;
use redis::cmd;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::Instant;

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// A due conversation that is not opened becomes due again after this delay.
const DUE_RETRY_DELAY: Duration = Duration::from_secs(5);
/// Members read from one of a bucket's sorted sets at a time.
const PAGE_SIZE: usize = 64;

pub(super) struct Scheduler {
    node: Arc<Node>,
    subscriptions: Arc<SubscriptionTable>,
    poll_at: Mutex<Instant>,
}

impl Scheduler {
    pub fn new(node: Arc<Node>, subscriptions: Arc<SubscriptionTable>) -> Self {
        Self { node, subscriptions, poll_at: Mutex::new(Instant::now()) }
    }

    pub async fn wait_for_due(&self) -> Vec<Key> {
        let node = &self.node;
        loop {
            let poll_at = *self.poll_at.lock();
            _ = tokio::time::timeout_at(poll_at, node.due_queue.wait_for_dispatch()).await;
            let mut due = node.due_queue.take_dispatched();
            if Instant::now() >= poll_at {
                *self.poll_at.lock() = Instant::now() + POLL_INTERVAL;
                // Also while Redis is full, since expiry frees memory.
                if node.check_connectivity().is_ok() {
                    // The live nodes partition the buckets. A brief overlap is harmless.
                    let ((rank, node_count), now) = (node.membership.compute_rank(), node.clock.now());
                    let polls = Bucket::all().skip(rank).step_by(node_count).map(|bucket| self.take_due(bucket, now));
                    due.extend(join_all(polls).await.into_iter().flatten().flatten());
                }
                // Checked after the poll, during which Redis may have failed and ended every subscription.
                if node.check_connectivity().is_ok() {
                    due.extend(node.due_queue.list_failed().into_iter().filter(|key| self.needs_reopening(*key)));
                }
            }
            if !due.is_empty() {
                return due.into_iter().collect();
            }
        }
    }

    fn needs_reopening(&self, key: Key) -> bool {
        // Removed before the check, so that a concurrent failure inserts it again.
        self.node.due_queue.remove_failed(key);
        let is_closed = self.subscriptions.get(key).is_none_or(|subscription| !subscription.has_subscriber());
        if is_closed {
            self.node.due_queue.insert_failed(key);
        }
        is_closed
    }

    async fn take_due(&self, bucket: Bucket, now: Timestamp) -> Result<Vec<Key>, StoreError> {
        let (shard, due_set) = (self.node.routes.get_shard(bucket)?, bucket.key("due"));
        let members: Vec<Vec<u8>> =
            shard.query(cmd("ZRANGE").arg(&due_set).arg((0, now.0, "BYSCORE", "LIMIT", 0, PAGE_SIZE))).await?;
        if members.is_empty() {
            return Ok(Vec::new());
        }
        let mut postpone = POSTPONE_DUE.key(&due_set);
        postpone.arg((now + DUE_RETRY_DELAY).0).arg(&members);
        shard.invoke::<()>(&postpone).await?;
        let keys: Vec<Key> = members.iter().filter_map(|member| parse_key(member)).collect();
        let mut open: Vec<_> = keys.iter().filter_map(|key| self.subscriptions.get(*key)).collect();
        open.retain(|subscription| subscription.has_subscriber());
        try_join_all(open.iter().map(|subscription| subscription.renew_lease(&self.node))).await?;
        Ok(keys)
    }
}

/// The oldest live node makes the conversations of dead nodes due.
pub(super) async fn reap_dead_nodes(node: Arc<Node>) {
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        for dead in node.membership.list_dead().into_iter().filter(|_| node.membership.compute_rank().0 == 0) {
            match reap_node(&node, dead).await {
                Ok(0) => {}
                Ok(conversations) => {
                    tracing::info!(node = format_node_id(dead), conversations, "a node missed its heartbeat timeout");
                }
                Err(error) => tracing::debug!(%error, "a dead node's conversations cannot be released yet"),
            }
        }
    }
}

/// Returns the number of followers evicted.
async fn reap_node(node: &Node, dead: NodeId) -> Result<usize, StoreError> {
    let (prefix, mut total_count) = (format_node_id(dead), 0);
    for bucket in Bucket::all() {
        let mut range = cmd("ZRANGE");
        range.arg(bucket.key("open")).arg((
            format!("[{prefix}"),
            format!("({prefix}~"),
            "BYLEX",
            "LIMIT",
            0,
            PAGE_SIZE,
        ));
        loop {
            let members: Vec<Vec<u8>> = node.routes.get_shard(bucket)?.query(&range).await?;
            if !node.membership.list_dead().contains(&dead) {
                return Ok(total_count);
            }
            let evictions = members.iter().filter_map(|member| {
                let (token, key) = member.split_first_chunk()?;
                Some(node.evict_follower(parse_key(key)?, FencingToken(*token)))
            });
            let evicted_count = try_join_all(evictions).await?.len();
            total_count += evicted_count;
            if evicted_count < PAGE_SIZE {
                break;
            }
        }
    }
    node.membership.remove_node(&node.routes, dead).await.map(|()| total_count)
}
