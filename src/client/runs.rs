//! The REST and SSE run resource.

use super::consumer::RetryDelays;
use super::error::{is_transient_status, root_cause};
use super::token::TokenSource;
use super::{Error, Options, RunConsumer, RunEvent};
use crate::wire::{Fault, new_id};
use eventsource_stream::{EventStreamError, Eventsource};
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt};
use reqwest::{Method, RequestBuilder, Response};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::io::{AsyncBufReadExt, AsyncReadExt};
use tokio::time::{Instant, timeout};
use url::Url;

const RESPONSE_TIMEOUT: Duration = Duration::from_secs(30);
/// Buffers hide the progress of an upload, so its timeout allows for this rate.
const MIN_UPLOAD_BYTES_PER_SECOND: u64 = 1000;
/// Three times the interval of the gateway's keep-alive comments.
const STREAM_IDLE_TIMEOUT: Duration = Duration::from_secs(45);
/// A result holds the run's whole text, which a conversation's size bounds.
const MAX_LINE_BYTES: u64 = 128 << 20;

/// Starts, follows and cancels runs over HTTP.
#[derive(Clone, Debug)]
pub struct Runs {
    options: Options,
    http: reqwest::Client,
    token_source: TokenSource,
    /// The query parameters with which a service selects whose conversations it accesses.
    scope: BTreeMap<&'static str, String>,
}

/// An item of a [`RunEventStream`].
#[derive(Clone, Debug)]
pub enum RunUpdate {
    /// The next event.
    Event(RunEvent),
    /// The stream failed with this error, and is requested again after a delay.
    Reconnecting(Error),
}

impl Runs {
    /// For the gateway in `options`.
    pub fn new(options: Options) -> Result<Self, Error> {
        Ok(Self {
            http: options.http_client()?,
            token_source: TokenSource::new(options.token.clone()),
            options,
            scope: BTreeMap::new(),
        })
    }

    /// With a service's token: acts for the user `subject`.
    #[must_use]
    pub fn for_subject(&self, subject: &str) -> Self {
        self.with_scope("subject", subject)
    }

    /// With a service's token: acts on the shared conversation `name`.
    #[must_use]
    pub fn for_shared(&self, name: &str) -> Self {
        self.with_scope("conversation", name)
    }

    fn with_scope(&self, parameter: &'static str, value: &str) -> Self {
        let mut runs = self.clone();
        runs.scope.insert(parameter, value.into());
        runs
    }

    fn build_url(&self, path: &[&str]) -> Url {
        let mut url = self.options.http_url(path);
        self.scope.iter().for_each(|(name, value)| _ = url.query_pairs_mut().append_pair(name, value));
        url
    }

    /// Sends one request, with the parameters of `query` that have a value.
    pub(super) async fn send_request(
        &self,
        method: Method,
        path: &[&str],
        query: &[(&str, Option<&str>)],
        json_body: Option<String>,
    ) -> Result<Response, Error> {
        // A URL has no way to spell these segments, so the request would go to another route.
        if let Some(segment) = path.iter().find(|segment| matches!(**segment, "" | "." | "..")) {
            return Err(Error::Options(format!("the name {segment:?} cannot be part of a URL's path")));
        }
        let mut url = self.build_url(path);
        for (name, value) in query.iter().filter_map(|(name, value)| Some((name, (*value)?))) {
            url.query_pairs_mut().append_pair(name, value);
        }
        let response_timeout = compute_response_timeout(json_body.as_ref().map_or(0, String::len));
        let mut request = self.http.request(method, url).timeout(response_timeout);
        if let Some(body) = json_body {
            request = request.header("content-type", "application/json").body(body);
        }
        self.send(request, response_timeout).await
    }

    /// Starts a run, and returns its id. A request whose response is lost is retried, with the same idempotency key.
    pub async fn start(&self, conversation: &str, agent: Option<&str>, prompt: &str) -> Result<String, Error> {
        let (body, key) = (json!({"sessionId": conversation, "agent": agent, "prompt": prompt}), new_id());
        let accepted = self
            .post(&["runs"], compute_response_timeout(prompt.len()), |request| {
                request.header("idempotency-key", &key).json(&body)
            })
            .await?;
        accepted["runId"].as_str().map(Into::into).ok_or_else(|| Error::BadResponse("the body has no `runId`".into()))
    }

