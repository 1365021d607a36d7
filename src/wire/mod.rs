//! HAIP 1 frames as types, and how they are read and written.

mod assembler;
mod channel;
mod chat;
mod control;
mod encoded_frame;
mod envelope;
mod extension;
mod fault;
mod fields;
mod frame;
mod hello;
mod history;
pub mod json;
mod kind;
mod limits;
mod number;
mod parse;
mod run_status;
mod sender;
mod span;
mod write;

pub use assembler::FrameAssembler;
pub use channel::{Channel, ChannelSpec, Channels, PeerRole};
pub use chat::{ChatTurn, MessageImport, is_request_start};
pub use control::Control;
pub use encoded_frame::EncodedFrame;
pub use extension::{Extension, ExtensionSet};
pub use fault::{CloseCode, ErrorCode, Fault};
pub use frame::{Audio, Frame, derive_uuid, new_id};
pub use hello::{AgentInfo, Capabilities, ConversationInfo, Hello, PastMessage, Role};
pub use history::History;
pub use kind::{FrameTypeSet, Kind};
pub use limits::{
    MAX_BINARY_BYTES, MAX_CONTROL_BYTES, MAX_ID_CHARS, MAX_JSON_DEPTH, MAX_PART_BYTES, MAX_TEXT_BYTES, check_depth,
};
pub use number::{Credit, Seq, Timestamp};
pub use parse::{Body, InboundFrame, parse};
pub use run_status::RunStatus;
pub use sender::{FrameSender, SenderRef, SenderRole};
pub use span::Span;
pub use write::{SessionHeader, write_control, write_frame};
