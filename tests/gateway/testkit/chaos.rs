//! The fault proxy on real sockets.

use super::*;
use haip_gateway::testkit::chaos::{Action, Chaos, Fault, FaultEvent, Recovery, When, parse_scenario};
use parking_lot::Mutex;
use std::time::Instant;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;

async fn start_chaos(gateway: &Gateway, faults: Vec<Fault>) -> (String, Arc<Chaos>, Arc<Mutex<Vec<FaultEvent>>>) {
    let events = Arc::<Mutex<Vec<FaultEvent>>>::default();
    let recorded = events.clone();
    let chaos = Chaos::start(1, faults, move |event| recorded.lock().push(event));
    (start_proxy(&gateway.address, chaos.clone()).await, chaos, events)
}

/// A scripted client, which never requests a lost frame.
async fn connect_scripted_client(address: &str) -> Peer {
    let peer = Peer::new(&new_id(), "", json!({}));
    let (url, receiver) = (format!("ws://{address}/?token={}", sign_token(&json!({}))), peer.clone());
    peer.attach(Socket::open(url, move |frame, _| receiver.receive(frame)).await);
    peer.handshake(json!({})).await;
    peer
}

/// Sends `count` frames, and checks that the other side sends the same frames. As in a call, one in ten is text.
async fn exchange(session: &mut Session, count: usize) {
    let (sender, is_text) = (session.sender(), |number: &usize| number.is_multiple_of(10));
    let send = async {
        let (mut text, audio_id) = (sender.stream_text(None), new_id());
        for number in 0..count {
            if is_text(&number) {
                text.write(&number.to_string()).await.unwrap();
            } else {
                sender.send_audio(&audio_id, "audio/opus", number.to_string().as_bytes(), None).await.unwrap();
            }
        }
        text.end().await.unwrap();
    };
    let receive = async {
        let (mut texts, mut chunks) = (Vec::new(), Vec::new());
        // With the message's start and end.
        for _ in 0..count + 2 {
            let frame = next_frame(session).await;
            texts.extend((frame.kind == Kind::MessagePart).then(|| frame.text().parse::<usize>().unwrap()));
            chunks.extend(
                frame.audio.iter().map(|audio| str::from_utf8(&audio.bytes).unwrap().parse::<usize>().unwrap()),
            );
        }
        assert!((texts, chunks) == (0..count).partition(is_text), "frames were lost, repeated or out of order");
    };
    tokio::join!(send, receive);
}

const FAULT_FLAGS: [&str; 9] = ["chaos", "--seed", "1", "--drop", "0.05", "--duplicate", "0.05", "--reorder", "0.05"];

#[tokio::test]
async fn ten_thousand_frames_each_way_arrive_once_and_in_order() {
    let gateway = Gateway::start(&[]).await;
    let (chaos, address) =
        ChildProcess::proxy(&[&FAULT_FLAGS[..], &["--cut-every", "1000", "--quiet"]].concat(), &gateway).await;
    let mut worker = connect_worker(&gateway.address).await;
    let mut client = connect_client(&address, "bot").await;
    let mut agent = worker.accept().await.unwrap();
    tokio::join!(exchange(&mut client, 10_000), exchange(&mut agent, 10_000));

    let output = chaos.stop(0).await;
    let total = |label: &str| -> u64 {
        let before = output.match_indices(label).map(|(at, _)| output[..at].rsplit(' ').next().unwrap());
        before.map(|number| number.parse::<u64>().unwrap()).sum()
    };
    assert!([" dropped", " duplicated", " held back"].map(total).iter().all(|count| *count > 800), "{output}");
    assert!(total(" cuts") >= 20, "{output}");
}

