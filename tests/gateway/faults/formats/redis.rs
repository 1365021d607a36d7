//! The Redis store's fixtures, and its migration. A fixture holds each key's `DUMP` without its TTL, so it never expires.

use super::scenario::*;
use crate::support::*;
use base64::prelude::{BASE64_STANDARD, Engine};
use haip_gateway::store::{Key, RedisOptions, RedisStore, StoreError};
use redis::cmd;
use std::collections::BTreeMap;
use std::process::Stdio;

const RESTORED_TTL_MS: u64 = 3_600_000;
/// Enough conversations for a migration to be killed halfway.
const COPY_COUNT: usize = 1500;

async fn dump_keys(redis: &Redis) -> BTreeMap<String, String> {
    let mut dumps = BTreeMap::new();
    for key in redis.query::<Vec<String>>("KEYS *").await {
        dumps.insert(key.clone(), BASE64_STANDARD.encode(redis.query::<Vec<u8>>(&format!("DUMP {key}")).await));
    }
    dumps
}

/// Restores each key on the one of `servers` that accepts it, and returns the fixture's expected values.
async fn load_fixture(version: u32, servers: &[Redis]) -> Value {
    let directory = get_fixture_path(&format!("redis-{version}"));
    for (key, dump) in read_json(&directory.join("keys.json")).as_object().unwrap() {
        let restore = cmd("RESTORE")
            .arg(key)
            .arg(RESTORED_TTL_MS)
            .arg(BASE64_STANDARD.decode(dump.as_str().unwrap()).unwrap())
            .take();
        let results = futures::future::join_all(servers.iter().map(|server| server.execute::<()>(&restore))).await;
        assert_eq!(results.iter().flatten().count(), 1, "{key}: {results:?}");
    }
    read_json(&directory.join("expected.json"))
}

async fn start_with_format_1() -> (Redis, Value) {
    let redis = Redis::start().await;
    let expected = load_fixture(1, std::slice::from_ref(&redis)).await;
    (redis, expected)
}

async fn start_gateway(url: &str, flags: &[&str]) -> Gateway {
    Gateway::start(&[&["--store", url], &LIMITS[..], flags].concat()).await
}

async fn connect_store(redis: &Redis) -> Result<RedisStore, StoreError> {
    RedisStore::connect(&RedisOptions { urls: vec![redis.url()], ..RedisOptions::default() }).await
}

async fn find_key(redis: &Redis, pattern: &str) -> String {
    redis.query::<Vec<String>>(&format!("KEYS {pattern}")).await.concat()
}

/// Returns the bucket prefix and the id that form the key of the hash of conversation `name`.
async fn find_conversation(redis: &Redis, name: &str) -> (String, String) {
    let id = Key::from_parts(&["conversation", "ada", name]).to_string();
    (find_key(redis, &format!("*:{id}")).await.strip_suffix(&id).unwrap().into(), id)
}

async fn count_conversations(redis: &Redis, version: u32) -> usize {
    let script = "local count = 0
                  for _, key in ipairs(redis.call('KEYS', '*')) do
                    if #key > 32 and redis.pcall('HGET', key, 'format') == ARGV[1] then count = count + 1 end
                  end
                  return count";
    redis.execute(cmd("EVAL").arg(script).arg(0).arg(version)).await.unwrap()
}

#[tokio::test]
#[ignore = "it writes the fixture of a new format, which is then committed"]
async fn write_fixture() {
    let redis = Redis::start().await;
    let expected = record_scenario(&mut start_gateway(&redis.url(), &[]).await).await;
    let version: u32 = redis.query(&format!("HGET {} format", find_key(&redis, "*:nodes").await)).await;
    let directory = get_fixture_path(&format!("redis-{version}"));
    std::fs::create_dir(&directory).expect("the fixture of a released format never changes");
    std::fs::write(directory.join("keys.json"), json!(dump_keys(&redis).await).to_string()).unwrap();
    std::fs::write(directory.join("expected.json"), expected.to_string()).unwrap();
}

#[tokio::test]
async fn the_fixture_of_each_format_opens_and_its_sessions_continue() {
    for version in 1..=haip_gateway::store::FORMAT_VERSION {
        let redis = [Redis::start().await];
        let expected = load_fixture(version, &redis).await;
        let gateway = start_gateway(&redis[0].url(), &[]).await;
        assert_eq!(gateway.output().contains("the migration to format 2 is complete"), version == 1);
        assert_eq!(count_conversations(&redis[0], 1).await, 0);
        verify_scenario(&gateway, &expected).await;
    }
}

#[tokio::test]
async fn two_nodes_migrate_a_cluster_concurrently() {
    let shards = Redis::start_cluster().await;
    let (expected, url) = (load_fixture(1, &shards).await, shards[0].url());
    let (gateway, _other) = tokio::join!(start_gateway(&url, &[]), start_gateway(&url, &[]));
    for shard in &shards {
        assert_eq!(count_conversations(shard, 1).await, 0);
    }
    verify_scenario(&gateway, &expected).await;
}

#[tokio::test]
async fn a_primary_behind_sentinel_is_migrated_although_its_membership_hash_has_expired() {
    let (primary, expected) = start_with_format_1().await;
    primary.query::<()>(&format!("DEL {}", find_key(&primary, "*:nodes").await)).await;
    let sentinel = Redis::with(&format!("sentinel monitor chat 127.0.0.1 {} 1", primary.port)).await;
    let gateway = start_gateway(&sentinel.url(), &["--store-sentinel", "chat"]).await;
    assert_eq!(count_conversations(&primary, 1).await, 0);
    verify_scenario(&gateway, &expected).await;
}

