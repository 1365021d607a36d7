//! One live conversation as a state machine: inputs in, actions out, and a deadline.

use super::action::Action;
use super::connection::Connection;
use super::context::Context;
use super::dispatcher::{AgentSelection, Dispatcher};
use super::local_session::LocalInput;
use super::log_view::LogView;
use super::pending_work::{PendingWork, Scope, Step};
use super::read_cache::{CacheItems, CacheKey};
use super::remote_session::{RemoteSession, TransmitStep};
use super::replica::Replica;
use super::requests::{Completion, JoiningPeer, PendingRequests, Requester};
use super::session_table::SessionTable;
use super::storage_status::StorageStatus;
use super::ticker::{MIN_TICK_INTERVAL, Ticker};
use crate::agent::Output;
use crate::conversation::{Attach, BlobId, Command, Conversation, Effect, NodeId, Outcome, RequestId, SessionEpoch};
use crate::prefetch;
use crate::store::{Key, Position, StoreError, StoredConversation};
use crate::wire::{InboundFrame, PeerRole, Timestamp};
use std::collections::VecDeque;

/// A conversation that is live on one node.
///
/// After any input but [`handle_frame`](Self::handle_frame), call [`poll_action`](Self::poll_action) until it returns
/// `None`, and execute each action. Then call [`handle_timeout`](Self::handle_timeout) at the
/// [`deadline`](Self::deadline). An earlier call is harmless.
pub(crate) struct ConversationCore<C: Connection> {
    load_state: LoadState,
    replica: Replica,
    sessions: SessionTable<C>,
    requests: PendingRequests<C>,
    dispatcher: Dispatcher,
    ticker: Ticker,
    work: PendingWork,
    /// Holds no allocation between calls. The actions of an ordinary frame never pass through it.
    actions: VecDeque<Action<C>>,
    deadline: Option<Timestamp>,
    handle_count: u32,
    is_handle_wakeup_due: bool,
    is_syncing: bool,
}

pub(crate) enum LoadState {
    /// With the batches that arrived before the stored state.
    Loading(Vec<(Position, Vec<u8>)>),
    Open,
    /// Closed for being idle. The conversation needs a new core.
    Closed,
    Failed(Box<StoreError>),
}

/// Construction and queries.
impl<C: Connection> ConversationCore<C> {
    /// A core that waits for [`handle_opened`](Self::handle_opened). `seed` must be random: it distinguishes this
    /// core's batches and requests from every other's.
    pub fn new(seed: u64) -> Self {
        Self {
            load_state: LoadState::Loading(Vec::new()),
            replica: Replica::new(seed),
            sessions: SessionTable::new(),
            requests: PendingRequests::new(),
            dispatcher: Dispatcher::default(),
            ticker: Ticker::default(),
            work: PendingWork::default(),
            actions: VecDeque::new(),
            deadline: None,
            handle_count: 0,
            is_handle_wakeup_due: false,
            is_syncing: false,
        }
    }

    pub fn load_state(&self) -> &LoadState {
        &self.load_state
    }

    pub fn is_open(&self) -> bool {
        matches!(self.load_state, LoadState::Open)
    }

    pub fn conversation(&self) -> &Conversation {
        self.replica.conversation()
    }

    pub fn agent_name(&self) -> &str {
        self.conversation().metadata().map_or("", |metadata| &metadata.agent)
    }

    /// The position of the last batch applied.
    pub fn position(&self) -> Position {
        self.replica.position()
    }

    /// The bytes that were appended and have not been applied yet.
    pub fn unapplied_bytes(&self) -> usize {
        self.replica.pending().unapplied_bytes()
    }

    /// The cost of the output of the last processing, in the units of [`WORK_BUDGET`](super::remote_session::WORK_BUDGET).
    pub fn transmit_cost(&self) -> usize {
        self.work.transmit_cost()
    }

    /// The memory of the data that was read back from the store.
    pub fn cached_bytes(&self) -> usize {
        self.replica.cache().byte_count()
    }

    pub fn has_pending_batches(&self) -> bool {
        !self.replica.pending().is_empty()
    }

