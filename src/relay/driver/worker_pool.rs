//! The agents that this node can attach to a conversation: its built-in agents and its connected workers.

use super::outbound_queue::{ConnectionSlot, OutboundQueue};
use crate::agent::Agent;
use crate::relay::core::AgentSelection;
use crate::store::{Key, Store};
use crate::wire::new_id;
use parking_lot::RwLock;
use std::collections::HashMap;
use std::sync::Arc;

/// A worker's connection.
pub(crate) struct Worker<S> {
    /// The name of the agent that it serves.
    pub agent: String,
    /// Its token's `sub`.
    pub subject: Box<str>,
    pub queue: Arc<OutboundQueue<S>>,
}

pub(super) struct WorkerPool<S> {
    built_in_agents: HashMap<String, Arc<dyn Agent>>,
    workers: RwLock<HashMap<String, Vec<Arc<Worker<S>>>>>,
}

impl<S> WorkerPool<S> {
    pub fn new(built_in_agents: HashMap<String, Arc<dyn Agent>>) -> Self {
        Self { built_in_agents, workers: RwLock::default() }
    }

    pub fn built_in_names(&self) -> impl Iterator<Item = &str> {
        self.built_in_agents.keys().map(String::as_str)
    }

    pub fn get_built_in(&self, agent: &str) -> Option<&Arc<dyn Agent>> {
        self.built_in_agents.get(agent)
    }

    pub fn register(&self, worker: Arc<Worker<S>>, store: &dyn Store) {
        self.workers.write().entry(worker.agent.clone()).or_default().push(worker);
        self.publish_loads(store);
    }

    pub fn unregister(&self, worker: &Arc<Worker<S>>, store: &dyn Store) {
        let mut workers = self.workers.write();
        let Some(agent_workers) = workers.get_mut(&worker.agent) else { return };
        agent_workers.retain(|other| !Arc::ptr_eq(other, worker));
        if agent_workers.is_empty() {
            workers.remove(&worker.agent);
            store.publish_worker_load(&worker.agent, None);
        }
    }

    pub fn publish_loads(&self, store: &dyn Store) {
        for (agent, workers) in self.workers.read().iter() {
            store.publish_worker_load(agent, workers.iter().map(|worker| worker.queue.session_count()).min());
        }
    }

    /// Selects the least loaded worker for the conversation `key`. Another node's is considered only if
    /// `allows_remote`, or if this node has none.
    pub fn select(
        &self,
        agent: &str,
        key: Key,
        allows_remote: bool,
        store: &dyn Store,
    ) -> AgentSelection<ConnectionSlot<S>> {
        if self.built_in_agents.contains_key(agent) {
            return AgentSelection::BuiltIn { session_id: new_id().into() };
        }
        let local = self.find_least_loaded(agent);
        let load = local.as_ref().map(|worker| worker.queue.session_count());
        if (allows_remote || local.is_none()) && store.request_remote_dispatch(key, agent, load) {
            return AgentSelection::Remote;
        }
        local.map_or(AgentSelection::Unavailable, |worker| AgentSelection::Worker {
            session_id: new_id().into(),
            connection: ConnectionSlot::new(worker.queue.clone()),
            subject: worker.subject.clone(),
        })
    }

    fn find_least_loaded(&self, agent: &str) -> Option<Arc<Worker<S>>> {
        self.workers.read().get(agent)?.iter().min_by_key(|worker| worker.queue.session_count()).cloned()
    }
}
