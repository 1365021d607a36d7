//! One conversation's core behind a lock, and the execution of its actions.
//!
//! A live conversation has no task of its own. Whichever task brings it an input also executes the resulting actions,
//! so a frame goes from the sender's task to the recipient's send queue with no hop.

use super::agent_memory::AgentAccount;
use super::blob_reader::{BlobRequests, read_blobs, run_blocking};
use super::local_agent::{LocalAgentSession, LocalAgentTask, run_local_agent};
use super::outbound_queue::{self, ConnectionSlot};
use super::scheduler::LowPriorityScheduler;
use super::storage_quota::StorageQuota;
use super::timers::{TimerEntry, Timers};
use super::worker_pool::{self, WorkerPool};
use crate::agent::{Output, TurnLoader};
use crate::clock::{self, StoreClock};
use crate::conversation::{BlobId, Command, Offset, Outcome, RequestId, SessionEpoch, StoredTurns};
use crate::memory::{Account, Charge, MIN_CHARGE_BYTES, MemoryBudget};
use crate::prefetch;
use crate::relay::core::{Action, CacheItems, CacheKey, Context, ConversationCore, LoadPlan, LocalInput, NodeConfig};
use crate::relay::{buffer_pool, keys};
use crate::store::{Key, Position, Store, StoreError, Subscriber};
use crate::wire::{Channel, Fault, InboundFrame, PastMessage, Timestamp};
use async_trait::async_trait;
use dashmap::DashMap;
use parking_lot::Mutex;
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Duration;
use tokio::sync::{Notify, Semaphore, mpsc, oneshot};
use tokio_util::task::TaskTracker;

const SYNC_RETRY_DELAY: Duration = Duration::from_millis(100);
/// How far a built-in agent may run ahead of the store.
const MAX_UNAPPLIED_BYTES: usize = 4 << 20;
/// Bounds the threads and the memory of the reads that merge a history's parts.
static HISTORY_BUILD_PERMITS: Semaphore = Semaphore::const_new(4);

pub(crate) type OutboundQueue = outbound_queue::OutboundQueue<SessionHandle>;
pub(crate) type SessionEvent = outbound_queue::SessionEvent<SessionHandle>;
pub(crate) type Worker = worker_pool::Worker<SessionHandle>;
pub(super) type Core = ConversationCore<ConnectionSlot<SessionHandle>>;

/// What all of a node's live conversations share.
pub(super) struct Node {
    pub store: Arc<dyn Store>,
    pub clock: Arc<StoreClock>,
    pub config: NodeConfig,
    pub memory: MemoryBudget,
    pub conversations: DashMap<Key, Arc<LiveConversation>>,
    pub storage_quota: StorageQuota,
    /// Takes the keys of the conversations that have run reports, if there is a webhook.
    pub reporting_keys: Option<mpsc::UnboundedSender<Key>>,
    pub timers: Timers<LiveConversation>,
    pub scheduler: LowPriorityScheduler<(Weak<LiveConversation>, SessionEpoch)>,
    pub workers: WorkerPool<SessionHandle>,
    /// The runs of built-in agents that delay a shutdown.
    pub run_tracker: TaskTracker,
}

impl Node {
    pub async fn sync(&self, position: Position) -> Result<(), StoreError> {
        let _timer = (position > self.store.synced_position()).then(|| self.config.metrics.sync_latency.start_timer());
        self.store.sync(position).await
    }
}

pub(super) struct LiveConversation {
    node: Arc<Node>,
    key: Key,
    weak_self: Weak<Self>,
    state: Mutex<State>,
    /// Notified on [`Action::WakeHandles`].
    changed: Notify,
}

struct State {
    core: Core,
    timer: TimerEntry,
    /// The generation of the storage quota whose status the core has.
    quota_generation: u32,
    local_agent_waker: Option<Waker>,
    cache_charge: Option<Box<Charge>>,
    responders: Vec<(RequestId, oneshot::Sender<Outcome>)>,
}

