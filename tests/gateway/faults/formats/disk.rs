//! The embedded store's fixtures, and its migration.

use super::scenario::*;
use crate::support::*;
use haip_gateway::store::{EmbeddedStore, Key};
use rusqlite::{Connection, params};
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

/// Enough conversations for a migration to be killed halfway.
const COPY_COUNT: usize = 600;

/// Returns the archive, its write-ahead log and the journal's segments, by their paths in `directory`.
fn read_data_files(directory: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let segments = fs::read_dir(directory.join("journal"))
        .unwrap()
        .map(|entry| Path::new("journal").join(entry.unwrap().file_name()));
    let paths = segments.chain(["archive.sqlite".into(), "archive.sqlite-wal".into()]);
    paths.filter_map(|path| Some((path.clone(), fs::read(directory.join(path)).ok()?))).collect()
}

fn write_data_files(directory: &Path, files: BTreeMap<PathBuf, Vec<u8>>) {
    fs::create_dir_all(directory.join("journal")).unwrap();
    files.into_iter().for_each(|(path, bytes)| fs::write(directory.join(path), bytes).unwrap());
}

/// Returns a stopped gateway whose data directory is a copy of the fixture `name`.
async fn load_fixture(name: &str) -> Gateway {
    let mut gateway = Gateway::start(&LIMITS).await;
    gateway.kill().await;
    fs::remove_dir_all(gateway.data_dir()).unwrap();
    write_data_files(&gateway.data_dir(), read_data_files(&get_fixture_path(name)));
    gateway
}

fn read_expected(name: &str) -> Value {
    read_json(&get_fixture_path(name).join("expected.json"))
}

fn open_archive(gateway: &Gateway) -> Connection {
    Connection::open(gateway.data_dir().join("archive.sqlite")).unwrap()
}

fn get_key(name: &str) -> [u8; 16] {
    Key::from_parts(&["conversation", "ada", name]).0
}

fn compute_checksum(key: [u8; 16], number: i64, bytes: &[u8]) -> u32 {
    crc32fast::hash(&[&key[..], &number.to_le_bytes(), bytes].concat())
}

/// Stores the format-1 conversation `idle` again under each of `names`.
fn copy_idle_conversation(gateway: &Gateway, names: &[String]) {
    let archive = open_archive(gateway);
    archive.execute_batch("BEGIN").unwrap();
    for (select, insert) in [
        (
            "SELECT position, snapshot FROM conversations WHERE key = ?",
            "INSERT INTO conversations VALUES (?, ?, 4e12, ?, ?)",
        ),
        ("SELECT id, bytes FROM blobs WHERE key = ?", "INSERT INTO blobs VALUES (?, ?, ?, ?)"),
    ] {
        let mut query = archive.prepare(select).unwrap();
        let rows = query.query_map([get_key("idle")], |row| Ok((row.get(0)?, row.get(1)?))).unwrap();
        for (number, bytes) in rows.collect::<Result<Vec<(i64, Vec<u8>)>, _>>().unwrap() {
            for key in names.iter().map(|name| get_key(name)) {
                archive.execute(insert, params![key, number, compute_checksum(key, number, &bytes), bytes]).unwrap();
            }
        }
    }
    archive.execute_batch("COMMIT").unwrap();
}

#[tokio::test]
#[ignore = "it writes the fixture of a new format, which is then committed"]
async fn write_fixture() {
    let mut gateway = Gateway::start(&LIMITS).await;
    let expected = record_scenario(&mut gateway).await;
    let files = read_data_files(&gateway.data_dir());
    let version: u32 = open_archive(&gateway).pragma_query_value(None, "user_version", |row| row.get(0)).unwrap();
    let directory = get_fixture_path(&format!("embedded-{version}"));
    assert!(!directory.exists(), "the fixture of a released format never changes");
    write_data_files(&directory, files);
    fs::write(directory.join("expected.json"), expected.to_string()).unwrap();
}

#[tokio::test]
async fn the_fixture_of_each_format_opens_and_its_sessions_continue() {
    for version in 1..=haip_gateway::store::FORMAT_VERSION {
        let name = format!("embedded-{version}");
        let mut gateway = load_fixture(&name).await;
        gateway.restart().await;
        assert_eq!(gateway.output().contains("the migration to format 2 is complete"), version == 1);
        gateway.restart().await;
        assert!(!gateway.output().contains("migrat"), "{}", gateway.output());
        verify_scenario(&gateway, &read_expected(&name)).await;
    }
}

#[tokio::test]
async fn a_format_1_archive_that_is_all_in_its_write_ahead_log_is_migrated() {
    let mut gateway = load_fixture("format-1").await;
    gateway.restart().await;
    let resumed = Peer::new("kept", "", json!({}));
    resumed.reconnect(&gateway).await;
    resumed.handshake(json!({"last_rx_seq": "0"})).await;
    resumed.wait_for_frame("RUN_FINISHED", 2).await;
    assert!(resumed.text("AGENT") == "in the \"archive\", é ".repeat(3000) + "in the journal");
    assert_eq!(resumed.wait_for_frame("AUDIO_CHUNK", 1).await.audio.unwrap(), AUDIO);
}

#[tokio::test]
async fn the_migration_keeps_due_times_and_sets_the_version_that_an_old_gateway_refuses() {
    let gateway = load_fixture("embedded-1").await;
    let read_due_and_version = || {
        let select = "SELECT due, user_version FROM conversations, pragma_user_version WHERE key = ?";
        open_archive(&gateway)
            .query_row(select, [get_key("idle")], |row| Ok((row.get::<_, i64>(0)?, row.get::<_, u32>(1)?)))
            .unwrap()
    };
    let (due, version) = read_due_and_version();
    assert!(version == 1 && due as u64 > haip_gateway::internal::clock::now().0);
    drop(EmbeddedStore::open(&gateway.data_dir(), false).unwrap());
    assert_eq!(read_due_and_version(), (due, 2));
}

