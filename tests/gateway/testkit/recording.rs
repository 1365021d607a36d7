//! `haip record` and `haip replay`.

use super::*;
use haip_gateway::testkit::recording::{self, Answers, Speed};
use haip_gateway::wire::{Channel, Frame, PeerRole};
use std::time::Instant;

/// A line of a synthetic recording, in the run `r`.
fn format_line(at_ms: u64, from: &str, seq: u64, kind: &str, payload: Value) -> String {
    let channel = if from == "agent" { "AGENT" } else { "USER" };
    let frame = json!({"id": format!("{from}{seq}"), "session": "s", "seq": seq, "ts": 0, "channel": channel, "type": kind, "run_id": "r", "payload": payload});
    json!({"at_ms": at_ms, "from": from, "frame": frame}).to_string() + "\n"
}

fn format_part(at_ms: u64, seq: u64, text: &str) -> String {
    format_line(at_ms, "agent", seq, "MESSAGE_PART", json!({"message_id": "a", "text": text}))
}

/// A prompt and the start of its answer, then `rest`.
fn recording_with(rest: &[String]) -> String {
    format_line(0, "client", 2, "MESSAGE_END", json!({"message_id": "q"}))
        + &format_line(0, "agent", 2, "MESSAGE_START", json!({"message_id": "a"}))
        + &rest.concat()
}

async fn connect_to_replay(gateway: &Gateway, text: &str, speed: f64) -> Client {
    let (answers, worker) =
        (Answers::from_entries(&recording::read(text).unwrap()).unwrap(), connect_worker(&gateway.address).await);
    tokio::spawn(async move { recording::replay(worker, &answers, Speed::new(speed).unwrap()).await });
    connect_client(&gateway.address, "bot").await
}

#[tokio::test]
async fn a_recorded_session_is_replayed_with_no_agent_and_no_token() {
    let (gateway, directory) = (Gateway::start(&[]).await, tempfile::tempdir().unwrap());
    let path = directory.path().join("talk.jsonl");
    let (file, secret) = (path.to_str().unwrap(), sign_token(&json!({})));
    let (recorder, address) = ChildProcess::proxy(&["record", file], &gateway).await;
    let mut client = connect_client(&address, "echo").await;
    for prompt in ["first \"answer\"\n😀".into(), format!("key:{secret}")] {
        client.ask(&prompt).await.unwrap();
        assert_eq!(join_text(&read_frames_until(&mut client, Kind::RunFinished).await), prompt);
    }
    client.send_audio(&new_id(), "audio/opus", &[0, 255, 10], None).await.unwrap();
    read_frames_until(&mut client, Kind::AudioChunk).await;
    assert!(recorder.stop(0).await.contains("saved "));
    let saved = std::fs::read_to_string(file).unwrap();
    assert!(secret.split('.').all(|piece| !saved.contains(piece)), "{saved}");
    let upstream = format!("ws://{}", gateway.address);
    assert!(run_expecting_failure(&["record", file, "--upstream", &upstream]).await.contains("exists"));

    std::fs::write(file, format!("\u{feff}{}", saved.replace('\n', "\r\n \r\n"))).unwrap();
    let replay = ChildProcess::start(&["replay", file, "--url", &upstream, "--speed", "1000"]);
    replay.wait_for_output("recorded answers: 3").await;
    let mut client = connect_client(&gateway.address, "replay").await;
    for _ in 0..2 {
        let (run, _) = client.ask("anything").await.unwrap();
        let frames = read_frames_until(&mut client, Kind::RunFinished).await;
        assert!(frames.iter().all(|frame| frame.is_in(&run)));
        assert_eq!(join_text(&frames), "first \"answer\"\n😀");
        client.send_text("outside a run", None).await.unwrap();
        let frames = read_frames_until(&mut client, Kind::RunFinished).await;
        assert_eq!((frames[0].kind, &*join_text(&frames)), (Kind::RunStarted, "key:[token]"));
        client.send_audio(&new_id(), "audio/opus", &[1], None).await.unwrap();
        assert_eq!(*next_frame(&mut client).await.frame.audio.unwrap().bytes, [0, 255, 10]);
    }
}

