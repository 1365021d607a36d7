//! Format 2: tagged fields in the Protocol Buffers wire format.
//!
//! This module has the encoding, and the types of batches and blobs. The components of a snapshot declare their
//! tags with the same macros, in [`conversation`](crate::conversation). `docs/architecture.md` has the rules for
//! changing a stored type.

mod batch;
mod block;
pub(crate) mod codec;
mod command;
mod cursor;
pub(crate) mod macros;
mod scalars;
mod sent;
#[cfg(test)]
mod tests;
mod version;
mod wire_types;

pub use batch::Batch;
pub use block::{Block, Entry, Visibility};
pub use command::{
    Attach, Command, ConversationMetadata, CreateRun, FinishedMessage, Limits, PeerHello, PostMessages, RefusedFrame,
};
pub use cursor::Cursor;
pub(crate) use cursor::DeferredRunEnd;
pub(crate) use sent::{OffsetRange, append_sent_page, merge_ranges};
pub use sent::{SentBatch, SentItem, SentItems, find_sent_page};
pub use version::STATE_MACHINE_VERSION;
pub(crate) use version::check_version;
