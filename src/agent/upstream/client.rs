//! Posts a request and retries it until the response begins.

use super::error::{ErrorBody, UpstreamError};
use super::retry::{Backoff, parse_retry_after};
use super::stream::EventStream;
use crate::loopback::is_loopback;
use crate::user_agent::USER_AGENT;
use bytes::Bytes;
use reqwest::Response;
use reqwest::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue};
use std::time::{Duration, SystemTime};
use tokio::time::{sleep, timeout};
use url::Url;

pub const DEFAULT_STALL_TIMEOUT: Duration = Duration::from_mins(2);
/// An error response's body only refines the status, so neither a long nor a slow one is read to its end.
const MAX_ERROR_BODY_BYTES: usize = 16 << 10;
const ERROR_BODY_TIMEOUT: Duration = Duration::from_secs(1);

pub struct UpstreamSettings {
    pub url: Url,
    /// Sent to `url` alone: redirects are not followed.
    pub authorization: Option<HeaderValue>,
    pub stall_timeout: Duration,
    /// How long an unused connection is kept for the next request.
    pub idle_connection_timeout: Duration,
    /// Whether a request that failed with this error, before its response stream began, is sent again.
    pub is_retryable: fn(&UpstreamError) -> bool,
}

pub struct UpstreamClient {
    client: reqwest::Client,
    settings: UpstreamSettings,
}

impl UpstreamClient {
    pub fn new(mut settings: UpstreamSettings) -> reqwest::Result<Self> {
        let mut headers = HeaderMap::from_iter([
            (ACCEPT, HeaderValue::from_static("text/event-stream")),
            (CONTENT_TYPE, HeaderValue::from_static("application/json")),
        ]);
        headers.extend(settings.authorization.take().map(|value| (AUTHORIZATION, value)));
        let builder = reqwest::Client::builder()
            .user_agent(USER_AGENT)
            .default_headers(headers)
            .pool_idle_timeout(settings.idle_connection_timeout)
            .redirect(reqwest::redirect::Policy::none());
        // A proxy would resolve a loopback address to its own host, and would see the key.
        let client = if is_loopback(&settings.url) { builder.no_proxy() } else { builder }.build()?;
        Ok(Self { client, settings })
    }

    /// Posts the JSON `body`, with retries. Dropping the future or the stream aborts the request.
    pub async fn post_json(&self, body: Bytes, headers: HeaderMap) -> Result<EventStream, UpstreamError> {
        let mut backoff = Backoff::default();
        loop {
            let error = match self.send_request(body.clone(), headers.clone()).await {
                Ok(response) => return Ok(EventStream::new(response, self.settings.stall_timeout)),
                Err(error) if (self.settings.is_retryable)(&error) => error,
                Err(error) => return Err(error),
            };
            let Some(delay) = backoff.next_delay(error.retry_after()) else { return Err(error) };
            tracing::info!(?delay, "{error}; retrying");
            sleep(delay).await;
        }
    }

    async fn send_request(&self, body: Bytes, headers: HeaderMap) -> Result<Response, UpstreamError> {
        let UpstreamSettings { url, stall_timeout, .. } = &self.settings;
        let request = self.client.post(url.clone()).headers(headers).body(body).send();
        let response = timeout(*stall_timeout, request).await.map_err(|_| UpstreamError::Stalled(*stall_timeout))?;
        let response = response.map_err(|error| UpstreamError::Unreachable(error.without_url()))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let retry_after = parse_retry_after(response.headers(), SystemTime::now());
        Err(UpstreamError::Status { status, retry_after, body: read_error_body(response).await })
    }
}

pub fn parse_http_url(text: &str) -> Option<Url> {
    Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"))
}

/// Returns the `Authorization` value for a bearer token, or `None` if `key` has a control character.
pub fn build_authorization(key: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::try_from(format!("Bearer {key}")).ok()?;
    value.set_sensitive(true);
    Some(value)
}

async fn read_error_body(mut response: Response) -> ErrorBody {
    let mut body = Vec::new();
    let read_chunks = async {
        while body.len() < MAX_ERROR_BODY_BYTES
            && let Ok(Some(chunk)) = response.chunk().await
        {
            body.extend_from_slice(&chunk);
        }
    };
    _ = timeout(ERROR_BODY_TIMEOUT, read_chunks).await;
    ErrorBody::new(&body)
}
