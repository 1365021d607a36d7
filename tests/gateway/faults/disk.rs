use super::{get_ready_status, list_files, list_segments, terminate};
use crate::ops::{build_serve_command, run_expecting_failure};
use crate::properties::checks::stored;
use crate::properties::journal::{self, HEADER};
use crate::support::*;
use haip_gateway::store::{Checkpoint, EmbeddedStore, Key, LogStore};
use std::fs;
use std::path::{Path, PathBuf};

const MARKER: &str = "a text that is easy to find";

async fn wait_for_ack(peer: &Peer) {
    let last = peer.state().sent.iter().rfind(|frame| frame.is_data()).unwrap().seq();
    peer.wait_until("the ack", |state| (state.acked >= last).then_some(())).await;
}

fn read_files(paths: Vec<PathBuf>) -> Vec<(PathBuf, Vec<u8>)> {
    paths.into_iter().map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

fn find_markers(path: &Path) -> Vec<usize> {
    let bytes = fs::read(path).unwrap_or_default();
    (0..bytes.len()).filter(|at| bytes[*at..].starts_with(MARKER.as_bytes())).collect()
}

fn corrupt_markers(path: &Path) {
    let mut bytes = fs::read(path).unwrap();
    find_markers(path).into_iter().for_each(|at| bytes[at] ^= 1);
    fs::write(path, bytes).unwrap();
}

async fn wait_for_readiness(gateway: &Gateway, status: u16) {
    let has_status = async || (get_ready_status(gateway).await == Some(status)).then_some(());
    wait_until(|| format!("{status} from /ready"), has_status).await;
}

/// Replaces the gateway's process with `serve`.
async fn restart_as(gateway: &mut Gateway, serve: &mut tokio::process::Command) {
    gateway.kill().await;
    serve.args(["--log=off", "--listen", &gateway.address]).stdout(std::process::Stdio::null());
    gateway.process = serve.spawn().unwrap();
    wait_for_readiness(gateway, 200).await;
}

async fn assert_refused(client: &Peer) {
    assert_eq!(client.socket().closed().await, (1008, "RESUME_FAILED".into()));
}

#[tokio::test]
async fn a_power_cut_keeps_what_was_acknowledged_and_fails_a_resume_that_saw_more() {
    let torn_writes: [fn(&mut Vec<u8>); 3] = [
        |segment| segment.truncate(HEADER),
        |segment| segment.truncate(segment.len() / 2),
        |segment| {
            let middle = segment.len() / 2;
            segment[middle - 512..middle].fill(0);
        },
    ];
    for tear_write in torn_writes {
        let Fixture { mut gateway, worker, client, agent } = Fixture::start(&[]).await;
        agent.send_message("AGENT", &["safe,"]).await;
        wait_for_ack(&agent).await;
        gateway.kill().await;
        let disk = read_files(list_files(&gateway.data_dir()));

        // The power fails before anything of the second process has been synced.
        gateway.restart().await;
        tokio::join!(client.resume(&gateway), worker.resume(&gateway));
        for (count, text) in (2..).zip(numbered_strings(0..20)) {
            agent.send_message("AGENT", &[text]).await;
            client.wait_for_frame("MESSAGE_END", count).await;
        }
        gateway.kill().await;
        let newer = list_segments(&gateway).into_iter().find(|path| disk.iter().all(|(old, _)| old != path)).unwrap();
        let mut torn = fs::read(&newer).unwrap();
        journal::set_synced_length(&mut torn, HEADER);
        tear_write(&mut torn);
        list_files(&gateway.data_dir()).iter().for_each(|path| fs::remove_file(path).unwrap());
        disk.into_iter().chain([(newer, torn)]).for_each(|(path, bytes)| fs::write(path, bytes).unwrap());

        gateway.restart().await;
        client.reconnect(&gateway).await;
        let last_rx = client.state().in_order.len().to_string();
        let seen = client.text("AGENT");
        client.send_hello(json!({"last_rx_seq": last_rx}));
        assert_refused(&client).await;
        let rejoined = Peer::client(&gateway, "conversation=c").await;
        let history = &rejoined.wait_for_frame("HAI", 1).await["payload"]["capabilities"]["history_frames"];
        let has_history = |state: &PeerState| state.in_order.iter().filter(|frame| frame.is_data()).count() as u64;
        rejoined
            .wait_until("the history", |state| (has_history(state) >= history.as_u64().unwrap()).then_some(()))
            .await;
        let kept = rejoined.text("AGENT");
        assert!(kept.starts_with("safe,") && seen.starts_with(&kept) && kept != seen, "{kept}");
    }
}

#[tokio::test]
async fn corruption_in_the_synced_journal_stops_the_start_until_it_is_discarded() {
    let mut gateway = Gateway::start(&[]).await;
    for (query, text) in [("conversation=before", "intact"), ("conversation=after", MARKER)] {
        let client = Peer::client(&gateway, query).await;
        client.send_message("USER", &[text]).await;
        wait_for_ack(&client).await;
    }
    gateway.kill().await;
    list_segments(&gateway).iter().for_each(|path| corrupt_markers(path));
    let corrupted = read_files(list_segments(&gateway));
    let line = run_expecting_failure(&mut build_serve_command(&gateway.data_dir())).await;
    assert!(line.contains(".log at byte") && line.contains("--discard-damaged"), "{line}");
    assert!(read_files(list_segments(&gateway)) == corrupted, "a refusal must leave the journal as it was");

    let mut serve = build_serve_command(&gateway.data_dir());
    restart_as(&mut gateway, serve.arg("--discard-damaged")).await;
    let read = async |path| gateway.http("GET", path, &json!({})).send().await.unwrap().text().await;
    assert!(read("/conversations/before").await.unwrap().contains("intact"));
    assert!(!read("/conversations/after").await.unwrap().contains(&MARKER[1..]));
}

#[tokio::test]
async fn corruption_in_the_archive_is_reported_and_affects_no_other_conversation() {
    let mut gateway = Gateway::start(&["--replay-window=250ms"]).await;
    for (query, text) in [("conversation=other", "intact"), ("conversation=hit", MARKER)] {
        let client = Peer::client(&gateway, query).await;
        client.send_message("USER", &[text]).await;
        client.wait_for_frame("RUN_FINISHED", 1).await;
        client.socket().drop_connection();
    }
    let archive = gateway.data_dir().join("archive.sqlite");
    let list_files_with_marker =
        || list_files(&gateway.data_dir()).into_iter().filter(|path| !find_markers(path).is_empty());
    let is_archived = async || {
        sleep(Duration::from_millis(200)).await;
        list_files_with_marker().eq([archive.clone()]).then_some(())
    };
    wait_until(|| "the journal to be reclaimed".into(), is_archived).await;
    terminate(&mut gateway).await;
    corrupt_markers(&archive);

    gateway.restart().await;
    let read = async |path| gateway.http("GET", path, &json!({})).send().await.unwrap();
    assert_eq!(read("/conversations/hit").await.status(), 410);
    assert!(read("/conversations/other").await.text().await.unwrap().contains("intact"));
    let client = Peer::dial(&gateway, "conversation=hit", json!({})).await;
    client.send_hello(json!({}));
    assert_refused(&client).await;
    assert_eq!(client.text("USER"), "");
    assert!(gateway.output().contains("fails its checksum"), "{}", gateway.output());
}

#[tokio::test]
async fn a_corrupt_snapshot_pins_no_segment_and_its_conversation_can_be_deleted() {
    let mut gateway = Gateway::start(&["--replay-window=250ms"]).await;
    let client = Peer::client(&gateway, "conversation=hit").await;
    client.send_message("USER", &[MARKER]).await;
    client.wait_for_frame("RUN_FINISHED", 1).await;
    let archive = rusqlite::Connection::open(gateway.data_dir().join("archive.sqlite")).unwrap();
    wait_until(|| "a checkpoint".into(), async || archive.query_row("SELECT 1 FROM blobs", [], |_| Ok(())).ok()).await;
    client.send_message("USER", &["in the journal alone"]).await;
    wait_for_ack(&client).await;
    gateway.kill().await;
    archive.execute("UPDATE conversations SET checksum = checksum / 2", []).unwrap();
    drop(archive);
    let old = list_segments(&gateway);

    gateway.restart().await;
    wait_until(
        || "the old segments to be deleted".into(),
        async || old.iter().all(|path| !path.exists()).then_some(()),
    )
    .await;
    let status = async |method| gateway.http(method, "/conversations/hit", &json!({})).send().await.unwrap().status();
    assert_eq!([status("GET").await, status("DELETE").await, status("GET").await], [410, 204, 404]);
    let is_cleared = async || list_files(&gateway.data_dir()).iter().all(|path| find_markers(path).is_empty());
    wait_until(|| "its text to leave".into(), async || is_cleared().await.then_some(())).await;
    let rejoined = Peer::client(&gateway, "conversation=hit").await;
    rejoined.send_message("USER", &["anew"]).await;
    rejoined.wait_for_frame("RUN_FINISHED", 1).await;
    assert_eq!((rejoined.text("USER"), rejoined.text("AGENT")), (String::new(), "anew".into()));
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_full_disk_stops_acknowledgements_and_readiness_until_space_is_freed() {
    let Fixture { mut gateway, worker, client, agent } = Fixture::start(&["--agent-grace=5m"]).await;
    let (pid, (_, hard)) = (gateway.process.id().unwrap() as i32, rlimit::Resource::FSIZE.get().unwrap());
    let limit_files_to = |bytes| rlimit::prlimit(pid, rlimit::Resource::FSIZE, Some((bytes, hard)), None).unwrap();
    let message = client.start_message("USER", &["before,"]).await;
    wait_for_ack(&client).await;

    // Part of this frame fits, so the journal is left with a torn write.
    limit_files_to(64 << 10);
    let large = "x".repeat(100 << 10);
    let part = client.send("USER", "MESSAGE_PART", json!({"message_id": message, "text": large}));
    wait_for_readiness(&gateway, 503).await;
    assert_eq!((client.socket().closed().await.0, agent.socket().closed().await.0), (1013, 1013));
    assert!(client.state().acked < part.seq() && !agent.text("USER").contains('x'));
    let post = gateway.http("POST", "/runs", &json!({})).json(&json!({"sessionId": "new", "prompt": "hello"}));
    assert_eq!(post.send().await.unwrap().status(), 503);

    limit_files_to(hard);
    wait_for_readiness(&gateway, 200).await;
    tokio::join!(client.resume(&gateway), worker.resume(&gateway));
    client.send("USER", "MESSAGE_END", json!({"message_id": message}));
    agent.wait_for_frame("MESSAGE_END", 1).await;
    wait_for_ack(&client).await;
    assert!(agent.text("USER") == format!("before,{large}"));

    gateway.restart().await;
    let stored =
        gateway.http("GET", "/conversations/c", &json!({})).send().await.unwrap().json::<Value>().await.unwrap();
    assert!(stored["messages"][0]["text"] == agent.text("USER"));
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[tokio::test]
async fn after_one_failed_sync_nothing_is_acknowledged_until_a_restart() {
    let (mut gateway, directory) = (Gateway::start(&[]).await, tempfile::tempdir().unwrap());
    let source = r#"#include <errno.h>
                    #include <unistd.h>
                    int fdatasync(int file) { return unlink("fail-once") ? fsync(file) : (errno = EIO, -1); }"#;
    fs::write(directory.path().join("sync.c"), source).unwrap();
    let mut compile = tokio::process::Command::new("cc");
    compile.current_dir(&directory).args(["-shared", "-fPIC", "-o", "sync.so", "sync.c"]);
    assert!(compile.status().await.unwrap().success());
    let mut serve = build_serve_command(&gateway.data_dir());
    restart_as(&mut gateway, serve.current_dir(&directory).env("LD_PRELOAD", directory.path().join("sync.so"))).await;
    let client = Peer::client(&gateway, "agent=absent").await;
    let message = client.start_message("USER", &["before"]).await;
    wait_for_ack(&client).await;

    fs::write(directory.path().join("fail-once"), "").unwrap();
    let end = client.send("USER", "MESSAGE_END", json!({"message_id": message}));
    assert_eq!(client.socket().closed().await.0, 1013);
    // Long enough for later syncs, which would succeed and prove nothing.
    sleep(Duration::from_millis(300)).await;
    assert_eq!(get_ready_status(&gateway).await, Some(503));
    assert!(client.state().acked < end.seq());
    let health = gateway.http("GET", "/health", &json!({})).send().await.unwrap();
    assert_eq!(health.status(), 503);
    assert_eq!(health.json::<Value>().await.unwrap()["status"], "restart_required");

    gateway.restart().await;
    client.resume(&gateway).await;
    wait_for_ack(&client).await;
}

#[tokio::test]
async fn a_second_process_cannot_open_the_data_directory() {
    let gateway = Gateway::start(&[]).await;
    let client = Peer::client(&gateway, "").await;
    assert!(
        run_expecting_failure(&mut build_serve_command(&gateway.data_dir()))
            .await
            .contains("another gateway is using the data directory")
    );
    client.send_message("USER", &["still here"]).await;
    wait_for_ack(&client).await;
}

#[tokio::test]
async fn a_recycled_segment_replays_no_old_batch_and_its_old_frames_are_erased() {
    let (directory, key) = (tempfile::tempdir().unwrap(), Key::from_parts(&["busy"]));
    let (store, journal) = (EmbeddedStore::open(directory.path(), false).unwrap(), directory.path().join("journal"));
    let list_segments =
        || list_files(&journal).into_iter().filter(|path| path.extension().unwrap() == "log").collect::<Vec<_>>();
    // Fills and retires segments until the next one reuses a recycled file.
    let reuse_segment = async || {
        let (full, position) = (list_segments().pop()?, store.append(key, MARKER.repeat(700_000).as_bytes()).unwrap());
        let checkpoint = Checkpoint {
            position,
            snapshot: Vec::new(),
            puts: Vec::new(),
            deletes: Vec::new(),
            ..Checkpoint::default()
        };
        store.save_checkpoint(key, checkpoint).await.unwrap();
        wait_until(|| "the segment to be retired".into(), async || (!full.exists()).then_some(())).await;
        let path = list_segments().pop()?;
        let unwritten = fs::read(&path).ok().filter(|bytes| bytes.ends_with(MARKER.as_bytes()))?;
        store.flush(store.append(key, b"new").unwrap()).unwrap();
        let written = fs::read(&path).ok().filter(|bytes| bytes.len() == unwritten.len() && *bytes != unwritten)?;
        Some((path, unwritten, written))
    };
    let (reused, unwritten, written) = wait_until(|| "a recycled segment to be reused".into(), reuse_segment).await;
    for (bytes, expected) in [(unwritten, vec![]), (written, vec![b"new"])] {
        // Alone in a directory, so that no earlier segment determines the expected position.
        let crashed = tempfile::tempdir().unwrap();
        fs::create_dir(crashed.path().join("journal")).unwrap();
        fs::write(crashed.path().join("journal").join(reused.file_name().unwrap()), bytes).unwrap();
        assert_eq!(stored(&EmbeddedStore::open(crashed.path(), false).unwrap(), key), expected);
    }

    let is_small = |path: &PathBuf| path.metadata().map_or(true, |file| file.len() < 1024);
    wait_until(|| "the old frames to leave".into(), async || list_files(&journal).iter().all(is_small).then_some(()))
        .await;
}
