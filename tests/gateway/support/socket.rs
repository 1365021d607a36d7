use super::{Value, wait_until};
use futures::{SinkExt, StreamExt};
use parking_lot::Mutex;
use std::sync::Arc;
use tokio::sync::mpsc;
pub use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_util::sync::CancellationToken;

/// A frame as JSON, with the binary message that followed it.
#[derive(Clone, Debug, PartialEq)]
pub struct RecordedFrame {
    pub json: Value,
    pub audio: Option<Vec<u8>>,
}

impl std::ops::Deref for RecordedFrame {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.json
    }
}

impl RecordedFrame {
    pub fn seq(&self) -> usize {
        self["seq"].as_str().unwrap().parse().unwrap()
    }

    pub fn kind(&self) -> &str {
        self["type"].as_str().unwrap_or_default()
    }

    pub fn is_data(&self) -> bool {
        ["MESSAGE_", "AUDIO_", "RUN_", "TOOL_", "EVENT"].iter().any(|prefix| self.kind().starts_with(prefix))
    }
}

/// A WebSocket whose frames go to a callback.
#[derive(Clone)]
pub struct Socket {
    outgoing: mpsc::UnboundedSender<Message>,
    close: Arc<Mutex<Option<(u16, String)>>>,
    dropped: CancellationToken,
}

impl Socket {
    pub async fn open(
        request: impl IntoClientRequest + Unpin,
        mut receive: impl FnMut(RecordedFrame, &Socket) + Send + 'static,
    ) -> Self {
        let (stream, _) = tokio_tungstenite::connect_async_with_config(request, None, true).await.unwrap();
        let ((mut sink, mut messages), (outgoing, mut queue)) = (stream.split(), mpsc::unbounded_channel());
        let socket = Self { outgoing, close: Arc::default(), dropped: CancellationToken::new() };
        let handle = socket.clone();
        let read = async move {
            let (mut envelope, mut close) = (None, (1006, String::new()));
            while let Some(Ok(message)) = messages.next().await {
                match message {
                    Message::Text(text) => match serde_json::from_str::<Value>(&text).unwrap() {
                        json if json.get("bin_len").is_some() => envelope = Some(json),
                        json => receive(RecordedFrame { json, audio: None }, &handle),
                    },
                    Message::Binary(bytes) => {
                        receive(RecordedFrame { json: envelope.take().unwrap(), audio: Some(bytes.into()) }, &handle)
                    }
                    Message::Close(Some(frame)) => close = (frame.code.into(), frame.reason.to_string()),
                    _ => {}
                }
            }
            *handle.close.lock() = Some(close);
        };
        let write = async move {
            while let Some(message) = queue.recv().await {
                _ = sink.send(message).await;
            }
        };
        let task = async move {
            tokio::select! {
                () = read => {}
                () = write => {}
            }
        };
        tokio::spawn(socket.dropped.clone().run_until_cancelled_owned(task));
        socket
    }

    pub fn send(&self, message: impl Into<Message>) {
        // The task of a dropped connection is polled once more, and would still write `message`.
        if !self.dropped.is_cancelled() {
            _ = self.outgoing.send(message.into());
        }
    }

    /// Drops the connection with no closing handshake.
    pub fn drop_connection(&self) {
        self.dropped.cancel();
    }

    /// Waits for the socket to close, and returns the close code and reason. 1006 means that no close frame arrived.
    pub async fn closed(&self) -> (u16, String) {
        wait_until(|| "the socket to close".into(), async || self.close.lock().clone()).await
    }
}
