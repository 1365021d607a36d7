//! An HTTP agent's configuration.

use crate::agent::request::ChatProtocol;
use crate::agent::upstream::DEFAULT_STALL_TIMEOUT;
use std::time::Duration;

/// The configuration of an [`HttpAgent`](super::HttpAgent).
#[derive(Clone)]
pub struct HttpAgentSettings {
    /// The format of the route's requests and events.
    pub protocol: ChatProtocol,
    /// The route's URL, such as `http://127.0.0.1:3000/api/chat`.
    pub url: String,
    /// The bearer token. It is sent to `url` alone: redirects are not followed.
    pub key: Option<String>,
    /// How long the route may send nothing before the run fails.
    pub stall_timeout: Duration,
}

impl HttpAgentSettings {
    /// Settings with no key, and a stall timeout of two minutes.
    pub fn new(protocol: ChatProtocol, url: impl Into<String>) -> Self {
        Self { protocol, url: url.into(), key: None, stall_timeout: DEFAULT_STALL_TIMEOUT }
    }
}

/// Why [`HttpAgentSettings`] are invalid. It never quotes `url` or `key`, which can hold secrets.
#[derive(Debug, thiserror::Error)]
pub enum HttpAgentError {
    /// `url` is not an HTTP URL.
    #[error("`url` must start with http:// or https://, as in http://127.0.0.1:3000/api/chat")]
    Url,
    /// `key` is not a valid header value.
    #[error("the key contains a line break or another control character")]
    Key,
    /// The HTTP client cannot be created, as when the system has no root certificates.
    #[error("cannot create an HTTP client")]
    Client(#[from] reqwest::Error),
}
