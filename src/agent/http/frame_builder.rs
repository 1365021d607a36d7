//! Builds the frames of one response: `EVENT`s, text messages, and the mirrors of tool calls.
//!
//! Text is stored once, in `MESSAGE_PART`s. A *template*, the delta event with its text removed, lets a chat client
//! restore each event.

use crate::agent::raw_json::{locate_slice, split_escaped};
use crate::agent::request::ChatProtocol;
use crate::wire::{Channel, Frame, Kind, MAX_JSON_DEPTH, MAX_PART_BYTES, json, new_id};
use serde_json::{Value, json};
use std::collections::HashMap;

/// The part of an event that one `EVENT` carries.
const MAX_FRAGMENT_BYTES: usize = 60 << 10;
/// Past this count the oldest open message is ended, and its text part continues in a new one.
const MAX_OPEN_MESSAGES: usize = 8;
/// With six bytes for each escaped byte, a tool's name still fits beside its largest mirrored value.
const MAX_TOOL_NAME_BYTES: usize = 1 << 10;
const MAX_MIRRORED_BYTES: usize = MAX_PART_BYTES - 8 * MAX_TOOL_NAME_BYTES;

pub(super) struct FrameBuilder {
    /// Taken by the run's first `EVENT`.
    protocol: Option<ChatProtocol>,
    open_messages: Vec<OpenMessage>,
    /// The `call_id` of each mirrored call that has no result yet, by the route's id for it.
    call_ids: HashMap<String, String>,
    frames: Vec<Frame<'static>>,
}

struct OpenMessage {
    /// The route's id for the text part.
    part_id: String,
    message_id: String,
    /// The text of the newest template before and after its empty delta.
    template: (String, String),
}

impl FrameBuilder {
    pub fn new(protocol: ChatProtocol) -> Self {
        Self { protocol: Some(protocol), open_messages: Vec::new(), call_ids: HashMap::new(), frames: Vec::new() }
    }

    pub fn drain_frames(&mut self) -> impl Iterator<Item = Frame<'static>> {
        self.frames.drain(..)
    }

    pub fn push_event(&mut self, event: &str) {
        self.push_annotated_event(event, None);
    }

    /// Splits `data` into `EVENT`s, each of which has the `annotation` member.
    pub fn push_annotated_event(&mut self, mut data: &str, annotation: Option<(&str, Value)>) {
        loop {
            let fragment;
            (fragment, data) = data.split_at(data.floor_char_boundary(MAX_FRAGMENT_BYTES));
            let mut payload = json!({"data": fragment});
            if let Some(protocol) = self.protocol.take() {
                payload["protocol"] = json!(protocol);
            }
            if let Some((name, value)) = &annotation {
                payload[name] = value.clone();
            }
            if !data.is_empty() {
                payload["more"] = true.into();
            }
            self.push_frame(Kind::Event, &payload);
            if data.is_empty() {
                return;
            }
        }
    }

    /// Appends the text of `event`, whose escaped `delta` must be a slice of it, to the text part `part_id`.
    pub fn push_text_delta(&mut self, part_id: &str, event: &str, delta: Option<&str>) {
        let Some(delta) = delta.filter(|delta| !delta.is_empty()) else { return self.push_event(event) };
        let range = locate_slice(delta, event);
        let (prefix, suffix) = (&event[..range.start], &event[range.end..]);
        let existing_index = self.open_messages.iter().position(|message| message.part_id == part_id);
        let index = existing_index.unwrap_or_else(|| self.open_message(part_id));

        let message = &mut self.open_messages[index];
        if message.template.0 != prefix || message.template.1 != suffix {
            message.template = (prefix.into(), suffix.into());
            let annotation = ("message_id", message.message_id.as_str().into());
            self.push_annotated_event(&[prefix, suffix].concat(), Some(annotation));
        }
        let message_id = &self.open_messages[index].message_id;
        if existing_index.is_none() {
            self.frames.push(Frame::message_start(Channel::AGENT, message_id));
        }
        let parts = split_escaped(delta, MAX_PART_BYTES);
        self.frames.extend(parts.map(|part| Frame::from_escaped_part(Channel::AGENT, message_id, part)));
    }

    pub fn end_text(&mut self, part_id: &str) {
        if let Some(index) = self.open_messages.iter().position(|message| message.part_id == part_id) {
            self.end_message(index);
        }
    }

    pub fn end_all_text(&mut self) {
        while !self.open_messages.is_empty() {
            self.end_message(0);
        }
    }

    /// Mirrors a complete call, after the `event` that completes it if there is one. `input` is JSON.
    pub fn push_tool_call(&mut self, event: Option<&str>, tool_call_id: &str, name: &str, input: Option<&str>) {
        let call_id = new_id();
        if let Some(event) = event {
            self.push_annotated_event(event, Some(("call_id", call_id.as_str().into())));
        }
        let mut payload = json!({"call_id": call_id, "tool": name[..name.floor_char_boundary(MAX_TOOL_NAME_BYTES)]});
        if let Some(input) = input.and_then(parse_mirrored_value) {
            payload["params"] = if input.is_object() { input } else { json!({"input": input}) };
        }
        self.push_frame(Kind::ToolCall, &payload);
        self.call_ids.insert(tool_call_id.into(), call_id);
    }

    /// Mirrors the result of a call in this response. `result` is JSON.
    pub fn push_tool_result(&mut self, tool_call_id: &str, status: &str, result: Option<&str>) {
        let Some(call_id) = self.call_ids.remove(tool_call_id) else { return };
        let mut payload = json!({"call_id": call_id, "status": status});
        if let Some(result) = result.and_then(parse_mirrored_value) {
            payload["result"] = result;
        }
        self.push_frame(Kind::ToolDone, &payload);
    }

    /// Returns the new message's index.
    fn open_message(&mut self, part_id: &str) -> usize {
        if self.open_messages.len() == MAX_OPEN_MESSAGES {
            self.end_message(0);
        }
        let template = Default::default();
        self.open_messages.push(OpenMessage { part_id: part_id.into(), message_id: new_id(), template });
        self.open_messages.len() - 1
    }

    fn end_message(&mut self, index: usize) {
        let message = self.open_messages.remove(index);
        self.frames.push(Frame::message_end(Channel::AGENT, &message.message_id));
    }

    fn push_frame(&mut self, kind: Kind, payload: &Value) {
        self.frames.push(Frame::new(Channel::AGENT, kind, payload).expect("the payload has its required members"));
    }
}

/// Returns `None` for a value that would exceed a frame's limits. Chat clients still have it, in its `EVENT`.
fn parse_mirrored_value(json: &str) -> Option<Value> {
    let is_within_limits = json.len() <= MAX_MIRRORED_BYTES && !json::exceeds_depth(json, MAX_JSON_DEPTH - 2);
    let value: Value = is_within_limits.then(|| serde_json::from_str(json).ok())??;
    // A number can be longer when it is written again.
    (value.to_string().len() <= MAX_MIRRORED_BYTES).then_some(value)
}
