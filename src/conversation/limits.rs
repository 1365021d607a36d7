//! The configuration of conversations.

use crate::format::v2::Limits;
use crate::wire::MAX_JSON_DEPTH;
use std::time::Duration;

/// The limits of each conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConversationLimits {
    /// How long a session stays resumable after its connection is lost.
    pub session_ttl: Duration,
    /// How long sent frames can be replayed, beyond the last 1,000.
    pub replay_window: Duration,
    /// How long runs wait for an agent.
    pub agent_grace: Duration,
    /// How long a conversation is retained after its last frame.
    pub retention: Duration,
    /// The maximum bytes of retained frames without audio, and separately of their compact history.
    pub max_size: u64,
    /// The maximum bytes of retained audio.
    pub max_audio_size: u64,
    /// The maximum bytes of text in one message.
    pub max_message_size: u64,
    /// The maximum nesting depth of a payload.
    pub max_json_depth: u32,
    /// The maximum number of open messages of one session.
    pub max_open_messages: u32,
    /// The maximum number of open runs.
    pub max_runs: u32,
    /// The maximum number of client sessions.
    pub max_sessions: u32,
}

impl Default for ConversationLimits {
    fn default() -> Self {
        Self {
            session_ttl: Duration::from_mins(15),
            replay_window: Duration::from_mins(5),
            agent_grace: Duration::from_secs(15),
            retention: Duration::from_hours(24),
            max_size: 64 << 20,
            max_audio_size: 512 << 20,
            max_message_size: 32 << 20,
            max_json_depth: MAX_JSON_DEPTH as u32,
            max_open_messages: 64,
            max_runs: 4,
            max_sessions: 2048,
        }
    }
}

impl From<ConversationLimits> for Limits {
    fn from(limits: ConversationLimits) -> Self {
        Self {
            session_ttl: limits.session_ttl,
            replay_window: limits.replay_window,
            agent_grace: limits.agent_grace,
            retention: limits.retention,
            max_size: limits.max_size,
            max_audio_size: limits.max_audio_size,
            max_message_size: limits.max_message_size,
            max_json_depth: limits.max_json_depth,
            max_open_messages: limits.max_open_messages,
            max_runs: limits.max_runs,
            max_sessions: limits.max_sessions,
            reports_runs: false,
        }
    }
}

impl Default for Limits {
    fn default() -> Self {
        ConversationLimits::default().into()
    }
}
