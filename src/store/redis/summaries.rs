//! Each owner's summaries, in the owner's bucket. `lua/summaries/common.lua` describes the keys.

use super::keys::{Bucket, compute_ttl, parse_key};
use super::node::Node;
use super::scripts::{LIST_SUMMARIES, PUT_SUMMARY};
use crate::store::error::StoreError;
use crate::store::key::Key;
use crate::store::summary::{ConversationSummary, SummaryCursor};
use crate::wire::Timestamp;
use redis::{Script, ScriptInvocation, cmd};

/// A summary's conversation, stored bytes, `active_at`, `expires_at` and listing.
type SummaryRow = (Vec<u8>, u64, u64, u64, Vec<u8>);

pub(super) async fn put_summary(
    node: &Node,
    owner: Key,
    key: Key,
    summary: Option<ConversationSummary>,
) -> Result<u64, StoreError> {
    let (mut call, now) = (prepare_invocation(&PUT_SUMMARY, owner), node.clock.now());
    // A summary outlives its conversation only if the conversation's keys have expired by their TTL.
    call.arg(key.to_string()).arg(now.0.saturating_sub(compute_ttl(now, now)));
    if let Some(ConversationSummary { stored_bytes, active_at, expires_at, listing }) = summary {
        call.arg(stored_bytes).arg(active_at.0).arg(expires_at.0).arg(listing).arg(compute_ttl(now, expires_at));
    }
    node.routes.get_shard(Bucket::of(owner))?.invoke(&call).await
}

pub(super) async fn read_stored_bytes(node: &Node, owner: Key) -> Result<u64, StoreError> {
    let shard = node.routes.get_shard(Bucket::of(owner))?;
    Ok(shard.query::<Option<u64>>(cmd("HGET").arg(build_summaries_key(owner)).arg("total")).await?.unwrap_or(0))
}

pub(super) async fn list_summaries(
    node: &Node,
    owner: Key,
    after: Option<SummaryCursor>,
    limit: usize,
) -> Result<Vec<(Key, ConversationSummary)>, StoreError> {
    let mut call = prepare_invocation(&LIST_SUMMARIES, owner);
    call.arg(after.map_or_else(|| "+".into(), |after| format!("({:020}{}", after.active_at.0, after.key)));
    call.arg(i64::try_from(limit).unwrap_or(i64::MAX));
    let rows: Vec<SummaryRow> = node.routes.get_shard(Bucket::of(owner))?.invoke(&call).await?;
    let parse_row = |(key, stored_bytes, active_at, expires_at, listing): SummaryRow| {
        let (active_at, expires_at) = (Timestamp(active_at), Timestamp(expires_at));
        Some((parse_key(&key)?, ConversationSummary { stored_bytes, active_at, expires_at, listing }))
    };
    Ok(rows.into_iter().filter_map(parse_row).collect())
}

fn build_summaries_key(owner: Key) -> String {
    Bucket::of(owner).key(format_args!("owner:{owner}:summaries"))
}

fn prepare_invocation(script: &'static Script, owner: Key) -> ScriptInvocation<'static> {
    let mut call = script.key(build_summaries_key(owner));
    call.key(Bucket::of(owner).key(format_args!("owner:{owner}:activity")));
    call
}
