//! Moves frames between one socket and its sessions, at a cost that is independent of the number of idle sessions.

use super::Error;
use super::error::root_cause;
use super::handler::{Disconnect, SessionHandler};
use super::shared_session::{ReadyQueue, SessionError, SharedSession};
use super::socket::Socket;
use crate::clock;
use crate::link::{KeepAlive, KeepAliveAction};
use crate::wire::{FrameAssembler, InboundFrame, Timestamp};
use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use std::collections::{BTreeMap, VecDeque};
use std::pin::Pin;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;
use tokio::time::Sleep;
use tokio_tungstenite::tungstenite::protocol::frame::Frame;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{Data, OpCode};
use tokio_tungstenite::tungstenite::{self, Message};
use tokio_util::sync::CancellationToken;

/// Messages read, and messages written, before yielding to the other direction and to other tasks.
const MAX_MESSAGES_PER_POLL: usize = 1024;
/// What one session writes before the next session is polled.
const MAX_FRAMES_PER_SESSION: usize = 256;
const MAX_BYTES_PER_SESSION: usize = 128 << 10;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// A message counts as slow input once it has been incomplete for this long, and is reported at this interval.
const SLOW_INPUT_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct ConnectionDriver<'a, H, F> {
    socket: Socket,
    handler: &'a mut H,
    ready_queue: &'a ReadyQueue,
    assembler: FrameAssembler,
    /// Messages of sequenced frames that the socket has not accepted yet.
    write_queue: VecDeque<Message>,
    fragment_bytes: usize,
    is_flushed: bool,
    on_accepted: Option<F>,
    /// When to poll each session next. The counter only makes the keys unique.
    session_timers: BTreeMap<(Timestamp, u64), Weak<SharedSession>>,
    timer_count: u64,
    timer: Pin<Box<Sleep>>,
    keep_alive: KeepAlive<Timestamp>,
    has_timed_out: bool,
    /// When the incomplete inbound message, if there is one, is next reported as slow input.
    slow_input_deadline: Option<Timestamp>,
    last_slow_input_at: Timestamp,
}

impl<'a, H: SessionHandler, F: FnOnce()> ConnectionDriver<'a, H, F> {
    pub fn new(
        socket: Socket,
        handler: &'a mut H,
        ready_queue: &'a ReadyQueue,
        idle_timeout: Duration,
        fragment_bytes: usize,
        on_accepted: F,
    ) -> Self {
        let (now, interval) = (clock::now(), idle_timeout / 2);
        handler.sessions().for_each(|session| session.open(now));
        Self {
            socket,
            handler,
            ready_queue,
            assembler: FrameAssembler::default(),
            // A rejection comes after the upgrade, so only a pong proves that a socket without sessions was accepted.
            write_queue: H::MAY_HAVE_NO_SESSIONS.then(build_ping).into_iter().collect(),
            fragment_bytes,
            is_flushed: true,
            on_accepted: Some(on_accepted),
            session_timers: BTreeMap::new(),
            timer_count: 0,
            timer: Box::pin(tokio::time::sleep(interval)),
            keep_alive: KeepAlive::new(interval, now),
            has_timed_out: false,
            slow_input_deadline: None,
            last_slow_input_at: Timestamp::default(),
        }
    }

    pub async fn run(&mut self, shutdown: &CancellationToken) -> Disconnect {
        let io = std::future::poll_fn(|context| self.process_io(context).err().map_or(Poll::Pending, Poll::Ready));
        let disconnect = shutdown.run_until_cancelled(io).await;
        if disconnect.is_none() {
            let close = async {
                _ = std::future::poll_fn(|context| self.poll_write(context, clock::now())).await;
                _ = self.socket.stream.close(None).await;
                // Closing with unread data would reset the connection, and lose what was just written.
                while let Some(Ok(_)) = self.socket.stream.next().await {}
            };
            _ = tokio::time::timeout(CLOSE_TIMEOUT, close).await;
        }
        self.session_timers.values().filter_map(Weak::upgrade).for_each(|session| session.state.lock().timer_at = None);
        disconnect.unwrap_or(Disconnect::Stop(Error::Closed))
    }

