//! Accepts a proxy's connections.

use super::upstream::socket_config;
use super::{Tap, Upstream, pump};
use crate::client::root_cause;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::serve::ListenerExt;
use hyper_util::rt::TokioIo;
use std::sync::Arc;
use tokio::net::TcpListener;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Error;
use tokio_tungstenite::tungstenite::handshake::server::create_response_with_body;
use tokio_tungstenite::tungstenite::protocol::Role;
use tokio_util::sync::CancellationToken;

struct Proxy<T> {
    upstream: Upstream,
    tap: Arc<T>,
    stopped: CancellationToken,
}

/// Proxies every connection to `upstream`. Dropping the future ends the sockets.
pub async fn serve<T: Tap>(listener: TcpListener, upstream: Upstream, tap: Arc<T>) -> std::io::Result<()> {
    let stopped = CancellationToken::new();
    let _guard = stopped.clone().drop_guard();
    let router =
        axum::Router::new().fallback(handle_request::<T>).with_state(Arc::new(Proxy { upstream, tap, stopped }));
    axum::serve(listener.tap_io(|stream| _ = stream.set_nodelay(true)), router).await
}

async fn handle_request<T: Tap>(State(proxy): State<Arc<Proxy<T>>>, request: Request) -> Response {
    let result = match create_response_with_body(&request, axum::body::Body::empty) {
        Ok(switching) => upgrade(proxy.clone(), request, switching).await,
        Err(_) => proxy.upstream.forward(request).await,
    };
    result.unwrap_or_else(|error| {
        let cause = format!("cannot reach {}: {}", proxy.upstream, root_cause(&*error));
        tracing::warn!("{cause}");
        (StatusCode::BAD_GATEWAY, cause).into_response()
    })
}

/// Connects upstream first, so that the peer receives the server's subprotocol or its rejection.
async fn upgrade<T: Tap>(
    proxy: Arc<Proxy<T>>,
    mut request: Request,
    mut response: Response,
) -> anyhow::Result<Response> {
    let pending = hyper::upgrade::on(&mut request);
    let (server, accepted) = match proxy.upstream.connect(request.into_parts().0).await {
        Ok(connection) => connection,
        Err(Error::Http(rejection)) => return Ok(rejection.status().into_response()),
        Err(error) => return Err(error.into()),
    };
    if let Some(protocol) = accepted.headers().get(header::SEC_WEBSOCKET_PROTOCOL) {
        response.headers_mut().insert(header::SEC_WEBSOCKET_PROTOCOL, protocol.clone());
    }
    tokio::spawn(proxy.stopped.clone().run_until_cancelled_owned(async move {
        if let Ok(stream) = pending.await {
            let peer =
                WebSocketStream::from_raw_socket(TokioIo::new(stream), Role::Server, Some(socket_config())).await;
            pump::proxy_connection(peer, server, &*proxy.tap).await;
        }
    }));
    Ok(response)
}
