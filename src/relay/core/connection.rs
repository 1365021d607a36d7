//! The core's view of a peer's connection: an encoder and a bounded send queue.

use crate::relay::encoder::Encoder;
use crate::store::Position;
use crate::wire::{Fault, SessionHeader, Timestamp};

/// A handle to one connection's send queue, which the sessions of many conversations may share.
///
/// The core writes to it directly instead of through an action, because that is the path of every frame. No method
/// blocks, performs I/O or calls back into the core.
pub(crate) trait Connection: Clone {
    fn encoder(&self) -> &dyn Encoder;

    fn capacity(&self) -> Capacity;

    /// Whether sessions must wait as if the queue were full.
    fn is_paused(&self) -> bool;

    /// Counts bytes that will be [sent](Self::send) once the store has their record.
    fn reserve(&self, byte_count: usize);

    /// Releases reserved bytes that will never be sent.
    fn unreserve(&self, byte_count: usize);

    /// Queues reserved bytes. They must not be written until the store has flushed `position`.
    fn send(&self, bytes: Vec<u8>, position: Position);

    /// Reports that one more, or one fewer, of the connection's sessions cannot accept frames.
    fn set_stalled(&self, is_stalled: bool);

    /// Reports the memory of the received frames that a session cannot process yet.
    fn set_buffered_input(&self, _byte_count: usize) {}

    /// Prefetches the send queue.
    fn prefetch_queue(&self) {}

    /// Prefetches the task that [`send`](Self::send) will wake.
    fn prefetch_task(&self) {}

    /// Queues bytes that have no record in the store.
    fn send_unrecorded(&self, bytes: Vec<u8>) {
        self.reserve(bytes.len());
        self.send(bytes, Position(0));
    }
}

/// The fill level of a send queue. It holds `limit` bytes and one frame more; later frames stay in the log.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capacity {
    pub limit: usize,
    pub queued_bytes: usize,
}

impl Capacity {
    pub fn allows_data(self, extra_bytes: usize) -> bool {
        self.queued_bytes + extra_bytes < self.limit
    }

    /// A cancel cannot discard audio that is already queued, so less of it may be queued.
    pub fn allows_audio(self, extra_bytes: usize) -> bool {
        self.queued_bytes + extra_bytes < self.limit / 4
    }

    /// Control frames bypass blocked data, but must not accumulate for a peer that never reads.
    pub fn allows_control(self, extra_bytes: usize) -> bool {
        self.queued_bytes + extra_bytes < self.limit * 2
    }
}

/// Encodes an `ERROR` that is in no sent log, because its session never began or cannot continue.
pub(crate) fn encode_unrecorded_error(
    encoder: &dyn Encoder,
    header: SessionHeader<'_>,
    id_seed: u64,
    timestamp: Timestamp,
    fault: Fault,
) -> Vec<u8> {
    let mut bytes = Vec::new();
    encoder.encode_control(&mut bytes, header, id_seed, timestamp, &fault.into());
    bytes
}