#[tokio::test]
async fn a_workers_socket_carries_many_sessions_through_faults() {
    let gateway = Gateway::start(&[]).await;
    let (_chaos, address) = ChildProcess::proxy(&[&FAULT_FLAGS[..], &["--cut-every", "300"]].concat(), &gateway).await;
    let mut worker = connect_worker(&address).await;
    let mut pairs = Vec::new();
    for _ in 0..8 {
        pairs.push((connect_client(&gateway.address, "bot").await, worker.accept().await.unwrap()));
    }
    let both = async |(client, agent): &mut (Client, client::Conversation)| {
        tokio::join!(exchange(client, 40), exchange(agent, 40))
    };
    futures::future::join_all(pairs.iter_mut().map(both)).await;
}

#[tokio::test]
async fn a_lost_last_frame_is_recovered_in_either_direction() {
    let gateway = Gateway::start(&[]).await;
    let text = "[[fault]]\naction = 'drop'\ndirection = 'up'\ntype = 'MESSAGE_END'\n\
        [[fault]]\naction = 'drop'\ndirection = 'down'\ntype = 'RUN_FINISHED'";
    let (address, _chaos, events) = start_chaos(&gateway, parse_scenario(text).unwrap()).await;
    let mut client = connect_client(&address, "echo").await;
    client.ask("last words").await.unwrap();
    assert_eq!(join_text(&read_frames_until(&mut client, Kind::RunFinished).await), "last words");
    let replayed = |event: &FaultEvent| {
        if let FaultEvent::Recovered(location, Recovery::Replay, _) = event { location.kind } else { None }
    };
    assert_eq!(events.lock().iter().filter_map(replayed).collect::<Vec<_>>(), [Kind::MessageEnd, Kind::RunFinished]);
}

#[tokio::test]
async fn a_disconnect_before_the_ack_duplicates_nothing() {
    let gateway = Gateway::start(&[]).await;
    let faults = parse_scenario("[[fault]]\naction = 'cut'\ndirection = 'down'\nacks = 'MESSAGE_END'").unwrap();
    let (address, chaos, _) = start_chaos(&gateway, faults).await;
    let mut client = connect_client(&address, "echo").await;
    for prompt in ["only once", "and the next"] {
        client.ask(prompt).await.unwrap().1.await.unwrap();
        assert_eq!(join_text(&read_frames_until(&mut client, Kind::RunFinished).await), prompt);
    }
    assert_eq!(chaos.stats()[1].cuts, 1);
}

#[tokio::test]
async fn reordered_and_duplicated_audio_stays_with_its_envelope() {
    let gateway = Gateway::start(&[]).await;
    let text = "[[fault]]\naction = 'reorder'\ndirection = 'up'\ntype = 'AUDIO_CHUNK'\n\
        [[fault]]\naction = 'duplicate'\ndirection = 'down'\ntype = 'AUDIO_CHUNK'\nnth = 2";
    let peer = connect_scripted_client(&start_chaos(&gateway, parse_scenario(text).unwrap()).await.0).await;
    for length in 1..=3 {
        let payload = json!({"message_id": "speech", "mime": "audio/opus"});
        peer.send_with("AUDIO_IN", "AUDIO_CHUNK", payload, &json!({}), Some(vec![7; length]));
    }
    peer.wait_for_frame("AUDIO_CHUNK", 3).await;
    let lengths: Vec<_> = peer.state().arrived.iter().filter_map(|frame| frame.audio.as_ref().map(Vec::len)).collect();
    assert_eq!(lengths, [1, 2, 2, 3]);
}

#[tokio::test]
async fn a_reordered_frame_is_overtaken_by_the_next() {
    let gateway = Gateway::start(&[]).await;
    let faults = parse_scenario("[[fault]]\naction = 'reorder'\ndirection = 'down'\ntype = 'MESSAGE_PART'").unwrap();
    let peer = connect_scripted_client(&start_chaos(&gateway, faults).await.0).await;
    peer.send_message("USER", &["one two three"]).await;
    peer.wait_for_frame("RUN_FINISHED", 1).await;
    let parts: String = peer.state().arrived.iter().filter_map(|frame| frame["payload"]["text"].as_str()).collect();
    assert_eq!(parts, "two one three");
}

