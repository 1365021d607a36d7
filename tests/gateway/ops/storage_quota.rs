use crate::support::*;

const QUOTA: &str = "--max-storage-per-subject=300KiB";
const REFUSAL: &str = "the storage quota of 307200 bytes is reached";

async fn send_request(gateway: &Gateway, method: &str, path: &str) -> u16 {
    gateway.http(method, path, &json!({})).send().await.unwrap().status().as_u16()
}

async fn post_run(gateway: &Gateway, claims: Value, name: &str, prompt: &str) -> reqwest::Response {
    gateway.http("POST", "/runs", &claims).json(&json!({"sessionId": name, "prompt": prompt})).send().await.unwrap()
}

/// Waits until a run in a new conversation of `ada` gets `status`.
async fn wait_for_post_status(gateway: &Gateway, status: u16) {
    let has_status = async || {
        sleep(Duration::from_millis(100)).await;
        (post_run(gateway, json!({}), &new_id(), "probe").await.status() == status).then_some(())
    };
    wait_until(|| format!("{status} from POST /runs"), has_status).await;
}

/// Stores 400 KB for `ada`, in the conversation `large`.
async fn exceed_quota(gateway: &Gateway) {
    assert_eq!(post_run(gateway, json!({}), "large", &"x".repeat(400_000)).await.status(), 202);
    wait_for_post_status(gateway, 507).await;
}

async fn wait_for_refusal(peer: &Peer, count: usize) -> RecordedFrame {
    let error = peer.wait_for_frame("ERROR", count).await;
    assert_eq!(error["payload"]["code"], "LIMIT_EXCEEDED");
    assert!(error["payload"]["message"].as_str().unwrap().contains(REFUSAL), "{}", error["payload"]);
    error
}

#[tokio::test]
async fn a_subject_over_its_quota_can_read_and_delete_also_after_a_restart() {
    let mut gateway = Gateway::start(&[QUOTA]).await;
    exceed_quota(&gateway).await;
    gateway.restart().await;
    // Opening the conversation applies the batches that the last process had not saved.
    assert_eq!(send_request(&gateway, "GET", "/conversations/large").await, 200);
    let refused = post_run(&gateway, json!({}), "new", "hello").await;
    assert_eq!(refused.status(), 507);
    let error = &refused.json::<Value>().await.unwrap()["error"];
    assert!(error["code"] == "quota_exceeded" && error["message"].as_str().unwrap().contains(REFUSAL), "{error}");
    let creator = Peer::dial(&gateway, "conversation=new", json!({})).await;
    creator.send_hello(json!({}));
    wait_for_refusal(&creator, 1).await;
    assert_eq!(creator.socket().closed().await, (1008, "LIMIT_EXCEEDED".into()));
    let reader = Peer::client(&gateway, "conversation=large").await;
    reader.wait_until("the history", |state| state.in_order.iter().any(RecordedFrame::is_data).then_some(())).await;

    assert_eq!(post_run(&gateway, json!({"sub": "bob"}), "large", "hello").await.status(), 202);
    assert_eq!(post_run(&gateway, json!({"conversation": "team"}), "team", "hello").await.status(), 202);
    assert_eq!(send_request(&gateway, "DELETE", "/conversations/large").await, 204);
    assert_eq!(post_run(&gateway, json!({}), "new", "hello").await.status(), 202);
}

#[tokio::test]
async fn a_shared_conversation_uses_no_members_quota() {
    let (gateway, member) = (Gateway::start(&[QUOTA]).await, json!({"conversation": "team"}));
    assert_eq!(post_run(&gateway, member.clone(), "team", &"x".repeat(400_000)).await.status(), 202);
    assert_eq!(post_run(&gateway, member, "team", "hello").await.status(), 507);
    assert_eq!(post_run(&gateway, json!({}), "own", "hello").await.status(), 202);
}

#[tokio::test]
async fn a_repeated_request_gets_its_run_although_that_exceeded_the_quota() {
    let gateway = Gateway::start(&[QUOTA]).await;
    for (key, status) in [("first", 202), ("first", 202), ("second", 507)] {
        let request = gateway.http("POST", "/runs", &json!({})).header("idempotency-key", key);
        let response = request.json(&json!({"sessionId": "c", "prompt": "x".repeat(400_000)})).send().await;
        assert_eq!(response.unwrap().status(), status);
    }
}

#[tokio::test]
async fn expiry_frees_the_quota() {
    let gateway = Gateway::start(&[QUOTA, "--retention=2s"]).await;
    exceed_quota(&gateway).await;
    wait_for_post_status(&gateway, 202).await;
}

