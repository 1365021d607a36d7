//! A text message in a framework's format.

use super::protocol::ChatProtocol;
use crate::wire::{Role, json};

pub(super) fn format_plain_message(protocol: ChatProtocol, id: &str, role: Role, escaped_text: &str) -> String {
    let id = json::escape(id);
    let role = match role {
        Role::User => "user",
        Role::Assistant => "assistant",
    };
    match protocol {
        ChatProtocol::AiSdk => {
            format!(r#"{{"id":"{id}","role":"{role}","parts":[{{"type":"text","text":"{escaped_text}"}}]}}"#)
        }
        ChatProtocol::AgUi => format!(r#"{{"id":"{id}","role":"{role}","content":"{escaped_text}"}}"#),
    }
}
