//! The built-in agent for AI SDK and AG-UI routes.

mod drain;
mod events;
mod failures;
mod growth;
pub mod page;
mod requests;
mod senders;
mod worker_route;

use crate::openai::mock::*;
use crate::support::*;
use page::*;
use tempfile::NamedTempFile;

/// A gateway whose agent `bot` posts to a mock route.
struct RouteFixture {
    route: MockModel,
    gateway: Gateway,
    protocol: &'static str,
    _config: NamedTempFile,
}

impl RouteFixture {
    /// `table` is appended to the agent's table.
    async fn start(protocol: &'static str, script: Vec<Step>, table: &str, flags: &[&str]) -> Self {
        let (route, config) = (MockModel::start(script).await, NamedTempFile::new().unwrap());
        let toml = format!("[agents.bot]\nprotocol = '{protocol}'\nurl = '{}/api/chat'\n{table}", route.url);
        std::fs::write(&config, toml).unwrap();
        let gateway = Gateway::start(&[&["--config", config.path().to_str().unwrap()], flags].concat()).await;
        Self { route, gateway, protocol, _config: config }
    }

    /// An AI SDK route that answers "hello".
    async fn start_default() -> Self {
        Self::start("ai-sdk", build_answer("hello"), "", &[]).await
    }

    async fn open_page(&self) -> Page {
        Page::open(&self.gateway, self.protocol, json!({})).await
    }

    async fn connect_plain_client(&self) -> Peer {
        Peer::client(&self.gateway, "agent=bot&conversation=c").await
    }
}

fn send_event(event: Value) -> Step {
    send_raw(format!("data: {event}\n\n"))
}

fn send_text_delta(text: &str) -> Step {
    send_event(json!({"type": "text-delta", "id": "t", "delta": text}))
}

fn build_answer(text: &str) -> Vec<Step> {
    vec![send_text_delta(text), send_event(json!({"type": "finish"})), send_raw(DONE)]
}

/// The texts of the AI SDK messages in a request.
fn list_texts(request: &Request) -> Vec<&str> {
    let messages = request.body["messages"].as_array().unwrap();
    messages.iter().map(|message| message["parts"][0]["text"].as_str().unwrap()).collect()
}
