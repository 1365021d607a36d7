//! Which nodes are alive, and the load of their workers. Safety never depends on it: it only schedules clean-up.

use super::keys::{MEMBERSHIP_BUCKET, format_node_id, membership_key, parse_node_id};
use super::routes::Routes;
use super::scripts::HEARTBEAT;
use crate::clock::{self, ClockAnchor, StoreClock};
use crate::conversation::NodeId;
use crate::store::contract::FORMAT_VERSION;
use crate::store::error::StoreError;
use crate::wire::Timestamp;
use parking_lot::{Mutex, RwLock};
use redis::cmd;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);
/// A node that sends no heartbeat for this long is dead.
pub(super) const NODE_TIMEOUT: Duration = Duration::from_secs(5);
/// Its conversations are released a little later, when every node that might open one agrees that it is dead.
const REAP_TIMEOUT: Duration = Duration::from_secs(6);
/// After a gap in its own heartbeats, a node waits this long for the others to reconnect, and to see that it has.
const RECONNECT_GRACE: Duration = Duration::from_secs(1);
/// Longer than any conversation's, since the hash holds the format version that keeps older nodes out.
pub(super) const MEMBERSHIP_TTL: Duration = Duration::from_hours(20 * 365 * 24);
/// A node's id is its start time, followed by this many random bits.
const RANDOM_BITS: u32 = 20;

pub(super) struct Membership {
    own_id: NodeId,
    /// Each heartbeat stores its time, and advances it to the latest that any node has stored.
    store_clock: Arc<StoreClock>,
    own_status: Mutex<NodeStatus>,
    view: RwLock<MembershipView>,
}

/// The JSON in a heartbeat. Unknown and missing fields are allowed, so that it can grow.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct NodeStatus {
    /// For each agent, the conversation count of the node's least loaded worker.
    loads: HashMap<String, usize>,
}

#[derive(Default)]
struct MembershipView {
    /// By node id: the age of the last heartbeat, and its status.
    nodes: BTreeMap<u64, (Duration, NodeStatus)>,
    read_at: Timestamp,
    /// The view is not trusted until it is read at or after this time.
    trusted_from: Timestamp,
    /// The error of the last heartbeat.
    failure: Option<StoreError>,
}

impl MembershipView {
    fn is_current(&self) -> bool {
        self.trusted_from <= self.read_at && clock::now() < self.read_at + NODE_TIMEOUT
    }

    /// Whether `node` is not listed, although it is old enough to have sent a heartbeat.
    fn is_unlisted(&self, node: NodeId) -> bool {
        !self.nodes.contains_key(&node.0) && Timestamp(node.0 >> RANDOM_BITS) + NODE_TIMEOUT < self.read_at
    }
}

pub(super) fn generate_node_id() -> NodeId {
    NodeId(clock::now().0 << RANDOM_BITS | rand::random_range(0..1 << RANDOM_BITS))
}

impl Membership {
    pub fn new(own_id: NodeId, store_clock: Arc<StoreClock>) -> Self {
        Self { own_id, store_clock, own_status: Mutex::default(), view: RwLock::default() }
    }

    pub fn check_health(&self) -> Result<(), StoreError> {
        let view = self.view.read();
        let stale = || StoreError::Unavailable(format!("this node's heartbeats were interrupted for {NODE_TIMEOUT:?}"));
        if view.is_current() { Ok(()) } else { Err(view.failure.clone().unwrap_or_else(stale)) }
    }

    pub fn is_alive(&self, node: NodeId) -> bool {
        let view = self.view.read();
        let has_timed_out = view.nodes.get(&node.0).is_some_and(|(age, _)| *age >= NODE_TIMEOUT);
        !(view.is_current() && (has_timed_out || view.is_unlisted(node)))
    }

    pub fn is_unlisted(&self, node: NodeId) -> bool {
        let view = self.view.read();
        view.is_current() && view.is_unlisted(node)
    }

    /// Lists the nodes whose conversations are to be released.
    pub fn list_dead(&self) -> Vec<NodeId> {
        let view = self.view.read();
        let dead = view.nodes.iter().filter(|(_, (age, _))| view.is_current() && *age >= REAP_TIMEOUT);
        dead.map(|(node, _)| NodeId(*node)).collect()
    }

