//! One session's state, shared between the application's handles and the connection task.

use super::event::EventQueue;
use super::outbox::{OutboundFrame, Outbox, PendingFrame, ReceiptSender, too_large_error};
use super::rejoin::RejoinState;
use super::{Error, Event, Options};
use crate::link::{self, Endpoint};
use crate::wire::{
    Channel, Credit, ErrorCode, Extension, ExtensionSet, Fault, Frame, InboundFrame, Kind, PeerRole, Timestamp, new_id,
};
use futures::task::AtomicWaker;
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use tokio::sync::Notify;

/// How the application's handles signal the connection task.
#[derive(Default)]
pub(super) struct ReadyQueue {
    /// The sessions that may have something to send, each at most once.
    pub sessions: Mutex<VecDeque<Weak<SharedSession>>>,
    pub is_disconnect_requested: AtomicBool,
    pub waker: AtomicWaker,
}

impl ReadyQueue {
    pub fn request_disconnect(&self) {
        self.is_disconnect_requested.store(true, Ordering::Release);
        self.waker.wake();
    }
}

pub(super) struct SharedSession {
    pub state: Mutex<SessionState>,
    /// Notified when frames have been acknowledged, and when the session stops.
    pub progress: Notify,
    pub role: PeerRole,
    pub max_unstored: Credit,
    ready_queue: Arc<ReadyQueue>,
}

pub(super) struct SessionState {
    pub endpoint: Endpoint,
    pub event_queue: EventQueue,
    pub outbox: Outbox,
    /// `None` for a worker's session.
    pub rejoin_state: Option<Box<RejoinState>>,
    pub stop_error: Option<Error>,
    pub has_reader: bool,
    /// Whether the session is in [`ReadyQueue::sessions`].
    pub is_scheduled: bool,
    /// The earliest timer that the driver has set for this session.
    pub timer_at: Option<Timestamp>,
    /// When a worker resumes this session, which the gateway has detached.
    pub resume_at: Option<Timestamp>,
    paused: Vec<Channel>,
    max_unread: Credit,
    extensions: ExtensionSet,
}

/// A fatal error of one session.
pub(super) enum SessionError {
    /// The gateway has sent a fatal error.
    Remote(Fault),
    /// This end has detected the error, or the gateway has rejected the handshake.
    Local(Fault),
}

impl SharedSession {
    pub fn new(
        session: String,
        rejoin_state: Option<RejoinState>,
        options: &Options,
        ready_queue: Arc<ReadyQueue>,
    ) -> Arc<Self> {
        let role = if rejoin_state.is_some() { PeerRole::Client } else { PeerRole::Agent };
        let extensions = ExtensionSet::NONE.with(Extension::Sender);
        let extensions = match role {
            PeerRole::Agent => extensions,
            PeerRole::Client if options.runs_tools => {
                extensions.with(Extension::HistoryEnd).with(Extension::ToolAssignment)
            }
            PeerRole::Client => extensions.with(Extension::HistoryEnd),
        };
        let state = SessionState {
            endpoint: Endpoint::new(session, Some(options.max_unread)).with_extensions(extensions),
            extensions,
            event_queue: EventQueue::default(),
            outbox: Outbox::default(),
            rejoin_state: rejoin_state.map(Box::new),
            stop_error: None,
            has_reader: true,
            is_scheduled: false,
            timer_at: None,
            resume_at: None,
            paused: Vec::new(),
            max_unread: options.max_unread,
        };
        let (state, max_unstored) = (Mutex::new(state), options.max_unstored);
        Arc::new(Self { state, progress: Notify::new(), role, max_unstored, ready_queue })
    }

    /// Schedules this session for polling, and wakes the connection task.
    pub fn schedule(self: &Arc<Self>, state: &mut SessionState) {
        if self.enqueue(state) {
            self.ready_queue.waker.wake();
        }
    }

    /// As [`schedule`](Self::schedule), but wakes nothing. Returns false if the session was already scheduled.
    pub fn enqueue(self: &Arc<Self>, state: &mut SessionState) -> bool {
        let is_new = !std::mem::replace(&mut state.is_scheduled, true);
        if is_new {
            self.ready_queue.sessions.lock().push_back(Arc::downgrade(self));
        }
        is_new
    }

    pub fn open(self: &Arc<Self>, now: Timestamp) {
        let mut state = self.state.lock();
        state.resume_at = None;
        state.endpoint.open(now);
        self.enqueue(&mut state);
    }

