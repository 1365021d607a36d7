//! Peers with the `chat` extension, and their frames.

use crate::protocol::helpers::*;
use crate::support::*;

pub const QUERY: &str = "conversation=c&agent=bot";

pub fn chat_hello() -> Value {
    json!({"capabilities": {"extensions": ["chat"]}})
}

pub async fn connect_chat_client(gateway: &Gateway, history: &str) -> Peer {
    let peer = connect_client(gateway, &format!("{QUERY}&history={history}"), empty_object(), chat_hello()).await;
    peer.wait_for_idle().await;
    peer
}

/// A member of the shared conversation `c`.
pub async fn connect_member(gateway: &Gateway, subject: &str) -> Peer {
    connect_client(gateway, QUERY, json!({"sub": subject, "conversation": "c"}), chat_hello()).await
}

/// The summaries of the frames that a new session gets as history.
pub async fn read_history(gateway: &Gateway, history: &str, hello: Value) -> Vec<String> {
    let peer = connect_client(gateway, &format!("{QUERY}&history={history}"), empty_object(), hello).await;
    peer.wait_for_data(peer.capabilities()["history_frames"].as_u64().unwrap() as usize).await;
    peer.wait_for_idle().await;
    peer.frame_summaries()
}

/// Each of `messages` as `role: text`.
pub fn summarize_messages(messages: &Value) -> Vec<String> {
    let summarize =
        |message: &Value| format!("{}: {}", message["role"].as_str().unwrap(), message["text"].as_str().unwrap());
    messages.as_array().unwrap().iter().map(summarize).collect()
}

pub async fn read_transcript(gateway: &Gateway) -> Vec<String> {
    summarize_messages(&get_transcript(gateway).await["messages"])
}

pub trait ChatPeerExt {
    /// Returns the envelope fields of the run's frames.
    fn start_turn(&self, chat: Value) -> Value;
    /// Returns the message's id.
    fn start_request(&self, run: &Value) -> String;
    fn send_request_message(&self, run: &Value, text: &str);
    fn send_import(&self, run: &Value, id: &str, role: &str, text: &str) -> RecordedFrame;
    fn send_event(&self, run: &Value, data: &str) -> RecordedFrame;
    /// Sends a whole turn, whose request is `request PROMPT`, and waits until it is applied.
    async fn send_turn(&self, chat: Value, prompt: &str) -> Value;
    /// Waits for the turn's request or prompt, then answers with `text` and finishes the run.
    async fn answer_turn(&self, run: &Value, text: &str);
}

impl ChatPeerExt for Peer {
    fn start_turn(&self, chat: Value) -> Value {
        let run = json!({"run_id": new_id()});
        self.send_with(
            "SYSTEM",
            "RUN_STARTED",
            json!({"chat": merge_json(json!({"has_prompt": true}), &chat)}),
            &run,
            None,
        );
        run
    }

    fn start_request(&self, run: &Value) -> String {
        let id = new_id();
        self.send_with("USER", "MESSAGE_START", json!({"message_id": id, "kind": "request"}), run, None);
        id
    }

    fn send_request_message(&self, run: &Value, text: &str) {
        let id = self.start_request(run);
        self.send_part("USER", &id, text);
        self.end_message("USER", &id);
    }

    fn send_import(&self, run: &Value, id: &str, role: &str, text: &str) -> RecordedFrame {
        self.send_with("USER", "MESSAGE_IMPORT", json!({"message_id": id, "role": role, "text": text}), run, None)
    }

    fn send_event(&self, run: &Value, data: &str) -> RecordedFrame {
        self.send_with("AGENT", "EVENT", json!({"data": data}), run, None)
    }

    async fn send_turn(&self, chat: Value, prompt: &str) -> Value {
        let run = self.start_turn(chat);
        self.send_message_in_run(&run, "USER", &[prompt]).await;
        self.send_request_message(&run, &format!("request {prompt}"));
        self.ping().await;
        run
    }

    async fn answer_turn(&self, run: &Value, text: &str) {
        let is_in_run = |frame: &RecordedFrame| frame.kind() == "MESSAGE_END" && frame["run_id"] == run["run_id"];
        self.wait_until("a prompt", |state| state.in_order.iter().any(is_in_run).then_some(())).await;
        self.send_message_in_run(run, "AGENT", &[text]).await;
        self.finish_run(run);
        self.ping().await;
    }
}
