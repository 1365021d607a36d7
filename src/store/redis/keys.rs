//! The names of keys, fields and channels in Redis.

use crate::conversation::{BlobId, NodeId};
use crate::store::key::Key;
use crate::store::snapshot_chunks::ChunkHash;
use crate::wire::Timestamp;
use std::fmt::Display;
use std::sync::LazyLock;
use std::time::Duration;

pub(super) const BUCKET_COUNT: usize = 128;
pub(super) const MEMBERSHIP_BUCKET: Bucket = Bucket(0);
const SLOT_COUNT: u16 = 16_384;
/// How long a key outlives its conversation's due time.
const TTL_MARGIN: Duration = Duration::from_hours(7 * 24);

/// Each bucket's hash tag: the first number whose slot is in that bucket's range, so that shards get even loads.
static TAGS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let (mut tags, mut missing_count) = (vec![String::new(); BUCKET_COUNT], BUCKET_COUNT);
    for tag in (0u32..).map(|number| number.to_string()) {
        let bucket_tag = &mut tags[usize::from(compute_slot(&tag)) * BUCKET_COUNT / usize::from(SLOT_COUNT)];
        if bucket_tag.is_empty() {
            (*bucket_tag, missing_count) = (tag, missing_count - 1);
        }
        if missing_count == 0 {
            break;
        }
    }
    tags
});

fn compute_slot(tag: &str) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(tag.as_bytes()) % SLOT_COUNT
}

/// Conversations that share a Cluster slot, so that one script can change a conversation and the sets that list it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Bucket(pub usize);

impl Bucket {
    pub fn of(key: Key) -> Self {
        Self(usize::from(key.0[0]) % BUCKET_COUNT)
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (0..BUCKET_COUNT).map(Self)
    }

    pub fn all_from_random_start() -> impl Iterator<Item = Self> {
        let start = rand::random_range(0..BUCKET_COUNT);
        (start..BUCKET_COUNT).chain(0..start).map(Self)
    }

    pub fn slot(self) -> u16 {
        compute_slot(&TAGS[self.0])
    }

    pub fn key(self, name: impl Display) -> String {
        format!("haip:{{{}}}:{name}", TAGS[self.0])
    }

    pub fn log_key(self, key: Key) -> String {
        self.key(format_args!("{key}:log"))
    }

    /// The channel on which `node` receives messages about this bucket's conversations.
    pub fn channel(self, node: NodeId) -> String {
        self.key(format_args!("node:{}", format_node_id(node)))
    }
}

/// Identifies a batch: its number in the stream, and the token that appended it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct BatchId {
    pub number: u64,
    pub writer: FencingToken,
}

/// Identifies one subscription, in hex digits: the node id, then a serial number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct FencingToken(pub [u8; FencingToken::LENGTH]);

impl FencingToken {
    pub const LENGTH: usize = 24;

    pub fn new(node: NodeId, serial: u32) -> Self {
        let text = format!("{}{serial:08x}", format_node_id(node));
        Self(std::array::from_fn(|index| text.as_bytes()[index]))
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        bytes.try_into().ok().map(Self)
    }

    pub fn node(self) -> Option<NodeId> {
        parse_node_id(&self.0[..16])
    }
}

pub(super) fn format_node_id(node: NodeId) -> String {
    format!("{:016x}", node.0)
}

pub(super) fn parse_node_id(hex: &[u8]) -> Option<NodeId> {
    u64::from_str_radix(str::from_utf8(hex).ok()?, 16).ok().map(NodeId)
}

pub(super) fn parse_key(hex: &[u8]) -> Option<Key> {
    u128::from_str_radix(str::from_utf8(hex).ok()?, 16).ok().map(|number| Key(number.to_be_bytes()))
}

pub(super) fn membership_key() -> String {
    MEMBERSHIP_BUCKET.key("nodes")
}

pub(super) fn index_entry_key(lookup_key: Key) -> String {
    Bucket::of(lookup_key).key(format_args!("name:{lookup_key}"))
}

pub(super) fn blob_field(id: BlobId) -> String {
    format!("blob:{}", id.0)
}

pub(super) fn chunk_field(hash: &ChunkHash) -> Vec<u8> {
    [b"chunk:".as_slice(), hash].concat()
}

/// Returns the TTL, in milliseconds, for the keys of a conversation that is due at `due`.
pub(super) fn compute_ttl(now: Timestamp, due: Timestamp) -> u64 {
    (due.max(now) + TTL_MARGIN).0 - now.0
}
