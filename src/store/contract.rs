//! The traits that a backend implements, one for each job, and the values that they exchange.

use super::error::StoreError;
use super::key::Key;
use super::outbox::OutboxStore;
use super::summary::SummaryStore;
use crate::clock::StoreClock;
use crate::conversation::{BlobId, NodeId};
use crate::wire::Timestamp;
use async_trait::async_trait;
use bytes::Bytes;
use std::sync::{Arc, Weak};

/// The version of everything stored, in any backend: batches, snapshots, blobs and the files or keys around them.
pub const FORMAT_VERSION: u32 = 2;

/// Everything that a gateway needs from storage.
pub trait Store: LogStore + IndexStore + SummaryStore + ClusterMembership + Send + Sync + 'static {
    /// The time base of every stored time, and of every due or expiry time that is passed to this store.
    fn clock(&self) -> &Arc<StoreClock>;

    /// The queue of undelivered webhook events.
    fn outbox(&self) -> &dyn OutboxStore;

    /// Fails while the store cannot accept new data.
    fn check_health(&self) -> Result<(), StoreError>;

    /// As [`check_health`](Self::check_health), except that it passes on a full store, which still accepts the small
    /// writes that deletion and expiry need.
    fn check_availability(&self) -> Result<(), StoreError>;

    /// Fails once the store cannot recover without a restart of the process.
    fn check_liveness(&self) -> Result<(), StoreError>;
}

/// Each conversation's log of batches, and its checkpoints.
///
/// A node has a conversation open at most once at a time, and calls [`append`](Self::append) and
/// [`save_checkpoint`](Self::save_checkpoint) only while it is open. No method calls a [`Subscriber`] before it returns.
#[async_trait]
pub trait LogStore: Send + Sync {
    /// Reads a conversation, which need not exist. From then on, `subscriber` receives every later batch for which
    /// [`append`](Self::append) returns no position.
    async fn open(&self, key: Key, subscriber: Weak<dyn Subscriber>) -> Result<StoredConversation, StoreError>;

    /// Appends `batch` atomically, after this node's earlier batches. It never blocks.
    ///
    /// Returns the position if it is known immediately. Otherwise the [`Subscriber`] receives the batch.
    fn append(&self, key: Key, batch: &[u8]) -> Option<Position>;

    /// Makes every batch up to `position` survive a crash of this process. Sockets call it before each write.
    fn flush(&self, position: Position) -> Result<(), StoreError>;

    /// Every batch up to this position is durable. It lags appends by at most 150 ms.
    fn synced_position(&self) -> Position;

    /// Requests an immediate sync, and waits until [`synced_position`](Self::synced_position) reaches `position`.
    async fn sync(&self, position: Position) -> Result<(), StoreError>;

    /// Waits until the subscriber of `key` has every batch that any node had appended before the call.
    async fn catch_up(&self, _key: Key) -> Result<(), StoreError> {
        Ok(())
    }

    /// Stores `checkpoint` atomically, and releases the batches that it covers. A checkpoint older than the stored
    /// one has no effect.
    async fn save_checkpoint(&self, key: Key, checkpoint: Checkpoint) -> Result<(), StoreError>;

    /// Reads saved blobs in the order of `ids`, with `None` for each one that does not exist.
    async fn read_blobs(&self, key: Key, ids: Vec<BlobId>) -> Result<Vec<Option<Vec<u8>>>, StoreError>;

    /// Closes a conversation, once a checkpoint covers what this node appended. It becomes
    /// [due](ClusterMembership::wait_for_due) at `due`. With `None` it is empty, and is removed.
    fn close(&self, key: Key, due: Option<Timestamp>);

    /// Replaces [`close`](Self::close) when [`open`](Self::open) failed with [`StoreError::Corrupt`], or when the
    /// conversation's snapshot or one of its batches does not decode.
    ///
    /// If the [`expires_at`](Checkpoint::expires_at) of its last checkpoint has passed, the conversation is erased.
    /// Otherwise it becomes due at that time. `default_expires_at` is stored if it has no such time.
    fn quarantine(&self, key: Key, default_expires_at: Timestamp);

    /// Erases a [quarantined](Self::quarantine) conversation. It then opens with no snapshot and no batches.
    async fn discard(&self, key: Key) -> Result<(), StoreError>;

    /// Whether so many bytes wait to be stored that sockets should not be read.
    fn is_backpressured(&self) -> bool;
}

/// The index from a session's or a run's lookup key to its conversation.
#[async_trait]
pub trait IndexStore: Send + Sync {
    /// Maps `lookup_key` to the open conversation `key` until `expires_at`. The entry is stored no later than this
    /// node's next batch for `key`.
    fn put_index_entry(&self, lookup_key: Key, key: Key, expires_at: Timestamp);

    /// Returns the conversation that `lookup_key` was last mapped to.
    async fn get_index_entry(&self, lookup_key: Key) -> Result<Option<Key>, StoreError>;
}

/// The nodes that share a store, and the dispatch of conversations to them. The defaults describe a single node.
#[async_trait]
pub trait ClusterMembership: Send + Sync {
    /// This node's id.
    fn node_id(&self) -> NodeId;

    /// Whether `node` is still running.
    fn is_node_alive(&self, node: NodeId) -> bool {
        node == self.node_id()
    }

    /// Waits for conversations that need a node: their due time has passed, the node that had them open is dead, or
    /// another node has [dispatched](Self::request_remote_dispatch) them here. Each is returned again until it is opened.
    async fn wait_for_due(&self) -> Vec<Key>;

    /// Publishes the conversation count of this node's least loaded worker for `agent`, or `None` if it has no worker.
    fn publish_worker_load(&self, _agent: &str, _load: Option<usize>) {}

    /// If another node has a worker for `agent` with a load below `load`, makes `key` due there and returns true.
    fn request_remote_dispatch(&self, _key: Key, _agent: &str, _load: Option<usize>) -> bool {
        false
    }
}

/// A node's replica of one conversation, to which a shared store delivers the log.
pub trait Subscriber: Send + Sync {
    /// Receives the next batches in order, whichever nodes appended them.
    fn on_batches(&self, batches: Vec<(Position, Vec<u8>)>);

    /// The subscription has failed, and the outcome of pending appends is unknown. No call follows this one. The store
    /// makes the conversation [due](ClusterMembership::wait_for_due) again, so that its sessions are detached.
    fn on_error(&self, error: StoreError);
}

/// A batch's position in its conversation's log. Positions increase, but need not be consecutive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position(pub u64);

/// A conversation as it was stored.
#[derive(Debug, Default)]
pub struct StoredConversation {
    /// The newest snapshot, with the position of the last batch that it covers.
    pub snapshot: Option<(Position, Vec<u8>)>,
    /// The batches after the snapshot.
    pub batches: Vec<(Position, Vec<u8>)>,
}

/// A conversation's state at one position.
#[derive(Clone, Debug, Default)]
pub struct Checkpoint {
    /// The position of the last batch that `snapshot` covers.
    pub position: Position,
    /// The encoded state.
    pub snapshot: Vec<u8>,
    /// Blobs to store. One id always has the same bytes.
    pub puts: Vec<(BlobId, Bytes)>,
    /// Blobs to delete, after `puts` are stored.
    pub deletes: Vec<BlobId>,
    /// When the conversation's retention ends. It is stored outside `snapshot`, so that it survives corruption.
    pub expires_at: Timestamp,
}

impl Checkpoint {
    /// The bytes of its snapshot and new blobs.
    pub fn size(&self) -> usize {
        self.snapshot.len() + self.puts.iter().map(|(_, bytes)| bytes.len()).sum::<usize>()
    }
}
