//! The gateway's configuration.

use super::limits::Limits;
use crate::conversation::ConversationLimits;
use crate::link::HANDSHAKE_TIMEOUT;
use crate::wire::{Channels, MAX_BINARY_BYTES, MAX_TEXT_BYTES};
use std::time::Duration;

/// A gateway's settings. The defaults are those of `haip serve`.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The agent of a conversation whose creator names none.
    pub default_agent: String,
    /// The origins whose pages may call. Empty allows any, which is safe since no cookie is a credential.
    pub allowed_origins: Vec<String>,
    /// The channels and their quotas.
    pub channels: Channels,
    /// The limits of each conversation.
    pub rules: ConversationLimits,
    /// The limits on clients.
    pub limits: Limits,
    /// The largest text message and request body.
    pub max_text_bytes: usize,
    /// The largest binary message.
    pub max_binary_bytes: usize,
    /// How long a socket may be idle before it is pinged. It is closed after two more such intervals.
    pub ping_interval: Duration,
    /// How long a write may make no progress.
    pub write_timeout: Duration,
    /// How long a request's headers, or its body, may take.
    pub header_timeout: Duration,
    /// How long a client may take to send its `HAI`.
    pub handshake_timeout: Duration,
    /// How long a shutdown waits for the answers in progress of model and HTTP agents.
    pub drain_timeout: Duration,
    /// The fields of SSE events that are sent to subscribers, such as `activity.text`.
    pub sse_fields: Vec<String>,
}

impl Default for Settings {
    fn default() -> Self {
        let fields = "activity.text activity.message_id activity.tool activity.call_id activity.status \
                      activity.progress result.outcome result.summary error.code error.message";
        Self {
            default_agent: "echo".into(),
            allowed_origins: Vec::new(),
            channels: Channels::default(),
            rules: ConversationLimits::default(),
            limits: Limits::default(),
            max_text_bytes: MAX_TEXT_BYTES,
            max_binary_bytes: MAX_BINARY_BYTES,
            ping_interval: Duration::from_secs(14),
            write_timeout: Duration::from_secs(30),
            header_timeout: Duration::from_secs(10),
            handshake_timeout: HANDSHAKE_TIMEOUT,
            drain_timeout: Duration::from_secs(25),
            sse_fields: fields.split_whitespace().map(Into::into).collect(),
        }
    }
}

impl Settings {
    /// The largest WebSocket message of either type.
    pub(super) fn max_frame_bytes(&self) -> usize {
        self.max_text_bytes.max(self.max_binary_bytes)
    }
}
