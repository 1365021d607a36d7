//! A mock model server that sends scripted bytes.

use crate::support::*;
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

pub const DONE: &str = "data: [DONE]\n\n";

#[derive(Clone)]
pub enum Step {
    /// Replaces `200 OK`, and may include headers. It must be the first step.
    Status(String),
    /// Responds with 400 to a request with more messages than this. It must be the first step.
    ContextLimit(usize),
    /// Responds with 400 to a request whose body contains this text. It must be the first step.
    RejectText(&'static str),
    /// Drops the connection after it has read the request. It must be the first step.
    CloseWithoutResponse,
    /// One HTTP chunk, which the gateway reads separately.
    Send(Vec<u8>),
    Wait(Duration),
    /// Waits for [`MockModel::resume_script`].
    Pause,
    /// Drops the connection in mid-body.
    Disconnect,
    /// Sends these bytes every 20 ms until the gateway disconnects.
    Repeat(String),
    /// Sends nothing more until the gateway disconnects.
    Hang,
}

pub fn send_raw(bytes: impl AsRef<[u8]>) -> Step {
    Step::Send(bytes.as_ref().into())
}

pub fn format_event(delta: Value, finish_reason: Value) -> String {
    let choice = json!({"index": 0, "delta": delta, "finish_reason": finish_reason});
    format!("data: {}\n\n", json!({"object": "chat.completion.chunk", "choices": [choice]}))
}

pub fn send_delta(delta: Value) -> Step {
    send_raw(format_event(delta, Value::Null))
}

pub fn send_text(text: &str) -> Step {
    send_delta(json!({"content": text}))
}

pub fn send_finish(reason: &str) -> Step {
    send_raw(format_event(json!({}), json!(reason)))
}

#[derive(Clone)]
pub struct Request {
    /// The request line and the headers.
    pub head: String,
    pub body: Value,
    pub raw_body: String,
    pub received_at: Instant,
}

impl Request {
    pub fn get_header(&self, name: &str) -> Option<&str> {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }
}

#[derive(Default)]
struct MockState {
    script: Mutex<Vec<Step>>,
    /// Each is used for one request, before `script`.
    queued_scripts: Mutex<VecDeque<Vec<Step>>>,
    requests: Mutex<Vec<Request>>,
    disconnect_count: Mutex<usize>,
    resumed: Notify,
}

pub struct MockModel {
    pub url: String,
    state: Arc<MockState>,
    _server: AbortOnDropHandle<()>,
}

impl MockModel {
    pub async fn start(script: Vec<Step>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::new(MockState { script: script.into(), ..MockState::default() });
        let shared = state.clone();
        let server = tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(serve(stream, shared.clone()));
            }
        });
        Self { url, state, _server: AbortOnDropHandle::new(server) }
    }

    /// Sets the script for later requests.
    pub fn set_script(&self, script: Vec<Step>) {
        *self.state.script.lock() = script;
    }

    /// Adds a script for one request.
    pub fn queue_script(&self, script: Vec<Step>) {
        self.state.queued_scripts.lock().push_back(script);
    }

    pub fn last_turns(&self) -> Vec<String> {
        list_turns(self.state.requests.lock().last().unwrap())
    }

    pub fn last_request(&self) -> Request {
        self.state.requests.lock().last().unwrap().clone()
    }

    pub fn resume_script(&self) {
        self.state.resumed.notify_one();
    }

    pub fn requests(&self) -> Vec<Request> {
        self.state.requests.lock().clone()
    }

    pub async fn wait_for_disconnect(&self) {
        wait_until(
            || "the gateway to drop its request".into(),
            async || (*self.state.disconnect_count.lock() > 0).then_some(()),
        )
        .await;
    }
}

async fn serve(stream: TcpStream, state: Arc<MockState>) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    let (mut stream, mut head) = (BufReader::new(stream), String::new());
    while stream.read_line(&mut head).await? > 2 {}
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")).unwrap_or("0");
    let mut body = vec![0; length.parse().unwrap()];
    stream.read_exact(&mut body).await?;
    let raw_body = String::from_utf8(body).unwrap();
    let body: Value = serde_json::from_str(&raw_body).unwrap_or_default();
    let message_count = body["messages"].as_array().map_or(0, Vec::len);
    state.requests.lock().push(Request { head, body: body.clone(), raw_body, received_at: Instant::now() });

    let script = state.queued_scripts.lock().pop_front().unwrap_or_else(|| state.script.lock().clone());
    let status = match script.first() {
        Some(Step::Status(status)) => status,
        Some(Step::ContextLimit(max_messages)) if message_count > *max_messages => "400 Bad Request",
        Some(Step::RejectText(text)) if body.to_string().contains(text) => "400 Bad Request",
        Some(Step::CloseWithoutResponse) => return Ok(()),
        _ => "200 OK",
    };
    let headers = "content-type: text/event-stream\r\ntransfer-encoding: chunked\r\nconnection: close";
    stream.write_all(format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n").as_bytes()).await?;
    let chunk = |bytes: &[u8]| [format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat();
    for step in script {
        match step {
            Step::Status(_) | Step::ContextLimit(_) | Step::RejectText(_) => {}
            Step::Send(bytes) => stream.write_all(&chunk(&bytes)).await?,
            Step::Wait(time) => sleep(time).await,
            Step::Pause => state.resumed.notified().await,
            Step::Disconnect | Step::CloseWithoutResponse => return Ok(()),
            Step::Repeat(text) => {
                while stream.write_all(&chunk(text.as_bytes())).await.is_ok() {
                    sleep(Duration::from_millis(20)).await;
                }
                *state.disconnect_count.lock() += 1;
            }
            Step::Hang => {
                _ = stream.read_u8().await;
                *state.disconnect_count.lock() += 1;
            }
        }
    }
    stream.write_all(&chunk(b"")).await
}

pub fn list_turns(request: &Request) -> Vec<String> {
    let format_turn =
        |message: &Value| [&message["role"], &message["content"]].map(|text| text.as_str().unwrap()).join(": ");
    request.body["messages"].as_array().unwrap().iter().map(format_turn).collect()
}
