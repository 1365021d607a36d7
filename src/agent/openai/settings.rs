//! The model agent's configuration.

use crate::agent::history::MAX_HISTORY_BYTES;
use crate::agent::upstream::{DEFAULT_STALL_TIMEOUT, parse_http_url};
use serde_json::{Map, Value};
use std::time::Duration;
use url::Url;

/// The request fields that `options` cannot set.
const RESERVED_FIELDS: [&str; 4] = ["model", "messages", "stream", "n"];

/// The configuration of an [`OpenAi`](super::OpenAi) agent.
#[derive(Clone)]
pub struct OpenAiSettings {
    /// The API's base URL, such as `http://localhost:11434/v1`. A URL with no path gets `/v1`.
    pub url: String,
    /// The model's name on that server.
    pub model: String,
    /// The bearer token. It is sent to `url` alone: redirects are not followed.
    pub key: Option<String>,
    /// The system prompt.
    pub system: Option<String>,
    /// How long the server may send nothing before the run fails.
    pub stall_timeout: Duration,
    /// The limit on the history in a request, in bytes of text.
    pub max_history: usize,
    /// Additional fields for each request, such as `temperature`.
    pub options: Map<String, Value>,
}

impl OpenAiSettings {
    /// Settings with no key, no system prompt, a stall timeout of two minutes, and the maximum history.
    pub fn new(url: impl Into<String>, model: impl Into<String>) -> Self {
        Self {
            url: url.into(),
            model: model.into(),
            key: None,
            system: None,
            stall_timeout: DEFAULT_STALL_TIMEOUT,
            max_history: MAX_HISTORY_BYTES,
            options: Map::new(),
        }
    }

    pub(super) fn validate_fields(&self) -> Result<(), OpenAiError> {
        if self.model.is_empty() {
            return Err(OpenAiError::Model);
        }
        let reserved_field = RESERVED_FIELDS.into_iter().find(|field| self.options.contains_key(*field));
        reserved_field.map_or(Ok(()), |field| Err(OpenAiError::Option(field)))
    }

    pub(super) fn build_endpoint_url(&self) -> Result<Url, OpenAiError> {
        let mut url = parse_http_url(&self.url).ok_or(OpenAiError::Url)?;
        let base_path = match url.path().trim_end_matches('/') {
            "" => "/v1",
            path => path.trim_end_matches("/chat/completions"),
        };
        let path = format!("{base_path}/chat/completions");
        url.set_path(&path);
        Ok(url)
    }
}

/// Why [`OpenAiSettings`] are invalid. It never quotes `url` or `key`, which can hold secrets.
#[derive(Debug, thiserror::Error)]
pub enum OpenAiError {
    /// `url` is not an HTTP URL.
    #[error("`url` must start with http:// or https://, as in http://localhost:11434/v1")]
    Url,
    /// `model` is empty.
    #[error("`model` is empty")]
    Model,
    /// `key` is not a valid header value.
    #[error("the key contains a line break or another control character")]
    Key,
    /// `options` has a field that the agent depends on.
    #[error("`{0}` cannot be set in `options`")]
    Option(&'static str),
    /// The HTTP client cannot be created, as when the system has no root certificates.
    #[error("cannot create an HTTP client")]
    Client(#[from] reqwest::Error),
}
