//! The `HAI` payload.

use super::{Credit, ExtensionSet, Fault, FrameSender, FrameTypeSet, Kind, Seq, fields, json};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// The handshake that each end sends when a session is attached to a socket.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    /// Whether the sender supports major version 1.
    pub compatible: bool,
    /// The frame types that it accepts.
    pub accepts: FrameTypeSet,
    /// Whether it accepts audio as binary messages.
    pub binary_frames: bool,
    /// The initial credit of each channel, or `None` for no limit.
    pub credit: Option<Credit>,
    /// The newest frame that it has in order, when it resumes.
    pub last_rx: Option<Seq>,
    pub(crate) capabilities: String,
    /// The extensions that a peer requests, or that the gateway grants or offers. Each implies its frame types.
    pub extensions: ExtensionSet,
}

/// `capabilities` in a `HAI`. A peer sets only `binary_frames`, `flow_control` and `extensions`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Capabilities {
    /// Whether the sender accepts audio as binary messages.
    pub binary_frames: bool,
    /// The credit that each channel starts with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flow_control: Option<Credit>,
    /// How many runs can be open in the conversation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_concurrent_runs: Option<u32>,
    /// The session's conversation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub conversation: Option<ConversationInfo>,
    /// The conversation's agent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent: Option<AgentInfo>,
    /// How many of the session's first data frames are history.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub history_frames: Option<u64>,
    /// As [`Hello::extensions`].
    #[serde(skip_serializing_if = "ExtensionSet::is_empty")]
    pub extensions: ExtensionSet,
}

/// A conversation, as the gateway's `HAI` describes it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ConversationInfo {
    /// A UUID that no other conversation has, even one of the same name after a deletion.
    pub id: String,
    /// The name that the client gave it.
    pub name: String,
    /// The `sub` of the token that created it.
    pub subject: String,
    /// For an agent: the recent finished messages that it will not get as frames.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub messages: Option<Vec<PastMessage>>,
}

/// A conversation's agent, as the gateway's `HAI` describes it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct AgentInfo {
    /// Its name.
    pub name: String,
    /// Whether a worker or a built-in agent is there to serve it.
    pub connected: bool,
}

/// Who wrote a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// A client.
    User,
    /// The agent.
    Assistant,
}

/// A text message with its parts joined.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PastMessage {
    /// Its `message_id`.
    pub id: String,
    /// Who wrote it.
    pub role: Role,
    text: Box<RawValue>,
    /// Who sent it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sender: Option<FrameSender>,
}

impl PastMessage {
    /// A message from [escaped](json) text.
    pub fn from_escaped(id: String, role: Role, escaped: &str) -> Self {
        Self { id, role, sender: None, text: RawValue::from_string(format!("\"{escaped}\"")).unwrap_or_default() }
    }

    /// Its text.
    pub fn text(&self) -> std::borrow::Cow<'_, str> {
        json::unescape(self.escaped_text())
    }

    /// Its text, [escaped](json).
    pub fn escaped_text(&self) -> &str {
        json::strip_quotes(self.text.get()).unwrap_or_default()
    }
}

impl Hello {
    /// A `HAI` that accepts every standard type.
    pub fn new(capabilities: &Capabilities, last_rx: Option<Seq>) -> Self {
        Self {
            compatible: true,
            accepts: FrameTypeSet::standard(),
            extensions: capabilities.extensions,
            binary_frames: capabilities.binary_frames,
            credit: capabilities.flow_control,
            last_rx,
            capabilities: serde_json::to_string(capabilities).unwrap_or_default(),
        }
    }

    /// The capabilities of a gateway's `HAI`. They are empty if they do not match [`Capabilities`].
    pub fn capabilities(&self) -> Capabilities {
        serde_json::from_str(&self.capabilities).unwrap_or_default()
    }

    pub(super) fn parse(members: &json::Members) -> Result<Self, Fault> {
        let list = |name: &str| {
            let items = fields::get_member(members, name).and_then(|list| serde_json::from_str(list).ok());
            items.ok_or_else(|| fields::type_error(name, "an array"))
        };
        let (majors, events): (Vec<&RawValue>, Vec<&RawValue>) = (list("accept_major")?, list("accept_events")?);
        let capabilities = fields::get_member(members, "capabilities").unwrap_or("{}");
        let offered = json::parse_members(capabilities).map_err(|_| fields::type_error("capabilities", "an object"))?;
        let binary = fields::get_member(&offered, "binary_frames").or(fields::get_member(members, "binary_frames"));
        Ok(Self {
            compatible: majors.iter().any(|major| json::parse_u64(major.get()) == Some(1)),
            accepts: events.iter().filter_map(|name| Kind::from_name(json::strip_quotes(name.get())?)).collect(),
            binary_frames: binary == Some("true"),
            credit: fields::get_member(&offered, "flow_control").map(parse_initial_credit).transpose()?,
            last_rx: fields::parse_unsigned(members, "last_rx_seq")?.map(Seq),
            capabilities: capabilities.into(),
            // HAIP 1.1.2 allows any capability, so an `extensions` of another type is not an error.
            extensions: fields::get_member(&offered, "extensions")
                .and_then(|names| serde_json::from_str(names).ok())
                .unwrap_or_default(),
        })
    }

    pub(super) fn payload(&self) -> String {
        let mut payload = String::with_capacity(512 + self.capabilities.len());
        payload.push_str(r#"{"haip_version":"1.1.2","accept_major":[1],"accept_events":["#);
        for (index, kind) in self.accepts.iter().enumerate() {
            payload.extend([if index == 0 { "\"" } else { ",\"" }, kind.name(), "\""]);
        }
        payload.extend(["],\"capabilities\":", &self.capabilities]);
        if let Some(last_rx) = self.last_rx {
            payload.extend([",\"last_rx_seq\":\"", itoa::Buffer::new().format(last_rx.0), "\""]);
        }
        payload + "}"
    }
}

fn parse_initial_credit(flow_control: &str) -> Result<Credit, Fault> {
    let members = json::parse_members(flow_control).map_err(|_| fields::type_error("flow_control", "an object"))?;
    fields::parse_credit(&members, ["initial_credit_messages", "initial_credit_bytes"], i64::MAX)
}
