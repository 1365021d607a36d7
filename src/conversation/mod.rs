//! The state machine of a conversation. It is deterministic, with no I/O and no clock.
//!
//! Nodes never change a [`Conversation`] directly. They append [`Command`]s to its stream in the store, and every
//! node that subscribes to the stream [applies](Conversation::apply) them in the same order and reaches the same
//! state. That resolves every race: the first command wins, and one from a session's old epoch has no effect.
//!
//! `state` composes the components, each of which maintains its own fields. `transitions` has the commands, which
//! span components. `scan`, `delivery` and [`history`] only read.

mod agent;
mod backlog;
mod bounded;
mod compaction;
mod delivery;
mod effect;
pub mod history;
mod id_hash;
mod legacy_subjects;
mod limits;
mod log;
mod messages;
mod pending_prompts;
mod preview;
mod run_reports;
mod runs;
mod scan;
mod selection;
mod sent_log;
mod session;
mod sessions;
mod state;
mod summary;
mod superseded;
#[cfg(test)]
mod tests;
mod text_slice;
mod tombstones;
mod tool_calls;
pub mod transcript;
mod transitions;
mod turns;
mod writers;

pub use crate::format::v2::RefusedFrame;
pub use crate::format::v2::{
    Attach, Batch, Block, Command, ConversationMetadata, CreateRun, Cursor, Entry, FinishedMessage, Limits, PeerHello,
    PostMessages, SentBatch, SentItem, SentItems, Visibility, find_sent_page,
};
pub use crate::format::{BlobId, DecodeError, LookupKey, NodeId, Offset, RequestId, SessionEpoch, SessionNumber};
pub use effect::{Effect, Outcome};
pub use limits::ConversationLimits;
pub use log::{BlockInfo, Log, PendingBlobWrites};
pub use run_reports::RunReport;
pub use runs::Run;
pub use scan::{BlockSource, EntrySink, SinkStatus};
pub use sent_log::{PageLocation, SentLog};
pub use session::{ConnectionState, Session, View};
pub use state::Conversation;
pub use summary::Listing;
pub use text_slice::slice_entry;
pub use turns::{StoredRequest, StoredTurns};
