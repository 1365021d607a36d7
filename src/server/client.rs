//! A client's connection: one session, which its first frame creates or resumes.

use super::auth::Claims;
use super::connection_handler::{Close, ConnectionHandler, build_attach, reject_handshake};
use super::limits::{ConnectionPermit, LimitError, QuotaTracker, SubjectHash, Throttle};
use super::state::ServerState;
use crate::conversation::{Attach, Command, Conversation, LookupKey, PeerHello};
use crate::prefetch;
use crate::relay::{
    ConversationHandle, ConversationRegistry, OutboundQueue, STORE_UNAVAILABLE, SessionEvent, SessionHandle,
    corrupt_data_fault,
};
use crate::store::{Key, StoreError, owner_key};
use crate::wire::{CloseCode, ErrorCode, Fault, History, InboundFrame, PeerRole, Seq, Timestamp, new_id};
use std::ops::ControlFlow;
use std::sync::Arc;
use tokio::time::Instant;

/// A client's URL parameters, and its token's claims.
pub(super) struct JoinRequest {
    pub claims: Claims,
    /// The token's whole payload, as JSON.
    pub token_payload: Box<str>,
    pub conversation: Option<String>,
    pub agent: Option<String>,
    pub history: History,
}

pub(super) struct ClientHandler {
    state: Arc<ServerState>,
    queue: Arc<OutboundQueue>,
    permit: ConnectionPermit,
    throttle: Throttle,
    phase: Phase,
}

enum Phase {
    AwaitingHello {
        request: Box<JoinRequest>,
        deadline: Instant,
    },
    /// Nothing is read until the `HAI` has an outcome. A frame that was parsed together with it waits here.
    Joining(Option<Box<InboundFrame<'static>>>),
    Attached {
        session: SessionHandle,
        session_id: Box<str>,
        has_unflushed_frames: bool,
    },
}

impl ClientHandler {
    pub fn new(
        state: Arc<ServerState>,
        queue: Arc<OutboundQueue>,
        permit: ConnectionPermit,
        request: Box<JoinRequest>,
    ) -> Self {
        let phase = Phase::AwaitingHello { request, deadline: Instant::now() + state.settings.handshake_timeout };
        Self { state, queue, permit, throttle: Throttle::default(), phase }
    }

    fn start_handshake(&mut self, mut request: JoinRequest, frame: InboundFrame<'_>) {
        let claims = Some(std::mem::take(&mut request.token_payload));
        match build_attach(&frame, PeerRole::Client, &request.claims.sub, claims, self.state.registry.store().node_id())
        {
            Ok(attach) => {
                let (state, queue, hello) = (self.state.clone(), self.queue.clone(), frame.into_owned());
                let (session_id, last_rx) = (attach.id.clone(), attach.hello.as_ref().and_then(|hello| hello.last_rx));
                tokio::spawn(async move {
                    match request.join(&state, queue.clone(), attach, hello).await {
                        Ok(()) => {}
                        // No retry could succeed, so 1013 would make the client reconnect forever.
                        Err(StoreError::Corrupt(_)) => {
                            queue.reject_handshake(&session_id, last_rx, corrupt_data_fault())
                        }
                        Err(_) => {
                            _ = queue.notify(SessionEvent::CloseConnection(CloseCode::TryLater, STORE_UNAVAILABLE))
                        }
                    }
                });
            }
            Err(fault) => reject_handshake(&self.queue, &frame, fault),
        }
    }
}

impl ConnectionHandler for ClientHandler {
    fn is_ready(&self) -> bool {
        !matches!(self.phase, Phase::Joining(_)) && self.throttle.is_open()
    }

    fn subject(&self) -> Option<SubjectHash> {
        Some(self.permit.subject())
    }

    fn prefetch(&self) {
        if let Phase::Attached { session, session_id, .. } = &self.phase {
            session.prefetch();
            prefetch::prefetch_value(&**session_id);
        }
    }

