//! Opens a node's conversations, and runs the background tasks that serve them.

use super::conversation_handle::ConversationHandle;
use super::live_conversation::{Core, LiveConversation, Node, Worker};
use super::scheduler::LowPriorityScheduler;
use super::storage_quota::StorageQuota;
use super::timers::Timers;
use super::worker_pool::WorkerPool;
use crate::agent::Agent;
use crate::clock::StoreClock;
use crate::conversation::{ConversationLimits, Limits, LookupKey};
use crate::memory::MemoryBudget;
use crate::metrics::Metrics;
use crate::relay::core::NodeConfig;
use crate::relay::keys;
use crate::store::{Key, Position, Store, StoreError};
use crate::wire::{Channels, PeerRole};
use dashmap::DashMap;
use futures::{StreamExt, stream};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::mpsc;
use tokio_util::task::TaskTracker;

const DUE_OPEN_CONCURRENCY: usize = 64;
/// How often worker loads are published and the wall clock is checked for a step.
const REFRESH_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) struct ConversationRegistry {
    node: Arc<Node>,
}

impl ConversationRegistry {
    pub fn new(
        store: Arc<dyn Store>,
        limits: ConversationLimits,
        storage_quota: u64,
        channels: &Channels,
        built_in_agents: HashMap<String, Arc<dyn Agent>>,
        reporting_keys: Option<mpsc::UnboundedSender<Key>>,
        create_budget: impl FnOnce(&Metrics) -> MemoryBudget,
    ) -> Arc<Self> {
        let limits = Limits { reports_runs: reporting_keys.is_some(), ..limits.into() };
        let config = NodeConfig::new(store.node_id(), limits, channels);
        let node = Node {
            clock: store.clock().clone(),
            memory: create_budget(&config.metrics),
            config,
            conversations: DashMap::new(),
            storage_quota: StorageQuota::new(storage_quota),
            reporting_keys,
            timers: Timers::new(),
            scheduler: LowPriorityScheduler::new(),
            workers: WorkerPool::new(built_in_agents),
            run_tracker: TaskTracker::new(),
            store,
        };
        Arc::new(Self { node: Arc::new(node) })
    }

    pub fn store(&self) -> &dyn Store {
        &*self.node.store
    }

    pub fn clock(&self) -> &StoreClock {
        &self.node.clock
    }

    pub fn memory(&self) -> &MemoryBudget {
        &self.node.memory
    }

    pub fn metrics(&self) -> &Metrics {
        &self.node.config.metrics
    }

    /// Fires the deadlines of live and stored conversations. It never returns.
    pub async fn run(self: Arc<Self>) {
        let open_due = async {
            loop {
                let keys = stream::iter(self.store().wait_for_due().await);
                keys.for_each_concurrent(DUE_OPEN_CONCURRENCY, |key| self.open_due(key)).await;
            }
        };
        let refresh = async {
            loop {
                self.node.workers.publish_loads(self.store());
                self.clock().refresh_wall_offset();
                tokio::time::sleep(REFRESH_INTERVAL).await;
            }
        };
        let refresh_quota = self.node.storage_quota.refresh_periodically(self.store());
        tokio::join!(self.node.timers.run(LiveConversation::handle_timer), open_due, refresh, refresh_quota);
    }

    /// Runs low-priority output. It never returns, and needs a task of its own so that it can yield to the others.
    pub async fn run_scheduler(self: Arc<Self>) {
        let scheduler = &self.node.scheduler;
        scheduler
            .run(|(weak, session_epoch)| weak.upgrade().map_or(0, |live| live.handle_scheduled(session_epoch)))
            .await;
    }

    async fn open_due(&self, key: Key) {
        match self.open_latest(key).await {
            Ok(handle) => handle.notify_due(),
            // These have been logged, and the store makes the conversation due again.
            Err(StoreError::Unavailable(_) | StoreError::Full(_) | StoreError::Corrupt(_)) => {}
            Err(error) => tracing::error!(conversation = %key, %error, "cannot open the conversation"),
        }
    }

    /// Opens the conversation, reading it from the store if it is not live here. It need not exist.
    pub async fn open(&self, key: Key) -> Result<ConversationHandle, StoreError> {
        loop {
            let load = || LiveConversation::load(self.node.clone(), key);
            let conversation = self.node.conversations.entry(key).or_insert_with(load).clone();
            if let Some(handle) = ConversationHandle::acquire(conversation).await? {
                return Ok(handle);
            }
        }
    }

    /// As [`open`](Self::open), with every batch that other nodes had appended before the call.
    pub async fn open_latest(&self, key: Key) -> Result<ConversationHandle, StoreError> {
        let handle = self.open(key).await?;
        self.store().catch_up(key).await?;
        Ok(handle)
    }