    pub fn deadline(&self) -> Option<Timestamp> {
        self.deadline
    }

    pub fn is_publishing_summary(&self) -> bool {
        self.is_open() && self.replica.publisher().is_publishing()
    }

    pub fn has_local_agent(&self) -> bool {
        self.sessions.local().is_some()
    }

    /// The role of each session on this node's connections.
    pub fn connected_roles(&self) -> impl Iterator<Item = PeerRole> {
        let current = self.sessions.remote().iter();
        current.filter(|remote| remote.driver().find_session(self.conversation()).is_some()).map(RemoteSession::role)
    }

    /// A copy of a blob that the store does not have yet.
    pub fn copy_unsaved_blob(&mut self, blob_id: BlobId) -> Option<Vec<u8>> {
        self.replica.copy_unsaved_blob(blob_id)
    }
}

/// Inputs from the store and the timer.
impl<C: Connection> ConversationCore<C> {
    pub fn handle_opened(&mut self, stored: StoredConversation, context: Context<'_>) {
        let LoadState::Loading(early_batches) = &mut self.load_state else { return };
        let early_batches = std::mem::take(early_batches);
        if let Some((position, snapshot)) = stored.snapshot
            && let Err(error) = self.replica.restore(position, &snapshot)
        {
            return self.handle_store_error(error.into(), context);
        }
        self.load_state = LoadState::Open;
        self.handle_batches(stored.batches.into_iter().chain(early_batches), context);
        // The id of a session that the replayed batches removed may now be indexed for another conversation.
        let conversation = self.replica.conversation();
        self.actions.retain(|action| match action {
            Action::PutIndexEntry { lookup_key, .. } => conversation.has_lookup_key(lookup_key),
            _ => true,
        });
        self.replica.require_checkpoint();
        // This core is new, so any session that is attached to this node lost its connection with an earlier core.
        self.handle_node_loss(context.config.node_id, context);
    }

    /// Batches from the store's subscription, in order, whichever nodes appended them.
    pub fn handle_batches(&mut self, batches: impl IntoIterator<Item = (Position, Vec<u8>)>, context: Context<'_>) {
        if let LoadState::Loading(early_batches) = &mut self.load_state {
            return early_batches.extend(batches);
        }
        if let Some((first, last)) = self.replica.pending().waiting_range() {
            self.work.request(Scope::Range(first, last));
        }
        batches.into_iter().for_each(|(position, batch)| self.handle_appended(position, &batch, context));
        self.request_full_processing(context.now);
    }

    /// Applies `batch`, which is at `position` in the stream.
    pub fn handle_appended(&mut self, position: Position, batch: &[u8], context: Context<'_>) {
        if position <= self.position() || !self.is_open() {
            return;
        }
        let applied = match self.replica.apply(position, batch, context.now) {
            Ok(applied) => applied,
            Err(error) => return self.handle_store_error(error.into(), context),
        };
        if let Some(range) = applied.waiting_range {
            self.sessions.handle_own_batch(range, &applied.effects, &self.replica.session_context(context));
        }
        for effect in applied.effects {
            self.apply_effect(effect, applied.is_own, applied.previous_position, context);
        }
        if applied.has_changes {
            self.work.request(Scope::All);
        }
    }

    /// Aborts the conversation without writing to the store. Its peers resume.
    pub fn handle_store_error(&mut self, error: StoreError, context: Context<'_>) {
        if matches!(self.load_state, LoadState::Closed | LoadState::Failed(_)) {
            return;
        }
        let is_corrupt = matches!(error, StoreError::Corrupt(_));
        if is_corrupt {
            tracing::error!(conversation = %context.key, %error, "cannot read the conversation");
        }
        self.actions.push_back(Action::Abort { is_corrupt });
        self.actions.extend(self.sessions.abort(is_corrupt, self.replica.conversation(), context.wall_time));
        self.actions.extend(self.requests.abort(is_corrupt, context.wall_time));
        (self.load_state, self.deadline, self.is_handle_wakeup_due) = (LoadState::Failed(Box::new(error)), None, true);
    }

