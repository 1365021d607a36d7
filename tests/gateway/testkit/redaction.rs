//! `haip record` removes JWTs, however they are split across frames.

use super::*;
use haip_gateway::testkit::recording::Recorder;
use haip_gateway::testkit::{Direction, Parcel};

/// Records `frames`, each a `(seq, type, payload)`, and returns the recorded payloads.
fn record_frames<'a>(frames: impl IntoIterator<Item = (usize, &'a str, Value)>) -> Vec<Value> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let recorder = Recorder::new(file.reopen().unwrap());
    for (seq, kind, payload) in frames {
        let frame = json!({"id": seq.to_string(), "session": "s", "seq": seq, "ts": 0, "channel": "AGENT", "type": kind, "payload": payload});
        // `ESCAPED_DOT` stands for an escape that serde_json would not write.
        let text = frame.to_string().replace("ESCAPED_DOT", r"\u002e");
        recorder.frame(&mut (), Direction::Down, &mut Parcel::text(text));
    }
    recorder.finish().unwrap();
    let parse = |line| serde_json::from_str::<Value>(line).unwrap()["frame"]["payload"].take();
    std::fs::read_to_string(file).unwrap().lines().map(parse).collect()
}

fn record_in_order<'a>(frames: impl IntoIterator<Item = (&'a str, Value)>) -> Vec<Value> {
    record_frames((1..).zip(frames).map(|(seq, (kind, payload))| (seq, kind, payload)))
}

fn build_update(partial: Value) -> (&'static str, Value) {
    ("TOOL_UPDATE", json!({"call_id": "c", "status": "RUNNING", "partial": partial}))
}

#[test]
fn a_token_is_redacted_in_every_streamed_field_at_every_fragment_size() {
    let token = sign_token(&json!({}));
    let text = format!("the key\u{1e}yJ.a.b eyJust.one e{token}\n{token} done");
    let fields = [
        ("/text", ("MESSAGE_PART", json!({"message_id": "m", "text": ""}))),
        ("/reasoning", ("MESSAGE_PART", json!({"message_id": "m", "text": "unrelated", "reasoning": ""}))),
        ("/transcript", ("AUDIO_CHUNK", json!({"message_id": "m", "mime": "a/b", "data": "eyJa", "transcript": ""}))),
        ("/partial", build_update(json!(""))),
        ("/partial/stdout", build_update(json!({"exit": "none", "stdout": "", "unit": "byte"}))),
        ("/partial/0/delta", build_update(json!([{"delta": "", "type": "text"}]))),
    ];
    for (pointer, (kind, template)) in fields {
        for size in (1..=24).chain((25..text.len()).step_by(13)).chain([text.len()]) {
            let with_fragment = |fragment: &str| {
                let mut payload = template.clone();
                *payload.pointer_mut(pointer).unwrap() = fragment.into();
                payload
            };
            let fragments = text.as_bytes().chunks(size).map(|fragment| str::from_utf8(fragment).unwrap());
            let payloads = record_in_order(fragments.map(|fragment| (kind, with_fragment(fragment))));
            let saved: Vec<_> =
                payloads.iter().map(|saved| saved.pointer(pointer).unwrap().as_str().unwrap()).collect();
            assert_eq!(saved.concat(), "the key\u{1e}yJ.a.b eyJust.one e[token]\n[token] done", "{pointer}, {size}");
            assert_eq!(saved.len(), text.len().div_ceil(size));
            assert!(payloads.iter().zip(saved).all(|(payload, saved)| *payload == with_fragment(saved)), "{pointer}");
        }
    }
}

#[test]
fn a_token_is_redacted_across_the_fields_of_a_tool_calls_frame_types() {
    let token = sign_token(&json!({}));
    for split in 11..token.len() {
        let payloads = record_in_order([
            ("TOOL_CALL", json!({"call_id": "c", "tool": "t", "params": {"input": &token[..10]}})),
            build_update(json!(&token[10..split])),
            ("TOOL_DONE", json!({"call_id": "c", "status": "OK", "result": format!("{} end", &token[split..])})),
        ]);
        let saved = [&payloads[0]["params"]["input"], &payloads[1]["partial"], &payloads[2]["result"]];
        assert_eq!(saved, ["[token]", "", " end"], "split at {split}");
        assert_eq!([&payloads[1]["status"], &payloads[2]["status"]], ["RUNNING", "OK"]);
    }
}

#[test]
fn values_after_a_complete_token_are_kept() {
    let token = sign_token(&json!({}));
    let payloads = record_in_order([
        build_update(json!([&token[..50], &token[50..], "kept", token])),
        ("TOOL_DONE", json!({"call_id": "c", "result": "kept"})),
    ]);
    assert_eq!(payloads[0]["partial"], json!(["[token]", "", "kept", "[token]"]));
    assert_eq!(payloads[1]["result"], "kept");
}

#[test]
fn escaped_and_unfinished_tokens_are_redacted() {
    let payloads = record_in_order([
        build_update(json!("eyJheadESCAPED_DOTbo")),
        build_update(json!("dyESCAPED_DOTsignature, eyJhead.unfinished")),
    ]);
    assert_eq!([&payloads[0]["partial"], &payloads[1]["partial"]], ["[token]", ", [token]"]);
}

#[test]
fn interleaved_messages_and_duplicates_leak_no_token_fragment() {
    let parts = [(1, "a", "key "), (2, "a", "eyJhead.bo"), (3, "b", "the"), (4, "a", "dy.sig"), (5, "a", "nature!")];
    let frames = [0, 1, 0, 1, 2, 3, 4, 3, 4].map(|index| parts[index]);
    let payloads =
        record_frames(frames.map(|(seq, id, text)| (seq, "MESSAGE_PART", json!({"message_id": id, "text": text}))));
    let saved: Vec<_> = payloads.iter().map(|payload| &payload["text"]).collect();
    assert_eq!(saved, ["key ", "[token]", "key ", "the", "", "!"]);
}

#[test]
fn fragments_are_joined_in_seq_order_even_across_a_permanent_gap() {
    let fragments = ["key ", "eyJhead", ".body", ".signature!", "never arrives", "eyJhead.body.", "signature?"];
    let order = [0, 3, 2, 1, 6, 5];
    let payloads =
        record_frames(order.map(|index| (index + 1, "TOOL_UPDATE", build_update(json!(fragments[index])).1)));
    let saved: Vec<_> = payloads.iter().map(|payload| &payload["partial"]).collect();
    assert_eq!(saved, ["key ", "!", "", "[token]", "?", "[token]"]);
}
