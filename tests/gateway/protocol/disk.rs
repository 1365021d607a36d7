//! Erasure from the embedded store's data directory, verified by searching its files for marker bytes.

use super::*;
use std::path::{Path, PathBuf};

const SHORT_REPLAY_WINDOW: [&str; 2] = ["--replay-window", "250ms"];

fn list_files(directory: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { list_files(&path) } else { vec![path] }).collect()
}

fn disk_contains(gateway: &Gateway, marker: &str) -> bool {
    // A file may be deleted between the listing and the read.
    let contents = list_files(&gateway.data_dir()).into_iter().filter_map(|path| std::fs::read(path).ok());
    contents.into_iter().any(|bytes| String::from_utf8_lossy(&bytes).contains(marker))
}

async fn wait_until_erased(gateway: &Gateway, marker: &str) {
    let is_erased = async || {
        sleep(Duration::from_millis(400)).await;
        (!disk_contains(gateway, marker)).then_some(())
    };
    wait_until(|| format!("{marker} to be erased from the disk"), is_erased).await;
}

#[tokio::test]
async fn a_deleted_conversation_is_erased_and_others_are_retained() {
    let mut gateway = Gateway::start(&SHORT_REPLAY_WINDOW).await;
    let [deleted, retained] =
        [Peer::client(&gateway, "conversation=DELETED").await, Peer::client(&gateway, "conversation=c").await];
    for (round, size) in [1, 5000, 20].into_iter().enumerate() {
        for (client, marker) in [(&deleted, "DELETED"), (&retained, "RETAINED")] {
            client.send_audio("AUDIO_IN", marker.repeat(size).as_bytes(), &empty_object()).await;
            client.send_message("USER", &[marker.repeat(size)]).await;
            client.wait_for_frame("RUN_FINISHED", round + 1).await;
        }
        sleep(Duration::from_millis(300)).await;
    }
    assert!(disk_contains(&gateway, "DELETED"));
    assert_eq!(send_request(gateway.http("DELETE", "/conversations/DELETED", &empty_object())).await.0, 204);
    gateway.restart().await;
    wait_until_erased(&gateway, "DELETED").await;
    assert_eq!(get_transcript(&gateway).await["messages"][5]["text"], "RETAINED".repeat(20));
}

#[tokio::test]
async fn audio_is_erased_when_its_last_session_expires_and_text_is_retained() {
    let gateway = Gateway::start(&[&SHORT_REPLAY_WINDOW[..], &["--session-ttl", "300ms"]].concat()).await;
    let client = Peer::client(&gateway, "conversation=c").await;
    client.send_audio("AUDIO_IN", "SPOKEN".repeat(2000).as_bytes(), &empty_object()).await;
    client.send_message("USER", &["WRITTEN"]).await;
    client.wait_for_frame("RUN_FINISHED", 1).await;
    assert!(disk_contains(&gateway, "SPOKEN"));
    client.socket().drop_connection();
    wait_until_erased(&gateway, "SPOKEN").await;
    let late_joiner = Peer::client(&gateway, "conversation=c&history=all").await;
    late_joiner.wait_for_frame("RUN_FINISHED", 1).await;
    assert_eq!((late_joiner.text("USER"), late_joiner.frames_of_type("AUDIO_CHUNK")), ("WRITTEN".into(), vec![]));
}

#[tokio::test]
async fn audio_of_a_live_session_is_erased_past_the_replay_window_and_the_last_thousand_frames() {
    let gateway = Gateway::start(&SHORT_REPLAY_WINDOW).await;
    let client = Peer::client(&gateway, "").await;
    client.send_audio("AUDIO_IN", "SPOKEN".repeat(20_000).as_bytes(), &empty_object()).await;
    client.wait_for_frame("AUDIO_CHUNK", 1).await;
    assert!(disk_contains(&gateway, "SPOKEN"));
    for _ in 0..2200 {
        client.send_audio("AUDIO_IN", b"later", &empty_object()).await;
    }
    wait_until_erased(&gateway, "SPOKEN").await;
    client.ping().await;
}

#[tokio::test]
async fn an_expired_conversation_and_its_sessions_are_erased_without_access_after_a_restart() {
    let mut gateway = Gateway::start(&[&SHORT_REPLAY_WINDOW[..], &["--retention", "2s"]].concat()).await;
    let client = Peer::new("EXPIRED session", "conversation=EXPIRED", json!({"sub": "EXPIRED user"}));
    client.resume(&gateway).await;
    client.send_message("USER", &["EXPIRED text"]).await;
    client.wait_for_frame("RUN_FINISHED", 1).await;
    assert!(disk_contains(&gateway, "EXPIRED text"));
    client.socket().drop_connection();
    sleep(Duration::from_millis(600)).await;
    gateway.restart().await;
    wait_until_erased(&gateway, "EXPIRED").await;
}

#[tokio::test]
async fn a_conversation_recreated_after_deletion_survives_a_kill() {
    let mut gateway = Gateway::start(&[]).await;
    read_events(&gateway, &post_run(&gateway, empty_object()).await, "").await;
    assert_eq!(send_request(gateway.http("DELETE", "/conversations/c", &empty_object())).await.0, 204);
    // The name is reused while the deleted conversation's last journal segment is being removed.
    let journal = gateway.data_dir().join("journal");
    let list_segments =
        || list_files(&journal).into_iter().filter(|path| path.extension().is_some_and(|end| end == "log"));
    let first = list_segments().min().unwrap();
    wait_until(|| "a new journal segment".into(), async || list_segments().find(|path| *path > first)).await;
    sleep(Duration::from_millis(50)).await;
    let client = Peer::client(&gateway, "conversation=c&agent=absent").await;
    client.send_message("USER", &["recreated"]).await;
    client.wait_for_ack().await;
    wait_until(|| "the removal of the old segment".into(), async || (!first.exists()).then_some(())).await;
    sleep(Duration::from_millis(2000)).await;
    gateway.restart().await;
    assert_eq!(get_transcript(&gateway).await["messages"][0]["text"], "recreated");
    client.resume(&gateway).await;
}
