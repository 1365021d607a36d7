//! The Lua scripts. They order and fence followers, and never look inside a batch.

use super::keys::{Bucket, FencingToken, compute_ttl};

use crate::store::key::Key;
use crate::wire::Timestamp;
use redis::{Script, ScriptInvocation};
use std::sync::LazyLock;

/// With a `#!lua` line, a Redis that is full or read-only refuses a script before it starts, and never halfway.
/// The flag `allow-oom` runs it on a full Redis too, for what deletion and expiry need.
macro_rules! script {
    ($flags:literal, $($file:literal),+) => {
        LazyLock::new(|| Script::new(concat!("#!lua", $flags, "\n", $(include_str!(concat!("lua/", $file))),+)))
    };
}

pub(super) static OPEN: LazyLock<Script> = script!(" flags=allow-oom", "common.lua", "open.lua");
pub(super) static APPEND: LazyLock<Script> = script!("", "common.lua", "append.lua");
pub(super) static APPEND_WHILE_FULL: LazyLock<Script> = script!(" flags=allow-oom", "common.lua", "append.lua");
pub(super) static SAVE: LazyLock<Script> = script!(" flags=allow-oom", "common.lua", "save.lua");
pub(super) static POSTPONE_DUE: LazyLock<Script> = script!(" flags=allow-oom", "postpone_due.lua");
pub(super) static RENEW: LazyLock<Script> = script!(" flags=allow-oom", "common.lua", "renew.lua");
static RELEASE: LazyLock<Script> = script!(" flags=allow-oom", "common.lua", "release.lua");
pub(super) static QUARANTINE: LazyLock<Script> = script!(" flags=allow-oom", "common.lua", "quarantine.lua");
pub(super) static HEARTBEAT: LazyLock<Script> = script!(" flags=allow-oom", "heartbeat.lua");
pub(super) static PUT_SUMMARY: LazyLock<Script> =
    script!(" flags=allow-oom", "summaries/common.lua", "summaries/put.lua");
pub(super) static LIST_SUMMARIES: LazyLock<Script> =
    script!(" flags=no-writes", "summaries/common.lua", "summaries/list.lua");
pub(super) static ENQUEUE_EVENTS: LazyLock<Script> = script!("", "outbox/common.lua", "outbox/enqueue.lua");
pub(super) static CLAIM_EVENTS: LazyLock<Script> = script!(" flags=allow-oom", "outbox/common.lua", "outbox/claim.lua");
pub(super) static RELEASE_EVENT: LazyLock<Script> =
    script!(" flags=allow-oom", "outbox/common.lua", "outbox/release.lua");
pub(super) static REMOVE_EVENTS: LazyLock<Script> =
    script!(" flags=allow-oom", "outbox/common.lua", "outbox/remove.lua");
pub(super) static READ_OUTBOX_SIZE: LazyLock<Script> =
    script!(" flags=no-writes", "outbox/common.lua", "outbox/size.lua");
pub(super) static BEGIN_MIGRATION: LazyLock<Script> = script!(" flags=allow-oom", "migration/begin.lua");
pub(super) static READ_FORMAT_1: LazyLock<Script> = script!(" flags=no-writes", "common.lua", "migration/read.lua");
pub(super) static REPLACE_FORMAT_1: LazyLock<Script> =
    script!(" flags=allow-oom", "common.lua", "migration/replace.lua");
pub(super) static RESTORE_INDEX_ENTRY: LazyLock<Script> = script!(" flags=allow-oom", "migration/index.lua");

/// Prepares a call with the keys and the first argument that `common.lua` expects.
pub(super) fn prepare_invocation(script: &'static Script, key: Key, token: FencingToken) -> ScriptInvocation<'static> {
    let (bucket, mut call) = (Bucket::of(key), script.prepare_invoke());
    call.key(bucket.key(key)).key(bucket.log_key(key)).key(bucket.key("due")).key(bucket.key("open")).arg(&token.0[..]);
    call
}

/// Prepares the call that removes a follower. `saved` is the last batch that it saved, or `None` if its node is dead.
pub(super) fn prepare_release(
    key: Key,
    token: FencingToken,
    saved: Option<u64>,
    due: Option<Timestamp>,
    now: Timestamp,
) -> ScriptInvocation<'static> {
    let mut call = prepare_invocation(&RELEASE, key, token);
    let format_optional = |number: Option<u64>| number.map(|number| number.to_string()).unwrap_or_default();
    call.arg(format_optional(saved)).arg(now.0).arg(format_optional(due.map(|due| due.0)));
    call.arg(compute_ttl(now, due.unwrap_or(now)));
    call
}
