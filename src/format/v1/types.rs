//! The types of format 1. Their fields have the meaning of the format-2 fields that `encode` maps them to.

use crate::format::{BlobId, DecodeError, LookupKey, NodeId, Offset, RequestId, SessionEpoch, SessionNumber};
use crate::wire::{self, EncodedFrame, PeerRole, Seq, Timestamp};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_bytes::ByteBuf;
use std::collections::VecDeque;
use std::time::Duration;

pub type OffsetRange = Option<(Offset, Offset)>;
/// Frames and bytes.
pub type Credit = (i64, i64);

#[derive(Default, Deserialize)]
pub struct Conversation {
    pub metadata: Option<Metadata>,
    pub limits: Limits,
    pub now: Timestamp,
    pub log: Log,
    pub sessions: Vec<Session>,
    pub last_session_number: u32,
    pub messages: Messages,
    pub runs: Runs,
    pub agent: Agent,
    pub cancelled_before: Offset,
    pub last_frame_at: Timestamp,
    pub dirty_since: Option<Timestamp>,
    pub collected_at: Timestamp,
    pub lookup_keys_indexed_at: Timestamp,
    /// The keys that the replayed batches create.
    #[serde(skip)]
    pub lookup_keys: Vec<LookupKey>,
}

#[derive(Deserialize)]
pub struct Metadata {
    pub name: Box<str>,
    pub subject: Box<str>,
    pub is_shared: bool,
    pub agent: Box<str>,
    pub seed: u64,
}

#[derive(Deserialize)]
pub struct Limits {
    pub session_ttl: Duration,
    pub replay_window: Duration,
    pub agent_grace: Duration,
    pub retention: Duration,
    pub max_size: u64,
    pub max_audio_size: u64,
    pub max_message_size: u64,
    pub max_json_depth: u32,
    pub max_open_messages: u32,
    pub max_runs: u32,
    pub max_sessions: u32,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            session_ttl: Duration::from_mins(15),
            replay_window: Duration::from_mins(5),
            agent_grace: Duration::from_secs(15),
            retention: Duration::from_hours(24),
            max_size: 64 << 20,
            max_audio_size: 512 << 20,
            max_message_size: 32 << 20,
            max_json_depth: 64,
            max_open_messages: 64,
            max_runs: 4,
            max_sessions: 2048,
        }
    }
}

#[derive(Default, Deserialize)]
pub struct Log {
    pub end: Offset,
    /// Entries, each after its length as a little-endian `u32`. A blob of entries has the same layout.
    pub tail: ByteBuf,
    pub tail_starts: Vec<u32>,
    pub tail_audio_indexes: Vec<u32>,
    pub unsealed_size: usize,
    pub last_filled_at: Timestamp,
    pub is_high_rate: bool,
    pub next_block_id: u64,
    pub blocks: VecDeque<BlockInfo>,
    pub sent_log_block_ids: Vec<u64>,
    pub start_offset: Offset,
    pub history_start_offset: Offset,
    pub text_size: u64,
    pub history_size: u64,
    pub audio_size: u64,
    /// The blobs that the replayed batches seal.
    #[serde(skip)]
    pub new_blobs: Vec<(BlobId, Vec<u8>)>,
}

#[derive(Clone, Copy, Deserialize)]
pub struct BlockInfo {
    pub block_id: u64,
    pub first: Offset,
    pub end: Offset,
    pub text_size: u32,
    pub audio_size: u32,
    pub compacted_size: u32,
}

#[derive(Serialize, Deserialize)]
pub struct Entry<'a> {
    pub offset: Offset,
    pub at: Timestamp,
    pub role: Option<PeerRole>,
    pub sender_session: Option<SessionNumber>,
    pub is_audio: bool,
    pub run: Option<Offset>,
    pub message: Option<Offset>,
    pub event: Option<u64>,
    #[serde(borrow, serialize_with = "serialize_frame", deserialize_with = "deserialize_frame")]
    pub frame: EncodedFrame<'a>,
}

#[derive(Deserialize)]
pub struct Session {
    pub number: SessionNumber,
    pub epoch: u32,
    pub id: Box<str>,
    pub subject: Box<str>,
    pub role: PeerRole,
    pub is_built_in: bool,
    pub connection: ConnectionState,
    pub first_hello_hash: u64,
    pub received: Seq,
    pub rejections: Vec<(Seq, Fault)>,
    pub sent_log: SentLog,
    pub cursor: Cursor,
    pub start: Offset,
    pub join_offset: Offset,
    pub view: View,
}

