//! Identifiers that have the same meaning in every format. Their serde implementations read format 1.

use crate::wire::PeerRole;
use serde::{Deserialize, Serialize};

/// An entry's index in its conversation's log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Offset(pub u64);

impl Offset {
    /// The offset after this one.
    #[must_use]
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

/// A session's number within its conversation. Numbers are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SessionNumber(pub u32);

/// A session on one connection. Each resume increments the epoch, which fences the previous connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub struct SessionEpoch {
    /// The session.
    pub number: SessionNumber,
    /// The connection's epoch.
    pub epoch: u32,
}

/// Identifies a gateway process, from its start to its exit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u64);

/// Correlates a command with its outcome on the node that submitted it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub struct RequestId(pub u64);

/// Identifies a blob within its conversation: a block id and, in the low two bits, a `BlobKind`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlobId(pub u64);

/// The blobs that sealing a block can write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlobKind {
    /// The block's entries, without audio.
    Text = 0,
    /// The block's audio entries.
    Audio = 1,
    /// The text entries, with each message's parts merged.
    Compacted = 2,
    /// One page of each session's sent log.
    SentLog = 3,
}

impl BlobId {
    /// The id of the blob of this `kind` in block `block_id`.
    pub fn new(block_id: u64, kind: BlobKind) -> Self {
        Self(block_id << 2 | kind as u64)
    }

    /// The id of its block.
    pub fn block_id(self) -> u64 {
        self.0 >> 2
    }

    /// What the blob contains.
    pub fn kind(self) -> BlobKind {
        [BlobKind::Text, BlobKind::Audio, BlobKind::Compacted, BlobKind::SentLog][(self.0 & 3) as usize]
    }
}

/// A secondary key by which the store's index finds a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LookupKey {
    /// A session: its peer's role, its `sub` and its id.
    Session(PeerRole, Box<str>, Box<str>),
    /// A run: the `sub` that owns the conversation, and the run's id.
    Run(Box<str>, Box<str>),
}
