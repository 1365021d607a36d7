//! A worker's connection: many sessions, multiplexed by each frame's `session`.

use super::connection_handler::{Close, ConnectionHandler, build_attach, reject_handshake};
use super::state::ServerState;
use crate::conversation::{Attach, Conversation, LookupKey};
use crate::relay::{
    ClosedSession, ConversationRegistry, OutboundQueue, STORE_UNAVAILABLE, SessionEvent, SessionHandle, Worker,
    corrupt_data_fault,
};
use crate::store::StoreError;
use crate::wire::{Body, CloseCode, Control, ErrorCode, Fault, InboundFrame, PeerRole, Timestamp};
use smallvec::SmallVec;
use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;

/// Reading stops at this many resumes in progress, or this many bytes of frames buffered behind them.
const MAX_PENDING_RESUMES: usize = 512;
const MAX_BUFFERED_BYTES: usize = 8 << 20;
const FRAME_OVERHEAD_BYTES: usize = 512;

pub(super) struct WorkerHandler {
    registry: Arc<ConversationRegistry>,
    worker: Arc<Worker>,
    routes: HashMap<SessionId, Route, foldhash::fast::RandomState>,
    /// Counts the calls of `flush_received`.
    read_batch: u64,
    unflushed: Vec<SessionHandle>,
    /// Sessions whose `HAI` has no outcome yet, with the frames that followed it.
    pending_resumes: HashMap<Box<str>, Vec<InboundFrame<'static>>>,
    buffered_bytes: usize,
}

/// The gateway gives a worker's sessions UUIDs, which fit inline.
type SessionId = SmallVec<u8, 36>;

struct Route {
    session: SessionHandle,
    /// Equal to the handler's `read_batch` while the session is in `unflushed`.
    last_read_batch: u64,
}

impl WorkerHandler {
    pub fn new(state: &ServerState, queue: Arc<OutboundQueue>, agent: String, subject: String) -> Self {
        let (registry, worker) = (state.registry.clone(), Arc::new(Worker { agent, subject: subject.into(), queue }));
        registry.register_worker(&worker);
        tracing::info!(agent = ?worker.agent, "worker connected");
        Self {
            registry,
            worker,
            routes: HashMap::default(),
            read_batch: 1,
            unflushed: Vec::new(),
            pending_resumes: HashMap::new(),
            buffered_bytes: 0,
        }
    }

    fn start_resume(&mut self, frame: InboundFrame<'_>) {
        match build_attach(&frame, PeerRole::Agent, &self.worker.subject, None, self.registry.store().node_id()) {
            Ok(attach) => {
                self.pending_resumes.insert(attach.id.clone(), Vec::new());
                tokio::spawn(resume_session(self.registry.clone(), self.worker.clone(), attach, frame.into_owned()));
            }
            Err(fault) => reject_handshake(&self.worker.queue, &frame, fault),
        }
    }

    /// Returns the frames that were buffered behind the resume of `session_id`.
    fn finish_resume(&mut self, session_id: &str) -> Vec<InboundFrame<'static>> {
        let frames = self.pending_resumes.remove(session_id).unwrap_or_default();
        self.buffered_bytes -= frames.iter().map(|frame| frame.size + FRAME_OVERHEAD_BYTES).sum::<usize>();
        frames
    }

    /// An invalid message that names no session is reported in an arbitrary one.
    fn report_unroutable_frame(&mut self, frame: InboundFrame<'_>, now: Timestamp) {
        let Body::Invalid(fault) = frame.body else { return };
        let Some(session_id) = self.routes.keys().next().cloned() else {
            return tracing::debug!(agent = ?self.worker.agent, "a worker with no session sent a malformed message");
        };
        let session = String::from_utf8_lossy(&session_id);
        self.handle_frame(InboundFrame { session, ..InboundFrame::malformed(*fault) }, now);
    }

    fn handle_session_closed(&mut self, closed: ClosedSession) -> ControlFlow<Close> {
        let session_id = closed.session_id.as_bytes();
        match closed.session_epoch {
            // The protocol cannot ask a worker to retry one session later, so it is asked to resume them all.
            _ if closed.code == CloseCode::TryLater => {
                return ControlFlow::Break(Close::new(closed.code, closed.reason));
            }
            None => drop(self.finish_resume(&closed.session_id)),
            Some(epoch) if self.routes.get(session_id).is_some_and(|route| route.session.session_epoch() == epoch) => {
                self.routes.remove(session_id);
            }
            Some(_) => {}
        }
        ControlFlow::Continue(())
    }
}