impl LiveConversation {
    /// Creates the conversation, and starts to read it from the store.
    pub fn load(node: Arc<Node>, key: Key) -> Arc<Self> {
        let (timer, quota_generation, local_agent_waker, cache_charge, responders) = Default::default();
        let state = Mutex::new(State {
            core: Core::new(rand::random()),
            timer,
            quota_generation,
            local_agent_waker,
            cache_charge,
            responders,
        });
        let conversation =
            Arc::new_cyclic(|weak| Self { node, key, weak_self: weak.clone(), state, changed: Notify::new() });
        let this = conversation.clone();
        tokio::spawn(async move {
            let result = this.node.store.open(key, this.weak_self.clone()).await;
            this.update(|core, context| match result {
                Ok(stored) => core.handle_opened(stored, context),
                Err(error) => core.handle_store_error(error, context),
            });
        });
        conversation
    }

    pub fn node(&self) -> &Node {
        &self.node
    }

    pub fn key(&self) -> Key {
        self.key
    }

    /// Calls `query` under the lock. It must give the core no input.
    pub fn with_core<T>(&self, query: impl FnOnce(&mut Core) -> T) -> T {
        query(&mut self.state.lock().core)
    }

    /// Gives the core an input, and executes the resulting actions.
    pub fn update<T>(self: &Arc<Self>, input: impl FnOnce(&mut Core, Context<'_>) -> T) -> T {
        self.update_state(clock::now(), |state, context| input(&mut state.core, context))
    }

    /// Calls `check` after each change until it returns a value. The caller must hold a handle.
    pub async fn wait_until<T>(self: &Arc<Self>, mut check: impl FnMut(&mut Core, Context<'_>) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(value) = self.update(&mut check) {
                return value;
            }
            changed.await;
        }
    }

