//! A session's events, and the queue that holds them until the application reads them.

use super::Error;
use super::message_senders::MessageSenders;
use super::surrogates::SurrogateJoiner;
use crate::wire::{Capabilities, Credit, Fault, Frame, Kind, RunStatus, json};
use std::borrow::Cow;
use std::collections::VecDeque;
use std::task::Waker;
use std::time::Duration;

/// Errors cost no credit, so beyond this many unread events they are reported only through receipts.
const MAX_UNREAD_FOR_ERRORS: usize = 1 << 16;

/// Something that happened in a session.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// A frame from the agent or from a client. Each comes once, in order.
    Frame(Received),
    /// The gateway has answered on a new socket.
    Connected(Box<Capabilities>),
    /// The socket was lost, or could not be opened. Sends wait meanwhile.
    Reconnecting {
        /// What went wrong.
        cause: Error,
        /// The delay before the next attempt.
        delay: Duration,
    },
    /// A client has all of its history. What follows is live.
    Joined {
        /// Whether a session was lost before this one, along with any audio in flight.
        is_rejoin: bool,
    },
    /// After a lost session, the gateway no longer has all that this client missed. An open run may never end.
    HistoryLost,
    /// A non-fatal `ERROR` from the gateway, such as a rejected frame, or `TOO_LARGE` for a send over its limit.
    Error(Fault),
}

/// A frame that has arrived. It dereferences to the raw [`Frame`].
#[derive(Clone, Debug)]
pub struct Received {
    /// The frame as received. After a rejoin, text that was already delivered is removed from it.
    pub frame: Frame<'static>,
    /// Whether it is from before this session joined, or is a `TOOL_CALL` that is assigned to another session. If this
    /// session takes that call over, it arrives again without this flag.
    pub is_history: bool,
    joined_text: Option<Box<str>>,
}

impl Received {
    /// The text that this frame adds to its message, if any. A surrogate pair that was split between two frames is
    /// returned with the second.
    pub fn text(&self) -> Cow<'_, str> {
        json::unescape(self.joined_text.as_deref().unwrap_or(self.frame.escaped_text()))
    }

    /// Whether the frame belongs to this run.
    pub fn is_in(&self, run_id: &str) -> bool {
        self.frame.run_id.as_deref() == Some(run_id)
    }

    /// If the frame ends a run: its status, such as `OK` or `CANCELLED`, or its error.
    pub fn ending(&self) -> Option<Result<String, Fault>> {
        let status = RunStatus::from_frame(&self.frame)?;
        Some(if self.kind == Kind::RunError {
            Err(Fault::from_payload(self.payload()))
        } else {
            Ok(status.as_str().into())
        })
    }
}

impl std::ops::Deref for Received {
    type Target = Frame<'static>;

    fn deref(&self) -> &Self::Target {
        &self.frame
    }
}

/// Events that the application has not read, each with the credit that reading it releases.
#[derive(Default)]
pub(super) struct EventQueue {
    events: VecDeque<(Event, Credit)>,
    reader: Option<Waker>,
    surrogate_joiner: SurrogateJoiner,
    message_senders: MessageSenders,
}

impl EventQueue {
    pub fn push_event(&mut self, event: Event) {
        match (&event, self.events.back()) {
            (Event::Reconnecting { .. }, Some((Event::Reconnecting { .. }, _))) => drop(self.events.pop_back()),
            (Event::Error(_), _) if self.events.len() >= MAX_UNREAD_FOR_ERRORS => return,
            _ => {}
        }
        self.events.push_back((event, Credit::default()));
        self.wake();
    }

    pub fn deliver(&mut self, mut frame: Frame<'static>, is_history: bool, cost: Credit) {
        self.message_senders.fill_sender(&mut frame);
        let join_text =
            || self.surrogate_joiner.join_text(|| frame.topic(), frame.escaped_text(), frame.kind == Kind::MessageEnd);
        let joined_text = frame.kind.is_message().then(join_text).flatten();
        self.events.push_back((Event::Frame(Received { frame, is_history, joined_text }), cost));
        self.wake();
    }

    pub fn clear(&mut self) {
        (self.events, self.surrogate_joiner, self.message_senders) = Default::default();
    }

    pub fn take(&mut self) -> Option<(Event, Credit)> {
        self.events.pop_front()
    }

    /// Call this when the session that charged these costs is lost.
    pub fn clear_costs(&mut self) {
        self.events.iter_mut().for_each(|(_, cost)| *cost = Credit::default());
    }

    pub fn register_waker(&mut self, reader: &Waker) {
        self.reader = Some(reader.clone());
    }

    pub fn wake(&mut self) {
        self.reader.take().into_iter().for_each(Waker::wake);
    }
}
