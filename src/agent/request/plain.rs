//! The request for a prompt from a client that sends none, such as `haip chat` or `POST /runs`.

use super::chat_request::ChatRequest;
use super::error::RebuildError;
use super::ownership::OwnedMessages;
use super::plain_message::format_plain_message;
use super::protocol::ChatProtocol;
use super::rebuild::resolve_list;
use crate::conversation::StoredTurns;
use crate::conversation::history::Message;
use crate::wire::{Role, json};

pub(in crate::agent) struct PlainPrompt {
    pub protocol: ChatProtocol,
    pub conversation: String,
    pub run_id: String,
    pub message_id: String,
    pub text: String,
}

impl PlainPrompt {
    /// The list is that of the newest earlier request, then the later text messages, then the prompt.
    pub(super) fn build_request(&self, turns: &StoredTurns) -> Result<ChatRequest, RebuildError> {
        let prompt = turns.messages.iter().rfind(|message| message.past.id == self.message_id);
        let is_before_prompt = |start| prompt.is_none_or(|prompt| start < prompt.start);
        let requests = &turns.requests[..turns.requests.partition_point(|request| is_before_prompt(request.start))];
        // Without a usable request, the text messages still have the whole conversation.
        let resolved = resolve_list(requests).ok().filter(|(delta, _)| delta.protocol == self.protocol);
        let (request, mut list) = resolved.map_or((None, Vec::new()), |(_, list)| (requests.last(), list));
        let owned_messages = OwnedMessages::collect(turns, self.protocol);
        owned_messages.restore_messages(&mut list, request.map_or("", |request| &request.subject))?;

        // The answer to an earlier prompt starts after this one if this one was queued.
        let is_context = |message: &&Message| {
            request.is_none_or(|request| message.start > request.start)
                && (message.past.role == Role::Assistant || message.is_complete && is_before_prompt(message.start))
                && !message.past.escaped_text().is_empty()
        };
        let later_messages =
            turns.messages.iter().filter(is_context).map(|Message { past, .. }| {
                format_plain_message(self.protocol, &past.id, past.role, past.escaped_text())
            });
        let prompt = format_plain_message(self.protocol, &self.message_id, Role::User, &json::escape(&self.text));
        let later_messages: Vec<String> = later_messages.chain([prompt]).collect();
        list.extend(later_messages.iter().map(String::as_str));
        ChatRequest::new(self.protocol, &self.format_body(), &list)
    }

    fn format_body(&self) -> String {
        let (conversation, run_id) = (json::escape(&self.conversation), json::escape(&self.run_id));
        match self.protocol {
            ChatProtocol::AiSdk => format!(r#"{{"id":"{conversation}","messages":null,"trigger":"submit-message"}}"#),
            ChatProtocol::AgUi => format!(
                r#"{{"threadId":"{conversation}","runId":"{run_id}","state":{{}},"messages":null,"tools":[],"context":[],"forwardedProps":{{}}}}"#
            ),
        }
    }
}
