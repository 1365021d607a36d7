//! The commands whose outcome someone on this node is waiting for.

use super::action::{Action, STORE_UNAVAILABLE};
use super::connection::{Connection, encode_unrecorded_error};
use super::context::Context;
use super::frame_writer::corrupt_data_fault;
use super::replica::Replica;
use super::session_table::{Attached, SessionTable};
use crate::conversation::{Outcome, RequestId};
use crate::store::Position;
use crate::wire::{CloseCode, ErrorCode, Fault, InboundFrame, PeerRole, Seq, SessionHeader, Timestamp, json};

/// Who receives the outcome of a command.
pub(super) enum Requester<C> {
    /// A peer that has sent its `HAI`.
    Peer(Box<JoiningPeer<C>>),
    /// A worker that the conversation is being dispatched to.
    Worker(C),
    BuiltInAgent,
    /// The driver, through a `Respond` action.
    Driver,
}

pub(super) struct JoiningPeer<C> {
    pub connection: C,
    pub role: PeerRole,
    pub hello: InboundFrame<'static>,
    pub last_rx: Option<Seq>,
}

pub(super) struct Completion {
    pub request_id: RequestId,
    pub outcome: Outcome,
    /// The position of the batch before the one with the request's command.
    pub previous_position: Position,
}

pub(super) struct PendingRequests<C>(Vec<(RequestId, Requester<C>)>);

impl<C: Connection> PendingRequests<C> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn insert(&mut self, request_id: RequestId, requester: Requester<C>) {
        self.0.push((request_id, requester));
    }

    /// Returns `None` for another node's request.
    pub fn remove(&mut self, request_id: RequestId) -> Option<Requester<C>> {
        let index = self.0.iter().position(|(id, _)| *id == request_id)?;
        let (_, requester) = self.0.remove(index);
        self.0.shrink_to_fit();
        Some(requester)
    }

    /// Drops every request, and fails the handshakes among them.
    pub fn abort(&mut self, is_corrupt: bool, wall_time: Timestamp) -> impl Iterator<Item = Action<C>> {
        self.0.drain(..).filter_map(move |(request_id, requester)| match requester {
            Requester::Peer(peer) => Some(peer.abort(is_corrupt, request_id, wall_time)),
            _ => None,
        })
    }
}

impl<C: Connection> Requester<C> {
    /// Delivers the outcome. A successful `Attach` adds its session to `sessions`.
    pub fn complete(
        self,
        Completion { request_id, outcome, previous_position }: Completion,
        sessions: &mut SessionTable<C>,
        replica: &mut Replica,
        context: Context<'_>,
    ) -> Option<Action<C>> {
        let resumes = &context.config.metrics.resumes;
        let mut attach = |connection, session_epoch, is_new, hello| {
            let attached = Attached { connection, session_epoch, is_new, hello, previous_position };
            sessions.attach_remote(attached, context.config, &mut replica.session_context(context))
        };
        Some(match (self, outcome) {
            (Self::Driver, outcome) => Action::Respond(request_id, Box::new(outcome)),
            (Self::Peer(peer), Outcome::Attached { session_epoch, is_new }) => {
                if !is_new {
                    resumes.with_label_values(&["resumed"]).inc();
                }
                attach(peer.connection, session_epoch, is_new, Some((peer.hello, peer.last_rx)))
            }
            (Self::Peer(peer), Outcome::Rejected(fault)) => {
                if fault.is(ErrorCode::ResumeFailed) {
                    resumes.with_label_values(&["failed"]).inc();
                }
                peer.reject(fault, request_id, context.wall_time)
            }
            (Self::Worker(connection), Outcome::Attached { session_epoch, .. }) => {
                attach(connection, session_epoch, true, None)
            }
            (Self::BuiltInAgent, Outcome::Attached { session_epoch, .. }) => {
                sessions.attach_local(replica.conversation().session(session_epoch.number)?);
                Action::StartLocalAgent(session_epoch)
            }
            _ => return None,
        })
    }
}

impl<C: Connection> JoiningPeer<C> {
    /// Rejects the handshake. The error belongs to no session, but its seq lets an in-order reader see it.
    fn reject(self, fault: Fault, request_id: RequestId, wall_time: Timestamp) -> Action<C> {
        let (session, seq) = (json::escape(&self.hello.session), self.last_rx.unwrap_or_default().next());
        let header = SessionHeader { session: &session, seq, ack: Seq(0) };
        let (reason, fault) = (fault.code.clone(), fault.with_related_id(&self.hello.id));
        let bytes = encode_unrecorded_error(self.connection.encoder(), header, request_id.0, wall_time, fault);
        self.connection.send_unrecorded(bytes);
        Action::handshake_failed(self.connection, &self.hello.session, CloseCode::Refused, &reason)
    }

    /// Fails the handshake because the conversation is unusable. Corruption must not close a worker's connection,
    /// which carries other conversations.
    fn abort(self, is_corrupt: bool, request_id: RequestId, wall_time: Timestamp) -> Action<C> {
        if is_corrupt && self.role == PeerRole::Agent {
            return self.reject(corrupt_data_fault(), request_id, wall_time);
        }
        Action::handshake_failed(self.connection, &self.hello.session, CloseCode::TryLater, STORE_UNAVAILABLE)
    }
}
