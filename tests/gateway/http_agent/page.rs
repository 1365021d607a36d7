//! A scripted client with the `chat` extension.

use crate::support::*;
use std::collections::HashMap;

pub struct Page {
    pub peer: Peer,
    protocol: &'static str,
}

/// The frames that a page received in one run.
pub struct RunFrames {
    pub run_id: String,
    pub frames: Vec<RecordedFrame>,
}

pub fn build_ui_message(id: &str, role: &str, text: &str) -> Value {
    json!({"id": id, "role": role, "parts": [{"type": "text", "text": text}]})
}

impl Page {
    /// Joins the conversation `c`, whose agent is `bot`.
    pub async fn open(gateway: &Gateway, protocol: &'static str, claims: Value) -> Self {
        Self::open_with_query(gateway, protocol, claims, "agent=bot&conversation=c").await
    }

    pub async fn open_with_query(gateway: &Gateway, protocol: &'static str, claims: Value, query: &str) -> Self {
        let peer = Peer::dial(gateway, query, claims).await;
        peer.handshake(json!({"capabilities": {"extensions": ["chat"]}})).await;
        Self { peer, protocol }
    }

    /// Sends a turn whose request message is `request`, and returns the run's id.
    pub async fn send_raw_turn(&self, base: Option<&str>, prompt: Option<&str>, request: &str) -> String {
        let (run_id, request_id) = (new_id(), new_id());
        let (envelope, mut chat) = (json!({"run_id": run_id}), json!({"has_prompt": prompt.is_some()}));
        if let Some(base) = base {
            chat["base"] = base.into();
        }
        let mut frames = vec![("SYSTEM", "RUN_STARTED", json!({"chat": chat}))];
        if let Some(text) = prompt {
            let id = new_id();
            frames.push(("USER", "MESSAGE_START", json!({"message_id": id, "text": text})));
            frames.push(("USER", "MESSAGE_END", json!({"message_id": id})));
        }
        frames.push(("USER", "MESSAGE_START", json!({"message_id": request_id, "kind": "request"})));
        frames.push(("USER", "MESSAGE_PART", json!({"message_id": request_id, "text": request})));
        frames.push(("USER", "MESSAGE_END", json!({"message_id": request_id})));
        for (channel, kind, payload) in frames {
            self.peer.send_with_credit(channel, kind, payload, &envelope, None).await;
        }
        run_id
    }

    /// `items` are the literals and ranges of the request's list.
    pub async fn send_turn(&self, base: Option<&str>, prompt: Option<&str>, items: Value) -> String {
        let request = json!({"protocol": self.protocol, "body": {"id": "c", "messages": null}, "messages": items});
        self.send_raw_turn(base, prompt, &request.to_string()).await
    }

    pub async fn run_turn(&self, base: Option<&str>, prompt: Option<&str>, items: Value) -> RunFrames {
        self.wait_for_run(&self.send_turn(base, prompt, items).await).await
    }

    /// Sends a list of one AI SDK message.
    pub async fn send_prompt(&self, text: &str) -> String {
        self.send_turn(None, Some(text), json!([build_ui_message(&new_id(), "user", text)])).await
    }

    pub async fn run_prompt(&self, text: &str) -> RunFrames {
        self.wait_for_run(&self.send_prompt(text).await).await
    }

    pub async fn wait_for_run(&self, run_id: &str) -> RunFrames {
        let collect_frames = |state: &PeerState| {
            let frames = state.in_order.iter().filter(|frame| frame["run_id"] == run_id);
            let is_ended = frames.clone().any(|frame| matches!(frame.kind(), "RUN_FINISHED" | "RUN_ERROR"));
            is_ended.then(|| frames.cloned().collect())
        };
        RunFrames { run_id: run_id.into(), frames: self.peer.wait_until("the run's end", collect_frames).await }
    }
}

impl RunFrames {
    /// The payload of the terminal frame.
    pub fn outcome(&self) -> Value {
        self.frames.last().unwrap()["payload"].clone()
    }

    pub fn list_payloads(&self, kind: &str) -> Vec<Value> {
        self.frames.iter().filter(|frame| frame.kind() == kind).map(|frame| frame["payload"].clone()).collect()
    }

    /// Restores the route's events, as a chat client does.
    pub fn decode_events(&self) -> Vec<Value> {
        let (mut events, mut templates, mut data) = (Vec::new(), HashMap::new(), String::new());
        for frame in &self.frames {
            let (payload, message_id) = (&frame["payload"], frame["payload"]["message_id"].as_str());
            if frame.kind() == "EVENT" {
                data += payload["data"].as_str().unwrap();
                if payload["more"].is_null() {
                    let event: Value = serde_json::from_str(&std::mem::take(&mut data)).unwrap();
                    match message_id {
                        Some(id) => _ = templates.insert(id, event),
                        None => events.push(event),
                    }
                }
            } else if let Some((template, text)) = message_id.and_then(|id| templates.get(id)).zip(payload.get("text"))
            {
                events.push(merge_json(template.clone(), &json!({"delta": text})));
            }
        }
        events
    }

    #[track_caller]
    pub fn assert_finished(&self) {
        assert_eq!(self.outcome(), json!({"status": "OK"}));
    }

    #[track_caller]
    pub fn assert_failed(&self, message: &str) {
        assert_eq!(self.outcome(), json!({"code": "AGENT_FAILED", "message": message}));
    }
}
