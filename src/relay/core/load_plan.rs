//! Which blobs a cache key needs, and how they are decoded.

use super::read_cache::{CacheItems, CacheKey, CacheValue};
use crate::conversation::history::HistoryReadPlan;
use crate::conversation::{BlobId, Block, BlockInfo, Conversation, DecodeError};
use crate::wire::ExtensionSet;

/// How much of the log one load reads.
const READ_AHEAD_BYTES: u64 = 128 << 10;

pub(crate) struct LoadPlan {
    key: CacheKey,
    source: Source,
}

enum Source {
    Blocks(Vec<BlockInfo>),
    Compacted(Vec<BlockInfo>),
    SentLog(BlobId),
    History(HistoryReadPlan, ExtensionSet),
    Context(HistoryReadPlan),
}

impl LoadPlan {
    /// Returns `None` if the conversation no longer has what `key` names.
    pub fn new(conversation: &Conversation, key: CacheKey) -> Option<Self> {
        let log = conversation.log();
        let source = match key {
            CacheKey::Block(first) => {
                let mut total_size = 0;
                let is_within_read_ahead = |info: &&BlockInfo| {
                    total_size += info.size();
                    total_size - info.size() < READ_AHEAD_BYTES
                };
                let blocks = log.blocks_from(first.max(log.start_offset()));
                Source::Blocks(blocks.take_while(is_within_read_ahead).copied().collect())
            }
            CacheKey::SentLog(block_id) => Source::SentLog(log.sent_log_blob(block_id)?),
            CacheKey::Compacted(first) => Source::Compacted(log.list_history_blocks_around(first, READ_AHEAD_BYTES)),
            CacheKey::History(session_number, start) => {
                let session = conversation.session(session_number)?;
                Source::History(conversation.plan_segment_read(session, start)?, session.extensions)
            }
            CacheKey::Context(session_number) => {
                Source::Context(conversation.plan_context_read(conversation.session(session_number)?))
            }
        };
        Some(Self { key, source })
    }

    pub fn blob_ids(&self) -> Vec<BlobId> {
        match &self.source {
            Source::Blocks(blocks) => blocks.iter().flat_map(BlockInfo::blobs).collect(),
            Source::Compacted(blocks) => blocks.iter().filter_map(BlockInfo::history_blob).collect(),
            Source::SentLog(blob_id) => vec![*blob_id],
            Source::History(plan, _) | Source::Context(plan) => plan.blobs().to_vec(),
        }
    }

    /// Whether [`decode`](Self::decode) can take too long for a thread that also serves sockets.
    pub fn is_cpu_intensive(&self) -> bool {
        matches!(self.source, Source::History(..) | Source::Context(_))
    }

    /// `blobs` are those of [`blob_ids`](Self::blob_ids), in that order.
    pub fn decode(self, blobs: Vec<Vec<u8>>) -> Result<CacheItems, DecodeError> {
        let value = match self.source {
            Source::Blocks(blocks) => {
                let mut blobs = blobs.into_iter();
                let decode_block = |info: &BlockInfo| {
                    let block = Block::from_blobs(blobs.by_ref().take(info.blobs().count()))?;
                    Ok((CacheKey::Block(info.first), CacheValue::Entries(block)))
                };
                return blocks.iter().map(decode_block).collect();
            }
            Source::Compacted(blocks) => {
                let decode_block = |(info, blob): (&BlockInfo, Vec<u8>)| {
                    Ok((CacheKey::Compacted(info.first), CacheValue::Entries(Block::from_blobs([blob])?)))
                };
                return blocks.iter().zip(blobs).map(decode_block).collect();
            }
            Source::SentLog(_) => CacheValue::SentLog(blobs.concat()),
            Source::History(plan, extensions) => CacheValue::Entries(plan.frames(blobs, extensions)?),
            Source::Context(plan) => {
                CacheValue::Context(plan.messages(blobs)?.into_iter().map(|message| message.past).collect())
            }
        };
        Ok(vec![(self.key, value)])
    }
}
