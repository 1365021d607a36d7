//! Keeps the routing table consistent with the servers, and fails the subscriptions of a bucket that loses its shard.

use super::keys::Bucket;
use super::message::Message;
use super::node::Node;
use super::shard::Shard;
use super::subscription::SubscriptionTable;
use super::topology::{Address, Topology};
use crate::store::error::StoreError;
use futures::future::{join_all, try_join_all};
use parking_lot::Mutex;
use redis::{PushInfo, PushKind, Value};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

const REFRESH_INTERVAL: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_millis(200);

pub(super) struct TopologyMonitor {
    router: Arc<Router>,
    topology: Topology,
    required_replicas: Option<usize>,
    shards: HashMap<Address, Arc<Shard>>,
    /// The primary of each bucket.
    primaries: Vec<Address>,
}

/// The part of the monitor that connection callbacks use.
struct Router {
    node: Arc<Node>,
    subscriptions: Arc<SubscriptionTable>,
    /// Held while a bucket changes shards, so that its subscriptions fail before the next shard is used.
    change_lock: Mutex<()>,
}

impl TopologyMonitor {
    /// Connects to every primary.
    pub async fn start(
        node: Arc<Node>,
        subscriptions: Arc<SubscriptionTable>,
        mut topology: Topology,
        required_replicas: Option<usize>,
    ) -> Result<Self, StoreError> {
        let primaries = topology.find_primaries().await?;
        let router = Arc::new(Router { node, subscriptions, change_lock: Mutex::new(()) });
        let mut monitor = Self { router, topology, required_replicas, shards: HashMap::new(), primaries };
        monitor.connect_primaries().await?;
        for (address, shard) in &monitor.shards {
            let (online, required) = (shard.refresh_status(required_replicas).await?, shard.required_replicas());
            if online < required {
                let cause =
                    format!("Redis at {address} has {online} replicas online, and {required} must confirm each write");
                return Err(StoreError::InvalidConfig(cause));
            }
        }
        Ok(monitor)
    }

    pub async fn run(mut self) {
        let (mut logged_error, mut refreshed_at) = (None, Instant::now());
        loop {
            tokio::time::sleep(RETRY_INTERVAL).await;
            if self.router.node.routes.check_health().is_ok() && refreshed_at.elapsed() < REFRESH_INTERVAL {
                continue;
            }
            refreshed_at = Instant::now();
            // While no sentinel responds, the primary that was last reported stays in use.
            let discovery = self.topology.find_primaries().await.map(|primaries| self.primaries = primaries);
            let error = self.connect_primaries().await.and(discovery).err().map(|error| error.to_string());
            if error != logged_error {
                match &error {
                    None => tracing::info!("Redis is reachable again"),
                    Some(error) => tracing::warn!(%error, "Redis is unreachable"),
                }
                logged_error = error;
            }
            self.update_capacity();
        }
    }

    async fn connect_primaries(&mut self) -> Result<(), StoreError> {
        let required: HashSet<&Address> = self.primaries.iter().collect();
        let results = join_all(required.iter().map(|address| self.route_primary(address))).await;
        self.shards.extend(results.iter().flatten().map(|shard| (shard.address.clone(), shard.clone())));
        for (address, shard) in self.shards.iter().filter(|(address, _)| !required.contains(address)) {
            shard.fail(StoreError::Unavailable(format!("Redis at {address} is no longer a primary")));
        }
        self.shards.retain(|_, shard| !shard.failure.initialized());
        results.into_iter().try_for_each(|result| result.map(drop))?;

        let (node, _guard) = (&self.router.node, self.router.change_lock.lock());
        let shards = node.routes.list_shards()?;
        node.replication.set_expects_replicas(shards.iter().any(|(shard, _)| shard.required_replicas() > 0));
        node.routes.replace_failure(None);
        Ok(())
    }

