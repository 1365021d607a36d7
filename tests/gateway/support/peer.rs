use super::{Gateway, RecordedFrame, Socket, Value, json, merge_json, new_id, sign_token, wait_until};
use haip_gateway::wire::Kind;
use parking_lot::{Mutex, MutexGuard};
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

/// One end of a session. It tracks order and credit, but sends nothing automatically, not even an `ack`.
#[derive(Clone)]
pub struct Peer(Arc<Mutex<PeerState>>);

#[derive(Default)]
pub struct PeerState {
    pub session: String,
    pub query: String,
    pub claims: Value,
    pub socket: Option<Socket>,
    pub sent: Vec<RecordedFrame>,
    /// Every received frame in arrival order, including duplicates.
    pub arrived: Vec<RecordedFrame>,
    pub in_order: Vec<RecordedFrame>,
    pub acked: usize,
    /// The gateway's `HAI` on the current socket.
    pub gateway_hello: Option<RecordedFrame>,
    /// Frames sent minus frames granted, by channel, on the current socket.
    pub spent: HashMap<String, i64>,
    out_of_order: BTreeMap<usize, RecordedFrame>,
}

impl Peer {
    pub fn new(session: &str, query: &str, claims: Value) -> Self {
        Self(Arc::new(Mutex::new(PeerState {
            session: session.into(),
            query: query.into(),
            claims,
            ..PeerState::default()
        })))
    }

    /// A client that is connected and has not sent its `HAI`.
    pub async fn dial(gateway: &Gateway, query: &str, claims: Value) -> Self {
        let peer = Self::new(&new_id(), query, claims);
        peer.reconnect(gateway).await;
        peer
    }

    /// A client with the subject `ada` that has completed the handshake.
    pub async fn client(gateway: &Gateway, query: &str) -> Self {
        let peer = Self::dial(gateway, query, json!({})).await;
        peer.handshake(json!({})).await;
        peer
    }

