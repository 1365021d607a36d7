//! Timestamps in response bodies.

use crate::clock::StoreClock;
use crate::wire::Timestamp;
use std::time::{Duration, SystemTime};

/// RFC 3339, in UTC, with milliseconds.
pub(in crate::server) fn format_timestamp(store_time: Timestamp, clock: &StoreClock) -> String {
    let timestamp = clock.to_wall_time(store_time);
    humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + Duration::from_millis(timestamp.0)).to_string()
}