    pub fn handle_sync_finished(&mut self) {
        self.is_syncing = false;
        self.work.request(Scope::All);
    }

    pub fn handle_checkpoint_result(&mut self, is_saved: bool, context: Context<'_>) {
        self.replica.handle_checkpoint_result(is_saved, context.now);
        self.work.request(Scope::All);
    }

    pub fn handle_summary_result(&mut self, is_stored: bool, context: Context<'_>) {
        let checkpoint = self.replica.handle_summary_result(is_stored, context.now).filter(|_| self.is_open());
        self.actions.extend(checkpoint.map(Action::SaveCheckpoint));
        self.work.request(Scope::All);
    }

    /// Applies the status that `get_status` returns for the conversation's owner to clients' later frames.
    pub fn update_storage_status(&mut self, get_status: impl FnOnce(Key) -> StorageStatus) {
        self.replica.set_storage_status(self.replica.publisher().owner().map(get_status).unwrap_or_default());
    }

    pub fn handle_load_result(&mut self, key: CacheKey, result: Result<CacheItems, StoreError>, context: Context<'_>) {
        if let Err(error) = &result {
            self.work.request(Scope::All);
            tracing::error!(conversation = %context.key, ?key, %error, "cannot load stored frames");
            self.sessions.close_waiting_readers(error, &mut self.replica.session_context(context));
            if self.sessions.local().is_some_and(|local| local.driver().is_waiting_for_load()) {
                self.detach_local_agent(context);
            }
        }
        self.replica.handle_load_result(key, result, context.now);
        self.sessions.request_local_wakeup();
        self.is_handle_wakeup_due |= self.handle_count > 0;
        for remote in self.sessions.remote().iter().filter(|remote| remote.driver().is_waiting_for_load()) {
            self.work.request(Scope::from_session(remote.session_epoch()));
        }
        self.request_full_processing(context.now);
    }

    /// Detaches the sessions whose connections were on `node`.
    pub fn handle_node_loss(&mut self, node: NodeId, context: Context<'_>) {
        self.replica.detach_node(node, context);
    }

    pub fn handle_timeout(&mut self) {
        self.work.request(Scope::All);
    }
}

/// Inputs from connections.
impl<C: Connection> ConversationCore<C> {
    /// Attaches the session whose `HAI` is `hello`. `SessionAttached` or `SessionClosed` follows.
    pub fn handle_hello(&mut self, connection: C, attach: Attach, hello: InboundFrame<'static>, context: Context<'_>) {
        let last_rx = attach.hello.as_ref().and_then(|hello| hello.last_rx);
        let peer = Box::new(JoiningPeer { connection, role: attach.role, hello, last_rx });
        let request_id = self.replica.propose_request(|id| Command::Attach(id, Box::new(attach)), context);
        self.requests.insert(request_id, Requester::Peer(peer));
        self.request_full_processing(context.now);
        if !self.is_open() {
            let is_corrupt =
                matches!(&self.load_state, LoadState::Failed(error) if matches!(**error, StoreError::Corrupt(_)));
            self.actions.extend(self.requests.abort(is_corrupt, context.wall_time));
        }
    }

    /// Adds a session's frame to the open batch. Call [`flush_received`](Self::flush_received) after the last of a read.
    pub fn handle_frame(&mut self, session_epoch: SessionEpoch, frame: InboundFrame<'_>, context: Context<'_>) {
        let (is_first_in_batch, size) = (self.replica.pending().is_empty(), frame.size);
        if is_first_in_batch {
            self.sessions.prefetch_table();
            prefetch::prefetch_value(self.conversation().sessions());
        }
        if let Some(remote) = self.sessions.get_mut(session_epoch) {
            remote.handle_frame(frame, &mut self.replica.session_context(context));
        }
        if is_first_in_batch {
            self.conversation().prefetch(size);
            self.sessions.prefetch_sessions();
        }
    }

    /// Stores and forwards the frames that the session has received.
    pub fn flush_received(&mut self, session_epoch: SessionEpoch) {
        self.sessions.prefetch_recipients(session_epoch);
        self.process_session(session_epoch);
    }

