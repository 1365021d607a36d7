//! The built-in agent for OpenAI-compatible servers.

mod history;
pub mod mock;
mod pages;
mod retries;
mod runs;
mod settings;
mod streams;

use crate::support::*;
use mock::*;

/// The first request and its retries.
const MAX_ATTEMPTS: usize = 4;
const UNAVAILABLE: &str = "the model is not available";

/// A gateway whose default agent uses a mock model.
struct ModelFixture {
    mock: MockModel,
    gateway: Gateway,
}

/// What a client received in one run.
struct RunOutcome {
    text: String,
    terminal_frame: RecordedFrame,
    tool_calls: Vec<Value>,
    prompt_id: String,
}

impl ModelFixture {
    async fn start(script: Vec<Step>, flags: &[&str]) -> Self {
        let mock = MockModel::start(script).await;
        let gateway = Gateway::start(&[&["--openai-url", &mock.url, "--openai-model", "small"], flags].concat()).await;
        Self { mock, gateway }
    }

    /// Sends a prompt in a new conversation, which the model answers with `script`.
    async fn run_script(&self, script: Vec<Step>) -> RunOutcome {
        self.mock.set_script(script);
        send_prompt(&Peer::client(&self.gateway, "").await, "hello").await
    }
}

/// Sends a message and waits for the end of its answer.
async fn send_prompt(client: &Peer, prompt: &str) -> RunOutcome {
    let frame_count = client.state().in_order.len();
    let text_length = client.text("AGENT").len();
    let prompt_id = client.send_message("USER", &[prompt]).await;
    let is_terminal = |frame: &&RecordedFrame| matches!(frame.kind(), "RUN_FINISHED" | "RUN_ERROR");
    let terminal_frame = client
        .wait_until("a terminal frame", |state| state.in_order[frame_count..].iter().find(is_terminal).cloned())
        .await;
    let frames_received = client.state().in_order[frame_count..].to_vec();
    let tool_calls =
        frames_received.iter().filter(|frame| frame.kind() == "TOOL_CALL").map(|frame| frame["payload"].clone());
    RunOutcome {
        text: client.text("AGENT")[text_length..].into(),
        terminal_frame,
        tool_calls: tool_calls.collect(),
        prompt_id,
    }
}

impl RunOutcome {
    #[track_caller]
    fn assert_finished(&self, text: &str) {
        assert_eq!((&*self.text, &self.terminal_frame["payload"]), (text, &json!({"status": "OK"})));
    }

    #[track_caller]
    fn assert_rejected(&self, text: &str, message: &str) {
        let expected = json!({"code": "MODEL_FAILED", "message": message, "related_id": self.prompt_id});
        assert_eq!((&*self.text, &self.terminal_frame["payload"]), (text, &expected));
    }

    #[track_caller]
    fn assert_failed(&self, text: &str, message: &str) {
        assert_eq!(
            (&*self.text, &self.terminal_frame["payload"]),
            (text, &json!({"code": "MODEL_FAILED", "message": message}))
        );
    }
}
