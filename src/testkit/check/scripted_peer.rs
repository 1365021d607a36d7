//! The checker's end of a session. Unlike a `Link`, it can assign a `seq` and then drop, duplicate or corrupt the
//! frame.

use super::connector::{Connector, Socket};
use super::receive_log::{ReceiveLog, ReceivedFrame};
use super::report::{self, Failure};
use super::{Options, PeerUnderTest};
use crate::clock;
use crate::testkit::Parcel;
use crate::testkit::text::sanitize_text;
use crate::wire::{
    self, Capabilities, Channel, Control, ConversationInfo, Credit, Frame, FrameAssembler, Hello, Seq, SessionHeader,
};
use crate::wire::{CloseCode, ErrorCode};
use futures::{SinkExt, StreamExt};
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_tungstenite::tungstenite::{Message, protocol::CloseFrame};

/// Small, so that a few messages exhaust it.
pub(super) const INITIAL_CREDIT: Credit = Credit::new(8, 64 << 10);
/// How many frames a failure shows.
const TRANSCRIPT_LINES: usize = 12;
/// Far more than a correct peer sends in any rule.
const MAX_RECEIVED_BYTES: usize = 32 << 20;

/// Why a rule did not pass.
pub(super) enum RuleError {
    Fail(Failure),
    Skip(&'static str),
    /// No connection to the peer was ever established.
    Unreachable(String),
}

pub(super) type RuleResult<T = ()> = Result<T, RuleError>;

/// The protocol behaviour that a rule disables in the scripted peer.
#[derive(Default)]
pub(super) struct InjectedFaults {
    pub omit_acks: bool,
    pub ignore_replay_requests: bool,
    /// No credit is returned on this channel.
    pub withhold_credit_on: Option<Channel>,
    /// Only frame credit is returned on this channel.
    pub withhold_bytes_on: Option<Channel>,
}

pub(super) struct ScriptedPeer {
    pub options: Options,
    pub session: String,
    pub receive_log: ReceiveLog,
    pub faults: InjectedFaults,
    /// The peer's `HAI` on the current socket.
    pub peer_hello: Option<Arc<ReceivedFrame>>,
    pub socket: Option<Socket>,
    /// The close code and reason of the last socket. 1006 means that no close frame arrived.
    pub close: Option<(u16, String)>,
    /// How long the peer took to echo a message, if a rule has measured that.
    pub echo_latency: Duration,
    connector: Connector,
    conversation: String,
    reader: FrameAssembler,
    envelope: String,
    sent: Vec<Parcel>,
    unsent: BTreeSet<Seq>,
    ack: Seq,
    /// Frames sent minus frames granted, on the current socket.
    spent: HashMap<Channel, i64>,
    pending_credit: HashMap<Channel, Credit>,
    received_bytes: usize,
    transcript: VecDeque<String>,
}

impl ScriptedPeer {
    pub fn new(connector: Connector, options: &Options) -> Self {
        let (receive_log, faults, peer_hello, socket, close, reader, envelope) = Default::default();
        let (sent, unsent, ack, spent, pending_credit, received_bytes, transcript) = Default::default();
        let (options, session, conversation) = (options.clone(), wire::new_id(), wire::new_id());
        Self {
            options,
            session,
            receive_log,
            faults,
            peer_hello,
            socket,
            close,
            echo_latency: Duration::ZERO,
            connector,
            conversation,
            reader,
            envelope,
            sent,
            unsent,
            ack,
            spent,
            pending_credit,
            received_bytes,
            transcript,
        }
    }

    pub fn subject(&self) -> PeerUnderTest {
        if matches!(self.connector, Connector::Connect(..)) { PeerUnderTest::Server } else { PeerUnderTest::Client }
    }

    pub fn has_received(&self) -> bool {
        self.received_bytes > 0
    }

    pub fn build_failure(&self, expected: impl Into<String>, seen: impl Into<String>) -> RuleError {
        let seen = sanitize_text(&seen.into(), 700);
        RuleError::Fail(Failure {
            expected: sanitize_text(&expected.into(), 200),
            seen,
            frames: self.transcript.iter().cloned().collect(),
        })
    }