    /// Bytes are arriving on the session's connection, but a large message is still incomplete.
    pub fn handle_slow_input(&mut self, session_epoch: SessionEpoch, context: Context<'_>) {
        self.sessions.get_mut(session_epoch).into_iter().for_each(|remote| remote.handle_slow_input(context.now));
    }

    pub fn handle_writable(&mut self, session_epoch: SessionEpoch) {
        self.sessions.get_mut(session_epoch).into_iter().for_each(RemoteSession::handle_writable);
        self.process_session(session_epoch);
    }

    pub fn handle_scheduled(&mut self, session_epoch: SessionEpoch) {
        self.sessions.get_mut(session_epoch).into_iter().for_each(RemoteSession::handle_scheduled);
        self.process_session(session_epoch);
    }

    pub fn handle_disconnect(&mut self, session_epoch: SessionEpoch) {
        self.sessions.get_mut(session_epoch).into_iter().for_each(RemoteSession::handle_disconnect);
        self.work.request(Scope::All);
    }

    /// In a fan-out it is deferred, so that a burst of joins shares one pass over the sessions.
    fn request_full_processing(&mut self, now: Timestamp) {
        if self.sessions.is_fan_out() {
            self.defer_full_processing(now);
        } else {
            self.work.request(Scope::All);
        }
    }

    fn defer_full_processing(&mut self, now: Timestamp) {
        self.deadline = self.deadline.into_iter().chain([now + MIN_TICK_INTERVAL]).min();
    }

    /// In a fan-out, the other sessions are processed only if this one changes the conversation.
    fn process_session(&mut self, session_epoch: SessionEpoch) {
        self.work.request(if self.sessions.is_fan_out() { Scope::from_session(session_epoch) } else { Scope::All });
    }
}

/// Inputs from agent dispatch and the built-in agent.
impl<C: Connection> ConversationCore<C> {
    pub fn handle_agent_selection(&mut self, selection: AgentSelection<C>, context: Context<'_>) {
        self.dispatcher.handle_selection(&selection, context.now);
        let (requester, id, subject) = match selection {
            AgentSelection::BuiltIn { session_id } => (Requester::BuiltInAgent, session_id, None),
            AgentSelection::Worker { session_id, connection, subject } => {
                (Requester::Worker(connection), session_id, Some(subject))
            }
            AgentSelection::Remote | AgentSelection::Unavailable => return,
        };
        let node = context.config.node_id;
        let attach = Box::new(Attach { node, role: PeerRole::Agent, subject, id, hello: None, join: None });
        let request_id = self.replica.propose_request(|id| Command::Attach(id, attach), context);
        self.requests.insert(request_id, requester);
    }

    /// A worker for `agent` has connected to this node.
    pub fn handle_worker_available(&mut self, agent: &str) {
        if self.dispatcher.deadline(self.conversation()).is_some() && self.agent_name() == agent {
            self.dispatcher.retry_now();
            self.work.request(Scope::All);
        }
    }

    /// The store has made the conversation due here, possibly because another node wants one of this node's workers.
    pub fn handle_due(&mut self) {
        self.dispatcher.handle_remote_request(self.replica.conversation());
        self.work.request(Scope::All);
    }

    /// `message_capacity` is how many more finished messages the agent can queue, or `None` until it has its context.
    pub fn read_local_input(
        &mut self,
        session_epoch: SessionEpoch,
        message_capacity: Option<usize>,
        context: Context<'_>,
    ) -> LocalInput {
        let Some(local) = self.sessions.get_local_mut(session_epoch) else { return LocalInput::Detached };
        local.read_input(message_capacity, self.replica.log_view(context.now)).unwrap_or_else(|error| {
            tracing::error!(conversation = %context.key, %error, "the built-in agent cannot read the conversation");
            self.detach_local_agent(context);
            LocalInput::Detached
        })
    }

    /// Call after each read of frames, with the agent's output for them.
    pub fn handle_local_output(&mut self, session_epoch: SessionEpoch, outputs: Vec<Output>, context: Context<'_>) {
        if let Some(local) = self.sessions.get_local_mut(session_epoch)
            && local.submit_outputs(outputs, &mut self.replica.session_context(context))
        {
            self.work.request(Scope::All);
        }
    }