    /// Whether the keep-alive ended the socket.
    pub fn has_timed_out(&self) -> bool {
        self.has_timed_out
    }

    fn process_io(&mut self, context: &mut Context<'_>) -> Result<(), Disconnect> {
        self.ready_queue.waker.register(context.waker());
        if self.ready_queue.is_disconnect_requested.load(Ordering::Acquire) {
            return Err(Disconnect::RetryImmediately(Error::Disconnected("`cut` was called".into())));
        }
        let now = clock::now();
        // A blocked write never stops reading, or two full buffers would deadlock.
        self.read_messages(context, now)?;
        self.handle_timers(now)?;
        if let Poll::Ready(Err(disconnect)) = self.poll_write(context, now) {
            // The gateway may have sent the reason before it closed.
            return self.read_messages(context, now).and(Err(disconnect));
        }
        let session_deadline = self.session_timers.first_key_value().map(|((at, _), _)| *at);
        let deadline = clock::to_instant(session_deadline.into_iter().fold(self.keep_alive.deadline(), Timestamp::min));
        if self.timer.deadline() != deadline {
            self.timer.as_mut().reset(deadline);
        }
        if self.timer.as_mut().poll(context).is_ready() {
            context.waker().wake_by_ref();
        }
        Ok(())
    }

    fn read_messages(&mut self, context: &mut Context<'_>, now: Timestamp) -> Result<(), Disconnect> {
        for _ in 0..MAX_MESSAGES_PER_POLL {
            let (poll, has_read_bytes) =
                (self.socket.stream.poll_next_unpin(context), self.socket.take_read_activity());
            let Poll::Ready(message) = poll else {
                if has_read_bytes {
                    self.handle_incomplete_message(now);
                }
                return Ok(());
            };
            self.keep_alive.record_activity();
            self.slow_input_deadline = None;
            let (handler, mut is_accepted) = (&mut *self.handler, Ok(false));
            let mut receive = |inbound: InboundFrame<'_>| {
                if is_accepted.is_ok() {
                    is_accepted = handler.receive(inbound, now);
                }
            };
            match message.transpose().map_err(to_disconnect)? {
                Some(Message::Text(text)) => self.assembler.push_text(&text, None, receive),
                Some(Message::Binary(bytes)) => receive(self.assembler.push_binary(&bytes)),
                Some(Message::Pong(_)) => is_accepted = Ok(H::MAY_HAVE_NO_SESSIONS),
                Some(Message::Close(Some(close))) => {
                    return Err(Disconnect::from_close_frame(close.code.into(), &close.reason));
                }
                Some(Message::Close(None)) | None => {
                    return Err(Disconnect::from_transport_error("the gateway closed the socket"));
                }
                Some(Message::Ping(_) | Message::Frame(_)) => {}
            }
            if is_accepted? && let Some(on_accepted) = self.on_accepted.take() {
                self.handler.on_accepted();
                on_accepted();
            }
        }
        context.waker().wake_by_ref();
        Ok(())
    }

    fn handle_incomplete_message(&mut self, now: Timestamp) {
        self.keep_alive.record_activity();
        if now >= *self.slow_input_deadline.get_or_insert(now + SLOW_INPUT_INTERVAL) {
            (self.last_slow_input_at, self.slow_input_deadline) = (now, Some(now + SLOW_INPUT_INTERVAL));
            // The gateway's ping may be queued behind this message. RFC 6455, section 5.5.3, allows an unsolicited
            // pong.
            if self.write_queue.is_empty() {
                self.write_queue.push_back(Message::Pong(Bytes::new()));
            }
        }
    }

    fn handle_timers(&mut self, now: Timestamp) -> Result<(), Disconnect> {
        while let Some(timer) = self.session_timers.first_entry().filter(|timer| timer.key().0 <= now) {
            let ((at, _), session) = timer.remove_entry();
            let Some(session) = session.upgrade() else { continue };
            let mut state = session.state.lock();
            state.timer_at.take_if(|timer_at| *timer_at == at);
            session.enqueue(&mut state);
        }
        match self.keep_alive.poll_action(now) {
            Some(KeepAliveAction::SendPing) => self.write_queue.push_back(build_ping()),
            Some(KeepAliveAction::Disconnect) => {
                self.has_timed_out = true;
                return Err(Disconnect::from_transport_error("no bytes were received within `silence_limit`"));
            }
            None => {}
        }
        Ok(())
    }

    /// Writes a batch of messages, then flushes once.
    fn poll_write(&mut self, context: &mut Context<'_>, now: Timestamp) -> Poll<Result<(), Disconnect>> {
        let mut message_count = 0;
        loop {
            while !self.write_queue.is_empty() {
                ready!(self.socket.stream.poll_ready_unpin(context)).map_err(to_disconnect)?;
                if let Some(message) = self.write_queue.pop_front() {
                    self.socket.stream.start_send_unpin(message).map_err(to_disconnect)?;
                }
                (self.is_flushed, message_count) = (false, message_count + 1);
            }
            if message_count >= MAX_MESSAGES_PER_POLL {
                context.waker().wake_by_ref();
                break;
            }
            let Some(session) = self.ready_queue.sessions.lock().pop_front() else { break };
            if let Some(session) = session.upgrade()
                && let Err(error) = self.collect_frames(&session, now)
            {
                self.handler.handle_session_error(&session, error, now)?;
            }
        }
        if !self.is_flushed {
            ready!(self.socket.stream.poll_flush_unpin(context)).map_err(to_disconnect)?;
            self.is_flushed = true;
        }
        Poll::Ready(Ok(()))
    }

    /// Moves the outbound frames of `session` to the write queue, and sets its timer.
    fn collect_frames(&mut self, session: &Arc<SharedSession>, now: Timestamp) -> Result<(), SessionError> {
        let state = &mut *session.state.lock();
        state.is_scheduled = false;
        if state.resume_at.take_if(|at| *at <= now).is_some() {
            state.endpoint.open(now);
        }
        state.endpoint.record_slow_input(self.last_slow_input_at);
        let mut byte_count = 0;
        while let Some(transmit) = state.endpoint.poll_transmit(now).map_err(SessionError::Local)? {
            byte_count += transmit.text.len() + transmit.audio.as_ref().map_or(0, Vec::len);
            self.enqueue_message(Message::text(transmit.text));
            transmit.audio.into_iter().for_each(|audio| self.enqueue_message(Message::binary(audio)));
            if byte_count >= MAX_BYTES_PER_SESSION || self.write_queue.len() >= MAX_FRAMES_PER_SESSION {
                session.enqueue(state);
                return Ok(());
            }
        }
        // A deadline that moves later keeps its old timer, so a stream of frames sets few timers.
        let deadline = state.resume_at.or(state.endpoint.deadline()).map(|at| at.max(now + Duration::from_millis(1)));
        if let Some(at) = deadline.filter(|at| state.timer_at.is_none_or(|timer_at| *at < timer_at)) {
            (state.timer_at, self.timer_count) = (Some(at), self.timer_count + 1);
            self.session_timers.insert((at, self.timer_count), Arc::downgrade(session));
        }
        Ok(())
    }

    /// Splits a large `message` into fragments with pings between them. Kernel and proxy buffers hide the progress
    /// of a slow upload, and the gateway's pongs reveal it.
    fn enqueue_message(&mut self, message: Message) {
        if message.len() <= self.fragment_bytes {
            return self.write_queue.push_back(message);
        }
        let mut opcode = if message.is_text() { Data::Text } else { Data::Binary };
        let mut remaining = message.into_data();
        while remaining.len() > self.fragment_bytes {
            let fragment = Frame::message(remaining.split_to(self.fragment_bytes), OpCode::Data(opcode), false);
            self.write_queue.extend([Message::Frame(fragment), build_ping()]);
            opcode = Data::Continue;
        }
        self.write_queue.push_back(Message::Frame(Frame::message(remaining, OpCode::Data(opcode), true)));
    }
}

fn build_ping() -> Message {
    Message::Ping(Bytes::new())
}

fn to_disconnect(error: tungstenite::Error) -> Disconnect {
    Disconnect::from_transport_error(root_cause(&error))
}
