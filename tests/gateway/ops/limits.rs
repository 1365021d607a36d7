use crate::support::*;
use std::time::Instant;
use tokio::net::TcpStream;

async fn try_connect(gateway: &Gateway, subject: &str, query: &str) -> Result<Peer, (u16, String)> {
    let peer = Peer::dial(gateway, query, json!({"sub": subject})).await;
    peer.send_hello(json!({}));
    let socket = peer.socket();
    tokio::select! {
        _ = peer.wait_for_frame("HAI", 1) => Ok(peer),
        close = socket.closed() => Err(close),
    }
}

async fn connect_with_retry(gateway: &Gateway, subject: &str, query: &str) -> Peer {
    wait_until(|| format!("{subject} to be admitted"), async || try_connect(gateway, subject, query).await.ok()).await
}

async fn post(gateway: &Gateway, conversation: &str) -> reqwest::Response {
    let body = json!({"sessionId": conversation, "prompt": "hello", "agent": "absent"});
    gateway.http("POST", "/runs", &json!({})).json(&body).send().await.unwrap()
}

async fn assert_rate_limited(response: reqwest::Response, limit: &str) {
    assert_eq!((response.status().as_u16(), response.headers().contains_key("retry-after")), (429, true));
    let error = &response.json::<Value>().await.unwrap()["error"];
    assert!(error["code"] == "rate_limited" && error["message"].as_str().unwrap().contains(limit), "{error}");
}

#[tokio::test]
async fn connections_are_limited_in_total_and_by_subject_but_not_for_workers_or_probes() {
    let gateway = Gateway::start(&["--max-connections=2", "--max-connections-per-subject=1"]).await;
    let first = connect_with_retry(&gateway, "ada", "").await;
    let rejection = "the limit of 1 connections for one subject is reached";
    assert_eq!(try_connect(&gateway, "ada", "").await.err(), Some((1013, rejection.into())));
    let run: Value = post(&gateway, "c").await.json().await.unwrap();
    let events = gateway.http("GET", &format!("/runs/{}/events", run["runId"].as_str().unwrap()), &json!({}));
    assert_rate_limited(events.send().await.unwrap(), rejection).await;

    let _second = connect_with_retry(&gateway, "bob", "").await;
    assert_eq!(
        try_connect(&gateway, "eve", "").await.err(),
        Some((1013, "the limit of 2 connections is reached".into()))
    );
    assert_eq!(gateway.http("GET", "/ready", &json!({})).send().await.unwrap().status(), 200);
    Worker::connect(&gateway, "absent").await.session(0).await;

    first.socket().drop_connection();
    connect_with_retry(&gateway, "ada", "").await;
}

#[tokio::test]
async fn a_subject_at_its_limit_of_sessions_can_resume_but_not_start_one() {
    let gateway = Gateway::start(&["--max-sessions-per-subject=1"]).await;
    let only = connect_with_retry(&gateway, "ada", "").await;
    only.resume(&gateway).await;
    only.socket().drop_connection();
    let refused = Peer::dial(&gateway, "", json!({})).await;
    refused.send_hello(json!({}));
    assert!(refused.wait_for_frame("ERROR", 1).await["payload"]["message"].as_str().unwrap().contains("1 sessions"));
    assert_eq!(refused.socket().closed().await, (1008, "LIMIT_EXCEEDED".into()));
    only.resume(&gateway).await;
    assert!(try_connect(&gateway, "bob", "").await.is_ok());
}

#[tokio::test]
async fn a_subjects_conversations_are_limited_until_one_is_deleted() {
    let gateway = Gateway::start(&["--max-conversations-per-subject=2"]).await;
    connect_with_retry(&gateway, "ada", "conversation=first").await;
    assert_eq!(post(&gateway, "second").await.status(), 202);
    assert_rate_limited(post(&gateway, "third").await, "2 conversations").await;
    assert_eq!(try_connect(&gateway, "ada", "conversation=third").await.err(), Some((1008, "LIMIT_EXCEEDED".into())));
    assert!(try_connect(&gateway, "ada", "conversation=second").await.is_ok());
    gateway.http("DELETE", "/conversations/second", &json!({})).send().await.unwrap();
    assert_eq!(post(&gateway, "third").await.status(), 202);
}

