//! A gateway node: the simulation's driver for the core.

use super::connection::SimulatedConnection;
use super::echo_driver::create_echo_driver;
use super::event::{CoreId, Event, EventQueue};
use super::store::FakeStore;
use crate::agent::Driver;
use crate::conversation::{Attach, ConversationMetadata, Limits, NodeId, PeerHello, SessionEpoch};
use crate::link::validate_handshake;
use crate::relay::core::{
    Action, AgentSelection, CacheItems, Context, ConversationCore, LoadPlan, LocalInput, NodeConfig,
};
use crate::store::{Key, Position, StoreError};
use crate::wire::{self, Body, Channels, CloseCode, Control, History, InboundFrame, PeerRole, Timestamp};
use rand::RngExt;
use std::rc::Rc;
use std::task::Waker;
use std::time::Duration;

/// The agent that nodes run themselves. Workers serve every other name.
pub const BUILT_IN_AGENT: &str = "echo";
/// How long the store takes to sync when nothing asks it to.
pub const SYNC_INTERVAL: Duration = Duration::from_millis(100);
const KEY: Key = Key([0; 16]);

pub type Core = ConversationCore<SimulatedConnection>;

/// What a node shares with the rest of the simulation.
pub struct Environment {
    pub events: EventQueue,
    pub store: FakeStore,
    /// The id of each node's current process.
    pub node_ids: [NodeId; 2],
    /// The connections that their node has not closed.
    pub connections: Vec<SimulatedConnection>,
    pub metadata: ConversationMetadata,
}

pub struct Node {
    pub core: Option<Core>,
    core_id: CoreId,
    config: Rc<NodeConfig>,
    local_agent: Option<(SessionEpoch, Option<Driver>)>,
    is_local_agent_awake: bool,
    /// A node's appends are committed in order, whatever their latencies.
    last_commit_at: Timestamp,
}

impl Node {
    pub fn start(index: usize, limits: Limits, environment: &mut Environment) -> Self {
        environment.node_ids[index] = NodeId(environment.events.rng.random());
        Self {
            core: None,
            core_id: CoreId { node: index, generation: 0 },
            config: Rc::new(NodeConfig::new(environment.node_ids[index], limits, &Channels::default())),
            local_agent: None,
            is_local_agent_awake: false,
            last_commit_at: Timestamp(0),
        }
    }

    pub fn core_id(&self) -> Option<CoreId> {
        self.core.as_ref().map(|_| self.core_id)
    }