#[tokio::test]
async fn the_migration_waits_for_old_nodes_then_fences_them_and_keeps_due_times() {
    let (redis, _) = start_with_format_1().await;
    let (membership, (prefix, id)) = (find_key(&redis, "*:nodes").await, find_conversation(&redis, "idle").await);
    let get_due = async || redis.query::<f64>(&format!("ZSCORE {prefix}due {id}")).await;
    let open_key = <[String; 2]>::from(find_conversation(&redis, "open").await).concat();
    let get_followers = async || redis.query::<String>(&format!("HGET {open_key} followers")).await;
    let due = get_due().await;
    assert!(due as u64 > haip_gateway::internal::clock::now().0 && !get_followers().await.is_empty());

    // The heartbeat of a live format-1 node.
    let heartbeat = format!("{} {{}}", haip_gateway::internal::clock::now().0 + 60_000);
    redis.execute::<()>(cmd("HSET").arg(&membership).arg("00000000000000aa").arg(heartbeat)).await.unwrap();
    let (original, mut connecting) = (dump_keys(&redis).await, Box::pin(connect_store(&redis)));
    assert!(tokio::time::timeout(Duration::from_secs(1), &mut connecting).await.is_err());
    assert!(dump_keys(&redis).await == original);

    redis.query::<()>(&format!("HDEL {membership} 00000000000000aa")).await;
    connecting.await.unwrap();
    // A format-1 node's heartbeat and `open` need format 1, and its writes need its token among the followers.
    assert_eq!(redis.query::<u32>(&format!("HGET {membership} format")).await, 2);
    assert_eq!((count_conversations(&redis, 1).await, get_followers().await, get_due().await), (0, String::new(), due));
}

#[tokio::test]
async fn a_conversation_that_the_migration_missed_is_converted_when_it_is_opened() {
    let (redis, expected) = start_with_format_1().await;
    redis.query::<()>(&format!("HSET {} format 2", find_key(&redis, "*:nodes").await)).await;
    verify_scenario(&start_gateway(&redis.url(), &[]).await, &expected).await;
}

#[tokio::test]
async fn a_migration_that_is_killed_repeatedly_loses_nothing() {
    let (redis, expected) = start_with_format_1().await;
    let (prefix, id) = find_conversation(&redis, "idle").await;
    // The copies keep the id's first byte, which selects the bucket.
    let script = "for index = 1, ARGV[3] do
                    local id = ARGV[2]:sub(1, 2) .. string.format('%030x', index)
                    redis.call('COPY', ARGV[1] .. ARGV[2], ARGV[1] .. id)
                    redis.call('COPY', ARGV[1] .. ARGV[2] .. ':log', ARGV[1] .. id .. ':log')
                    redis.call('ZADD', ARGV[1] .. 'due', 4e12, id)
                  end";
    redis.execute::<()>(cmd("EVAL").arg(script).arg(0).arg(&prefix).arg(&id).arg(COPY_COUNT)).await.unwrap();
    let total = count_conversations(&redis, 1).await;
    for _ in 0..3 {
        let converted_count = count_conversations(&redis, 2).await;
        let mut command = haip_command();
        command.args(["serve", "--listen=127.0.0.1:0", "--log=off", "--store", &redis.url()]);
        let mut process = command.stdout(Stdio::null()).spawn().unwrap();
        let has_progressed = async || (count_conversations(&redis, 2).await > converted_count).then_some(());
        wait_until(|| "the migration to progress".into(), has_progressed).await;
        process.kill().await.unwrap();
    }
    assert!(count_conversations(&redis, 1).await > 0);

    let gateway = start_gateway(&redis.url(), &[]).await;
    assert_eq!(count_conversations(&redis, 2).await, total);
    let get_snapshot = async |id: &str| redis.query::<Vec<u8>>(&format!("HGET {prefix}{id} snapshot")).await;
    for index in (1..=COPY_COUNT).step_by(41) {
        assert!(get_snapshot(&format!("{}{index:030x}", &id[..2])).await == get_snapshot(&id).await);
    }
    verify_scenario(&gateway, &expected).await;
}

#[tokio::test]
async fn a_full_redis_is_left_unchanged() {
    let (redis, _) = start_with_format_1().await;
    let original = dump_keys(&redis).await;
    redis.query::<()>("CONFIG SET maxmemory 1").await;
    let error = connect_store(&redis).await.err().unwrap().to_string();
    assert!(error.contains("maxmemory") && error.contains("the data is unchanged"), "{error}");
    assert!(dump_keys(&redis).await == original);
}

#[tokio::test]
async fn corrupt_conversations_do_not_stop_the_migration() {
    let (redis, expected) = start_with_format_1().await;
    let ((chat_prefix, chat_id), (idle_prefix, idle_id)) =
        (find_conversation(&redis, "chat").await, find_conversation(&redis, "idle").await);
    redis.query::<()>(&format!("DEL {chat_prefix}{chat_id}:log")).await;
    redis.query::<()>(&format!("HSET {idle_prefix}{idle_id} snapshot undecodable")).await;
    let gateway = start_gateway(&redis.url(), &[]).await;
    for name in ["chat", "idle"] {
        verify_corrupt_conversation(&gateway, name, &expected).await;
    }
}

#[tokio::test]
async fn migrated_conversations_are_indexed_by_owner() {
    let (redis, _) = start_with_format_1().await;
    verify_summaries(&connect_store(&redis).await.unwrap()).await;
}
