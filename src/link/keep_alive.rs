//! Detects a connection whose peer has disappeared without closing it.

use std::ops::Add;
use std::time::Duration;

/// A connection's liveness timer, on any time type `T`.
///
/// It samples activity once per `interval`, so that recording activity reads no clock. A connection is pinged after
/// one to two idle intervals, and is dead one interval later.
#[derive(Debug)]
pub struct KeepAlive<T> {
    interval: Duration,
    deadline: T,
    /// The number of checks since the last activity.
    check_count: u8,
}

/// What the owner of a [`KeepAlive`] must do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeepAliveAction {
    /// Send a transport-level ping.
    SendPing,
    /// Drop the connection.
    Disconnect,
}

impl<T: Copy + Ord + Add<Duration, Output = T>> KeepAlive<T> {
    /// Starts the timer of a connection that was opened at `now`.
    pub fn new(interval: Duration, now: T) -> Self {
        Self { interval, deadline: now + interval, check_count: 0 }
    }

    /// Records evidence that the peer is alive. Any received byte counts, even of an incomplete message.
    pub fn record_activity(&mut self) {
        self.check_count = 0;
    }

    /// When to call [`poll_action`](Self::poll_action) next.
    pub fn deadline(&self) -> T {
        self.deadline
    }

    /// Runs the check if it is due at `now`.
    pub fn poll_action(&mut self, now: T) -> Option<KeepAliveAction> {
        if now < self.deadline {
            return None;
        }
        (self.deadline, self.check_count) = (now + self.interval, self.check_count.saturating_add(1));
        match self.check_count {
            1 => None,
            2 => Some(KeepAliveAction::SendPing),
            _ => Some(KeepAliveAction::Disconnect),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::KeepAliveAction::{Disconnect, SendPing};
    use super::*;

    #[test]
    fn idle_connection_is_pinged_then_dropped_and_activity_restarts_the_count() {
        let mut keep_alive = KeepAlive::new(Duration::from_secs(10), Duration::ZERO);
        let actions = [9, 10, 20].map(|seconds| keep_alive.poll_action(Duration::from_secs(seconds)));
        assert_eq!(actions, [None, None, Some(SendPing)]);
        keep_alive.record_activity();
        // A late check counts once, so a suspended process still pings before it disconnects.
        let actions = [500, 510, 520].map(|seconds| keep_alive.poll_action(Duration::from_secs(seconds)));
        assert_eq!(actions, [None, Some(SendPing), Some(Disconnect)]);
    }
}