#[tokio::test]
async fn a_workers_socket_is_recorded_with_the_correct_sender_roles() {
    let (gateway, file) = (Gateway::start(&[]).await, tempfile::NamedTempFile::new().unwrap());
    let address = start_proxy(&gateway.address, Arc::new(recording::Recorder::new(file.reopen().unwrap()))).await;
    let mut worker = connect_worker(&address).await;
    let _client = connect_client(&gateway.address, "bot").await;
    worker.accept().await.unwrap().send_text("welcome", None).await.unwrap().await.unwrap();
    let text = std::fs::read_to_string(file.path()).unwrap();
    let entries = recording::read(&text[..=text.rfind('\n').unwrap()]).unwrap();
    let senders: Vec<_> =
        entries.iter().filter(|entry| entry.packet.credit_channel.is_some()).map(|entry| entry.from).collect();
    assert_eq!(senders, [PeerRole::Agent; 3]);

    let other = Gateway::start(&[]).await;
    let mut client = connect_to_replay(&other, &text[..=text.rfind('\n').unwrap()], 1000.0).await;
    assert_eq!(join_text(&read_frames_until(&mut client, Kind::MessageEnd).await), "welcome");
}

#[tokio::test]
async fn replay_keeps_delays_omits_duplicates_and_ends_the_run_of_a_truncated_recording() {
    let gateway = Gateway::start(&[]).await;
    let text = recording_with(&[
        format_part(0, 4, "b"),
        format_part(0, 3, "a"),
        format_part(0, 4, "b"),
        format_part(60_000, 5, "c"),
    ]);
    let mut client = connect_to_replay(&gateway, &text, 200.0).await;
    let started = Instant::now();
    client.ask("go").await.unwrap();
    let frames = read_frames_until(&mut client, Kind::RunError).await;
    assert!(started.elapsed() >= Duration::from_millis(300));
    assert_eq!(join_text(&frames), "abc");
    assert_eq!(frames.last().unwrap().ending().unwrap().unwrap_err().code, "RECORDING_ENDED");
}

#[tokio::test]
async fn a_cancel_stops_an_answer() {
    let gateway = Gateway::start(&[]).await;
    let mut client =
        connect_to_replay(&gateway, &recording_with(&[format_part(0, 3, "a"), format_part(3_600_000, 4, "b")]), 1.0)
            .await;
    for _ in 0..2 {
        let (run, _) = client.ask("go").await.unwrap();
        assert_eq!(join_text(&read_frames_until(&mut client, Kind::MessagePart).await), "a");
        client.cancel(&run, None).await.unwrap();
        read_frames_until(&mut client, Kind::RunFinished).await;
    }
}

#[tokio::test]
async fn an_answer_waits_for_a_recorded_tool_result() {
    let gateway = Gateway::start(&[]).await;
    let text = recording_with(&[
        format_line(0, "agent", 3, "TOOL_CALL", json!({"call_id": "c", "tool": "approve"})),
        format_line(3_600_000, "client", 3, "TOOL_DONE", json!({"call_id": "c"})),
        format_part(3_600_000, 4, "approved"),
    ]);
    let mut client = connect_to_replay(&gateway, &text, 1.0).await;
    client.ask("go").await.unwrap();
    let call = read_frames_until(&mut client, Kind::ToolCall).await.pop().unwrap();
    assert!(tokio::time::timeout(Duration::from_millis(200), next_frame(&mut client)).await.is_err());
    let done = Frame::new(Channel::USER, Kind::ToolDone, &json!({"call_id": call.topic()})).unwrap();
    client.send(done.in_run(call.run_id.as_deref())).await.unwrap();
    assert_eq!(next_frame(&mut client).await.text(), "approved");
}

