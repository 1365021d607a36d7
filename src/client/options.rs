//! The gateway's URL and the connection settings.

use super::error::{Error, root_cause};
use super::{TlsConfig, Token};
use crate::wire::Credit;
use std::path::Path;
use std::time::Duration;
use url::Url;

pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// How to reach a gateway. One value can be cloned for any number of clients and workers.
#[derive(Clone, Debug)]
pub struct Options {
    base: Url,
    /// The trusted root certificates.
    pub tls: TlsConfig,
    /// The credential.
    pub token: Token,
    /// The maximum unread on each channel of a session. The gateway buffers the rest.
    pub max_unread: Credit,
    /// The maximum that a session may have sent without an acknowledgement. Beyond it, a send waits.
    pub max_unstored: Credit,
    /// How long a socket may receive no bytes, despite a ping halfway, before it is replaced.
    pub silence_limit: Duration,
    /// The maximum delay between two connection attempts.
    pub max_backoff: Duration,
    /// Whether the gateway may assign the agent's tool calls to a client. Clear it for a client that only observes.
    pub runs_tools: bool,
}

impl Options {
    /// For the gateway at `url`, which is `http`, `https`, `ws` or `wss`, with or without `/haip/websocket`.
    pub fn new(url: &str, token: impl Into<Token>) -> Result<Self, Error> {
        let invalid =
            || Error::Options("the gateway's `url` must begin with http://, https://, ws:// or wss://".into());
        let mut base = Url::parse(url).map_err(|_| invalid())?;
        let scheme = match base.scheme() {
            "http" | "ws" => "http",
            "https" | "wss" => "https",
            _ => return Err(invalid()),
        };
        base.set_scheme(scheme).map_err(|()| invalid())?;
        let path = base.path().trim_end_matches('/');
        let prefix = path.trim_end_matches("/haip/websocket").trim_end_matches("/haip/agent").to_owned();
        base.set_path(&prefix);
        Ok(Self {
            base,
            tls: TlsConfig::default(),
            token: token.into(),
            max_unread: Credit::new(2048, 4 << 20),
            // The gateway acknowledges a stream every 4,096 frames, so a multiple of that avoids stalls.
            max_unstored: Credit::new(16_384, 32 << 20),
            silence_limit: Duration::from_secs(20),
            max_backoff: Duration::from_secs(3),
            runs_tools: true,
        })
    }

    /// Trusts the certificates in the PEM file at `path`, in addition to the system's.
    pub fn with_ca_file(self, path: &Path) -> Result<Self, Error> {
        TlsConfig::with_ca_file(path).map(|tls| Self { tls, ..self })
    }

    /// The HTTP URL with these path segments, each of which is escaped.
    pub fn http_url(&self, segments: &[&str]) -> Url {
        let mut url = self.base.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(segments);
        url
    }

    /// The WebSocket URL with these path segments.
    pub fn socket_url(&self, segments: &[&str]) -> Url {
        let mut url = self.http_url(segments);
        url.set_scheme(if self.is_secure() { "wss" } else { "ws" }).expect("ws and http are interchangeable");
        url
    }

    /// An HTTP client with the same TLS configuration as the sockets. Like them, it uses no proxy.
    pub fn http_client(&self) -> Result<reqwest::Client, Error> {
        let builder = self.tls.http_client_builder(self.is_secure());
        builder.connect_timeout(CONNECT_TIMEOUT).build().map_err(|error| Error::Options(root_cause(&error)))
    }

    pub(super) fn is_secure(&self) -> bool {
        self.base.scheme() == "https"
    }
}
