//! The traffic that a fixture is made from, and the checks on a gateway that has opened one.

use crate::support::*;
use base64::prelude::{BASE64_STANDARD, Engine};
use std::path::{Path, PathBuf};

/// The maximum of each limit. They are stored with each conversation, and keep a fixture from expiring.
pub const LIMITS: [&str; 4] = ["--retention=10y", "--session-ttl=10y", "--replay-window=10y", "--agent-grace=10y"];
pub const AUDIO: [u8; 4] = [0, 1, 254, 255];
/// Longer than the interval between snapshots.
const SNAPSHOT_DELAY: Duration = Duration::from_secs(12);

pub fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored").join(name)
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// Fills the store of `gateway` and kills it. Returns what its peers had seen, for [`verify_scenario`].
pub async fn record_scenario(gateway: &mut Gateway) -> Value {
    let chat = Peer::client(gateway, "conversation=chat").await;
    let audio = json!({"message_id": "a", "mime": "audio/pcm"});
    chat.send_with("AUDIO_IN", "AUDIO_CHUNK", audio, &json!({"id": "not a UUID"}), Some(AUDIO.into()));
    send_and_wait(&chat, &["sealed by \"size\", é ".repeat(2000)], 1).await;
    send_and_wait(&chat, &numbered_strings(0..30), 2).await;

    let request = gateway.http("POST", "/runs", &json!({})).json(&json!({"sessionId": "idle", "prompt": "over REST"}));
    let run_id = request.send().await.unwrap().json::<Value>().await.unwrap()["runId"].clone();
    let mut members = Vec::new();
    for (count, subject) in (1..).zip(["ada", "bob"]) {
        let member = Peer::dial(gateway, "", json!({"sub": subject, "conversation": "room"})).await;
        member.handshake(json!({})).await;
        send_and_wait(&member, &[format!("from {subject}")], count).await;
        members.push(member);
    }
    members[1].socket().drop_connection();

    let worker = Worker::connect(gateway, "bot").await;
    let reader = Peer::client(gateway, "agent=bot&conversation=open").await;
    reader.send_message("USER", &["a question"]).await;
    let (agent, run) = (worker.session(0).await, json!({"run_id": "open run"}));
    agent.wait_for_frame("MESSAGE_END", 1).await;
    agent.send_with("AGENT", "RUN_STARTED", json!({}), &run, None);
    let message_id = agent.start_message_with("AGENT", &["in the snapshot, "], &run).await;

    sleep(SNAPSHOT_DELAY).await;
    agent.send_with("AGENT", "MESSAGE_PART", json!({"message_id": message_id, "text": "in a batch, "}), &run, None);
    reader.wait_for_frame("MESSAGE_PART", 2).await;
    send_and_wait(&chat, &["after the snapshot".into()], 3).await;
    let unsaved = Peer::client(gateway, "conversation=unsaved").await;
    send_and_wait(&unsaved, &["with no snapshot".into()], 1).await;
    sleep(Duration::from_secs(1)).await;

    let (transcripts, events) = (read_transcripts(gateway).await, read_events(gateway, &run_id).await);
    gateway.kill().await;
    json!({
        "transcripts": transcripts, "run_id": run_id, "events": events, "message_id": message_id,
        "chat": save_peer(&chat), "unsaved": save_peer(&unsaved), "member": save_peer(&members[1]),
        "reader": save_peer(&reader), "agent": save_peer(&agent),
    })
}

