//! Decides when a conversation's summary goes to the store.
//!
//! A checkpoint waits for a summary of its own. So if a node dies between the two, the batches are applied again, and
//! the summary cannot stay out of date.

use super::action::Action;
use crate::conversation::Conversation;
use crate::store::{Checkpoint, ConversationSummary, Key, owner_key};
use crate::wire::Timestamp;
use std::time::Duration;

/// After this many bytes of batches a summary is published at once, so that a quota holds against a fast stream.
const MAX_UNPUBLISHED_BYTES: usize = 256 << 10;
/// Changes to the listing are published at this interval, with a burst of [`BURST_DURATION`].
const INTERVAL: Duration = Duration::from_secs(1);
const BURST_DURATION: Duration = Duration::from_secs(16);

#[derive(Default)]
pub(super) struct SummaryPublisher {
    /// Retained after an erasure, whose summary must be removed.
    owner: Option<Key>,
    unpublished_bytes: usize,
    has_listing_changed: bool,
    is_publishing: bool,
    /// When the rate allows the next change to be published.
    allowed_at: Timestamp,
    waiting_checkpoint: Option<Box<Checkpoint>>,
}

impl SummaryPublisher {
    pub fn owner(&self) -> Option<Key> {
        self.owner
    }

    pub fn is_publishing(&self) -> bool {
        self.is_publishing
    }

    pub fn deadline(&self) -> Option<Timestamp> {
        (self.has_listing_changed && !self.is_publishing && self.owner.is_some()).then_some(self.allowed_at)
    }

    pub fn record_owner(&mut self, conversation: &Conversation) {
        self.owner = self.owner.or_else(|| conversation.metadata().map(owner_key));
    }

    /// Call after a batch of `size` bytes is applied.
    #[inline]
    pub fn record_batch(&mut self, conversation: &mut Conversation, size: usize) {
        self.unpublished_bytes += size;
        if conversation.take_listing_change() {
            self.has_listing_changed = true;
            self.record_owner(conversation);
            if !conversation.exists() {
                self.allowed_at = Timestamp(0);
            }
        }
    }

    /// Call while no summary is being published, with the checkpoint that has become due, if any.
    pub fn poll_action<C>(
        &mut self,
        conversation: &Conversation,
        checkpoint: Option<Box<Checkpoint>>,
        now: Timestamp,
    ) -> Option<Action<C>> {
        let Some(owner) = self.owner else { return checkpoint.map(Action::SaveCheckpoint) };
        if self.has_listing_changed && self.allowed_at <= now {
            let burst_start = Timestamp(now.0.saturating_sub(BURST_DURATION.as_millis() as u64));
            self.allowed_at = self.allowed_at.max(burst_start) + INTERVAL;
        } else if checkpoint.is_none() && self.unpublished_bytes < MAX_UNPUBLISHED_BYTES {
            return None;
        }
        (self.unpublished_bytes, self.has_listing_changed) = (0, false);
        (self.is_publishing, self.waiting_checkpoint) = (true, checkpoint);
        Some(Action::PutSummary { owner, summary: ConversationSummary::from_conversation(conversation).map(Box::new) })
    }

    /// Returns the checkpoint that has waited for the summary.
    pub fn handle_result(&mut self, is_stored: bool, now: Timestamp) -> Option<Box<Checkpoint>> {
        self.is_publishing = false;
        if !is_stored {
            (self.has_listing_changed, self.allowed_at) = (true, now + INTERVAL);
        }
        self.waiting_checkpoint.take()
    }
}
