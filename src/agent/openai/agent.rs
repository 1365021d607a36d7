//! The requests of one run.

use super::completion::CompletionAccumulator;
use super::context::RequestContext;
use super::message::{ModelMessage, ModelRole};
use super::page_messages::convert_request;
use super::rejection::{is_content_rejection, is_retryable, may_be_content_rejection};
use super::settings::{OpenAiError, OpenAiSettings};
use crate::agent::interface::{Agent, Prompt};
use crate::agent::reply::Reply;
use crate::agent::upstream::{UpstreamClient, UpstreamError, UpstreamSettings, build_authorization};
use crate::wire::{Channel, Fault, Frame, Kind};
use async_trait::async_trait;
use bytes::Bytes;
use reqwest::header::HeaderMap;
use serde_json::{Value, json};
use std::time::Duration;
use tracing::Instrument;

const ERROR_CODE: &str = "MODEL_FAILED";
const IDLE_CONNECTION_TIMEOUT: Duration = Duration::from_secs(90);

/// Sends the conversation to a model server, and streams its answer.
///
/// If the server fails, stalls or truncates its stream, the run ends with `MODEL_FAILED` and keeps its partial text.
/// The error reveals nothing about the server to clients.
pub struct OpenAi {
    upstream: UpstreamClient,
    settings: OpenAiSettings,
}

impl OpenAi {
    /// Validates the settings. The server is not contacted until there is a message to answer.
    pub fn new(mut settings: OpenAiSettings) -> Result<Self, OpenAiError> {
        let url = settings.build_endpoint_url()?;
        settings.validate_fields()?;
        let authorization = settings.key.take().map(|key| build_authorization(&key).ok_or(OpenAiError::Key));
        let upstream = UpstreamClient::new(UpstreamSettings {
            url,
            authorization: authorization.transpose()?,
            stall_timeout: settings.stall_timeout,
            idle_connection_timeout: IDLE_CONNECTION_TIMEOUT,
            is_retryable,
        })?;
        Ok(Self { upstream, settings })
    }

    /// A conversation that exceeds the model's context would be rejected on every turn, so a rejected request is
    /// repeated with less history. Returns the tool calls.
    async fn complete_prompt(
        &self,
        history: &[ModelMessage<'_>],
        current: &[ModelMessage<'_>],
        reply: &mut Reply,
    ) -> Result<Vec<Frame<'static>>, UpstreamError> {
        let mut result = Ok(Vec::new());
        for context in RequestContext::list_candidates(history, self.settings.max_history) {
            if let Err(error) = &result {
                tracing::info!(history_bytes = context.text_bytes(), "{error}; retrying with less history");
            }
            result = self.stream_completion(self.build_body(context.build_turns(current)), reply).await;
            let needs_less_history = result.as_ref().is_err_and(|error| {
                is_content_rejection(error) || may_be_content_rejection(error) && context.has_unanswered_prompt()
            });
            if reply.has_text() || !needs_less_history {
                break;
            }
        }
        result
    }

    async fn stream_completion(&self, body: Bytes, reply: &mut Reply) -> Result<Vec<Frame<'static>>, UpstreamError> {
        let mut events = self.upstream.post_json(body, HeaderMap::new()).await?;
        let mut completion = CompletionAccumulator::default();
        while let Some(data) = events.next_event().await?.filter(|data| data.trim_ascii() != b"[DONE]") {
            let update = completion.apply_chunk(&data)?;
            if !update.text.is_empty() {
                reply.text(&update.text).await;
            }
            update.error.map_or(Ok(()), Err)?;
            if update.is_progress {
                events.record_progress(completion.is_finished());
            }
        }
        if completion.has_unpaired_surrogate() {
            reply.text("\u{fffd}").await;
        }
        events.release_connection();
        completion.into_tool_call_frames()
    }

    fn build_body(&self, turns: Vec<ModelMessage<'_>>) -> Bytes {
        let OpenAiSettings { model, system, options, .. } = &self.settings;
        let system = system.iter().map(|text| json!({"role": "system", "content": text}));
        let mut body = Value::Object(options.clone());
        body["model"] = model.as_str().into();
        body["messages"] = system.chain(turns.into_iter().map(ModelMessage::into_json)).collect();
        body["stream"] = true.into();
        body.to_string().into()
    }
}

#[async_trait]
impl Agent for OpenAi {
    async fn answer(&self, prompt: Prompt, reply: &mut Reply) -> Result<(), Fault> {
        let request = prompt.load_request().await?;
        let (history, current) = match &request {
            Some(request) => convert_request(request)
                .map_err(|error| Fault::custom(ERROR_CODE, error.to_string()).with_related_id(&prompt.message_id))?,
            None => (
                prompt.history.iter().map(ModelMessage::from_history).collect(),
                vec![ModelMessage::from_text(ModelRole::User, &prompt.text)],
            ),
        };
        let span = tracing::warn_span!("completion", model = self.settings.model, run = prompt.run_id);
        let result = self.complete_prompt(&history, &current, reply).instrument(span.clone()).await;
        for tool_call in result.map_err(|error| span.in_scope(|| report_error(error, &prompt, reply)))? {
            if request.is_some() {
                // Tells the page to run the call. Its next request has the result.
                reply.send(Frame::new(Channel::AGENT, Kind::Event, &json!({"call_id": tool_call.topic()}))?).await;
            }
            reply.send(tool_call).await;
        }
        Ok(())
    }

    fn delays_shutdown(&self) -> bool {
        true
    }
}

fn report_error(error: UpstreamError, prompt: &Prompt, reply: &Reply) -> Fault {
    // A rejection without text is that of the last request, which had no history: the prompt is its cause.
    let is_prompt_rejected =
        matches!(error, UpstreamError::Filtered) || !reply.has_text() && is_content_rejection(&error);
    let fault = Fault::custom(ERROR_CODE, error.format_for_clients("model"));
    tracing::warn!(is_prompt_rejected, "the run failed: {:#}", anyhow::Error::new(error));
    if is_prompt_rejected { fault.with_related_id(&prompt.message_id) } else { fault }
}