    pub fn require(&self, condition: bool, expected: impl Into<String>, seen: impl Into<String>) -> RuleResult {
        if condition { Ok(()) } else { Err(self.build_failure(expected, seen)) }
    }

    /// Connects if necessary. On an open socket, sends the frames and credit that an earlier rule withheld.
    pub async fn ensure_connected(&mut self) -> RuleResult {
        self.faults = InjectedFaults::default();
        if self.socket.is_none() {
            self.open().await?;
            return self.handshake().await;
        }
        while let Some(seq) = self.unsent.pop_first() {
            self.transmit(seq).await;
        }
        self.grant_credit().await;
        Ok(())
    }

    /// Drops the connection with no close frame.
    pub fn drop_connection(&mut self) {
        self.socket = None;
        self.log("the checker cut the socket".into());
    }

    /// Closes the socket as the gateway does after a fatal `ERROR`.
    pub async fn close_with_error(&mut self, code: ErrorCode) {
        let Some(mut socket) = self.socket.take() else { return };
        let close = CloseFrame { code: (CloseCode::Refused as u16).into(), reason: code.name().into() };
        _ = timeout(self.options.timeout, socket.close(Some(close))).await;
    }

    /// Opens or accepts a new socket. With a client, it also waits for the `HAI`.
    pub async fn open(&mut self) -> RuleResult {
        let (subject, has_received) = (self.subject(), self.has_received());
        let limit = if subject == PeerUnderTest::Client && !has_received {
            self.options.start_timeout
        } else {
            self.options.timeout
        };
        let opened = timeout(limit, self.connector.open()).await;
        let socket = opened.unwrap_or_else(|_| Err(format!("no connection was made within {limit:?}")));
        let to_error = |cause| {
            if has_received { self.build_failure("a new connection", cause) } else { RuleError::Unreachable(cause) }
        };
        self.socket = Some(socket.map_err(to_error)?);
        (self.peer_hello, self.close, self.reader, self.spent, self.pending_credit) = Default::default();
        if subject == PeerUnderTest::Client { self.wait_for_hello().await } else { Ok(()) }
    }

    /// Sends `HAI` on a new socket, and retransmits the frames after the peer's `last_rx_seq`.
    pub async fn handshake(&mut self) -> RuleResult {
        let hello = self.prepare_hello((!self.sent.is_empty()).then(|| self.receive_log.received()));
        self.transmit(hello).await;
        self.wait_for_hello().await?;
        let last_rx =
            self.peer_hello.as_ref().and_then(|received| received.hello()?.last_rx).unwrap_or(self.receive_log.acked);
        self.replay(last_rx.next(), hello.previous()).await;
        Ok(())
    }

    async fn wait_for_hello(&mut self) -> RuleResult {
        let first = self.wait_until("a HAI", |peer| peer.peer_hello.clone()).await?;
        let is_valid = first.hello().is_some_and(|hello| hello.compatible);
        let checked =
            self.require(is_valid, "a valid HAI for major version 1, first", report::summarize_frame(&first.text));
        checked.inspect_err(|_| self.socket = None)
    }

    pub fn prepare_hello(&mut self, last_rx: Option<Seq>) -> Seq {
        let mut capabilities =
            Capabilities { binary_frames: true, flow_control: Some(INITIAL_CREDIT), ..Default::default() };
        if self.subject() == PeerUnderTest::Client {
            let (id, name, subject) = (self.conversation.clone(), "check".into(), "check".into());
            capabilities.conversation = Some(ConversationInfo { id, name, subject, messages: None });
            capabilities.history_frames = Some(0);
        }
        self.prepare_control(&Control::Hello(Box::new(Hello::new(&capabilities, last_rx))))
    }

    /// Assigns a `seq` to a control frame without sending it.
    pub fn prepare_control(&mut self, control: &Control) -> Seq {
        let seed = xxhash_rust::xxh3::xxh3_64(self.session.as_bytes());
        self.assign_seq(|text, header| {
            wire::write_control(text, header, seed, clock::now(), control);
            None
        })
    }

