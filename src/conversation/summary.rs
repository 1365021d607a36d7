//! What the store's index by owner records of a conversation: its size, and its entry in a listing.

use super::id_hash::hash_id;
use super::preview::Preview;
use super::state::Conversation;
use crate::format::DecodeError;
use crate::format::v2::Command;
use crate::format::v2::codec::Message;
use crate::format::v2::macros::message;
use crate::wire::{Kind, Timestamp};

// Each of these covers the item's part of the snapshot, and its rows or keys in the store's indexes.
const CONVERSATION_BYTES: u64 = 1024;
const SESSION_BYTES: u64 = 512;
const RUN_BYTES: u64 = 256;
const MESSAGE_BYTES: u64 = 32;

message! {
    /// A conversation's entry in its owner's listing.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct Listing {
        /// The name that the client chose.
        1 => pub name: Box<str>,
        /// The name of its agent.
        2 => pub agent: Box<str>,
        /// The id of its newest open run, and when that was accepted.
        3 => pub active_run: Option<(Box<str>, Timestamp)>,
        /// The start of its newest message.
        4 => pub preview: Box<str>,
    }
}

impl Listing {
    /// The stored form.
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.body_len());
        self.encode_body(&mut bytes);
        bytes
    }

    /// Decodes the result of [`encode`](Self::encode).
    pub fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        Self::decode_body(bytes)
    }
}

impl Conversation {
    /// Returns `None` if the conversation does not exist.
    pub fn build_listing(&self) -> Option<Listing> {
        let metadata = self.metadata()?;
        let active_run = self.open_runs().last().map(|run| (run.id.clone(), run.at));
        let preview = self.compute_preview().map(Preview::into_text).unwrap_or_default();
        Some(Listing { name: metadata.name.clone(), agent: metadata.agent.clone(), active_run, preview })
    }

    /// The time of the last frame, or else of the conversation's creation.
    pub fn active_at(&self) -> Timestamp {
        self.last_frame_at
    }

    /// The bytes that the conversation counts towards a storage quota. They do not depend on the store or on compression.
    pub fn compute_stored_bytes(&self) -> u64 {
        CONVERSATION_BYTES
            + self.log.compute_stored_bytes()
            + self.sessions.len() as u64 * SESSION_BYTES
            + self.runs.iter().count() as u64 * RUN_BYTES
            + self.messages.ended_newest_first().count() as u64 * MESSAGE_BYTES
    }

    /// Whether a run was created with this `Idempotency-Key`.
    pub fn has_idempotency_key(&self, key: &str) -> bool {
        self.runs.find_by_idempotency_key(hash_id(key)).is_some()
    }

    /// Whether a command since the last call may have changed the listing. Streamed frames alone do not count.
    pub fn take_listing_change(&mut self) -> bool {
        std::mem::take(&mut self.has_listing_changed)
    }

    #[inline]
    pub(super) fn record_listing_change(&mut self, command: &Command<'_>) {
        self.has_listing_changed |= match command {
            Command::Frame { frame, .. } => {
                matches!(frame.kind, Kind::MessageEnd | Kind::RunStarted | Kind::RunCancel) || frame.kind.ends_run()
            }
            Command::Attach(..) => self.metadata.is_none(),
            Command::Progress { .. }
            | Command::Detach(_)
            | Command::StartResponse { .. }
            | Command::RemoveRunReports(..) => false,
            _ => true,
        };
    }
}
