//! One WebSocket's task: it passes messages to its handler, writes its queue's bytes, and enforces its timeouts.

use super::connection_handler::{Close, ConnectionHandler};
use super::socket_adapter::{SocketAdapter, Stream};
use super::state::ServerState;
use super::websocket_encoder::WebSocketEncoder;
use super::websocket_reader::WebSocketReader;
use crate::clock;
use crate::link::{KeepAlive, KeepAliveAction};
use crate::memory::{Charge, MIN_CHARGE_BYTES};
use crate::prefetch::MemoryRegion;
use crate::relay::{OutboundBytes, OutboundQueue, STORE_UNAVAILABLE, SessionEvent, buffer_pool};
use crate::wire::{CloseCode, FrameAssembler, Timestamp};
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;
use std::future::poll_fn;
use std::io::ErrorKind;
use std::ops::ControlFlow::{self, Break, Continue};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};
use std::time::Duration;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, Sleep};
use tokio_tungstenite::tungstenite::protocol::frame::Frame;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode as WebSocketCloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, WebSocketConfig};
use tokio_tungstenite::tungstenite::{Error, Message, error::ProtocolError};

/// How much is read before the frames are flushed and the task yields.
const MAX_MESSAGES_PER_POLL: usize = 4096;
const MAX_BYTES_PER_POLL: usize = 1 << 20;
const BACKPRESSURE_POLL_INTERVAL: Duration = Duration::from_millis(5);
/// A message that stays incomplete for this long, while its bytes arrive, is reported to the handler at this interval.
const SLOW_INPUT_INTERVAL: Duration = Duration::from_millis(250);
/// How long the last bytes and the peer's own close frame are waited for.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(1500);
/// RFC 6455, section 5.5: a close frame has at most 125 bytes, two of them the code.
const MAX_REASON_BYTES: usize = 123;
/// The header of a client's control frame, with its mask.
const CONTROL_HEADER_BYTES: usize = 6;
const OVER_MEMORY_SHARE: &str = "the subject's connections exceed their share of the gateway's memory";

#[derive(Clone, Copy)]
pub(super) struct BufferSizes {
    read: usize,
    write: usize,
}

pub(super) const CLIENT_BUFFERS: BufferSizes = BufferSizes { read: 192, write: 96 << 10 };
pub(super) const WORKER_BUFFERS: BufferSizes = BufferSizes { read: 8 << 10, write: 512 << 10 };

/// The close frame to send, or `None` if the peer can no longer receive one.
type Shutdown = Option<Close>;

pub(super) struct Socket<H> {
    state: Arc<ServerState>,
    reader: WebSocketReader,
    queue: Arc<OutboundQueue>,
    handler: H,
    assembler: FrameAssembler,
    /// Whether the stream may have more to read.
    has_input: bool,
    /// When to report slow input, if a message is incomplete.
    slow_input_at: Option<Timestamp>,
    write_buffer: Vec<u8>,
    /// How much of `write_buffer` has been written.
    write_offset: usize,
    write_blocked_since: Option<Instant>,
    token_expires_at: Instant,
    /// The same on the wall clock, which unlike the monotonic one advances during a suspend.
    token_wall_expiry: Timestamp,
    keep_alive: KeepAlive<Instant>,
    /// Exists only while a client's buffers are large, or were so recently.
    charge: Option<Box<Charge>>,
}

impl<H: ConnectionHandler + Send> Socket<H> {
    pub async fn serve(
        state: Arc<ServerState>,
        upgrade: OnUpgrade,
        buffer_sizes: BufferSizes,
        token_expires_at: Instant,
        create_handler: impl FnOnce(&Arc<ServerState>, Arc<OutboundQueue>) -> H,
    ) {
        let Ok(stream) = upgrade.await else { return };
        let mut socket = Self::new(state, stream, buffer_sizes, token_expires_at, create_handler);
        let socket_id = socket.state.sockets_opened.fetch_add(1, Ordering::Relaxed);
        socket.state.sockets.insert(socket_id, socket.queue.clone());
        socket.state.registry.metrics().connections_opened.inc();
        socket.state.registry.metrics().connections.inc();
        let shutdown = if socket.state.stopping.is_cancelled() {
            Some(Close::new(CloseCode::Restarting, "the gateway is restarting"))
        } else {
            let mut timer = pin!(tokio::time::sleep(Duration::ZERO));
            let task = poll_fn(|context| Poll::Ready(MemoryRegion::of_task(context.waker()))).await;
            socket.queue.set_consumer_regions([task, MemoryRegion::of(&*socket)]);
            poll_fn(|context| socket.poll(context, timer.as_mut()).break_value().map_or(Poll::Pending, Poll::Ready))
                .await
        };
        socket.state.sockets.remove(&socket_id);
        socket.state.registry.metrics().connections.dec();
        // Boxed, so that an idle socket's future does not include the state for closing.
        Box::pin(socket.close(shutdown)).await;
    }

