//! Reads a run's request from the store. No list stays in memory between runs.

use super::chat_request::ChatRequest;
use super::error::RebuildError;
use super::plain::PlainPrompt;
use super::rebuild::rebuild_request;
use crate::conversation::StoredTurns;
use crate::wire::Fault;
use async_trait::async_trait;
use std::fmt;
use std::sync::Arc;

/// A larger conversation is rebuilt off the threads that serve sockets.
const MAX_INLINE_BYTES: usize = 64 << 10;

#[async_trait]
pub(crate) trait TurnLoader: Send + Sync {
    /// Reads the conversation, once the store has everything that its agent has submitted. So a prompt is claimed
    /// before any request for it is sent, and an agent that takes over after a crash does not send it again.
    async fn load_turns(&self) -> Result<StoredTurns, Fault>;
}

#[derive(Clone)]
pub(in crate::agent) struct RequestSource(Arc<dyn TurnLoader>);

impl RequestSource {
    pub fn new(loader: Arc<dyn TurnLoader>) -> Self {
        Self(loader)
    }

    pub async fn load_stored_request(&self, run_id: String) -> Result<ChatRequest, Fault> {
        self.load_request(move |turns| rebuild_request(turns, &run_id)).await
    }

    pub async fn load_plain_request(&self, prompt: PlainPrompt) -> Result<ChatRequest, Fault> {
        self.load_request(move |turns| prompt.build_request(turns)).await
    }

    async fn load_request(
        &self,
        build_request: impl FnOnce(&StoredTurns) -> Result<ChatRequest, RebuildError> + Send + 'static,
    ) -> Result<ChatRequest, Fault> {
        // The driver submits its claim on the prompt after the run's first poll.
        tokio::task::yield_now().await;
        let turns = self.0.load_turns().await?;
        let request_sizes = turns.requests.iter().map(|request| request.json.len());
        let message_sizes = turns.messages.iter().map(|message| message.past.escaped_text().len());
        if request_sizes.chain(message_sizes).sum::<usize>() <= MAX_INLINE_BYTES {
            return Ok(build_request(&turns)?);
        }
        let result = tokio::task::spawn_blocking(move || build_request(&turns)).await;
        Ok(result.map_err(|_| Fault::custom("AGENT_FAILED", "the agent failed"))??)
    }
}

impl fmt::Debug for RequestSource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("RequestSource").finish_non_exhaustive()
    }
}
