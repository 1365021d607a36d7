//! A chat or voice client: one session at a time, in one conversation.

use super::connection::{ConnectResult, Connection};
use super::handler::{Disconnect, SessionHandler};
use super::rejoin::RejoinState;
use super::shared_session::{ReadyQueue, SessionError, SharedSession, is_session_lost};
use super::{Error, Event, Join, Options, Session};
use crate::wire::{InboundFrame, Timestamp, new_id};
use std::sync::Arc;
use std::time::Duration;
use url::Url;

/// A client in a conversation. It dereferences to its [`Session`], and so to its [`Sender`](super::Sender).
///
/// It resumes after a lost socket, and rejoins from history after a lost session. Dropping it closes it.
pub struct Client {
    session: Session,
    connection: Connection,
}

impl Client {
    /// Joins a conversation. It fails if the gateway cannot be reached now, or refuses.
    pub async fn connect(options: Options, join: Join) -> Result<Self, Error> {
        let (client, connect_result) = Self::new(options, join, false);
        connect_result.await.unwrap_or(Err(Error::Closed)).map(|()| client)
    }

    /// As [`connect`](Self::connect), but returns immediately and retries. It needs a tokio runtime.
    pub fn start(options: Options, join: Join) -> Self {
        Self::new(options, join, true).0
    }

    fn new(options: Options, join: Join, retries_first_connect: bool) -> (Self, ConnectResult) {
        let ready_queue = Arc::new(ReadyQueue::default());
        let session = SharedSession::new(new_id(), Some(RejoinState::new(join)), &options, ready_queue.clone());
        let (connection, connect_result) =
            Connection::start(options, ClientHandler(session.clone()), ready_queue, retries_first_connect);
        (Self { session: Session::new(session), connection }, connect_result)
    }

    /// Drops the socket without a close frame, to simulate a network failure. The client resumes immediately.
    pub fn cut(&self) {
        self.connection.drop_socket();
    }

    /// Closes the socket. Unacknowledged frames fail, so [`flush`](super::Sender::flush) first. Open runs continue.
    pub async fn close(self) {
        self.connection.close().await;
    }
}

impl std::ops::Deref for Client {
    type Target = Session;

    fn deref(&self) -> &Session {
        &self.session
    }
}

impl std::ops::DerefMut for Client {
    fn deref_mut(&mut self) -> &mut Session {
        &mut self.session
    }
}

struct ClientHandler(Arc<SharedSession>);

impl SessionHandler for ClientHandler {
    const READ_BUFFER_BYTES: usize = 4 << 10;
    const MAY_HAVE_NO_SESSIONS: bool = false;

    fn url(&self, options: &Options) -> Url {
        let join =
            self.0.state.lock().rejoin_state.as_ref().map(|rejoin_state| rejoin_state.join.clone()).unwrap_or_default();
        let history = join.history.to_string();
        let pairs = [("conversation", join.conversation), ("agent", join.agent), ("history", Some(history))];
        let mut url = options.socket_url(&["haip", "websocket"]);
        url.query_pairs_mut().extend_pairs(pairs.into_iter().filter_map(|(name, value)| Some((name, value?))));
        url
    }

    fn sessions(&self) -> impl Iterator<Item = &Arc<SharedSession>> {
        std::iter::once(&self.0)
    }

    fn receive(&mut self, inbound: InboundFrame<'_>, now: Timestamp) -> Result<bool, Disconnect> {
        self.0
            .receive(inbound, now)
            .or_else(|error| self.handle_session_error(&self.0.clone(), error, now).map(|()| false))
    }

    fn handle_session_error(
        &mut self,
        session: &Arc<SharedSession>,
        error: SessionError,
        _: Timestamp,
    ) -> Result<(), Disconnect> {
        let (SessionError::Remote(fault) | SessionError::Local(fault)) = error;
        Err(if is_session_lost(&fault) {
            if session.state.lock().rejoin() {
                Disconnect::RetryImmediately(fault.into())
            } else {
                Disconnect::RetryKeepBackoff(fault.into())
            }
        } else {
            Disconnect::from_fault(fault)
        })
    }

    fn on_disconnect(&mut self, cause: &Error, delay: Duration) {
        self.0.on_disconnect(Event::Reconnecting { cause: cause.clone(), delay });
    }

    fn stop(&mut self, error: &Error) {
        self.0.stop(error.clone());
    }
}
