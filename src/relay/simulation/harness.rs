//! The simulation's event loop, and the steps from which scenarios are written.

use super::connection::SimulatedConnection;
use super::event::{CoreId, Event, EventQueue};
use super::invariants::assert_replica_matches_store;
use super::node::{Core, Environment, Node, close_connection, commit_batch, flush_connection};
use super::peer::Peer;
use super::store::FakeStore;
use crate::conversation::{Conversation, ConversationLimits, ConversationMetadata, Limits, NodeId};
use crate::relay::core::Context;
use crate::store::StoreError;
use crate::wire::{Channel, ExtensionSet, Frame, PeerRole, Timestamp};
use rand::RngExt;
use rand::rngs::StdRng;
use std::ops::Index;
use std::time::Duration;

const MAX_NETWORK_LATENCY: Duration = Duration::from_millis(20);
const RECONNECT_DELAY: Duration = Duration::from_millis(100);
/// Long enough for frames, acks and reconnects to finish, and shorter than any default limit.
const SETTLE_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerId(usize);

/// One conversation on nodes 0 and 1. A step takes effect when time next advances. Index it with a [`PeerId`] to see
/// what that peer has received.
pub struct Simulation {
    environment: Environment,
    nodes: [Node; 2],
    peers: Vec<Peer>,
    limits: Limits,
    message_count: usize,
}

/// Setup and inspection.
impl Simulation {
    /// A conversation with `agent`, under the default limits.
    pub fn new(agent: &str) -> Self {
        Self::with_options(agent, 0, ConversationLimits::default())
    }

    pub fn with_options(agent: &str, seed: u64, limits: ConversationLimits) -> Self {
        let metadata = ConversationMetadata {
            name: "c".into(),
            subject: "ada".into(),
            is_shared: false,
            agent: agent.into(),
            seed,
            is_agent_required: false,
        };
        let (events, store, limits) = (EventQueue::new(seed), FakeStore::default(), Limits::from(limits));
        let mut environment =
            Environment { events, store, node_ids: [NodeId(0); 2], connections: Vec::new(), metadata };
        let nodes = [0, 1].map(|index| Node::start(index, limits.clone(), &mut environment));
        Self { environment, nodes, peers: Vec::new(), limits, message_count: 0 }
    }

    /// Connects a new client to `node`, and waits for its handshake.
    pub fn add_client(&mut self, node: usize) -> PeerId {
        self.add_client_with_extensions(node, ExtensionSet::NONE)
    }

    pub fn add_client_with_extensions(&mut self, node: usize, extensions: ExtensionSet) -> PeerId {
        self.add_peer(Peer::new(PeerRole::Client, Some(format!("client-{}", self.peers.len())), extensions), node)
    }

    /// Connects a new worker to `node`, and waits for it to be given the conversation if that needs one.
    pub fn add_worker(&mut self, node: usize) -> PeerId {
        self.add_worker_with_extensions(node, ExtensionSet::NONE)
    }

    pub fn add_worker_with_extensions(&mut self, node: usize, extensions: ExtensionSet) -> PeerId {
        self.add_peer(Peer::new(PeerRole::Agent, None, extensions), node)
    }

    /// As [`add_client`](Self::add_client), without advancing the time.
    pub fn start_client(&mut self, node: usize) -> PeerId {
        let session_id = format!("client-{}", self.peers.len());
        self.start_peer(Peer::new(PeerRole::Client, Some(session_id), ExtensionSet::NONE), node)
    }

    fn add_peer(&mut self, peer: Peer, node: usize) -> PeerId {
        let peer_id = self.start_peer(peer, node);
        self.run_until_idle();
        peer_id
    }

    fn start_peer(&mut self, peer: Peer, node: usize) -> PeerId {
        let peer_id = PeerId(self.peers.len());
        self.peers.push(peer);
        self.reconnect(peer_id, node);
        peer_id
    }

    pub fn rng(&mut self) -> &mut StdRng {
        &mut self.environment.events.rng
    }

    /// For setting the store's latency and failure probability.
    pub fn store_mut(&mut self) -> &mut FakeStore {
        &mut self.environment.store
    }

    /// The conversation as a node would read it from the store now.
    pub fn read_stored_conversation(&self) -> Conversation {
        super::invariants::replay(self.environment.store.open())
    }

    pub fn is_live(&self, node: usize) -> bool {
        self.nodes[node].core.is_some()
    }

