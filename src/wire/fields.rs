//! The required and optional payload members of each frame type. Unknown members are allowed, and `null` counts as
//! absent.

use super::{Credit, ErrorCode, Fault, Kind, MAX_ID_CHARS, Span, json};
use serde::Deserialize;
use serde_json::value::RawValue;

#[derive(Clone, Copy)]
enum FieldType {
    Id,
    Text,
    Unsigned,
    NonNegative,
    Object,
    Array,
}

const REQUIRED: bool = true;
const OPTIONAL: bool = false;

fn get_field_rules(kind: Kind) -> &'static [(&'static str, FieldType, bool)] {
    use FieldType::{Array, Id, NonNegative, Object, Text, Unsigned};
    match kind {
        Kind::Hai => &[("haip_version", Text, REQUIRED)],
        Kind::Ping | Kind::Pong | Kind::RunStarted | Kind::HistoryEnd => &[],
        Kind::Error | Kind::RunError => &[("code", Text, REQUIRED), ("message", Text, REQUIRED)],
        Kind::ReplayRequest => &[("from_seq", Unsigned, REQUIRED)],
        Kind::FlowUpdate | Kind::PauseChannel | Kind::ResumeChannel => &[("channel", Text, REQUIRED)],
        Kind::MessageStart => &[("message_id", Id, REQUIRED), ("text", Text, OPTIONAL), ("author", Text, OPTIONAL)],
        Kind::MessagePart => &[("message_id", Id, REQUIRED), ("text", Text, REQUIRED)],
        Kind::MessageEnd => &[("message_id", Id, REQUIRED), ("tokens", Unsigned, OPTIONAL)],
        Kind::AudioChunk => &[
            ("message_id", Id, REQUIRED),
            ("mime", Text, REQUIRED),
            ("data", Text, OPTIONAL),
            ("duration_ms", NonNegative, OPTIONAL),
        ],
        Kind::RunFinished => &[("status", Text, OPTIONAL), ("summary", Text, OPTIONAL)],
        Kind::RunCancel => &[("run_id", Id, REQUIRED)],
        Kind::ToolCall => &[("call_id", Id, REQUIRED), ("tool", Text, REQUIRED), ("params", Object, OPTIONAL)],
        Kind::ToolUpdate => {
            &[("call_id", Id, REQUIRED), ("status", Text, REQUIRED), ("progress", NonNegative, OPTIONAL)]
        }
        Kind::ToolDone => &[("call_id", Id, REQUIRED), ("status", Text, OPTIONAL)],
        Kind::ToolCancel => &[("call_id", Id, REQUIRED), ("reason", Text, OPTIONAL)],
        Kind::ToolList => &[("tools", Array, REQUIRED)],
        Kind::ToolSchema => &[("tool", Text, REQUIRED), ("schema", Object, REQUIRED)],
        Kind::Event => &[
            ("data", Text, OPTIONAL),
            ("protocol", Text, OPTIONAL),
            ("message_id", Id, OPTIONAL),
            ("call_id", Id, OPTIONAL),
            ("http_status", Unsigned, OPTIONAL),
        ],
        Kind::MessageImport => &[("message_id", Id, REQUIRED), ("role", Text, REQUIRED), ("text", Text, REQUIRED)],
        Kind::ToolAssign => &[("call_id", Id, REQUIRED), ("session", Id, OPTIONAL)],
    }
}

/// The members that the gateway acts on. As a struct they need no allocation, and a repeated one is an error
/// instead of something that two parsers read differently.
#[derive(Clone, Copy, Deserialize)]
pub(super) struct StreamFields<'a> {
    #[serde(borrow)]
    message_id: Option<&'a RawValue>,
    text: Option<&'a RawValue>,
    author: Option<&'a RawValue>,
    tokens: Option<&'a RawValue>,
    mime: Option<&'a RawValue>,
    data: Option<&'a RawValue>,
    duration_ms: Option<&'a RawValue>,
}

/// The members that [`check_data`] located in a payload.
pub(super) struct PayloadSpans<'a> {
    pub topic: Span,
    pub text: Span,
    pub mime: Option<&'a str>,
    pub base64: Option<&'a str>,
}

