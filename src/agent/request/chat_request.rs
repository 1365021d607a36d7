//! A rebuilt request.

use super::error::RebuildError;
use super::protocol::ChatProtocol;
use crate::agent::raw_json::{find_member, locate_slice};
use std::collections::HashSet;
use std::ops::Range;

const MAX_BODY_BYTES: usize = 64 << 20;

/// What the page's framework would have posted to its route.
#[derive(Clone, Debug)]
pub struct ChatRequest {
    protocol: ChatProtocol,
    body: String,
    messages: MessageList,
    rejected_ids: HashSet<String>,
}

#[derive(Clone, Debug)]
enum MessageList {
    InBody(Range<usize>),
    Separate(String),
}

impl ChatRequest {
    /// Puts `messages` in place of the `null` that is the `messages` member of `body`. Any other body is unchanged.
    pub(super) fn new(protocol: ChatProtocol, body: &str, messages: &[&str]) -> Result<Self, RebuildError> {
        let total_bytes = body.len() + messages.iter().map(|message| message.len() + 1).sum::<usize>();
        if total_bytes > MAX_BODY_BYTES {
            return Err(RebuildError::TooLarge("64 MiB"));
        }
        let placeholder =
            find_member(body, "messages").filter(|value| *value == "null").map(|null| locate_slice(null, body));
        let (prefix, suffix) =
            placeholder.as_ref().map_or(("", ""), |range| (&body[..range.start], &body[range.end..]));
        let mut text = String::with_capacity(total_bytes + 2);
        text.extend([prefix, "["]);
        for (index, message) in messages.iter().enumerate() {
            text.extend([if index == 0 { "" } else { "," }, message]);
        }
        text.extend(["]", suffix]);
        let list_range = prefix.len()..text.len() - suffix.len();
        let (body, messages) = match placeholder {
            Some(_) => (text, MessageList::InBody(list_range)),
            None => (body.into(), MessageList::Separate(text)),
        };
        Ok(Self { protocol, body, messages, rejected_ids: HashSet::new() })
    }

    pub(super) fn with_rejected_ids(self, rejected_ids: HashSet<String>) -> Self {
        Self { rejected_ids, ..self }
    }

    /// The format of the body and of the messages.
    pub fn protocol(&self) -> ChatProtocol {
        self.protocol
    }

    /// The JSON body, byte for byte as the page serialized it.
    pub fn body(&self) -> &str {
        &self.body
    }

    /// The messages that the page shows, as a JSON array. The body has them too, unless the page customizes it.
    pub fn messages(&self) -> &str {
        match &self.messages {
            MessageList::InBody(range) => &self.body[range.clone()],
            MessageList::Separate(list) => list,
        }
    }

    pub(crate) fn into_body(self) -> String {
        self.body
    }

    /// Whether `message_id` was the newest message of an earlier request that the agent rejected.
    pub(crate) fn is_rejected(&self, message_id: &str) -> bool {
        self.rejected_ids.contains(message_id)
    }

    pub(super) fn has_messages_in_body(&self) -> bool {
        matches!(self.messages, MessageList::InBody(_))
    }
}