    /// Asserts that each live copy equals the stored snapshot plus its replay, and a replay of the whole stream.
    pub fn assert_replicas_match_store(&self) {
        for core in self.nodes.iter().filter_map(|node| node.core.as_ref()) {
            assert_replica_matches_store(core.conversation(), core.position(), &self.environment.store);
        }
    }
}

impl Index<PeerId> for Simulation {
    type Output = Peer;

    fn index(&self, peer: PeerId) -> &Peer {
        &self.peers[peer.0]
    }
}

/// Steps.
impl Simulation {
    pub fn send(&mut self, peer: PeerId, frame: Frame<'static>) -> &mut Self {
        self.peers[peer.0].send(frame);
        self
    }

    /// Sends a whole text message on the peer's own channel.
    pub fn send_message(&mut self, peer: PeerId, text: &str, run_id: Option<&str>) -> &mut Self {
        let channel = if self[peer].role == PeerRole::Client { Channel::USER } else { Channel::AGENT };
        self.message_count += 1;
        for frame in Frame::message(channel, &format!("message-{}", self.message_count), text) {
            self.peers[peer.0].send(frame.into_owned().in_run(run_id));
        }
        self
    }

    /// Drops the peer's connection with whatever is in transit. The peer stays offline until it is reconnected.
    pub fn drop_connection(&mut self, peer: PeerId) -> &mut Self {
        self.peers[peer.0].is_online = false;
        if let Some(connection) = self.peers[peer.0].disconnect() {
            // The node may notice only after the peer has resumed elsewhere.
            let delay = self.environment.events.random_delay(4 * MAX_NETWORK_LATENCY);
            self.environment.events.schedule(delay, Event::DetachSessions(connection));
        }
        self
    }

    /// Connects the peer to `node`, where it resumes its sessions.
    pub fn reconnect(&mut self, peer: PeerId, node: usize) -> &mut Self {
        self.drop_connection(peer);
        let latency = Duration::from_millis(1) + self.environment.events.random_delay(MAX_NETWORK_LATENCY);
        let connection = SimulatedConnection::new(peer.0, self[peer].role, node, latency);
        self.environment.connections.push(connection.clone());
        self.peers[peer.0].connect(connection, self.environment.events.now);
        self
    }

    /// Kills the node's process and starts another. Its peers reconnect to either node.
    pub fn restart_node(&mut self, node: usize) -> &mut Self {
        for connection in self.environment.connections.clone().iter().filter(|connection| connection.node == node) {
            connection.state().routes.clear();
            close_connection(connection, &mut self.environment);
        }
        self.nodes[node] = Node::start(node, self.limits.clone(), &mut self.environment);
        self.environment.events.schedule(RECONNECT_DELAY, Event::Due(node));
        self
    }

    /// Ends both nodes' subscriptions, loses the appends in transit, and keeps the store down for `downtime`.
    pub fn restart_store(&mut self, downtime: Duration) -> &mut Self {
        self.environment.store.unavailable_until = self.environment.events.now + downtime;
        for node in &mut self.nodes {
            node.update(&mut self.environment, |core, context| core.handle_store_error(unavailable_error(), context));
        }
        self
    }

    /// Appends a batch that does not decode.
    pub fn corrupt_stream(&mut self) -> &mut Self {
        commit_batch(vec![0xff; 32], &mut self.environment);
        self
    }

    pub fn run_until_idle(&mut self) -> &mut Self {
        self.advance_time(SETTLE_TIME)
    }

    pub fn advance_time(&mut self, duration: Duration) -> &mut Self {
        let end = self.environment.events.now + duration;
        loop {
            self.run_current_instant();
            let now = self.environment.events.now;
            if now == end {
                return self;
            }
            let node_deadlines = self.nodes.iter().filter_map(|node| node.core.as_ref()?.deadline());
            let deadlines = node_deadlines.chain(self.peers.iter().filter_map(Peer::deadline));
            let next = deadlines.chain(self.environment.events.next_time()).fold(end, Timestamp::min);
            self.environment.events.now = next.max(Timestamp(now.0 + 1));
        }
    }
}

/// The event loop.
impl Simulation {
    fn run_current_instant(&mut self) {
        let environment = &mut self.environment;
        for node in &mut self.nodes {
            if node.core.as_ref().and_then(Core::deadline).is_some_and(|deadline| deadline <= environment.events.now) {
                node.update(environment, |core, _| core.handle_timeout());
            }
        }
        loop {
            while let Some(event) = self.environment.events.pop_due() {
                self.handle_event(event);
            }
            let environment = &mut self.environment;
            for connection in environment.connections.clone() {
                self.nodes[connection.node].poll_connection(&connection, environment);
            }
            environment.connections.iter().for_each(|connection| flush_connection(connection, &mut environment.events));
            self.peers.iter_mut().for_each(|peer| peer.transmit(&mut environment.events));
            if environment.events.next_time().is_none_or(|time| time > environment.events.now) {
                return;
            }
        }
    }