    fn new(
        state: Arc<ServerState>,
        stream: Upgraded,
        buffer_sizes: BufferSizes,
        token_expires_at: Instant,
        create_handler: impl FnOnce(&Arc<ServerState>, Arc<OutboundQueue>) -> H,
    ) -> Box<Self> {
        let (queue, settings) = (OutboundQueue::new(WebSocketEncoder, buffer_sizes.write), &state.settings);
        let max_size = Some(settings.max_frame_bytes());
        let config = WebSocketConfig::default().read_buffer_size(buffer_sizes.read);
        let config = config.max_message_size(max_size).max_frame_size(max_size);
        let now = Instant::now();
        Box::new(Self {
            reader: WebSocketReader::new(SocketAdapter::new(stream, queue.clone()), config),
            handler: create_handler(&state, queue.clone()),
            queue,
            assembler: FrameAssembler::default(),
            has_input: true,
            slow_input_at: None,
            write_buffer: Vec::new(),
            write_offset: 0,
            write_blocked_since: None,
            token_expires_at,
            token_wall_expiry: clock::wall_time() + token_expires_at.saturating_duration_since(now),
            keep_alive: KeepAlive::new(settings.ping_interval, now),
            charge: None,
            state,
        })
    }

    fn poll(&mut self, context: &mut Context<'_>, mut timer: Pin<&mut Sleep>) -> ControlFlow<Shutdown> {
        let now = clock::now();
        let (events, is_readable) = self.queue.take_events();
        self.handle_events(events, now)?;
        self.has_input |= is_readable;
        let is_backpressured = self.has_input && self.state.registry.store().is_backpressured();
        let read_result = if self.has_input && !is_backpressured { self.read(now) } else { Continue(()) };
        self.handler.flush_received(now);
        read_result?;
        self.write(context)?;
        self.update_charge();
        if !self.has_input && self.reader.release_large_buffer() {
            self.update_charge();
        }
        if self.has_input && !is_backpressured && self.can_read() {
            context.waker().wake_by_ref();
        }
        if is_backpressured || !self.can_read() {
            // The peer cannot be considered idle while its input is not read.
            self.keep_alive.record_activity();
        }
        if is_backpressured {
            timer.as_mut().reset(Instant::now() + BACKPRESSURE_POLL_INTERVAL);
        }
        while timer.as_mut().poll(context).is_ready() {
            timer.as_mut().reset(self.check_timeouts()?);
        }
        Continue(())
    }

    fn handle_events(&mut self, events: Vec<SessionEvent>, now: Timestamp) -> ControlFlow<Shutdown> {
        // Events after one that closes the socket are handled too, so that every attached session is detached again.
        let mut result = Continue(());
        for event in events {
            let flow = self.handler.handle_event(event, now);
            result = if result.is_break() { result } else { flow.map_break(Some) };
        }
        result
    }

    /// Charges the socket's buffers to its subject. An eviction arrives as an event.
    fn update_charge(&mut self) {
        let input_bytes = self.reader.buffer_size() + self.assembler.buffered_bytes() + self.queue.buffered_input();
        let byte_count = input_bytes + self.write_buffer.capacity();
        if byte_count >= MIN_CHARGE_BYTES
            && self.charge.is_none()
            && let Some(subject) = self.handler.subject()
        {
            let (account, queue) = (self.state.registry.memory().connections.get_account(subject), self.queue.clone());
            let close = move || _ = queue.notify(SessionEvent::CloseConnection(CloseCode::TryLater, OVER_MEMORY_SHARE));
            self.charge = Some(Box::new(account.create_evictable_charge(close)));
        }
        self.charge.iter_mut().for_each(|charge| charge.set_size(byte_count));
    }

    fn can_read(&self) -> bool {
        self.handler.is_ready() && !self.queue.is_stalled()
    }

