//! Which errors are transient, and the delay before each retry.

use super::error::UpstreamError;
use reqwest::header::HeaderMap;
use std::time::{Duration, SystemTime};

const MAX_RETRIES: u32 = 3;
/// Doubles with each retry.
const INITIAL_DELAY: Duration = Duration::from_millis(250);
/// The limit on the sum of one request's delays. A longer `Retry-After` fails the request at once.
const MAX_TOTAL_DELAY: Duration = Duration::from_mins(1);

/// Whether the same request can succeed later. The server may have executed it, so only a request without side
/// effects can be retried on this condition alone.
pub fn is_transient(error: &UpstreamError) -> bool {
    match error {
        UpstreamError::Unreachable(_) => true,
        UpstreamError::Status { status, .. } => matches!(status.as_u16(), 408 | 429 | 500..=599),
        _ => false,
    }
}

/// Whether the server certainly did not execute the request, so that one with side effects can be retried.
pub fn is_unprocessed(error: &UpstreamError) -> bool {
    match error {
        UpstreamError::Unreachable(error) => error.is_connect(),
        // A proxy also responds with 503 when its upstream fails in mid-request, but then with no `Retry-After`.
        UpstreamError::Status { status, retry_after, .. } => {
            status.as_u16() == 429 || status.as_u16() == 503 && retry_after.is_some()
        }
        _ => false,
    }
}

/// The retry state of one request.
#[derive(Default)]
pub(super) struct Backoff {
    retry_count: u32,
    total_delay: Duration,
}

impl Backoff {
    /// Returns the delay before the next retry, which is at least `retry_after`, or `None` past the limits.
    pub fn next_delay(&mut self, retry_after: Option<Duration>) -> Option<Duration> {
        // The jitter spreads out the retries of requests that failed together.
        let exponential_delay = (INITIAL_DELAY * (1 << self.retry_count)).mul_f64(rand::random_range(0.5..=1.0));
        let delay = exponential_delay.max(retry_after.unwrap_or_default());
        self.total_delay = self.total_delay.saturating_add(delay);
        self.retry_count += 1;
        (self.retry_count <= MAX_RETRIES && self.total_delay <= MAX_TOTAL_DELAY).then_some(delay)
    }
}

/// Parses `retry-after-ms`, or else `Retry-After` as seconds or a date. A date is relative to the response's `Date`
/// if it has one, so that clock skew has no effect.
pub(super) fn parse_retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let get_header = |name: &str| headers.get(name)?.to_str().ok();
    let parse_date = |name: &str| httpdate::parse_http_date(get_header(name)?).ok();
    let parse_duration = |name: &str, units_per_second: f64| {
        let value = get_header(name)?.parse::<f64>().ok().filter(|value| *value >= 0.0)?;
        Some(Duration::try_from_secs_f64(value / units_per_second).unwrap_or(Duration::MAX))
    };
    parse_duration("retry-after-ms", 1000.0)
        .or_else(|| parse_duration("retry-after", 1.0))
        .or_else(|| parse_date("retry-after")?.duration_since(parse_date("date").unwrap_or(now)).ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_parsed_in_each_format() {
        let now = httpdate::parse_http_date("Fri, 08 Jan 2027 12:00:00 GMT").unwrap();
        let date = ("retry-after", "Fri, 08 Jan 2027 12:00:07 GMT");
        let cases = [
            (vec![("retry-after", "2")], Some(2000)),
            (vec![("retry-after", "0.5")], Some(500)),
            (vec![("retry-after", "2"), ("retry-after-ms", "1250")], Some(1250)),
            (vec![("retry-after", "2"), ("retry-after-ms", "NaN")], Some(2000)),
            (vec![date], Some(7000)),
            (vec![date, ("date", "Fri, 08 Jan 2027 12:00:04 GMT")], Some(3000)),
            (vec![date, ("date", "Fri, 08 Jan 2027 13:00:00 GMT")], None),
            (vec![("retry-after", "-1")], None),
            (vec![("retry-after", "1e99")], Some(Duration::MAX.as_millis())),
            (vec![], None),
        ];
        for (pairs, expected_ms) in cases {
            let headers = pairs.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
            assert_eq!(parse_retry_after(&headers, now).map(|delay| delay.as_millis()), expected_ms, "{pairs:?}");
        }
    }

    #[test]
    fn backoff_is_bounded_in_count_and_total_delay() {
        let count_retries = |retry_after| {
            let mut backoff = Backoff::default();
            std::iter::from_fn(|| backoff.next_delay(retry_after)).count()
        };
        let retry_afters = [None, Some(Duration::from_secs(25)), Some(Duration::MAX)];
        assert_eq!(retry_afters.map(count_retries), [3, 2, 0]);
    }
}