    /// Returns this node's index among the live nodes, oldest first, and their count.
    pub fn compute_rank(&self) -> (usize, usize) {
        let (view, own_id) = (self.view.read(), self.own_id.0);
        let others = || view.nodes.iter().filter(|(node, (age, _))| **node != own_id && *age < NODE_TIMEOUT);
        (others().filter(|(node, _)| **node < own_id).count(), others().count() + 1)
    }

    pub fn set_worker_load(&self, agent: &str, load: Option<usize>) {
        let loads = &mut self.own_status.lock().loads;
        match load {
            Some(load) => loads.insert(agent.into(), load),
            None => loads.remove(agent),
        };
    }

    /// Returns the other node with the least loaded worker for `agent`, if its load is below `load`. That load is
    /// incremented locally, so that a burst of conversations is spread.
    pub fn choose_node(&self, agent: &str, load: Option<usize>) -> Option<NodeId> {
        let mut view = self.view.write();
        let others = view.nodes.iter_mut().filter(|(node, (age, _))| **node != self.own_id.0 && *age < NODE_TIMEOUT);
        let candidates = others.filter_map(|(node, (_, status))| Some((status.loads.get_mut(agent)?, *node)));
        let (min_load, node) = candidates.min().filter(|(min_load, _)| load.is_none_or(|load| **min_load < load))?;
        *min_load += 1;
        Some(NodeId(node))
    }

    /// Sets the store clock from the anchor of the last heartbeat, or to this node's time if there is none.
    pub async fn resume_clock(&self, routes: &Routes) -> Result<(), StoreError> {
        let shard = routes.get_shard(MEMBERSHIP_BUCKET)?;
        let anchor: (Option<u64>, Option<u64>) =
            shard.query(cmd("HMGET").arg(membership_key()).arg("store_time").arg("redis_time")).await?;
        let (seconds, microseconds): (u64, u64) = shard.query(&cmd("TIME")).await?;
        let extrapolate = |(store_time, redis_time)| {
            let anchor = ClockAnchor { store_time: Timestamp(store_time), reference_time: Timestamp(redis_time) };
            anchor.extrapolate(Timestamp(seconds * 1000 + microseconds / 1000))
        };
        self.store_clock.advance_to(anchor.0.zip(anchor.1).map_or_else(clock::now, extrapolate));
        Ok(())
    }

    pub async fn send_heartbeats(&self, routes: &Routes) {
        loop {
            tokio::time::sleep(HEARTBEAT_INTERVAL).await;
            let failure = self.send_heartbeat(routes).await.err();
            let previous = std::mem::replace(&mut self.view.write().failure, failure.clone());
            if let (None, Some(error), Ok(())) = (previous, failure, routes.check_health()) {
                tracing::warn!(%error, "Redis rejects this node's heartbeat");
            }
        }
    }

    pub async fn send_heartbeat(&self, routes: &Routes) -> Result<(), StoreError> {
        // A node that cannot reach every shard must time out, so that its sessions there are detached.
        routes.check_health()?;
        let (sent_at, status) = (clock::now(), serde_json::json!(*self.own_status.lock()).to_string());
        let mut call = HEARTBEAT.key(membership_key());
        call.arg(FORMAT_VERSION).arg(format_node_id(self.own_id)).arg(status).arg(MEMBERSHIP_TTL.as_millis() as u64);
        call.arg(self.store_clock.now().0);
        let (store_time, entries): (u64, Vec<(Vec<u8>, u64, String)>) =
            routes.get_shard(MEMBERSHIP_BUCKET)?.invoke(&call).await?;
        self.store_clock.advance_to(Timestamp(store_time));
        let parse_entry = |(node, age, status): &(Vec<u8>, u64, String)| {
            Some((
                parse_node_id(node)?.0,
                (Duration::from_millis(*age), serde_json::from_str(status).unwrap_or_default()),
            ))
        };
        let (mut view, received_at) = (self.view.write(), clock::now());
        if !view.nodes.is_empty() && received_at > view.read_at + (NODE_TIMEOUT - RECONNECT_GRACE) {
            view.trusted_from = received_at + RECONNECT_GRACE;
        }
        (view.nodes, view.read_at) = (entries.iter().filter_map(parse_entry).collect(), sent_at);
        Ok(())
    }

    pub async fn remove_node(&self, routes: &Routes, node: NodeId) -> Result<(), StoreError> {
        routes.get_shard(MEMBERSHIP_BUCKET)?.query(cmd("HDEL").arg(membership_key()).arg(format_node_id(node))).await
    }
}
