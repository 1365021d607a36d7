//! Which agents a token may use.

use super::claims::Claims;
use crate::conversation::ConversationMetadata;

#[derive(Debug, thiserror::Error)]
pub(in crate::server) enum AgentError {
    #[error("the token's `agents` claim does not allow the agent {0:?}")]
    NotAllowed(Box<str>),
    #[error("the conversation's agent is {actual:?}, not {requested:?}")]
    Conflict { actual: Box<str>, requested: Box<str> },
}

impl Claims {
    pub(in crate::server) fn check_agent(&self, agent: &str) -> Result<(), AgentError> {
        let is_allowed = self.agents.as_ref().is_none_or(|agents| agents.iter().any(|name| name == agent));
        if is_allowed { Ok(()) } else { Err(AgentError::NotAllowed(agent.into())) }
    }

    /// The metadata for a command that uses the conversation `name`, and creates it unless it is `existing`.
    pub(in crate::server) fn resolve_metadata(
        &self,
        name: &str,
        requested_agent: Option<&str>,
        default_agent: &str,
        existing: Option<&ConversationMetadata>,
    ) -> Result<ConversationMetadata, AgentError> {
        let actual_agent = existing.map(|metadata| &*metadata.agent);
        let agent = requested_agent.or(actual_agent).unwrap_or(default_agent);
        self.check_agent(agent)?;
        if let Some(actual) = actual_agent.filter(|actual| *actual != agent) {
            return Err(AgentError::Conflict { actual: actual.into(), requested: agent.into() });
        }
        let is_agent_required = requested_agent.is_some() || self.agents.is_some();
        Ok(ConversationMetadata { is_agent_required, ..self.metadata(name, agent) })
    }
}
