//! No client can act as another peer, or leave a conversation stuck.

mod fixture;
mod senders;
mod session_ids;
mod stuck_state;
mod tool_calls;
