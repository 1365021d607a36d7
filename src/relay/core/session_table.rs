//! The sessions that are attached to a conversation on this node.

use super::action::{Action, STORE_UNAVAILABLE};
use super::connection::Connection;
use super::context::NodeConfig;
use super::frame_writer::corrupt_data_fault;
use super::handshake::PendingHandshake;
use super::local_session::LocalSession;
use super::pending_work::Scope;
use super::remote_session::{RemoteSession, TransmitStep};
use super::replica::SessionContext;
use crate::conversation::{Conversation, Effect, Offset, Session, SessionEpoch};
use crate::link::Link;
use crate::prefetch;
use crate::store::{Position, StoreError};
use crate::wire::{CloseCode, InboundFrame, PeerRole, Seq, Timestamp};
use std::collections::VecDeque;

/// Up to this many sessions, processing them all costs little more than processing one.
const FAN_OUT_THRESHOLD: usize = 8;

pub(super) struct SessionTable<C: Connection> {
    /// Sorted by session epoch.
    remote: Vec<RemoteSession<C>>,
    local: Option<Box<LocalSession>>,
    is_local_wakeup_due: bool,
}

/// A connection whose `Attach` command has succeeded.
pub(super) struct Attached<C> {
    pub connection: C,
    pub session_epoch: SessionEpoch,
    pub is_new: bool,
    /// The peer's `HAI` and its `last_rx_seq`, unless the gateway has opened the session.
    pub hello: Option<(InboundFrame<'static>, Option<Seq>)>,
    /// The position of the batch before the one with the `Attach`.
    pub previous_position: Position,
}

impl<C: Connection> SessionTable<C> {
    pub fn new() -> Self {
        Self { remote: Vec::new(), local: None, is_local_wakeup_due: false }
    }

    pub fn is_empty(&self) -> bool {
        self.remote.is_empty() && self.local.is_none()
    }

    pub fn is_fan_out(&self) -> bool {
        self.remote.len() > FAN_OUT_THRESHOLD
    }

    pub fn remote(&self) -> &[RemoteSession<C>] {
        &self.remote
    }

    fn find_index(&self, session_epoch: SessionEpoch) -> Result<usize, usize> {
        self.remote.binary_search_by_key(&session_epoch, RemoteSession::session_epoch)
    }

    pub fn get_mut(&mut self, session_epoch: SessionEpoch) -> Option<&mut RemoteSession<C>> {
        self.find_index(session_epoch).ok().map(|index| &mut self.remote[index])
    }

    pub fn attach_remote(
        &mut self,
        attached: Attached<C>,
        config: &NodeConfig,
        context: &mut SessionContext<'_>,
    ) -> Action<C> {
        let Attached { connection, session_epoch, is_new, hello, previous_position } = attached;
        let conversation = context.log.conversation;
        let session = conversation.session(session_epoch.number).filter(|session| session.epoch == session_epoch.epoch);
        let (Some(session), Some(metadata)) = (session, conversation.metadata()) else {
            let session_id = hello.as_ref().map_or("", |(hello, _)| &hello.session);
            let reason = "the session was replaced or ended during its handshake";
            return Action::handshake_failed(connection, session_id, CloseCode::Replaced, reason);
        };
        tracing::debug!(session = ?session.id, role = ?session.role, is_new, "session attached");
        let policy = config.link_policy(session.role);
        let link = Link::new(policy.clone(), session.received, session.sent_log.sent(), context.now);
        let last_rx = hello.as_ref().and_then(|(_, last_rx)| *last_rx);
        let handshake = PendingHandshake::new(session, is_new, last_rx, policy.initial_credit());
        let id_seed = metadata.seed.wrapping_add(u64::from(session_epoch.number.0));
        let mut remote = RemoteSession::new(session, connection.clone(), link, handshake, id_seed, previous_position);
        if let Some((hello, _)) = hello {
            remote.handle_frame(hello, context);
        }
        if !self.is_fan_out() {
            self.remote.reserve_exact(1);
        }
        self.remote.insert(self.find_index(session_epoch).unwrap_or_else(|index| index), remote);
        Action::SessionAttached { connection, session_id: session.id.clone(), session_epoch }
    }

    pub fn attach_local(&mut self, session: &Session) {
        self.is_local_wakeup_due |= self.local.replace(Box::new(LocalSession::new(session))).is_some();
    }

    pub fn local(&self) -> Option<&LocalSession> {
        self.local.as_deref()
    }

    pub fn get_local_mut(&mut self, session_epoch: SessionEpoch) -> Option<&mut LocalSession> {
        self.local.as_deref_mut().filter(|local| local.driver().session_epoch() == session_epoch)
    }

