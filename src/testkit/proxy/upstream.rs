//! The server behind a proxy.

use crate::client::TlsConfig;
use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, Uri, request::Parts};
use axum::response::{IntoResponse, Response};
use std::str::FromStr;
use std::time::Duration;
use std::{fmt, io};
use tokio::net::TcpStream;
use tokio::sync::OnceCell;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::tungstenite::{self, client::IntoClientRequest, handshake::client};
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_BODY_BYTES: usize = 16 << 20;
/// These describe one connection, and each of the proxy's two has its own.
const HOP_BY_HOP_HEADERS: [&str; 8] = [
    "host",
    "connection",
    "keep-alive",
    "upgrade",
    "transfer-encoding",
    "sec-websocket-key",
    "sec-websocket-version",
    "sec-websocket-extensions",
];

/// A server's scheme, host and port, parsed from `ws://HOST:PORT`. Each peer supplies its own path and credentials.
#[derive(Clone, Debug)]
pub struct Upstream {
    /// `://HOST:PORT`, with an `s` before it for TLS.
    origin_suffix: String,
    tls_config: TlsConfig,
    http: OnceCell<reqwest::Client>,
}

/// An invalid [`Upstream`] URL. The message omits the URL, which may contain a token.
#[derive(Debug, thiserror::Error)]
#[error("expected ws://HOST:PORT or wss://HOST:PORT; the path, query and credentials come from each peer")]
pub struct InvalidUpstream;

impl FromStr for Upstream {
    type Err = InvalidUpstream;

    fn from_str(text: &str) -> Result<Self, InvalidUpstream> {
        let url = url::Url::parse(text).map_err(|_| InvalidUpstream)?;
        let tls = match url.scheme() {
            "ws" | "http" => "",
            "wss" | "https" => "s",
            _ => return Err(InvalidUpstream),
        };
        if url.path() != "/" || url.query().is_some() || url.authority().contains('@') {
            return Err(InvalidUpstream);
        }
        Ok(Self {
            origin_suffix: format!("{tls}://{}", url.authority()),
            tls_config: TlsConfig::default(),
            http: OnceCell::new(),
        })
    }
}

impl fmt::Display for Upstream {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "ws{}", self.origin_suffix)
    }
}

impl Upstream {
    /// Sets the trusted certificates for a `wss://` server.
    #[must_use]
    pub fn with_tls_config(self, tls_config: TlsConfig) -> Self {
        Self { tls_config, http: OnceCell::new(), ..self }
    }

    fn is_secure(&self) -> bool {
        self.origin_suffix.starts_with('s')
    }

    fn url(&self, scheme: &str, incoming: &Uri) -> String {
        let query = incoming.query().map(|query| format!("?{query}")).unwrap_or_default();
        // The slash is always inserted here, so that a request target cannot extend the host name.
        format!("{scheme}{}/{}{query}", self.origin_suffix, incoming.path().strip_prefix('/').unwrap_or_default())
    }

    pub(super) async fn connect(
        &self,
        incoming: Parts,
    ) -> tungstenite::Result<(WebSocketStream<MaybeTlsStream<TcpStream>>, client::Response)> {
        let mut request = self.url("ws", &incoming.uri).into_client_request()?;
        request.headers_mut().extend(strip_hop_by_hop_headers(incoming.headers));
        let (config, connector) = (Some(socket_config()), Some(self.tls_config.websocket_connector(self.is_secure())));
        let connect = tokio_tungstenite::connect_async_tls_with_config(request, config, true, connector);
        tokio::time::timeout(CONNECT_TIMEOUT, connect).await.map_err(io::Error::from)?
    }

    /// Forwards a plain HTTP request, so that an application needs only one address.
    pub(super) async fn forward(&self, request: Request) -> anyhow::Result<Response> {
        let build = async || {
            let builder = self.tls_config.http_client_builder(self.is_secure()).connect_timeout(CONNECT_TIMEOUT);
            builder.redirect(reqwest::redirect::Policy::none()).build()
        };
        let (incoming, body) = request.into_parts();
        let body = axum::body::to_bytes(body, MAX_BODY_BYTES).await?;
        let request = self.http.get_or_try_init(build).await?.request(incoming.method, self.url("http", &incoming.uri));
        let sent = request.headers(strip_hop_by_hop_headers(incoming.headers)).body(body).send().await;
        let response = sent.map_err(reqwest::Error::without_url)?;
        let (status, headers) = (response.status(), strip_hop_by_hop_headers(response.headers().clone()));
        Ok((status, headers, Body::from_stream(response.bytes_stream())).into_response())
    }
}

fn strip_hop_by_hop_headers(mut headers: HeaderMap) -> HeaderMap {
    for name in HOP_BY_HOP_HEADERS {
        headers.remove(name);
    }
    headers
}

/// The library clears its whole read buffer for each read, so the default 128 KiB would cost more than a frame does.
pub(super) fn socket_config() -> WebSocketConfig {
    WebSocketConfig::default().read_buffer_size(16 << 10)
}
