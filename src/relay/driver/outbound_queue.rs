//! The queue from conversations to one connection's task: bytes to write, and events about its sessions.

use crate::clock;
use crate::prefetch::{self, MemoryRegion};
use crate::relay::buffer_pool;
use crate::relay::core::{Capacity, ClosedSession, Connection, encode_unrecorded_error};
use crate::relay::encoder::Encoder;
use crate::store::Position;
use crate::wire::{CloseCode, Fault, Seq, SessionHeader, json};
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};

/// `S` is the handle through which the connection reaches a session.
pub(crate) enum SessionEvent<S> {
    /// From now on, the frames of `session_id` go to `session`.
    Attached { session_id: Box<str>, session: S },
    /// A session has left the connection, or its handshake was rejected. Its last frames are among the queued bytes.
    Closed(Box<ClosedSession>),
    /// The connection must close, whatever the state of its sessions.
    CloseConnection(CloseCode, &'static str),
}

pub(crate) struct OutboundQueue<S> {
    encoder: Box<dyn Encoder>,
    limit: usize,
    /// Bytes that were encoded for the connection and that it has not written.
    queued_bytes: AtomicUsize,
    /// Received bytes that wait in the session that reported last. A client's connection has only one.
    buffered_input: AtomicU32,
    session_count: AtomicUsize,
    stalled_session_count: AtomicUsize,
    is_paused: AtomicBool,
    /// The connection's task and state, which run next whenever the queue changes.
    consumer_regions: OnceLock<[MemoryRegion; 2]>,
    state: Mutex<State<S>>,
}

/// Bytes for the connection, which must not be written until the store has flushed `position`.
#[derive(Default)]
pub(crate) struct OutboundBytes {
    pub bytes: Vec<u8>,
    pub position: Position,
}

struct State<S> {
    output: OutboundBytes,
    /// Whether the stream has signalled input since the last `take_events`.
    is_readable: bool,
    events: Vec<SessionEvent<S>>,
    /// Sessions that have more to send once there is capacity, longest waiting first.
    write_waiters: VecDeque<S>,
    waker: Option<Waker>,
    is_closed: bool,
}

impl<S> State<S> {
    fn new(is_closed: bool) -> Self {
        let (output, is_readable, events, write_waiters, waker) = Default::default();
        Self { output, is_readable, events, write_waiters, waker, is_closed }
    }
}

impl<S> OutboundQueue<S> {
    /// A queue that holds `limit` bytes and one frame more. Later frames stay in the log.
    pub fn new(encoder: impl Encoder + 'static, limit: usize) -> Arc<Self> {
        let (queued_bytes, session_count, stalled_session_count, is_paused, consumer_regions) = Default::default();
        Arc::new(Self {
            encoder: Box::new(encoder),
            limit,
            queued_bytes,
            buffered_input: AtomicU32::new(0),
            session_count,
            stalled_session_count,
            is_paused,
            consumer_regions,
            state: Mutex::new(State::new(false)),
        })
    }

    pub fn set_consumer_regions(&self, regions: [MemoryRegion; 2]) {
        _ = self.consumer_regions.set(regions);
    }

    fn prefetch_consumer(&self) {
        self.consumer_regions.get().into_iter().flatten().for_each(|region| region.prefetch());
    }

    /// Returns the events, and whether the stream should be read. The task is not woken until it calls
    /// [`take_output`](Self::take_output).
    pub fn take_events(&self) -> (Vec<SessionEvent<S>>, bool) {
        let mut state = self.state.lock();
        state.waker = None;
        (std::mem::take(&mut state.events), std::mem::take(&mut state.is_readable))
    }

    /// Returns the queued bytes, and registers `waker` for the next change.
    pub fn take_output(&self, waker: &Waker) -> OutboundBytes {
        let mut state = self.state.lock();
        if state.events.is_empty() && !state.is_readable {
            state.waker = Some(waker.clone());
        } else {
            waker.wake_by_ref();
        }
        std::mem::take(&mut state.output)
    }

    /// Records that the connection has written `byte_count` bytes, and passes waiting sessions to `notify_writable`
    /// while there is capacity.
    pub fn record_written(&self, byte_count: usize, mut notify_writable: impl FnMut(S)) {
        self.queued_bytes.fetch_sub(byte_count, Relaxed);
        // Sessions that are still write-blocked are appended to `write_waiters` and retried after the next write.
        let waiter_count = self.state.lock().write_waiters.len();
        for _ in (0..waiter_count).take_while(|_| self.capacity().allows_audio(0) && !self.is_paused.load(Relaxed)) {
            let Some(session) = self.state.lock().write_waiters.pop_front() else { return };
            notify_writable(session);
        }
    }

    /// Queues the transport's own bytes, such as a ping, between whole frames.
    pub fn push_raw(&self, bytes: Vec<u8>) {
        self.queued_bytes.fetch_add(bytes.len(), Relaxed);
        self.push_reserved(bytes, Position(0));
    }

    fn push_reserved(&self, bytes: Vec<u8>, position: Position) {
        self.update(|State { output, .. }| {
            output.position = output.position.max(position);
            if output.bytes.is_empty() {
                output.bytes = bytes;
            } else {
                output.bytes.extend_from_slice(&bytes);
                buffer_pool::recycle(bytes);
            }
        });
    }