    fn read(&mut self, now: Timestamp) -> ControlFlow<Shutdown> {
        self.handler.prefetch();
        let too_large =
            |limit| Some(Close::new(CloseCode::TooLarge, format!("a message is over the limit of {limit} bytes")));
        let close_with =
            |code: WebSocketCloseCode, reason: &str| Some(Close { code: code.into(), reason: reason.into() });
        let (max_text, max_binary) = (self.state.settings.max_text_bytes, self.state.settings.max_binary_bytes);
        let (mut byte_count, mut control_byte_count, mut has_data_message) = (0, 0, false);
        for _ in 0..MAX_MESSAGES_PER_POLL {
            if byte_count >= MAX_BYTES_PER_POLL || !self.can_read() {
                break;
            }
            let message = match self.reader.read_message() {
                Ok(message) => message,
                Err(Error::Io(error)) if error.kind() == ErrorKind::WouldBlock => {
                    self.has_input = false;
                    break;
                }
                Err(Error::Capacity(_)) => return Break(too_large(max_text.max(max_binary))),
                Err(Error::Utf8(_)) => return Break(close_with(WebSocketCloseCode::Invalid, "text is not UTF-8")),
                Err(Error::Protocol(error)) if error != ProtocolError::ResetWithoutClosingHandshake => {
                    return Break(close_with(WebSocketCloseCode::Protocol, &error.to_string()));
                }
                Err(_) => return Break(None),
            };
            byte_count += message.len();
            if message.is_text() || message.is_binary() {
                has_data_message = true;
            } else {
                control_byte_count += CONTROL_HEADER_BYTES + message.len();
            }
            match message {
                Message::Text(text) if text.len() > max_text => return Break(too_large(max_text)),
                Message::Binary(bytes) if bytes.len() > max_binary => return Break(too_large(max_binary)),
                Message::Text(text) => {
                    let channels = Some(&self.state.settings.channels);
                    self.assembler.push_text(&text, channels, |frame| self.handler.handle_frame(frame, now));
                }
                Message::Binary(bytes) => self.handler.handle_frame(self.assembler.push_binary(&bytes), now),
                // tungstenite replaces a code that RFC 6455, section 7.4, does not allow with 1002.
                Message::Close(Some(frame)) if frame.code == WebSocketCloseCode::Protocol => {
                    return Break(close_with(frame.code, &frame.reason));
                }
                Message::Close(_) => return Break(close_with(WebSocketCloseCode::Normal, "")),
                Message::Ping(_) | Message::Pong(_) | Message::Frame(_) => {}
            }
        }
        self.track_input(has_data_message, control_byte_count, now);
        Continue(())
    }

    /// Pings may arrive between a message's fragments, so only bytes beyond `control_byte_count` show its progress.
    fn track_input(&mut self, has_data_message: bool, control_byte_count: usize, now: Timestamp) {
        let bytes_read = self.reader.adapter_mut().take_bytes_read();
        if bytes_read > 0 {
            self.keep_alive.record_activity();
        }
        if has_data_message {
            self.slow_input_at = None;
        } else if bytes_read > control_byte_count && *self.slow_input_at.get_or_insert(now + SLOW_INPUT_INTERVAL) <= now
        {
            self.slow_input_at = Some(now + SLOW_INPUT_INTERVAL);
            self.handler.handle_slow_input(now);
        }
    }

    fn write(&mut self, context: &mut Context<'_>) -> ControlFlow<Shutdown> {
        self.buffer_output(self.queue.take_output(context.waker()))?;
        let (start_offset, mut stream) = (self.write_offset, Pin::new(self.reader.adapter_mut().stream_mut()));
        while self.write_offset < self.write_buffer.len() {
            match stream.as_mut().poll_write(context, &self.write_buffer[self.write_offset..]) {
                Poll::Ready(Ok(0) | Err(_)) => return Break(None),
                Poll::Ready(Ok(count)) => self.write_offset += count,
                Poll::Pending => break,
            }
        }
        if matches!(stream.poll_flush(context), Poll::Ready(Err(_))) {
            return Break(None);
        }
        let written_count = self.write_offset - start_offset;
        if self.write_offset == self.write_buffer.len() {
            buffer_pool::recycle(std::mem::take(&mut self.write_buffer));
            (self.write_offset, self.write_blocked_since) = (0, None);
        } else if written_count > 0 {
            self.write_blocked_since = Some(Instant::now());
            // A ping may be queued behind these bytes, and a peer that reads them is alive.
            self.keep_alive.record_activity();
        } else {
            self.write_blocked_since.get_or_insert_with(Instant::now);
        }
        self.queue.record_written(written_count, |session| session.notify_writable());
        Continue(())
    }

