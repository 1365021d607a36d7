//! [`RedisStore`]: the store contract, implemented on subscriptions, the routing table and their tasks.

use super::keys::{Bucket, blob_field, compute_ttl, index_entry_key, parse_key};
use super::message::Message;
use super::migration;
use super::monitor::TopologyMonitor;
use super::node::Node;
use super::options::RedisOptions;
use super::outbox::Outbox;
use super::scheduler::{self, Scheduler};
use super::scripts::{QUARANTINE, prepare_invocation};
use super::subscription::{Subscription, SubscriptionTable, subscription_ended};
use super::summaries;
use super::topology::Topology;
use crate::clock::StoreClock;
use crate::conversation::{BlobId, NodeId};
use crate::store::contract::{
    Checkpoint, ClusterMembership, IndexStore, LogStore, Position, Store, StoredConversation, Subscriber,
};
use crate::store::error::StoreError;
use crate::store::key::Key;
use crate::store::outbox::OutboxStore;
use crate::store::summary::{ConversationSummary, SummaryCursor, SummaryStore};
use crate::wire::Timestamp;
use async_trait::async_trait;
use redis::cmd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use tokio_util::task::AbortOnDropHandle;

/// Above this size of batches in flight to Redis, sockets are not read. A call holds about three copies of its bytes.
const MAX_PENDING_BYTES: usize = 16 << 20;
/// Blobs are read in small batches, so that appends can interleave.
const BLOB_READ_BATCH_SIZE: usize = 32;

/// A [`Store`] in Redis 7.0 or later, or in Valkey, which any number of nodes can share.
pub struct RedisStore {
    node: Arc<Node>,
    subscriptions: Arc<SubscriptionTable>,
    scheduler: Scheduler,
    outbox: Outbox,
    tasks: [AbortOnDropHandle<()>; 4],
}

impl RedisStore {
    /// Connects, and refuses a Redis that could evict live data or holds an unknown format. Data of format 1 is migrated,
    /// after a wait for the nodes of that format to stop. From then on the store reconnects by itself.
    pub async fn connect(options: &RedisOptions) -> Result<Self, StoreError> {
        let (node, subscriptions) = (Arc::new(Node::new()), Arc::new(SubscriptionTable::new()));
        let topology = Topology::new(options)?;
        let monitor = TopologyMonitor::start(node.clone(), subscriptions.clone(), topology, options.replicas).await?;
        monitor.update_capacity();
        let monitor_task = spawn_task(monitor.run());
        node.membership.resume_clock(&node.routes).await?;
        migration::migrate_all(&node).await?;
        node.membership.send_heartbeat(&node.routes).await?;
        let (member, tracker) = (node.clone(), node.clone());
        let tasks = [
            monitor_task,
            spawn_task(async move { member.membership.send_heartbeats(&member.routes).await }),
            spawn_task(async move { tracker.replication.run(&tracker.routes).await }),
            spawn_task(scheduler::reap_dead_nodes(node.clone())),
        ];
        Ok(Self {
            scheduler: Scheduler::new(node.clone(), subscriptions.clone()),
            outbox: Outbox(node.clone()),
            node,
            subscriptions,
            tasks,
        })
    }

    fn get_subscription(&self, key: Key) -> Result<Arc<Subscription>, StoreError> {
        self.subscriptions.get(key).ok_or_else(|| subscription_ended(key))
    }
}

impl Store for RedisStore {
    fn clock(&self) -> &Arc<StoreClock> {
        &self.node.clock
    }

    fn outbox(&self) -> &dyn OutboxStore {
        &self.outbox
    }

    fn check_health(&self) -> Result<(), StoreError> {
        self.node.check_health()
    }

    fn check_availability(&self) -> Result<(), StoreError> {
        self.node.check_connectivity()
    }

    fn check_liveness(&self) -> Result<(), StoreError> {
        let has_exited = self.tasks.iter().any(AbortOnDropHandle::is_finished);
        if has_exited { Err(StoreError::unavailable("a task of the Redis store has exited")) } else { Ok(()) }
    }
}

#[async_trait]
impl LogStore for RedisStore {
    async fn open(&self, key: Key, subscriber: Weak<dyn Subscriber>) -> Result<StoredConversation, StoreError> {
        let node = &self.node;
        let subscription = self.subscriptions.insert(node, key, subscriber)?;
        let open = async {
            match subscription.open(node).await {
                // It is of format 1 if a failover undid its conversion, or a frozen old node created it afterwards.
                Err(StoreError::InvalidConfig(_)) => migration::migrate_conversation(node, key).await?,
                result => return result,
            }
            subscription.open(node).await
        };
        open.await.inspect_err(|error| {
            subscription.end();
            match error {
                // Redis may have added this node as a follower regardless.
                StoreError::Unavailable(_) | StoreError::Full(_) => node.due_queue.insert_failed(key),
                _ => node.due_queue.remove_failed(key),
            }
        })
    }

    fn append(&self, key: Key, batch: &[u8]) -> Option<Position> {
        self.subscriptions.get(key)?.append(&self.node, batch);
        None
    }

    fn flush(&self, _: Position) -> Result<(), StoreError> {
        Ok(())
    }

