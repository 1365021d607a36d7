//! A run's log entries as SSE events, with only the payload fields that `sse_fields` allows.

use super::timestamp::format_timestamp;
use crate::clock::StoreClock;
use crate::wire::{Fault, Frame, Kind, RunStatus, Timestamp, json};
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;
use std::io::Write;

/// Writes the events of one run.
pub(super) struct EventWriter<'a> {
    pub clock: &'a StoreClock,
    pub run_id: &'a str,
    /// Such as `activity.text`.
    pub allowed_fields: &'a [String],
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Event<'a> {
    run_id: &'a str,
    sequence: u64,
    timestamp: String,
    kind: &'static str,
    #[serde(flatten)]
    body: EventBody<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum EventBody<'a> {
    Activity(Fields<'a>),
    Result(Fields<'a>),
    Error(Fields<'a>),
    #[serde(rename = "reason")]
    Cancelled(&'a str),
}

/// The members of a JSON object, in order.
struct Fields<'a>(Vec<(&'a str, FieldValue<'a>)>);

#[derive(Clone, Copy, Serialize)]
#[serde(untagged)]
enum FieldValue<'a> {
    Text(&'a str),
    /// Copied from a payload unparsed, since a Rust string cannot hold half of a surrogate pair.
    Raw(&'a RawValue),
}

impl Serialize for Fields<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().copied())
    }
}

impl<'a> EventWriter<'a> {
    /// Writes an agent's message or tool frame.
    pub fn write_activity(&self, output: &mut Vec<u8>, sequence: u64, timestamp: Timestamp, frame: &Frame<'_>) {
        let payload = Payload::parse(frame);
        let required = vec![("type", FieldValue::Text(frame.kind.name()))];
        let fields = self.select_fields("activity.", required, |name| payload.get(name).map(FieldValue::Raw));
        self.write_event(output, sequence, timestamp, EventBody::Activity(fields));
    }

    /// Writes the run's terminal frame. `escaped_text` is the summary if the frame has none.
    pub fn write_terminal_event(
        &self,
        output: &mut Vec<u8>,
        sequence: u64,
        timestamp: Timestamp,
        frame: &Frame<'_>,
        escaped_text: &str,
    ) {
        let payload = Payload::parse(frame);
        let get_value = |name: &str| payload.get(name).map(FieldValue::Raw);
        let status = RunStatus::from_frame(frame).unwrap_or(RunStatus::Ok);
        let default_summary = RawValue::from_string(format!("\"{escaped_text}\"")).ok();
        let body = if frame.kind == Kind::RunError {
            // Clients need both fields to recognize the event, so each has a default for a blank or disallowed value.
            let required = [("code", "ERROR"), ("message", "")].map(|(name, default)| {
                let value = payload.get(name).filter(|_| self.allowed_names("error.").any(|allowed| allowed == name));
                let value =
                    value.filter(|value| json::parse_string(value.get()).is_some_and(|text| !text.trim().is_empty()));
                (name, value.map_or(FieldValue::Text(default), FieldValue::Raw))
            });
            EventBody::Error(self.select_fields("error.", required.into(), get_value))
        } else if matches!(status, RunStatus::Cancelled) {
            EventBody::Cancelled("the run was cancelled")
        } else {
            EventBody::Result(self.select_fields("result.", Vec::new(), |name| match name {
                "outcome" => Some(FieldValue::Text(status.as_str())),
                "summary" => get_value(name).or(default_summary.as_deref().map(FieldValue::Raw)),
                _ => get_value(name),
            }))
        };
        self.write_event(output, sequence, timestamp, body);
    }

    pub fn write_cancellation(&self, output: &mut Vec<u8>, sequence: u64, timestamp: Timestamp, reason: &str) {
        self.write_event(output, sequence, timestamp, EventBody::Cancelled(reason));
    }

    fn write_event(&self, output: &mut Vec<u8>, sequence: u64, timestamp: Timestamp, body: EventBody<'_>) {
        let kind = match body {
            EventBody::Activity(_) => "activity",
            EventBody::Result(_) => "result",
            EventBody::Error(_) => "error",
            EventBody::Cancelled(_) => "cancelled",
        };
        let event =
            Event { run_id: self.run_id, sequence, timestamp: format_timestamp(timestamp, self.clock), kind, body };
        _ = write!(output, "event: {kind}\nid: {sequence}\ndata: ");
        let data_start = output.len();
        serde_json::to_writer(&mut *output, &event).expect("every key is a string, and the writer is in memory");
        // A line break in raw JSON is only whitespace, but in SSE it would end the `data` field.
        for byte in &mut output[data_start..] {
            *byte = if matches!(*byte, b'\n' | b'\r') { b' ' } else { *byte };
        }
        output.extend_from_slice(b"\n\n");
    }

    fn allowed_names(&self, prefix: &'static str) -> impl Iterator<Item = &'a str> {
        self.allowed_fields.iter().filter_map(move |field| field.strip_prefix(prefix))
    }

    /// Returns the `required` fields, and then each other allowed field under `prefix` that has a value.
    fn select_fields<'v>(
        &'v self,
        prefix: &'static str,
        required: Vec<(&'v str, FieldValue<'v>)>,
        get_value: impl Fn(&str) -> Option<FieldValue<'v>>,
    ) -> Fields<'v> {
        let mut fields = required;
        for name in self.allowed_names(prefix) {
            if fields.iter().all(|(existing, _)| *existing != name) {
                fields.extend(get_value(name).map(|value| (name, value)));
            }
        }
        Fields(fields)
    }
}

