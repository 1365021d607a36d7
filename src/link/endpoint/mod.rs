//! A complete peer of one session, with no I/O: a [`Link`](super::Link) and the frames that it may retransmit.

mod buffers;
mod output;
mod send_queue;
mod state;

pub use output::{Event, Transmit, UnackedFrame};
pub use send_queue::SendId;
pub use state::Endpoint;
