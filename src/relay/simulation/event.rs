//! Virtual time, and the events that are scheduled on it.

use super::connection::SimulatedConnection;
use crate::relay::core::{CacheKey, LoadPlan};
use crate::store::{Checkpoint, Position};
use crate::wire::Timestamp;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use std::collections::BTreeMap;
use std::time::Duration;

/// One core on one node. The events of a core that no longer exists are ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CoreId {
    pub node: usize,
    pub generation: u64,
}

pub enum Event {
    ToGateway(SimulatedConnection, String),
    ToPeer(SimulatedConnection, Vec<u8>),
    /// The node detaches the sessions of a connection that has closed.
    DetachSessions(SimulatedConnection),
    ClosedByGateway(SimulatedConnection),
    /// The peer with this index reconnects, unless it has in the meantime.
    Reconnect(usize),
    Commit(CoreId, Vec<u8>),
    /// The node with this index receives the batches up to the position.
    Deliver(usize, Position),
    /// The store syncs up to the position, at the request of the core if there is one.
    Sync(Option<CoreId>, Position),
    SaveCheckpoint(CoreId, Box<Checkpoint>),
    Load(CoreId, CacheKey, Option<LoadPlan>),
    /// The store makes the conversation due on this node.
    Due(usize),
}

pub struct EventQueue {
    pub now: Timestamp,
    pub rng: StdRng,
    events: BTreeMap<(Timestamp, u64), Event>,
    scheduled_count: u64,
}

impl EventQueue {
    pub fn new(seed: u64) -> Self {
        let (now, rng) = (Timestamp(1_800_000_000_000), StdRng::seed_from_u64(seed));
        Self { now, rng, events: BTreeMap::new(), scheduled_count: 0 }
    }

    /// Events with the same time fire in the order in which they were scheduled.
    pub fn schedule_at(&mut self, time: Timestamp, event: Event) {
        self.scheduled_count += 1;
        self.events.insert((time.max(self.now), self.scheduled_count), event);
    }

    pub fn schedule(&mut self, delay: Duration, event: Event) {
        self.schedule_at(self.now + delay, event);
    }

    pub fn random_delay(&mut self, max_delay: Duration) -> Duration {
        Duration::from_millis(self.rng.random_range(0..=max_delay.as_millis() as u64))
    }

    pub fn next_time(&self) -> Option<Timestamp> {
        self.events.first_key_value().map(|((time, _), _)| *time)
    }

    pub fn pop_due(&mut self) -> Option<Event> {
        self.events.first_entry().filter(|entry| entry.key().0 <= self.now).map(|entry| entry.remove())
    }
}
