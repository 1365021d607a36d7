//! Accumulates a completion's tool calls from their deltas.

use crate::agent::upstream::UpstreamError;
use crate::wire::{Channel, Frame, Kind, MAX_JSON_DEPTH, MAX_PART_BYTES, json, new_id};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

const MAX_TOOL_CALLS: usize = 128;
const LIMIT_EXCEEDED: UpstreamError =
    UpstreamError::Malformed("over 128 tool calls, or tool calls that exceed the size limit of a frame");
const INVALID_CALL: UpstreamError =
    UpstreamError::Malformed("a tool call with no `name`, or with `arguments` that are not a JSON object");

#[derive(Default)]
pub(super) struct ToolCallAccumulator {
    calls: Vec<ToolCall>,
}

#[derive(Default)]
struct ToolCall {
    index: Option<u64>,
    id: Option<String>,
    name: String,
    /// Decoded once it is complete, because a delta can end in half of a surrogate pair.
    escaped_arguments: String,
}

#[derive(Deserialize)]
pub(super) struct ToolCallDelta<'a> {
    index: Option<u64>,
    id: Option<String>,
    #[serde(borrow)]
    function: Option<FunctionDelta<'a>>,
}

#[derive(Default, Deserialize)]
struct FunctionDelta<'a> {
    name: Option<String>,
    #[serde(borrow)]
    arguments: Option<&'a RawValue>,
}

impl ToolCallAccumulator {
    /// A delta continues the last call with its `index`, unless it has a different `id`.
    pub fn apply_delta(&mut self, delta: ToolCallDelta<'_>) -> Result<(), UpstreamError> {
        let id = delta.id.filter(|id| !id.is_empty());
        let existing = self.calls.iter().rposition(|call| call.index == delta.index);
        let position =
            existing.filter(|position| id.is_none() || self.calls[*position].id == id).unwrap_or_else(|| {
                self.calls.push(ToolCall { index: delta.index, id, ..ToolCall::default() });
                self.calls.len() - 1
            });
        let (call, function) = (&mut self.calls[position], delta.function.unwrap_or_default());
        if call.name.is_empty() {
            call.name = function.name.unwrap_or_default();
        }
        if let Some(arguments) = function.arguments {
            call.escaped_arguments += json::strip_quotes(arguments.get()).ok_or(INVALID_CALL)?;
        }
        let total_bytes: usize = self.calls.iter().map(|call| call.name.len() + call.escaped_arguments.len()).sum();
        if total_bytes > MAX_PART_BYTES || self.calls.len() > MAX_TOOL_CALLS { Err(LIMIT_EXCEEDED) } else { Ok(()) }
    }

    /// Returns a `TOOL_CALL` for each call, with a new id, since servers reuse theirs between completions.
    pub fn into_frames(self) -> Result<Vec<Frame<'static>>, UpstreamError> {
        self.calls.iter().map(|call| call.build_frame().ok_or(INVALID_CALL)).collect()
    }
}

impl ToolCall {
    fn build_frame(&self) -> Option<Frame<'static>> {
        let arguments = json::unescape(&self.escaped_arguments);
        let arguments = if arguments.trim().is_empty() { "{}" } else { &arguments };
        if self.name.is_empty() || json::exceeds_depth(arguments, MAX_JSON_DEPTH - 1) {
            return None;
        }
        let params = serde_json::from_str::<Value>(arguments).ok()?;
        let payload = json!({"call_id": new_id(), "tool": self.name, "params": params});
        Frame::new(Channel::AGENT, Kind::ToolCall, &payload).ok()
    }
}
