//! Maps the client library's errors to [`StoreError`].

use crate::store::contract::FORMAT_VERSION;
use crate::store::error::StoreError;
use redis::RedisError;
use std::fmt::Display;

/// The library's errors contain no credentials, and `address` must contain none either.
pub(super) fn convert_error(address: &impl Display, error: &RedisError) -> StoreError {
    let detail = error.detail().and_then(|detail| detail.split(" script: ").next()).unwrap_or_default();
    match error.code() {
        Some("FORMAT") => StoreError::InvalidConfig(format!(
            "Redis at {address} holds data of format {detail}, and this gateway reads format {FORMAT_VERSION}"
        )),
        Some("CORRUPT") => StoreError::Corrupt(detail.into()),
        Some("OOM") => StoreError::Full(format!("Redis at {address}: {error}")),
        _ => StoreError::Unavailable(format!("Redis at {address}: {error}")),
    }
}
