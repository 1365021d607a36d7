//! A rate limiter (the generic cell rate algorithm) in one integer, cheap enough for every frame and small enough for every socket.

use crate::wire::Timestamp;

const NANOS_PER_MILLI: u64 = 1_000_000;
const NANOS_PER_SECOND: u64 = 1_000_000_000;
/// The burst tolerance: how far a caller may be ahead of the rate.
const BURST_NANOS: u64 = NANOS_PER_SECOND;

/// The nanoseconds that one event costs.
#[derive(Clone, Copy)]
pub(super) struct Cost(u64);

impl Cost {
    pub fn at_rate(per_second: u32) -> Self {
        Self(NANOS_PER_SECOND / u64::from(per_second.max(1)))
    }

    /// The cost of `count` events.
    pub fn multiply(self, count: usize) -> Self {
        Self(self.0 * count as u64)
    }
}

/// The theoretical arrival time of the next event, in nanoseconds.
#[derive(Clone, Copy, Default)]
pub(super) struct RateLimiter(u64);

impl RateLimiter {
    /// Records an event. If it exceeds the burst tolerance, returns the time until which the caller must wait.
    pub fn acquire(&mut self, cost: Cost, now: Timestamp) -> Option<Timestamp> {
        let now = now.0 * NANOS_PER_MILLI;
        self.0 = self.0.max(now) + cost.0;
        (self.0 > now + BURST_NANOS).then(|| Timestamp((self.0 - BURST_NANOS).div_ceil(NANOS_PER_MILLI)))
    }

    /// Records an event only if it is within the burst tolerance, so that a rejection costs nothing.
    pub fn try_acquire(&mut self, cost: Cost, now: Timestamp) -> bool {
        let mut after = *self;
        let is_allowed = after.acquire(cost, now).is_none();
        if is_allowed {
            *self = after;
        }
        is_allowed
    }

    /// Whether it is equivalent to a new limiter.
    pub fn is_idle(self, now: Timestamp) -> bool {
        self.0 <= now.0 * NANOS_PER_MILLI
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn allows_a_one_second_burst_and_then_the_rate() {
        let (mut limiter, cost) = (RateLimiter::default(), Cost::at_rate(10));
        let mut count_allowed_at = |millis| (0..100).filter(|_| limiter.try_acquire(cost, Timestamp(millis))).count();
        assert_eq!([5000, 5099, 5100, 5600, 60_000].map(&mut count_allowed_at), [10, 0, 1, 5, 10]);
        assert_eq!(limiter.acquire(cost, Timestamp(60_000)), Some(Timestamp(60_100)));
    }
}