#[derive(Clone, Copy, Deserialize)]
pub enum ConnectionState {
    Attached(NodeId),
    Detached(Timestamp),
}

#[derive(Deserialize)]
pub enum View {
    Raw,
    /// The offset from which everything is selected, and the selected starts before it.
    Compact(Offset, Vec<Offset>),
    Handover(Vec<Offset>),
}

#[derive(Default, Deserialize)]
pub struct Cursor {
    pub next: Offset,
    pub blocked_channels: Vec<(Channel, Offset)>,
    /// The terminal frame's offset, its run and its channel.
    pub deferred_run_ends: Vec<(Offset, Offset, Channel)>,
}

#[derive(Default, Deserialize)]
pub struct SentLog {
    pub sent: Seq,
    pub sealed_pages: VecDeque<(u64, Page)>,
    pub open_page: Option<Page>,
    pub open_items: ByteBuf,
}

#[derive(Clone, Copy, Deserialize)]
pub struct Page {
    pub first: Seq,
    pub last_sent_at: Timestamp,
    pub offsets: OffsetRange,
}

#[derive(Deserialize)]
pub enum SentItem {
    Entries(Offset, u64),
    Control(Timestamp, Control),
}

#[derive(Deserialize)]
pub enum Control {
    Hello(Hello),
    Ping(String),
    Pong(String),
    Error(Fault),
    Replay(Seq, Option<Seq>),
    Grant(Channel, Credit),
    Pause(Channel),
    Resume(Channel),
}

#[derive(Deserialize)]
pub struct Hello {
    pub compatible: bool,
    pub accepts: u32,
    pub binary_frames: bool,
    pub credit: Option<Credit>,
    pub last_rx: Option<Seq>,
    pub capabilities: String,
}

#[derive(Deserialize)]
pub struct Fault {
    pub code: String,
    pub message: String,
    pub related_id: Option<String>,
    pub oldest_seq: Option<Seq>,
}

#[derive(Default, Deserialize)]
pub struct Messages {
    pub open: Vec<OpenMessage>,
    pub ended: Vec<EndedMessage>,
    pub has_evicted: bool,
    pub discarded: Vec<(u64, Option<SessionNumber>)>,
    pub open_audio_streams: Vec<(u64, PeerRole)>,
}

#[derive(Deserialize)]
pub struct OpenMessage {
    pub id: Box<str>,
    pub id_hash: u64,
    pub start: Offset,
    pub channel: Channel,
    pub role: PeerRole,
    pub subject: Box<str>,
    pub writer: Option<SessionNumber>,
    pub run: Option<Offset>,
    pub size: u64,
}

#[derive(Clone, Copy, Deserialize)]
pub struct EndedMessage {
    pub id_hash: u64,
    pub start: Offset,
    pub end: Offset,
    pub size: u64,
}

#[derive(Default, Deserialize)]
pub struct Runs {
    pub runs: Vec<Run>,
    pub open_starts: Vec<Offset>,
    pub rejected_id_hashes: Vec<u64>,
}

#[derive(Deserialize)]
pub struct Run {
    pub id: Box<str>,
    pub start: Offset,
    pub at: Timestamp,
    pub end: Option<Offset>,
    pub events: u64,
    pub start_channel: Channel,
    pub opener: Option<SessionNumber>,
    pub idempotency_key_hash: Option<u64>,
    pub is_claimed: bool,
    pub is_audio_discarded: bool,
    pub last_entries: Vec<LastChannelEntry>,
}

#[derive(Deserialize)]
pub struct LastChannelEntry {
    pub channel: Channel,
    pub is_audio: bool,
    pub offset: Offset,
    pub sole_writer: Option<SessionNumber>,
}

#[derive(Default, Deserialize)]
pub struct Agent {
    pub session_number: Option<SessionNumber>,
    pub absent_since: Option<Timestamp>,
    pub backlog: Vec<(Offset, Channel, u32)>,
    pub backlog_totals: Vec<(Channel, Credit)>,
    pub prompts: VecDeque<Prompt>,
    pub answered_before: Offset,
    pub notified_before: Offset,
    pub is_built_in: bool,
}

