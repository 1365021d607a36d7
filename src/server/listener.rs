//! Accepting connections.

use super::error::ApiError;
use super::http_memory::ConnectionAbort;
use super::state::ServerState;
use super::tls::Tls;
use axum::Router;
use futures::future::Either;
use hyper::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_rustls::TlsAcceptor;

/// After a restart every client reconnects at once.
const BACKLOG: u32 = 4096;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);
/// The kernel takes milliseconds in 31 bits.
#[cfg(target_os = "linux")]
const MAX_USER_TIMEOUT: Duration = Duration::from_millis(i32::MAX as u64);
/// Enough for request headers that include a large token.
const MAX_HEADER_BYTES: usize = 64 << 10;

/// A listener with a backlog large enough for all clients to resume at once. It needs a running tokio runtime.
pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

pub(super) async fn accept_connections(
    listener: TcpListener,
    tls: Option<Arc<Tls>>,
    router: Router,
    state: Arc<ServerState>,
) {
    while let Some(stream) = state.stopping.run_until_cancelled(accept_connection(&listener, &state)).await {
        match &tls {
            Some(tls) => state.tasks.spawn(serve_tls(stream, tls.acceptor(), router.clone(), state.clone())),
            None => state.tasks.spawn(serve_http(stream, router.clone(), state.clone())),
        };
    }
}

async fn accept_connection(listener: &TcpListener, state: &ServerState) -> TcpStream {
    loop {
        // Each connection has one task. Above the limit, connections would use the descriptors that the store needs.
        if (state.tasks.len() as u64) < state.settings.limits.accepted_connections() {
            match listener.accept().await.and_then(|(stream, _)| configure_socket(stream, state.settings.write_timeout))
            {
                Ok(stream) => return stream,
                Err(error) => tracing::warn!(%error, "a connection cannot be accepted"),
            }
        }
        tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
    }
}

#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
fn configure_socket(stream: TcpStream, write_timeout: Duration) -> io::Result<TcpStream> {
    stream.set_nodelay(true)?;
    #[cfg(target_os = "linux")]
    {
        let socket = socket2::SockRef::from(&stream);
        // A cancel cannot discard the kernel's unsent data, which by default can be megabytes of audio.
        socket.set_tcp_notsent_lowat(16 << 10)?;
        // Times out the blocked writes that no socket task monitors: responses and event streams.
        socket.set_tcp_user_timeout(Some(write_timeout.min(MAX_USER_TIMEOUT)))?;
    }
    Ok(stream)
}

async fn serve_tls(stream: TcpStream, acceptor: TlsAcceptor, router: Router, state: Arc<ServerState>) {
    let handshake = async {
        let mut first_byte = [0];
        stream.peek(&mut first_byte).await?;
        // An HTTP method begins with a letter, and no TLS record does.
        let is_plaintext = first_byte[0].is_ascii_uppercase();
        io::Result::Ok(if is_plaintext { Either::Left(stream) } else { Either::Right(acceptor.accept(stream).await?) })
    };
    let handshake = tokio::time::timeout(state.settings.header_timeout, handshake);
    match state.stopping.run_until_cancelled(handshake).await {
        Some(Ok(Ok(Either::Right(secure)))) => serve_http(secure, router, state).await,
        Some(Ok(Ok(Either::Left(plain)))) => {
            let reject_plaintext = async || ApiError::invalid("this port speaks TLS: use https:// or wss://");
            serve_http(plain, Router::new().fallback(reject_plaintext), state).await
        }
        Some(Ok(Err(error))) => tracing::debug!(%error, "a TLS handshake failed"),
        Some(Err(_)) | None => {}
    }
}

async fn serve_http(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    router: Router,
    state: Arc<ServerState>,
) {
    let (abort, router) = (ConnectionAbort::default(), TowerToHyperService::new(router));
    let aborted = abort.0.clone();
    let service = service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(abort.clone());
        router.call(request)
    });
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(state.settings.header_timeout)
        .max_buf_size(MAX_HEADER_BYTES)
        .serve_connection(TokioIo::new(stream), service)
        .with_upgrades();
    let mut connection = std::pin::pin!(connection);
    if state.stopping.run_until_cancelled(aborted.run_until_cancelled(connection.as_mut())).await.is_none() {
        connection.as_mut().graceful_shutdown();
        _ = connection.await;
    }
}
