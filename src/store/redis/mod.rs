//! The store that many nodes share: Redis or Valkey, standalone, behind Sentinel, or as a Cluster.
//!
//! A conversation is a stream of batches, and a hash with its snapshot, its blobs and its followers: the nodes that
//! have it open. One script call appends a node's batches, returns those that the node had not seen, and publishes the
//! new ones to the other followers. A node that cannot prove that its replica matches the stream drops the replica,
//! and its peers resume.

mod due_queue;
mod error;
mod keys;
mod membership;
mod message;
mod migration;
mod monitor;
mod node;
mod options;
mod outbox;
mod replication;
mod routes;
mod scheduler;
mod scripts;
mod shard;
mod store;
mod subscription;
mod summaries;
mod topology;

pub use options::RedisOptions;
pub use store::RedisStore;