/// A client's `terminal_frame` without anything that the client wrote, which an event would show as the agent's.
pub(super) fn remove_client_text(terminal_frame: &Frame<'_>) -> Frame<'static> {
    let run_id = terminal_frame.run_id.as_deref().unwrap_or_default();
    if terminal_frame.kind == Kind::RunError {
        return Frame::run_error(
            run_id,
            &Fault::custom("CLIENT_ERROR", "the client that opened the run ended it with an error"),
        );
    }
    let status = RunStatus::from_frame(terminal_frame).filter(|status| !matches!(status, RunStatus::Custom(_)));
    Frame::run_finished(run_id, status.unwrap_or(RunStatus::Ok).as_str())
}

/// The members of a frame's payload, in which `null` counts as absent.
struct Payload<'a>(json::Members<'a>);

impl<'a> Payload<'a> {
    fn parse(frame: &'a Frame<'_>) -> Self {
        Self(json::parse_members(frame.payload()).unwrap_or_default())
    }

    fn get(&self, name: &str) -> Option<&'a RawValue> {
        self.0.get(name).copied().filter(|value| value.get() != "null")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::StoreClock;

    #[test]
    fn error_event_always_has_code_and_message() {
        let write_error = |code: &str, allowed_fields: &[String]| {
            let (mut output, frame) = (Vec::new(), Frame::run_error("r", &Fault::custom(code, "why")));
            EventWriter { clock: &StoreClock::starting_at(crate::clock::now()), run_id: "r", allowed_fields }
                .write_terminal_event(&mut output, 1, Timestamp(0), &frame, "");
            str::from_utf8(&output).unwrap().split_once("\"error\":").unwrap().1.trim_end().to_string()
        };
        let both_fields = ["error.code".into(), "error.message".into()];
        assert_eq!(write_error("BUSY", &both_fields), r#"{"code":"BUSY","message":"why"}}"#);
        assert_eq!(write_error(" ", &both_fields), r#"{"code":"ERROR","message":"why"}}"#);
        assert_eq!(write_error("BUSY", &[]), r#"{"code":"ERROR","message":""}}"#);
    }

    #[test]
    fn raw_values_keep_lone_surrogates_and_stay_on_one_line() {
        let raw: Box<RawValue> = serde_json::from_str("[\"\\ud83d\",\r\n1e999]").unwrap();
        let (mut output, body) = (Vec::new(), EventBody::Result(Fields(vec![("a\"", FieldValue::Raw(&raw))])));
        EventWriter { clock: &StoreClock::starting_at(crate::clock::now()), run_id: "r\n", allowed_fields: &[] }
            .write_event(&mut output, 7, Timestamp(0), body);
        let data = r#"{"runId":"r\n","sequence":7,"timestamp":"1970-01-01T00:00:00.000Z","kind":"result","result":{"a\"":["\ud83d",  1e999]}}"#;
        assert_eq!(str::from_utf8(&output).unwrap(), format!("event: result\nid: 7\ndata: {data}\n\n"));
    }
}
