//! Translates AG-UI events.

use super::frame_builder::FrameBuilder;
use super::upstream_event::{StreamStatus, UpstreamEvent};
use crate::agent::raw_json::Member;
use crate::wire::{MAX_PART_BYTES, json};
use std::collections::HashMap;

#[derive(Default)]
pub(super) struct AgUiTranslator {
    /// The calls whose arguments are incomplete, by `toolCallId`.
    partial_calls: HashMap<String, PartialCall>,
    /// What the `*_CHUNK` events of each `subagentRunId` continue. They have no end event of their own.
    chunk_streams: HashMap<String, ChunkStream>,
}

struct PartialCall {
    name: String,
    escaped_arguments: String,
}

struct ChunkStream {
    kind: ChunkKind,
    /// Its `messageId` or `toolCallId`.
    id: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ChunkKind {
    Text,
    ToolCall,
}

impl AgUiTranslator {
    pub fn translate_event(&mut self, event: &UpstreamEvent<'_>, builder: &mut FrameBuilder) -> StreamStatus {
        let event_type = event.r#type.text();
        match &*event_type {
            "TEXT_MESSAGE_CHUNK" => {
                let message_id = self.continue_chunk_stream(ChunkKind::Text, event.message_id, event, builder);
                builder.push_text_delta(&message_id, event.json, event.delta.escaped());
                return StreamStatus::Unchanged;
            }
            "TOOL_CALL_CHUNK" => {
                let tool_call_id = self.continue_chunk_stream(ChunkKind::ToolCall, event.tool_call_id, event, builder);
                self.append_arguments(tool_call_id, event);
            }
            "RAW" | "ACTIVITY_SNAPSHOT" | "ACTIVITY_DELTA" | "REASONING_ENCRYPTED_VALUE" | "SUBAGENT_STARTED" => {}
            "RUN_STARTED" | "RUN_FINISHED" | "MESSAGES_SNAPSHOT" => self.end_chunk_streams(builder),
            // The text that an error interrupts stays open, so that the gateway marks it.
            "RUN_ERROR" => {}
            _ => self.end_chunk_stream(&event.subagent_run_id.text(), builder),
        }
        match &*event_type {
            "TEXT_MESSAGE_CONTENT" => {
                builder.push_text_delta(&event.message_id.text(), event.json, event.delta.escaped());
            }
            "TOOL_CALL_END" => self.complete_call(&event.tool_call_id.text(), Some(event.json), builder),
            "TEXT_MESSAGE_START" | "TEXT_MESSAGE_END" => {
                builder.end_text(&event.message_id.text());
                builder.push_event(event.json);
            }
            _ => builder.push_event(event.json),
        }
        match &*event_type {
            "TOOL_CALL_START" | "TOOL_CALL_ARGS" => self.append_arguments(event.tool_call_id.text().into(), event),
            "TOOL_CALL_RESULT" => builder.push_tool_result(&event.tool_call_id.text(), "OK", event.content.json()),
            "RUN_STARTED" => return StreamStatus::Started,
            "RUN_FINISHED" => return StreamStatus::Finished,
            "RUN_ERROR" => return StreamStatus::Failed(event.message.text().into_owned()),
            _ => {}
        }
        StreamStatus::Unchanged
    }

    /// Returns the id of the stream that a chunk belongs to: the open one, unless the chunk has another `id`.
    fn continue_chunk_stream(
        &mut self,
        kind: ChunkKind,
        id: Member<'_>,
        event: &UpstreamEvent<'_>,
        builder: &mut FrameBuilder,
    ) -> String {
        let subagent = event.subagent_run_id.text();
        let is_continued =
            |stream: &&ChunkStream| stream.kind == kind && (id.json().is_none() || stream.id == id.text());
        let mut stream = self.chunk_streams.get(&*subagent).filter(is_continued);
        // Only a subagent's first chunk has to name it.
        if stream.is_none() && subagent.is_empty() {
            stream = self.chunk_streams.values().find(is_continued);
        }
        if let Some(stream) = stream {
            return stream.id.clone();
        }
        self.end_chunk_stream(&subagent, builder);
        self.chunk_streams.insert(subagent.into(), ChunkStream { kind, id: id.text().into() });
        id.text().into()
    }

    fn end_chunk_stream(&mut self, subagent: &str, builder: &mut FrameBuilder) {
        match self.chunk_streams.remove(subagent) {
            Some(ChunkStream { kind: ChunkKind::Text, id }) => builder.end_text(&id),
            Some(ChunkStream { kind: ChunkKind::ToolCall, id }) => self.complete_call(&id, None, builder),
            None => {}
        }
    }

    fn end_chunk_streams(&mut self, builder: &mut FrameBuilder) {
        let subagents: Vec<String> = self.chunk_streams.keys().cloned().collect();
        subagents.iter().for_each(|subagent| self.end_chunk_stream(subagent, builder));
    }

    fn append_arguments(&mut self, tool_call_id: String, event: &UpstreamEvent<'_>) {
        let create_call = || PartialCall { name: event.tool_call_name.text().into(), escaped_arguments: String::new() };
        let call = self.partial_calls.entry(tool_call_id).or_insert_with(create_call);
        // Truncated arguments are not JSON, so the mirror omits them.
        if call.escaped_arguments.len() <= MAX_PART_BYTES {
            call.escaped_arguments += event.delta.escaped().unwrap_or_default();
        }
    }

    fn complete_call(&mut self, tool_call_id: &str, end_event: Option<&str>, builder: &mut FrameBuilder) {
        let Some(PartialCall { name, escaped_arguments }) = self.partial_calls.remove(tool_call_id) else {
            return end_event.into_iter().for_each(|event| builder.push_event(event));
        };
        let arguments = if escaped_arguments.is_empty() { "{}".into() } else { json::unescape(&escaped_arguments) };
        builder.push_tool_call(end_event, tool_call_id, &name, Some(&arguments));
    }
}
