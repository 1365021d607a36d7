//! Gives each `MESSAGE_PART` the sender of its message. On the wire only the start and the end have one.

use super::keys::hash_id;
use crate::wire::{Frame, FrameSender, Kind};
use std::collections::VecDeque;
use std::sync::Arc;

/// A client's message that is cut short never ends, so the oldest beyond this number are evicted.
const MAX_OPEN_MESSAGES: usize = 4096;

/// The senders of the open messages, oldest first, by the hash of the message id.
#[derive(Default)]
pub(super) struct MessageSenders(VecDeque<(u64, Arc<FrameSender>)>);

impl MessageSenders {
    pub fn fill_sender(&mut self, frame: &mut Frame<'_>) {
        if !frame.kind.is_message() {
            return;
        }
        let id_hash = hash_id(&frame.topic());
        let index = self.0.iter().rposition(|(known, _)| *known == id_hash);
        match (index, frame.sender.clone()) {
            (Some(index), _) if frame.kind == Kind::MessageEnd => drop(self.0.remove(index)),
            (Some(index), None) => frame.sender = Some(self.0[index].1.clone()),
            (Some(index), Some(sender)) => self.0[index].1 = sender,
            (None, Some(sender)) if frame.kind != Kind::MessageEnd => {
                if self.0.len() >= MAX_OPEN_MESSAGES {
                    self.0.pop_front();
                }
                self.0.push_back((id_hash, sender));
            }
            (None, _) => {}
        }
    }
}
