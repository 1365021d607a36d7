//! Control frames, which the gateway handles and does not forward.

use super::{Channel, Credit, ErrorCode, Fault, Hello, Kind, Seq, fields, json};
use serde::{Deserialize, Serialize};
use std::borrow::Cow;

/// A control frame's type and payload.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Control {
    /// `HAI`.
    Hello(Box<Hello>),
    /// `PING`, with its payload as JSON.
    Ping(String),
    /// `PONG`, with its payload as JSON.
    Pong(String),
    /// `ERROR`.
    Error(Box<Fault>),
    /// `REPLAY_REQUEST` from one seq to another, or to the newest.
    Replay(Seq, Option<Seq>),
    /// `FLOW_UPDATE`. One that adds nothing only carries an `ack`.
    Grant(Channel, Credit),
    /// `PAUSE_CHANNEL`.
    Pause(Channel),
    /// `RESUME_CHANNEL`.
    Resume(Channel),
    /// `HISTORY_END`.
    HistoryEnd,
}

impl Control {
    /// The frame's type.
    pub fn kind(&self) -> Kind {
        match self {
            Self::Hello(_) => Kind::Hai,
            Self::Ping(_) => Kind::Ping,
            Self::Pong(_) => Kind::Pong,
            Self::Error(_) => Kind::Error,
            Self::Replay(..) => Kind::ReplayRequest,
            Self::Grant(..) => Kind::FlowUpdate,
            Self::Pause(_) => Kind::PauseChannel,
            Self::Resume(_) => Kind::ResumeChannel,
            Self::HistoryEnd => Kind::HistoryEnd,
        }
    }

    /// The payload as JSON.
    pub fn payload(&self) -> Cow<'_, str> {
        match self {
            Self::Hello(hello) => hello.payload().into(),
            Self::Ping(payload) | Self::Pong(payload) => payload.into(),
            Self::HistoryEnd => "{}".into(),
            Self::Error(fault) => fault.payload().into(),
            Self::Replay(from, Some(to)) => format!(r#"{{"from_seq":"{from}","to_seq":"{to}"}}"#).into(),
            Self::Replay(from, None) => format!(r#"{{"from_seq":"{from}"}}"#).into(),
            Self::Pause(channel) | Self::Resume(channel) => format!(r#"{{"channel":"{channel}"}}"#).into(),
            Self::Grant(channel, credit) => {
                let mut payload = String::with_capacity(80);
                payload.extend(["{\"channel\":\"", channel.name(), "\""]);
                for (key, amount) in [(",\"add_messages\":", credit.frames), (",\"add_bytes\":", credit.bytes)] {
                    if amount > 0 {
                        payload.extend([key, itoa::Buffer::new().format(amount)]);
                    }
                }
                (payload + "}").into()
            }
        }
    }

    pub(super) fn parse(
        kind: Kind,
        payload: &str,
        resolve_channel: impl Fn(&str) -> Result<Channel, Fault>,
    ) -> Result<Self, Fault> {
        let members = fields::parse_checked(kind, payload)?;
        let channel = || {
            resolve_channel(&fields::get_member(&members, "channel").and_then(json::parse_string).unwrap_or_default())
        };
        Ok(match kind {
            Kind::Hai => Self::Hello(Box::new(Hello::parse(&members)?)),
            Kind::Ping => Self::Ping(payload.into()),
            Kind::Pong => Self::Pong(payload.into()),
            Kind::HistoryEnd => Self::HistoryEnd,
            Kind::FlowUpdate => {
                Self::Grant(channel()?, fields::parse_credit(&members, ["add_messages", "add_bytes"], 0)?)
            }
            Kind::PauseChannel => Self::Pause(channel()?),
            Kind::ResumeChannel => Self::Resume(channel()?),
            Kind::ReplayRequest => {
                let from = Seq(fields::parse_unsigned(&members, "from_seq")?.unwrap_or(0));
                let to = fields::parse_unsigned(&members, "to_seq")?.map(Seq);
                if let Some(to) = to.filter(|to| *to < from) {
                    return Err(Fault::new(
                        ErrorCode::ProtocolViolation,
                        format!("`to_seq` {to} is lower than `from_seq` {from}"),
                    ));
                }
                Self::Replay(from.max(Seq(1)), to)
            }
            _ => Self::from(Fault::from_payload(payload)),
        })
    }
}

impl From<Fault> for Control {
    fn from(fault: Fault) -> Self {
        Self::Error(Box::new(fault))
    }
}
