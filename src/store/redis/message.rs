//! The messages on a node's channels. Batches that arrive this way save a round trip; the stream stays authoritative.
//!
//! A message is a one-byte kind, a conversation key in hex, and a body. A node ignores a kind that it does not know.

use super::keys::{BatchId, FencingToken, parse_key};
use crate::store::key::Key;

pub(super) enum Message {
    /// Kind `B` carries the new batches. Kind `P` has none, and the stream must be read.
    Appended(Key, Option<BatchNotification>),
    /// Kind `S`: the conversation needs an agent for which this node has a worker.
    Dispatch(Key),
}

/// Batches that another node has just appended.
pub(super) struct BatchNotification {
    /// The batch that precedes them.
    pub previous: BatchId,
    pub writer: FencingToken,
    pub batches: Vec<Vec<u8>>,
}

impl Message {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (kind, rest) = bytes.split_first()?;
        let (key, body) = rest.split_first_chunk::<32>()?;
        let key = parse_key(key)?;
        match kind {
            b'B' => Some(Self::Appended(key, BatchNotification::parse(body))),
            b'P' => Some(Self::Appended(key, None)),
            b'S' => Some(Self::Dispatch(key)),
            _ => None,
        }
    }

    pub fn encode_dispatch(key: Key) -> String {
        format!("S{key}")
    }
}

impl BatchNotification {
    /// Parses what `append.lua` publishes.
    fn parse(bytes: &[u8]) -> Option<Self> {
        let (previous_writer, rest) = bytes.split_first_chunk()?;
        let (writer, rest) = rest.split_first_chunk()?;
        let (number, mut rest) = rest.split_first_chunk()?;
        let mut batches = Vec::new();
        while let Some((length, body)) = rest.split_first_chunk() {
            let batch;
            (batch, rest) = body.split_at_checked(u32::from_be_bytes(*length) as usize)?;
            batches.push(batch.to_vec());
        }
        let previous = BatchId { number: u64::from_be_bytes(*number), writer: FencingToken(*previous_writer) };
        Some(Self { previous, writer: FencingToken(*writer), batches })
    }
}
