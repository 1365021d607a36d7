//! Builds the gateway's `HAI`, which may have to wait until history is loaded and counted.

use super::log_view::LogView;
use crate::conversation::{Conversation, Cursor, DecodeError, Entry, EntrySink, Session, SinkStatus};
use crate::link::Link;
use crate::wire::{
    AgentInfo, Capabilities, Channel, ConversationInfo, Credit, ExtensionSet, Fault, FrameTypeSet, Hello, PastMessage,
    PeerRole, Seq, derive_uuid,
};
use std::ops::Range;

pub(super) struct PendingHandshake {
    /// The `last_rx_seq` of the peer's `HAI`.
    last_rx: Option<Seq>,
    /// A fatal violation since that `HAI`. Its `ERROR` takes a seq in the session, so it must follow the gateway's `HAI`.
    deferred_fault: Option<Fault>,
    is_resume: bool,
    /// Whether the peer has received nothing in this session, and so needs the history or context.
    is_first_connection: bool,
    initial_credit: Option<Credit>,
    history_cursor: Cursor,
    history_frame_count: u64,
}

impl PendingHandshake {
    pub fn new(session: &Session, is_new: bool, last_rx: Option<Seq>, initial_credit: Option<Credit>) -> Self {
        let is_first_connection = session.sent_log.sent() == Seq(0) || last_rx == Some(Seq(0));
        Self {
            last_rx,
            deferred_fault: None,
            is_resume: !is_new || last_rx.is_some(),
            is_first_connection,
            initial_credit,
            history_cursor: Cursor::at(if is_first_connection { session.start } else { session.join_offset }),
            history_frame_count: 0,
        }
    }

    /// The seq of an `ERROR` that rejects this handshake, so that an in-order reader sees it.
    pub fn rejection_seq(&self) -> Seq {
        self.last_rx.unwrap_or_default().next()
    }

    pub fn defer_fault(&mut self, fault: Fault) {
        self.deferred_fault = Some(fault);
    }

    pub fn has_fault(&self) -> bool {
        self.deferred_fault.is_some()
    }

    pub fn take_fault(&mut self) -> Option<Fault> {
        self.deferred_fault.take()
    }

    /// Returns the `HAI`, or `None` until the data that it needs has been loaded.
    pub fn poll_hello(
        &mut self,
        session: &Session,
        link: &Link,
        log: LogView<'_>,
        has_agent: bool,
    ) -> Result<Option<Hello>, DecodeError> {
        let conversation = log.conversation;
        let mut messages = None;
        if session.role == PeerRole::Client {
            let mut counter = FrameCounter { accepted_types: link.accepts(), count: &mut self.history_frame_count };
            conversation.scan((session, &mut self.history_cursor), session.join_offset, &log, &mut counter)?;
            if self.history_cursor.min_offset() < session.join_offset {
                return Ok(None);
            }
        } else if self.is_first_connection {
            let Some(context) = read_agent_context(session, log) else { return Ok(None) };
            messages = Some(context);
        }
        let agent = conversation.metadata().map(|metadata| metadata.agent.to_string()).unwrap_or_default();
        let capabilities = Capabilities {
            binary_frames: true,
            flow_control: self.initial_credit,
            max_concurrent_runs: Some(conversation.limits().max_runs),
            conversation: Some(describe_conversation(conversation, messages)),
            agent: Some(AgentInfo { name: agent, connected: has_agent }),
            history_frames: Some(self.history_frame_count),
            // A worker's `HAI` follows this one, and takes those that it needs.
            extensions: if session.role == PeerRole::Agent { ExtensionSet::SUPPORTED } else { session.extensions },
        };
        Ok(Some(Hello::new(&capabilities, self.is_resume.then(|| link.received()))))
    }
}

/// Returns the past messages for an agent's new session, or `None` until they have been loaded.
pub(super) fn read_agent_context(session: &Session, log: LogView<'_>) -> Option<Vec<PastMessage>> {
    if log.conversation.plan_context_read(session).is_empty() {
        return Some(Vec::new());
    }
    log.context_messages(session.number).map(<[PastMessage]>::to_vec)
}

pub(super) fn describe_conversation(
    conversation: &Conversation,
    messages: Option<Vec<PastMessage>>,
) -> ConversationInfo {
    conversation.metadata().map_or_else(ConversationInfo::default, |metadata| ConversationInfo {
        id: derive_uuid(!metadata.seed, 0).to_string(),
        name: metadata.name.to_string(),
        subject: metadata.subject.to_string(),
        messages,
    })
}

struct FrameCounter<'a> {
    accepted_types: FrameTypeSet,
    count: &'a mut u64,
}

impl EntrySink for FrameCounter<'_> {
    fn accepts(&self) -> FrameTypeSet {
        self.accepted_types
    }

    fn is_open(&mut self, _: Channel) -> bool {
        true
    }

    fn take(&mut self, _: &Entry<'_>) -> SinkStatus {
        *self.count += 1;
        SinkStatus::Accepted
    }

    fn take_slice(&mut self, entry: &Entry<'_>, _: Range<usize>) -> SinkStatus {
        self.take(entry)
    }
}
