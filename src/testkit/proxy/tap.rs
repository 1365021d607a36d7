//! The interface between a proxy and the code that inspects its frames.

use crate::testkit::{Direction, Parcel};
use std::time::Duration;

/// Inspects or modifies the frames that cross a proxy, and selects their faults.
pub trait Tap: Send + Sync + 'static {
    /// The tap's state for one socket.
    type Socket: Default + Send;

    /// Returns the verdict for one frame. It must not block.
    fn frame(&self, socket: &mut Self::Socket, direction: Direction, parcel: &mut Parcel) -> Verdict;
}

/// What happens to a frame. The default forwards it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Verdict {
    /// It is dropped.
    pub drop: bool,
    /// It arrives twice.
    pub duplicate: bool,
    /// It arrives after the next frame of its session, if one comes within 100 ms.
    pub reorder: bool,
    /// It arrives this much later. Frames behind it do not overtake it.
    pub delay: Duration,
    /// It is dropped, and both connections end with no close frame.
    pub cut: bool,
    /// How long reading stops in each direction: up, then down. The stall also delays this frame.
    pub stall: [Duration; 2],
}
