//! The in-memory copy of a conversation's newest messages, which each prompt carries.

use super::interface::Said;
use crate::conversation::history::CONTEXT_BYTES;
use crate::wire::{PastMessage, Role};
use std::sync::Arc;

pub(super) const MAX_HISTORY_BYTES: usize = CONTEXT_BYTES as usize;
/// Added to each message's size, so that the count of empty messages is bounded too.
const MESSAGE_OVERHEAD_BYTES: usize = 64;

/// A message's rank in the order of message starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Position(u64);

/// Finished messages, sorted by start as in the stored conversation, whatever the order in which they finish.
#[derive(Default)]
pub(super) struct MessageHistory {
    /// Shared with each prompt. It changes only between runs, so `Arc::make_mut` does not copy it.
    messages: Arc<Vec<Said>>,
    /// Parallel to `messages`.
    positions: Vec<Position>,
    next_position: Position,
    total_bytes: usize,
}

impl MessageHistory {
    pub fn from_messages(messages: Vec<PastMessage>) -> Self {
        let mut history = Self::default();
        for message in messages {
            let position = history.allocate_position();
            let sender = message.sender.as_ref().filter(|_| message.role == Role::User);
            let subject = sender.and_then(|sender| sender.subject.as_deref());
            history.insert_message(position, message.role, subject, &message.text());
        }
        history
    }

    pub fn messages(&self) -> Arc<Vec<Said>> {
        self.messages.clone()
    }

    pub fn total_bytes(&self) -> usize {
        self.total_bytes
    }

    /// Returns the position of a message that starts now.
    pub fn allocate_position(&mut self) -> Position {
        self.next_position.0 += 1;
        self.next_position
    }

    /// Inserts a message and evicts the oldest ones past `MAX_HISTORY_BYTES`. A message that alone exceeds the
    /// limit is skipped, since it would evict every other one and then itself.
    pub fn insert_message(&mut self, position: Position, role: Role, sender: Option<&str>, text: &str) {
        if compute_size(text) > MAX_HISTORY_BYTES {
            return;
        }
        let messages = Arc::make_mut(&mut self.messages);
        let index = self.positions.partition_point(|earlier| *earlier < position);
        messages.insert(
            index,
            Said { role, text: text.into(), sender: sender.filter(|_| role == Role::User).map(Into::into) },
        );
        self.positions.insert(index, position);
        self.total_bytes += compute_size(text);

        let mut evicted_count = 0;
        while self.total_bytes > MAX_HISTORY_BYTES {
            self.total_bytes -= compute_size(&messages[evicted_count].text);
            evicted_count += 1;
        }
        messages.drain(..evicted_count);
        self.positions.drain(..evicted_count);
    }
}

fn compute_size(text: &str) -> usize {
    text.len() + MESSAGE_OVERHEAD_BYTES
}
