//! An agent slow enough to interrupt by hand.

use super::echo::Echo;
use super::interface::{Agent, Prompt};
use super::reply::{Outlet, Reply};
use crate::wire::{Fault, Frame};
use async_trait::async_trait;
use std::time::Duration;

const WORD_INTERVAL: Duration = Duration::from_millis(80);
const MAX_QUOTED_CHARS: usize = 200;
const RESPONSE_TEXT: &str = "I am the demo agent, and I have no model behind me. I only talk slowly, so that you have time \
    to get in the way. Cut the connection now and this answer will carry on from the very word where it stopped. \
    Reload the page, or open the same conversation on another device, and you will get what I have said so far and \
    then the rest, with nothing doubled. Pause my channel and the words will wait for you in the log. Press Stop \
    and I will stop at once, for everyone who is listening. When you want real answers, point the gateway at a \
    model server or connect a worker of your own. That is all I have to say.";

/// Quotes each message and then streams text for ten seconds. Audio is returned as by [`Echo`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Demo;

#[async_trait]
impl Agent for Demo {
    async fn answer(&self, prompt: Prompt, reply: &mut Reply) -> Result<(), Fault> {
        let quoted: String = prompt.text.chars().take(MAX_QUOTED_CHARS).collect();
        reply.text(&format!("You said: “{quoted}”\n\n")).await;
        for word in RESPONSE_TEXT.split_inclusive(' ') {
            tokio::time::sleep(WORD_INTERVAL).await;
            reply.text(word).await;
        }
        Ok(())
    }

    fn hear(&self, frame: Frame<'static>, outlet: &Outlet) {
        Echo.hear(frame, outlet);
    }
}
