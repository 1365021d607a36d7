//! The state of a conversation: its components, its snapshot, and read access.

use super::agent::AgentState;
use super::effect::Effect;
use super::id_hash::hash_session;
use super::legacy_subjects::LegacySubjects;
use super::log::{Log, PendingBlobWrites};
use super::messages::Messages;
use super::pending_prompts::PendingPrompts;
use super::preview::Preview;
use super::run_reports::RunReport;
use super::runs::{Run, Runs};
use super::session::Session;
use super::sessions::Sessions;
use super::superseded::SupersededRanges;
use super::tombstones::Tombstones;
use super::tool_calls::ToolCalls;
use super::writers::Writers;
use crate::format::v2::codec::{Field, Message};
use crate::format::v2::macros::message;
use crate::format::v2::{ConversationMetadata, Limits, STATE_MACHINE_VERSION, check_version};
use crate::format::{DecodeError, LookupKey, Offset, SessionNumber};
use crate::wire::{Channel, Credit, PeerRole, Timestamp};

/// A snapshot starts with this field, which [`check_version`] reads.
const VERSION_TAG: u32 = 1;

message! {
    /// The state of one conversation.
    #[derive(Debug, Default)]
    pub struct Conversation {
        /// `None` before the conversation is created and after it is erased.
        2 => pub(super) metadata: Option<ConversationMetadata>,
        3 => pub(super) limits: Limits,
        /// The latest time in any batch, so that time is monotonic across nodes.
        4 => pub(super) now: Timestamp,
        5 => pub(super) log: Log,
        6 => pub(super) sessions: Sessions,
        7 => pub(super) messages: Messages,
        8 => pub(super) runs: Runs,
        9 => pub(super) agent: AgentState,
        /// The offset after the newest `RUN_CANCEL`.
        10 => pub(super) cancelled_before: Offset,
        11 => pub(super) last_frame_at: Timestamp,
        /// The time of the first command since the last garbage collection.
        12 => pub(super) dirty_since: Option<Timestamp>,
        13 => pub(super) collected_at: Timestamp,
        14 => pub(super) lookup_keys_indexed_at: Timestamp,
        15 => pub(super) tombstones: Tombstones,
        16 => pub(super) superseded: SupersededRanges,
        17 => pub(super) writers: Writers,
        /// Whether messages were superseded or imported after the agent's session got its context.
        18 => pub(super) is_context_stale: bool,
        30 => pub(super) legacy_subjects: LegacySubjects,
        31 => pub(super) tool_calls: ToolCalls,
        32 => pub(super) pending_prompts: PendingPrompts,
        /// The preview when the tail was last sealed.
        40 => pub(super) sealed_preview: Option<Preview>,
        41 => pub(super) run_reports: Vec<RunReport>,
    }
    transient {
        pub(super) effects: Vec<Effect>,
        pub(super) has_listing_changed: bool,
    }
}

impl Conversation {
    /// Decodes the result of [`snapshot`](Self::snapshot). It fails if that requires a newer state machine.
    pub fn restore(snapshot: &[u8]) -> Result<Self, DecodeError> {
        check_version(snapshot)?;
        let mut conversation = Self::decode_body(snapshot)?;
        conversation.messages.rebuild_index();
        conversation.runs.rebuild_index();
        Ok(conversation)
    }

    /// Encodes the whole state, except for the sealed blobs.
    pub fn snapshot(&self) -> Vec<u8> {
        let mut snapshot = Vec::with_capacity(STATE_MACHINE_VERSION.field_len(VERSION_TAG) + self.body_len());
        STATE_MACHINE_VERSION.encode_field(VERSION_TAG, &mut snapshot);
        self.encode_body(&mut snapshot);
        snapshot
    }

    /// Prefetches the memory that a frame of about `size` bytes will access.
    pub(crate) fn prefetch(&self, size: usize) {
        self.log.prefetch(size);
        self.messages.prefetch();
        self.agent.backlog().prefetch();
        self.sessions.iter().take(2).for_each(|session| session.sent_log.prefetch());
    }

    /// The effects of the batches applied since the last call.
    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    /// The unsaved blob changes, and the newly sealed blocks.
    pub fn pending_writes(&mut self) -> &mut PendingBlobWrites {
        self.log.pending_writes()
    }

