//! A WebSocket to the gateway that reports progress in bytes.

use super::error::{is_transient_status, root_cause};
use super::options::CONNECT_TIMEOUT;
use super::{Error, Options};
use crate::user_agent::USER_AGENT;
use crate::wire::{ErrorCode, Fault};
use serde_json::Value;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use tokio::net::TcpStream;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::handshake::client::Response;
use tokio_tungstenite::tungstenite::http::{HeaderValue, StatusCode, header};
use tokio_tungstenite::tungstenite::{self, protocol::WebSocketConfig};
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream};
use tokio_util::io::InspectReader;
use url::Url;

/// Above a gateway's largest message, which is audio in base64.
const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// Reads are observed below TLS, so that part of a TLS record counts too.
type ObservedStream = InspectReader<TcpStream, Box<dyn FnMut(&[u8]) + Send>>;

pub(super) struct Socket {
    pub stream: WebSocketStream<MaybeTlsStream<ObservedStream>>,
    has_read_bytes: Arc<AtomicBool>,
}

pub(super) enum ConnectError {
    /// The upgrade got an HTTP status, such as 404, that a retry is not expected to change.
    PermanentStatus(Fault),
    Other(Error),
}

impl From<Error> for ConnectError {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl Socket {
    pub async fn connect(
        options: &Options,
        url: &Url,
        token: &str,
        read_buffer_bytes: usize,
    ) -> Result<Self, ConnectError> {
        let mut request =
            url.as_str().into_client_request().map_err(|error| to_unreachable(url, &root_cause(&error)))?;
        let mut bearer = HeaderValue::try_from(format!("Bearer {token}"))
            .map_err(|_| Error::Token("the token has characters that are invalid in an HTTP header".into()))?;
        bearer.set_sensitive(true);
        request.headers_mut().insert(header::AUTHORIZATION, bearer);
        request.headers_mut().insert(header::USER_AGENT, HeaderValue::from_static(USER_AGENT));
        let config = WebSocketConfig::default()
            .read_buffer_size(read_buffer_bytes)
            .max_message_size(Some(MAX_MESSAGE_BYTES))
            .max_frame_size(Some(MAX_MESSAGE_BYTES));
        let connector = options.tls.websocket_connector(options.is_secure());
        let has_read_bytes = Arc::new(AtomicBool::new(false));
        let read_flag = has_read_bytes.clone();
        let handshake = async {
            let (host, port) = (url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or_default());
            let tcp = TcpStream::connect(format!("{host}:{port}")).await?;
            tcp.set_nodelay(true)?;
            let observed: ObservedStream =
                InspectReader::new(tcp, Box::new(move |_| read_flag.store(true, Ordering::Relaxed)));
            tokio_tungstenite::client_async_tls_with_config(request, observed, Some(config), Some(connector)).await
        };
        match tokio::time::timeout(CONNECT_TIMEOUT, Box::pin(handshake)).await {
            Ok(Ok((stream, _))) => Ok(Self { stream, has_read_bytes }),
            Ok(Err(tungstenite::Error::Http(response))) => Err(classify_response(url, &response)),
            Ok(Err(error)) => Err(to_unreachable(url, &root_cause(&error)).into()),
            Err(_) => Err(to_unreachable(url, &format!("the handshake timed out after {CONNECT_TIMEOUT:?}")).into()),
        }
    }

    /// Returns whether any bytes were read since the last call.
    pub fn take_read_activity(&self) -> bool {
        // Only the connection task uses the flag, so this needs no locked read-modify-write.
        let has_read_bytes = self.has_read_bytes.load(Ordering::Relaxed);
        self.has_read_bytes.store(false, Ordering::Relaxed);
        has_read_bytes
    }
}

fn classify_response(url: &Url, response: &Response) -> ConnectError {
    let status = response.status();
    if matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
        return ConnectError::Other(Fault::new(ErrorCode::Unauthorized, status.to_string()).into());
    }
    let body: Value = serde_json::from_slice(response.body().as_deref().unwrap_or_default()).unwrap_or_default();
    let detail = body["error"]["message"].as_str().map(|message| format!(": {message}")).unwrap_or_default();
    let cause = format!("the upgrade of {} got HTTP status {status}{detail}", url.path());
    if is_transient_status(status) {
        return to_unreachable(url, &cause).into();
    }
    ConnectError::PermanentStatus(Fault::custom(status.as_str(), cause))
}

fn to_unreachable(url: &Url, cause: &str) -> Error {
    Error::Unreachable(format!("{}: {cause}", url.origin().ascii_serialization()))
}
