use crate::support::*;
use futures::{SinkExt, StreamExt};
use tokio::net::TcpStream;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream};

const HELLO: &str = r#"{"haip_version":"1.1.2","accept_major":[1],
    "accept_events":["HAI","PONG","ERROR","MESSAGE_START","MESSAGE_PART","MESSAGE_END"]}"#;

/// A client that retains no frames and reads only on request, so that a test can run thousands.
pub struct RawClient {
    stream: WebSocketStream<MaybeTlsStream<TcpStream>>,
    session: String,
    pub seq: u64,
}

impl RawClient {
    pub async fn connect(address: &str, subject: &str, query: &str) -> Self {
        let url = format!("ws://{address}/?token={}&{query}", sign_token(&json!({"sub": subject})));
        let config = WebSocketConfig::default().read_buffer_size(4 << 10);
        let (stream, _) = tokio_tungstenite::connect_async_with_config(url, Some(config), true).await.unwrap();
        let mut client = Self { stream, session: new_id(), seq: 0 };
        client.send("SYSTEM", "HAI", HELLO).await;
        client.read_until("HAI").await;
        client
    }

    pub async fn send(&mut self, channel: &str, kind: &str, payload: &str) {
        self.seq += 1;
        let Self { stream, session, seq } = self;
        let envelope = format!(r#""id":"{seq}","session":"{session}","seq":"{seq}","ts":"1","channel":"{channel}""#);
        stream.send(format!(r#"{{{envelope},"type":"{kind}","payload":{payload}}}"#).into()).await.unwrap();
    }

    pub async fn read_until(&mut self, kind: &str) {
        let pattern = format!(r#""type":"{kind}""#);
        loop {
            let next = tokio::time::timeout(TEST_TIMEOUT, self.stream.next()).await;
            match next.unwrap_or_else(|_| panic!("timed out waiting for {kind}")).unwrap().unwrap() {
                Message::Text(text) if text.contains(&pattern) => return,
                Message::Close(close) => panic!("closed before {kind}: {close:?}"),
                _ => {}
            }
        }
    }

    /// Waits until the gateway has read everything sent so far.
    pub async fn ping(&mut self) {
        self.send("SYSTEM", "PING", "{}").await;
        self.read_until("PONG").await;
    }

    /// Sends a message, and waits for the end of `echo`'s answer.
    pub async fn echo(&mut self, text: &str) {
        let id = new_id();
        let payload = format!(r#"{{"message_id":"{id}","text":"{text}"}}"#);
        self.send("USER", "MESSAGE_START", &payload).await;
        self.send("USER", "MESSAGE_END", &format!(r#"{{"message_id":"{id}"}}"#)).await;
        self.read_until("MESSAGE_END").await;
    }
}
