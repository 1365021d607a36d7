//! Appends the finished messages that a service posts.

use crate::conversation::effect::Outcome;
use crate::conversation::id_hash::hash_id;
use crate::conversation::state::Conversation;
use crate::format::v2::{ConversationMetadata, PostMessages};
use crate::wire::{ErrorCode, Fault, Role, json};

impl Conversation {
    /// Appends all of the new messages, or none.
    pub(super) fn post_messages(&mut self, request: PostMessages) -> Result<Outcome, Fault> {
        self.check_agent(&request.metadata)?;
        for message in &request.messages {
            self.check_message_size(json::escape(&message.text).len() as u64)?;
        }
        self.create_if_absent(request.metadata);
        let (start, mut stored_count) = (self.log.end(), 0);
        for message in &request.messages {
            let role = if message.is_from_user { Role::User } else { Role::Assistant };
            stored_count += usize::from(self.append_finished_message(None, None, &message.id, role, &message.text)?);
        }
        if stored_count > 0 {
            // No token has an empty subject, so no member of a shared conversation can supersede these messages.
            self.writers.record_start(hash_id(""), start);
        }
        Ok(Outcome::MessagesStored(stored_count))
    }

    /// Fails if a request with the `requested` metadata requires another agent than the conversation has. The server
    /// has checked that already, unless two requests raced to create the conversation.
    pub(super) fn check_agent(&self, requested: &ConversationMetadata) -> Result<(), Fault> {
        match &self.metadata {
            Some(metadata) if requested.is_agent_required && metadata.agent != requested.agent => {
                let message = format!("the conversation's agent is {:?}, not {:?}", metadata.agent, requested.agent);
                Err(Fault::new(ErrorCode::Unauthorized, message))
            }
            _ => Ok(()),
        }
    }
}
