//! Format 1, frozen: it is only read, to convert it to format 2.
//!
//! Format 1 is [postcard](https://docs.rs/postcard), which has no tags, so the declaration order in `types` is the
//! format. The batches after a snapshot must have the result that they had when they were written, so `replay` is a
//! minimal copy of that version's state machine. Do not port changes of behaviour or of messages to it.

mod convert;
mod encode;
mod replay;
#[cfg(test)]
mod tests;
mod types;

pub use convert::{ConvertedConversation, convert_blob, convert_conversation};
