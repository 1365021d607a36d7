//! Conversation storage: the [`Store`] contract and its backends.
//!
//! For each conversation a store keeps a log of opaque batches, a snapshot that replaces a prefix of that log, and
//! numbered blobs. Only the migration from format 1 decodes them.

mod contract;
mod embedded;
mod error;
mod key;
mod migration;
mod outbox;
#[cfg(feature = "redis")]
mod redis;
mod snapshot_chunks;
mod summary;

#[cfg(feature = "redis")]
pub use self::redis::{RedisOptions, RedisStore};
pub use contract::{
    Checkpoint, ClusterMembership, FORMAT_VERSION, IndexStore, LogStore, Position, Store, StoredConversation,
    Subscriber,
};
pub use embedded::EmbeddedStore;
pub use error::StoreError;
pub use key::Key;
pub use outbox::{EventKey, OutboxEvent, OutboxStore};
pub use summary::{ConversationSummary, SummaryCursor, SummaryStore, owner_key};
