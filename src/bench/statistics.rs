//! Delivery counts, errors and latencies.

use super::report::{Counts, Latency, Report};
use hdrhistogram::Histogram;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;
use tokio::time::Instant;

pub(super) struct Statistics {
    start: Instant,
    totals: Mutex<(Counts, BTreeMap<&'static str, Histogram<u64>>)>,
}

impl Statistics {
    pub fn new() -> Self {
        Self { start: Instant::now(), totals: Mutex::default() }
    }

    /// Converts `instant` to microseconds since the benchmark began.
    pub fn to_micros(&self, instant: Instant) -> u64 {
        (instant - self.start).as_micros() as u64
    }

    pub fn counts(&self) -> MappedMutexGuard<'_, Counts> {
        MutexGuard::map(self.totals.lock(), |(counts, _)| counts)
    }

    /// Records the time from `since`, in [`to_micros`](Self::to_micros), until now.
    pub fn record_latency(&self, description: &'static str, since: u64) {
        let elapsed = self.to_micros(Instant::now()).saturating_sub(since);
        let new = || Histogram::new(3).expect("three digits are within the library's range");
        *self.totals.lock().1.entry(description).or_insert_with(new) += elapsed;
    }

    pub fn record_error(&self, error: impl std::fmt::Display) {
        let mut counts = self.counts();
        counts.errors += 1;
        counts.first_error.get_or_insert_with(|| format!("{error:#}"));
    }

    pub fn report(&self, unit: &'static str, elapsed: Duration) -> Report {
        let (counts, latencies) = &*self.totals.lock();
        Report {
            unit,
            seconds: elapsed.as_micros() as f64 / 1e6,
            per_second: (counts.delivered as f64 / elapsed.as_secs_f64() * 10.0).round() / 10.0,
            lost: counts.missing_count(),
            counts: counts.clone(),
            latency_ms: latencies
                .iter()
                .map(|(description, histogram)| (*description, Latency::from_histogram(histogram)))
                .collect(),
            undeleted_count: 0,
        }
    }
}

/// The indexes that one receiver has received of one stream.
#[derive(Default)]
pub(super) struct SequenceChecker {
    next: u64,
    skipped: Vec<Range<u64>>,
}

impl SequenceChecker {
    /// Counts an arrival, and returns whether it is the first with this `index`.
    pub fn record_arrival(&mut self, index: u64, counts: &mut Counts) -> bool {
        if index >= self.next {
            self.skipped.extend((index > self.next).then_some(self.next..index));
            self.next = index + 1;
        } else if let Some(gap_index) = self.skipped.iter().position(|gap| gap.contains(&index)) {
            let gap = self.skipped.swap_remove(gap_index);
            self.skipped.extend([gap.start..index, index + 1..gap.end].into_iter().filter(|gap| !gap.is_empty()));
            counts.reordered += 1;
        } else {
            counts.duplicate += 1;
            return false;
        }
        counts.delivered += 1;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_fault_is_counted_and_fails_the_bench() {
        let cases: [(&[u64], _); 5] = [
            (&[0, 1, 2, 3], (0, 0, 0)),
            (&[0, 1, 3], (1, 0, 0)),
            (&[0, 1, 1, 2, 3], (0, 1, 0)),
            (&[3, 1, 0, 2], (0, 0, 3)),
            (&[0, 3, 1, 1], (1, 1, 1)),
        ];
        for (arrivals, expected) in cases {
            let (statistics, mut checker) = (Statistics::new(), SequenceChecker::default());
            statistics.counts().expected = 4;
            arrivals.iter().for_each(|index| _ = checker.record_arrival(*index, &mut statistics.counts()));
            let report = statistics.report("parts", Duration::from_secs(1));
            assert_eq!((report.lost, report.counts.duplicate, report.counts.reordered), expected);
            assert_eq!(report.is_successful(), expected == (0, 0, 0));
        }
    }
}