    fn handle_frame(&mut self, mut frame: InboundFrame<'_>, now: Timestamp) {
        match &mut self.phase {
            Phase::Attached { session, session_id, has_unflushed_frames } => {
                self.throttle.record_frame(&frame, &self.state.quotas, &self.queue, now);
                if *frame.session != **session_id {
                    frame.reject(Fault::new(ErrorCode::ProtocolViolation, "`session` is not this socket's session"));
                }
                session.receive(frame, now);
                *has_unflushed_frames = true;
            }
            Phase::Joining(pending_frame) => *pending_frame = Some(Box::new(frame.into_owned())),
            Phase::AwaitingHello { .. } => {
                if let Phase::AwaitingHello { request, .. } = std::mem::replace(&mut self.phase, Phase::Joining(None)) {
                    self.start_handshake(*request, frame);
                }
            }
        }
    }

    fn flush_received(&mut self, now: Timestamp) {
        if let Phase::Attached { session, has_unflushed_frames: has_unflushed_frames @ true, .. } = &mut self.phase {
            *has_unflushed_frames = false;
            session.flush_received(now);
            self.throttle.finish_read_batch(&self.queue, now);
        }
    }

    fn handle_slow_input(&mut self, now: Timestamp) {
        if let Phase::Attached { session, .. } = &self.phase {
            session.record_slow_input(now);
        }
    }

    fn handle_event(&mut self, event: SessionEvent, now: Timestamp) -> ControlFlow<Close> {
        match event {
            SessionEvent::Attached { session_id, session } => {
                self.permit.attach(&session_id);
                let attached = Phase::Attached { session, session_id, has_unflushed_frames: false };
                if let Phase::Joining(Some(frame)) = std::mem::replace(&mut self.phase, attached) {
                    self.handle_frame(*frame, now);
                }
                ControlFlow::Continue(())
            }
            SessionEvent::Closed(session) => ControlFlow::Break(Close::new(session.code, session.reason)),
            SessionEvent::CloseConnection(code, reason) => ControlFlow::Break(Close::new(code, reason)),
        }
    }

    fn handshake_deadline(&self) -> Option<Instant> {
        if let Phase::AwaitingHello { deadline, .. } = self.phase { Some(deadline) } else { None }
    }

    fn handle_handshake_timeout(&mut self) {
        self.phase = Phase::Joining(None);
        let timeout = humantime::format_duration(self.state.settings.handshake_timeout);
        let fault = Fault::new(ErrorCode::ProtocolViolation, format!("no HAI came within {timeout}"));
        self.queue.reject_handshake(&new_id(), None, fault);
    }