    pub fn detach_local_agent(&mut self, context: Context<'_>) {
        self.dispatcher.handle_local_agent_detached(context.now);
        if let Some(local) = self.sessions.remove_local() {
            local.driver().detach(&mut self.replica.session_context(context));
        }
        self.work.request(Scope::All);
    }
}

/// Inputs from the holders of handles, such as REST requests.
impl<C: Connection> ConversationCore<C> {
    /// Keeps the conversation open until [`remove_handle`](Self::remove_handle).
    pub fn add_handle(&mut self) {
        self.handle_count += 1;
    }

    pub fn remove_handle(&mut self) {
        self.handle_count -= 1;
        // A fan-out cannot have become idle.
        if !self.sessions.is_fan_out() {
            self.work.request(Scope::All);
        }
    }

    /// Proposes a command that has no outcome.
    pub fn submit_command(&mut self, command: &Command<'_>, context: Context<'_>) {
        self.replica.propose(command, context);
        self.work.request(Scope::All);
    }

    /// Proposes a command. `Respond` follows with the returned id, unless the conversation is aborted first.
    pub fn submit_request<'c>(
        &mut self,
        build_command: impl FnOnce(RequestId) -> Command<'c>,
        context: Context<'_>,
    ) -> Option<RequestId> {
        let request_id = self.is_open().then(|| self.replica.propose_request(build_command, context))?;
        self.requests.insert(request_id, Requester::Driver);
        self.work.request(Scope::All);
        Some(request_id)
    }

    /// Calls `read` on the log. If it returns `None`, try again after `WakeHandles` with the same `load_marker`, which
    /// starts as `None` and detects the failure of a load that `read` waits for.
    pub fn try_read_log<T>(
        &self,
        load_marker: &mut Option<u32>,
        read: impl FnOnce(LogView<'_>) -> Option<T>,
        context: Context<'_>,
    ) -> Result<Option<T>, StoreError> {
        let cache = self.replica.cache();
        if let LoadState::Failed(error) = &self.load_state {
            return Err((**error).clone());
        }
        if let Some(error) = load_marker.and_then(|failure_count| cache.failure_since(failure_count)) {
            return Err(error.clone());
        }
        let miss_count = cache.miss_count();
        let result = read(self.replica.log_view(context.now));
        *load_marker = (cache.miss_count() != miss_count).then(|| cache.failure_count());
        Ok(result)
    }
}

/// Processing.
impl<C: Connection> ConversationCore<C> {
    /// Advances the processing up to its next action. The store has synced every batch up to `synced_position`.
    pub fn poll_action(&mut self, synced_position: Position, context: Context<'_>) -> Option<Action<C>> {
        while self.actions.is_empty() && self.is_open() {
            if let Some(batch) = self.replica.take_batch() {
                return Some(Action::Append(batch));
            }
            match self.work.take_step() {
                Some(Step::Maintain) => self.maintain(context),
                Some(Step::Transmit(scope)) => self.transmit(scope, synced_position, context),
                Some(Step::Finish(Scope::All)) => self.finish(context),
                Some(Step::Finish(Scope::Range(..))) => {
                    // Full processing soon picks up the deadlines that these sessions have set.
                    self.defer_full_processing(context.now);
                }
                None => break,
            }
        }
        if let Some(action) = self.actions.pop_front() {
            return Some(action);
        }
        self.actions.shrink_to_fit();
        if self.sessions.take_local_wakeup() {
            return Some(Action::WakeLocalAgent);
        }
        if std::mem::take(&mut self.is_handle_wakeup_due) {
            return Some(Action::WakeHandles);
        }
        self.is_open().then(|| self.replica.poll_load())?.map(Action::Load)
    }

    fn maintain(&mut self, context: Context<'_>) {
        self.ticker.propose_due_tick(&mut self.replica, context);
        for node in self.ticker.poll_node_checks(&self.replica, context) {
            self.actions.push_back(Action::CheckNode(node));
        }
        if let Some(allows_remote) = self.dispatcher.poll_selection(self.replica.conversation(), context.now) {
            self.actions.push_back(Action::SelectAgent { allows_remote });
        }
    }