    /// Cancels a run. Returns false if it had ended.
    pub async fn cancel(&self, run_id: &str) -> Result<bool, Error> {
        let response = self.post(&["runs", run_id, "cancel"], RESPONSE_TIMEOUT, |request| request).await?;
        response["cancelled"].as_bool().ok_or_else(|| Error::BadResponse("the body has no `cancelled`".into()))
    }

    /// Follows a run from the event after `after`, which is 0 for all of it.
    pub fn follow(&self, run_id: &str, after: u64) -> RunEventStream {
        RunEventStream { runs: self.clone(), consumer: RunConsumer::new(run_id, after), events: None, retry_at: None }
    }

    /// Whether the token can access a conversation called `name`. Unlike joining, this does not create it.
    pub async fn has_conversation(&self, name: &str) -> Result<bool, Error> {
        match self.send(self.http.get(self.build_url(&["conversations", name])), RESPONSE_TIMEOUT).await {
            Err(Error::Refused(fault)) if fault.code == "conversation_not_found" => Ok(false),
            response => response.map(|_| true),
        }
    }

    async fn post(
        &self,
        path: &[&str],
        response_timeout: Duration,
        configure: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Value, Error> {
        let (mut retries, mut may_have_arrived) = (RetryDelays::default(), false);
        loop {
            let error = match self
                .send(configure(self.http.post(self.build_url(path))).timeout(response_timeout), response_timeout)
                .await
            {
                Ok(response) => match response.bytes().await {
                    Ok(body) => {
                        return serde_json::from_slice(&body)
                            .map_err(|_| Error::BadResponse("the body is not JSON".into()));
                    }
                    Err(error) => Error::Disconnected(root_cause(&error)),
                },
                Err(error) => error,
            };
            may_have_arrived |= matches!(error, Error::Disconnected(_));
            tokio::time::sleep(retries.next().filter(|_| may_have_arrived && error.is_retryable()).ok_or(error)?).await;
        }
    }

    async fn send(&self, request: RequestBuilder, response_timeout: Duration) -> Result<Response, Error> {
        let origin = self.options.http_url(&[]).origin().ascii_serialization();
        let request = request.bearer_auth(self.token_source.fetch_token().await?);
        let timed_out = |_| Error::Disconnected(format!("no response within {response_timeout:?}"));
        let response =
            timeout(response_timeout, request.send()).await.map_err(timed_out)?.map_err(|error| match error {
                _ if error.is_builder() => Error::Options(format!("cannot make a request: {}", root_cause(&error))),
                _ if error.is_connect() => Error::Unreachable(format!("{origin}: {}", root_cause(&error))),
                _ => Error::Disconnected(root_cause(&error)),
            })?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        } else if is_transient_status(status) {
            return Err(Error::Disconnected(format!("the request got HTTP status {status}")));
        }
        let body: Value = timeout(RESPONSE_TIMEOUT, response.json()).await.map_err(timed_out)?.unwrap_or_default();
        let field = |name: &str| body["error"][name].as_str();
        let message = field("message").or(status.canonical_reason()).unwrap_or_default();
        Err(Fault::custom(field("code").unwrap_or(status.as_str()), message).into())
    }

    async fn subscribe(&self, run_id: &str, after: u64) -> Result<BoxStream<'static, Result<RunEvent, Error>>, Error> {
        let mut url = self.build_url(&["runs", run_id, "events"]);
        url.query_pairs_mut().append_pair("after", &after.to_string());
        let response = self.send(self.http.get(url).header("accept", "text/event-stream"), RESPONSE_TIMEOUT).await?;
        let lines = split_lines(response.bytes_stream().map_err(std::io::Error::other), STREAM_IDLE_TIMEOUT);
        let events = lines.eventsource().map(|sent| {
            let sent = sent.map_err(|error| match error {
                EventStreamError::Transport(error) => error,
                _ => Error::BadResponse("the body is not an event stream".into()),
            })?;
            let event = RunEvent::parse(sent.data)?;
            let agrees = sent.id == event.sequence.to_string() && sent.event == event.kind.name();
            agrees
                .then_some(event)
                .ok_or_else(|| Error::BadResponse("an event's `id` or `event` field does not match its `data`".into()))
        });
        Ok(events.boxed())
    }
}

