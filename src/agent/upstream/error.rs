//! The errors of a request to an upstream server.

use reqwest::StatusCode;
use std::fmt;
use std::time::Duration;

/// `Display` is for the operator's log. It has no text from the server, whose errors quote keys and prompts.
#[derive(Debug, thiserror::Error)]
pub enum UpstreamError {
    #[error("cannot reach the upstream server")]
    Unreachable(#[source] reqwest::Error),
    #[error("the upstream server responded with HTTP status {}", status.as_u16())]
    Status { status: StatusCode, retry_after: Option<Duration>, body: ErrorBody },
    #[error("the upstream server reported an error in its stream; its own log has the cause")]
    Reported(ErrorBody),
    #[error("the upstream server's content filter stopped the response")]
    Filtered,
    #[error("the upstream server made no progress (stall_timeout = {0:?})")]
    Stalled(Duration),
    #[error("the upstream server's stream ended before its terminal event")]
    Truncated,
    #[error("the upstream server sent {0}")]
    Malformed(&'static str),
}

impl UpstreamError {
    /// The delay that the server requested before a retry.
    pub fn retry_after(&self) -> Option<Duration> {
        if let Self::Status { retry_after, .. } = self { *retry_after } else { None }
    }

    /// Returns the message for clients, which reveals nothing about the server. `noun` names it, such as "model".
    pub fn format_for_clients(&self, noun: &str) -> String {
        match self {
            Self::Unreachable(_) | Self::Status { .. } => format!("the {noun} is not available"),
            Self::Reported(_) | Self::Malformed(_) => format!("the {noun} failed while answering"),
            Self::Filtered => format!("the {noun} withheld the rest of its answer"),
            Self::Stalled(_) => format!("the {noun} stopped responding"),
            Self::Truncated => format!("the {noun}'s answer was cut off"),
        }
    }
}

/// A server's error text. It can quote keys and prompts, so `Debug` omits it.
#[derive(Default)]
pub struct ErrorBody(String);

impl ErrorBody {
    pub fn new(bytes: &[u8]) -> Self {
        Self(String::from_utf8_lossy(bytes).into_owned())
    }

    /// `keywords` must be in lower case.
    pub fn contains_any(&self, keywords: &[&str]) -> bool {
        let text = self.0.to_ascii_lowercase();
        keywords.iter().any(|keyword| text.contains(keyword))
    }

    /// Returns the text without any occurrence of `key`.
    pub fn redact_key(&self, key: Option<&str>) -> String {
        key.filter(|key| !key.is_empty()).map_or_else(|| self.0.clone(), |key| self.0.replace(key, "[redacted]"))
    }
}

impl fmt::Debug for ErrorBody {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("ErrorBody").finish_non_exhaustive()
    }
}