async fn resume_session(
    registry: Arc<ConversationRegistry>,
    worker: Arc<Worker>,
    attach: Attach,
    hello: InboundFrame<'static>,
) {
    let has_same_agent = |state: &Conversation| state.metadata().is_some_and(|data| *data.agent == *worker.agent);
    match registry.find(&LookupKey::Session(PeerRole::Agent, worker.subject.clone(), attach.id.clone())).await {
        Ok(Some(conversation)) if conversation.with_state(has_same_agent) => {
            conversation.attach_session(worker.queue.clone(), attach, hello);
        }
        Ok(_) => {
            let fault = Fault::new(ErrorCode::ResumeFailed, "the session is unknown, or has expired");
            reject_handshake(&worker.queue, &hello, fault);
        }
        Err(StoreError::Corrupt(_)) => reject_handshake(&worker.queue, &hello, corrupt_data_fault()),
        Err(_) => _ = worker.queue.notify(SessionEvent::CloseConnection(CloseCode::TryLater, STORE_UNAVAILABLE)),
    }
}

impl ConnectionHandler for WorkerHandler {
    fn is_ready(&self) -> bool {
        self.buffered_bytes < MAX_BUFFERED_BYTES && self.pending_resumes.len() < MAX_PENDING_RESUMES
    }

    fn handle_frame(&mut self, frame: InboundFrame<'_>, now: Timestamp) {
        if let Some(route) = self.routes.get_mut(frame.session.as_bytes()) {
            if std::mem::replace(&mut route.last_read_batch, self.read_batch) != self.read_batch {
                route.session.prefetch();
                self.unflushed.push(route.session.clone());
            }
            route.session.receive(frame, now);
        } else if let Some(buffered) = self.pending_resumes.get_mut(&*frame.session) {
            self.buffered_bytes += frame.size + FRAME_OVERHEAD_BYTES;
            buffered.push(frame.into_owned());
        } else if frame.session.is_empty() {
            self.report_unroutable_frame(frame, now);
        } else if matches!(frame.body, Body::Control(Control::Hello(_))) {
            self.start_resume(frame);
        }
    }

    fn flush_received(&mut self, now: Timestamp) {
        self.read_batch += 1;
        self.unflushed.drain(..).for_each(|session| session.flush_received(now));
    }

    /// The incomplete message's session is unknown, and it delays all of them.
    fn handle_slow_input(&mut self, now: Timestamp) {
        self.routes.values().for_each(|route| route.session.record_slow_input(now));
    }

    fn handle_event(&mut self, event: SessionEvent, now: Timestamp) -> ControlFlow<Close> {
        match event {
            SessionEvent::Attached { session_id, session } => {
                let buffered = self.finish_resume(&session_id);
                self.routes.insert(session_id.as_bytes().into(), Route { session, last_read_batch: 0 });
                buffered.into_iter().for_each(|frame| self.handle_frame(frame, now));
                ControlFlow::Continue(())
            }
            SessionEvent::Closed(closed) => self.handle_session_closed(*closed),
            SessionEvent::CloseConnection(code, reason) => ControlFlow::Break(Close::new(code, reason)),
        }
    }

    fn handle_closing(&mut self) {
        self.registry.unregister_worker(&self.worker);
    }

    fn handle_closed(&mut self, now: Timestamp) {
        tracing::info!(agent = ?self.worker.agent, sessions = self.routes.len(), "worker disconnected");
        self.routes.drain().for_each(|(_, route)| route.session.disconnect(now));
    }
}