    pub async fn open_if_live(&self, key: Key) -> Result<Option<ConversationHandle>, StoreError> {
        if self.node.conversations.contains_key(&key) { self.open(key).await.map(Some) } else { Ok(None) }
    }

    /// Opens the conversation that the index has for `lookup_key`.
    pub async fn find(&self, lookup_key: &LookupKey) -> Result<Option<ConversationHandle>, StoreError> {
        let Some(key) = self.store().get_index_entry(keys::index_key(lookup_key)).await? else { return Ok(None) };
        self.open_latest(key).await.map(Some)
    }

    /// The names of the agents that the gateway itself serves, in no particular order.
    pub fn built_in_names(&self) -> impl Iterator<Item = &str> {
        self.node.workers.built_in_names()
    }

    /// Whether the gateway itself serves `agent`.
    pub fn is_built_in(&self, agent: &str) -> bool {
        self.node.workers.get_built_in(agent).is_some()
    }

    /// Adds a worker, and dispatches the conversations that are waiting for its agent.
    pub fn register_worker(&self, worker: &Arc<Worker>) {
        self.node.workers.register(worker.clone(), self.store());
        for conversation in self.list_conversations() {
            conversation.update(|core, _| core.handle_worker_available(&worker.agent));
        }
    }

    /// Stops dispatching conversations to `worker`.
    pub fn unregister_worker(&self, worker: &Arc<Worker>) {
        self.node.workers.unregister(worker, self.store());
    }

    /// Updates the gauges, and returns all metrics.
    pub fn gather_metrics(&self) -> Vec<prometheus::proto::MetricFamily> {
        let (conversations, mut client_count, mut agent_count) = (self.list_conversations(), 0, 0);
        for conversation in &conversations {
            conversation.with_core(|core| {
                for role in core.connected_roles() {
                    *if role == PeerRole::Client { &mut client_count } else { &mut agent_count } += 1;
                }
            });
        }
        let metrics = self.metrics();
        metrics.tasks.set(tokio::runtime::Handle::current().metrics().num_alive_tasks() as i64);
        metrics.conversations.set(conversations.len() as i64);
        metrics.sessions.with_label_values(&["client"]).set(client_count);
        metrics.sessions.with_label_values(&["agent"]).set(agent_count);
        metrics.registry.gather()
    }

    /// How many conversations are in memory.
    pub fn live_count(&self) -> usize {
        self.node.conversations.len()
    }

    fn list_conversations(&self) -> Vec<Arc<LiveConversation>> {
        self.node.conversations.iter().map(|conversation| conversation.clone()).collect()
    }

    /// Stops the agents that delay a shutdown from starting runs, and waits until the output of their active runs has
    /// been applied, and so queued for the clients.
    pub async fn wait_for_active_runs(&self) {
        let run_tracker = &self.node.run_tracker;
        run_tracker.close();
        if !run_tracker.is_empty() {
            tracing::info!(run_count = run_tracker.len(), "waiting for the answers in progress");
            run_tracker.wait().await;
            let mut conversations = self.list_conversations();
            conversations.retain(|conversation| conversation.with_core(|core| core.has_local_agent()));
            wait_for_pending_batches(&conversations).await;
        }
    }

    /// Whether [`wait_for_active_runs`](Self::wait_for_active_runs) has been called.
    pub fn is_draining(&self) -> bool {
        self.node.run_tracker.is_closed()
    }

    /// Detaches the built-in agents, and waits until every batch is durable. Call it once the connections have closed.
    pub async fn drain(&self) -> Result<(), StoreError> {
        let conversations = self.list_conversations();
        conversations.iter().for_each(|conversation| conversation.update(Core::detach_local_agent));
        self.store().sync(wait_for_pending_batches(&conversations).await).await
    }

    /// Aborts every conversation, which breaks the reference cycles that keep the store alive.
    pub fn abort_all(&self) {
        for conversation in self.list_conversations() {
            let error = StoreError::Unavailable("the gateway has stopped".into());
            conversation.update(|core, context| core.handle_store_error(error, context));
        }
    }
}

/// Returns the newest applied position. The conversations stay open afterwards, so call it only during a shutdown.
async fn wait_for_pending_batches(conversations: &[Arc<LiveConversation>]) -> Position {
    let mut last_position = Position(0);
    for conversation in conversations {
        conversation.with_core(Core::add_handle);
        let position = conversation
            .wait_until(|core, _| (!core.has_pending_batches() || !core.is_open()).then(|| core.position()));
        last_position = last_position.max(position.await);
    }
    last_position
}