/// Validates a data frame's `payload`. Passing `stream_fields` avoids parsing it again.
pub(super) fn check_data<'a>(
    kind: Kind,
    payload: &'a str,
    stream_fields: Option<&StreamFields<'a>>,
) -> Result<PayloadSpans<'a>, Fault> {
    if !kind.is_data() {
        return Err(Fault::new(ErrorCode::ProtocolViolation, format!("{kind} is not a data frame")));
    }
    let span =
        |value: Option<&str>| value.and_then(json::strip_quotes).map_or_else(Span::default, |s| Span::of(s, payload));
    if !kind.is_message() && kind != Kind::AudioChunk {
        let members = parse_checked(kind, payload)?;
        let id = get_field_rules(kind).first().filter(|(_, field_type, _)| matches!(field_type, FieldType::Id));
        let topic = span(id.and_then(|(name, ..)| get_member(&members, name)));
        return Ok(PayloadSpans { topic, text: Span::default(), mime: None, base64: None });
    }
    // serde would also take an array for a struct.
    let stream_fields =
        stream_fields.filter(|_| payload.starts_with('{')).map_or_else(|| parse_object(payload), |read| Ok(*read))?;
    let member = |name: &str| {
        match name {
            "message_id" => stream_fields.message_id,
            "text" => stream_fields.text,
            "author" => stream_fields.author,
            "tokens" => stream_fields.tokens,
            "mime" => stream_fields.mime,
            "data" => stream_fields.data,
            _ => stream_fields.duration_ms,
        }
        .map(RawValue::get)
    };
    check_members(kind, member)?;
    let has_text = matches!(kind, Kind::MessageStart | Kind::MessagePart);
    Ok(PayloadSpans {
        topic: span(member("message_id")),
        text: span(member("text").filter(|_| has_text)),
        mime: member("mime"),
        base64: member("data"),
    })
}

pub(super) fn parse_checked(kind: Kind, payload: &str) -> Result<json::Members<'_>, Fault> {
    let members = parse_object(payload)?;
    check_members(kind, |name| get_member(&members, name))?;
    Ok(members)
}

fn parse_object<'a, T: Deserialize<'a>>(payload: &'a str) -> Result<T, Fault> {
    if !payload.starts_with('{') {
        return Err(type_error("payload", "an object"));
    }
    serde_json::from_str(payload)
        .map_err(|error| Fault::new(ErrorCode::ProtocolViolation, format!("invalid payload: {error}")))
}

fn check_members<'a>(kind: Kind, member: impl Fn(&str) -> Option<&'a str>) -> Result<(), Fault> {
    for &(name, field_type, required) in get_field_rules(kind) {
        let Some(value) = member(name) else {
            if required {
                return Err(Fault::new(ErrorCode::ProtocolViolation, format!("the payload of {kind} lacks `{name}`")));
            }
            continue;
        };
        let (is_valid, expected) = match field_type {
            FieldType::Id => {
                (json::strip_quotes(value).is_some_and(|id| is_id(id) || is_id(&json::unescape(id))), EXPECTED_ID)
            }
            FieldType::Text => (value.starts_with('"'), "a string"),
            FieldType::Unsigned => (json::parse_u64(value).is_some(), EXPECTED_UNSIGNED),
            FieldType::NonNegative => (json::parse_non_negative(value).is_some(), "a number"),
            FieldType::Object => (value.starts_with('{'), "an object"),
            FieldType::Array => (value.starts_with('['), "an array"),
        };
        if !is_valid {
            return Err(type_error(name, expected));
        }
    }
    Ok(())
}

pub(super) const EXPECTED_ID: &str = "a string of 1 to 128 characters";
pub(super) const EXPECTED_UNSIGNED: &str = "a whole number that is not negative";

pub(super) fn is_id(id: &str) -> bool {
    !id.is_empty() && (id.len() <= MAX_ID_CHARS || id.chars().count() <= MAX_ID_CHARS)
}

pub(super) fn get_member<'a>(members: &json::Members<'a>, name: &str) -> Option<&'a str> {
    members.get(name).map(|value| value.get()).filter(|value| *value != "null")
}

pub(super) fn parse_unsigned(members: &json::Members, name: &str) -> Result<Option<u64>, Fault> {
    get_member(members, name)
        .map(|value| json::parse_u64(value).ok_or_else(|| type_error(name, EXPECTED_UNSIGNED)))
        .transpose()
}

/// Reads a count of frames and one of bytes, either of which may be `absent`.
pub(super) fn parse_credit(members: &json::Members, names: [&str; 2], absent: i64) -> Result<Credit, Fault> {
    let amount = |number: Option<u64>| number.map_or(absent, |number| i64::try_from(number).unwrap_or(i64::MAX));
    Ok(Credit::new(amount(parse_unsigned(members, names[0])?), amount(parse_unsigned(members, names[1])?)))
}

pub(super) fn type_error(name: &str, expected: &str) -> Fault {
    Fault::new(ErrorCode::ProtocolViolation, format!("`{name}` must be {expected}"))
}
