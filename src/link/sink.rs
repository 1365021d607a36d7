//! The owner's side of a link's input.

use crate::wire::{Channel, Credit, Fault, Frame, Seq};

/// The callbacks that a [`Link`](super::Link) needs from its owner while it receives frames.
pub trait FrameSink {
    /// How much of what was delivered on `channel` has not been consumed yet.
    fn unconsumed(&self, channel: Channel) -> Credit;
    /// The oldest sent frame that can be retransmitted.
    fn oldest_retained(&self) -> Seq;
    /// Receives the next data frame, exactly once and in order.
    fn deliver(&mut self, seq: Seq, frame: Frame<'_>, cost: Credit);
    /// Receives an `ERROR` from the peer.
    fn handle_error(&mut self, fault: Fault);
    /// Receives the gateway's `HISTORY_END`, in order with the data frames.
    fn handle_history_end(&mut self) {}
}