    /// Handles a frame from the socket. Returns whether the handshake is complete.
    pub fn receive(self: &Arc<Self>, inbound: InboundFrame<'_>, now: Timestamp) -> Result<bool, SessionError> {
        let state = &mut *self.state.lock();
        let load = state.outbox.load();
        let received = state.endpoint.receive(inbound, now).map_err(SessionError::Local);
        let drained = state.drain_endpoint_events();
        if state.outbox.load() != load {
            self.progress.notify_waiters();
        }
        self.enqueue(state);
        // A remote `SESSION_ENDED` takes precedence over any local error, which would lead to a retry.
        drained.and(received).map(|()| state.endpoint.is_connected())
    }

    pub fn on_disconnect(&self, event: Event) {
        let mut state = self.state.lock();
        state.endpoint.disconnect();
        state.resume_at = None;
        state.event_queue.push_event(event);
    }

    pub fn stop(&self, error: Error) {
        let state = &mut *self.state.lock();
        state.endpoint.disconnect();
        state.resume_at = None;
        state.outbox.fail_all(state.stop_error.get_or_insert(error));
        if state.stop_error == Some(Error::SubjectChanged) {
            // Nothing of the previous subject's conversation may be shown to the next one.
            (state.endpoint, state.rejoin_state) = (Endpoint::new(new_id(), None), None);
            state.event_queue.clear();
        }
        state.event_queue.wake();
        self.progress.notify_waiters();
    }
}

impl SessionState {
    pub fn enqueue_frame(&mut self, mut outbound: OutboundFrame) {
        if let Some(rejoin_state) = &mut self.rejoin_state {
            rejoin_state.unfinished.record_frame(&mut outbound);
        }
        self.send_to_outbox(outbound);
    }

    fn send_to_outbox(&mut self, outbound: OutboundFrame) {
        if let Some(rejoin_state) = &mut self.rejoin_state {
            rejoin_state.deduplicator.record_sent(&outbound.frame);
            rejoin_state.tool_assignments.record_answer(&outbound.frame);
        }
        self.outbox.enqueue_frame(outbound, &mut self.endpoint);
    }

    pub fn set_paused(&mut self, channel: Channel, is_paused: bool) {
        self.paused.retain(|paused| *paused != channel);
        self.paused.extend(is_paused.then_some(channel));
        // After a rejoin, sends wait for the history, so a pause must not block it.
        if !is_paused
            || channel == Channel::AUDIO_OUT
            || self.rejoin_state.as_deref().is_none_or(RejoinState::has_history)
        {
            self.endpoint.set_paused(channel, is_paused);
        }
    }

    /// Takes the next event and releases its credit. The flag says whether it had any.
    pub fn take_event(&mut self) -> Option<(Event, bool)> {
        let (event, cost) = self.event_queue.take()?;
        if let Event::Frame(received) = &event {
            self.endpoint.release(received.channel, cost);
        }
        Some((event, cost != Credit::default()))
    }

    /// Replaces a client's session with a new one. Returns whether to reconnect without a backoff.
    pub fn rejoin(&mut self) -> bool {
        let can_retry_immediately = self.rejoin_state.as_deref_mut().is_some_and(RejoinState::on_session_lost);
        let fresh = Endpoint::new(new_id(), Some(self.max_unread)).with_extensions(self.extensions);
        self.outbox.hold_unacked(std::mem::replace(&mut self.endpoint, fresh));
        self.event_queue.clear_costs();
        self.restore_pauses();
        can_retry_immediately
    }

    fn restore_pauses(&mut self) {
        std::mem::take(&mut self.paused).into_iter().for_each(|channel| self.set_paused(channel, true));
    }

