//! The receiver of webhooks, and requests to it that are signed as Standard Webhooks specifies.

use crate::loopback::is_loopback;
use crate::store::OutboxEvent;
use crate::user_agent::USER_AGENT;
use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use reqwest::header::{CONTENT_TYPE, RETRY_AFTER};
use std::time::{Duration, SystemTime};
use url::Url;

pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// The shortest key that Standard Webhooks allows.
const MIN_KEY_BYTES: usize = 24;

/// Where a gateway posts the end of each run. Every node of a cluster needs the same one.
pub struct Webhook {
    url: Url,
    key: hmac::Key,
    http: reqwest::Client,
    pub(super) max_backlog_bytes: u64,
}

/// Why a [`Webhook`] cannot be created.
#[derive(Debug, thiserror::Error)]
pub enum WebhookError {
    /// The URL is not HTTP, or would send messages unencrypted over a network.
    #[error("the webhook URL's scheme is {0}, but must be https unless the host is a loopback address")]
    InsecureUrl(String),
    /// The secret is malformed or short.
    #[error(
        "the webhook secret must be `whsec_` and then at least {MIN_KEY_BYTES} bytes in base64; \
         `echo whsec_$(openssl rand -base64 32)` generates one"
    )]
    InvalidSecret,
    /// The system's certificates cannot be loaded.
    #[error("cannot create the webhook's HTTP client")]
    Client(#[from] reqwest::Error),
}

/// An attempt that the receiver did not accept.
pub(super) struct FailedAttempt {
    pub cause: String,
    pub retry_after: Option<Duration>,
}

impl Webhook {
    /// The limit on undelivered events, unless [`max_backlog_bytes`](Self::max_backlog_bytes) sets another.
    pub const DEFAULT_MAX_BACKLOG_BYTES: u64 = 256 << 20;

    /// Posts to `url`, and signs with `secret`, which is `whsec_` and then a key in base64.
    pub fn new(url: Url, secret: &str) -> Result<Self, WebhookError> {
        let key = secret.trim().strip_prefix("whsec_").and_then(|encoded| BASE64_STANDARD.decode(encoded).ok());
        let key = key.filter(|key| key.len() >= MIN_KEY_BYTES).ok_or(WebhookError::InvalidSecret)?;
        let builder = reqwest::Client::builder().timeout(REQUEST_TIMEOUT).user_agent(USER_AGENT);
        let builder = match url.scheme() {
            "http" if is_loopback(&url) => builder.no_proxy().tls_certs_only([]),
            "https" => builder,
            scheme => return Err(WebhookError::InsecureUrl(scheme.into())),
        };
        let http = builder.redirect(reqwest::redirect::Policy::none()).build()?;
        let key = hmac::Key::new(hmac::HMAC_SHA256, &key);
        Ok(Self { url, key, http, max_backlog_bytes: Self::DEFAULT_MAX_BACKLOG_BYTES })
    }

    /// Sets the limit on the bodies of undelivered events. Above it, the subject with the most loses its oldest.
    #[must_use]
    pub fn max_backlog_bytes(self, max_backlog_bytes: u64) -> Self {
        Self { max_backlog_bytes, ..self }
    }

    pub(super) async fn post_event(&self, event: OutboxEvent) -> Result<(), FailedAttempt> {
        let (id, timestamp) = (format_event_id(&event), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
        let signature = self.compute_signature(&id, timestamp, &event.body);
        let request = (self.http.post(self.url.clone()).header(CONTENT_TYPE, "application/json"))
            .header("webhook-id", id)
            .header("webhook-timestamp", timestamp)
            .header("webhook-signature", signature);
        let response = request.body(event.body).send().await.map_err(|error| {
            // The URL can contain a credential.
            FailedAttempt { cause: format!("{:#}", anyhow::Error::from(error.without_url())), retry_after: None }
        })?;
        if response.status().is_success() {
            return Ok(());
        }
        let seconds = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        let cause = format!("the receiver responded with HTTP status {}", response.status());
        Err(FailedAttempt { cause, retry_after: seconds.map(Duration::from_secs) })
    }

    fn compute_signature(&self, id: &str, timestamp: u64, body: &[u8]) -> String {
        let mut context = hmac::Context::with_key(&self.key);
        context.update(format!("{id}.{timestamp}.").as_bytes());
        context.update(body);
        format!("v1,{}", BASE64_STANDARD.encode(context.sign()))
    }
}

/// The value of the header `webhook-id`.
pub(super) fn format_event_id(event: &OutboxEvent) -> String {
    format!("msg_{}", event.key.id)
}