    fn transmit(&mut self, scope: Scope, synced_position: Position, context: Context<'_>) {
        let (has_agent, is_fan_out) = (self.dispatcher.has_agent(self.conversation()), self.sessions.is_fan_out());
        let mut step = TransmitStep { synced_position, has_agent, is_fan_out, cost: self.work.transmit_cost() };
        self.sessions.transmit(scope, &mut step, &mut self.replica.session_context(context), &mut self.actions);
        self.work.set_transmit_cost(step.cost);
    }

    fn finish(&mut self, context: Context<'_>) {
        let (now, has_backlog) = (context.now, self.conversation().has_backlog());
        if let Some(action) = self.replica.poll_save(now) {
            self.actions.push_back(action);
        }
        if has_backlog {
            self.sessions.request_local_wakeup();
        }
        self.is_handle_wakeup_due |= self.handle_count > 0;
        let due = self.conversation().deadline();
        if self.is_idle() && due.is_none_or(|due| due > now) {
            (self.load_state, self.deadline) = (LoadState::Closed, None);
            return self.actions.push_back(Action::Close { due });
        }
        let has_other_readers = self.handle_count > 0 || has_backlog && self.has_local_agent();
        let deadlines = [
            self.replica.evict_cached(|end| !has_other_readers && self.sessions.have_read_through(end), now),
            self.ticker.schedule(due, &self.replica, context),
            self.dispatcher.deadline(self.replica.conversation()),
        ];
        let (mut deadline, mut needs_sync) = (deadlines.into_iter().flatten().min(), false);
        for remote in self.sessions.remote() {
            needs_sync |= remote.needs_sync(now);
            deadline = deadline.into_iter().chain(remote.deadline_after(now)).min();
        }
        self.deadline = deadline;
        if needs_sync && !std::mem::replace(&mut self.is_syncing, true) {
            self.actions.push_back(Action::Sync(self.position()));
        }
    }

    fn is_idle(&self) -> bool {
        let is_unused = self.sessions.is_empty() && self.handle_count == 0 && self.requests.is_empty();
        is_unused && self.replica.is_idle() && !self.conversation().needs_agent()
    }

    fn apply_effect(&mut self, effect: Effect, is_own: bool, previous_position: Position, context: Context<'_>) {
        match effect {
            Effect::RequestCompleted(request_id, outcome) => {
                if let Outcome::Attached { session_epoch, .. } = outcome {
                    self.process_session(session_epoch);
                }
                let Some(requester) = self.requests.remove(request_id) else { return };
                if matches!(requester, Requester::Worker(_) | Requester::BuiltInAgent) {
                    self.dispatcher.handle_attach_finished();
                }
                let completion = Completion { request_id, outcome, previous_position };
                self.actions.extend(requester.complete(completion, &mut self.sessions, &mut self.replica, context));
            }
            Effect::FrameRejected(session_epoch, seq, fault) => {
                if let Some(remote) = self.sessions.get_mut(session_epoch) {
                    remote.handle_rejection(seq, fault);
                }
            }
            Effect::SessionRemoved(session, fault) => {
                if let (Some(remote), Some(fault)) = (self.sessions.get_mut(session.session_epoch()), fault) {
                    remote.handle_removal(fault, session.sent_log.sent().next());
                }
            }
            Effect::RunEnded(run_id, ending) if is_own => {
                tracing::debug!(conversation = %context.key, ?run_id, ending, "run ended");
                context.config.metrics.runs.with_label_values(&[ending]).inc();
            }
            Effect::IndexLookupKey(lookup_key) => {
                let expires_at = context.now + self.conversation().limits().lookup_key_ttl();
                self.actions.push_back(Action::PutIndexEntry { lookup_key, expires_at });
            }
            Effect::RunReportsDue if is_own => self.actions.push_back(Action::CollectRunReports),
            Effect::Fenced(_) | Effect::RunEnded(..) | Effect::RunReportsDue | Effect::CheckpointDue => {}
        }
    }
}
