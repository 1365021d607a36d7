//! The configurable limits.

use crate::memory::{MemoryBudget, read_available_memory};

/// A node's limits on its clients. A rate is a count per second, and allows a burst of one second's count.
#[derive(Clone, Debug)]
pub struct Limits {
    /// Client sockets and event streams.
    pub connections: u32,
    /// The sockets and event streams of one subject.
    pub connections_per_subject: u32,
    /// The sessions of one subject, with or without a socket.
    pub sessions_per_subject: u32,
    /// The conversations that one subject has opened within the retention.
    pub conversations_per_subject: u32,
    /// The stored bytes of one subject's conversations, or of one shared conversation, across all nodes.
    pub storage_per_subject: u64,
    /// New sockets of one subject.
    pub connection_rate: u32,
    /// REST requests of one subject.
    pub request_rate: u32,
    /// Frames on one socket. Above this rate the socket is read more slowly.
    pub frame_rate: u32,
    /// Control frames and rejected frames on one socket. `FLOW_UPDATE` is proportional to data, so it does not count.
    pub control_rate: u32,
    /// The bytes of buffers and caches for all clients. The default is half of what the process may use.
    pub memory: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: 100_000,
            connections_per_subject: 20_000,
            sessions_per_subject: 250_000,
            conversations_per_subject: 1_000_000,
            storage_per_subject: 1 << 30,
            connection_rate: 20_000,
            request_rate: 20_000,
            frame_rate: 1_000_000,
            control_rate: 10_000,
            memory: read_available_memory() / 2,
        }
    }
}

/// One extra TCP connection is accepted per this many client connections: for workers, requests, probes and rejections.
const CONNECTIONS_PER_EXTRA: u64 = 16;
const MIN_EXTRA_CONNECTIONS: u64 = 128;
/// File descriptors reserved for the store and the built-in agents.
const RESERVED_FILES: u64 = 128;

impl Limits {
    /// The maximum number of client connections of a process that may open `open_files` files.
    pub fn connections_within(open_files: u64) -> u32 {
        let usable = open_files.saturating_sub(RESERVED_FILES + MIN_EXTRA_CONNECTIONS);
        u32::try_from(usable / (CONNECTIONS_PER_EXTRA + 1) * CONNECTIONS_PER_EXTRA).unwrap_or(u32::MAX).max(1)
    }

    /// Lowers the limits on connections to what `budget` can hold.
    pub(in crate::server) fn fit_connections_to(&mut self, budget: &MemoryBudget) {
        self.connections = self.connections.min(budget.max_connections());
        self.connections_per_subject = self.connections_per_subject.min(budget.max_connections_per_subject());
    }

    /// The number of TCP connections of any kind above which new ones wait in the backlog.
    pub(in crate::server) fn accepted_connections(&self) -> u64 {
        let connections = u64::from(self.connections);
        connections + connections / CONNECTIONS_PER_EXTRA + MIN_EXTRA_CONNECTIONS
    }
}
