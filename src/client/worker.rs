//! An agent worker: many sessions on one socket, each opened by the gateway.

use super::connection::{ConnectResult, Connection};
use super::handler::{Disconnect, SessionHandler};
use super::shared_session::{ReadyQueue, SessionError, SharedSession, is_session_lost};
use super::{Error, Event, Options, Session};
use crate::wire::{Body, Control, ConversationInfo, ErrorCode, InboundFrame, PastMessage, Seq, Timestamp};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::mpsc;
use url::Url;

/// The gateway ignores a `HAI` that arrives before it has detached the session.
const RESUME_DELAY: Duration = Duration::from_millis(250);

/// Serves the conversations of one agent name. Dropping it closes it, and stops them all.
pub struct Worker {
    events: mpsc::UnboundedReceiver<Result<WorkerEvent, Error>>,
    connection: Connection,
}

/// Something that happened to a [`Worker`].
#[derive(Debug)]
#[non_exhaustive]
pub enum WorkerEvent {
    /// The gateway has assigned a conversation to this worker.
    Conversation(Conversation),
    /// The gateway has accepted a new socket.
    Connected,
    /// The socket was lost, or could not be opened. It is emitted once for each outage.
    Reconnecting(Error),
}

/// A worker's session in one conversation. It dereferences to its [`Session`].
///
/// Its events end with [`Error::Ended`] when the gateway releases it, or has reassigned it to another worker.
#[derive(Debug)]
pub struct Conversation {
    /// Its id, name and subject.
    pub info: ConversationInfo,
    session: Session,
}

impl Conversation {
    /// The recent finished messages that are not delivered as frames, in stored order. This is a snapshot from the time
    /// of the assignment.
    pub fn messages(&self) -> &[PastMessage] {
        self.info.messages.as_deref().unwrap_or_default()
    }
}

impl std::ops::Deref for Conversation {
    type Target = Session;

    fn deref(&self) -> &Session {
        &self.session
    }
}

impl std::ops::DerefMut for Conversation {
    fn deref_mut(&mut self) -> &mut Session {
        &mut self.session
    }
}

impl Worker {
    /// Registers as a worker for the agent `name`. It fails if the gateway is unreachable, or refuses.
    pub async fn connect(options: Options, name: &str) -> Result<Self, Error> {
        let (worker, connect_result) = Self::new(options, name, false);
        connect_result.await.unwrap_or(Err(Error::Closed)).map(|()| worker)
    }

    /// As [`connect`](Self::connect), but returns immediately and retries. It needs a tokio runtime.
    pub fn start(options: Options, name: &str) -> Self {
        Self::new(options, name, true).0
    }

    fn new(options: Options, name: &str, retries_first_connect: bool) -> (Self, ConnectResult) {
        let (ready_queue, (sender, events)) = (Arc::new(ReadyQueue::default()), mpsc::unbounded_channel());
        let handler = WorkerHandler {
            name: name.into(),
            sessions: HashMap::new(),
            events: sender,
            options: options.clone(),
            ready_queue: ready_queue.clone(),
            is_disconnected: false,
        };
        let (connection, connect_result) = Connection::start(options, handler, ready_queue, retries_first_connect);
        (Self { events, connection }, connect_result)
    }

    /// Waits for the next event. An error is final. It is safe to cancel.
    pub async fn next_event(&mut self) -> Result<WorkerEvent, Error> {
        loop {
            match self.events.recv().await.unwrap_or(Err(Error::Closed)) {
                // Its context messages belong to the previous subject.
                Ok(WorkerEvent::Conversation(conversation)) if conversation.has_subject_changed() => {}
                event => return event,
            }
        }
    }

    /// Waits for the next conversation, and skips other events.
    pub async fn accept(&mut self) -> Result<Conversation, Error> {
        loop {
            if let WorkerEvent::Conversation(conversation) = self.next_event().await? {
                return Ok(conversation);
            }
        }
    }

