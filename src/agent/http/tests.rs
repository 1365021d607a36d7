use super::encoder::EventEncoder;
use crate::agent::request::ChatProtocol;
use crate::wire::{Frame, Kind, MAX_PART_BYTES};
use serde_json::{Value, json};
use std::collections::HashMap;

fn encode_events(protocol: ChatProtocol, events: impl IntoIterator<Item = impl ToString>) -> Vec<Frame<'static>> {
    let mut encoder = EventEncoder::new(protocol);
    events.into_iter().for_each(|event| _ = encoder.encode_event(&event.to_string()).unwrap());
    encoder.finish_response();
    encoder.drain_frames().collect()
}

fn list_payloads(frames: &[Frame<'_>], kind: Kind) -> Vec<Value> {
    let frames = frames.iter().filter(|frame| frame.kind == kind);
    frames.map(|frame| serde_json::from_str(frame.payload()).unwrap()).collect()
}

#[test]
fn text_stays_escaped_and_shares_one_template() {
    let deltas = [r"\ud83d".into(), r"\ude00".into(), r"\n".repeat(MAX_PART_BYTES / 2 + 1)];
    let events = deltas.iter().map(|delta: &String| format!(r#"{{"type":"text-delta", "delta":"{delta}","id":"t"}}"#));
    let frames = encode_events(ChatProtocol::AiSdk, events);
    let kinds: Vec<Kind> = frames.iter().map(|frame| frame.kind).collect();
    assert_eq!(kinds, [&[Kind::Event, Kind::MessageStart][..], &[Kind::MessagePart; 4], &[Kind::MessageEnd]].concat());
    assert_eq!(list_payloads(&frames, Kind::Event)[0]["data"], r#"{"type":"text-delta", "delta":"","id":"t"}"#);
    assert!(frames.iter().map(Frame::escaped_text).collect::<String>() == deltas.concat());
}

#[test]
fn open_messages_are_bounded_and_all_end() {
    let events = (0..100).map(|index| json!({"type": "text-delta", "id": (index % 50).to_string(), "delta": "x"}));
    let mut open_count = 0;
    for frame in encode_events(ChatProtocol::AiSdk, events) {
        open_count += i32::from(frame.kind == Kind::MessageStart) - i32::from(frame.kind == Kind::MessageEnd);
        assert!((0..=8).contains(&open_count));
    }
    assert_eq!(open_count, 0);
}

#[test]
fn a_mirror_omits_a_value_that_exceeds_a_frames_limits() {
    let inputs = [
        ("[1]".into(), json!({"input": [1]})),
        (format!("\"{}\"", "x".repeat(MAX_PART_BYTES)), Value::Null),
        (format!("{}{}", "[".repeat(200), "]".repeat(200)), Value::Null),
    ];
    for (input, expected) in inputs {
        let event = format!(r#"{{"type":"tool-input-available","toolCallId":"1","toolName":"f","input":{input}}}"#);
        let frames = encode_events(ChatProtocol::AiSdk, [&event]);
        assert_eq!(list_payloads(&frames, Kind::ToolCall)[0]["params"], expected);
        let fragments = list_payloads(&frames, Kind::Event);
        assert!(fragments.iter().map(|payload| payload["data"].as_str().unwrap()).collect::<String>() == event);
    }
}

#[test]
fn ag_ui_chunks_continue_the_stream_of_their_subagent() {
    let events = [
        json!({"type": "TOOL_CALL_CHUNK", "toolCallId": "1", "toolCallName": "f", "subagentRunId": "s", "delta": "{\"a\""}),
        json!({"type": "TEXT_MESSAGE_CHUNK", "messageId": "m", "delta": "one "}),
        json!({"type": "TOOL_CALL_CHUNK", "delta": ":1}"}),
        json!({"type": "TEXT_MESSAGE_CHUNK", "delta": "message"}),
        json!({"type": "TOOL_CALL_RESULT", "toolCallId": "1", "subagentRunId": "s", "content": "done"}),
        json!({"type": "RUN_FINISHED"}),
    ];
    let frames = encode_events(ChatProtocol::AgUi, events);
    assert_eq!(list_payloads(&frames, Kind::MessageStart).len(), 1);
    assert_eq!(frames.iter().map(Frame::escaped_text).collect::<String>(), "one message");
    assert_eq!(list_payloads(&frames, Kind::ToolCall)[0]["params"], json!({"a": 1}));
    assert_eq!(list_payloads(&frames, Kind::ToolDone)[0]["result"], "done");
}

#[test]
fn the_shared_vectors_encode_to_their_frames() {
    #[derive(serde::Deserialize)]
    struct Vector {
        name: String,
        protocol: ChatProtocol,
        events: Vec<Value>,
        frames: Vec<Value>,
    }
    // The vectors' events are parsed, so their `data` is compared as JSON and not as text.
    let parse_data = |mut frame: Value| {
        if let Some(data) = frame["payload"].get_mut("data") {
            *data = serde_json::from_str(data.as_str().unwrap()).unwrap();
        }
        frame
    };
    let vectors: Vec<Vector> = serde_json::from_str(include_str!("../../../proto/chat-vectors/events.json")).unwrap();
    for Vector { name, protocol, events, frames } in vectors {
        let mut aliases = HashMap::new();
        let normalize_frame = |frame: Frame<'_>| {
            let mut payload: Value = serde_json::from_str(frame.payload()).unwrap();
            for key in ["message_id", "call_id"] {
                if let Some(id) = payload.get_mut(key) {
                    let next_alias = json!(format!("id-{}", aliases.len() + 1));
                    *id = aliases.entry(id.to_string()).or_insert(next_alias).clone();
                }
            }
            parse_data(json!({"type": frame.kind.name(), "payload": payload}))
        };
        let actual: Vec<Value> = encode_events(protocol, events).into_iter().map(normalize_frame).collect();
        assert_eq!(actual, frames.into_iter().map(parse_data).collect::<Vec<_>>(), "{name}");
    }
}
