//! The gateway inside another program, with an agent of that program's own.
//!
//! ```sh
//! export HAIP_JWT_SECRET=$(openssl rand -hex 32)
//! cargo run --example embedded -- ./data 127.0.0.1:8080 &
//! haip chat --url http://127.0.0.1:8080
//! ```

use anyhow::Context;
use haip_gateway::agent::{Agent, Prompt, Reply, async_trait};
use haip_gateway::server::{Auth, Gateway, Settings, bind};
use haip_gateway::store::EmbeddedStore;
use haip_gateway::wire::Fault;
use std::env;
use std::sync::Arc;

/// Answers with the message's word count and the number of earlier messages.
struct Counter;

#[async_trait]
impl Agent for Counter {
    async fn answer(&self, prompt: Prompt, reply: &mut Reply) -> Result<(), Fault> {
        reply.text(&format!("Words: {}. ", prompt.text.split_whitespace().count())).await;
        reply.text(&format!("Earlier messages: {}.", prompt.history.len())).await;
        Ok(())
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let (data_directory, address) =
        env::args().nth(1).zip(env::args().nth(2)).context("usage: embedded DATA_DIRECTORY ADDRESS")?;
    let auth = Auth::from_secret(env::var("HAIP_JWT_SECRET").context("set HAIP_JWT_SECRET")?.as_bytes())?;
    let store = Arc::new(EmbeddedStore::open(data_directory.as_ref(), false)?);
    let listener = bind(address.parse()?)?;
    println!("listening on http://{}", listener.local_addr()?);

    let settings = Settings { default_agent: "counter".into(), ..Settings::default() };
    let gateway = Gateway::new(store, auth, settings).agent("counter", Counter);
    Ok(gateway.serve(listener, async { _ = tokio::signal::ctrl_c().await }).await?)
}