#[tokio::test]
async fn new_data_is_refused_and_an_open_answer_is_stored_whole() {
    let Fixture { gateway, client, agent, .. } = Fixture::start(&[QUOTA]).await;
    let in_run = |id: &str| json!({"run_id": id});
    let (waiting_run, refused_run) = (new_id(), new_id());
    client.send_with("SYSTEM", "RUN_STARTED", json!({}), &in_run(&waiting_run), None);
    let prompt = client.start_message_with("USER", &["the first half"], &in_run(&waiting_run)).await;
    agent.wait_for_frame("MESSAGE_PART", 1).await;
    let answer = agent.start_message("AGENT", &["before,"]).await;
    exceed_quota(&gateway).await;

    let part = client.send("USER", "MESSAGE_PART", json!({"message_id": prompt, "text": "refused"}));
    assert_eq!(wait_for_refusal(&client, 1).await["payload"]["related_id"], part["id"]);
    client.send("USER", "MESSAGE_END", json!({"message_id": prompt}));
    assert_eq!(client.wait_for_frame("RUN_ERROR", 1).await["run_id"], waiting_run.as_str());
    client.send_with("SYSTEM", "RUN_STARTED", json!({}), &in_run(&refused_run), None);
    client.send_message("USER", &["refused"]).await;
    let audio = json!({"message_id": new_id(), "mime": "audio/pcm", "data": "AAAA"});
    client.send("AUDIO_IN", "AUDIO_CHUNK", audio);
    client.send("USER", "TOOL_CALL", json!({"call_id": new_id(), "tool": "refused", "params": {}}));
    for count in 2..=5 {
        wait_for_refusal(&client, count).await;
    }
    agent.send("AGENT", "MESSAGE_PART", json!({"message_id": answer, "text": "after"}));
    agent.send("AGENT", "MESSAGE_END", json!({"message_id": answer}));
    client.wait_for_frame("MESSAGE_END", 1).await;
    assert_eq!(client.text("AGENT"), "before,after");

    assert_eq!(send_request(&gateway, "DELETE", "/conversations/large").await, 204);
    client.send_message("USER", &[" and a new message"]).await;
    agent.wait_for_frame("MESSAGE_END", 1).await;
    assert_eq!(agent.text("USER"), "the first half and a new message");
    let count_frames = |peer: &Peer, kind| peer.state().in_order.iter().filter(|frame| frame.kind() == kind).count();
    assert_eq!(["AUDIO_CHUNK", "TOOL_CALL", "RUN_STARTED"].map(|kind| count_frames(&agent, kind)), [0, 0, 1]);
    assert_eq!(count_frames(&client, "ERROR"), 5);
}

#[tokio::test]
async fn audio_and_tool_frames_count() {
    let (audio, tool) =
        (json!({"message_id": "m", "mime": "audio/pcm", "data": "A".repeat(200_000)}), "x".repeat(150_000));
    let tool = json!({"call_id": new_id(), "tool": "t", "params": {"text": tool}});
    for (channel, kind, payload) in [("AUDIO_IN", "AUDIO_CHUNK", audio), ("USER", "TOOL_CALL", tool)] {
        let Fixture { gateway, client, agent, .. } = Fixture::start(&["--max-storage-per-subject=250KiB"]).await;
        for count in 1..=2 {
            client.send(channel, kind, payload.clone());
            agent.wait_for_frame(kind, count).await;
        }
        wait_for_post_status(&gateway, 507).await;
    }
}

#[tokio::test]
async fn ping_payloads_count_and_are_read_more_slowly() {
    let gateway = Gateway::start(&[QUOTA]).await;
    let (client, started_at) = (Peer::client(&gateway, "").await, std::time::Instant::now());
    (0..120).for_each(|_| _ = client.send("SYSTEM", "PING", json!({"nonce": "x".repeat(3500)})));
    client.wait_for_frame("PONG", 120).await;
    assert!(started_at.elapsed() > Duration::from_secs(1));
    wait_for_post_status(&gateway, 507).await;
}

#[tokio::test]
async fn beyond_the_margin_a_session_that_goes_on_sending_is_closed() {
    let Fixture { gateway, client, agent, .. } = Fixture::start(&[QUOTA]).await;
    let (answer, part) = (agent.start_message("AGENT", &["x"]).await, "x".repeat(200_000));
    for count in 2..90 {
        agent.send("AGENT", "MESSAGE_PART", json!({"message_id": answer, "text": part}));
        client.wait_for_frame("MESSAGE_PART", count).await;
        let ping = agent.send("SYSTEM", "PING", json!({}));
        agent.wait_until("the ack", |state| (state.acked + 1 >= ping.seq()).then_some(())).await;
    }
    wait_for_post_status(&gateway, 507).await;
    (0..400).for_each(|_| _ = client.send("SYSTEM", "PING", json!({})));
    assert_eq!(client.socket().closed().await, (1008, "LIMIT_EXCEEDED".into()));
    let reader = Peer::dial(&gateway, "conversation=c", json!({})).await;
    reader.send_hello(json!({}));
    wait_for_refusal(&reader, 1).await;
    assert_eq!(send_request(&gateway, "GET", "/conversations/c").await, 200);
    assert_eq!(send_request(&gateway, "DELETE", "/conversations/c").await, 204);
    Peer::client(&gateway, "conversation=c").await;
}

#[tokio::test]
async fn the_quota_holds_across_nodes() {
    let redis = Redis::start().await;
    let flags = [QUOTA, "--store", &redis.url()];
    let (first, second) = tokio::join!(Gateway::start(&flags), Gateway::start(&flags));
    exceed_quota(&first).await;
    assert_eq!(post_run(&second, json!({}), "new", "hello").await.status(), 507);
    let client = Peer::client(&second, "conversation=large&history=none").await;
    client.send_message("USER", &["refused"]).await;
    wait_for_refusal(&client, 1).await;
    assert_eq!(send_request(&first, "DELETE", "/conversations/large").await, 204);
    assert_eq!(post_run(&second, json!({}), "new", "hello").await.status(), 202);
}