    pub fn state(&self) -> MutexGuard<'_, PeerState> {
        self.0.lock()
    }

    pub fn socket(&self) -> Socket {
        self.state().socket.clone().unwrap()
    }

    /// Opens a new socket. The old one stays open, unless it was dropped.
    pub async fn reconnect(&self, gateway: &Gateway) {
        let (token, peer) = (sign_token(&self.state().claims), self.clone());
        let url = format!("ws://{}/haip/websocket?token={token}&{}", gateway.address, self.state().query);
        self.attach(Socket::open(url, move |frame, _| peer.receive(frame)).await);
    }

    pub fn attach(&self, socket: Socket) {
        let mut state = self.state();
        (state.socket, state.gateway_hello, state.spent) = (Some(socket), None, HashMap::new());
    }

    pub fn receive(&self, frame: RecordedFrame) {
        let state = &mut *self.state();
        state.arrived.push(frame.clone());
        state.acked = state.acked.max(frame["ack"].as_str().map_or(0, |ack| ack.parse().unwrap()));
        if frame.kind() == "HAI" {
            state.gateway_hello.get_or_insert_with(|| frame.clone());
        }
        if frame.kind() == "FLOW_UPDATE" && state.gateway_hello.as_ref().is_some_and(|hello| frame.seq() > hello.seq())
        {
            let spent = state.spent.entry(frame["payload"]["channel"].as_str().unwrap().into()).or_default();
            *spent -= frame["payload"]["add_messages"].as_i64().unwrap_or(0);
        }
        state.out_of_order.insert(frame.seq(), frame);
        state.out_of_order.retain(|seq, _| *seq > state.in_order.len());
        while let Some(next) = state.out_of_order.remove(&(state.in_order.len() + 1)) {
            state.in_order.push(next);
        }
    }

    /// Sends `HAI`, with `overrides` merged into its payload.
    pub fn send_hello(&self, overrides: Value) -> RecordedFrame {
        let events: Vec<&str> =
            Kind::ALL.iter().filter(|kind| kind.extension().is_none()).map(|kind| kind.name()).collect();
        let hello = json!({"haip_version": "1.1.2", "accept_major": [1], "accept_events": events, "capabilities": {"binary_frames": true}});
        self.send("SYSTEM", "HAI", merge_json(hello, &overrides))
    }

    /// Returns the gateway's `HAI`.
    pub async fn handshake(&self, overrides: Value) -> RecordedFrame {
        self.send_hello(overrides);
        self.wait_until("the gateway's HAI", |state| state.gateway_hello.clone()).await
    }

    /// Sends a resume `HAI`, then retransmits the frames after the gateway's `last_rx_seq`.
    pub async fn resume_handshake(&self) {
        self.resume_handshake_with(json!({})).await;
    }

    /// `overrides` is merged into the `HAI`.
    pub async fn resume_handshake_with(&self, overrides: Value) {
        let (sent_count, acked, last_rx) =
            self.wait_until("", |s| Some((s.sent.len(), s.acked, s.in_order.len()))).await;
        let gateway_hello = self.handshake(merge_json(json!({"last_rx_seq": last_rx.to_string()}), &overrides)).await;
        let stored_seq: usize = gateway_hello["payload"]["last_rx_seq"].as_str().unwrap().parse().unwrap();
        assert!(stored_seq >= acked.min(sent_count), "acknowledged {acked}, but resumed at {stored_seq}");
        let missing = self.state().sent[stored_seq.min(sent_count)..sent_count].to_vec();
        missing.iter().for_each(|frame| self.transmit(frame));
    }

    pub async fn resume(&self, gateway: &Gateway) {
        self.reconnect(gateway).await;
        self.resume_handshake().await;
    }

    /// Assigns the next `seq` to a frame without sending it. `overrides` is merged into its envelope.
    pub fn build_frame(
        &self,
        channel: &str,
        kind: &str,
        payload: Value,
        overrides: &Value,
        audio: Option<Vec<u8>>,
    ) -> RecordedFrame {
        let mut state = self.state();
        let (seq, ts) = ((state.sent.len() + 1).to_string(), haip_gateway::internal::clock::now().0.to_string());
        let mut json = json!({"id": new_id(), "session": state.session, "seq": seq, "ts": ts, "channel": channel, "type": kind, "payload": payload});
        if let Some(bytes) = &audio {
            json["bin_len"] = bytes.len().into();
        }
        let frame = RecordedFrame { json: merge_json(json, overrides), audio };
        state.sent.push(frame.clone());
        frame
    }

    pub fn transmit(&self, frame: &RecordedFrame) {
        let socket = self.socket();
        socket.send(frame.json.to_string());
        frame.audio.iter().for_each(|bytes| socket.send(bytes.clone()));
    }

    /// Sends a frame whether or not there is credit.
    pub fn send(&self, channel: &str, kind: &str, payload: Value) -> RecordedFrame {
        self.send_with(channel, kind, payload, &json!({}), None)
    }

    pub fn send_with(
        &self,
        channel: &str,
        kind: &str,
        payload: Value,
        overrides: &Value,
        audio: Option<Vec<u8>>,
    ) -> RecordedFrame {
        let frame = self.build_frame(channel, kind, payload, overrides, audio);
        *self.state().spent.entry(channel.into()).or_default() += i64::from(frame.is_data());
        self.transmit(&frame);
        frame
    }

    /// Waits for credit, counted in frames, and sends.
    pub async fn send_with_credit(
        &self,
        channel: &str,
        kind: &str,
        payload: Value,
        overrides: &Value,
        audio: Option<Vec<u8>>,
    ) -> RecordedFrame {
        let has_credit = |state: &PeerState| {
            let initial =
                &state.gateway_hello.as_ref()?["payload"]["capabilities"]["flow_control"]["initial_credit_messages"];
            (state.spent.get(channel).copied().unwrap_or(0) < initial.as_i64()?).then_some(())
        };
        self.wait_until("credit", has_credit).await;
        self.send_with(channel, kind, payload, overrides, audio)
    }

    /// Streams a message without its end, with `overrides` in each envelope. Returns its id.
    pub async fn start_message_with(&self, channel: &str, parts: &[impl AsRef<str>], overrides: &Value) -> String {
        let id = new_id();
        self.send_with_credit(channel, "MESSAGE_START", json!({"message_id": id}), overrides, None).await;
        for text in parts {
            self.send_with_credit(
                channel,
                "MESSAGE_PART",
                json!({"message_id": id, "text": text.as_ref()}),
                overrides,
                None,
            )
            .await;
        }
        id
    }

    pub async fn start_message(&self, channel: &str, parts: &[impl AsRef<str>]) -> String {
        self.start_message_with(channel, parts, &json!({})).await
    }

    /// Streams a complete message, and returns its id.
    pub async fn send_message(&self, channel: &str, parts: &[impl AsRef<str>]) -> String {
        let id = self.start_message(channel, parts).await;
        self.send_with_credit(channel, "MESSAGE_END", json!({"message_id": id}), &json!({}), None).await;
        id
    }

    /// The text of the messages received in order on `channel`.
    pub fn text(&self, channel: &str) -> String {
        let state = self.state();
        let frames =
            state.in_order.iter().filter(|frame| frame["channel"] == channel && frame.kind().starts_with("MESSAGE_"));
        frames.filter_map(|frame| frame["payload"]["text"].as_str()).collect()
    }

    /// Waits for the `count`th in-order frame of a type.
    pub async fn wait_for_frame(&self, kind: &str, count: usize) -> RecordedFrame {
        let find_frame =
            |state: &PeerState| state.in_order.iter().filter(|frame| frame.kind() == kind).nth(count - 1).cloned();
        self.wait_until(&format!("{count} {kind}"), find_frame).await
    }

    pub async fn wait_until<T>(&self, description: &str, mut probe: impl FnMut(&PeerState) -> Option<T>) -> T {
        let describe_frame =
            |frame: &RecordedFrame| format!("\n{} {} {:.160}", frame.seq(), frame.kind(), frame["payload"].to_string());
        let describe_newest = || self.state().arrived.iter().rev().take(5).map(describe_frame).collect::<String>();
        wait_until(|| format!("{description}; the newest frames:{}", describe_newest()), async || probe(&self.state()))
            .await
    }
}

