//! The commands that nodes append to a conversation's stream.

use super::cursor::Cursor;
use super::macros::{message, oneof};
use super::sent::SentBatch;
use crate::format::{NodeId, Offset, RequestId, SessionEpoch};
use crate::wire::{EncodedFrame, ExtensionSet, History, PeerRole, Seq};
use crate::wire::{Fault, Kind};
use std::time::Duration;

oneof! {
    /// One input of the state machine. Tag 1 is the batch header's.
    #[derive(Debug)]
    #[allow(missing_docs, reason = "each variant's documentation covers its fields")]
    pub enum Command<'a> {
        /// A session's next data frame, with its seq and the size that was charged to its credit.
        2 => Frame {
            1 => session_epoch: SessionEpoch,
            2 => seq: Seq,
            3 => size: u32,
            4 => frame: EncodedFrame<'a>,
        },
        /// A session's receive and read positions, and the frames that it is about to be sent.
        3 => Progress {
            1 => session_epoch: SessionEpoch,
            2 => received: Seq,
            3 => rejections_sent_through: Seq,
            4 => cursor: Cursor,
            5 => sends: SentBatch<'a>,
        },
        /// The limits for later commands. They are in the stream so that a replay does not depend on configuration.
        4 => SetLimits(1 => limits: Limits),
        /// A session is attached to a connection or a built-in agent.
        5 => Attach(1 => request_id: RequestId, 2 => attach: Box<Attach>),
        /// A session has lost its connection.
        6 => Detach(1 => session_epoch: SessionEpoch),
        /// A client's session id now belongs to a new session in another conversation.
        7 => ReplaceSession { 1 => subject: &'a str, 2 => id: &'a str },
        /// A built-in agent has started its response to the message that starts at this offset.
        8 => StartResponse { 1 => session_epoch: SessionEpoch, 2 => message: Offset },
        /// A run is created over REST.
        9 => CreateRun(1 => request_id: RequestId, 2 => request: Box<CreateRun>),
        /// A run is cancelled over REST, by this subject.
        10 => CancelRun(1 => request_id: RequestId, 2 => run_id: &'a str, 3 => subject: &'a str),
        /// The conversation is deleted.
        11 => Erase(1 => request_id: RequestId),
        /// Fires the deadlines that have passed, and removes expired data.
        12 => Tick,
        /// A worker has answered the `HAI` of a session that the gateway opened, and is granted these extensions.
        13 => SetExtensions(1 => session_epoch: SessionEpoch, 2 => extensions: ExtensionSet),
        /// Replaces `Frame` for a client's frame that its node will not store.
        20 => RefuseFrame(1 => refused: Box<RefusedFrame>),
        /// A service posts finished messages.
        40 => PostMessages(1 => request_id: RequestId, 2 => request: Box<PostMessages>),
        /// The reports of the runs that ended up to this offset are in the outbox.
        41 => RemoveRunReports(1 => request_id: RequestId, 2 => through: Offset),
    }
}

message! {
    /// The stored form of [`ConversationLimits`](crate::conversation::ConversationLimits), which documents each field.
    #[derive(Clone, Debug, PartialEq, Eq)]
    #[allow(missing_docs, reason = "`ConversationLimits` documents the fields")]
    pub struct Limits {
        1 => pub session_ttl: Duration,
        2 => pub replay_window: Duration,
        3 => pub agent_grace: Duration,
        4 => pub retention: Duration,
        5 => pub max_size: u64,
        6 => pub max_audio_size: u64,
        7 => pub max_message_size: u64,
        8 => pub max_json_depth: u32,
        9 => pub max_open_messages: u32,
        10 => pub max_runs: u32,
        11 => pub max_sessions: u32,
        /// Whether the end of each run is recorded for a webhook.
        40 => pub reports_runs: bool,
    }
}

impl Limits {
    /// How long the store must keep a [`LookupKey`](crate::format::LookupKey). A conversation renews its keys after
    /// half of this time.
    pub fn lookup_key_ttl(&self) -> Duration {
        self.retention.saturating_add(self.session_ttl).saturating_mul(2)
    }
}

