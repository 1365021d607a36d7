//! The chat frameworks whose requests and events the gateway carries.

use serde::{Deserialize, Serialize};
use std::fmt;

/// The format of a chat framework's request and of its stream of events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ChatProtocol {
    /// The AI SDK's UI messages and UI message stream.
    AiSdk,
    /// AG-UI's `RunAgentInput` and events.
    AgUi,
}

impl fmt::Display for ChatProtocol {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}
