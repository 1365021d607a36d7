//! The periodic duties of a live conversation: proposing `Tick` commands, and checking that other nodes are running.

use super::context::Context;
use super::pending_batches::BatchNumber;
use super::replica::Replica;
use crate::conversation::{Command, ConnectionState, NodeId, Session};
use crate::wire::Timestamp;
use std::time::Duration;

pub(super) const MIN_TICK_INTERVAL: Duration = Duration::from_millis(20);
const NODE_CHECK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Ticker {
    next_tick_at: Option<Timestamp>,
    last_tick_at: Timestamp,
    last_tick_batch: BatchNumber,
    next_node_check_at: Timestamp,
}

impl Ticker {
    pub fn propose_due_tick(&mut self, replica: &mut Replica, context: Context<'_>) {
        let now = context.now;
        if self.next_tick_at.take_if(|at| *at <= now).is_some()
            && replica.conversation().deadline().is_some_and(|at| at <= now)
        {
            replica.propose(&Command::Tick, context);
            (self.last_tick_at, self.last_tick_batch) = (now, replica.pending().newest());
        }
    }

    /// The other nodes that hold sessions' connections, if it is time to check them.
    pub fn poll_node_checks(&mut self, replica: &Replica, context: Context<'_>) -> Vec<NodeId> {
        let mut nodes = Vec::new();
        if context.now >= self.next_node_check_at {
            self.next_node_check_at = context.now + NODE_CHECK_INTERVAL;
            for node in remote_nodes(replica, context) {
                nodes.extend((!nodes.contains(&node)).then_some(node));
            }
        }
        nodes
    }

    /// Schedules a tick for the conversation's deadline, `due`. Returns when the next duty is due.
    pub fn schedule(&mut self, due: Option<Timestamp>, replica: &Replica, context: Context<'_>) -> Option<Timestamp> {
        let due = due.filter(|_| replica.pending().is_applied(self.last_tick_batch));
        self.next_tick_at = due.map(|due| due.max(self.last_tick_at + MIN_TICK_INTERVAL));
        let node_check_at = remote_nodes(replica, context).next().map(|_| self.next_node_check_at);
        self.next_tick_at.into_iter().chain(node_check_at).min()
    }
}

fn remote_nodes(replica: &Replica, context: Context<'_>) -> impl Iterator<Item = NodeId> {
    replica.conversation().sessions().iter().filter_map(move |session: &Session| match session.connection {
        ConnectionState::Attached(node) if node != context.config.node_id => Some(node),
        _ => None,
    })
}