/// Reads one run's events, and resubscribes after a stream failure.
pub struct RunEventStream {
    runs: Runs,
    consumer: RunConsumer,
    events: Option<BoxStream<'static, Result<RunEvent, Error>>>,
    retry_at: Option<Instant>,
}

impl RunEventStream {
    /// The next update, or `None` after the run's terminal event. An error is final. It is safe to cancel.
    pub async fn next(&mut self) -> Result<Option<RunUpdate>, Error> {
        match self.next_event().await {
            Err(cause) if cause.is_retryable() => {
                let Some(delay) = self.consumer.next_retry() else { return Err(cause) };
                (self.events, self.retry_at) = (None, Some(Instant::now() + delay));
                Ok(Some(RunUpdate::Reconnecting(cause)))
            }
            event => Ok(event?.map(RunUpdate::Event)),
        }
    }

    async fn next_event(&mut self) -> Result<Option<RunEvent>, Error> {
        while let Some(after) = self.consumer.cursor() {
            let Some(events) = &mut self.events else {
                if let Some(at) = self.retry_at {
                    tokio::time::sleep_until(at).await;
                }
                self.events = Some(self.runs.subscribe(self.consumer.run_id(), after).await?);
                continue;
            };
            let event = events.try_next().await?;
            let event = event.ok_or_else(|| Error::Disconnected("the stream ended before the run".into()))?;
            if let Some(event) = self.consumer.accept(event)? {
                return Ok(Some(event));
            }
        }
        Ok(None)
    }
}

fn compute_response_timeout(body_bytes: usize) -> Duration {
    RESPONSE_TIMEOUT + Duration::from_secs(body_bytes as u64 / MIN_UPLOAD_BYTES_PER_SECOND)
}

/// Splits `chunks` into lines, because the SSE parser copies the rest of its input after each line. `idle_timeout`
/// applies to each chunk, so a long line on a slow link still completes.
fn split_lines(
    chunks: impl Stream<Item = std::io::Result<bytes::Bytes>> + Send + 'static,
    idle_timeout: Duration,
) -> impl Stream<Item = Result<Vec<u8>, Error>> {
    let chunks = futures::stream::try_unfold(chunks.boxed(), move |mut chunks| async move {
        let timed_out = |_| std::io::Error::other(format!("no bytes were received within {idle_timeout:?}"));
        let chunk = timeout(idle_timeout, chunks.try_next()).await.map_err(timed_out)??;
        std::io::Result::Ok(chunk.map(|chunk| (chunk, chunks)))
    });
    futures::stream::try_unfold(tokio_util::io::StreamReader::new(chunks.boxed()), async |mut body| {
        let mut line = Vec::new();
        match (&mut body).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await {
            Ok(0) => Ok(None),
            Ok(_) if line.ends_with(b"\n") => Ok(Some((line, body))),
            Ok(size) => Err(Error::Disconnected(format!("a line of the stream is unterminated after {size} bytes"))),
            Err(error) => Err(Error::Disconnected(root_cause(&error))),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn idle_timeout_applies_to_chunks_and_not_to_lines() {
        let chunks = futures::stream::iter(["x"; 12].into_iter().chain(["\n"])).then(async |chunk| {
            tokio::time::sleep(Duration::from_millis(20)).await;
            Ok(bytes::Bytes::from(chunk))
        });
        let mut lines = split_lines(chunks.chain(futures::stream::pending()), Duration::from_millis(100)).boxed();
        assert_eq!(lines.next().await, Some(Ok(b"xxxxxxxxxxxx\n".to_vec())));
        assert_eq!(lines.next().await, Some(Err(Error::Disconnected("no bytes were received within 100ms".into()))));
    }

    #[test]
    fn response_timeout_covers_a_large_prompt_on_a_slow_link() {
        assert_eq!([10, 900_000].map(|size| compute_response_timeout(size).as_secs()), [30, 930]);
    }
}
