//! The commands that this node has proposed, from the batch being filled until the store returns it in order.

use crate::conversation::{Batch, Command, RequestId, SessionEpoch};
use crate::relay::buffer_pool;
use crate::wire::Timestamp;

/// Counts one core's batches from 1, in the order in which the store receives them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct BatchNumber(u64);

pub(super) struct PendingBatches {
    /// Marks this core's batches in the stream.
    origin: u32,
    last_request_id: u64,
    open_batch: Vec<u8>,
    appended: BatchNumber,
    applied: BatchNumber,
    unapplied_bytes: usize,
    /// The lowest and highest session that waits for a batch, so that applying one does not visit every session.
    waiting_range: Option<(SessionEpoch, SessionEpoch)>,
}

impl PendingBatches {
    pub fn new(seed: u64) -> Self {
        Self {
            origin: (seed >> 32) as u32,
            last_request_id: seed,
            open_batch: Vec::new(),
            appended: BatchNumber(0),
            applied: BatchNumber(0),
            unapplied_bytes: 0,
            waiting_range: None,
        }
    }

    pub fn is_own(&self, batch: &Batch<'_>) -> bool {
        batch.origin == self.origin
    }

    /// Returns an id that no other core uses, given a random seed.
    pub fn allocate_request_id(&mut self) -> RequestId {
        self.last_request_id = self.last_request_id.wrapping_add(1);
        RequestId(self.last_request_id)
    }

    pub fn push(&mut self, now: Timestamp, command: &Command<'_>) {
        if self.open_batch.capacity() == 0 {
            self.open_batch = buffer_pool::take();
        }
        Batch::push(&mut self.open_batch, self.origin, now, command);
    }

    /// Records that a session waits for the [newest](Self::newest) batch.
    pub fn add_waiter(&mut self, session_epoch: SessionEpoch) {
        let (first, last) = self.waiting_range.unwrap_or((session_epoch, session_epoch));
        self.waiting_range = Some((first.min(session_epoch), last.max(session_epoch)));
    }

    pub fn waiting_range(&self) -> Option<(SessionEpoch, SessionEpoch)> {
        self.waiting_range
    }

    /// The batch that has the newest command.
    pub fn newest(&self) -> BatchNumber {
        BatchNumber(self.appended.0 + u64::from(!self.open_batch.is_empty()))
    }

    pub fn is_applied(&self, batch: BatchNumber) -> bool {
        batch <= self.applied
    }

    /// Whether every proposed command has been applied.
    pub fn is_empty(&self) -> bool {
        self.is_applied(self.newest())
    }

    pub fn unapplied_bytes(&self) -> usize {
        self.unapplied_bytes
    }

    /// Closes the open batch, which the caller must append.
    pub fn take_batch(&mut self) -> Option<Vec<u8>> {
        (!self.open_batch.is_empty()).then(|| {
            self.appended.0 += 1;
            self.unapplied_bytes += self.open_batch.len();
            std::mem::take(&mut self.open_batch)
        })
    }

    /// Counts the oldest pending batch as applied. Returns the range of sessions that may have waited for it.
    pub fn mark_applied(&mut self, batch_size: usize) -> Option<(SessionEpoch, SessionEpoch)> {
        self.applied.0 += 1;
        self.unapplied_bytes = self.unapplied_bytes.saturating_sub(batch_size);
        if self.is_empty() { self.waiting_range.take() } else { self.waiting_range }
    }
}