    /// Rejects a handshake that has reached no conversation. The error's seq lets an in-order reader see it.
    pub fn reject_handshake(&self, session_id: &str, last_rx: Option<Seq>, fault: Fault) {
        let (session, reason) = (json::escape(session_id), fault.code.clone());
        let header = SessionHeader { session: &session, seq: last_rx.unwrap_or_default().next(), ack: Seq(0) };
        self.push_raw(encode_unrecorded_error(&*self.encoder, header, rand::random(), clock::wall_time(), fault));
        let (session_id, code) = (session_id.into(), CloseCode::Refused);
        self.notify(SessionEvent::Closed(Box::new(ClosedSession { session_id, session_epoch: None, code, reason })));
    }

    /// Returns false if the connection has closed.
    pub fn notify(&self, event: SessionEvent<S>) -> bool {
        self.update(|state| state.events.push(event))
    }

    pub fn has_control_capacity(&self) -> bool {
        self.capacity().allows_control(0)
    }

    fn capacity(&self) -> Capacity {
        Capacity { limit: self.limit, queued_bytes: self.queued_bytes.load(Relaxed) }
    }

    /// The memory of the received frames that a client's session cannot process yet.
    pub fn buffered_input(&self) -> usize {
        self.buffered_input.load(Relaxed) as usize
    }

    /// Whether any session cannot accept more frames for now.
    pub fn is_stalled(&self) -> bool {
        self.stalled_session_count.load(Relaxed) > 0
    }

    /// The sessions that are attached to the connection, or being attached.
    pub fn session_count(&self) -> usize {
        self.session_count.load(Relaxed)
    }

    /// Makes the sessions wait as if the queue were full.
    pub fn pause(&self) {
        self.is_paused.store(true, Relaxed);
    }

    /// Ends any pause, and makes the connection read again.
    pub fn resume(&self) {
        self.is_paused.store(false, Relaxed);
        self.update(|state| state.is_readable = true);
    }

    /// Rejects further input, and returns what the connection had not taken.
    pub fn close(&self) -> (OutboundBytes, Vec<SessionEvent<S>>) {
        let state = std::mem::replace(&mut *self.state.lock(), State::new(true));
        (state.output, state.events)
    }

    /// Applies `update` and wakes the connection's task, unless the queue is closed.
    fn update(&self, update: impl FnOnce(&mut State<S>)) -> bool {
        let mut state = self.state.lock();
        if state.is_closed {
            return false;
        }
        update(&mut state);
        let waker = state.waker.take();
        drop(state);
        waker.into_iter().for_each(Waker::wake);
        true
    }
}

/// The waker for the stream's reads, so that a task that is woken to write does not also try to read.
impl<S> Wake for OutboundQueue<S> {
    fn wake(self: Arc<Self>) {
        self.prefetch_consumer();
        self.update(|state| state.is_readable = true);
    }
}

/// One session's use of a connection. It counts in [`OutboundQueue::session_count`] while it exists.
pub(super) struct ConnectionSlot<S>(Arc<OutboundQueue<S>>);

impl<S> ConnectionSlot<S> {
    pub fn new(queue: Arc<OutboundQueue<S>>) -> Self {
        queue.session_count.fetch_add(1, Relaxed);
        Self(queue)
    }

    pub fn notify(&self, event: SessionEvent<S>) -> bool {
        self.0.notify(event)
    }

    pub fn add_write_waiter(&self, session: S) {
        self.0.update(|state| state.write_waiters.push_back(session));
    }
}

impl<S> Clone for ConnectionSlot<S> {
    fn clone(&self) -> Self {
        Self::new(self.0.clone())
    }
}

impl<S> Drop for ConnectionSlot<S> {
    fn drop(&mut self) {
        self.0.session_count.fetch_sub(1, Relaxed);
    }
}

impl<S> Connection for ConnectionSlot<S> {
    fn encoder(&self) -> &dyn Encoder {
        &*self.0.encoder
    }

    fn capacity(&self) -> Capacity {
        self.0.capacity()
    }

    fn is_paused(&self) -> bool {
        self.0.is_paused.load(Relaxed)
    }

    fn reserve(&self, byte_count: usize) {
        self.0.queued_bytes.fetch_add(byte_count, Relaxed);
    }

    fn unreserve(&self, byte_count: usize) {
        self.0.queued_bytes.fetch_sub(byte_count, Relaxed);
        self.0.update(|_| ());
    }

    fn send(&self, bytes: Vec<u8>, position: Position) {
        self.0.push_reserved(bytes, position);
    }

    fn set_stalled(&self, is_stalled: bool) {
        if is_stalled {
            self.0.stalled_session_count.fetch_add(1, Relaxed);
        } else {
            self.0.stalled_session_count.fetch_sub(1, Relaxed);
            self.0.update(|_| ());
        }
    }

    fn set_buffered_input(&self, byte_count: usize) {
        self.0.buffered_input.store(u32::try_from(byte_count).unwrap_or(u32::MAX), Relaxed);
    }

    fn prefetch_queue(&self) {
        prefetch::prefetch_value::<OutboundQueue<S>>(&self.0);
    }

    fn prefetch_task(&self) {
        self.0.prefetch_consumer();
    }
}
