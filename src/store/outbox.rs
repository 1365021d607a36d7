//! The queue of webhook events that their receiver has not accepted yet.

use super::error::StoreError;
use super::key::Key;
use crate::wire::Timestamp;
use async_trait::async_trait;

/// A durable queue that all of a store's nodes share.
#[async_trait]
pub trait OutboxStore: Send + Sync {
    /// Adds the `events` whose keys are not queued, each due at its `created_at`, and waits until they are durable.
    ///
    /// Then, while the bodies exceed `max_bytes`, it drops the oldest event of the owner that has the most bytes.
    /// Returns how many it dropped.
    async fn enqueue_events(&self, events: Vec<OutboxEvent>, max_bytes: u64) -> Result<u64, StoreError>;

    /// Returns up to `limit` events that are due, with their `attempt_count` incremented. They are next due at
    /// `lease_end`, so another node takes over those of a node that dies.
    async fn claim_events(&self, lease_end: Timestamp, limit: usize) -> Result<Vec<OutboxEvent>, StoreError>;

    /// Makes an event due at `retry_at`, or with `None` removes it. It has no effect on one that is not queued.
    async fn release_event(&self, key: EventKey, retry_at: Option<Timestamp>) -> Result<(), StoreError>;

    /// Removes every event of `owner`.
    async fn remove_events(&self, owner: Key) -> Result<(), StoreError>;

    /// Returns the number of queued events, and the bytes of their bodies.
    async fn read_outbox_size(&self) -> Result<(u64, u64), StoreError>;
}

/// Identifies an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EventKey {
    /// The owner of its conversation.
    pub owner: Key,
    /// Its id, which every attempt sends.
    pub id: Key,
}

/// A queued event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OutboxEvent {
    /// Its identity.
    pub key: EventKey,
    /// When it occurred.
    pub created_at: Timestamp,
    /// How often it has been claimed.
    pub attempt_count: u32,
    /// The body of its request.
    pub body: Vec<u8>,
}
