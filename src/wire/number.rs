//! The protocol's numbers, each with its own arithmetic.

use serde::{Deserialize, Serialize};
use std::fmt;
use std::ops::{Add, AddAssign, Sub, SubAssign};
use std::time::Duration;

/// A frame's sequence number in one direction of a session. The first frame is 1, and 0 means "none yet".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Seq(pub u64);

impl Seq {
    /// The seq after this one.
    #[must_use]
    pub fn next(self) -> Self {
        self.plus(1)
    }

    /// The seq before this one, or 0.
    #[must_use]
    pub fn previous(self) -> Self {
        Self(self.0.saturating_sub(1))
    }

    /// The seq `count` frames later.
    #[must_use]
    pub fn plus(self, count: u64) -> Self {
        Self(self.0.saturating_add(count))
    }

    /// How many frames this is ahead of `other`, or 0.
    pub fn distance_from(self, other: Self) -> u64 {
        self.0.saturating_sub(other.0)
    }
}

impl fmt::Display for Seq {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// A point in time, in milliseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Timestamp(pub u64);

impl Timestamp {
    /// How long it is until `later`, or zero.
    pub fn duration_until(self, later: Self) -> Duration {
        Duration::from_millis(later.0.saturating_sub(self.0))
    }
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, wait: Duration) -> Self {
        Self(self.0.saturating_add(u64::try_from(wait.as_millis()).unwrap_or(u64::MAX)))
    }
}

/// An amount of frames and bytes: a quota, a balance or a cost. A balance can be overdrawn.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credit {
    /// Frames.
    #[serde(rename = "initial_credit_messages")]
    pub frames: i64,
    /// Bytes.
    #[serde(rename = "initial_credit_bytes")]
    pub bytes: i64,
}

impl Credit {
    /// A balance that is never exhausted.
    pub const UNLIMITED: Self = Self::new(i64::MAX, i64::MAX);

    /// This many frames and bytes.
    pub const fn new(frames: i64, bytes: i64) -> Self {
        Self { frames, bytes }
    }

    /// The cost of one frame of this size.
    pub fn frame(bytes: usize) -> Self {
        Self::new(1, i64::try_from(bytes).unwrap_or(i64::MAX))
    }

    /// Whether this balance allows one more frame, of any size.
    pub fn is_available(self) -> bool {
        self.frames > 0 && self.bytes > 0
    }

    /// The same, with any negative part set to zero.
    #[must_use]
    pub fn positive(self) -> Self {
        Self::new(self.frames.max(0), self.bytes.max(0))
    }
}

impl Add for Credit {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self::new(self.frames.saturating_add(other.frames), self.bytes.saturating_add(other.bytes))
    }
}

impl Sub for Credit {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self::new(self.frames.saturating_sub(other.frames), self.bytes.saturating_sub(other.bytes))
    }
}

impl AddAssign for Credit {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Credit {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}