    /// Drops the socket without a close frame, to simulate a network failure. The worker resumes immediately.
    pub fn cut(&self) {
        self.connection.drop_socket();
    }

    /// Closes the socket. After `--agent-grace`, the gateway reassigns the conversations.
    pub async fn close(self) {
        self.connection.close().await;
    }
}

struct WorkerHandler {
    name: String,
    sessions: HashMap<Box<str>, Arc<SharedSession>>,
    /// It holds one event for each session and two for each outage, so the gateway's limits bound it.
    events: mpsc::UnboundedSender<Result<WorkerEvent, Error>>,
    options: Options,
    ready_queue: Arc<ReadyQueue>,
    is_disconnected: bool,
}

impl WorkerHandler {
    /// Opens the session that `inbound` offers, if it is such an offer.
    fn accept_offer(&mut self, inbound: &InboundFrame<'_>, now: Timestamp) -> Option<Arc<SharedSession>> {
        let (Body::Control(Control::Hello(hello)), Some(Seq(1))) = (&inbound.body, inbound.seq) else { return None };
        let session = SharedSession::new(inbound.session.to_string(), None, &self.options, self.ready_queue.clone());
        session.open(now);
        self.sessions.insert((*inbound.session).into(), session.clone());
        let info = hello.capabilities().conversation.unwrap_or_default();
        _ = self
            .events
            .send(Ok(WorkerEvent::Conversation(Conversation { info, session: Session::new(session.clone()) })));
        Some(session)
    }
}

impl SessionHandler for WorkerHandler {
    const READ_BUFFER_BYTES: usize = 32 << 10;
    const MAY_HAVE_NO_SESSIONS: bool = true;

    fn url(&self, options: &Options) -> Url {
        let mut url = options.socket_url(&["haip", "agent"]);
        url.query_pairs_mut().append_pair("name", &self.name);
        url
    }

    fn sessions(&self) -> impl Iterator<Item = &Arc<SharedSession>> {
        self.sessions.values()
    }

    fn receive(&mut self, inbound: InboundFrame<'_>, now: Timestamp) -> Result<bool, Disconnect> {
        let known = self.sessions.get(&*inbound.session).cloned();
        if let Some(session) = known.or_else(|| self.accept_offer(&inbound, now))
            && let Err(error) = session.receive(inbound, now)
        {
            self.handle_session_error(&session, error, now)?;
        }
        Ok(true)
    }

    fn handle_session_error(
        &mut self,
        session: &Arc<SharedSession>,
        error: SessionError,
        now: Timestamp,
    ) -> Result<(), Disconnect> {
        match error {
            SessionError::Remote(fault) | SessionError::Local(fault)
                if is_session_lost(&fault) || fault.is(ErrorCode::SessionEnded) =>
            {
                self.sessions.remove(session.state.lock().endpoint.session());
                session.stop(Error::Ended(Box::new(fault)));
            }
            SessionError::Remote(fault) => {
                session.on_disconnect(Event::Reconnecting { cause: fault.into(), delay: RESUME_DELAY });
                session.state.lock().resume_at = Some(now + RESUME_DELAY);
            }
            // The gateway still has the session attached, so it would not treat a new `HAI` on this socket as a
            // handshake.
            SessionError::Local(fault) => return Err(Disconnect::from_fault(fault)),
        }
        Ok(())
    }

    fn on_accepted(&mut self) {
        self.is_disconnected = false;
        _ = self.events.send(Ok(WorkerEvent::Connected));
    }

    fn on_disconnect(&mut self, cause: &Error, delay: Duration) {
        self.sessions
            .values()
            .for_each(|session| session.on_disconnect(Event::Reconnecting { cause: cause.clone(), delay }));
        if !std::mem::replace(&mut self.is_disconnected, true) {
            _ = self.events.send(Ok(WorkerEvent::Reconnecting(cause.clone())));
        }
    }

    fn stop(&mut self, error: &Error) {
        self.sessions.drain().for_each(|(_, session)| session.stop(error.clone()));
        _ = self.events.send(Err(error.clone()));
    }
}
