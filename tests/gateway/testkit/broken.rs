//! For each rule, proxies that make a correct peer appear to violate it.

use super::*;
use haip_gateway::testkit::proxy::Verdict;
use haip_gateway::testkit::{Direction, Parcel};
use parking_lot::Mutex;

/// Each defect, as `RULE` or `RULE/VARIANT`, with text from the expectation that it must fail. A rule that fails it
/// at any other step has failed for the wrong reason.
const DEFECTS: &[(&str, &str)] = &[
    ("hello", "haip_version"),
    ("version", "ERROR VERSION_INCOMPATIBLE"),
    ("version/stays-open", "the socket to close"),
    ("envelope", "`ts` as a decimal string"),
    ("ping", "a PONG"),
    ("ping/nested-nonce", "a PONG"),
    ("numbering", "seq 2"),
    ("reorder", "one two three"),
    ("duplicate", "just once"),
    ("duplicate/after-message-end", "just once"),
    ("gap", "a REPLAY_REQUEST"),
    ("gap/long-gaps-only", "a REPLAY_REQUEST"),
    ("gap/short-gaps-only", "a REPLAY_REQUEST"),
    ("replay", "again, with the same id"),
    ("replay/needs-to-seq", "again, with the same id"),
    ("resume", "a last_rx_seq below"),
    ("resume/loses-acked-frames", "which was acknowledged"),
    ("resume/server-restarts-seq", "a HAI with a seq above"),
    ("resend", "again, with the same id"),
    ("resume-unknown", "RESUME_FAILED"),
    ("credit", "8 frames on"),
    ("credit/unlimited-after-grant", "9 frames on"),
    ("credit-bytes", "bytes of credit"),
    ("grant", "gives credit back"),
    ("pause", "while it is paused"),
    ("pause/slow-echo", "while it is paused"),
    ("pause/blocks-control-frames", "a PONG"),
    ("audio", "the same 256 bytes"),
    ("audio-base64", "the same 256 bytes"),
    ("hello-first", "ERROR PROTOCOL_VIOLATION"),
    ("hello-first/stays-open", "the socket to close"),
    ("refusal", "UNSUPPORTED_TYPE"),
    ("ack", "an ack"),
    ("ack/past-gap", "no ack of frame"),
    ("ask-again", "another REPLAY_REQUEST"),
    ("behind-gap", "a PONG"),
    ("last-frame", "a PING"),
    ("audio-length", "BINARY_FRAME_ERROR"),
    ("takeover", "close 4001"),
    ("rejoin", "a new session"),
];

/// The defects that `rule` must detect, each with text from its expectation.
pub fn list_defects(rule: &'static str) -> Vec<(&'static str, &'static str)> {
    let defects: Vec<_> =
        DEFECTS.iter().copied().filter(|(defect, _)| defect.split('/').next() == Some(rule)).collect();
    assert!(!defects.is_empty(), "no defect is defined for the rule {rule}");
    defects
}

pub struct BrokenPeer {
    defect: &'static str,
    /// The direction of the frames that the peer under test sends.
    direction: Direction,
    /// Each unmodified frame, and whether the peer under test sent it.
    frames: Mutex<Vec<(bool, Value)>>,
}

impl BrokenPeer {
    pub fn new(defect: &'static str, direction: Direction) -> Arc<Self> {
        Arc::new(Self { defect, direction, frames: Mutex::default() })
    }
}

fn parse_seq(value: &Value) -> usize {
    value.as_str().unwrap().parse().unwrap()
}

impl Tap for BrokenPeer {
    type Socket = ();