    /// No byte is written before its record would survive a crash of this process.
    fn buffer_output(&mut self, OutboundBytes { bytes, position }: OutboundBytes) -> ControlFlow<Shutdown> {
        if bytes.is_empty() {
            return Continue(());
        }
        if self.state.registry.store().flush(position).is_err() {
            return Break(Some(Close::new(CloseCode::TryLater, STORE_UNAVAILABLE)));
        }
        if self.write_buffer.is_empty() {
            self.write_buffer = bytes;
        } else {
            self.write_buffer.drain(..std::mem::take(&mut self.write_offset));
            self.write_buffer.extend(bytes);
        }
        Continue(())
    }

    /// Returns when to check again.
    fn check_timeouts(&mut self) -> ControlFlow<Shutdown, Instant> {
        let (now, write_timeout) = (Instant::now(), self.state.settings.write_timeout);
        if now >= self.token_expires_at || clock::wall_time() > self.token_wall_expiry {
            return Break(Some(Close::new(CloseCode::TokenExpired, "the token has expired")));
        }
        if !self.has_input && self.reader.release_buffer() {
            self.update_charge();
        }
        self.charge.take_if(|charge| charge.is_empty());
        if self.handler.handshake_deadline().is_some_and(|deadline| now >= deadline) {
            self.handler.handle_handshake_timeout();
        }
        let write_deadline = self.write_blocked_since.map(|since| since + write_timeout);
        if write_deadline.is_some_and(|deadline| now >= deadline) {
            return Break(None);
        }
        match self.keep_alive.poll_action(now) {
            Some(KeepAliveAction::SendPing) => self.queue.push_raw(encode_frame(Frame::ping(Vec::new()))),
            Some(KeepAliveAction::Disconnect) => return Break(None),
            None => {}
        }
        let deadlines = [self.token_expires_at, now + write_timeout].into_iter().chain(write_deadline);
        Continue(deadlines.chain(self.handler.handshake_deadline()).fold(self.keep_alive.deadline(), Instant::min))
    }

    async fn close(mut self: Box<Self>, shutdown: Shutdown) {
        self.handler.handle_closing();
        let (now, (output, events)) = (clock::now(), self.queue.close());
        _ = self.handle_events(events, now);
        self.handler.handle_closed(now);
        let Some(close) = shutdown else { return };
        _ = self.buffer_output(output);
        let unwritten = std::mem::take(&mut self.write_buffer).split_off(self.write_offset);
        let stream = self.reader.into_adapter().into_stream();
        self.assembler = FrameAssembler::default();
        if let Some(charge) = &mut self.charge {
            charge.set_size(unwritten.capacity());
            // The close frame must follow these bytes, and there is no memory to wait for the peer to read them.
            if !charge.is_empty() && charge.is_over_hard_limit() {
                return;
            }
        }
        send_close_frame(stream, unwritten, close).await;
    }
}

/// Completes an upgrade only to send `close`.
pub(super) async fn reject(upgrade: OnUpgrade, close: Close) {
    if let Ok(stream) = upgrade.await {
        send_close_frame(Stream::Right(TokioIo::new(stream)), Vec::new(), close).await;
    }
}

async fn send_close_frame(mut stream: Stream, mut unwritten: Vec<u8>, Close { code, mut reason }: Close) {
    reason.truncate(reason.floor_char_boundary(MAX_REASON_BYTES));
    unwritten.extend(encode_frame(Frame::close(Some(CloseFrame { code: code.into(), reason: reason.into() }))));
    let (mut reader, mut writer) = tokio::io::split(&mut stream);
    let send = async {
        writer.write_all(&unwritten).await?;
        writer.shutdown().await
    };
    // Closing with unread input resets the connection, which can discard the last frames in transit.
    let drain = async { tokio::io::copy(&mut reader, &mut tokio::io::sink()).await };
    _ = tokio::time::timeout(CLOSE_TIMEOUT, futures::future::try_join(send, drain)).await;
}

fn encode_frame(frame: Frame) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame.format(&mut bytes).expect("writing to a vector cannot fail");
    bytes
}