message! {
    /// The properties that are fixed when a conversation is created.
    #[derive(Clone, Debug)]
    pub struct ConversationMetadata {
        /// The name that the client chose.
        1 => pub name: Box<str>,
        /// The `sub` that created it.
        2 => pub subject: Box<str>,
        /// Whether access is granted by a token's `conversation` claim, not by its `sub`.
        3 => pub is_shared: bool,
        /// The name of its agent.
        4 => pub agent: Box<str>,
        /// The seed of its id, and of the ids of the frames that the gateway generates.
        5 => pub seed: u64,
        /// In a command: whether it fails on an existing conversation that has another agent.
        6 => pub is_agent_required: bool,
    }
}

message! {
    /// A session's handshake.
    #[derive(Clone, Debug)]
    pub struct Attach {
        /// The node that has the connection.
        1 => pub node: NodeId,
        /// The peer's role.
        2 => pub role: PeerRole,
        /// The peer's `sub`, or `None` for a built-in agent.
        3 => pub subject: Option<Box<str>>,
        /// The session's id.
        4 => pub id: Box<str>,
        /// The peer's `HAI`, or `None` when the gateway opens the session.
        5 => pub hello: Option<PeerHello>,
        /// For a client: the conversation to create if it is absent, and the history for a new session.
        6 => pub join: Option<(ConversationMetadata, History)>,
    }
}

message! {
    /// What the state machine needs of a peer's `HAI`.
    #[derive(Clone, Debug)]
    pub struct PeerHello {
        /// Its seq.
        1 => pub seq: Seq,
        /// Its id.
        2 => pub id: Box<str>,
        /// Its `last_rx_seq`.
        3 => pub last_rx: Option<Seq>,
        /// The extensions that it requests and the node supports.
        4 => pub extensions: ExtensionSet,
        /// For a client: the payload of its token, as JSON.
        5 => pub claims: Option<Box<str>>,
    }
}

message! {
    /// A REST request to create a run.
    #[derive(Clone, Debug)]
    pub struct CreateRun {
        /// The conversation to create if it is absent.
        1 => pub metadata: ConversationMetadata,
        /// The new run's id.
        2 => pub run_id: Box<str>,
        /// The id of the prompt's message.
        3 => pub message_id: Box<str>,
        /// The prompt.
        4 => pub prompt: Box<str>,
        /// The `Idempotency-Key`.
        5 => pub key: Option<Box<str>>,
        /// The payload of the request's token, as JSON. Its `sub` is the `subject` of `metadata`.
        6 => pub claims: Option<Box<str>>,
    }
}

message! {
    /// What the state machine needs of a data frame that is not stored.
    #[derive(Clone, Debug)]
    pub struct RefusedFrame {
        /// The session that sent it.
        1 => pub session_epoch: SessionEpoch,
        /// Its seq.
        2 => pub seq: Seq,
        /// Its type.
        3 => pub kind: Kind,
        /// The `run_id` of its envelope.
        4 => pub run_id: Option<Box<str>>,
        /// The id of its message, run or tool call.
        5 => pub topic: Box<str>,
        /// The error for its sender.
        6 => pub fault: Fault,
    }
}

message! {
    /// A REST request to append finished messages.
    #[derive(Clone, Debug)]
    pub struct PostMessages {
        /// The conversation to create if it is absent.
        1 => pub metadata: ConversationMetadata,
        /// The messages, in order.
        2 => pub messages: Vec<FinishedMessage>,
    }
}

message! {
    /// One message of [`PostMessages`].
    #[derive(Clone, Debug)]
    pub struct FinishedMessage {
        /// Its id.
        1 => pub id: Box<str>,
        /// Whether its role is `user`, not `assistant`.
        2 => pub is_from_user: bool,
        /// Its text.
        3 => pub text: Box<str>,
    }
}