/// A worker's socket, which answers the `HAI` of each session that the gateway opens.
#[derive(Clone)]
pub struct Worker {
    name: String,
    hello: Value,
    pub sessions: Arc<Mutex<Vec<Peer>>>,
    socket: Arc<Mutex<Option<Socket>>>,
}

impl Worker {
    pub async fn connect(gateway: &Gateway, name: &str) -> Self {
        Self::with_hello(gateway, name, json!({})).await
    }

    /// `hello` is merged into the `HAI` that answers each new session.
    pub async fn with_hello(gateway: &Gateway, name: &str, hello: Value) -> Self {
        let worker = Self { name: name.into(), hello, sessions: Arc::default(), socket: Arc::default() };
        worker.resume(gateway).await;
        worker
    }

    /// Drops the connection, opens a new one, and resumes every session on it.
    pub async fn resume(&self, gateway: &Gateway) {
        self.drop_connection();
        let (existing_sessions, sessions, hello) =
            (self.sessions.lock().clone(), self.sessions.clone(), self.hello.clone());
        let token = sign_token(&json!({"sub": "fleet", "role": "agent"}));
        let receive = move |frame: RecordedFrame, socket: &Socket| {
            let mut sessions = sessions.lock();
            if let Some(peer) = sessions.iter().find(|peer| frame["session"] == peer.state().session) {
                return peer.receive(frame);
            }
            let peer = Peer::new(frame["session"].as_str().unwrap(), "", Value::Null);
            peer.attach(socket.clone());
            peer.receive(frame);
            peer.send_hello(hello.clone());
            sessions.push(peer);
        };
        let url = format!("ws://{}/haip/agent?name={}&token={token}", gateway.address, self.name);
        let socket = Socket::open(url, receive).await;
        *self.socket.lock() = Some(socket.clone());
        for peer in existing_sessions {
            peer.attach(socket.clone());
            peer.resume_handshake().await;
        }
    }

    /// Waits for the session with this zero-based `index`, in the order in which the gateway opened them.
    pub async fn session(&self, index: usize) -> Peer {
        wait_until(|| "the gateway to open a session".into(), async || self.sessions.lock().get(index).cloned()).await
    }

    pub fn drop_connection(&self) {
        self.socket.lock().iter().for_each(Socket::drop_connection);
    }
}