#[tokio::test]
async fn a_delay_or_a_stall_delays_frames_and_loses_none() {
    let gateway = Gateway::start(&[]).await;
    let time = Duration::from_millis(300);
    for (action, min_delay) in [(Action::Delay(time), 2 * time), (Action::Stall(time), time)] {
        let peer =
            connect_scripted_client(&start_chaos(&gateway, vec![Fault::new(action, When::Probability(1.0))]).await.0)
                .await;
        let started = Instant::now();
        peer.send("SYSTEM", "PING", json!({}));
        peer.wait_for_frame("PONG", 1).await;
        assert!(started.elapsed() >= min_delay, "{action:?}");
    }
}

#[tokio::test]
async fn a_client_closes_a_stalled_socket_and_resumes() {
    let gateway = Gateway::start(&[]).await;
    let faults = parse_scenario("[[fault]]\naction = 'stall'\ntype = 'RUN_FINISHED'\nfor = '1h'").unwrap();
    let (address, _chaos, events) = start_chaos(&gateway, faults).await;
    let mut options = options(&address, json!({}));
    options.silence_limit = Duration::from_secs(1);
    let mut client = Client::start(options, Join::default());
    client.ask("are you there").await.unwrap();
    assert_eq!(join_text(&read_frames_until(&mut client, Kind::RunFinished).await), "are you there");
    assert!(events.lock().iter().any(|event| matches!(event, FaultEvent::Resumed(..))));
}

#[tokio::test]
async fn an_unrequested_loss_is_reported_without_credentials_or_text_and_fails_the_command() {
    let (gateway, directory) = (Gateway::start(&[]).await, tempfile::tempdir().unwrap());
    let file = directory.path().join("scenario.toml");
    std::fs::write(&file, "[[fault]]\naction = 'drop'\ndirection = 'down'\ntype = 'MESSAGE_PART'").unwrap();
    let (chaos, address) = ChildProcess::proxy(&["chaos", "--scenario", file.to_str().unwrap()], &gateway).await;
    connect_scripted_client(&address).await.send_message("USER", &["private words"]).await;
    chaos.wait_for_output("(MESSAGE_PART), and the peer NEVER ASKED for it").await;
    let output = chaos.stop(1).await;
    assert!(
        output
            .ends_with("1 lost, 0 recovered, 1 never asked for\nhaip: lost frames were not recovered: 0 up, 1 down\n"),
        "{output}"
    );
    assert!(!output.contains("eyJ") && !output.contains("private"), "{output}");
}

#[tokio::test]
async fn credentials_close_codes_and_plain_requests_are_forwarded() {
    let mut gateway = Gateway::start(&[]).await;
    let (chaos, address) = ChildProcess::proxy(&["chaos"], &gateway).await;
    let (url, good) = (format!("ws://{address}/haip/websocket?conversation=a%20b"), sign_token(&json!({})));
    for (name, value) in
        [("authorization", format!("Bearer {good}")), ("sec-websocket-protocol", format!("haip, token.{good}"))]
    {
        let (peer, mut request) = (Peer::new(&new_id(), "", json!({})), url.as_str().into_client_request().unwrap());
        request.headers_mut().insert(name, value.parse().unwrap());
        let receiver = peer.clone();
        peer.attach(Socket::open(request, move |frame, _| receiver.receive(frame)).await);
        assert_eq!(peer.handshake(json!({})).await["payload"]["capabilities"]["conversation"]["name"], "a b");
    }
    let expired = format!("{url}&token={}", sign_token(&json!({"iat": 1, "exp": 2})));
    let (code, reason) = Socket::open(expired.as_str(), |_, _| {}).await.closed().await;
    assert!(code == 4002 && reason.contains("expired"), "{code} {reason}");

    let upstream = std::mem::replace(&mut gateway.address, address);
    let body = json!({"sessionId": "rest", "prompt": "hi"});
    assert_eq!(gateway.http("POST", "/runs", &json!({})).json(&body).send().await.unwrap().status(), 202);
    gateway.kill().await;
    let error = tokio_tungstenite::connect_async(expired).await.map(drop).unwrap_err().to_string();
    assert!(error.contains("502"), "{error}");
    assert!(!chaos.wait_for_output(&format!("cannot reach ws://{upstream}")).await.contains("eyJ"));
}

