//! One end of a session on one socket: ordering, credit, acknowledgement and replay. It has no I/O and no clock.
//!
//! A [`Link`] decides which frames to accept and which may be sent, but retains no sent data frame. The gateway
//! retains those in a conversation's log. An [`Endpoint`] retains them in memory, which makes it a complete peer.

mod acks;
mod endpoint;
mod handshake;
mod keep_alive;
mod policy;
mod receive_window;
mod reorder;
mod retransmit;
mod send_window;
mod sink;
mod state;

pub use endpoint::{Endpoint, Event, SendId, Transmit, UnackedFrame};
pub use handshake::{HANDSHAKE_TIMEOUT, validate_handshake, validate_resume};
pub use keep_alive::{KeepAlive, KeepAliveAction};
pub use policy::Policy;
pub use sink::FrameSink;
pub use state::Link;
