//! Errors and close codes as they appear on the wire.

use super::{Seq, json};
use serde::{Deserialize, Serialize};
use std::fmt;

macro_rules! codes {
    ($($(#[$doc:meta])* $variant:ident $name:literal,)*) => {
        /// The error codes of the protocol.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum ErrorCode {
            $($(#[$doc])* $variant,)*
        }

        impl ErrorCode {
            /// The name on the wire.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }
    };
}

codes! {
    /// A frame is malformed, or invalid in the current state.
    ProtocolViolation "PROTOCOL_VIOLATION",
    /// An unknown type, or an unknown field marked critical.
    UnsupportedType "UNSUPPORTED_TYPE",
    /// An envelope and its binary message do not match.
    BinaryFrameError "BINARY_FRAME_ERROR",
    /// The message has already ended in this conversation.
    DuplicateMessage "DUPLICATE_MESSAGE",
    /// An invalid `seq` or `ack`.
    SeqViolation "SEQ_VIOLATION",
    /// A frame was sent without credit.
    FlowControlViolation "FLOW_CONTROL_VIOLATION",
    /// No shared major version.
    VersionIncompatible "VERSION_INCOMPATIBLE",
    /// The session cannot be resumed. A new one can join the conversation.
    ResumeFailed "RESUME_FAILED",
    /// The requested frames are no longer retained.
    ReplayTooOld "REPLAY_TOO_OLD",
    /// A configured limit was reached.
    LimitExceeded "LIMIT_EXCEEDED",
    /// The peer may not do this.
    Unauthorized "UNAUTHORIZED",
    /// No such run in this conversation.
    RunNotFound "RUN_NOT_FOUND",
    /// Too many runs are open.
    RunLimitExceeded "RUN_LIMIT_EXCEEDED",
    /// The peer set a credit and never granted more.
    CreditExhausted "CREDIT_EXHAUSTED",
    /// No agent served the conversation within the grace period.
    AgentLost "AGENT_LOST",
    /// A client's session ended before the prompt of its run was complete.
    ClientLost "CLIENT_LOST",
    /// The session has ended.
    SessionEnded "SESSION_ENDED",
    /// The request of the run that a chat turn names as its `base` cannot be rebuilt.
    BaseUnavailable "BASE_UNAVAILABLE",
}

/// The payload of `ERROR` and `RUN_ERROR`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fault {
    /// One of [`ErrorCode`], or a code of the peer's own.
    pub code: String,
    /// The human-readable cause.
    pub message: String,
    /// The id of the frame at fault.
    pub related_id: Option<String>,
    /// For `REPLAY_TOO_OLD`: the oldest retained frame.
    pub oldest_seq: Option<Seq>,
}

impl Fault {
    /// An error with one of the protocol's codes.
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self::custom(code.name(), message)
    }

    /// An error with any code.
    pub fn custom(code: impl Into<String>, message: impl Into<String>) -> Self {
        Self { code: code.into(), message: message.into(), related_id: None, oldest_seq: None }
    }

    /// Sets `related_id` to `id`, unless `id` is empty.
    #[must_use]
    pub fn with_related_id(mut self, id: &str) -> Self {
        self.related_id = (!id.is_empty()).then(|| id.into());
        self
    }

    /// Whether the error has this code.
    pub fn is(&self, code: ErrorCode) -> bool {
        self.code == code.name()
    }

    /// The error as a JSON payload. The schema takes only a UUID as `related_id`, so another id goes in `detail`.
    pub fn payload(&self) -> String {
        let mut payload = serde_json::json!({"code": self.code, "message": self.message});
        match &self.related_id {
            Some(id) if json::is_uuid(id) => payload["related_id"] = id.as_str().into(),
            Some(id) => payload["detail"]["related_id"] = id.as_str().into(),
            None => {}
        }
        if let Some(oldest) = self.oldest_seq {
            payload["detail"]["oldest_seq"] = oldest.to_string().into();
        }
        payload.to_string()
    }

    /// Parses the payload of an `ERROR` or `RUN_ERROR`. Missing fields are empty.
    pub fn from_payload(payload: &str) -> Self {
        let fields = json::parse_members(payload).unwrap_or_default();
        let detail = fields.get("detail").and_then(|detail| json::parse_members(detail.get()).ok()).unwrap_or_default();
        let text = |from: &json::Members, name: &str| Some(json::parse_string(from.get(name)?.get())?.into_owned());
        Self {
            code: text(&fields, "code").unwrap_or_default(),
            message: text(&fields, "message").unwrap_or_default(),
            related_id: text(&fields, "related_id").or_else(|| text(&detail, "related_id")),
            oldest_seq: detail.get("oldest_seq").and_then(|seq| json::parse_u64(seq.get())).map(Seq),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}: {}", self.code, self.message)
    }
}

impl std::error::Error for Fault {}

/// Why a gateway closes a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u16)]
pub enum CloseCode {
    /// Refused, or a fatal `ERROR` was just sent.
    Refused = 1008,
    /// A message was over the size limit.
    TooLarge = 1009,
    /// The gateway is restarting.
    Restarting = 1012,
    /// The gateway is overloaded, or its store is unavailable.
    TryLater = 1013,
    /// The session was resumed on a newer socket.
    Replaced = 4001,
    /// The token expired.
    TokenExpired = 4002,
}
