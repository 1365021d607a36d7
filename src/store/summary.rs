//! The index of conversations by owner, which serves both the storage quota and listings.

use super::error::StoreError;
use super::key::Key;
use crate::conversation::{Conversation, ConversationMetadata};
use crate::wire::Timestamp;
use async_trait::async_trait;

/// Each owner's conversations, and their total size.
#[async_trait]
pub trait SummaryStore: Send + Sync {
    /// Replaces the summary of the conversation `key`, or with `None` removes it. Returns the owner's stored bytes.
    ///
    /// Reads see the change once this returns. It is durable no later than the conversation's next checkpoint, and
    /// succeeds on a full store too. A conversation's `owner` never changes.
    async fn put_summary(&self, owner: Key, key: Key, summary: Option<ConversationSummary>) -> Result<u64, StoreError>;

    /// Returns the sum of the `stored_bytes` of the owner's summaries.
    async fn read_stored_bytes(&self, owner: Key) -> Result<u64, StoreError>;

    /// Returns up to `limit` of the owner's summaries that follow `after`, the most recently active first.
    async fn list_summaries(
        &self,
        owner: Key,
        after: Option<SummaryCursor>,
        limit: usize,
    ) -> Result<Vec<(Key, ConversationSummary)>, StoreError>;
}

/// What is known of a conversation without opening it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ConversationSummary {
    /// What it counts towards its owner's quota.
    pub stored_bytes: u64,
    /// The time of its last frame, or else of its creation.
    pub active_at: Timestamp,
    /// When its retention ends.
    pub expires_at: Timestamp,
    /// An encoded [`Listing`](crate::conversation::Listing).
    pub listing: Vec<u8>,
}

impl ConversationSummary {
    /// Returns `None` if `conversation` does not exist.
    pub fn from_conversation(conversation: &Conversation) -> Option<Self> {
        Some(Self {
            listing: conversation.build_listing()?.encode(),
            stored_bytes: conversation.compute_stored_bytes(),
            active_at: conversation.active_at(),
            expires_at: conversation.expires_at(),
        })
    }
}

/// The last summary of the previous page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SummaryCursor {
    /// Its `active_at`.
    pub active_at: Timestamp,
    /// Its conversation, which orders summaries with the same `active_at`.
    pub key: Key,
}

/// The owner of a conversation. A shared one is its own owner, so that no member can use up another's quota.
pub fn owner_key(metadata: &ConversationMetadata) -> Key {
    if metadata.is_shared {
        Key::from_parts(&["shared owner", &metadata.name])
    } else {
        Key::for_subject(&metadata.subject)
    }
}
