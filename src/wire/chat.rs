//! The payload members of the `chat` extension that the gateway acts on.

use super::{ErrorCode, Fault, Role};
use serde::Deserialize;
use serde_json::value::RawValue;

/// The `chat` member of a `RUN_STARTED`: the run is one turn of a chat client, and has a request message.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(default)]
pub struct ChatTurn {
    /// The run whose message list the request's ranges refer to.
    pub base: Option<String>,
    /// The id of the first run or message that this turn replaces.
    pub supersedes: Option<String>,
    /// Whether a visible message precedes the request. A continuation has none.
    pub has_prompt: bool,
}

impl ChatTurn {
    /// Parses the `payload` of a `RUN_STARTED`. Returns `None` if its `chat` is not an object.
    pub fn from_payload(payload: &[u8]) -> Result<Option<Self>, Fault> {
        #[derive(Deserialize)]
        struct Payload<'a> {
            #[serde(borrow)]
            chat: Option<&'a RawValue>,
        }
        let chat = parse_json::<Payload<'_>>("payload", payload)?.chat.filter(|chat| chat.get().starts_with('{'));
        chat.map(|chat| parse_json("`chat`", chat.get().as_bytes())).transpose()
    }
}

/// Whether the `payload` of a `MESSAGE_START` has `"kind": "request"`.
pub fn is_request_start(payload: &[u8]) -> Result<bool, Fault> {
    #[derive(Deserialize)]
    struct Payload<'a> {
        #[serde(borrow)]
        kind: Option<&'a RawValue>,
    }
    let kind = parse_json::<Payload<'_>>("payload", payload)?.kind;
    Ok(kind.and_then(|kind| super::json::parse_string(kind.get())).is_some_and(|kind| kind == "request"))
}

/// The payload of a `MESSAGE_IMPORT`, without its `message_id`.
#[derive(Debug, Deserialize)]
pub struct MessageImport<'a> {
    /// Who wrote the message.
    pub role: Role,
    #[serde(borrow)]
    text: &'a RawValue,
}

impl<'a> MessageImport<'a> {
    /// Parses a `payload` that has passed the checks of its frame type.
    pub fn from_payload(payload: &'a [u8]) -> Result<Self, Fault> {
        parse_json("payload", payload)
    }

    /// Its text, [escaped](super::json).
    pub fn escaped_text(&self) -> &'a str {
        super::json::strip_quotes(self.text.get()).unwrap_or_default()
    }
}

fn parse_json<'a, T: Deserialize<'a>>(name: &str, json: &'a [u8]) -> Result<T, Fault> {
    serde_json::from_slice(json)
        .map_err(|error| Fault::new(ErrorCode::ProtocolViolation, format!("invalid {name}: {error}")))
}