#[tokio::test]
async fn expired_sessions_and_conversations_stop_counting() {
    let limits = ["--max-sessions-per-subject=1", "--max-conversations-per-subject=1"];
    let gateway = Gateway::start(&[&limits[..], &["--session-ttl=200ms", "--retention=200ms"]].concat()).await;
    let first = connect_with_retry(&gateway, "ada", "").await;
    first.resume(&gateway).await;
    assert!(try_connect(&gateway, "ada", "").await.is_err());
    first.socket().drop_connection();
    connect_with_retry(&gateway, "ada", "").await;
}

#[tokio::test]
async fn connection_and_request_rates_reject_one_subject_temporarily() {
    let gateway = Gateway::start(&["--max-connection-rate=1", "--max-request-rate=1"]).await;
    let (code, reason) = wait_until(|| "a refusal".into(), async || try_connect(&gateway, "ada", "").await.err()).await;
    assert!(code == 1013 && reason.contains("1 new connections a second"), "{code} {reason}");
    assert!(try_connect(&gateway, "bob", "").await.is_ok());
    connect_with_retry(&gateway, "ada", "").await;

    let post_expecting_status =
        async |status: u16| Some(post(&gateway, &new_id()).await).filter(|answer| answer.status() == status);
    assert_rate_limited(
        wait_until(|| "a 429".into(), async || post_expecting_status(429).await).await,
        "1 requests a second",
    )
    .await;
    wait_until(|| "a 202".into(), async || post_expecting_status(202).await).await;
}

#[tokio::test]
async fn a_client_over_its_frame_rate_is_throttled_and_loses_nothing() {
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::start(&["--max-frame-rate=200"]).await;
    let started = Instant::now();
    client.send_message("USER", &numbered_strings(0..500)).await;
    agent.wait_for_frame("MESSAGE_END", 1).await;
    assert!(started.elapsed() >= Duration::from_millis(1400), "{:?}", started.elapsed());
    assert_eq!(agent.text("USER"), numbered_strings(0..500).concat());
}

#[tokio::test]
async fn control_frames_have_a_rate_of_their_own_and_workers_have_none() {
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::start(&["--max-control-rate=10"]).await;
    let started = Instant::now();
    for (peer, count) in [(&client, 25), (&agent, 500)] {
        (0..count).for_each(|number| drop(peer.send("SYSTEM", "PING", json!({"nonce": number.to_string()}))));
        assert_eq!(peer.wait_for_frame("PONG", count).await["payload"]["nonce"], (count - 1).to_string());
        assert!(started.elapsed() >= Duration::from_millis(1300), "{:?}", started.elapsed());
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn an_event_stream_that_is_not_read_is_dropped() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let gateway = Gateway::start(&["--max-connections=1", "--write-timeout=500ms"]).await;
    let body = json!({"sessionId": "c", "prompt": "x".repeat(1_000_000)});
    let run: Value = gateway.http("POST", "/runs", &json!({})).json(&body).send().await.unwrap().json().await.unwrap();
    let (run, token) = (run["runId"].as_str().unwrap(), sign_token(&json!({})));
    let (mut stream, mut status) = (TcpStream::connect(&gateway.address).await.unwrap(), [0; 12]);
    stream.write_all(format!("GET /runs/{run}/events?token={token} HTTP/1.1\r\n\r\n").as_bytes()).await.unwrap();
    stream.read_exact(&mut status).await.unwrap();
    assert_eq!(&status, b"HTTP/1.1 200");
    connect_with_retry(&gateway, "ada", "").await;
}

#[tokio::test]
async fn connections_above_the_accept_limit_wait_in_the_backlog() {
    let gateway = Gateway::start(&["--max-connections=1", "--header-timeout=5m"]).await;
    let mut idle_connections = Vec::new();
    for _ in 0..129 {
        idle_connections.push(TcpStream::connect(&gateway.address).await.unwrap());
    }
    let mut probe = std::pin::pin!(gateway.http("GET", "/ready", &json!({})).send());
    assert!(tokio::time::timeout(Duration::from_millis(300), &mut probe).await.is_err());
    idle_connections.pop();
    assert_eq!(probe.await.unwrap().status(), 200);
}
