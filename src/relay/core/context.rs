//! What the driver passes to the core with each call.

use crate::conversation::{Limits, NodeId};
use crate::link::Policy;
use crate::metrics::Metrics;
use crate::store::Key;
use crate::wire::{Channels, PeerRole, Timestamp};
use std::sync::Arc;

/// The time of a call, and the state that an idle core does not carry itself.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    /// Store time, which every deadline and stored time uses.
    pub now: Timestamp,
    /// Used only for the `ts` of new frames.
    pub wall_time: Timestamp,
    /// Identifies the conversation in log lines.
    pub key: &'a Key,
    pub config: &'a NodeConfig,
}

/// The settings and counters that all of a node's conversations share.
pub(crate) struct NodeConfig {
    pub node_id: NodeId,
    pub limits: Limits,
    pub metrics: Metrics,
    client_policy: Arc<Policy>,
    agent_policy: Arc<Policy>,
}

impl NodeConfig {
    pub fn new(node_id: NodeId, limits: Limits, channels: &Channels) -> Self {
        let create_policy = |peer| Arc::new(Policy::Gateway { channels: channels.clone(), peer });
        Self {
            node_id,
            limits,
            metrics: Metrics::new(channels),
            client_policy: create_policy(PeerRole::Client),
            agent_policy: create_policy(PeerRole::Agent),
        }
    }

    pub(super) fn link_policy(&self, peer: PeerRole) -> &Arc<Policy> {
        match peer {
            PeerRole::Client => &self.client_policy,
            PeerRole::Agent => &self.agent_policy,
        }
    }
}
