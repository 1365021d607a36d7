//! The runs that have ended, and whose webhook events are not in the store's outbox yet.
//!
//! The command that ends a run also records its report, so no crash can separate the two. A node copies the reports to
//! the outbox, and then removes them with a command. Until then they outlast the conversation's deletion.

use super::effect::{Effect, Outcome};
use super::history::{HistoryReadPlan, Selection};
use super::state::Conversation;
use crate::format::Offset;
use crate::format::v2::ConversationMetadata;
use crate::format::v2::macros::message;
use crate::wire::{Fault, Frame, Kind, RunStatus, Timestamp};
use std::time::Duration;

/// How long reports wait before a node tries again to copy them.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

message! {
    /// How one run ended.
    #[derive(Clone, Debug)]
    pub struct RunReport {
        /// The run's conversation.
        1 => pub metadata: ConversationMetadata,
        /// The run's id.
        2 => pub run_id: Box<str>,
        /// The offset of its `RUN_STARTED`.
        3 => pub start: Offset,
        /// The offset after every entry that preceded its end.
        4 => pub end: Offset,
        /// When it ended.
        5 => pub at: Timestamp,
        /// Its status, as the wire spells it.
        6 => pub outcome: Box<str>,
        /// The payload of a `RUN_ERROR` from the agent or the gateway.
        7 => pub error: Option<Fault>,
    }
}

impl Conversation {
    /// The reports that are not in the outbox yet, oldest first.
    pub fn run_reports(&self) -> &[RunReport] {
        &self.run_reports
    }

    /// Plans a read of the messages of the runs that start at `from` or later, superseded ones included.
    pub fn plan_report_read(&self, from: Offset) -> HistoryReadPlan {
        let mut selection = Selection::since(from.max(self.log.history_start_offset()));
        selection.includes_superseded = true;
        self.plan_history_read(selection, self.log.end())
    }

    /// Call before the terminal frame of the run at `start` is appended.
    pub(super) fn record_run_report(&mut self, start: Offset, terminal_frame: &Frame<'_>, is_from_client: bool) {
        let Some(metadata) = self.metadata.as_ref().filter(|_| self.limits.reports_runs) else { return };
        let Some(run) = self.runs.get(start) else { return };
        // A receiver would take a client's text for the agent's.
        let status = RunStatus::from_frame(terminal_frame);
        let status = status.filter(|status| !(is_from_client && matches!(status, RunStatus::Custom(_))));
        let has_error = terminal_frame.kind == Kind::RunError && !is_from_client;
        self.run_reports.push(RunReport {
            metadata: metadata.clone(),
            run_id: run.id.clone(),
            start,
            end: self.log.end(),
            at: self.now,
            outcome: status.unwrap_or(RunStatus::Ok).as_str().into(),
            error: has_error.then(|| Fault::from_payload(terminal_frame.payload())),
        });
        self.effects.push(Effect::RunReportsDue);
    }

    pub(super) fn run_report_deadline(&self) -> Option<Timestamp> {
        self.run_reports.first().map(|report| report.at.max(self.collected_at) + RETRY_INTERVAL)
    }

    pub(super) fn retry_run_reports(&mut self) {
        if !self.limits.reports_runs {
            self.run_reports = Vec::new();
        } else if self.run_report_deadline().is_some_and(|deadline| deadline <= self.now) {
            self.effects.push(Effect::RunReportsDue);
        }
    }

    pub(super) fn remove_run_reports(&mut self, through: Offset) -> Outcome {
        self.run_reports.retain(|report| report.end > through);
        self.run_reports.shrink_to_fit();
        Outcome::Applied
    }
}