    /// Proposes a command. The receiver fails if the conversation is aborted before the command is applied.
    pub fn submit_request<'c>(
        self: &Arc<Self>,
        build_command: impl FnOnce(RequestId) -> Command<'c>,
    ) -> oneshot::Receiver<Outcome> {
        let (responder, outcome) = oneshot::channel();
        self.update_state(clock::now(), |state, context| {
            state.responders.extend(state.core.submit_request(build_command, context).map(|id| (id, responder)));
        });
        outcome
    }

    pub fn handle_timer(self: &Arc<Self>, deadline: Timestamp, now: Timestamp) {
        self.update_state(now, |state, _| {
            state.timer.mark_fired(deadline);
            state.core.handle_timeout();
        });
    }

    /// Runs a session's low-priority output, and returns its cost.
    pub fn handle_scheduled(self: &Arc<Self>, session_epoch: SessionEpoch) -> usize {
        let (mut state, context) = (self.state.lock(), self.create_context(clock::now()));
        state.core.handle_scheduled(session_epoch);
        self.execute_actions(&mut state, context);
        state.core.transmit_cost()
    }

    /// Reads the blobs that `plan` names, from this node's unsaved ones or from the store, without holding the lock.
    pub async fn read_blobs<T>(
        &self,
        mut plan: impl FnMut(&Core) -> (Vec<BlobId>, T),
    ) -> Result<(Vec<Vec<u8>>, T), StoreError> {
        let mut plan_with_unsaved = |core: &mut Core| -> (BlobRequests, T) {
            let (ids, planned) = plan(core);
            (ids.into_iter().map(|id| (id, core.copy_unsaved_blob(id))).collect(), planned)
        };
        read_blobs(&*self.node.store, self.key, || self.with_core(&mut plan_with_unsaved)).await
    }

    async fn load_cache_items(&self, key: CacheKey) -> Result<CacheItems, StoreError> {
        let account = self.with_core(|core| self.get_account(core));
        let _load_permit = account.acquire_load_permit().await;
        let _build_permit =
            if matches!(key, CacheKey::History(..)) { HISTORY_BUILD_PERMITS.acquire().await.ok() } else { None };
        let plan_load = |core: &Core| {
            let plan = LoadPlan::new(core.conversation(), key);
            (plan.as_ref().map(LoadPlan::blob_ids).unwrap_or_default(), plan)
        };
        match self.read_blobs(plan_load).await? {
            (_, None) => Ok(Vec::new()),
            (blobs, Some(plan)) if plan.is_cpu_intensive() => run_blocking(move || plan.decode(blobs)).await,
            (blobs, Some(plan)) => Ok(plan.decode(blobs)?),
        }
    }

    /// A shared conversation has its own account, so that no member can slow its creator's other conversations.
    fn get_account(&self, core: &Core) -> Arc<Account> {
        let owner = core.conversation().metadata().map(|metadata| {
            (metadata.is_shared, if metadata.is_shared { &*metadata.name } else { &*metadata.subject })
        });
        self.node.memory.conversations.get_account(owner)
    }

    fn update_cache_charge(&self, State { core, cache_charge, .. }: &mut State) {
        let byte_count = core.cached_bytes();
        if byte_count < MIN_CHARGE_BYTES {
            *cache_charge = None;
        } else {
            cache_charge.get_or_insert_with(|| Box::new(self.get_account(core).create_charge())).set_size(byte_count);
        }
    }

    fn create_context(&self, process_time: Timestamp) -> Context<'_> {
        let now = self.node.clock.to_store_time(process_time);
        Context { now, wall_time: self.node.clock.to_wall_time(now), key: &self.key, config: &self.node.config }
    }

    fn update_state<T>(self: &Arc<Self>, now: Timestamp, input: impl FnOnce(&mut State, Context<'_>) -> T) -> T {
        let (mut state, context) = (self.state.lock(), self.create_context(now));
        let result = input(&mut state, context);
        self.execute_actions(&mut state, context);
        result
    }

    fn execute_actions(self: &Arc<Self>, state: &mut State, context: Context<'_>) {
        let Node { store, clock, timers, .. } = &*self.node;
        let synced_position = store.synced_position();
        while let Some(action) = state.core.poll_action(synced_position, context) {
            self.execute(action, state, context);
        }
        self.update_cache_charge(state);
        if let Some(deadline) = state.core.deadline() {
            timers.arm(self, &mut state.timer, clock.to_process_time(deadline));
        }
    }

    fn execute(
        self: &Arc<Self>,
        action: Action<ConnectionSlot<SessionHandle>>,
        state: &mut State,
        context: Context<'_>,
    ) {
        let (node, core, key) = (&*self.node, &mut state.core, self.key);
        let create_handle = |session_epoch| SessionHandle { conversation: self.clone(), session_epoch };
        match action {
            Action::Append(batch) => {
                if let Some(position) = node.store.append(key, &batch) {
                    core.handle_appended(position, &batch, context);
                }
                buffer_pool::recycle(batch);
            }
            Action::Sync(position) => {
                let this = self.clone();
                tokio::spawn(async move {
                    if this.node.sync(position).await.is_err() {
                        tokio::time::sleep(SYNC_RETRY_DELAY).await;
                    }
                    this.update(|core, _| core.handle_sync_finished());
                });
            }
            Action::SaveCheckpoint(checkpoint) => {
                let this = self.clone();
                tokio::spawn(async move {
                    let is_saved = this.node.store.save_checkpoint(key, *checkpoint).await.is_ok();
                    this.update(|core, context| core.handle_checkpoint_result(is_saved, context));
                });
            }
            Action::PutSummary { owner, summary } => {
                let this = self.clone();
                tokio::spawn(async move {
                    let total = this.node.store.put_summary(owner, key, summary.map(|summary| *summary)).await;
                    let is_stored = total.map(|total| this.node.storage_quota.record_total(owner, total)).is_ok();
                    this.update(|core, context| core.handle_summary_result(is_stored, context));
                });
            }
            Action::Load(cache_key) => {
                let this = self.clone();
                tokio::spawn(async move {
                    let result = this.load_cache_items(cache_key).await;
                    this.update(|core, context| core.handle_load_result(cache_key, result, context));
                });
            }
            Action::PutIndexEntry { lookup_key, expires_at } => {
                node.store.put_index_entry(keys::index_key(&lookup_key), key, expires_at);
            }
            Action::CollectRunReports => _ = node.reporting_keys.as_ref().map(|keys| keys.send(key)),
            Action::CheckNode(other) if node.store.is_node_alive(other) => {}
            Action::CheckNode(other) => core.handle_node_loss(other, context),
            Action::SelectAgent { allows_remote } => {
                let selection = node.workers.select(core.agent_name(), key, allows_remote, &*node.store);
                core.handle_agent_selection(selection, context);
            }
            Action::StartLocalAgent(session_epoch) => {
                if let Some(agent) = node.workers.get_built_in(core.agent_name()) {
                    let task =
                        LocalAgentTask::new(create_handle(session_epoch), agent.clone(), node.run_tracker.clone());
                    tokio::spawn(run_local_agent(task));
                }
            }
            Action::WakeLocalAgent => state.local_agent_waker.take().into_iter().for_each(Waker::wake),
            Action::WakeHandles => self.changed.notify_waiters(),
            Action::Respond(request_id, outcome) => {
                if let Some(index) = state.responders.iter().position(|(id, _)| *id == request_id) {
                    _ = state.responders.swap_remove(index).1.send(*outcome);
                    state.responders.shrink_to_fit();
                }
            }
            Action::SessionAttached { connection, session_id, session_epoch } => {
                if !connection.notify(SessionEvent::Attached { session_id, session: create_handle(session_epoch) }) {
                    core.handle_disconnect(session_epoch);
                }
            }
            Action::SessionClosed { connection, session } => _ = connection.notify(SessionEvent::Closed(session)),
            Action::WaitForCapacity { connection, session_epoch } => {
                connection.add_write_waiter(create_handle(session_epoch));
            }
            Action::Schedule { session_epoch, is_replay: true } if node.scheduler.try_admit_replay(context.now) => {
                core.handle_scheduled(session_epoch);
            }
            Action::Schedule { session_epoch, .. } => node.scheduler.enqueue((self.weak_self.clone(), session_epoch)),
            Action::Close { due } => {
                node.store.close(key, due);
                self.unregister(state);
            }
            Action::Abort { is_corrupt } => {
                if is_corrupt {
                    node.store.quarantine(key, context.now + context.config.limits.retention);
                }
                self.unregister(state);
            }
        }
    }

    /// Returns the requests and messages that are not superseded.
    pub(super) async fn load_turns(&self) -> Result<StoredTurns, StoreError> {
        let account = self.with_core(|core| self.get_account(core));
        let _permits = (account.acquire_load_permit().await, HISTORY_BUILD_PERMITS.acquire().await);
        let plan_blobs = |core: &Core| {
            let plan = core.conversation().plan_turns_read();
            (plan.blobs().to_vec(), plan)
        };
        let (blobs, plan) = self.read_blobs(plan_blobs).await?;
        run_blocking(move || plan.read_turns(blobs)).await
    }

    fn unregister(self: &Arc<Self>, state: &mut State) {
        state.responders.clear();
        self.node.timers.disarm(self, &mut state.timer);
        self.node.conversations.remove_if(&self.key, |_, registered| Arc::ptr_eq(registered, self));
    }
}

