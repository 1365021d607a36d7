//! The reading half of a session.

use super::shared_session::SharedSession;
use super::{Error, Event, Sender};
use std::sync::Arc;
use std::task::{Context, Poll};

/// One peer's session in a conversation. It dereferences to its [`Sender`].
#[derive(Debug)]
pub struct Session(Sender);

impl Session {
    pub(super) fn new(session: Arc<SharedSession>) -> Self {
        Self(Sender(session))
    }

    /// Waits for the next event. An error is final, and comes after every event that arrived before it.
    ///
    /// It is safe to cancel. While events are unread, flow control stops the gateway from sending more frames.
    pub async fn next_event(&mut self) -> Result<Event, Error> {
        tokio::task::coop::consume_budget().await;
        std::future::poll_fn(|context| self.poll_event(context)).await
    }

    /// [`next_event`](Self::next_event), for a hand-written future or stream.
    pub fn poll_event(&mut self, context: &mut Context<'_>) -> Poll<Result<Event, Error>> {
        let session = &self.0.0;
        let mut state = session.state.lock();
        if let Some((event, frees_credit)) = state.take_event() {
            if frees_credit {
                session.schedule(&mut state);
            }
            return Poll::Ready(Ok(event));
        }
        if let Some(error) = &state.stop_error {
            return Poll::Ready(Err(error.clone()));
        }
        state.event_queue.register_waker(context.waker());
        Poll::Pending
    }

    pub(super) fn has_subject_changed(&self) -> bool {
        self.0.0.state.lock().stop_error == Some(Error::SubjectChanged)
    }

    /// A handle that sends from another task, or while this one waits for events.
    pub fn sender(&self) -> Sender {
        self.0.clone()
    }
}

impl std::ops::Deref for Session {
    type Target = Sender;

    fn deref(&self) -> &Sender {
        &self.0
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let session = &self.0.0;
        let mut state = session.state.lock();
        state.has_reader = false;
        while state.take_event().is_some() {}
        session.schedule(&mut state);
    }
}
