//! Helpers shared by the protocol tests.

use super::*;
use futures::{SinkExt, StreamExt};
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::handshake::client::Request;
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream};

/// No extra envelope fields, or no extra claims.
pub fn empty_object() -> Value {
    json!({})
}

/// `HAI` payload fields that set each channel's initial credit to `messages` and `bytes`.
pub fn hello_with_credit(messages: u64, bytes: u64) -> Value {
    let flow_control = json!({"initial_credit_messages": messages, "initial_credit_bytes": bytes});
    json!({"capabilities": {"binary_frames": true, "flow_control": flow_control}})
}

/// Texts of about a kilobyte each, all different.
pub fn large_texts(count: usize) -> Vec<String> {
    (0..count).map(|number| format!("{number:~>1000}")).collect()
}

/// `frame` without `ack`, the only field that a retransmission may change.
pub fn without_ack(frame: &RecordedFrame) -> RecordedFrame {
    RecordedFrame { json: merge_json(frame.json.clone(), &json!({"ack": null})), audio: frame.audio.clone() }
}

/// Fails if less than `millis` has elapsed, with a tolerance for the gateway's millisecond clock.
#[track_caller]
pub fn assert_waited(started_at: Instant, millis: u64) {
    assert!(
        started_at.elapsed() >= Duration::from_millis(millis - 20),
        "expected a delay of {millis} ms, measured {:?}",
        started_at.elapsed()
    );
}

