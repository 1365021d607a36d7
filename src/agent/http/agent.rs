//! The request of one run.

use super::encoder::EventEncoder;
use super::headers::build_headers;
use super::settings::{HttpAgentError, HttpAgentSettings};
use super::upstream_event::StreamStatus;
use crate::agent::interface::{Agent, Prompt};
use crate::agent::reply::Reply;
use crate::agent::request::{ChatProtocol, ChatRequest};
use crate::agent::upstream::{
    EventStream, UpstreamClient, UpstreamError, UpstreamSettings, build_authorization, is_unprocessed, parse_http_url,
};
use crate::wire::Fault;
use async_trait::async_trait;
use reqwest::StatusCode;
use std::time::Duration;
use tracing::Instrument;

const ERROR_CODE: &str = "AGENT_FAILED";
const NO_EVENTS: UpstreamError =
    UpstreamError::Malformed("no server-sent event; the route must return a UI message stream or AG-UI events");
/// The part of a route's error text that `RUN_ERROR` has. Chat clients have all of it, in its `EVENT`.
const MAX_ERROR_TEXT_BYTES: usize = 4 << 10;
/// Node.js and Uvicorn close an idle connection after 5 s. A request that meets the close cannot be retried.
const IDLE_CONNECTION_TIMEOUT: Duration = Duration::from_secs(4);

/// Posts each run to an AI SDK or AG-UI route, as the framework's own client would, and logs the route's events.
///
/// A request that may have reached the route is never repeated. A failure ends the run with `AGENT_FAILED`.
pub struct HttpAgent {
    upstream: UpstreamClient,
    protocol: ChatProtocol,
    key: Option<String>,
}

impl HttpAgent {
    /// Validates the settings. The route is not contacted until there is a message to answer.
    pub fn new(settings: HttpAgentSettings) -> Result<Self, HttpAgentError> {
        let HttpAgentSettings { protocol, url, key, stall_timeout } = settings;
        let upstream = UpstreamClient::new(UpstreamSettings {
            url: parse_http_url(&url).ok_or(HttpAgentError::Url)?,
            authorization: key.as_deref().map(|key| build_authorization(key).ok_or(HttpAgentError::Key)).transpose()?,
            stall_timeout,
            idle_connection_timeout: IDLE_CONNECTION_TIMEOUT,
            is_retryable: is_unprocessed,
        })?;
        Ok(Self { upstream, protocol, key })
    }

    async fn load_request(&self, prompt: &Prompt) -> Result<ChatRequest, Fault> {
        match prompt.load_request().await? {
            None => prompt.build_plain_request(self.protocol).await,
            Some(request) if request.protocol() == self.protocol => Ok(request),
            Some(request) => {
                let (actual, expected) = (request.protocol(), self.protocol);
                let message = format!("the request's protocol is {actual}, but the agent's is {expected}");
                Err(Fault::custom(ERROR_CODE, message))
            }
        }
    }

    async fn post_request(&self, prompt: &Prompt, reply: &mut Reply) -> Result<(), Fault> {
        let (body, mut encoder) = (self.load_request(prompt).await?.into_body(), EventEncoder::new(self.protocol));
        let result = match self.upstream.post_json(body.into(), build_headers(prompt)).await {
            Ok(events) => forward_events(events, &mut encoder, reply).await,
            Err(error) => Err(error),
        };
        let result = result.unwrap_or_else(|error| Err(self.report_error(error, &mut encoder)));
        reply.send_all(encoder.drain_frames()).await;
        result
    }

    fn report_error(&self, error: UpstreamError, encoder: &mut EventEncoder) -> Fault {
        let message = match &error {
            // A route writes these bodies for its page. A 401 is about the gateway's key instead.
            UpstreamError::Status { status, body, .. }
                if status.is_client_error() && *status != StatusCode::UNAUTHORIZED =>
            {
                encoder.encode_error_response(status.as_u16(), &body.redact_key(self.key.as_deref()));
                format!("the agent rejected the request with HTTP status {}", status.as_u16())
            }
            _ => error.format_for_clients("agent"),
        };
        tracing::warn!("the run failed: {:#}", anyhow::Error::new(error));
        Fault::custom(ERROR_CODE, message)
    }
}

/// The inner error is one that the route reported in an event.
async fn forward_events(
    mut events: EventStream,
    encoder: &mut EventEncoder,
    reply: &mut Reply,
) -> Result<Result<(), Fault>, UpstreamError> {
    let (mut has_events, mut is_finished) = (false, false);
    loop {
        let data = match events.next_event().await {
            Ok(Some(data)) if data.trim_ascii() != b"[DONE]" => data,
            Err(UpstreamError::Truncated | UpstreamError::Stalled(_)) if is_finished => break,
            Err(UpstreamError::Truncated) if !has_events => return Err(NO_EVENTS),
            Ok(_) => break,
            Err(error) => return Err(error),
        };
        has_events = true;
        match encoder.encode_event(&String::from_utf8_lossy(data.trim_ascii()))? {
            StreamStatus::Unchanged => {}
            StreamStatus::Started => is_finished = false,
            StreamStatus::Finished => is_finished = true,
            StreamStatus::Failed(mut text) => {
                text.truncate(text.floor_char_boundary(MAX_ERROR_TEXT_BYTES));
                return Ok(Err(Fault::custom(ERROR_CODE, text)));
            }
        }
        reply.send_all(encoder.drain_frames()).await;
        events.record_progress(is_finished && encoder.is_finish_terminal());
    }
    events.release_connection();
    encoder.finish_response();
    Ok(Ok(()))
}

#[async_trait]
impl Agent for HttpAgent {
    async fn answer(&self, prompt: Prompt, reply: &mut Reply) -> Result<(), Fault> {
        let span = tracing::warn_span!("request", protocol = %self.protocol, run = prompt.run_id);
        self.post_request(&prompt, reply).instrument(span).await
    }

    fn delays_shutdown(&self) -> bool {
        true
    }
}
