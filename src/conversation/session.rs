//! The state of a session that outlives its connections.

use super::selection::Selection;
use super::sent_log::SentLog;
use crate::format::v2::Cursor;
use crate::format::v2::macros::{message, oneof};
use crate::format::{LookupKey, NodeId, Offset, SessionEpoch, SessionNumber};
use crate::wire::{ExtensionSet, Fault, PeerRole, Seq, Timestamp};

message! {
    /// One peer's resumable membership of a conversation.
    #[derive(Clone, Debug)]
    pub struct Session {
        /// Its number within the conversation.
        1 => pub number: SessionNumber,
        /// Incremented whenever it gains or loses a connection.
        2 => pub epoch: u32,
        /// Its id on the wire.
        3 => pub id: Box<str>,
        /// Its peer's `sub`.
        4 => pub subject: Box<str>,
        /// Its peer's role.
        5 => pub role: PeerRole,
        /// Whether its peer is an agent inside the gateway, which cannot resume.
        6 => pub is_built_in: bool,
        /// Whether it has a connection, and on which node.
        7 => pub connection: ConnectionState,
        /// The hash of the id of the peer's `HAI` with seq 1.
        8 => pub(super) first_hello_hash: u64,
        /// The newest frame received in order.
        9 => pub received: Seq,
        /// The rejected frames whose `ERROR` has not been sent yet.
        10 => pub rejections: Vec<(Seq, Fault)>,
        /// The frames sent.
        11 => pub sent_log: SentLog,
        /// Its read position.
        12 => pub cursor: Cursor,
        /// Its initial read position.
        13 => pub start: Offset,
        /// The end of the log when it was created. It reads earlier entries through `view`.
        14 => pub join_offset: Offset,
        /// Which earlier entries it reads.
        15 => pub view: View,
        /// The extensions that it was granted. A client's never change, since its history depends on them.
        16 => pub extensions: ExtensionSet,
        /// The seq of the newest `HAI` that attached it.
        17 => pub(super) last_hello_seq: Seq,
        /// For a client: the payload of its latest token, as JSON.
        20 => pub(super) claims: Option<Box<str>>,
    }
}

oneof! {
    /// Whether a session has a connection.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum ConnectionState {
        /// It has one on this node.
        1 => Attached(1 => node: NodeId),
        /// It has had none since this time.
        2 => Detached(1 => since: Timestamp),
    }
}

oneof! {
    /// Which entries from before its `join_offset` a session reads.
    #[derive(Clone, Debug)]
    pub enum View {
        /// All of them, unmodified.
        1 => Raw,
        /// This selection, with each message's parts merged.
        2 => Compact(1 => selection: Selection),
        /// For an agent: the messages with these start offsets, and the other entries that no agent was sent.
        3 => Handover(1 => message_starts: Vec<Offset>),
    }
}

impl Session {
    /// Its number and current epoch.
    pub fn session_epoch(&self) -> SessionEpoch {
        SessionEpoch { number: self.number, epoch: self.epoch }
    }

    /// Whether it has a connection.
    pub fn is_attached(&self) -> bool {
        matches!(self.connection, ConnectionState::Attached(_))
    }

    /// Whether it reads the entry at `offset` from compact history, not from the log.
    pub fn reads_history_at(&self, offset: Offset) -> bool {
        offset < self.join_offset && matches!(self.view, View::Compact(_))
    }

    /// Whether it reads the entry at `offset` from compact history that is built in segments.
    pub(super) fn reads_segments_at(&self, offset: Offset) -> bool {
        offset < self.join_offset && matches!(&self.view, View::Compact(selection) if selection.is_segmented)
    }

    pub(super) fn detached_since(&self) -> Option<Timestamp> {
        if let ConnectionState::Detached(since) = self.connection { Some(since) } else { None }
    }

    /// Changes the connection, and fences the previous one.
    pub(super) fn set_connection(&mut self, connection: ConnectionState) {
        self.epoch += 1;
        self.connection = connection;
    }

    /// A built-in agent never resumes, so it has no key. Nor has a client in a conversation that `is_shared`: its token
    /// names the conversation, and must not overwrite the key of the subject's session in another one.
    pub(super) fn lookup_key(&self, is_shared: bool) -> Option<LookupKey> {
        let has_key = if self.role == PeerRole::Client { !is_shared } else { !self.is_built_in };
        has_key.then(|| LookupKey::Session(self.role, self.subject.clone(), self.id.clone()))
    }
}