#[tokio::test]
async fn a_parse_error_has_its_line_number() {
    let good = format_part(0, 3, "a");
    for (broken, cause) in [
        (good[..40].to_owned(), "EOF"),
        (good.replace("\"agent\"", "\"robot\""), "unknown variant `robot`"),
        (good.replace("\"at_ms\":0", "\"at_ms\":-1"), "`at_ms`"),
        (good.replace("message_id", "id"), "lacks `message_id`"),
    ] {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("{good}\r\n{broken}\n{good}")).unwrap();
        let error = run_expecting_failure(&["replay", file.path().to_str().unwrap()]).await;
        assert!(error.contains("line 3: ") && error.contains(cause) && !error.contains("line 1"), "{error}");
    }
}

/// Builds a synthetic recording of one session, with consecutive `seq` values on each side.
#[derive(Default)]
struct SessionBuilder {
    lines: String,
    seqs: [u64; 2],
}

impl SessionBuilder {
    fn add(&mut self, at_ms: u64, from: &str, kind: &str, run_id: Option<&str>, payload: Value) {
        let seq = &mut self.seqs[usize::from(from == "agent")];
        *seq += 1;
        let mut line: Value = serde_json::from_str(&format_line(at_ms, from, *seq + 1, kind, payload)).unwrap();
        line["frame"]["run_id"] = run_id.into();
        self.lines += &format!("{line}\n");
    }

    fn add_microphone_chunk(&mut self, at_ms: u64, run_id: Option<&str>) {
        self.add(
            at_ms,
            "client",
            "AUDIO_CHUNK",
            run_id,
            json!({"message_id": "mic", "mime": "audio/pcm", "data": "AA=="}),
        );
    }

    /// An answer whose text is its `run_id`, and which ends `duration_ms` after it starts.
    fn add_answer(&mut self, at_ms: u64, run_id: &str, duration_ms: u64) {
        let message = json!({"message_id": format!("message of {run_id}")});
        self.add(at_ms, "agent", "MESSAGE_START", Some(run_id), merge_json(message.clone(), &json!({"text": run_id})));
        self.add(at_ms + duration_ms, "agent", "MESSAGE_END", None, message);
        self.add(at_ms + duration_ms, "agent", "RUN_FINISHED", Some(run_id), json!({"status": "OK"}));
    }
}

#[tokio::test]
async fn cancelling_one_turn_of_an_open_microphone_call_keeps_the_later_turns() {
    let (gateway, mut session) = (Gateway::start(&[]).await, SessionBuilder::default());
    for (at_ms, run_id, duration_ms) in [(0, "first", 2000), (2000, "second", 0), (2000, "third", 0)] {
        session.add_microphone_chunk(at_ms, None);
        session.add(at_ms, "agent", "RUN_STARTED", Some(run_id), json!({}));
        session.add_answer(at_ms, run_id, duration_ms);
    }
    assert_eq!(Answers::from_entries(&recording::read(&session.lines).unwrap()).unwrap().count(), 3);
    let mut client = connect_to_replay(&gateway, &session.lines, 1.0).await;
    let started_at = Instant::now();
    client.send_audio("microphone", "audio/pcm", &[0], None).await.unwrap();
    let first = read_frames_until(&mut client, Kind::MessageStart).await.pop().unwrap();
    client.cancel(first.run_id.as_deref().unwrap(), None).await.unwrap();
    let terminal_frame = read_frames_until(&mut client, Kind::RunFinished).await.pop().unwrap();
    assert!(terminal_frame.payload().contains("CANCELLED"));
    for text in ["second", "third"] {
        let frames = read_frames_until(&mut client, Kind::RunFinished).await;
        assert_eq!((frames[0].kind, frames.len(), &*join_text(&frames)), (Kind::RunStarted, 4, text));
        assert!(frames[3].payload().contains("OK") && frames[0].run_id != first.run_id);
    }
    assert!(started_at.elapsed() >= Duration::from_secs(2), "later turns keep their recorded times");
}

