//! Migrates Redis from format 1.
//!
//! The format in the membership hash changes first, once no node of format 1 is alive, and such a node refuses to run
//! from then on. Each conversation is then replaced by one script call, which fails if the conversation has changed
//! since it was read, and which removes its followers. So a format-1 node that was only frozen can write to no
//! converted conversation, any number of nodes can migrate concurrently, and a rerun continues after a kill.

use super::keys::{Bucket, MEMBERSHIP_BUCKET, blob_field, compute_ttl, index_entry_key, membership_key, parse_key};
use super::membership::{MEMBERSHIP_TTL, NODE_TIMEOUT};
use super::node::Node;
use super::scripts::{BEGIN_MIGRATION, READ_FORMAT_1, REPLACE_FORMAT_1, RESTORE_INDEX_ENTRY, prepare_invocation};
use super::summaries::put_summary;
use crate::format::v1::ConvertedConversation;
use crate::store::error::StoreError;
use crate::store::key::Key;
use crate::store::migration::{
    MigrationProgress, add_preview, build_summary, convert_blob, convert_conversation, log_corrupt_conversation,
};
use crate::wire::Timestamp;
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use redis::{ScriptInvocation, cmd};
use std::collections::HashMap;
use std::time::Duration;

const OLD_NODE_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Each conversation is in memory twice while it is converted.
const CONVERSION_CONCURRENCY: usize = 4;

/// The fields of a conversation's hash.
type Fields = HashMap<String, Vec<u8>>;

/// Migrates every conversation, unless Redis is of format 2 already. It first waits for format-1 nodes to stop.
pub(super) async fn migrate_all(node: &Node) -> Result<(), StoreError> {
    if !begin_migration(node).await? {
        return Ok(());
    }
    // Every conversation is a member of its bucket's `due` set.
    let count_conversations =
        async |bucket: Bucket| node.routes.get_shard(bucket)?.query::<usize>(cmd("ZCARD").arg(bucket.key("due"))).await;
    let total: usize = try_join_all(Bucket::all().map(count_conversations)).await?.iter().sum();
    if total > 0 {
        let mut progress = MigrationProgress::start(total);
        for bucket in Bucket::all_from_random_start() {
            let list = cmd("ZRANGE").arg(bucket.key("due")).arg((0, -1)).take();
            let members: Vec<Vec<u8>> = node.routes.get_shard(bucket)?.query(&list).await?;
            let keys: Vec<Key> = members.iter().filter_map(|member| parse_key(member)).collect();
            let mut conversions =
                stream::iter(keys).map(|key| migrate_conversation(node, key)).buffer_unordered(CONVERSION_CONCURRENCY);
            while conversions.try_next().await?.is_some() {
                progress.advance(1);
            }
        }
        progress.finish();
    }
    node.routes.get_shard(MEMBERSHIP_BUCKET)?.query(cmd("HDEL").arg(membership_key()).arg("migrating")).await
}

/// Returns whether conversations of format 1 may remain.
async fn begin_migration(node: &Node) -> Result<bool, StoreError> {
    let mut logged_count = 0;
    loop {
        let (capacity, mut call) = (node.routes.check_capacity(), BEGIN_MIGRATION.key(membership_key()));
        call.arg(NODE_TIMEOUT.as_millis() as u64).arg(MEMBERSHIP_TTL.as_millis() as u64).arg(capacity.is_ok());
        let (status, old_node_count): (String, usize) = node.routes.get_shard(MEMBERSHIP_BUCKET)?.invoke(&call).await?;
        match (status.as_str(), capacity) {
            ("complete", _) => return Ok(false),
            ("migrating", _) => return Ok(true),
            (_, Err(error)) => {
                return Err(StoreError::InvalidConfig(format!(
                    "cannot set up format 2, and the data is unchanged: {error}"
                )));
            }
            _ if old_node_count == logged_count => {}
            _ => tracing::warn!(old_node_count, "waiting to migrate Redis to format 2: stop every node of format 1"),
        }
        logged_count = old_node_count;
        tokio::time::sleep(OLD_NODE_POLL_INTERVAL).await;
    }
}

/// Converts the conversation `key` if it is of format 1.
pub(super) async fn migrate_conversation(node: &Node, key: Key) -> Result<(), StoreError> {
    let (shard, token) = (node.routes.get_shard(Bucket::of(key))?, node.issue_token());
    loop {
        let stored: Option<(Fields, bool, Vec<Vec<u8>>)> =
            shard.invoke(&prepare_invocation(&READ_FORMAT_1, key, token)).await?;
        let Some((fields, is_log_complete, batches)) = stored else { return Ok(()) };
        let converted = if is_log_complete {
            convert_conversation(key, fields.get("snapshot").map(Vec::as_slice), batches.iter().map(Vec::as_slice))
        } else {
            log_corrupt_conversation(key, &StoreError::Corrupt("part of its stream is missing".into()));
            None
        };
        let (mut call, now) = (prepare_invocation(&REPLACE_FORMAT_1, key, token), node.clock.now());
        for name in ["head", "writer", "covers"] {
            call.arg(fields.get(name).map_or(&[][..], Vec::as_slice));
        }
        match converted {
            Some(mut converted) => {
                add_preview(&mut converted, |id| fields.get(&blob_field(id)).cloned());
                restore_index_entries(node, key, &converted).await?;
                if let Some((owner, summary)) = build_summary(&converted).filter(|_| converted.deadline.is_some()) {
                    put_summary(node, owner, key, Some(summary)).await?;
                }
                add_converted_arguments(&mut call, key, converted, &fields, now);
            }
            None => _ = call.arg("corrupt").arg(now.0).arg(compute_ttl(now, now)),
        }
        if shard.invoke(&call).await? {
            return Ok(());
        }
    }
}

fn add_converted_arguments(
    call: &mut ScriptInvocation<'_>,
    key: Key,
    converted: ConvertedConversation,
    fields: &Fields,
    now: Timestamp,
) {
    let Some(due) = converted.deadline else {
        call.arg("empty");
        return;
    };
    call.arg("converted").arg(due.0).arg(compute_ttl(now, due));
    call.arg("snapshot").arg(converted.snapshot).arg("expires").arg(converted.expires_at.0);
    let convert_retained = |id| Some((id, convert_blob(key, id, fields.get(&blob_field(id)).map(Vec::as_slice))?));
    for (id, blob) in converted.retained_blobs.into_iter().filter_map(convert_retained).chain(converted.new_blobs) {
        call.arg(blob_field(id)).arg(blob);
    }
}

/// A format-1 node that was killed may have appended a batch, and not yet stored the index entries that it creates.
async fn restore_index_entries(node: &Node, key: Key, converted: &ConvertedConversation) -> Result<(), StoreError> {
    let ttl = converted.lookup_keys_expire_at.0.saturating_sub(node.clock.now().0).max(1);
    for lookup_key in &converted.lookup_keys {
        let lookup_key = Key::from(lookup_key);
        let mut call = RESTORE_INDEX_ENTRY.key(index_entry_key(lookup_key));
        call.arg(key.to_string()).arg(ttl);
        node.routes.get_shard(Bucket::of(lookup_key))?.invoke::<()>(&call).await?;
    }
    Ok(())
}
