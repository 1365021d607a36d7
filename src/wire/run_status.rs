//! The status in a run's terminal frame.

use super::{Frame, Kind, json};
use std::borrow::Cow;

/// How a run ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RunStatus<'a> {
    /// `RUN_FINISHED` with the status `OK`, an empty status, or none.
    Ok,
    /// `RUN_FINISHED` with the status `CANCELLED`.
    Cancelled,
    /// `RUN_ERROR`, or `RUN_FINISHED` with the status `ERROR`.
    Error,
    /// `RUN_FINISHED` with a status that its sender defined.
    Custom(Cow<'a, str>),
}

impl<'a> RunStatus<'a> {
    /// Parses the status of `frame`. Returns `None` unless it is `RUN_FINISHED` or `RUN_ERROR`.
    pub fn from_frame(frame: &'a Frame<'_>) -> Option<Self> {
        if frame.kind != Kind::RunFinished {
            return (frame.kind == Kind::RunError).then_some(Self::Error);
        }
        let members = json::parse_members(frame.payload()).unwrap_or_default();
        let status = members.get("status").and_then(|status| json::parse_string(status.get())).unwrap_or_default();
        Some(match &*status {
            "" | "OK" => Self::Ok,
            "CANCELLED" => Self::Cancelled,
            "ERROR" => Self::Error,
            _ => Self::Custom(status),
        })
    }

    /// The status as the wire spells it, unescaped.
    pub fn as_str(&self) -> &str {
        match self {
            Self::Ok => "OK",
            Self::Cancelled => "CANCELLED",
            Self::Error => "ERROR",
            Self::Custom(status) => status,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{Channel, Fault};
    use serde_json::json;

    #[test]
    fn status_is_parsed_from_terminal_frames_only() {
        for (payload, expected) in [
            (json!({}), RunStatus::Ok),
            (json!({"status": null}), RunStatus::Ok),
            (json!({"status": ""}), RunStatus::Ok),
            (json!({"status": "CANCELLED"}), RunStatus::Cancelled),
            (json!({"status": "ERROR"}), RunStatus::Error),
            (json!({"status": "a\"b"}), RunStatus::Custom("a\"b".into())),
        ] {
            let frame = Frame::new(Channel::SYSTEM, Kind::RunFinished, &payload).unwrap();
            assert_eq!(RunStatus::from_frame(&frame), Some(expected));
        }
        assert_eq!(RunStatus::from_frame(&Frame::run_error("r", &Fault::custom("X", ""))), Some(RunStatus::Error));
        assert_eq!(RunStatus::from_frame(&Frame::run_started("r")), None);
    }
}
