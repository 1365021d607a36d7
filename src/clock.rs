//! The clocks that drivers read and pass to the protocol logic.
//!
//! | clock | steps | used for |
//! | --- | --- | --- |
//! | [`wall_time`] | whenever the system's time is set | times shown to peers, and token expiry |
//! | [`now`] | never | timers within one process |
//! | [`StoreClock`] | never backward, and not with the wall clock | every stored time, and the deadlines derived from one |

use crate::wire::Timestamp;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

/// A smaller change of the difference between two clocks is jitter, not a step.
const MIN_STEP: Duration = Duration::from_secs(1);

static START: LazyLock<(Instant, Timestamp)> = LazyLock::new(|| (Instant::now(), wall_time()));

/// The system's wall clock.
pub fn wall_time() -> Timestamp {
    Timestamp(0) + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Process time: the wall clock at first use, plus the monotonic time since.
pub fn now() -> Timestamp {
    START.1 + START.0.elapsed()
}

/// The instant at which [`now`] reaches `time`, for a runtime's timer.
pub fn to_instant(time: Timestamp) -> tokio::time::Instant {
    (START.0 + START.1.duration_until(time)).into()
}

/// The time base of one store's data, which is shared by every process and node that uses the store.
///
/// It starts at the wall clock when the store is created, and then follows the monotonic clock, so neither a step of
/// the wall clock nor a suspend expires data or delays a deadline. The store persists a [`ClockAnchor`], from which
/// the next process resumes.
#[derive(Debug)]
pub struct StoreClock {
    /// Store time minus process time, in milliseconds.
    process_offset: AtomicI64,
    /// Wall time minus store time, in milliseconds, as of the last step.
    wall_offset: AtomicI64,
}

/// Simultaneous readings of a [`StoreClock`] and of a reference clock that keeps running between processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClockAnchor {
    /// The store time.
    pub store_time: Timestamp,
    /// The reference time: the wall clock of this machine, or of the store's server.
    pub reference_time: Timestamp,
}

impl ClockAnchor {
    /// The store time at `reference_time`. A reference clock that has gone backward counts as no time elapsed.
    pub fn extrapolate(self, reference_time: Timestamp) -> Timestamp {
        self.store_time + self.reference_time.duration_until(reference_time)
    }

    /// Whether the reference clock was stepped, or the machine suspended, between `earlier` and this anchor.
    pub fn has_step_since(self, earlier: Self) -> bool {
        let offset = |anchor: Self| subtract(anchor.reference_time, anchor.store_time);
        is_step(offset(self), offset(earlier))
    }
}

impl StoreClock {
    /// A clock that reads `store_time` now.
    pub fn starting_at(store_time: Timestamp) -> Self {
        let clock = Self { process_offset: subtract(store_time, now()).into(), wall_offset: 0.into() };
        clock.refresh_wall_offset();
        clock
    }

    /// The store time.
    pub fn now(&self) -> Timestamp {
        self.to_store_time(now())
    }

    /// Converts a reading of [`now`].
    pub fn to_store_time(&self, process_time: Timestamp) -> Timestamp {
        Timestamp(process_time.0.saturating_add_signed(self.process_offset.load(Relaxed)))
    }

    /// The reading of [`now`] at `store_time`.
    pub fn to_process_time(&self, store_time: Timestamp) -> Timestamp {
        Timestamp(store_time.0.saturating_sub_signed(self.process_offset.load(Relaxed)))
    }

    /// Converts `store_time` for display to a peer.
    pub fn to_wall_time(&self, store_time: Timestamp) -> Timestamp {
        Timestamp(store_time.0.saturating_add_signed(self.wall_offset.load(Relaxed)))
    }

    /// Makes [`to_wall_time`](Self::to_wall_time) follow a step of the wall clock. Call it periodically.
    pub fn refresh_wall_offset(&self) {
        let offset = subtract(wall_time(), self.now());
        if is_step(offset, self.wall_offset.load(Relaxed)) {
            // Jitter counts as zero, so that every node and process shows the same time for a stored event.
            self.wall_offset.store(if is_step(offset, 0) { offset } else { 0 }, Relaxed);
        }
    }

    /// Catches up with `store_time`, read on another node, if this node has fallen behind, as after a suspend.
    pub fn advance_to(&self, store_time: Timestamp) {
        if self.now() + MIN_STEP < store_time {
            self.process_offset.fetch_max(subtract(store_time, now()), Relaxed);
            self.refresh_wall_offset();
        }
    }
}

fn subtract(minuend: Timestamp, subtrahend: Timestamp) -> i64 {
    minuend.0.wrapping_sub(subtrahend.0).cast_signed()
}

fn is_step(offset: i64, previous_offset: i64) -> bool {
    Duration::from_millis(offset.abs_diff(previous_offset)) >= MIN_STEP
}