    fn handle_event(&mut self, event: Event) {
        let (now, failure_probability) = (self.environment.events.now, self.environment.store.failure_probability);
        let is_current = |peers: &[Peer], connection: &SimulatedConnection| {
            peers[connection.peer].connection.as_ref() == Some(connection)
        };
        match event {
            Event::ToGateway(connection, text) => connection.state().input.push_back(text),
            Event::ToPeer(connection, bytes) => {
                connection.state().queued_bytes -= bytes.len();
                if is_current(&self.peers, &connection) {
                    let lines = str::from_utf8(&bytes).unwrap().lines();
                    lines.for_each(|line| self.peers[connection.peer].handle_message(line, now));
                }
            }
            Event::DetachSessions(connection) => {
                close_connection(&connection, &mut self.environment);
                let routes = std::mem::take(&mut connection.state().routes);
                for session_epoch in routes.into_values() {
                    self.nodes[connection.node]
                        .update(&mut self.environment, |core, _| core.handle_disconnect(session_epoch));
                }
            }
            Event::ClosedByGateway(connection) if is_current(&self.peers, &connection) => {
                self.peers[connection.peer].disconnect();
                self.peers[connection.peer].close_count += 1;
                self.environment.events.schedule(RECONNECT_DELAY, Event::Reconnect(connection.peer));
            }
            Event::Reconnect(index) => {
                let peer = &self.peers[index];
                if peer.is_online && peer.connection.is_none() && (peer.has_session() || peer.role == PeerRole::Agent) {
                    let node = self.rng().random_range(0..2);
                    self.reconnect(PeerId(index), node);
                }
            }
            Event::Commit(core_id, batch) if self.has_core(core_id) => _ = commit_batch(batch, &mut self.environment),
            Event::Deliver(node, position) => {
                if let Some(after) =
                    self.nodes[node].core.as_ref().map(Core::position).filter(|after| *after < position)
                {
                    let batches = self.environment.store.read_batches(after, position);
                    self.nodes[node]
                        .update(&mut self.environment, |core, context| core.handle_batches(batches, context));
                }
            }
            Event::Sync(core_id, position) => {
                self.environment.store.synced_position = self.environment.store.synced_position.max(position);
                core_id
                    .into_iter()
                    .for_each(|core_id| self.update_core(core_id, |core, _| core.handle_sync_finished()));
            }
            Event::SaveCheckpoint(core_id, checkpoint) if self.has_core(core_id) => {
                let is_saved = !self.rng().random_bool(failure_probability);
                if is_saved {
                    self.environment.store.save_checkpoint(*checkpoint);
                }
                self.update_core(core_id, |core, context| core.handle_checkpoint_result(is_saved, context));
            }
            Event::Load(core_id, key, plan) if self.has_core(core_id) => {
                let result = match plan {
                    _ if self.rng().random_bool(failure_probability) => Err(unavailable_error()),
                    Some(plan) => self.nodes[core_id.node].load(plan, &self.environment.store),
                    None => Ok(Vec::new()),
                };
                self.update_core(core_id, |core, context| core.handle_load_result(key, result, context));
            }
            Event::Due(node) if now < self.environment.store.unavailable_until => {
                self.environment.events.schedule_at(self.environment.store.unavailable_until, Event::Due(node));
            }
            Event::Due(node) => {
                _ = self.nodes[node].open_and_update(&mut self.environment, |core, _| core.handle_due())
            }
            Event::ClosedByGateway(_) | Event::Commit(..) | Event::SaveCheckpoint(..) | Event::Load(..) => {}
        }
    }

    fn has_core(&self, core_id: CoreId) -> bool {
        self.nodes[core_id.node].core_id() == Some(core_id)
    }

    fn update_core(&mut self, core_id: CoreId, input: impl FnOnce(&mut Core, Context<'_>)) {
        if self.has_core(core_id) {
            self.nodes[core_id.node].update(&mut self.environment, input);
        }
    }
}

fn unavailable_error() -> StoreError {
    StoreError::Unavailable("simulated failure".into())
}
