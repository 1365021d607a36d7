//! The parameters with which a client joins a conversation.

use crate::wire::History;

/// Which conversation to join, and how.
#[derive(Clone, Debug, Default)]
pub struct Join {
    /// Its name. Without one, the client starts a new conversation.
    pub conversation: Option<String>,
    /// Its agent. An existing conversation must have this one. Without one, a new conversation gets the gateway's default.
    pub agent: Option<String>,
    /// Which history to receive.
    pub history: History,
}

impl Join {
    /// The conversation of this name, with its history.
    pub fn conversation(name: impl Into<String>) -> Self {
        Self { conversation: Some(name.into()), ..Self::default() }
    }

    /// Sets the agent.
    #[must_use]
    pub fn agent(self, name: impl Into<String>) -> Self {
        Self { agent: Some(name.into()), ..self }
    }

    /// Sets the history mode.
    #[must_use]
    pub fn history(self, history: History) -> Self {
        Self { history, ..self }
    }
}
