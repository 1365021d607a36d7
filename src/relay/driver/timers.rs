//! One timer task for all conversations. Each has one entry, for its earliest deadline, so a frame sets no timer.

use crate::clock;
use crate::wire::Timestamp;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;
use tokio::sync::Notify;

/// Deadlines are rounded up to a multiple of this, so that conversations share wake-ups and store writes.
const TIMER_RESOLUTION_MS: u64 = 16;
/// Keeps a distant deadline within the range of an `Instant`.
const MAX_SLEEP: Duration = Duration::from_hours(1);

/// Deadlines are in process time.
pub(super) struct Timers<T> {
    /// Keyed by deadline, and then by the target's address.
    entries: Mutex<BTreeMap<(Timestamp, usize), Weak<T>>>,
    earliest_changed: Notify,
}

/// The deadline of a target's entry, if it has one. The target keeps it under its own lock.
#[derive(Default)]
pub(super) struct TimerEntry(Option<Timestamp>);

impl TimerEntry {
    pub fn mark_fired(&mut self, deadline: Timestamp) {
        self.0.take_if(|armed| *armed == deadline);
    }
}

impl<T> Timers<T> {
    pub fn new() -> Self {
        Self { entries: Mutex::default(), earliest_changed: Notify::new() }
    }

    /// Ensures that the timer of `target` fires by `deadline`. An earlier entry is left as it is.
    pub fn arm(&self, target: &Arc<T>, entry: &mut TimerEntry, deadline: Timestamp) {
        let deadline = Timestamp(deadline.0.checked_next_multiple_of(TIMER_RESOLUTION_MS).unwrap_or(u64::MAX));
        if entry.0.is_some_and(|armed| armed <= deadline) {
            return;
        }
        self.disarm(target, entry);
        let mut entries = self.entries.lock();
        if entries.first_key_value().is_none_or(|((earliest, _), _)| deadline < *earliest) {
            self.earliest_changed.notify_one();
        }
        entries.insert((deadline, Arc::as_ptr(target).addr()), Arc::downgrade(target));
        entry.0 = Some(deadline);
    }

    pub fn disarm(&self, target: &Arc<T>, entry: &mut TimerEntry) {
        if let Some(deadline) = entry.0.take() {
            self.entries.lock().remove(&(deadline, Arc::as_ptr(target).addr()));
        }
    }

    /// Calls `fire` with each due target, its entry's deadline and the time. It never returns.
    pub async fn run(&self, fire: impl Fn(&Arc<T>, Timestamp, Timestamp)) {
        loop {
            let now = clock::now();
            let earliest = self.entries.lock().first_entry().map(|entry| match *entry.key() {
                (deadline, _) if deadline <= now => (deadline, entry.remove().upgrade()),
                (deadline, _) => (deadline, None),
            });
            match earliest {
                Some((deadline, Some(target))) => {
                    fire(&target, deadline, now);
                    tokio::task::consume_budget().await;
                }
                Some((deadline, None)) => {
                    let wake_at = clock::to_instant(deadline.min(now + MAX_SLEEP));
                    _ = tokio::time::timeout_at(wake_at, self.earliest_changed.notified()).await;
                }
                None => self.earliest_changed.notified().await,
            }
        }
    }
}