pub fn build_upgrade_request(gateway: &Gateway, path: &str, headers: &[(&'static str, &str)]) -> Request {
    let mut request = format!("ws://{}{path}", gateway.address).into_client_request().unwrap();
    for (name, value) in headers {
        request.headers_mut().insert(*name, value.parse().unwrap());
    }
    request
}

pub async fn connect_client(gateway: &Gateway, query: &str, claims: Value, hello: Value) -> Peer {
    let peer = Peer::dial(gateway, query, claims).await;
    peer.handshake(hello).await;
    peer
}

/// A new peer with the session id of `peer` and none of its state.
pub async fn duplicate_session(peer: &Peer, gateway: &Gateway, query: &str, claims: Value) -> Peer {
    let duplicate = Peer::new(&peer.state().session, query, claims);
    duplicate.reconnect(gateway).await;
    duplicate
}

/// Returns the response's status and its JSON body, or `null` if it has none.
pub async fn send_request(request: reqwest::RequestBuilder) -> (u16, Value) {
    let response = request.send().await.unwrap();
    (response.status().as_u16(), response.json().await.unwrap_or_default())
}

/// Sends a request that must fail. Returns the status and error code, such as `404 run_not_found`.
pub async fn request_error(request: reqwest::RequestBuilder) -> String {
    let (status, body) = send_request(request).await;
    assert!(body["error"]["message"].as_str().is_some_and(|message| !message.is_empty()), "{status} {body}");
    format!("{status} {}", body["error"]["code"].as_str().unwrap())
}

pub fn build_run_request(gateway: &Gateway, body: Value) -> reqwest::RequestBuilder {
    gateway.http("POST", "/runs", &empty_object()).json(&merge_json(json!({"sessionId": "c", "prompt": "hi"}), &body))
}

/// Starts a run in conversation `c`, and returns the envelope fields of its frames.
pub async fn post_run(gateway: &Gateway, body: Value) -> Value {
    let (status, body) = send_request(build_run_request(gateway, body)).await;
    assert_eq!(status, 202, "{body}");
    json!({"run_id": body["runId"]})
}

pub fn run_path(run: &Value, suffix: &str) -> String {
    format!("/runs/{}/{suffix}", run["run_id"].as_str().unwrap())
}

pub async fn get_transcript(gateway: &Gateway) -> Value {
    send_request(gateway.http("GET", "/conversations/c", &empty_object())).await.1
}

/// The data of the events in a stream's text, after checking that each agrees with its `event` and `id` lines.
pub fn parse_events(text: &str) -> Vec<Value> {
    let parse = |event: &str| {
        let (head, data) = event.split_once("\ndata: ").unwrap();
        let data: Value = serde_json::from_str(data).unwrap();
        assert_eq!(head, format!("event: {}\nid: {}", data["kind"].as_str().unwrap(), data["sequence"]));
        data
    };
    text.split_terminator("\n\n").filter(|event| !event.starts_with(':')).map(parse).collect()
}

pub async fn subscribe_to_run(gateway: &Gateway, run: &Value, query: &str) -> reqwest::Response {
    let request = gateway.http("GET", &run_path(run, &format!("events{query}")), &empty_object());
    request.timeout(TEST_TIMEOUT).send().await.unwrap().error_for_status().unwrap()
}

pub async fn read_events(gateway: &Gateway, run: &Value, query: &str) -> Vec<Value> {
    parse_events(&subscribe_to_run(gateway, run, query).await.text().await.unwrap())
}

/// Waits until the gateway has `count` open connections.
pub async fn wait_for_connections(gateway: &Gateway, count: u64) {
    let get_health = async || send_request(gateway.http("GET", "/health", &empty_object())).await.1;
    wait_until(
        || format!("{count} sockets"),
        async || (get_health().await["activeConnections"] == count).then_some(()),
    )
    .await;
}

/// Protocol operations on a scripted peer.
pub trait PeerExt {
    /// Waits until the gateway has applied all frames sent so far.
    async fn ping(&self);
    /// Waits for every frame that the gateway can send now. A `PONG` may overtake data, so this pings twice.
    async fn wait_for_idle(&self);
    /// Waits for the `ack` of the newest data frame.
    async fn wait_for_ack(&self);
    async fn wait_for_error(&self, code: &str) -> RecordedFrame;
    /// Waits for an `ERROR` with `code`, followed by close code 1008.
    async fn expect_fatal_error(&self, code: &str) -> RecordedFrame;
    /// Waits for `count` data frames, and returns all received data frames.
    async fn wait_for_data(&self, count: usize) -> Vec<RecordedFrame>;
    async fn pause_channel(&self, channel: &str);
    async fn send_message_in_run(&self, run: &Value, channel: &str, parts: &[impl AsRef<str>]) -> String;
    async fn send_audio(&self, channel: &str, bytes: &[u8], overrides: &Value) -> RecordedFrame;
    /// Sends a `REPLAY_REQUEST` for `range`, waits for `count` retransmitted frames, and returns them.
    async fn request_replay(&self, range: Value, count: usize) -> Vec<RecordedFrame>;
    fn resume_channel(&self, channel: &str);
    fn grant_credit(&self, channel: &str, messages: u64, bytes: u64);
    fn send_part(&self, channel: &str, id: &str, text: &str) -> RecordedFrame;
    fn end_message(&self, channel: &str, id: &str) -> RecordedFrame;
    /// Sends a `TOOL_CALL`, which is valid without any preceding frame.
    fn send_tool_call(&self, channel: &str, name: &str, overrides: &Value) -> RecordedFrame;
    /// Returns the envelope fields of the run's frames.
    fn start_run(&self) -> Value;
    fn finish_run(&self, run: &Value) -> RecordedFrame;
    fn cancel_run(&self, run: &Value) -> RecordedFrame;
    /// The frames of type `kind` that were received in order.
    fn frames_of_type(&self, kind: &str) -> Vec<RecordedFrame>;
    fn data_frames(&self) -> Vec<RecordedFrame>;
    /// Each data frame's type, then its text, tool, status or code.
    fn frame_summaries(&self) -> Vec<String>;
    fn error_codes(&self) -> Vec<String>;
    fn capabilities(&self) -> Value;
}

impl PeerExt for Peer {
    async fn ping(&self) {
        let payload = json!({"nonce": new_id()});
        let arrived_count = self.state().arrived.len();
        self.send("SYSTEM", "PING", payload.clone());
        let is_pong = |frame: &RecordedFrame| frame.kind() == "PONG" && frame["payload"] == payload;
        self.wait_until("a PONG", |state| state.arrived[arrived_count..].iter().any(is_pong).then_some(())).await;
    }

    async fn wait_for_idle(&self) {
        self.ping().await;
        self.ping().await;
    }

    async fn wait_for_ack(&self) {
        let newest = self.state().sent.iter().rposition(RecordedFrame::is_data).unwrap() + 1;
        self.wait_until("an ack", |state| (state.acked >= newest).then_some(())).await;
    }

    async fn wait_for_error(&self, code: &str) -> RecordedFrame {
        let is_match = |frame: &&RecordedFrame| frame.kind() == "ERROR" && frame["payload"]["code"] == code;
        let error = self.wait_until(code, |state| state.arrived.iter().rfind(is_match).cloned()).await;
        assert_eq!(error["channel"], "SYSTEM");
        assert!(!error["payload"]["message"].as_str().unwrap().is_empty());
        error
    }

    async fn expect_fatal_error(&self, code: &str) -> RecordedFrame {
        assert_eq!(self.socket().closed().await, (1008, code.into()));
        self.wait_for_error(code).await
    }

    async fn wait_for_data(&self, count: usize) -> Vec<RecordedFrame> {
        let has_enough = |state: &PeerState| state.in_order.iter().filter(|frame| frame.is_data()).count() >= count;
        self.wait_until(&format!("{count} data frames"), |state| has_enough(state).then_some(())).await;
        self.data_frames()
    }

    async fn pause_channel(&self, channel: &str) {
        self.send("SYSTEM", "PAUSE_CHANNEL", json!({"channel": channel}));
        self.ping().await;
    }

    async fn send_message_in_run(&self, run: &Value, channel: &str, parts: &[impl AsRef<str>]) -> String {
        let id = self.start_message_with(channel, parts, run).await;
        self.send_with_credit(channel, "MESSAGE_END", json!({"message_id": id}), run, None).await;
        id
    }

    async fn send_audio(&self, channel: &str, bytes: &[u8], overrides: &Value) -> RecordedFrame {
        let payload = json!({"message_id": format!("speech on {channel}"), "mime": "audio/opus"});
        self.send_with_credit(channel, "AUDIO_CHUNK", payload, overrides, Some(bytes.into())).await
    }

    async fn request_replay(&self, range: Value, count: usize) -> Vec<RecordedFrame> {
        let (arrived_count, newest) =
            self.wait_until("", |state| Some((state.arrived.len(), state.in_order.len()))).await;
        self.send("SYSTEM", "REPLAY_REQUEST", range);
        let retransmitted = |state: &PeerState| {
            let retransmitted = state.arrived[arrived_count..].iter().filter(|frame| frame.seq() <= newest);
            (retransmitted.clone().count() >= count).then(|| retransmitted.map(without_ack).collect())
        };
        self.wait_until(&format!("{count} retransmitted frames"), retransmitted).await
    }

    fn resume_channel(&self, channel: &str) {
        self.send("SYSTEM", "RESUME_CHANNEL", json!({"channel": channel}));
    }

    fn grant_credit(&self, channel: &str, messages: u64, bytes: u64) {
        self.send("SYSTEM", "FLOW_UPDATE", json!({"channel": channel, "add_messages": messages, "add_bytes": bytes}));
    }

    fn send_part(&self, channel: &str, id: &str, text: &str) -> RecordedFrame {
        self.send(channel, "MESSAGE_PART", json!({"message_id": id, "text": text}))
    }

    fn end_message(&self, channel: &str, id: &str) -> RecordedFrame {
        self.send(channel, "MESSAGE_END", json!({"message_id": id}))
    }

    fn send_tool_call(&self, channel: &str, name: &str, overrides: &Value) -> RecordedFrame {
        self.send_with(channel, "TOOL_CALL", json!({"call_id": name, "tool": name}), overrides, None)
    }

    fn start_run(&self) -> Value {
        let run = json!({"run_id": new_id()});
        self.send_with("SYSTEM", "RUN_STARTED", json!({}), &run, None);
        run
    }

    fn finish_run(&self, run: &Value) -> RecordedFrame {
        self.send_with("SYSTEM", "RUN_FINISHED", json!({"status": "OK"}), run, None)
    }

    fn cancel_run(&self, run: &Value) -> RecordedFrame {
        self.send_with("SYSTEM", "RUN_CANCEL", run.clone(), run, None)
    }

    fn frames_of_type(&self, kind: &str) -> Vec<RecordedFrame> {
        self.state().in_order.iter().filter(|frame| frame.kind() == kind).cloned().collect()
    }

    fn data_frames(&self) -> Vec<RecordedFrame> {
        self.state().in_order.iter().filter(|frame| frame.is_data()).cloned().collect()
    }

    fn frame_summaries(&self) -> Vec<String> {
        let summarize = |frame: &RecordedFrame| {
            let detail = ["text", "tool", "status", "code"].iter().find_map(|key| frame["payload"][key].as_str());
            format!("{} {}", frame.kind(), detail.unwrap_or_default()).trim_end().into()
        };
        self.data_frames().iter().map(summarize).collect()
    }

    fn error_codes(&self) -> Vec<String> {
        self.frames_of_type("ERROR").iter().map(|error| error["payload"]["code"].as_str().unwrap().into()).collect()
    }

    fn capabilities(&self) -> Value {
        self.state().gateway_hello.as_ref().unwrap()["payload"]["capabilities"].clone()
    }
}

/// Requests a replay of every frame that `peer` has received, and checks that each is retransmitted unchanged.
pub async fn assert_full_replay(peer: &Peer) {
    let original: Vec<RecordedFrame> = peer.state().in_order.iter().map(without_ack).collect();
    let replayed = peer.request_replay(json!({"from_seq": "1"}), original.len()).await;
    for (original, replayed) in original.iter().zip(&replayed) {
        assert_eq!(original, replayed);
    }
}

pub type RawSocket = WebSocketStream<MaybeTlsStream<tokio::net::TcpStream>>;

/// A client in conversation `c` that reads only in [`read_text`], and parses nothing.
pub async fn connect_raw_client(gateway: &Gateway, accepts: &[&str]) -> RawSocket {
    let path = format!("/?conversation=c&token={}", sign_token(&empty_object()));
    let (mut socket, _) = tokio_tungstenite::connect_async(build_upgrade_request(gateway, &path, &[])).await.unwrap();
    let hello = json!({"haip_version": "1.1.2", "accept_major": [1], "accept_events": accepts});
    let hello = Peer::new(&new_id(), "", empty_object()).build_frame("SYSTEM", "HAI", hello, &empty_object(), None);
    socket.send(hello.json.to_string().into()).await.unwrap();
    read_text(&mut socket).await;
    socket
}

pub async fn read_text(socket: &mut RawSocket) -> String {
    tokio::time::timeout(TEST_TIMEOUT, socket.next()).await.unwrap().unwrap().unwrap().to_string()
}
