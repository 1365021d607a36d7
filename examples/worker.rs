//! An agent worker that answers each message in capitals, word by word.
//!
//! ```sh
//! HAIP_TOKEN=$(haip token --role agent) cargo run --example worker
//! haip chat --agent shout
//! ```

use anyhow::Context;
use haip_gateway::client::{Conversation, Error, Event, Options, Sender, Worker};
use haip_gateway::wire::Kind;
use std::collections::HashMap;
use std::env;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let url = env::var("HAIP_URL").unwrap_or_else(|_| "http://127.0.0.1:8080".into());
    let token = env::var("HAIP_TOKEN").context("set HAIP_TOKEN to the output of `haip token --role agent`")?;
    let mut worker = Worker::connect(Options::new(&url, token)?, "shout").await?;
    println!("serving the agent shout");
    loop {
        tokio::spawn(serve(worker.accept().await?));
    }
}

/// Ends with an error when the gateway releases the conversation.
async fn serve(mut conversation: Conversation) -> Result<(), Error> {
    let mut prompts = HashMap::<String, String>::new();
    loop {
        let Event::Frame(frame) = conversation.next_event().await? else { continue };
        match frame.kind {
            Kind::MessageStart | Kind::MessagePart => {
                *prompts.entry(frame.topic().into()).or_default() += &frame.text()
            }
            Kind::MessageEnd => {
                if let Some(prompt) = prompts.remove(&*frame.topic()) {
                    answer(&conversation, &prompt, frame.run_id.as_deref()).await?;
                }
            }
            _ => {}
        }
    }
}

async fn answer(sender: &Sender, prompt: &str, run_id: Option<&str>) -> Result<(), Error> {
    let run_id = match run_id {
        Some(run_id) => run_id.to_owned(),
        None => sender.start_run().await?.0,
    };
    let mut message = sender.stream_text(Some(&run_id));
    for word in prompt.split_inclusive(' ') {
        message.write(&word.to_uppercase()).await?;
    }
    message.end().await?;
    sender.finish_run(&run_id, Ok(())).await?;
    Ok(())
}