/// Checks that history, run events, replay, every kind of session and the open answer continue from `expected`.
pub async fn verify_scenario(gateway: &Gateway, expected: &Value) {
    assert_contains(&read_transcripts(gateway).await, &expected["transcripts"]);
    assert_contains(&read_events(gateway, &expected["run_id"]).await, &expected["events"]);
    verify_senders(gateway).await;

    // No query names the conversation, so the index must find it.
    let replayed = Peer::new(expected["chat"]["session"].as_str().unwrap(), "", json!({}));
    replayed.reconnect(gateway).await;
    replayed.handshake(json!({"last_rx_seq": "0"})).await;
    let joined = Peer::client(gateway, "conversation=chat").await;
    let chat = restore_peer(&expected["chat"]);
    for peer in [&replayed, &joined] {
        peer.wait_for_frame("RUN_FINISHED", 3).await;
        assert!(peer.text("AGENT") == chat.text("AGENT"));
    }
    assert!(joined.text("USER") == chat.text("AGENT"));
    assert_eq!(replayed.wait_for_frame("AUDIO_CHUNK", 1).await.audio.unwrap(), AUDIO);
    let list_data_frames = |peer: &Peer| {
        let summarize = |frame: &RecordedFrame| json!([frame["seq"], frame["id"], frame["type"], frame["payload"]]);
        peer.state().in_order.iter().filter(|frame| frame.is_data()).map(summarize).collect()
    };
    assert_contains(&list_data_frames(&replayed), &list_data_frames(&chat));

    for (name, run_count, text) in [("unsaved", 2, "with no snapshot!"), ("member", 3, "from adafrom bob!")] {
        let peer = restore_peer(&expected[name]);
        peer.resume(gateway).await;
        send_and_wait(&peer, &["!".into()], run_count).await;
        assert_eq!(peer.text("AGENT"), text);
    }

    let (reader, agent) = (restore_peer(&expected["reader"]), restore_peer(&expected["agent"]));
    let worker = Worker::connect(gateway, "bot").await;
    worker.sessions.lock().push(agent.clone());
    tokio::join!(reader.resume(gateway), worker.resume(gateway));
    let (run, message_id) = (json!({"run_id": "open run"}), &expected["message_id"]);
    agent.send_with("AGENT", "MESSAGE_PART", json!({"message_id": message_id, "text": "resumed"}), &run, None);
    agent.send_with("AGENT", "MESSAGE_END", json!({"message_id": message_id}), &run, None);
    agent.send_with("AGENT", "RUN_FINISHED", json!({"status": "OK"}), &run, None);
    assert_eq!(reader.wait_for_frame("RUN_FINISHED", 1).await["payload"]["status"], "OK");
    let answer = "in the snapshot, in a batch, resumed";
    assert_eq!((reader.text("AGENT"), agent.text("USER")), (answer.into(), "a question".into()));
    assert_eq!(read_transcripts(gateway).await["open"]["messages"][1]["text"], answer);
}

/// Checks that the conversation `name` is reported as corrupt and can be deleted, and that another one is intact.
pub async fn verify_corrupt_conversation(gateway: &Gateway, name: &str, expected: &Value) {
    let path = format!("/conversations/{name}");
    let get_status = async |method| gateway.http(method, &path, &json!({})).send().await.unwrap().status();
    assert_eq!([get_status("GET").await, get_status("DELETE").await, get_status("GET").await], [410, 204, 404]);
    assert_contains(&read_transcripts(gateway).await["open"], &expected["transcripts"]["open"]);
}

async fn send_and_wait(client: &Peer, parts: &[String], run_count: usize) {
    client.send_message("USER", parts).await;
    client.wait_for_frame("RUN_FINISHED", run_count).await;
}

/// Format 1 stored no subject with an entry.
async fn verify_senders(gateway: &Gateway) {
    let transcripts = read_transcripts(gateway).await;
    let expected = [
        ("idle", 0, "user", "ada"),
        ("room", 0, "user", "ada"),
        ("room", 2, "user", "bob"),
        ("open", 1, "agent", "fleet"),
    ];
    for (name, index, role, subject) in expected {
        assert_eq!(transcripts[name]["messages"][index]["sender"], json!({"role": role, "subject": subject}), "{name}");
    }
    let reader = Peer::dial(gateway, "", json!({"sub": "eve", "conversation": "room"})).await;
    reader.handshake(json!({"capabilities": {"extensions": ["sender"]}})).await;
    assert_eq!(reader.wait_for_frame("MESSAGE_START", 3).await["sender"], json!({"role": "user", "subject": "bob"}));
}

