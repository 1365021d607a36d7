//! The result of a check, as text, JSON or JUnit XML.

use super::{Origin, PeerUnderTest};
use crate::testkit::text::sanitize_text;
use crate::wire::json;
use serde::Serialize;
use std::fmt::{self, Write};

/// The result of a check. `Display` gives one line a rule, and `Serialize` the JSON form.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// What was checked.
    pub subject: PeerUnderTest,
    /// HAIP's own rules, then the gateway's.
    pub findings: Vec<Finding>,
}

/// The result of one rule.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// The rule's name.
    pub rule: &'static str,
    /// The specification that requires it.
    pub origin: Origin,
    /// What it requires.
    pub summary: &'static str,
    /// Its duration.
    pub seconds: f64,
    /// Its outcome.
    #[serde(flatten)]
    pub outcome: Outcome,
}

/// The outcome of a rule.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "outcome", rename_all = "lowercase")]
pub enum Outcome {
    /// The peer follows the rule.
    Passed,
    /// The peer violates the rule.
    Failed(Failure),
    /// The rule cannot be observed in this peer.
    Skipped {
        /// The reason.
        reason: &'static str,
    },
}

/// How a peer violated a rule.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Failure {
    /// What was expected.
    pub expected: String,
    /// What was observed.
    pub seen: String,
    /// The last frames in both directions, oldest first, one line each.
    pub frames: Vec<String>,
}

impl Report {
    /// Whether no rule failed.
    pub fn passed(&self) -> bool {
        count_outcomes(&self.findings).failed == 0
    }

    /// JUnit XML, with a suite for each [`Origin`].
    pub fn to_junit(&self) -> impl fmt::Display {
        fmt::from_fn(|out| {
            writeln!(out, "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites name=\"haip check\">")?;
            for findings in self.by_origin() {
                let (suite, tests, Counts { failed, skipped, .. }) =
                    (findings[0].origin.name(), findings.len(), count_outcomes(findings));
                writeln!(
                    out,
                    r#"  <testsuite name="{suite}" tests="{tests}" failures="{failed}" skipped="{skipped}">"#
                )?;
                for Finding { rule, seconds, outcome, .. } in findings {
                    write!(out, r#"    <testcase classname="{suite}" name="{rule}" time="{seconds}">"#)?;
                    match outcome {
                        Outcome::Passed => {}
                        Outcome::Skipped { reason } => write!(out, r#"<skipped message="{}"/>"#, escape_xml(reason))?,
                        Outcome::Failed(failure) => {
                            let (expected, details) = (escape_xml(&failure.expected), escape_xml(&failure.to_string()));
                            write!(out, r#"<failure message="expected {expected}">{details}</failure>"#)?;
                        }
                    }
                    writeln!(out, "</testcase>")?;
                }
                writeln!(out, "  </testsuite>")?;
            }
            writeln!(out, "</testsuites>")
        })
    }

    fn by_origin(&self) -> impl Iterator<Item = &[Finding]> {
        self.findings.chunk_by(|one, next| one.origin == next.origin)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for findings in self.by_origin() {
            writeln!(out, "{}", ["HAIP 1", "This gateway's additions"][findings[0].origin as usize])?;
            for Finding { rule, summary, outcome, .. } in findings {
                match outcome {
                    Outcome::Passed => writeln!(out, "  ok    {rule:15} {summary}")?,
                    Outcome::Skipped { reason } => writeln!(out, "  skip  {rule:15} {reason}")?,
                    Outcome::Failed(failure) => {
                        writeln!(out, "  FAIL  {rule:15} {summary}")?;
                        failure.to_string().lines().try_for_each(|line| writeln!(out, "          {line}"))?;
                    }
                }
            }
        }
        let Counts { passed, failed, skipped } = count_outcomes(&self.findings);
        writeln!(out, "{passed} passed, {failed} failed, {skipped} skipped")
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "expected: {}\nseen:     {}", self.expected, self.seen)?;
        self.frames.iter().try_for_each(|frame| writeln!(out, "  {frame}"))
    }
}

#[derive(Default)]
struct Counts {
    passed: usize,
    failed: usize,
    skipped: usize,
}

fn count_outcomes(findings: &[Finding]) -> Counts {
    let mut counts = Counts::default();
    for finding in findings {
        match finding.outcome {
            Outcome::Passed => counts.passed += 1,
            Outcome::Failed(_) => counts.failed += 1,
            Outcome::Skipped { .. } => counts.skipped += 1,
        }
    }
    counts
}

fn escape_xml(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// Formats a frame, valid or not, as one short line.
pub(super) fn summarize_frame(text: &str) -> String {
    let Ok(members) = json::parse_members(text) else { return sanitize_text(text, 100) };
    let mut line = String::new();
    for name in ["seq", "type", "channel", "payload"] {
        let value = members.get(name).map_or("-", |value| value.get());
        _ = write!(line, "{} ", json::strip_quotes(value).unwrap_or(value));
    }
    sanitize_text(line.trim_end(), 130)
}
