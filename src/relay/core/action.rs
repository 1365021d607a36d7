//! What the core asks its driver to do.

use super::read_cache::CacheKey;
use crate::conversation::{LookupKey, NodeId, Outcome, RequestId, SessionEpoch};
use crate::store::{Checkpoint, ConversationSummary, Key, Position};
use crate::wire::{CloseCode, Timestamp};

/// The close reason of a session or connection that is ended because the store has failed.
pub(crate) const STORE_UNAVAILABLE: &str = "the store is unavailable";

/// An output of the core. Where a variant names a `handle_*` method, the driver reports the result to that method.
pub(crate) enum Action<C> {
    /// Append this batch to the conversation's stream. If the store assigns its position at once, call
    /// `handle_appended` before polling again. Otherwise it returns through `handle_batches`.
    Append(Vec<u8>),
    /// Make the stream durable up to this position without delay, then call `handle_sync_finished`.
    Sync(Position),
    /// Save this checkpoint, then call `handle_checkpoint_result`.
    SaveCheckpoint(Box<Checkpoint>),
    /// Store this summary, or with `None` remove it, then call `handle_summary_result`.
    PutSummary { owner: Key, summary: Option<Box<ConversationSummary>> },
    /// Copy the conversation's run reports to the outbox, then submit `RemoveRunReports`.
    CollectRunReports,
    /// Read the blobs that a `LoadPlan` names for this key, then call `handle_load_result`.
    Load(CacheKey),
    /// Make the conversation findable by `lookup_key`.
    PutIndexEntry { lookup_key: LookupKey, expires_at: Timestamp },
    /// Call `handle_node_loss` if this node is no longer running.
    CheckNode(NodeId),
    /// Select an agent, and call `handle_agent_selection` before polling again. Unless `allows_remote`, a worker on
    /// this node is selected even if another node has a less loaded one.
    SelectAgent { allows_remote: bool },
    /// Run the conversation's built-in agent, with `read_local_input` and `handle_local_output`.
    StartLocalAgent(SessionEpoch),
    /// The built-in agent has input to read, or has been detached.
    WakeLocalAgent,
    /// The conversation may have changed, so the holders of handles should check their conditions again.
    WakeHandles,
    /// The request from `submit_request` has this outcome.
    Respond(RequestId, Box<Outcome>),
    /// Route the frames of `session_id` on `connection` to `handle_frame`. If the connection has closed, call
    /// `handle_disconnect`.
    SessionAttached { connection: C, session_id: Box<str>, session_epoch: SessionEpoch },
    /// A session has left `connection`. Its last frames are already in the connection's send queue.
    SessionClosed { connection: C, session: Box<ClosedSession> },
    /// Call `handle_writable` once `connection` has capacity.
    WaitForCapacity { connection: C, session_epoch: SessionEpoch },
    /// The session has expensive output: a replay, or its share of a fan-out. Call `handle_scheduled` when the node
    /// has time for it.
    Schedule { session_epoch: SessionEpoch, is_replay: bool },
    /// The conversation is idle and saved. Close it in the store, to be due at `due`, and drop this core.
    Close { due: Option<Timestamp> },
    /// This node's copy is no longer usable. Drop this core, after quarantining the conversation if `is_corrupt`.
    Abort { is_corrupt: bool },
}

/// Why a session has left its connection.
#[derive(Debug)]
pub(crate) struct ClosedSession {
    pub session_id: Box<str>,
    /// `None` if the handshake was rejected.
    pub session_epoch: Option<SessionEpoch>,
    pub code: CloseCode,
    pub reason: String,
}

impl<C> Action<C> {
    pub(super) fn handshake_failed(connection: C, session_id: &str, code: CloseCode, reason: &str) -> Self {
        let session = ClosedSession { session_id: session_id.into(), session_epoch: None, code, reason: reason.into() };
        Self::SessionClosed { connection, session: Box::new(session) }
    }
}
