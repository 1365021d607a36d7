//! Accumulates one completion from the chunks of its stream.
//!
//! Strings are read in [escaped](json) form, because a delta can end in half of a surrogate pair.

use super::tool_calls::{ToolCallAccumulator, ToolCallDelta};
use crate::agent::upstream::{ErrorBody, UpstreamError};
use crate::wire::{Frame, json};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

const INVALID_CHUNK: UpstreamError = UpstreamError::Malformed("an event that is not a chat completion chunk");
/// Servers add their own finish reasons, for success (`eos`, `end_turn`) as well as for failure, and some append a
/// cause (`content_filter: PROHIBITED_CONTENT`). A reason that contains none of these keywords is a success.
const FAILURE_KEYWORDS: &[&str] = &[
    "abort",
    "cancel",
    "error",
    "fail",
    "function_call_filter",
    "insufficient",
    "malformed",
    "overload",
    "timeout",
    "unexpected",
];
const FILTER_KEYWORDS: &[&str] =
    &["block", "filter", "guardrail", "prohibited", "recitation", "refusal", "safety", "sensitive", "spii"];

#[derive(Default)]
pub(super) struct CompletionAccumulator {
    is_finished: bool,
    /// An escaped high surrogate whose low surrogate is in a later delta.
    pending_surrogate: String,
    tool_calls: ToolCallAccumulator,
}

/// The result of one chunk.
#[derive(Default)]
pub(super) struct ChunkUpdate {
    pub text: String,
    /// False for an empty chunk, which some servers send as a keep-alive.
    pub is_progress: bool,
    /// The failure that the chunk's finish reason reports. It takes effect after `text`.
    pub error: Option<UpstreamError>,
}

#[derive(Deserialize)]
struct Chunk<'a> {
    #[serde(borrow)]
    choices: Option<Vec<Choice<'a>>>,
    object: Option<String>,
    error: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Choice<'a> {
    #[serde(borrow)]
    delta: Option<Delta<'a>>,
    finish_reason: Option<String>,
}

#[derive(Default, Deserialize)]
struct Delta<'a> {
    /// A string, or an array of [`ContentBlock`].
    #[serde(borrow)]
    content: Option<&'a RawValue>,
    refusal: Option<&'a RawValue>,
    reasoning: Option<&'a RawValue>,
    reasoning_content: Option<&'a RawValue>,
    tool_calls: Option<Vec<ToolCallDelta<'a>>>,
}

#[derive(Deserialize)]
struct ContentBlock<'a> {
    r#type: Option<String>,
    #[serde(borrow)]
    text: Option<&'a RawValue>,
    refusal: Option<&'a RawValue>,
}

impl CompletionAccumulator {
    /// Whether the server has sent a finish reason.
    pub fn is_finished(&self) -> bool {
        self.is_finished
    }

    pub fn has_unpaired_surrogate(&self) -> bool {
        !self.pending_surrogate.is_empty()
    }

    /// Applies the data of one event.
    pub fn apply_chunk(&mut self, data: &[u8]) -> Result<ChunkUpdate, UpstreamError> {
        let chunk_json = String::from_utf8_lossy(data);
        let chunk: Chunk<'_> = serde_json::from_str(&chunk_json)
            .map_err(|error| if error.is_eof() { UpstreamError::Truncated } else { INVALID_CHUNK })?;
        if chunk.error.is_some() || chunk.object.as_deref() == Some("error") {
            return Err(UpstreamError::Reported(ErrorBody::new(data)));
        }
        let Some(choice) = chunk.choices.into_iter().flatten().next() else { return Ok(ChunkUpdate::default()) };
        let finish_reason = choice.finish_reason.filter(|reason| !reason.is_empty());
        let delta = choice.delta.unwrap_or_default();
        let tool_call_deltas = delta.tool_calls.unwrap_or_default();

        let has_output = [delta.content, delta.refusal, delta.reasoning, delta.reasoning_content]
            .into_iter()
            .flatten()
            .any(|value| !matches!(value.get(), "\"\"" | "[]"));
        let is_progress = has_output || !tool_call_deltas.is_empty() || finish_reason.is_some() && !self.is_finished;
        self.is_finished |= finish_reason.is_some();
        tool_call_deltas.into_iter().try_for_each(|delta| self.tool_calls.apply_delta(delta))?;
        let text = self.decode_text([delta.content, delta.refusal])?;
        Ok(ChunkUpdate { text, is_progress, error: finish_reason.as_deref().and_then(classify_finish_reason) })
    }

    pub fn into_tool_call_frames(self) -> Result<Vec<Frame<'static>>, UpstreamError> {
        self.tool_calls.into_frames()
    }

    fn decode_text(&mut self, contents: [Option<&RawValue>; 2]) -> Result<String, UpstreamError> {
        let mut escaped_text = std::mem::take(&mut self.pending_surrogate);
        for content in contents.into_iter().flatten() {
            if let Some(text) = json::strip_quotes(content.get()) {
                escaped_text += text;
                continue;
            }
            let blocks: Vec<ContentBlock<'_>> = serde_json::from_str(content.get()).map_err(|_| INVALID_CHUNK)?;
            let texts = blocks.iter().filter_map(|block| match block.r#type.as_deref() {
                None | Some("text" | "output_text") => block.text,
                Some("refusal") => block.refusal,
                Some(_) => None,
            });
            escaped_text.extend(texts.filter_map(|text| json::strip_quotes(text.get())));
        }
        let (complete_text, surrogate) = json::split_dangling_surrogate(&escaped_text);
        self.pending_surrogate = surrogate.into();
        Ok(json::unescape(complete_text).into_owned())
    }
}

fn classify_finish_reason(reason: &str) -> Option<UpstreamError> {
    let reason = ErrorBody::new(reason.as_bytes());
    if reason.contains_any(FAILURE_KEYWORDS) {
        return Some(UpstreamError::Reported(reason));
    }
    reason.contains_any(FILTER_KEYWORDS).then_some(UpstreamError::Filtered)
}