#[tokio::test]
async fn invalid_flags_are_rejected_in_one_line() {
    let gateway = Gateway::start(&[]).await;
    let upstream = format!("ws://{}", gateway.address);
    for (flags, cause) in [
        (["--listen", "0.0.0.0:0"], "--allow-remote"),
        (["--drop", "5"], "from 0 to 1"),
        (["--drop", "sideways:0.1"], "`up` or `down`"),
        (["--cut-every", "0"], "from 1"),
        (["--listen", &gateway.address], "cannot listen"),
    ] {
        let error = run_expecting_failure(&[&["chaos", "--upstream", &upstream][..], &flags].concat()).await;
        assert!(error.contains(cause), "{error}");
    }
    let error = run_expecting_failure(&["chaos", "--upstream", &format!("{upstream}/?token=hidden")]).await;
    assert!(error.contains("ws://HOST:PORT") && !error.contains("hidden"), "{error}");
}

/// Starts `haip chaos` with one fault that drops the `nth` `MESSAGE_PART` down, for each of `nths`.
async fn start_dropping_parts(gateway: &Gateway, nths: &[u64]) -> (ChildProcess, Peer) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let fault = |nth| format!("[[fault]]\naction = 'drop'\ndirection = 'down'\ntype = 'MESSAGE_PART'\nnth = {nth}\n");
    std::fs::write(&file, nths.iter().map(fault).collect::<String>()).unwrap();
    let (chaos, address) = ChildProcess::proxy(&["chaos", "--scenario", file.path().to_str().unwrap()], gateway).await;
    let peer = connect_scripted_client(&address).await;
    peer.send_message("USER", &["word"]).await;
    chaos.wait_for_output("dropped frame").await;
    (chaos, peer)
}

#[tokio::test]
async fn a_loss_fails_the_command_even_if_it_is_stopped_before_the_report_or_the_replay_is_lost() {
    let gateway = Gateway::start(&[]).await;
    let unrequested = async { start_dropping_parts(&gateway, &[1]).await.0.stop(1).await };
    let unanswered = async {
        let (chaos, peer) = start_dropping_parts(&gateway, &[1, 2]).await;
        peer.send("SYSTEM", "REPLAY_REQUEST", json!({"from_seq": "1"}));
        peer.wait_until("the replay", |state| {
            state.arrived.iter().filter(|frame| frame.kind() == "RUN_FINISHED").nth(1).map(drop)
        })
        .await;
        chaos.stop(1).await
    };
    let (unrequested, unanswered) = tokio::join!(unrequested, unanswered);
    assert!(unrequested.contains("1 lost, 0 recovered, 1 never asked for"), "{unrequested}");
    assert!(unanswered.contains("1 lost, 0 recovered, 0 never asked for"), "{unanswered}");
}

#[tokio::test]
async fn a_recovery_that_completes_after_the_stop_signal_does_not_fail_the_command() {
    let gateway = Gateway::start(&[]).await;
    let (chaos, peer) = start_dropping_parts(&gateway, &[1]).await;
    let recover = async {
        sleep(Duration::from_millis(300)).await;
        peer.send("SYSTEM", "REPLAY_REQUEST", json!({"from_seq": "1"}));
    };
    let (output, ()) = tokio::join!(chaos.stop(0), recover);
    assert!(output.ends_with("1 lost, 1 recovered, 0 never asked for\n"), "{output}");
}
