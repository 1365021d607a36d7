//! The scripts in `proto/vectors`, played against an `Endpoint`.

use crate::support::{Duration, Value, json, merge_json};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use haip_gateway::internal::link::{Endpoint, Event};
use haip_gateway::wire::{Channel, Credit, Frame, FrameAssembler, InboundFrame, Kind, Timestamp};

const SESSION: &str = "0b9f6c1e-5a4d-4e0b-9c53-7f2a8d1e6b40";

struct VectorRunner {
    endpoint: Endpoint,
    now: Timestamp,
    sent: Vec<Value>,
    delivered: Vec<String>,
    highest_ack: u64,
    failed: Option<String>,
}

impl VectorRunner {
    fn run_step(&mut self, step: &Value) {
        let audio = |frame: &Value| frame["audio_base64"].as_str().map(|data| BASE64.decode(data).unwrap());
        if step["open"] == true {
            self.endpoint.open(self.now);
        } else if step["cut"] == true {
            self.endpoint.disconnect();
        } else if let Some(frame) = step.get("send") {
            self.send(frame, audio(frame));
        } else if let Some(frame) = step.get("receive") {
            self.receive(frame, audio(frame));
        } else {
            let end = self.now + Duration::from_millis(step["wait"].as_u64().expect("a step has an action"));
            while let Some(deadline) = self.endpoint.deadline().filter(|deadline| *deadline <= end) {
                assert!(deadline > self.now, "a deadline that has passed is still due");
                self.now = deadline;
                self.drain();
            }
            self.now = end;
        }
        self.drain();
    }

    fn send(&mut self, script: &Value, audio: Option<Vec<u8>>) {
        let channel = Channel::intern(script["channel"].as_str().unwrap()).unwrap();
        let kind = Kind::from_name(script["type"].as_str().unwrap()).unwrap();
        let mut frame = Frame::new(channel, kind, &script["payload"]).unwrap().in_run(script["run_id"].as_str());
        let mime = script["payload"]["mime"].as_str().unwrap_or_default();
        frame.audio = audio.and_then(|bytes| Frame::audio_chunk(channel, "", mime, bytes).audio);
        self.endpoint.send(frame);
    }

    fn receive(&mut self, script: &Value, audio: Option<Vec<u8>>) {
        let (id, ts) = (format!("in-{}", script["seq"].as_str().unwrap()), self.now.0.to_string());
        let bin_len = audio.as_ref().map(Vec::len);
        let defaults =
            json!({"id": id, "session": SESSION, "ts": ts, "channel": "SYSTEM", "payload": {}, "bin_len": bin_len});
        let (text, mut assembler) = (merge_json(defaults, script).to_string(), FrameAssembler::default());
        let mut receive = |inbound: InboundFrame<'_>| {
            if let Err(fault) = self.endpoint.receive(inbound, self.now) {
                self.fail(fault.code);
            }
        };
        assembler.push_text(&text, None, &mut receive);
        audio.iter().for_each(|bytes| receive(assembler.push_binary(bytes)));
    }

    fn fail(&mut self, code: String) {
        self.failed = Some(code);
        self.endpoint.disconnect();
    }

    fn drain(&mut self) {
        while let Some(event) = self.endpoint.poll_event() {
            if let Event::Frame(seq, _) = event {
                self.delivered.push(seq.to_string());
            }
        }
        loop {
            let transmit = match self.endpoint.poll_transmit(self.now) {
                Ok(Some(transmit)) => transmit,
                Ok(None) => return,
                Err(fault) => return self.fail(fault.code),
            };
            let mut frame: Value = serde_json::from_str(&transmit.text).unwrap();
            self.highest_ack = self.highest_ack.max(frame["ack"].as_str().unwrap().parse().unwrap());
            if let Some(bytes) = transmit.audio {
                frame["audio_base64"] = BASE64.encode(bytes).into();
            }
            self.sent.extend((frame["type"] != "FLOW_UPDATE").then_some(frame));
        }
    }
}

/// `actual`, without the keys that `expected` does not mention.
fn select_expected_keys(actual: &Value, expected: &Value) -> Value {
    match (actual, expected) {
        (Value::Object(_), Value::Object(keys)) => {
            keys.iter().map(|(key, value)| (key.clone(), select_expected_keys(&actual[key], value))).collect()
        }
        _ => actual.clone(),
    }
}

fn run_case(case: &Value, file: &str) {
    let endpoint = Endpoint::new(SESSION.into(), Some(Credit::new(1000, 4 << 20)));
    let (sent, delivered) = (Vec::new(), Vec::new());
    let mut runner =
        VectorRunner { endpoint, now: Timestamp(1_700_000_000_000), sent, delivered, highest_ack: 0, failed: None };
    for (index, step) in case["steps"].as_array().unwrap().iter().enumerate() {
        runner.run_step(step);
        let location = format!("{file}: {}, step {}", case["name"], index + 1);
        let list = |name: &str| step.get(name).cloned().unwrap_or(json!([]));
        let sent: Value =
            runner.sent.drain(..).enumerate().map(|(at, f)| select_expected_keys(&f, &step["sent"][at])).collect();
        assert_eq!(sent, list("sent"), "{location}");
        assert_eq!(runner.delivered.drain(..).collect::<Value>(), list("delivered"), "{location}");
        assert_eq!(runner.failed.as_deref(), step["failed"].as_str(), "{location}");
        assert!(runner.highest_ack >= step["acked"].as_str().map_or(0, |ack| ack.parse().unwrap()), "{location}");
    }
}

#[test]
fn an_endpoint_passes_every_vector() {
    let mut cases = 0;
    for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/proto/vectors")).unwrap() {
        let entry = entry.unwrap();
        let file: Value = serde_json::from_slice(&std::fs::read(entry.path()).unwrap()).unwrap();
        for case in file["cases"].as_array().unwrap() {
            run_case(case, &entry.file_name().to_string_lossy());
            cases += 1;
        }
    }
    assert!(cases > 0);
}
