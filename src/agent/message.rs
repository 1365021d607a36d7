//! A text message as the driver accumulates it.

use super::history::{MAX_HISTORY_BYTES, MessageHistory, Position};
use crate::wire::{Frame, Role, is_request_start, json};

pub(super) struct Message {
    pub id: String,
    pub run_id: Option<String>,
    pub sender: Option<String>,
    pub claims: Option<String>,
    /// Empty for a request, which is read from the store if the agent needs it.
    pub escaped_text: String,
    pub has_audio: bool,
    pub is_request: bool,
    position: Position,
}

impl Message {
    pub fn from_start(frame: &Frame<'_>, position: Position) -> Self {
        let is_request = is_request_start(frame.payload().as_bytes()).unwrap_or(false);
        let mut message = Self {
            id: frame.topic().into_owned(),
            run_id: frame.run_id.as_deref().map(Into::into),
            sender: frame.sender.as_ref().and_then(|sender| sender.subject.clone()),
            claims: frame.sender.as_ref().and_then(|sender| sender.claims.clone()),
            escaped_text: String::new(),
            has_audio: false,
            is_request,
            position,
        };
        message.append_part(frame);
        message
    }

    pub fn append_part(&mut self, frame: &Frame<'_>) {
        if !self.is_request {
            self.escaped_text += frame.escaped_text();
        }
    }

    /// The limit applies to the escaped text, as it does in the stored conversation.
    pub fn add_to_history(&self, role: Role, history: &mut MessageHistory) {
        if !self.is_request && self.escaped_text.len() <= MAX_HISTORY_BYTES {
            history.insert_message(self.position, role, self.sender.as_deref(), &json::unescape(&self.escaped_text));
        }
    }
}