    /// Gives the core an input, if the conversation is live here, and executes the resulting actions.
    pub fn update(&mut self, environment: &mut Environment, input: impl FnOnce(&mut Core, Context<'_>)) {
        let (Some(mut core), config, now) = (self.core.take(), self.config.clone(), environment.events.now) else {
            return;
        };
        let context = Context { now, wall_time: now, key: &KEY, config: &config };
        input(&mut core, context);
        loop {
            while let Some(action) = core.poll_action(environment.store.synced_position, context) {
                self.execute(action, &mut core, context, environment);
            }
            if !std::mem::take(&mut self.is_local_agent_awake) {
                break;
            }
            self.step_local_agent(&mut core, context);
        }
        self.core = core.is_open().then_some(core);
    }

    /// As `update`, but opens the conversation first. Returns false if the store is unavailable.
    pub fn open_and_update(
        &mut self,
        environment: &mut Environment,
        input: impl FnOnce(&mut Core, Context<'_>),
    ) -> bool {
        if environment.events.now < environment.store.unavailable_until {
            return false;
        }
        let stored = self.core.is_none().then(|| environment.store.open());
        if stored.is_some() {
            self.core_id.generation = environment.events.rng.random();
            self.core = Some(Core::new(self.core_id.generation));
        }
        let mut is_open = false;
        self.update(environment, |core, context| {
            stored.into_iter().for_each(|stored| core.handle_opened(stored, context));
            is_open = core.is_open();
            if is_open {
                input(core, context);
            }
        });
        is_open
    }

    /// Passes the core the frames that have arrived on `connection`, and the capacity that it has gained.
    pub fn poll_connection(&mut self, connection: &SimulatedConnection, environment: &mut Environment) {
        let mut unflushed = Vec::new();
        loop {
            let mut state = connection.state();
            let can_read = !state.is_joining && !state.is_closed && state.stalled_session_count == 0;
            let Some(text) = state.input.pop_front_if(|_| can_read) else { break };
            let frame = wire::parse(&text, None);
            let route = state.routes.get(&*frame.session).copied();
            drop(state);
            if let (Some(session_epoch), Some(core)) = (route, &mut self.core) {
                let now = environment.events.now;
                core.handle_frame(
                    session_epoch,
                    frame,
                    Context { now, wall_time: now, key: &KEY, config: &self.config },
                );
                unflushed.push(session_epoch);
            } else if matches!(frame.body, Body::Control(Control::Hello(_))) {
                self.start_handshake(connection, frame.into_owned(), environment);
            }
        }
        unflushed.dedup();
        for session_epoch in unflushed {
            self.update(environment, |core, _| core.flush_received(session_epoch));
        }
        if connection.state().queued_bytes == 0 {
            let waiters = std::mem::take(&mut connection.state().write_waiters);
            waiters.into_iter().for_each(|waiter| self.update(environment, |core, _| core.handle_writable(waiter)));
        }
    }

    fn start_handshake(
        &mut self,
        connection: &SimulatedConnection,
        hello: InboundFrame<'static>,
        environment: &mut Environment,
    ) {
        let (seq, &wire::Hello { last_rx, extensions, .. }) = validate_handshake(&hello).unwrap();
        let attach = Attach {
            node: self.config.node_id,
            role: connection.role,
            subject: Some(environment.metadata.subject.clone()),
            id: (*hello.session).into(),
            hello: Some(PeerHello { seq, id: (*hello.id).into(), last_rx, extensions, claims: None }),
            join: (connection.role == PeerRole::Client).then(|| (environment.metadata.clone(), History::Compact)),
        };
        connection.state().is_joining = true;
        if !self
            .open_and_update(environment, |core, context| core.handle_hello(connection.clone(), attach, hello, context))
        {
            close_connection(connection, environment);
        }
    }

    /// Reads the blobs of `plan`. Unlike the real driver, it does not plan again if one has been deleted since.
    pub fn load(&mut self, plan: LoadPlan, store: &FakeStore) -> Result<CacheItems, StoreError> {
        let core = self.core.as_mut().unwrap();
        let blobs = plan.blob_ids().into_iter().map(|id| core.copy_unsaved_blob(id).or_else(|| store.read_blob(id)));
        match blobs.collect() {
            Some(blobs) => Ok(plan.decode(blobs)?),
            None => Ok(Vec::new()),
        }
    }

    fn execute(
        &mut self,
        action: Action<SimulatedConnection>,
        core: &mut Core,
        context: Context<'_>,
        environment: &mut Environment,
    ) {
        let (core_id, Environment { events, store, node_ids, .. }) = (self.core_id, &mut *environment);
        let latency = events.random_delay(store.max_latency);
        match action {
            Action::Append(batch)
                if store.max_latency.is_zero()
                    && core.position() == store.last_position()
                    && core.unapplied_bytes() == batch.len() =>
            {
                let position = commit_batch(batch.clone(), environment);
                core.handle_appended(position, &batch, context);
            }
            Action::Append(batch) => {
                self.last_commit_at = self.last_commit_at.max(events.now + latency);
                events.schedule_at(self.last_commit_at, Event::Commit(core_id, batch));
            }
            Action::Sync(position) => events.schedule(latency, Event::Sync(Some(core_id), position)),
            Action::SaveCheckpoint(checkpoint) => events.schedule(latency, Event::SaveCheckpoint(core_id, checkpoint)),
            Action::PutSummary { .. } => core.handle_summary_result(true, context),
            Action::Load(key) => {
                events.schedule(latency, Event::Load(core_id, key, LoadPlan::new(core.conversation(), key)))
            }
            Action::CheckNode(node) if node_ids.contains(&node) => {}
            Action::CheckNode(node) => core.handle_node_loss(node, context),
            Action::SelectAgent { .. } => core.handle_agent_selection(self.select_agent(core, environment), context),
            Action::StartLocalAgent(session_epoch) => {
                (self.local_agent, self.is_local_agent_awake) = (Some((session_epoch, None)), true);
            }
            Action::WakeLocalAgent => self.is_local_agent_awake = true,
            Action::SessionAttached { connection, session_id, session_epoch } => {
                let mut state = connection.state();
                state.is_joining = false;
                state.routes.insert(session_id.into(), session_epoch);
                if state.is_closed {
                    core.handle_disconnect(session_epoch);
                }
            }
            Action::SessionClosed { connection, session } => {
                let mut state = connection.state();
                state.is_joining &= session.session_epoch.is_some();
                state.routes.retain(|_, route| Some(*route) != session.session_epoch);
                drop(state);
                if connection.role == PeerRole::Client || session.code == CloseCode::TryLater {
                    close_connection(&connection, environment);
                }
            }
            Action::WaitForCapacity { connection, session_epoch } => {
                connection.state().write_waiters.push(session_epoch)
            }
            Action::Schedule { session_epoch, .. } => core.handle_scheduled(session_epoch),
            Action::Close { due: Some(due) } => events.schedule_at(due, Event::Due(core_id.node)),
            Action::Abort { is_corrupt: false } => events.schedule(latency, Event::Due(core_id.node)),
            Action::Close { due: None } | Action::Abort { is_corrupt: true } => {}
            Action::PutIndexEntry { .. } | Action::CollectRunReports | Action::WakeHandles | Action::Respond(..) => {}
        }
    }

    fn select_agent(&self, core: &Core, environment: &mut Environment) -> AgentSelection<SimulatedConnection> {
        let session_id = format!("agent-{:08x}", environment.events.rng.random::<u32>()).into();
        if core.agent_name() == BUILT_IN_AGENT {
            return AgentSelection::BuiltIn { session_id };
        }
        let workers = environment.connections.iter().filter(|connection| connection.role == PeerRole::Agent);
        match workers.min_by_key(|worker| worker.node != self.core_id.node).cloned() {
            Some(connection) if connection.node == self.core_id.node => {
                AgentSelection::Worker { session_id, connection, subject: environment.metadata.subject.clone() }
            }
            Some(connection) => {
                environment.events.schedule(connection.latency, Event::Due(connection.node));
                AgentSelection::Remote
            }
            None => AgentSelection::Unavailable,
        }
    }

    fn step_local_agent(&mut self, core: &mut Core, context: Context<'_>) {
        let Some((session_epoch, driver)) = &mut self.local_agent else { return };
        match (core.read_local_input(*session_epoch, driver.as_ref().map(Driver::remaining_capacity), context), driver)
        {
            (LocalInput::Detached, _) => self.local_agent = None,
            (LocalInput::Loading, _) | (LocalInput::Frames { .. }, None) => {}
            (LocalInput::Context(conversation), driver) => {
                *driver = Some(create_echo_driver(conversation));
                self.is_local_agent_awake = true;
            }
            (LocalInput::Frames { frames, open_messages }, Some(driver)) => {
                self.is_local_agent_awake = !frames.is_empty();
                frames.into_iter().for_each(|(frame, message_start)| driver.receive(frame, message_start));
                open_messages.inspect(|starts| driver.retain_partial_messages(starts));
                let outputs = driver.poll(&mut std::task::Context::from_waker(Waker::noop()));
                core.handle_local_output(*session_epoch, outputs, context);
            }
        }
    }
}

/// Appends `batch` to the stream, and schedules its sync and its delivery to both nodes.
pub fn commit_batch(batch: Vec<u8>, environment: &mut Environment) -> Position {
    let Environment { events, store, .. } = environment;
    let position = store.append(batch);
    events.schedule(SYNC_INTERVAL, Event::Sync(None, position));
    for node in 0..2 {
        let latency = events.random_delay(store.max_latency);
        events.schedule(latency, Event::Deliver(node, position));
    }
    position
}

/// Closes `connection` at the gateway's end, after the bytes that are queued on it.
pub fn close_connection(connection: &SimulatedConnection, environment: &mut Environment) {
    if !std::mem::replace(&mut connection.state().is_closed, true) {
        flush_connection(connection, &mut environment.events);
        environment.connections.retain(|open| open != connection);
        environment.events.schedule(connection.latency, Event::ClosedByGateway(connection.clone()));
        environment.events.schedule(Duration::ZERO, Event::DetachSessions(connection.clone()));
    }
}

pub fn flush_connection(connection: &SimulatedConnection, events: &mut EventQueue) {
    let output = std::mem::take(&mut connection.state().output);
    if !output.is_empty() {
        events.schedule(connection.latency, Event::ToPeer(connection.clone(), output));
    }
}