    /// Whether the conversation has been created, and not erased since.
    pub fn exists(&self) -> bool {
        self.metadata.is_some()
    }

    /// The properties that were fixed at its creation.
    pub fn metadata(&self) -> Option<&ConversationMetadata> {
        self.metadata.as_ref()
    }

    /// Whether access is granted by a token's `conversation` claim, so that its clients can have different subjects.
    pub fn is_shared(&self) -> bool {
        self.metadata.as_ref().is_some_and(|metadata| metadata.is_shared)
    }

    /// The limits in effect.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// When the retention ends, unless another frame is appended.
    pub fn expires_at(&self) -> Timestamp {
        self.last_frame_at + self.limits.retention
    }

    /// The data frames.
    pub fn log(&self) -> &Log {
        &self.log
    }

    /// Every session, sorted by number.
    pub fn sessions(&self) -> &[Session] {
        self.sessions.as_slice()
    }

    /// The session with this `number`, in whichever epoch.
    pub fn session(&self, number: SessionNumber) -> Option<&Session> {
        self.sessions.get(number)
    }

    /// The session with this `role`, `subject` and `id`.
    pub fn find_session(&self, role: PeerRole, subject: &str, id: &str) -> Option<&Session> {
        self.sessions.find(role, subject, id)
    }

    /// Whether the client session with this `subject` and `id` belonged to a deleted conversation of this name.
    pub fn has_tombstone(&self, subject: &str, id: &str) -> bool {
        self.tombstones.contains(hash_session(subject, id))
    }

    /// Whether the session or run that `lookup_key` names is in this conversation.
    pub fn has_lookup_key(&self, lookup_key: &LookupKey) -> bool {
        match lookup_key {
            LookupKey::Session(role, subject, id) => self.find_session(*role, subject, id).is_some(),
            LookupKey::Run(_, id) => self.run(id).is_some(),
        }
    }

    /// The agent's session.
    pub fn agent_session(&self) -> Option<&Session> {
        self.session(self.agent.session_number()?)
    }

    /// Whether a worker or a built-in agent should be assigned now.
    pub fn needs_agent(&self) -> bool {
        let is_waiting = |session: &Session| self.agent.has_pending_input() || session.is_attached();
        self.agent.session_number().is_none() && (self.runs.open_count() > 0 || self.sessions.iter().any(is_waiting))
    }

    /// The run with this `id`.
    pub fn run(&self, id: &str) -> Option<&Run> {
        self.runs.find_by_id(id)
    }

    /// The runs that have not ended, oldest first.
    pub fn open_runs(&self) -> impl Iterator<Item = &Run> {
        self.runs.open()
    }

    /// The start offsets of the messages that have not ended.
    pub fn open_messages(&self) -> Vec<Offset> {
        self.messages.open().map(|message| message.start).collect()
    }

    /// Whether clients have sent frames that no agent has been sent.
    pub fn has_backlog(&self) -> bool {
        !self.agent.backlog().is_empty()
    }

    /// The frames and bytes that clients sent on `channel` and that no agent has been sent.
    pub fn backlog_size(&self, channel: Channel) -> Credit {
        self.agent.backlog().channel_total(channel)
    }

    pub(super) fn seed(&self) -> u64 {
        self.metadata.as_ref().map_or(0, |metadata| metadata.seed)
    }

    /// The start offsets of the open messages and runs.
    pub(super) fn open_starts(&self) -> impl Iterator<Item = Offset> {
        self.messages.open().map(|message| message.start).chain(self.runs.open().map(|run| run.start))
    }

    /// A token can access only one shared conversation, so the runs there need no key.
    pub(super) fn run_lookup_key(&self, run: &Run) -> Option<LookupKey> {
        let metadata = self.metadata.as_ref().filter(|metadata| !metadata.is_shared)?;
        Some(LookupKey::Run(metadata.subject.clone(), run.id.clone()))
    }

    pub(super) fn create_if_absent(&mut self, metadata: ConversationMetadata) {
        if self.metadata.is_none() {
            (self.metadata, self.writers) = (Some(metadata), Writers::for_new_conversation());
            (self.last_frame_at, self.lookup_keys_indexed_at) = (self.now, self.now);
            self.agent.mark_absent(self.now);
        }
    }
}