impl Subscriber for LiveConversation {
    fn on_batches(&self, batches: Vec<(Position, Vec<u8>)>) {
        if let Some(this) = self.weak_self.upgrade() {
            this.update(|core, context| core.handle_batches(batches, context));
        }
    }

    fn on_error(&self, error: StoreError) {
        tracing::debug!(conversation = %self.key, %error, "the conversation's subscription has failed");
        if let Some(this) = self.weak_self.upgrade() {
            this.update(|core, context| core.handle_store_error(error, context));
        }
    }
}

/// How a connection reaches one of its sessions. Each `now` is in process time.
#[derive(Clone)]
pub(crate) struct SessionHandle {
    conversation: Arc<LiveConversation>,
    session_epoch: SessionEpoch,
}

impl SessionHandle {
    pub fn session_epoch(&self) -> SessionEpoch {
        self.session_epoch
    }

    pub fn prefetch(&self) {
        prefetch::prefetch_value(&*self.conversation);
    }

    /// Passes on a received frame. Call [`flush_received`](Self::flush_received) after the last of a read.
    pub fn receive(&self, frame: InboundFrame<'_>, now: Timestamp) {
        let (mut state, context) = (self.conversation.state.lock(), self.conversation.create_context(now));
        let quota = &self.conversation.node.storage_quota;
        if state.quota_generation != quota.generation() {
            state.quota_generation = quota.generation();
            state.core.update_storage_status(|owner| quota.get_status(owner));
        }
        state.core.handle_frame(self.session_epoch, frame, context);
    }