    fn handle_closed(&mut self, now: Timestamp) {
        if let Phase::Attached { session, session_id, .. } = &self.phase {
            self.permit.detach(session_id);
            session.disconnect(now);
        }
    }
}

impl JoinRequest {
    async fn join(
        self,
        ServerState { registry, quotas, settings, .. }: &ServerState,
        queue: Arc<OutboundQueue>,
        mut attach: Attach,
        hello: InboundFrame<'static>,
    ) -> Result<(), StoreError> {
        let name = self.conversation.as_deref().unwrap_or(&attach.id);
        let key = self.claims.conversation_key(name);
        let key =
            key.ok_or_else(|| StoreError::InvalidConfig(format!("the token cannot access conversation {name:?}")))?;
        let agent = self.agent.as_deref().unwrap_or(&settings.default_agent);
        attach.join = Some((self.claims.metadata(name, agent), self.history.clone()));
        let is_new = matches!(attach.hello, Some(PeerHello { seq: Seq(1), last_rx: None, .. }));
        let is_deleted = |state: &Conversation| state.has_tombstone(&self.claims.sub, &attach.id);
        let conversation = match self.find_session_conversation(registry, key, &attach.id, is_new).await? {
            Some(deleted) if !is_new && deleted.with_state(is_deleted) => {
                // The requested conversation may be another one, so its metadata must not create this one.
                attach.join = None;
                deleted
            }
            Some(current) if !is_new => {
                let check_agent =
                    |state: &Conversation| state.metadata().map(|data| self.claims.check_agent(&data.agent));
                if let Some(Err(error)) = current.with_state(check_agent) {
                    reject_handshake(&queue, &hello, Fault::new(ErrorCode::Unauthorized, error.to_string()));
                    return Ok(());
                }
                current
            }
            current => {
                let current = current.filter(|current| !current.with_state(is_deleted));
                let requested = registry.open(key).await?;
                let metadata = requested.with_state(|state| {
                    self.claims.resolve_metadata(name, self.agent.as_deref(), &settings.default_agent, state.metadata())
                });
                match metadata {
                    Ok(metadata) => attach.join = Some((metadata, self.history.clone())),
                    Err(error) => {
                        reject_handshake(&queue, &hello, Fault::new(ErrorCode::Unauthorized, error.to_string()));
                        return Ok(());
                    }
                }
                let may_create = is_new || matches!(attach.hello, Some(PeerHello { last_rx: Some(Seq(0)), .. }));
                if may_create && let Err(error) = self.check_quotas(quotas, &requested, name, current.is_some()) {
                    reject_handshake(&queue, &hello, Fault::new(ErrorCode::LimitExceeded, error.to_string()));
                    return Ok(());
                }
                if let Some(previous) = current.filter(|current| is_new && current.key() != key) {
                    previous.submit_command(&Command::ReplaceSession { subject: &self.claims.sub, id: &attach.id });
                }
                requested
            }
        };
        let existing_owner = conversation.with_state(|state| state.metadata().map(owner_key));
        if let Some(owner) = existing_owner.or_else(|| attach.join.as_ref().map(|(metadata, _)| owner_key(metadata)))
            && let Err(error) = conversation.read_storage_status(owner).await?.check_handshake(existing_owner.is_some())
        {
            reject_handshake(&queue, &hello, error.into());
            return Ok(());
        }
        conversation.attach_session(queue, attach, hello);
        Ok(())
    }

    fn check_quotas(
        &self,
        quotas: &QuotaTracker,
        conversation: &ConversationHandle,
        name: &str,
        replaces_session: bool,
    ) -> Result<(), LimitError> {
        if !replaces_session {
            quotas.check_session_limit(&self.claims.sub)?;
        }
        quotas.open_conversation(&self.claims.sub, name, conversation.with_state(Conversation::exists))
    }

    /// Opens the conversation that has the session `session_id` or its tombstone. It need not be the requested one,
    /// but the token can always access it.
    async fn find_session_conversation(
        &self,
        registry: &ConversationRegistry,
        requested_key: Key,
        session_id: &str,
        is_new: bool,
    ) -> Result<Option<ConversationHandle>, StoreError> {
        let subject = self.claims.sub.as_str();
        let has_session = |conversation: &ConversationHandle| {
            conversation.with_state(|state| state.find_session(PeerRole::Client, subject, session_id).is_some())
        };
        if let Some(conversation) = registry.open_if_live(requested_key).await?.filter(has_session) {
            return Ok(Some(conversation));
        }
        let is_match = |conversation: &ConversationHandle| {
            has_session(conversation) || conversation.with_state(|state| state.has_tombstone(subject, session_id))
        };
        // A token with a `conversation` claim can access only the requested one, whose sessions are not indexed.
        if self.claims.conversation.is_none() {
            let lookup_key = LookupKey::Session(PeerRole::Client, subject.into(), session_id.into());
            let is_accessible = |state: &Conversation| state.metadata().is_none_or(|data| self.claims.can_access(data));
            let indexed = registry.find(&lookup_key).await?;
            let indexed =
                indexed.filter(|conversation| is_match(conversation) && conversation.with_state(is_accessible));
            if indexed.is_some() || is_new {
                return Ok(indexed);
            }
        }
        // In a cluster, a late write for a reused id can leave the index at the previous conversation.
        Ok(Some(registry.open_latest(requested_key).await?).filter(is_match))
    }
}