    pub fn remove_local(&mut self) -> Option<Box<LocalSession>> {
        self.request_local_wakeup();
        self.local.take()
    }

    pub fn request_local_wakeup(&mut self) {
        self.is_local_wakeup_due |= self.local.is_some();
    }

    pub fn take_local_wakeup(&mut self) -> bool {
        std::mem::take(&mut self.is_local_wakeup_due)
    }

    /// Sends the frames that one of this node's batches has recorded, for the sessions from `first` to `last`.
    pub fn handle_own_batch(
        &mut self,
        (first, last): (SessionEpoch, SessionEpoch),
        effects: &[Effect],
        context: &SessionContext<'_>,
    ) {
        let start = self.remote.partition_point(|remote| remote.session_epoch() < first);
        for remote in self.remote[start..].iter_mut().take_while(|remote| remote.session_epoch() <= last) {
            let session_epoch = remote.session_epoch();
            let mut received = remote.driver().find_session(context.log.conversation).map(|session| session.received);
            for effect in effects {
                match effect {
                    Effect::Fenced(fenced) if *fenced == session_epoch => remote.discard_staged(),
                    Effect::SessionRemoved(session, _) if session.session_epoch() == session_epoch => {
                        received = Some(session.received);
                    }
                    _ => {}
                }
            }
            remote.handle_own_batch(received, context);
        }
    }

    /// Runs a transmit step for the sessions in `scope`, and removes those that have closed.
    pub fn transmit(
        &mut self,
        scope: Scope,
        step: &mut TransmitStep,
        context: &mut SessionContext<'_>,
        actions: &mut VecDeque<Action<C>>,
    ) {
        if self.local().is_some_and(|local| local.driver().find_session(context.log.conversation).is_none()) {
            self.remove_local();
        }
        let range = match scope {
            Scope::All => 0..self.remote.len(),
            Scope::Range(first, last) => {
                let start = self.remote.partition_point(|remote| remote.session_epoch() < first);
                start..self.remote.partition_point(|remote| remote.session_epoch() <= last)
            }
        };
        let transmit_and_check_closed = |remote: &mut RemoteSession<C>| {
            let Some(action) = remote.transmit(step, context) else { return false };
            let is_closed = matches!(action, Action::SessionClosed { .. });
            actions.push_back(action);
            is_closed
        };
        self.remote.extract_if(range, transmit_and_check_closed).for_each(drop);
    }

    /// Whether every connected session's cursor has passed `offset`.
    pub fn have_read_through(&self, offset: Offset) -> bool {
        self.remote.iter().all(|remote| remote.driver().cursor().min_offset() >= offset)
    }

    /// Closes the connected sessions that were waiting for a load, which has failed with `error`.
    pub fn close_waiting_readers(&mut self, error: &StoreError, context: &mut SessionContext<'_>) {
        for remote in self.remote.iter_mut().filter(|remote| remote.driver().is_waiting_for_load()) {
            match error {
                StoreError::Corrupt(_) => remote.close_with_error(corrupt_data_fault(), context),
                _ => remote.close(CloseCode::TryLater, STORE_UNAVAILABLE.into(), context),
            }
        }
    }

    /// Drops every session without involving the store. Corruption must not close a worker's connection, which carries
    /// other conversations, so there it is a fatal error in this session alone.
    pub fn abort(
        &mut self,
        is_corrupt: bool,
        conversation: &Conversation,
        wall_time: Timestamp,
    ) -> impl Iterator<Item = Action<C>> {
        self.remove_local();
        self.remote.drain(..).map(move |remote| {
            let session = conversation.session(remote.session_epoch().number);
            if is_corrupt && remote.role() == PeerRole::Agent {
                let next_seq = session.map_or(Seq(0), |session| session.sent_log.sent()).next();
                remote.abort_with_error(corrupt_data_fault(), next_seq, wall_time)
            } else {
                remote.closed_action(CloseCode::TryLater, STORE_UNAVAILABLE)
            }
        })
    }

    pub fn prefetch_table(&self) {
        prefetch::prefetch_value(&*self.remote);
    }

    pub fn prefetch_sessions(&self) {
        self.remote.iter().take(FAN_OUT_THRESHOLD).for_each(RemoteSession::prefetch);
    }

    /// Prefetches the tasks that will write what `sender` has sent.
    pub fn prefetch_recipients(&self, sender: SessionEpoch) {
        let recipients = self.remote.iter().take(FAN_OUT_THRESHOLD).filter(|remote| remote.session_epoch() != sender);
        recipients.for_each(|remote| remote.connection().prefetch_task());
    }
}
