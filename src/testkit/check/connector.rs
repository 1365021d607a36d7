//! Opens or accepts a socket to the peer under test.

use crate::client::{TlsConfig, root_cause};
use crate::user_agent::USER_AGENT;
use futures::stream::{FuturesUnordered, StreamExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::handshake::server::{Callback, ErrorResponse, Request, Response};
use tokio_tungstenite::tungstenite::http::{HeaderValue, header};
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream, connect_async_tls_with_config};

/// The limit on connections that have not requested an upgrade yet. A browser opens some that never do.
const MAX_PENDING: usize = 64;

pub(super) type Socket = WebSocketStream<MaybeTlsStream<TcpStream>>;

pub(super) enum Connector {
    Connect(Box<Request>, TlsConfig),
    Accept(TcpListener),
}

impl Connector {
    pub async fn open(&self) -> Result<Socket, String> {
        match self {
            Self::Connect(request, tls_config) => {
                let connector = Some(tls_config.websocket_connector(request.uri().scheme_str() == Some("wss")));
                let connection = connect_async_tls_with_config((**request).clone(), None, true, connector).await;
                connection
                    .map(|(socket, _)| socket)
                    .map_err(|error| format!("cannot connect to the server: {}", root_cause(&error)))
            }
            Self::Accept(listener) => accept(listener).await.map_err(|error| format!("cannot accept: {error}")),
        }
    }
}

/// Errors omit `url`, whose query may contain a token.
pub(super) fn build_request(url: &str, token: Option<&str>) -> Result<Request, &'static str> {
    const EXPECTED: &str = "expected a URL such as ws://127.0.0.1:8080/haip/websocket";
    let url = url::Url::parse(url).ok().filter(|url| matches!(url.scheme(), "ws" | "wss")).ok_or(EXPECTED)?;
    if url.query_pairs().any(|(name, _)| name == "conversation") {
        return Err("leave `conversation` out of the URL: each rule needs a conversation of its own");
    }
    let mut request = url.as_str().into_client_request().map_err(|_| EXPECTED)?;
    request.headers_mut().insert(header::USER_AGENT, HeaderValue::from_static(USER_AGENT));
    if let Some(token) = token {
        let bearer = format!("Bearer {}", token.trim()).parse().map_err(|_| "the token has a control character")?;
        request.headers_mut().insert(header::AUTHORIZATION, bearer);
    }
    Ok(request)
}

async fn accept(listener: &TcpListener) -> std::io::Result<Socket> {
    let mut pending = FuturesUnordered::new();
    loop {
        tokio::select! {
            accepted = listener.accept(), if pending.len() < MAX_PENDING => {
                let (stream, _) = accepted?;
                _ = stream.set_nodelay(true);
                pending.push(tokio_tungstenite::accept_hdr_async(MaybeTlsStream::Plain(stream), SelectHaip));
            }
            Some(upgraded) = pending.next() => {
                if let Ok(socket) = upgraded {
                    return Ok(socket);
                }
            }
        }
    }
}

/// A browser that offers subprotocols fails the connection if the server selects none.
struct SelectHaip;

impl Callback for SelectHaip {
    fn on_request(self, request: &Request, mut response: Response) -> Result<Response, ErrorResponse> {
        let lists = request.headers().get_all(header::SEC_WEBSOCKET_PROTOCOL).iter();
        if lists
            .filter_map(|list| list.to_str().ok())
            .flat_map(|list| list.split(','))
            .any(|name| name.trim() == "haip")
        {
            response.headers_mut().insert(header::SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static("haip"));
        }
        Ok(response)
    }
}
