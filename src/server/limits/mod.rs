//! Limits that keep one subject from exhausting a node. They do not apply to workers.

mod config;
mod quota;
mod rate;
mod throttle;

pub use config::Limits;
pub(super) use quota::{ConnectionPermit, LimitError, QuotaTracker, SubjectHash};
pub(super) use throttle::Throttle;