#[tokio::test]
async fn each_run_that_a_client_opens_on_an_open_microphone_is_a_prompt() {
    let (gateway, mut session) = (Gateway::start(&[]).await, SessionBuilder::default());
    for run_id in ["first", "second"] {
        session.add(0, "client", "RUN_STARTED", Some(run_id), json!({}));
        (0..2).for_each(|_| session.add_microphone_chunk(0, Some(run_id)));
        session.add_answer(0, run_id, 0);
    }
    let mut client = connect_to_replay(&gateway, &session.lines, 1.0).await;
    for text in ["first", "second", "first"] {
        let (run_id, _) = client.start_run().await.unwrap();
        for _ in 0..2 {
            client.send_audio("microphone", "audio/pcm", &[0], Some(&run_id)).await.unwrap();
        }
        let frames = read_frames_until(&mut client, Kind::RunFinished).await;
        assert!(join_text(&frames) == text && frames[0].is_in(&run_id), "{text}: {frames:?}");
    }
}

#[tokio::test]
async fn a_turn_that_was_cancelled_in_a_workers_recording_ends_as_cancelled() {
    let (gateway, mut session) = (Gateway::start(&[]).await, SessionBuilder::default());
    session.add_microphone_chunk(0, None);
    session.add(0, "agent", "RUN_STARTED", Some("first"), json!({}));
    session.add(0, "client", "RUN_CANCEL", Some("first"), json!({"run_id": "first"}));
    let mut client = connect_to_replay(&gateway, &session.lines, 1.0).await;
    client.send_audio("microphone", "audio/pcm", &[0], None).await.unwrap();
    assert!(read_frames_until(&mut client, Kind::RunFinished).await[1].payload().contains("CANCELLED"));
}

#[tokio::test]
async fn every_conversation_of_a_recording_is_replayed_and_sessions_of_one_are_merged() {
    let (gateway, file) = (Gateway::start(&[]).await, tempfile::NamedTempFile::new().unwrap());
    let recorder = Arc::new(recording::Recorder::new(file.reopen().unwrap()));
    let address = start_proxy(&gateway.address, recorder.clone()).await;
    let connect = async |name| Client::connect(options(&address, json!({})), Join::conversation(name)).await.unwrap();
    let ask = async |client: &mut Client, prompt: &str| {
        let (run_id, _) = client.ask(prompt).await.unwrap();
        loop {
            let frames = read_frames_until(client, Kind::RunFinished).await;
            if frames.last().unwrap().is_in(&run_id) {
                return join_text(&frames);
            }
        }
    };
    // Two devices see the first answer live, and a third gets it as history.
    let (mut phone, mut laptop) = (connect("a").await, connect("a").await);
    ask(&mut phone, "one").await;
    read_frames_until(&mut laptop, Kind::RunFinished).await;
    ask(&mut connect("b").await, "three").await;
    ask(&mut connect("a").await, "two").await;
    recorder.finish().unwrap();

    let text = std::fs::read_to_string(file.path()).unwrap();
    let mut client = connect_to_replay(&gateway, &text[..=text.rfind('\n').unwrap()], 1000.0).await;
    for expected in ["one", "two", "three", "one"] {
        assert_eq!(ask(&mut client, "anything").await, expected);
    }
    for (first_prompt, expected) in [("three", "three"), ("anything", "one")] {
        assert_eq!(ask(&mut connect_client(&gateway.address, "bot").await, first_prompt).await, expected);
    }
}

#[tokio::test]
async fn the_greeting_of_a_later_conversation_precedes_its_first_answer() {
    let (gateway, mut text) = (Gateway::start(&[]).await, String::new());
    for name in ["a", "b"] {
        let mut session = SessionBuilder::default();
        session.add(0, "agent", "RUN_STARTED", Some(&format!("greeting {name}")), json!({}));
        session.add_answer(0, &format!("greeting {name}"), 0);
        session.add(0, "client", "MESSAGE_END", Some(name), json!({"message_id": "prompt"}));
        session.add_answer(0, name, 0);
        text += &session.lines.replace(r#""session":"s""#, &format!(r#""session":"{name}""#));
    }
    let mut client = connect_to_replay(&gateway, &text, 1.0).await;
    for (expected, is_prompted) in [("greeting a", false), ("a", true), ("greeting b", true), ("b", false)] {
        if is_prompted {
            client.ask("anything").await.unwrap();
        }
        assert_eq!(join_text(&read_frames_until(&mut client, Kind::RunFinished).await), expected);
    }
}