async fn read_transcripts(gateway: &Gateway) -> Value {
    let mut transcripts = json!({});
    for name in ["chat", "idle", "open", "unsaved", "room"] {
        let claims = if name == "room" { json!({"conversation": name}) } else { json!({}) };
        let response = gateway.http("GET", &format!("/conversations/{name}"), &claims).send().await.unwrap();
        transcripts[name] = response.json().await.unwrap();
    }
    transcripts
}

async fn read_events(gateway: &Gateway, run_id: &Value) -> Value {
    let request = gateway.http("GET", &format!("/runs/{}/events", run_id.as_str().unwrap()), &json!({}));
    let text = request.timeout(TEST_TIMEOUT).send().await.unwrap().error_for_status().unwrap().text().await.unwrap();
    text.lines().filter_map(|line| line.strip_prefix("data:")).map(|data| data.parse::<Value>().unwrap()).collect()
}

fn save_peer(peer: &Peer) -> Value {
    let save_frames = |frames: &[RecordedFrame]| -> Value {
        frames
            .iter()
            .map(|frame| json!([frame.json, frame.audio.as_ref().map(|bytes| BASE64_STANDARD.encode(bytes))]))
            .collect()
    };
    let state = peer.state();
    json!({
        "session": state.session, "claims": state.claims, "acked": state.acked,
        "sent": save_frames(&state.sent), "received": save_frames(&state.in_order),
    })
}

fn restore_peer(saved: &Value) -> Peer {
    let restore_frame = |frame: &Value| RecordedFrame {
        json: frame[0].clone(),
        audio: frame[1].as_str().map(|text| BASE64_STANDARD.decode(text).unwrap()),
    };
    let restore_frames = |name| saved[name].as_array().unwrap().iter().map(restore_frame).collect();
    let peer = Peer::new(saved["session"].as_str().unwrap(), "", saved["claims"].clone());
    {
        let state = &mut *peer.state();
        (state.sent, state.in_order) = (restore_frames("sent"), restore_frames("received"));
        state.acked = saved["acked"].as_u64().unwrap() as usize;
    }
    peer
}

/// Asserts equality, except that an object in `actual` may have keys that a later gateway added.
pub fn assert_contains(actual: &Value, expected: &Value) {
    match (actual, expected) {
        (Value::Object(_), Value::Object(fields)) => {
            fields.iter().for_each(|(key, field)| assert_contains(&actual[key], field))
        }
        (Value::Array(actual), Value::Array(expected)) if actual.len() == expected.len() => {
            actual.iter().zip(expected).for_each(|(actual, expected)| assert_contains(actual, expected));
        }
        _ => assert!(actual == expected, "got {:.600}, expected {:.600}", actual.to_string(), expected.to_string()),
    }
}

/// Checks the index by owner of a store that has just been migrated from format 1.
pub async fn verify_summaries(store: &dyn haip_gateway::store::Store) {
    let owner = haip_gateway::store::Key::for_subject("ada");
    let summaries = store.list_summaries(owner, None, 10).await.unwrap();
    let decode_name =
        |listing| haip_gateway::internal::conversation::Listing::decode(listing).unwrap().name.to_string();
    let mut names: Vec<String> = summaries.iter().map(|(_, summary)| decode_name(&summary.listing)).collect();
    names.sort();
    assert_eq!(names, ["chat", "idle", "open", "unsaved"]);
    for (_, summary) in &summaries {
        let listing = haip_gateway::internal::conversation::Listing::decode(&summary.listing).unwrap();
        assert!(!listing.preview.is_empty(), "{listing:?}");
    }
    let total: u64 = summaries.iter().map(|(_, summary)| summary.stored_bytes).sum();
    assert!(total > 80_000 && store.read_stored_bytes(owner).await.unwrap() == total, "{total}");
}
