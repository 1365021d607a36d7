//! Translates the chunks of the AI SDK's UI message stream.

use super::frame_builder::FrameBuilder;
use super::upstream_event::{StreamStatus, UpstreamEvent};

pub(super) fn translate_chunk(chunk: &UpstreamEvent<'_>, builder: &mut FrameBuilder) -> StreamStatus {
    let chunk_type = chunk.r#type.text();
    match &*chunk_type {
        "text-delta" => builder.push_text_delta(&chunk.id.text(), chunk.json, chunk.delta.escaped()),
        "tool-input-available" => {
            let (tool_call_id, name) = (chunk.tool_call_id.text(), chunk.tool_name.text());
            builder.push_tool_call(Some(chunk.json), &tool_call_id, &name, chunk.input.json());
        }
        "text-start" | "text-end" => {
            builder.end_text(&chunk.id.text());
            builder.push_event(chunk.json);
        }
        _ => builder.push_event(chunk.json),
    }
    let mut push_result = |status, result| builder.push_tool_result(&chunk.tool_call_id.text(), status, result);
    match &*chunk_type {
        "tool-output-available" if chunk.preliminary.json() != Some("true") => push_result("OK", chunk.output.json()),
        "tool-output-error" => push_result("ERROR", chunk.error_text.json()),
        "tool-output-denied" => push_result("CANCELLED", None),
        "finish" | "abort" => return StreamStatus::Finished,
        "error" => return StreamStatus::Failed(chunk.error_text.text().into_owned()),
        _ => {}
    }
    StreamStatus::Unchanged
}