    /// Stores and forwards the frames received so far.
    pub fn flush_received(&self, now: Timestamp) {
        self.conversation.update_state(now, |state, _| state.core.flush_received(self.session_epoch));
    }

    /// Reports that bytes are arriving, though a large message is still incomplete.
    pub fn record_slow_input(&self, now: Timestamp) {
        self.conversation.update_state(now, |state, context| state.core.handle_slow_input(self.session_epoch, context));
    }

    pub fn notify_writable(&self) {
        self.conversation.update(|core, _| core.handle_writable(self.session_epoch));
    }

    /// Reports that the connection has closed.
    pub fn disconnect(&self, now: Timestamp) {
        self.conversation.update_state(now, |state, _| state.core.handle_disconnect(self.session_epoch));
    }
}

#[async_trait]
impl TurnLoader for SessionHandle {
    async fn load_turns(&self) -> Result<StoredTurns, Fault> {
        let conversation = &self.conversation;
        let load_turns = async {
            conversation.node.store.catch_up(conversation.key).await?;
            // The agent's claim of its prompt must survive a crash before its request has any effect.
            conversation.node.store.flush(conversation.with_core(|core| core.position()))?;
            conversation.load_turns().await
        };
        load_turns.await.map_err(|error| {
            tracing::warn!(conversation = %conversation.key, %error, "cannot read the conversation for its agent");
            Fault::custom("AGENT_FAILED", "the conversation cannot be read from the store")
        })
    }
}

impl AgentAccount for SessionHandle {
    fn get_account(&self) -> Arc<Account> {
        self.conversation.with_core(|core| self.conversation.get_account(core))
    }

    fn is_pool_contended(&self) -> bool {
        self.conversation.node.memory.conversations.is_contended()
    }

    fn unread_bytes(&self) -> usize {
        let backlog = self.conversation.with_core(|core| core.conversation().backlog_size(Channel::USER));
        usize::try_from(backlog.bytes).unwrap_or(0)
    }
}

impl LocalAgentSession for SessionHandle {
    fn read_input(&self, message_capacity: Option<usize>, waker: &Waker) -> LocalInput {
        self.conversation.update_state(clock::now(), |state, context| {
            let input = state.core.read_local_input(self.session_epoch, message_capacity, context);
            // A detached agent must not replace its successor's waker.
            if !matches!(input, LocalInput::Detached) {
                state.local_agent_waker = Some(waker.clone());
            }
            input
        })
    }

    fn submit_outputs(&self, outputs: Vec<Output>) {
        self.conversation.update(|core, context| core.handle_local_output(self.session_epoch, outputs, context));
    }

    fn get_settled_offset(&self) -> Option<Offset> {
        self.conversation.with_core(|core| {
            let is_settled = !core.has_pending_batches() && !core.conversation().has_backlog();
            is_settled.then(|| core.conversation().log().end())
        })
    }

    async fn load_context(&self, until: Offset) -> Result<Vec<PastMessage>, StoreError> {
        let account = self.get_account();
        let _permit = account.acquire_load_permit().await;
        let plan_blobs = |core: &Core| {
            let plan = core.conversation().plan_context_read_before(until, &[]);
            (plan.blobs().to_vec(), plan)
        };
        let (blobs, plan) = self.conversation.read_blobs(plan_blobs).await?;
        let messages = run_blocking(move || plan.messages(blobs)).await?;
        Ok(messages.into_iter().map(|message| message.past).collect())
    }

    fn is_backpressured(&self) -> bool {
        let is_store_backpressured = self.conversation.node.store.is_backpressured();
        self.conversation.with_core(|core| {
            core.has_local_agent() && (is_store_backpressured || core.unapplied_bytes() > MAX_UNAPPLIED_BYTES)
        })
    }
}
