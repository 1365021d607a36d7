//! The outputs of the state machine.

use super::session::Session;
use crate::format::{LookupKey, RequestId, SessionEpoch};
use crate::wire::{Fault, Seq, Timestamp};

/// An event that a node may have to handle after it applies a batch.
#[derive(Debug)]
pub enum Effect {
    /// A request has an outcome. Only the node that submitted it handles this.
    RequestCompleted(RequestId, Outcome),
    /// The frame with this seq was rejected.
    FrameRejected(SessionEpoch, Seq, Fault),
    /// A `Progress` command had a stale epoch, so its frames must not be sent.
    Fenced(SessionEpoch),
    /// A session was removed. If there is a fault, its peer must be sent it.
    SessionRemoved(Box<Session>, Option<Fault>),
    /// The store's index must map this key to the conversation.
    IndexLookupKey(LookupKey),
    /// The run with this id has ended with this status: `finished`, `cancelled` or `error`.
    RunEnded(Box<str>, &'static str),
    /// A checkpoint should be saved, so that the store can drop the batches before it.
    CheckpointDue,
    /// The node that appended the batch should copy the run reports to the outbox.
    RunReportsDue,
}

/// The result of a request.
#[derive(Debug)]
pub enum Outcome {
    /// The session is attached.
    Attached {
        /// The session and its new epoch.
        session_epoch: SessionEpoch,
        /// Whether the session was created, as opposed to resumed.
        is_new: bool,
    },
    /// The request was rejected.
    Rejected(Fault),
    /// The run with this id exists, and was accepted at this time.
    RunCreated(Box<str>, Timestamp),
    /// Another run is open.
    Conflict,
    /// Whether the cancellation ended the run.
    Cancelled(bool),
    /// The conversation was erased.
    Erased,
    /// This many of the posted messages were new.
    MessagesStored(usize),
    /// The command, which has no other result, was applied.
    Applied,
    /// The run or conversation does not exist.
    NotFound,
}