    /// Publishes whether any shard is out of memory, and logs each change.
    pub fn update_capacity(&self) {
        let error = self.shards.values().find_map(|shard| shard.check_capacity().err());
        match (self.router.node.routes.replace_capacity_error(error.clone()), error) {
            (None, Some(error)) => tracing::error!(%error, "sessions are refused until Redis has free memory"),
            (Some(_), None) => tracing::info!("Redis has free memory again"),
            _ => {}
        }
    }

    /// Routes the buckets of the primary at `address` to it.
    async fn route_primary(&self, address: &Address) -> Result<Arc<Shard>, StoreError> {
        let node = &self.router.node;
        let shard = match self.shards.get(address).filter(|shard| !shard.failure.initialized()) {
            Some(shard) => shard.clone(),
            None => self.connect_shard(address).await?,
        };
        shard.refresh_status(self.required_replicas).await?;
        if shard.required_replicas() > 0 {
            node.replication.set_expects_replicas(true);
        }
        let is_new =
            |bucket: &Bucket| self.primaries[bucket.0] == *address && !node.routes.is_served_by(*bucket, &shard);
        let buckets: Vec<Bucket> = Bucket::all().filter(is_new).collect();
        try_join_all(buckets.iter().map(|bucket| shard.subscribe(*bucket, node.id))).await?;

        let _guard = self.router.change_lock.lock();
        shard.failure.get().cloned().map_or(Ok(()), Err)?;
        for bucket in buckets {
            let moved = StoreError::Unavailable(format!("slot {} has moved to Redis at {address}", bucket.slot()));
            self.router.unroute_bucket(bucket, &moved);
            node.routes.set_shard(bucket, Some(shard.clone()));
        }
        Ok(shard)
    }

    async fn connect_shard(&self, address: &Address) -> Result<Arc<Shard>, StoreError> {
        let router = Arc::downgrade(&self.router);
        let on_push = move |push| _ = router.upgrade().map(|router| router.handle_push(push));
        let shard = Arc::new(Shard::connect(&self.topology.connector, address, on_push).await?);
        let (router, weak_shard, failure) =
            (Arc::downgrade(&self.router), Arc::downgrade(&shard), shard.failure.clone());
        tokio::spawn(async move {
            let error = failure.wait().await;
            if let Some((router, shard)) = router.upgrade().zip(weak_shard.upgrade()) {
                router.unroute_shard(&shard, error);
            }
        });
        Ok(shard)
    }
}

impl Router {
    fn handle_push(&self, push: PushInfo) {
        let node = &self.node;
        match (push.kind, push.data.as_slice()) {
            (PushKind::SMessage, [_, Value::BulkString(message)]) => match Message::parse(message) {
                Some(Message::Dispatch(key)) => node.due_queue.push_dispatched(key),
                Some(Message::Appended(key, notification)) => {
                    self.subscriptions
                        .get(key)
                        .inspect(|subscription| subscription.handle_notification(node, notification));
                }
                None => {}
            },
            (PushKind::SUnsubscribe, [Value::BulkString(channel), ..]) => {
                let buckets = Bucket::all().filter(|bucket| bucket.channel(node.id).as_bytes() == channel);
                buckets.for_each(|bucket| node.routes.mark_unsubscribed(bucket));
            }
            _ => {}
        }
    }

    fn unroute_shard(&self, shard: &Arc<Shard>, error: &StoreError) {
        let (routes, _guard) = (&self.node.routes, self.change_lock.lock());
        for bucket in Bucket::all() {
            if routes.get_shard(bucket).is_ok_and(|known| Arc::ptr_eq(&known, shard)) {
                if routes.replace_failure(Some(error.clone())).is_none() {
                    tracing::warn!(%error, "sessions are closed until Redis is reachable");
                }
                self.unroute_bucket(bucket, error);
            }
        }
    }

    fn unroute_bucket(&self, bucket: Bucket, error: &StoreError) {
        self.node.routes.set_shard(bucket, None);
        self.subscriptions.fail_bucket(&self.node, bucket, error);
        self.node.replication.invalidate(bucket);
    }
}