#[tokio::test]
async fn a_migration_that_is_killed_repeatedly_loses_nothing() {
    let mut gateway = load_fixture("embedded-1").await;
    let names = numbered_strings(0..COPY_COUNT);
    copy_idle_conversation(&gateway, &names);
    let (original, temporary) = (read_data_files(&gateway.data_dir()), gateway.data_dir().join("migrating.sqlite"));
    let mut interrupted_count = 0;
    for delay_ms in [0, 5, 20, 60, 150] {
        let previous = temporary.metadata().and_then(|metadata| metadata.modified()).ok();
        let mut command = haip_command();
        command.args(["serve", "--listen=127.0.0.1:0", "--log=off", "--data-dir"]).arg(gateway.data_dir());
        let mut process = command.stdout(Stdio::null()).spawn().unwrap();
        let has_started = async || {
            temporary.metadata().and_then(|metadata| metadata.modified()).ok().filter(|time| Some(*time) != previous)
        };
        wait_until(|| "the migration to start".into(), has_started).await;
        sleep(Duration::from_millis(delay_ms)).await;
        process.kill().await.unwrap();
        if !temporary.exists() {
            break;
        }
        interrupted_count += 1;
        let current = read_data_files(&gateway.data_dir());
        assert!(original.iter().all(|(path, bytes)| current[path] == *bytes));
    }
    assert!(interrupted_count > 0);

    // A kill just after the commit point leaves the old segments beside the new archive.
    drop(EmbeddedStore::open(&gateway.data_dir(), false).unwrap());
    write_data_files(
        &gateway.data_dir(),
        original.into_iter().filter(|(path, _)| path.starts_with("journal")).collect(),
    );
    gateway.restart().await;
    let expected = read_expected("embedded-1");
    verify_scenario(&gateway, &expected).await;
    for name in names.iter().step_by(37) {
        let response = gateway.http("GET", &format!("/conversations/{name}"), &json!({})).send().await.unwrap();
        assert_contains(&response.json().await.unwrap(), &expected["transcripts"]["idle"]);
    }
}

#[tokio::test]
async fn a_migration_that_runs_out_of_disk_changes_nothing() {
    let mut gateway = load_fixture("embedded-1").await;
    let original = read_data_files(&gateway.data_dir());
    let mut command = tokio::process::Command::new("sh");
    command.args(["-c", r#"trap '' XFSZ; ulimit -f 200; exec "$0" serve --listen=127.0.0.1:0 --data-dir "$1""#]);
    command.arg(env!("CARGO_BIN_EXE_haip")).arg(gateway.data_dir()).env("HAIP_JWT_SECRET", SECRET).kill_on_drop(true);
    let output = tokio::time::timeout(TEST_TIMEOUT, command.output()).await.unwrap().unwrap();
    let error = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && error.contains("its data is unchanged"), "{error}");
    assert!(read_data_files(&gateway.data_dir()) == original && !gateway.data_dir().join("migrating.sqlite").exists());
    gateway.restart().await;
    verify_scenario(&gateway, &read_expected("embedded-1")).await;
}

#[tokio::test]
async fn corrupt_conversations_do_not_stop_the_migration() {
    let mut gateway = load_fixture("embedded-1").await;
    let archive = open_archive(&gateway);
    archive.execute("UPDATE conversations SET checksum = checksum / 2 WHERE key = ?", [get_key("chat")]).unwrap();
    let undecodable = "UPDATE conversations SET position = 1, snapshot = x'ff', checksum = ? WHERE key = ?";
    archive.execute(undecodable, params![compute_checksum(get_key("idle"), 1, &[0xff]), get_key("idle")]).unwrap();
    drop(archive);
    gateway.restart().await;
    for name in ["chat", "idle"] {
        verify_corrupt_conversation(&gateway, name, &read_expected("embedded-1")).await;
    }
}

/// The fixture's session has been sent 2 of the 3 frames into which format 1 merged 2.4 MB of text.
#[tokio::test]
async fn a_format_1_session_in_the_middle_of_its_history_keeps_its_frames() {
    let (mut gateway, expected) = (load_fixture("history-1").await, read_expected("history-1"));
    gateway.restart().await;
    for (sent_count, last_rx_seq, first_index) in [(1, "4", 2), (2, "0", 0)] {
        let peer = Peer::new("in history", "conversation=c", json!({}));
        (0..sent_count).for_each(|_| drop(peer.build_frame("SYSTEM", "PING", json!({}), &json!({}), None)));
        peer.reconnect(&gateway).await;
        peer.handshake(json!({"last_rx_seq": last_rx_seq})).await;
        let summarize = |frame: &RecordedFrame| {
            json!([frame["id"], frame["type"], frame["payload"]["text"].as_str().map_or(0, str::len)])
        };
        let expected_frames = &expected["frames"].as_array().unwrap()[first_index..];
        let list_frames = |state: &PeerState| {
            let frames: Vec<Value> = state.arrived.iter().filter(|frame| frame.is_data()).map(summarize).collect();
            (frames.len() >= expected_frames.len()).then_some(frames)
        };
        assert_eq!(peer.wait_until("the history", list_frames).await, expected_frames);
    }
}

#[tokio::test]
async fn migrated_conversations_are_indexed_by_owner() {
    let gateway = load_fixture("embedded-1").await;
    verify_summaries(&EmbeddedStore::open(&gateway.data_dir(), false).unwrap()).await;
}
