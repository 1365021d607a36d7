//! A benchmark's result, as text and as JSON.

use hdrhistogram::Histogram;
use serde::Serialize;
use std::collections::BTreeMap;
use std::fmt;

#[derive(Serialize)]
pub struct Report {
    /// The unit of the counts.
    pub unit: &'static str,
    pub seconds: f64,
    pub per_second: f64,
    pub lost: u64,
    #[serde(flatten)]
    pub counts: Counts,
    pub latency_ms: BTreeMap<&'static str, Latency>,
    /// The bench's conversations that could not be deleted.
    #[serde(rename = "left_behind")]
    pub undeleted_count: usize,
}

#[derive(Clone, Default, Serialize)]
pub struct Counts {
    /// The number sent, counted once for each intended receiver.
    pub expected: u64,
    pub delivered: u64,
    pub duplicate: u64,
    pub reordered: u64,
    pub corrupt: u64,
    pub errors: u64,
    pub first_error: Option<String>,
    /// Client session resumes. They are not errors.
    pub resumes: u64,
}

#[derive(Serialize)]
pub struct Latency {
    samples: u64,
    p50: f64,
    p90: f64,
    p99: f64,
    p999: f64,
    max: f64,
}

impl Counts {
    pub fn missing_count(&self) -> u64 {
        self.expected.saturating_sub(self.delivered)
    }
}

impl Latency {
    pub fn from_histogram(micros: &Histogram<u64>) -> Self {
        let [p50, p90, p99, p999, max] =
            [0.5, 0.9, 0.99, 0.999, 1.0].map(|quantile| micros.value_at_quantile(quantile) as f64 / 1000.0);
        Self { samples: micros.len(), p50, p90, p99, p999, max }
    }
}

impl Report {
    /// Whether something was sent, and all of it arrived once, in order and unchanged.
    pub fn is_successful(&self) -> bool {
        self.counts.delivered > 0 && self.faults().iter().all(|(count, _)| *count == 0)
    }

    fn faults(&self) -> [(u64, &'static str); 5] {
        let Counts { duplicate, reordered, corrupt, errors, .. } = self.counts;
        [
            (self.lost, "lost"),
            (duplicate, "duplicate"),
            (reordered, "reordered"),
            (corrupt, "corrupt"),
            (errors, "errors"),
        ]
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { unit, seconds, per_second, counts: Counts { delivered, expected, resumes, .. }, .. } = self;
        let [delivered, expected] = [*delivered, *expected].map(indicatif::HumanCount);
        let rate = indicatif::HumanFloatCount(*per_second);
        writeln!(out, "{delivered} of {expected} {unit} in {seconds:.2} s: {rate} a second\n")?;
        writeln!(out, "{:<10}{:>10}{:>10}{:>10}{:>10}{:>10}", "ms", "p50", "p90", "p99", "p99.9", "max")?;
        for (description, Latency { p50, p90, p99, p999, max, .. }) in &self.latency_ms {
            writeln!(out, "{description:<10}{p50:>10.2}{p90:>10.2}{p99:>10.2}{p999:>10.2}{max:>10.2}")?;
        }
        let faults = self.faults().map(|(count, name)| format!("{count} {name}")).join(", ");
        write!(out, "\n{}: {faults}", if self.is_successful() { "OK" } else { "FAILED" })?;
        if *resumes > 0 {
            write!(out, "; {resumes} resumes")?;
        }
        if let Some(error) = &self.counts.first_error {
            // The text comes from the gateway, so its control characters are removed.
            write!(out, "\nThe first error: {}", error.replace(char::is_control, " "))?;
        }
        if self.undeleted_count > 0 {
            write!(out, "\n{} conversations could not be deleted, and stay until they expire", self.undeleted_count)?;
        }
        Ok(())
    }
}
