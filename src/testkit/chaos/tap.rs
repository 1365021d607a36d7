//! Connects a [`Judge`] to a proxy and to the real clock.

use super::losses::REQUEST_TIMEOUT;
use super::{Fault, FaultEvent, FaultStats, Judge, Socket};
use crate::clock;
use crate::testkit::proxy::{Tap, Verdict};
use crate::testkit::{Direction, Parcel};
use parking_lot::Mutex;
use std::sync::Arc;
use std::time::Duration;

const TIMEOUT_CHECK_INTERVAL: Duration = Duration::from_millis(500);
const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// A [`Judge`] on the real clock, as a proxy's tap.
pub struct Chaos {
    judge: Mutex<Judge>,
    listener: Box<dyn Fn(FaultEvent) + Send + Sync>,
}

impl Chaos {
    /// Needs a running tokio runtime. `listener` is called with each event, and must not block.
    pub fn start(seed: u64, faults: Vec<Fault>, listener: impl Fn(FaultEvent) + Send + Sync + 'static) -> Arc<Self> {
        let chaos = Arc::new(Self { judge: Mutex::new(Judge::new(seed, faults)), listener: Box::new(listener) });
        let weak_chaos = Arc::downgrade(&chaos);
        tokio::spawn(async move {
            while weak_chaos
                .upgrade()
                .map(|chaos| chaos.with_judge(|judge| judge.check_timeouts(clock::now())))
                .is_some()
            {
                tokio::time::sleep(TIMEOUT_CHECK_INTERVAL).await;
            }
        });
        chaos
    }

    /// The statistics so far: up, then down.
    pub fn stats(&self) -> [FaultStats; 2] {
        self.judge.lock().stats()
    }

    /// Stops injecting faults, and waits up to 3 s for the peers to recover the frames that are still lost.
    ///
    /// Call it before the final [`stats`](Self::stats), so that a recovery in progress does not count as a failure.
    pub async fn drain(&self) {
        self.judge.lock().clear_faults();
        let deadline = tokio::time::Instant::now() + REQUEST_TIMEOUT;
        while self.with_judge(|judge| judge.is_recovery_pending()) && tokio::time::Instant::now() < deadline {
            tokio::time::sleep(DRAIN_POLL_INTERVAL).await;
        }
    }

    fn with_judge<T>(&self, operation: impl FnOnce(&mut Judge) -> T) -> T {
        let mut judge = self.judge.lock();
        let (result, events) = (operation(&mut judge), judge.take_events());
        drop(judge);
        events.into_iter().for_each(&self.listener);
        result
    }
}

impl Tap for Chaos {
    type Socket = Socket;

    fn frame(&self, socket: &mut Socket, direction: Direction, parcel: &mut Parcel) -> Verdict {
        let packet = parcel.packet();
        self.with_judge(|judge| judge.decide(socket, direction, &packet, clock::now()))
    }
}
