//! Deleted, expired and corrupt conversations leave the store.

use crate::support::*;
use futures::future::join_all;
use haip_gateway::store::Key;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use std::path::Path;

/// Whether a file in `directory` has 40 consecutive bytes that satisfy `is_text`.
fn contains_text(directory: &Path, is_text: fn(&u8) -> bool) -> bool {
    std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).any(|path| match std::fs::read(&path) {
        Ok(bytes) => bytes.split(|byte| !is_text(byte)).any(|run| run.len() >= 40),
        Err(_) => path.is_dir() && contains_text(&path, is_text),
    })
}

async fn wait_for_erasure(gateway: &Gateway) {
    let is_erased = async || {
        sleep(Duration::from_millis(500)).await;
        (!contains_text(&gateway.data_dir(), u8::is_ascii_lowercase)).then_some(())
    };
    wait_until(|| "the text to leave the data directory".into(), is_erased).await;
}

async fn post_prompt(gateway: &Gateway, name: &str, prompt: &str) {
    let request = gateway.http("POST", "/runs", &json!({})).json(&json!({"sessionId": name, "prompt": prompt}));
    assert_eq!(request.send().await.unwrap().status(), 202);
}

async fn get_status(gateway: &Gateway, method: &str, name: &str) -> u16 {
    gateway.http(method, &format!("/conversations/{name}"), &json!({})).send().await.unwrap().status().as_u16()
}

#[tokio::test]
async fn no_fragment_of_deleted_text_stays_in_reused_pages() {
    let (gateway, mut random) = (Gateway::start(&["--replay-window=250ms"]).await, StdRng::seed_from_u64(1));
    // Random letters survive compression. Deleted prompts are lower case, and retained ones upper case.
    let mut generate_prompt = |first_letter: u8| -> String {
        (0..random.random_range(100..60_000)).map(|_| char::from(first_letter + random.random_range(0..26))).collect()
    };
    for round in 0..4 {
        let names = numbered_strings(round * 30..round * 30 + 30);
        for name in &names {
            post_prompt(&gateway, name, &generate_prompt(b'a')).await;
        }
        sleep(Duration::from_millis(700)).await;
        assert!(contains_text(&gateway.data_dir(), u8::is_ascii_lowercase));
        assert_eq!(join_all(names.iter().map(|name| get_status(&gateway, "DELETE", name))).await, [204; 30]);
        for name in &names[..10] {
            post_prompt(&gateway, &format!("retained{name}"), &generate_prompt(b'A')).await;
        }
    }
    wait_for_erasure(&gateway).await;
    assert!(contains_text(&gateway.data_dir(), u8::is_ascii_uppercase));
}

const CORRUPT_NAMES: [&str; 2] = ["deleted", "expired"];
const SHORT_RETENTION: [&str; 2] = ["--replay-window=250ms", "--retention=8s"];
const PROMPT: &str = "qwertyuiopasdfghjklzxcvbnmqazwsxedcrfvtgbyhnujmikolp";

fn get_key(name: &str) -> Key {
    Key::from_parts(&["conversation", "ada", name])
}

/// Stores the conversations of [`CORRUPT_NAMES`], and kills the gateway once they are saved.
async fn save_conversations(gateway: &mut Gateway) {
    for name in CORRUPT_NAMES {
        post_prompt(gateway, name, PROMPT).await;
    }
    sleep(Duration::from_millis(1500)).await;
    gateway.kill().await;
}

async fn delete_one_corrupt_conversation(gateway: &mut Gateway) {
    gateway.restart().await;
    assert_eq!([get_status(gateway, "GET", "deleted").await, get_status(gateway, "GET", "expired").await], [410; 2]);
    assert_eq!(
        [get_status(gateway, "DELETE", "deleted").await, get_status(gateway, "GET", "deleted").await],
        [204, 404]
    );
    gateway.restart().await;
}

#[tokio::test]
async fn an_undecodable_conversation_on_disk_can_be_deleted_and_expires() {
    let mut gateway = Gateway::start(&SHORT_RETENTION).await;
    save_conversations(&mut gateway).await;
    let archive = rusqlite::Connection::open(gateway.data_dir().join("archive.sqlite")).unwrap();
    // A snapshot has a preview of the text, and this connection must not leave a copy of the one that it replaces.
    archive.pragma_update(None, "secure_delete", "ON").unwrap();
    for key in CORRUPT_NAMES.map(|name| get_key(name).0) {
        let select = "SELECT position, snapshot FROM conversations WHERE key = ?";
        let (position, mut snapshot): (i64, Vec<u8>) =
            archive.query_row(select, [key], |row| Ok((row.get(0)?, row.get(1)?))).unwrap();
        snapshot.pop();
        let checksum = crc32fast::hash(&[&key[..], &position.to_le_bytes(), &snapshot].concat());
        let update = "UPDATE conversations SET snapshot = ?, checksum = ? WHERE key = ?";
        archive.execute(update, rusqlite::params![snapshot, checksum, key]).unwrap();
    }
    drop(archive);
    assert!(contains_text(&gateway.data_dir(), u8::is_ascii_lowercase));
    delete_one_corrupt_conversation(&mut gateway).await;
    wait_for_erasure(&gateway).await;
    assert_eq!(get_status(&gateway, "GET", "expired").await, 404);
}

#[tokio::test]
async fn an_undecodable_conversation_in_redis_can_be_deleted_and_expires() {
    let redis = Redis::start().await;
    let mut gateway = Gateway::start(&[&SHORT_RETENTION[..], &["--store", &redis.url()]].concat()).await;
    save_conversations(&mut gateway).await;
    let find_keys = async |name| redis.query::<Vec<String>>(&format!("KEYS *:{}*", get_key(name))).await;
    for name in CORRUPT_NAMES {
        let key = find_keys(name).await.into_iter().min().unwrap();
        let snapshot: Vec<u8> = redis.query(&format!("HGET {key} snapshot")).await;
        redis
            .execute::<()>(redis::cmd("HSET").arg(key).arg("snapshot").arg(&snapshot[..snapshot.len() - 1]))
            .await
            .unwrap();
    }
    delete_one_corrupt_conversation(&mut gateway).await;
    wait_until(|| "the keys to be removed".into(), async || find_keys("expired").await.is_empty().then_some(())).await;
}
