//! The trait that a built-in agent implements, and its input.

use super::reply::{Outlet, Reply};
use super::request::{ChatProtocol, ChatRequest, PlainPrompt, RequestSource};
use crate::wire::{Fault, Frame, Role};
use async_trait::async_trait;
use std::sync::Arc;

/// An agent that the gateway calls directly, with no worker in between.
///
/// One value serves every conversation. Within one conversation, messages are answered one at a time, in order.
/// If the gateway restarts, an answer in progress ends with `AGENT_LOST` and keeps its partial text, and queued
/// messages are answered afterwards.
#[async_trait]
pub trait Agent: Send + Sync + 'static {
    /// Answers one finished text message, as one run: the client's, if it opened one.
    ///
    /// `Ok` finishes the run. `Err` ends it with `RUN_ERROR`, which clients see, so keep secrets out of it. An error
    /// whose `related_id` is [`Prompt::message_id`] rejects the prompt: the prompt and the partial answer are
    /// excluded from every later [`Prompt::history`]. A cancel drops the future.
    async fn answer(&self, prompt: Prompt, reply: &mut Reply) -> Result<(), Fault>;

    /// Handles an `AUDIO_CHUNK`, or the `MESSAGE_END` of audio. It must not block: for slow work, clone `outlet`
    /// into a task. Frames sent before it returns are stored atomically with the consumption of `frame`.
    fn hear(&self, _frame: Frame<'static>, _outlet: &Outlet) {}

    /// Whether a gateway that is stopping waits for this agent's answers in progress, for up to its `drain_timeout`.
    fn delays_shutdown(&self) -> bool {
        false
    }
}

/// A message to answer.
#[derive(Clone, Debug)]
pub struct Prompt {
    /// The message's id.
    pub message_id: String,
    /// The message's text. It is empty if a page continues an answer, as with a tool's result.
    pub text: String,
    /// The newest 256 KiB of earlier messages, in the order in which they started.
    pub history: Arc<Vec<Said>>,
    /// The conversation's name.
    pub conversation: String,
    /// The `sub` that created the conversation.
    pub subject: String,
    /// The run that the answer belongs to.
    pub run_id: String,
    /// The `sub` that sent the message.
    pub sender: String,
    /// The verified payload of the sender's token, as JSON.
    pub claims: Option<String>,
    pub(super) has_request: bool,
    pub(super) request_source: RequestSource,
}

impl Prompt {
    /// Reads the request of an AI SDK or AG-UI page, which has the page's whole message list. Other clients send
    /// none. An error should end the run unchanged: a page recovers from `BASE_UNAVAILABLE` by itself.
    pub async fn load_request(&self) -> Result<Option<ChatRequest>, Fault> {
        if !self.has_request {
            return Ok(None);
        }
        self.request_source.load_stored_request(self.run_id.clone()).await.map(Some)
    }

    /// Builds the request that a page would have sent with this prompt, from the stored conversation.
    pub(super) async fn build_plain_request(&self, protocol: ChatProtocol) -> Result<ChatRequest, Fault> {
        let prompt = PlainPrompt {
            protocol,
            conversation: self.conversation.clone(),
            run_id: self.run_id.clone(),
            message_id: self.message_id.clone(),
            text: self.text.clone(),
        };
        self.request_source.load_plain_request(prompt).await
    }
}

/// An earlier message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Said {
    /// Its author's role.
    pub role: Role,
    /// Its text.
    pub text: Arc<str>,
    /// The `sub` that sent it, if it is a user's.
    pub sender: Option<String>,
}