#[derive(Clone, Copy, Deserialize)]
pub struct Prompt {
    pub start: Offset,
    pub end: Offset,
    pub run: Option<Offset>,
    pub at: Timestamp,
}

/// A batch is an origin (`u32`), a [`Timestamp`] and commands.
#[derive(Deserialize)]
#[expect(dead_code, reason = "the replay does not use request ids")]
pub enum Command<'a> {
    Frame(SessionEpoch, Seq, u32, #[serde(borrow, deserialize_with = "deserialize_frame")] EncodedFrame<'a>),
    Progress(#[serde(borrow)] Progress<'a>),
    SetLimits(Limits),
    Attach(RequestId, Attach),
    Detach(SessionEpoch),
    ReplaceSession { subject: &'a str, id: &'a str },
    StartResponse(SessionEpoch, Offset),
    CreateRun(RequestId, CreateRun),
    CancelRun(RequestId, &'a str),
    Erase(RequestId),
    Tick,
}

#[derive(Deserialize)]
pub struct Progress<'a> {
    pub session_epoch: SessionEpoch,
    pub received: Seq,
    pub rejections_sent_through: Seq,
    pub cursor: Cursor,
    pub frame_count: u64,
    pub offsets: OffsetRange,
    pub items: &'a [u8],
}

#[derive(Deserialize)]
pub struct Attach {
    pub node: NodeId,
    pub role: PeerRole,
    pub subject: Option<Box<str>>,
    pub id: Box<str>,
    pub hello: Option<(Seq, Box<str>, Option<Seq>)>,
    pub join: Option<(Metadata, History)>,
}

#[derive(Deserialize)]
pub enum History {
    Compact,
    After(String),
    None,
    All,
}

#[derive(Deserialize)]
pub struct CreateRun {
    pub metadata: Metadata,
    pub run_id: Box<str>,
    pub message_id: Box<str>,
    pub prompt: Box<str>,
    pub key: Option<Box<str>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(try_from = "ChannelName")]
pub struct Channel(pub wire::Channel);

#[derive(Deserialize)]
enum ChannelName {
    User,
    Agent,
    System,
    AudioIn,
    AudioOut,
    Custom(String),
}

impl TryFrom<ChannelName> for Channel {
    type Error = &'static str;

    fn try_from(name: ChannelName) -> Result<Self, Self::Error> {
        Ok(Self(match name {
            ChannelName::User => wire::Channel::USER,
            ChannelName::Agent => wire::Channel::AGENT,
            ChannelName::System => wire::Channel::SYSTEM,
            ChannelName::AudioIn => wire::Channel::AUDIO_IN,
            ChannelName::AudioOut => wire::Channel::AUDIO_OUT,
            ChannelName::Custom(name) => wire::Channel::intern(&name).ok_or("a channel name is invalid")?,
        }))
    }
}

fn serialize_frame<S: Serializer>(frame: &EncodedFrame<'_>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(frame.as_bytes())
}

fn deserialize_frame<'de: 'a, 'a, D: Deserializer<'de>>(deserializer: D) -> Result<EncodedFrame<'a>, D::Error> {
    let bytes = <&[u8]>::deserialize(deserializer)?;
    EncodedFrame::from_bytes(bytes).ok_or_else(|| de::Error::custom("an encoded frame is invalid"))
}

/// Consumes one value of `input`.
pub fn decode_next<'a, T: Deserialize<'a>>(input: &mut &'a [u8]) -> Result<T, DecodeError> {
    let (value, rest) =
        postcard::take_from_bytes(input).map_err(|_| DecodeError::Malformed("invalid format-1 data"))?;
    *input = rest;
    Ok(value)
}

pub fn decode_entries(mut blob: &[u8]) -> Result<Vec<Entry<'_>>, DecodeError> {
    let mut entries = Vec::new();
    while !blob.is_empty() {
        let split =
            blob.split_first_chunk().and_then(|(len, rest)| rest.split_at_checked(u32::from_le_bytes(*len) as usize));
        let (mut entry, rest) = split.ok_or(DecodeError::Malformed("a format-1 block is truncated"))?;
        entries.push(decode_next(&mut entry)?);
        blob = rest;
    }
    Ok(entries)
}

pub fn append_entry(blob: &mut Vec<u8>, entry: &Entry<'_>) {
    let encoded = postcard::to_vec(entry).expect("an entry has a known length");
    blob.extend((encoded.len() as u32).to_le_bytes());
    blob.extend(encoded);
}
