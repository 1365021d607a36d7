//! The agent that returns its input.

use super::interface::{Agent, Prompt};
use super::reply::{Outlet, Reply};
use crate::wire::{Channel, Fault, Frame, derive_uuid};
use async_trait::async_trait;

/// A longer text is split into larger parts, not into more of them.
const MAX_PARTS: usize = 256;

/// Streams each text message back word by word, and returns each audio chunk unchanged.
#[derive(Clone, Copy, Debug, Default)]
pub struct Echo;

#[async_trait]
impl Agent for Echo {
    async fn answer(&self, prompt: Prompt, reply: &mut Reply) -> Result<(), Fault> {
        let (mut remainder, min_part_bytes) = (prompt.text.as_str(), prompt.text.len() / MAX_PARTS);
        loop {
            let search_start = remainder.ceil_char_boundary(min_part_bytes);
            let separator = remainder[search_start..].find([' ', '\n']);
            let part;
            (part, remainder) = remainder.split_at(separator.map_or(remainder.len(), |index| search_start + index + 1));
            reply.text(part).await;
            if remainder.is_empty() {
                return Ok(());
            }
        }
    }

    fn hear(&self, frame: Frame<'static>, outlet: &Outlet) {
        // Derived from the client's message id, so that the response stays one message across a restart.
        let id = derive_uuid(xxhash_rust::xxh3::xxh3_64(frame.topic().as_bytes()), 0).to_string();
        let response = match frame.audio {
            Some(audio) => Frame::audio_chunk(Channel::AUDIO_OUT, &id, &audio.mime, audio.bytes.into_owned()),
            None => Frame::message_end(Channel::AUDIO_OUT, &id),
        };
        outlet.send(response.in_run(frame.run_id.as_deref()));
    }
}