    fn synced_position(&self) -> Position {
        self.node.replication.synced_position()
    }

    async fn sync(&self, position: Position) -> Result<(), StoreError> {
        self.node.replication.sync(position).await
    }

    async fn catch_up(&self, key: Key) -> Result<(), StoreError> {
        self.get_subscription(key)?.catch_up(&self.node).await
    }

    async fn save_checkpoint(&self, key: Key, checkpoint: Checkpoint) -> Result<(), StoreError> {
        self.get_subscription(key)?.save_checkpoint(&self.node, checkpoint).await
    }

    async fn read_blobs(&self, key: Key, ids: Vec<BlobId>) -> Result<Vec<Option<Vec<u8>>>, StoreError> {
        let (bucket, mut blobs) = (Bucket::of(key), Vec::new());
        let shard = self.node.routes.get_shard(bucket)?;
        for chunk in ids.chunks(BLOB_READ_BATCH_SIZE) {
            let fields: Vec<String> = chunk.iter().copied().map(blob_field).collect();
            blobs.extend(shard.query::<Vec<Option<Vec<u8>>>>(cmd("HMGET").arg(bucket.key(key)).arg(fields)).await?);
        }
        Ok(blobs)
    }

    fn close(&self, key: Key, due: Option<Timestamp>) {
        self.subscriptions.get(key).inspect(|subscription| subscription.close(&self.node, due));
    }

    /// If the call to Redis fails, the conversation stays in the `due` set, and is quarantined when it is next due.
    fn quarantine(&self, key: Key, default_expires_at: Timestamp) {
        let subscription = self.subscriptions.get(key).inspect(|subscription| subscription.end());
        let token = subscription.map_or_else(|| self.node.issue_token(), |subscription| subscription.token);
        let (mut call, now) = (prepare_invocation(&QUARANTINE, key, token), self.node.clock.now());
        call.arg(now.0).arg(default_expires_at.0).arg(compute_ttl(now, now));
        if let Ok(shard) = self.node.routes.get_shard(Bucket::of(key)) {
            tokio::spawn(async move { shard.invoke::<()>(&call).await });
        }
    }

    /// Followers on other nodes fail their next fencing check.
    async fn discard(&self, key: Key) -> Result<(), StoreError> {
        let bucket = Bucket::of(key);
        self.node.routes.get_shard(bucket)?.query(cmd("DEL").arg(bucket.key(key)).arg(bucket.log_key(key))).await
    }

    fn is_backpressured(&self) -> bool {
        self.node.pending_bytes.load(Relaxed) > MAX_PENDING_BYTES || self.node.routes.is_full()
    }
}

#[async_trait]
impl IndexStore for RedisStore {
    fn put_index_entry(&self, lookup_key: Key, key: Key, expires_at: Timestamp) {
        self.subscriptions
            .get(key)
            .inspect(|subscription| subscription.put_index_entry(&self.node, lookup_key, expires_at));
    }

    async fn get_index_entry(&self, lookup_key: Key) -> Result<Option<Key>, StoreError> {
        let shard = self.node.routes.get_shard(Bucket::of(lookup_key))?;
        let entry: Option<Vec<u8>> = shard.query(cmd("GET").arg(index_entry_key(lookup_key))).await?;
        Ok(entry.and_then(|key| parse_key(&key)))
    }
}

#[async_trait]
impl SummaryStore for RedisStore {
    async fn put_summary(&self, owner: Key, key: Key, summary: Option<ConversationSummary>) -> Result<u64, StoreError> {
        summaries::put_summary(&self.node, owner, key, summary).await
    }

    async fn read_stored_bytes(&self, owner: Key) -> Result<u64, StoreError> {
        summaries::read_stored_bytes(&self.node, owner).await
    }

    async fn list_summaries(
        &self,
        owner: Key,
        after: Option<SummaryCursor>,
        limit: usize,
    ) -> Result<Vec<(Key, ConversationSummary)>, StoreError> {
        summaries::list_summaries(&self.node, owner, after, limit).await
    }
}

#[async_trait]
impl ClusterMembership for RedisStore {
    fn node_id(&self) -> NodeId {
        self.node.id
    }

    fn is_node_alive(&self, node: NodeId) -> bool {
        node == self.node.id || self.node.membership.is_alive(node)
    }

    async fn wait_for_due(&self) -> Vec<Key> {
        self.scheduler.wait_for_due().await
    }

    fn publish_worker_load(&self, agent: &str, load: Option<usize>) {
        self.node.membership.set_worker_load(agent, load);
    }

    /// A lost request is repeated, since the conversation still has no agent.
    fn request_remote_dispatch(&self, key: Key, agent: &str, load: Option<usize>) -> bool {
        let Some(target) = self.node.membership.choose_node(agent, load) else { return false };
        let bucket = Bucket::of(key);
        if let Ok(shard) = self.node.routes.get_shard(bucket) {
            let publish = cmd("SPUBLISH").arg(bucket.channel(target)).arg(Message::encode_dispatch(key)).take();
            tokio::spawn(async move { shard.query::<()>(&publish).await });
        }
        true
    }
}

fn spawn_task(task: impl Future<Output = ()> + Send + 'static) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(task))
}
