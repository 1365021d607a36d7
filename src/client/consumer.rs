//! Consumes one run's events across stream failures. It has no I/O and no clock.

use super::Error;
use super::surrogates::SurrogateJoiner;
use crate::wire::{Fault, Kind, json};
use std::time::Duration;

const MAX_RETRIES: u32 = 6;
const INITIAL_DELAY: Duration = Duration::from_millis(500);
const MAX_DELAY: Duration = Duration::from_secs(4);

/// One event of a run, as REST subscribers get it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RunEvent {
    /// Its run.
    pub run_id: String,
    /// Its position in the run, from 1.
    pub sequence: u64,
    /// When it happened, in ISO 8601.
    pub timestamp: String,
    /// What happened.
    pub kind: RunEventKind,
    /// The whole event, as JSON.
    pub data: String,
    escaped_text: Box<str>,
}

/// The content of a [`RunEvent`]. Fields that the gateway's `--sse-fields` omits are empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RunEventKind {
    /// The agent sent a text or tool frame.
    Activity {
        /// The frame's type, such as `MESSAGE_PART`.
        frame_type: String,
        /// Its message, if it is part of one.
        message_id: String,
    },
    /// The run has finished.
    Result {
        /// Its status, such as `OK`.
        outcome: String,
        /// The agent's summary, or else its whole text.
        summary: String,
    },
    /// The run was cancelled, for this reason.
    Cancelled(String),
    /// The run has failed.
    Error(Fault),
}

impl RunEvent {
    /// Reads and checks the `data` of a server-sent event.
    pub fn parse(data: String) -> Result<Self, Error> {
        let missing_field = |what: &str| Error::BadResponse(format!("an event is missing {what}"));
        let string = |from: &json::Members, name: &str| Some(json::parse_string(from.get(name)?.get())?.into_owned());
        let event =
            json::parse_members(&data).map_err(|_| Error::BadResponse("an event is not a JSON object".into()))?;
        let run_id = string(&event, "runId").filter(|id| !id.is_empty()).ok_or_else(|| missing_field("`runId`"))?;
        let sequence = event.get("sequence").and_then(|sequence| sequence.get().parse().ok()).filter(|n| *n > 0);
        let sequence = sequence.ok_or_else(|| missing_field("a positive `sequence`"))?;
        let timestamp = string(&event, "timestamp").filter(|time| humantime::parse_rfc3339(time).is_ok());
        let timestamp = timestamp.ok_or_else(|| missing_field("a `timestamp` in UTC"))?;
        let kind = string(&event, "kind").unwrap_or_default();
        let body = event.get(&kind).and_then(|body| json::parse_members(body.get()).ok());
        let field = |name: &str| body.as_ref().and_then(|body| string(body, name)).unwrap_or_default();
        let kind = match (kind.as_str(), &body) {
            ("activity", Some(_)) => {
                RunEventKind::Activity { frame_type: field("type"), message_id: field("message_id") }
            }
            ("result", Some(_)) => RunEventKind::Result { outcome: field("outcome"), summary: field("summary") },
            ("error", Some(_)) => RunEventKind::Error(Fault::custom(field("code"), field("message"))),
            ("cancelled", _) => RunEventKind::Cancelled(string(&event, "reason").unwrap_or_default()),
            _ => return Err(missing_field("a known `kind`, with its content")),
        };
        let text = body.filter(|_| !kind.is_terminal()).and_then(|body| json::strip_quotes(body.get("text")?.get()));
        let escaped_text = text.unwrap_or_default().into();
        Ok(Self { run_id, sequence, timestamp, kind, escaped_text, data })
    }

    /// The text that this event adds to the answer, or nothing.
    pub fn text(&self) -> std::borrow::Cow<'_, str> {
        json::unescape(&self.escaped_text)
    }
}

impl RunEventKind {
    /// Whether this is the run's last event.
    pub fn is_terminal(&self) -> bool {
        !matches!(self, Self::Activity { .. })
    }

    /// The name on the wire.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Activity { .. } => "activity",
            Self::Result { .. } => "result",
            Self::Cancelled(_) => "cancelled",
            Self::Error(_) => "error",
        }
    }
}

/// Tracks a reader's cursor in one run, so that each event is delivered once and none is skipped.
#[derive(Debug)]
pub struct RunConsumer {
    run_id: String,
    accepted: u64,
    is_complete: bool,
    retries: RetryDelays,
    surrogate_joiner: SurrogateJoiner,
}

impl RunConsumer {
    /// For a reader that has this run's events up to `after`, which is 0 at the start.
    pub fn new(run_id: impl Into<String>, after: u64) -> Self {
        let (retries, surrogate_joiner) = (RetryDelays::default(), SurrogateJoiner::default());
        Self { run_id: run_id.into(), accepted: after, is_complete: false, retries, surrogate_joiner }
    }

    /// The run's id.
    pub fn run_id(&self) -> &str {
        &self.run_id
    }

    /// The `after` to subscribe with, or `None` once the run has ended.
    pub fn cursor(&self) -> Option<u64> {
        (!self.is_complete).then_some(self.accepted)
    }

    /// Returns `event` if it is next in sequence, and `None` for a duplicate or an event of another run. A gap is an
    /// error, and so is a new event after the terminal one. Neither advances the cursor.
    pub fn accept(&mut self, mut event: RunEvent) -> Result<Option<RunEvent>, Error> {
        let sequence = event.sequence;
        if event.run_id != self.run_id || sequence <= self.accepted {
            return Ok(None);
        } else if self.is_complete {
            return Err(Error::BadResponse(format!("event {sequence} follows the run's terminal event")));
        } else if sequence - 1 != self.accepted {
            return Err(Error::BadResponse(format!("`sequence` is {sequence}, expected {}", self.accepted + 1)));
        }
        (self.accepted, self.is_complete, self.retries) = (sequence, event.kind.is_terminal(), RetryDelays::default());
        if let RunEventKind::Activity { frame_type, message_id } = &event.kind
            && let Some(kind) = Kind::from_name(frame_type).filter(|kind| kind.is_message())
            && let Some(joined_text) =
                self.surrogate_joiner.join_text(|| message_id.into(), &event.escaped_text, kind == Kind::MessageEnd)
        {
            event.escaped_text = joined_text;
        }
        Ok(Some(event))
    }

    /// The delay before subscribing again. `None` means that the run has ended, or that six consecutive attempts
    /// delivered no new event.
    pub fn next_retry(&mut self) -> Option<Duration> {
        self.cursor().and_then(|_| self.retries.next())
    }
}

/// The delays between attempts.
#[derive(Debug, Default)]
pub(super) struct RetryDelays(u32);

impl Iterator for RetryDelays {
    type Item = Duration;

    fn next(&mut self) -> Option<Duration> {
        let delay = (self.0 < MAX_RETRIES).then(|| MAX_DELAY.min(INITIAL_DELAY * (1 << self.0)))?;
        self.0 += 1;
        Some(delay)
    }
}