    /// Waits for credit, and assigns a `seq` to a data frame without sending it.
    pub async fn prepare_data(&mut self, mut frame: Frame<'static>, binary: bool) -> RuleResult<Seq> {
        let limit =
            self.peer_hello.as_ref().and_then(|received| received.hello()?.credit).unwrap_or(Credit::UNLIMITED).frames;
        let has_credit = |peer: &Self| (peer.spent.get(&frame.channel).unwrap_or(&0) < &limit).then_some(());
        self.wait_until(&format!("a FLOW_UPDATE that gives credit back on {}", frame.channel), has_credit).await?;
        *self.spent.entry(frame.channel).or_default() += 1;
        frame.ts = clock::now();
        Ok(self.assign_seq(|text, header| wire::write_frame(text, header, &frame, binary).map(<[u8]>::to_vec)))
    }

    fn assign_seq(&mut self, write: impl FnOnce(&mut Vec<u8>, SessionHeader<'_>) -> Option<Vec<u8>>) -> Seq {
        if !self.faults.omit_acks {
            self.ack = self.receive_log.received();
        }
        let (mut text, seq) = (Vec::new(), self.newest_seq().next());
        let audio = write(&mut text, SessionHeader { session: &wire::json::escape(&self.session), seq, ack: self.ack });
        self.sent.push(Parcel { text: text.try_into().ok(), audio: audio.map(Into::into) });
        self.unsent.insert(seq);
        seq
    }

    pub fn newest_seq(&self) -> Seq {
        Seq(self.sent.len() as u64)
    }

    /// Changes the envelope of a prepared frame.
    pub fn corrupt_envelope(&mut self, seq: Seq, change: impl FnOnce(&mut serde_json::Value)) {
        let text = &mut self.sent[seq.0 as usize - 1].text;
        let mut envelope = serde_json::from_str(text.as_deref().unwrap_or_default()).unwrap_or_default();
        change(&mut envelope);
        *text = Some(envelope.to_string().into());
    }

    /// Sends a prepared frame. A write error is left to the next read, which may still receive the close frame.
    pub async fn transmit(&mut self, seq: Seq) {
        self.unsent.remove(&seq);
        let Some(parcel) = self.sent.get(seq.previous().0 as usize).cloned() else { return };
        self.log(format!("sent {}", report::summarize_frame(parcel.text.as_deref().unwrap_or_default())));
        if let Some(socket) = &mut self.socket {
            let mut messages = futures::stream::iter(parcel.into_messages().map(Ok));
            _ = timeout(self.options.timeout, socket.send_all(&mut messages)).await;
        }
    }

    pub async fn send_control(&mut self, control: Control) {
        let seq = self.prepare_control(&control);
        self.transmit(seq).await;
    }

    async fn replay(&mut self, from: Seq, to: Seq) {
        for seq in from.0..=to.min(self.newest_seq()).0 {
            self.transmit(Seq(seq)).await;
        }
    }

    /// Returns the pending credit. Each `FLOW_UPDATE` also carries an `ack`.
    pub async fn grant_credit(&mut self) {
        for (channel, mut credit) in self.pending_credit.clone() {
            if self.faults.withhold_bytes_on == Some(channel) {
                credit.bytes = 0;
            }
            if self.faults.withhold_credit_on != Some(channel) && credit != Credit::default() {
                self.send_grant(channel, credit).await;
            }
        }
    }

    /// Returns `credit`, which is a part of the pending credit on `channel`.
    pub async fn send_grant(&mut self, channel: Channel, credit: Credit) {
        self.pending_credit.entry(channel).and_modify(|pending| *pending -= credit);
        self.send_control(Control::Grant(channel, credit)).await;
    }

    /// Reads and handles frames until `probe` returns `Some`. A timeout fails the rule with `expected`.
    pub async fn wait_until<T>(&mut self, expected: &str, mut probe: impl FnMut(&Self) -> Option<T>) -> RuleResult<T> {
        let deadline = Instant::now() + self.options.timeout;
        loop {
            if let Some(found) = probe(self) {
                return Ok(found);
            }
            if !self.read(deadline, expected).await? {
                let gap = self
                    .receive_log
                    .first_missing_seq()
                    .map(|seq| format!(", and frame {seq} was skipped"))
                    .unwrap_or_default();
                return Err(self.build_failure(expected, format!("none within {:?}{gap}", self.options.timeout)));
            }
        }
    }

    /// Reads for long enough to confirm that the peer sends nothing more, even if it is slow.
    pub async fn wait_for_idle(&mut self) -> RuleResult {
        let deadline = Instant::now() + (self.options.timeout / 5).max(2 * self.echo_latency);
        while self.read(deadline, "the socket to stay open").await? {}
        Ok(())
    }

    /// Handles one message. Returns false at `deadline`.
    async fn read(&mut self, deadline: Instant, expected: &str) -> RuleResult<bool> {
        self.require(self.received_bytes < MAX_RECEIVED_BYTES, expected, "more than 32 MiB of other frames")?;
        let Some(socket) = &mut self.socket else { return Err(self.close_failure(expected)) };
        // A timeout never fires on a socket that always has something to read.
        if Instant::now() >= deadline {
            return Ok(false);
        }
        let Ok(message) = timeout_at(deadline, socket.next()).await else { return Ok(false) };
        let mut frames = Vec::new();
        match message {
            Some(Ok(Message::Text(text))) => {
                self.received_bytes += text.len() + 256;
                self.log(format!("got  {}", report::summarize_frame(&text)));
                self.envelope = text.to_string();
                self.reader.push_text(&text, None, |packet| frames.push(packet.into_owned()));
            }
            Some(Ok(Message::Binary(bytes))) => {
                self.received_bytes += bytes.len() + 256;
                frames.push(self.reader.push_binary(&bytes).into_owned());
            }
            Some(Ok(Message::Close(frame))) => {
                let close = frame.map_or((1005, String::new()), |frame| (frame.code.into(), frame.reason.to_string()));
                (self.socket, self.close) = (None, Some(close));
            }
            Some(Ok(_)) => {}
            Some(Err(_)) | None => (self.socket, self.close) = (None, Some((1006, String::new()))),
        }
        for packet in frames {
            self.handle_frame(Arc::new(ReceivedFrame { packet, text: self.envelope.clone() })).await;
        }
        Ok(true)
    }

    fn close_failure(&self, expected: &str) -> RuleError {
        let (code, reason) = self.close.clone().unwrap_or_default();
        let close = format!("{code} {}", sanitize_text(&reason, 200));
        match code {
            1008 | 4002 if !self.has_received() => {
                RuleError::Unreachable(format!("the server refused the connection: {close}"))
            }
            _ => self.build_failure(expected, format!("the socket closed: {}", close.trim_end())),
        }
    }

    async fn handle_frame(&mut self, received: Arc<ReceivedFrame>) {
        if self.peer_hello.is_none() && self.subject() == PeerUnderTest::Client && received.hello().is_some() {
            self.adopt_client_session(&received);
        }
        let is_fresh = received.seq() > self.peer_hello.get_or_insert_with(|| received.clone()).seq();
        if !self.receive_log.record(received.clone()) {
            return;
        }
        match received.control() {
            Some(Control::Ping(payload)) => self.send_control(Control::Pong(payload.clone())).await,
            Some(Control::Replay(from, to)) if !self.faults.ignore_replay_requests => {
                self.replay(*from, to.unwrap_or(self.newest_seq())).await
            }
            Some(Control::Grant(channel, credit)) if is_fresh => {
                let spent = self.spent.entry(*channel).or_default();
                *spent = spent.saturating_sub(credit.frames);
            }
            _ => {}
        }
        if let Some(channel) = received.packet.credit_channel.filter(|_| is_fresh) {
            *self.pending_credit.entry(channel).or_default() += Credit::frame(received.packet.size);
            self.grant_credit().await;
        }
    }

    /// Applies a client's `HAI`, which resumes its session, resumes it with its own `seq` reset, or starts a new one.
    fn adopt_client_session(&mut self, hello: &ReceivedFrame) {
        let restarts = hello.seq() == Seq(1);
        if hello.packet.session != self.session
            || restarts && hello.hello().is_some_and(|hello| hello.last_rx.is_none())
        {
            self.session = hello.packet.session.to_string();
            (self.receive_log, self.sent, self.unsent, self.ack) = Default::default();
        } else if restarts {
            self.receive_log.truncate(Default::default());
        }
    }

    fn log(&mut self, line: String) {
        if self.transcript.len() == TRANSCRIPT_LINES {
            self.transcript.pop_front();
        }
        self.transcript.push_back(line);
    }
}
