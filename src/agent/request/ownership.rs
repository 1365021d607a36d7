//! Keeps a member of a shared conversation from rewriting another member's messages in its own request.

use super::delta::{MessageHeader, RequestDelta};
use super::error::RebuildError;
use super::plain_message::format_plain_message;
use super::protocol::ChatProtocol;
use crate::conversation::history::Message;
use crate::conversation::{Offset, StoredTurns};
use crate::wire::Role;
use std::borrow::Cow;
use std::collections::HashMap;

/// The newest version of each user message by the subject that introduced its id.
#[derive(Default)]
pub(super) struct OwnedMessages<'a>(HashMap<Cow<'a, str>, OwnedMessage<'a>>);

struct OwnedMessage<'a> {
    subject: &'a str,
    json: Cow<'a, str>,
    /// Where its id first appeared.
    start: Offset,
}

impl<'a> OwnedMessages<'a> {
    /// The result is empty if only one subject has written.
    pub fn collect(turns: &'a StoredTurns, protocol: ChatProtocol) -> Self {
        let user_messages = turns.messages.iter().filter(|message| message.past.role == Role::User);
        let user_messages = user_messages.filter_map(|message| Some((get_subject(message)?, message)));
        let request_subjects = turns.requests.iter().map(|request| &*request.subject);
        let mut subjects = request_subjects.chain(user_messages.clone().map(|(subject, _)| subject));
        let first_subject = subjects.next();
        if subjects.all(|subject| Some(subject) == first_subject) {
            return Self::default();
        }

        let mut owned = HashMap::new();
        for request in &turns.requests {
            let Ok(delta) = RequestDelta::parse(&request.json) else { continue };
            for literal in delta.literals() {
                let header = MessageHeader::parse(literal).filter(MessageHeader::is_user);
                let Some(id) = header.and_then(|header| header.id()) else { continue };
                let introduced = OwnedMessage { subject: &request.subject, json: literal.into(), start: request.start };
                let message = owned.entry(id).or_insert(introduced);
                if message.subject == request.subject {
                    message.json = literal.into();
                }
            }
        }
        // A page shows a plain client's message under its `message_id`, which the gateway has attributed.
        for (subject, Message { past, start, .. }) in user_messages {
            if let Some(existing) = owned.get_mut(past.id.as_str())
                && existing.subject != subject
                && *start < existing.start
            {
                let json = format_plain_message(protocol, &past.id, Role::User, past.escaped_text()).into();
                *existing = OwnedMessage { subject, json, start: *start };
            }
        }
        Self(owned)
    }

    /// Replaces each message of `list`, which `sender` sent, that belongs to another subject. Returns the subject of
    /// each message.
    pub fn restore_messages<'list>(
        &'list self,
        list: &mut [&'list str],
        sender: &'a str,
    ) -> Result<Vec<&'a str>, RebuildError> {
        let mut subjects = vec![sender; list.len()];
        if self.0.is_empty() {
            return Ok(subjects);
        }
        for (message, subject) in list.iter_mut().zip(&mut subjects) {
            let header = MessageHeader::parse(message)
                .ok_or_else(|| RebuildError::Invalid("a message repeats `id` or `role`".into()))?;
            if let Some(owned) = header.id().and_then(|id| self.0.get(&*id)).filter(|owned| owned.subject != sender) {
                (*message, *subject) = (&owned.json, owned.subject);
            }
        }
        Ok(subjects)
    }
}

fn get_subject(message: &Message) -> Option<&str> {
    message.past.sender.as_ref()?.subject.as_deref()
}