    fn drain_endpoint_events(&mut self) -> Result<(), SessionError> {
        let mut outcome = Ok(());
        while let Some((event, cost)) = self.endpoint.take_event() {
            match event {
                link::Event::Frame(_, frame) => self.deliver(frame, cost),
                link::Event::HistoryEnd => {
                    if self.rejoin_state.as_deref_mut().is_some_and(RejoinState::on_history_end) {
                        self.on_joined();
                    }
                }
                link::Event::Acked(send_id) => {
                    let ended = self.outbox.on_acked(send_id).filter(|pending| pending.kind == Kind::MessageEnd);
                    if let (Some(rejoin_state), Some(pending)) = (&mut self.rejoin_state, ended) {
                        rejoin_state.unfinished.remove_message(pending.message);
                    }
                }
                link::Event::Discarded(send_id) => {
                    let error = too_large_error();
                    if self.outbox.on_discarded(send_id).is_some_and(|pending| self.fail(&pending, &error)) {
                        self.event_queue.push_event(Event::Error(Fault::custom("TOO_LARGE", error.to_string())));
                    }
                }
                link::Event::HandshakeComplete(hello) => {
                    let capabilities = hello.capabilities();
                    let has_joined =
                        self.rejoin_state.as_mut().is_some_and(|rejoin_state| rejoin_state.on_handshake(&capabilities));
                    self.event_queue.push_event(Event::Connected(Box::new(capabilities)));
                    if has_joined {
                        self.on_joined();
                    }
                }
                link::Event::Error(fault) if fault.is(ErrorCode::SessionEnded) => {
                    outcome = Err(SessionError::Remote(fault))
                }
                link::Event::Error(fault) if is_fatal(&fault) => {
                    outcome = outcome.and(Err(SessionError::Remote(fault)))
                }
                link::Event::Error(fault) if self.outbox.is_expected_duplicate(&fault) => {}
                link::Event::Error(fault) => {
                    if let Some(pending) = self.outbox.find_related_frame(&fault).cloned() {
                        self.fail(&pending, &fault.clone().into());
                    }
                    self.event_queue.push_event(Event::Error(fault));
                }
            }
        }
        while !self.has_reader && self.take_event().is_some() {}
        outcome
    }

    /// Returns whether this is the first failure of the send that the frame is part of.
    fn fail(&mut self, pending: &PendingFrame, error: &Error) -> bool {
        if let Some(rejoin_state) = &mut self.rejoin_state {
            rejoin_state.unfinished.remove_message(pending.message);
        }
        let is_first = pending.receipt_sender.fail(error);
        // A run without its prompt would never end, and would count against the conversation's limit.
        if let Some(run_id) = pending.receipt_sender.run_id.get().filter(|_| is_first && pending.kind.is_message()) {
            self.enqueue_frame(OutboundFrame {
                frame: Frame::run_cancel(run_id, None),
                receipt_sender: ReceiptSender::new().0,
                was_sent: false,
            });
        }
        is_first
    }

    fn deliver(&mut self, frame: Frame<'static>, cost: Credit) {
        let Some(rejoin_state) = &mut self.rejoin_state else { return self.event_queue.deliver(frame, false, cost) };
        let channel = frame.channel;
        let (unseen, is_history) = rejoin_state.handle_frame(frame);
        let has_joined = is_history && rejoin_state.has_history();
        let (assignments, session_id) = (&mut rejoin_state.tool_assignments, self.endpoint.session());
        match unseen.and_then(|frame| assignments.filter_frame(frame, is_history, session_id)) {
            Some((frame, is_history)) => self.event_queue.deliver(frame, is_history, cost),
            None => self.endpoint.release(channel, cost),
        }
        if has_joined {
            self.on_joined();
        }
    }

    fn on_joined(&mut self) {
        self.restore_pauses();
        let Some(rejoin_state) = &mut self.rejoin_state else { return };
        let Some(rejoin) = rejoin_state.finish_rejoin() else {
            return self.event_queue.push_event(Event::Joined { is_rejoin: false });
        };
        let (outbound_frames, has_lost_audio) =
            rejoin_state.unfinished.recover(self.outbox.take_held(), &rejoin.stored_frames);
        outbound_frames.into_iter().for_each(|outbound| self.send_to_outbox(outbound));
        if has_lost_audio {
            self.event_queue.push_event(Event::Error(Fault::custom("AUDIO_LOST", Error::AudioLost.to_string())));
        }
        if rejoin.has_gap {
            self.event_queue.push_event(Event::HistoryLost);
        }
        self.event_queue.push_event(Event::Joined { is_rejoin: true });
    }
}

/// Whether `fault` means that the session cannot be resumed.
pub(super) fn is_session_lost(fault: &Fault) -> bool {
    fault.is(ErrorCode::ResumeFailed) || fault.is(ErrorCode::ReplayTooOld)
}

fn is_fatal(fault: &Fault) -> bool {
    is_session_lost(fault) || fault.is(ErrorCode::SeqViolation) || fault.is(ErrorCode::FlowControlViolation)
}
