//! The envelope field `sender`, with which the gateway vouches for a frame's origin.

use super::{PeerRole, json};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// The kind of party that sent a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SenderRole {
    /// A client, or a REST request.
    User,
    /// A worker or a built-in agent.
    Agent,
    /// The gateway itself.
    Gateway,
}

impl SenderRole {
    /// The name on the wire.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::User => "user",
            Self::Agent => "agent",
            Self::Gateway => "gateway",
        }
    }
}

impl From<PeerRole> for SenderRole {
    fn from(role: PeerRole) -> Self {
        match role {
            PeerRole::Client => Self::User,
            PeerRole::Agent => Self::Agent,
        }
    }
}

/// Who sent a frame or a message. The gateway writes it from a verified token, so no peer can forge it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FrameSender {
    /// The kind of party.
    pub role: SenderRole,
    /// The token's `sub`, or a built-in agent's name. It is `None` for the gateway, and where format 1 did not store it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub subject: Option<String>,
    /// For an agent, on a client's `MESSAGE_START`: the payload of the client's token, as JSON.
    #[serde(skip)]
    pub claims: Option<String>,
}

impl FrameSender {
    /// Parses the envelope field. Returns `None` if `json` is invalid.
    pub(super) fn parse(json: &str) -> Option<Self> {
        #[derive(Deserialize)]
        struct Members<'a> {
            role: SenderRole,
            subject: Option<String>,
            #[serde(borrow)]
            claims: Option<&'a RawValue>,
        }
        let Members { role, subject, claims } = serde_json::from_str(json).ok()?;
        Some(Self { role, subject, claims: claims.map(|claims| claims.get().into()) })
    }
}

/// A borrowed [`FrameSender`].
#[derive(Clone, Copy, Debug)]
pub struct SenderRef<'a> {
    /// As [`FrameSender::role`].
    pub role: SenderRole,
    /// As [`FrameSender::subject`].
    pub subject: Option<&'a str>,
    /// As [`FrameSender::claims`].
    pub claims: Option<&'a str>,
}

impl SenderRef<'_> {
    /// Adds the `sender` member to the envelope at the end of `output`.
    pub fn append_to_envelope(self, output: &mut Vec<u8>) {
        let closing_brace = output.pop();
        debug_assert_eq!(closing_brace, Some(b'}'));
        let mut append = |pieces: &[&str]| pieces.iter().for_each(|piece| output.extend_from_slice(piece.as_bytes()));
        append(&[",\"sender\":{\"role\":\"", self.role.as_str(), "\""]);
        if let Some(subject) = self.subject {
            append(&[",\"subject\":\"", &json::escape(subject), "\""]);
        }
        if let Some(claims) = self.claims {
            append(&[",\"claims\":", claims]);
        }
        append(&["}}"]);
    }
}

impl From<SenderRef<'_>> for FrameSender {
    fn from(SenderRef { role, subject, claims }: SenderRef<'_>) -> Self {
        Self { role, subject: subject.map(Into::into), claims: claims.map(Into::into) }
    }
}