    fn frame(&self, (): &mut (), direction: Direction, parcel: &mut Parcel) -> Verdict {
        const PEER: bool = true;
        const CHECKER: bool = false;
        let mut frame: Value = serde_json::from_str(parcel.text.as_ref().unwrap()).unwrap();
        let (from, mut frames) = (direction == self.direction, self.frames.lock());
        frames.push((from, frame.clone()));
        let own: Vec<_> = frames.iter().filter(|(sender, _)| *sender == from).map(|(_, frame)| frame).collect();
        let kind = frame["type"].as_str().unwrap().to_owned();
        let nth = own.iter().filter(|earlier| earlier["type"] == kind).count();
        let seq = parse_seq(&frame["seq"]);
        let checker_frames = frames.iter().filter(|(sender, _)| *sender == CHECKER);
        let checker_seq = checker_frames.map(|(_, frame)| parse_seq(&frame["seq"])).max().unwrap_or(0);
        let mut verdict = Verdict::default();
        // Replacing a frame with a no-op at the same `seq` simulates a peer that ignored it, or never sent it.
        let no_op = json!({"type": "PONG", "channel": "SYSTEM", "payload": {}});
        let new_hello = json!({"type": "HAI", "seq": "1", "session": new_id(), "payload": {"haip_version": "1.1.2", "accept_major": [1], "accept_events": []}});
        match (self.defect, from, &*kind) {
            ("hello", PEER, "HAI") => frame["payload"]["haip_version"] = "0.9".into(),
            ("version" | "version/stays-open", CHECKER, "HAI") => frame["payload"]["accept_major"] = json!([1]),
            ("envelope", PEER, _) => frame["ts"] = 1.into(),
            ("ping", PEER, "PONG") => frame["payload"] = json!({}),
            ("numbering", PEER, _) => frame["seq"] = (2 * seq - 1).to_string().into(),
            ("reorder" | "duplicate", CHECKER, _) => frame["seq"] = own.len().to_string().into(),
            ("replay", PEER, _) => frame["id"] = new_id().into(),
            ("resume", PEER, "HAI") if nth == 2 => frame["payload"]["last_rx_seq"] = "99".into(),
            ("resend", CHECKER, "HAI") => frame["payload"]["last_rx_seq"] = Value::Null,
            ("credit", CHECKER, "HAI") => frame["payload"]["capabilities"]["flow_control"] = Value::Null,
            ("audio", PEER, "AUDIO_CHUNK") => parcel.audio = Some(vec![b'?'; 256].into()),
            ("audio-base64", CHECKER, "AUDIO_CHUNK") => frame["payload"]["data"] = "AAEC".into(),
            ("audio-length", CHECKER, "AUDIO_CHUNK") => frame["bin_len"] = 256.into(),
            ("ack", PEER, _) => frame["ack"] = Value::Null,
            ("behind-gap", CHECKER, "PING") => return Verdict { drop: true, ..Verdict::default() },
            ("ask-again", PEER, "REPLAY_REQUEST") if nth > 1 => frame = merge_json(frame, &no_op),
            ("gap", PEER, "REPLAY_REQUEST")
            | ("grant", PEER, "FLOW_UPDATE")
            | ("last-frame", PEER, "PING")
            | ("pause" | "pause/slow-echo", CHECKER, "PAUSE_CHANNEL")
            | ("pause/blocks-control-frames", CHECKER, "PING")
            | ("refusal", CHECKER, "NO_SUCH_TYPE") => frame = merge_json(frame, &no_op),
            ("resume-unknown" | "hello-first" | "hello-first/stays-open", CHECKER, _) => {
                frame = merge_json(frame, &new_hello)
            }
            ("takeover", CHECKER, "HAI") if nth == 2 => {
                frame = merge_json(frame, &merge_json(new_hello, &json!({"ack": "0"})))
            }
            ("rejoin", PEER, "HAI") if nth == 3 => {
                frame = merge_json(frame, &json!({"session": own[0]["session"], "seq": "9"}))
            }
            ("version/stays-open" | "hello-first/stays-open", PEER, "HAI") => {
                let code =
                    if self.defect.starts_with("version") { "VERSION_INCOMPATIBLE" } else { "PROTOCOL_VIOLATION" };
                frame = merge_json(frame, &json!({"type": "ERROR", "payload": {"code": code, "message": "not fatal"}}));
            }
            ("ping/nested-nonce", PEER, "PONG") => frame["payload"] = json!({"ping": frame["payload"]}),
            // Only the open message is deduplicated: after its end, each duplicate becomes a new frame.
            ("duplicate/after-message-end", CHECKER, _) => {
                if let Some(end) = own[..own.len() - 1].iter().position(|earlier| earlier["type"] == "MESSAGE_END") {
                    frame["seq"] = (parse_seq(&own[end]["seq"]) + own.len() - 1 - end).to_string().into();
                    if let Some(id) = frame["payload"].get_mut("message_id") {
                        *id = format!("{} again", id.as_str().unwrap()).into();
                    }
                }
            }
            ("gap/long-gaps-only" | "gap/short-gaps-only", PEER, "REPLAY_REQUEST") => {
                let parts =
                    frames.iter().filter(|(sender, frame)| *sender == CHECKER && frame["type"] == "MESSAGE_PART");
                let is_long = parts.count() > 1;
                if is_long != (self.defect == "gap/long-gaps-only") {
                    frame = merge_json(frame, &no_op);
                }
            }
            ("replay/needs-to-seq", CHECKER, "REPLAY_REQUEST") if frame["payload"]["to_seq"].is_null() => {
                frame = merge_json(frame, &no_op)
            }
            ("resume/loses-acked-frames", PEER, "HAI") if nth == 1 => frame["ack"] = "1".into(),
            ("resume/loses-acked-frames", PEER, "HAI") if nth == 2 => frame["payload"]["last_rx_seq"] = "0".into(),
            ("resume/server-restarts-seq", PEER, "HAI") if nth == 2 => frame["seq"] = "1".into(),
            ("credit/unlimited-after-grant", CHECKER, "FLOW_UPDATE")
                if frame["payload"]["add_bytes"].as_u64().unwrap_or(0) == 0 =>
            {
                frame["payload"]["add_messages"] = 1000.into()
            }
            ("credit-bytes", CHECKER, "HAI") => {
                frame["payload"]["capabilities"]["flow_control"]["initial_credit_bytes"] = (1 << 30).into()
            }
            // Longer than a fifth of the check's timeout.
            ("pause/slow-echo", PEER, "MESSAGE_START") => verdict.delay = Duration::from_secs(2),
            ("ack/past-gap", PEER, _) => frame["ack"] = checker_seq.to_string().into(),
            _ => {}
        }
        parcel.text = Some(frame.to_string().into());
        verdict
    }
}
