//! Divides the configured memory into pools and shares.

use super::pool::{MIN_CHARGE_BYTES, MemoryPool};
use crate::metrics::Metrics;
use std::sync::Arc;

/// One owner may hold this fraction of a pool.
const SHARES_PER_POOL: usize = 4;
/// A share holds at least this many of the largest frames. With less, a resume could never send its frame again.
const MIN_FRAMES_PER_SHARE: usize = 4;
const IDLE_CONNECTION_BYTES: usize = 8 << 10;

/// Two pools, so that memory which cannot be evicted never causes the eviction of a connection.
pub(crate) struct MemoryBudget {
    /// The buffers of client sockets, requests and responses, by subject. The heaviest holders are evicted.
    pub connections: Arc<MemoryPool>,
    /// Read caches and built-in agents' messages, by subject or by shared conversation. Holders are slowed.
    pub conversations: Arc<MemoryPool>,
    limit: usize,
}

impl MemoryBudget {
    pub fn new(limit: u64, max_frame_bytes: usize, metrics: &Metrics) -> Self {
        let min_share = MIN_FRAMES_PER_SHARE * max_frame_bytes;
        let pool_limit = usize::try_from(limit / 2).unwrap_or(usize::MAX / 4).max(min_share);
        let share = (pool_limit / SHARES_PER_POOL).max(min_share);
        let create_pool = |name: &str| {
            metrics.memory_limit.with_label_values(&[name]).set(pool_limit as i64);
            let used = metrics.memory.with_label_values(&[name]);
            MemoryPool::new(pool_limit, share, used, metrics.memory_pressure.with_label_values(&[name]))
        };
        Self {
            connections: create_pool("connections"),
            conversations: create_pool("conversations"),
            limit: 2 * pool_limit,
        }
    }

    /// The number of idle connections that fit in the budget.
    pub fn max_connections(&self) -> u32 {
        u32::try_from(self.limit / IDLE_CONNECTION_BYTES).unwrap_or(u32::MAX)
    }

    /// The number of connections whose buffers, which are too small to be charged, fit in one share.
    pub fn max_connections_per_subject(&self) -> u32 {
        u32::try_from(self.connections.share() / MIN_CHARGE_BYTES).unwrap_or(u32::MAX)
    }

    /// Returns the bytes that holders have released since the last call.
    pub fn take_released_bytes(&self) -> usize {
        self.connections.take_released_bytes() + self.conversations.take_released_bytes()
    }
}
