//! Webhooks. The TypeScript package's tests verify their signatures with the library of Standard Webhooks.

use super::fixture::*;
use crate::protocol::helpers::*;
use crate::support::*;
use axum::http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use std::collections::HashSet;
use std::sync::Arc;
use tokio_util::task::AbortOnDropHandle;

const WEBHOOK_SECRET: &str = "whsec_MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWY=";

#[derive(Clone)]
struct Attempt {
    id: String,
    body: Value,
    is_accepted: bool,
}

#[derive(Default)]
struct ReceiverState {
    /// With `None` it never responds.
    status: Option<StatusCode>,
    attempts: Vec<Attempt>,
}

struct Receiver {
    url: String,
    state: Arc<Mutex<ReceiverState>>,
    _task: AbortOnDropHandle<()>,
}

impl Receiver {
    async fn start(status: Option<StatusCode>) -> Self {
        let state = Arc::new(Mutex::new(ReceiverState { status, attempts: Vec::new() }));
        let handler_state = state.clone();
        let handle_request = move |headers: HeaderMap, axum::Json(body): axum::Json<Value>| {
            let mut state = handler_state.lock();
            let (id, status) = (headers["webhook-id"].to_str().unwrap().into(), state.status);
            state.attempts.push(Attempt { id, body, is_accepted: status == Some(StatusCode::OK) });
            async move { if let Some(status) = status { status } else { std::future::pending::<StatusCode>().await } }
        };
        let router = axum::Router::new().route("/hook", axum::routing::post(handle_request));
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/hook", listener.local_addr().unwrap());
        let task = tokio::spawn(async move { axum::serve(listener, router).await.unwrap() });
        Self { url, state, _task: AbortOnDropHandle::new(task) }
    }

    async fn start_gateway(&self, flags: &[&str]) -> Gateway {
        Gateway::start(&[&["--webhook-url", self.url.as_str(), "--webhook-secret", WEBHOOK_SECRET], flags].concat())
            .await
    }

    fn accept_requests(&self) {
        self.state.lock().status = Some(StatusCode::OK);
    }

    /// Waits for `count` events that have an attempt for which `matches` holds, and returns each one's first.
    async fn wait_for_events(&self, count: usize, matches: fn(&Attempt) -> bool) -> Vec<Attempt> {
        let probe = async || {
            let (mut attempts, mut ids) = (self.state.lock().attempts.clone(), HashSet::new());
            attempts.retain(|attempt| matches(attempt) && ids.insert(attempt.id.clone()));
            (attempts.len() >= count).then_some(attempts)
        };
        wait_until(|| format!("{count} webhook events"), probe).await
    }
}

async fn wait_for_stats(gateway: &Gateway, matches: impl Fn(&Value) -> bool) -> Value {
    let probe = async || {
        sleep(Duration::from_millis(30)).await;
        Some(fetch_json(gateway.http("GET", "/stats", &json!({"role": "admin"}))).await).filter(&matches)
    };
    wait_until(|| "the webhook's metrics".into(), probe).await
}

/// Starts a run of the agent `echo`, and waits for its end.
async fn complete_run(gateway: &Gateway, name: &str, prompt: &str) -> Value {
    let run = post_run(gateway, json!({"sessionId": name, "prompt": prompt})).await;
    read_events(gateway, &run, "").await;
    run["run_id"].clone()
}

#[tokio::test]
async fn each_end_of_a_run_is_posted_once_with_only_its_messages() {
    let receiver = Receiver::start(Some(StatusCode::OK)).await;
    let gateway = receiver.start_gateway(&["--agent-grace", "1s"]).await;
    complete_run(&gateway, "c", "first").await;
    let run_id = complete_run(&gateway, "c", "second").await;
    let cancelled = post_run(&gateway, json!({"sessionId": "cancelled", "agent": "absent"})).await;
    fetch_json(gateway.http("POST", &run_path(&cancelled, "cancel"), &json!({}))).await;
    let failed = post_run(&gateway, json!({"sessionId": "failed", "agent": "absent"})).await;
    let shared = gateway.http("POST", "/runs", &json!({"conversation": "room"}));
    let shared = send_request(shared.json(&json!({"sessionId": "room", "prompt": "hi"}))).await.1;

    let events = receiver.wait_for_events(5, |_| true).await;
    let find_body = |run_id: &Value| &events.iter().find(|event| event.body["data"]["runId"] == *run_id).unwrap().body;
    let (body, data) = (find_body(&run_id), &find_body(&run_id)["data"]);
    assert_eq!(body["type"], "run.finished");
    humantime::parse_rfc3339(body["timestamp"].as_str().unwrap()).unwrap();
    assert_eq!([&data["subject"], &data["conversation"], &data["agent"], &data["outcome"]], ["ada", "c", "echo", "OK"]);
    assert_eq!(collect_field(&data["messages"], "text"), ["second", "second"]);
    assert_eq!(collect_field(&data["messages"], "role"), ["user", "assistant"]);
    assert_eq!(find_body(&cancelled["run_id"])["data"]["outcome"], "CANCELLED");
    let failure = &find_body(&failed["run_id"])["data"];
    assert!(failure["outcome"] == "ERROR" && failure["error"]["code"].is_string(), "{failure}");
    assert_eq!(find_body(&shared["runId"])["data"].get("subject"), Some(&Value::Null));
    wait_for_stats(&gateway, |stats| stats["webhook_attempts_total"]["delivered"] == 5).await;
    assert_eq!(receiver.state.lock().attempts.len(), 5);
}

#[tokio::test]
async fn events_survive_kills_and_a_failing_receiver_with_the_same_ids() {
    let receiver = Receiver::start(Some(StatusCode::SERVICE_UNAVAILABLE)).await;
    let mut gateway = receiver.start_gateway(&[]).await;
    let mut run_ids = vec![complete_run(&gateway, "c", "queued").await];
    let failed = receiver.wait_for_events(1, |_| true).await.remove(0);
    // These kills come before or while the event is queued.
    for prompt in ["a", "b", "c"] {
        run_ids.push(complete_run(&gateway, "c", prompt).await);
        gateway.restart().await;
    }
    receiver.accept_requests();
    let events = receiver.wait_for_events(4, |attempt| attempt.is_accepted).await;
    assert!(events.iter().any(|event| event.id == failed.id && event.body == failed.body));
    for run_id in run_ids {
        let event = events.iter().find(|event| event.body["data"]["runId"] == run_id).unwrap();
        assert_eq!(event.body["data"]["messages"].as_array().unwrap().len(), 2);
    }
}

#[tokio::test]
async fn unresponsive_receiver_blocks_no_run_and_the_backlog_is_bounded() {
    let receiver = Receiver::start(None).await;
    let gateway = receiver.start_gateway(&["--max-webhook-backlog", "64KiB"]).await;
    for _ in 0..40 {
        complete_run(&gateway, "c", &"x".repeat(4000)).await;
    }
    // Each body has over 8,000 bytes, so seven fit.
    let is_settled =
        |stats: &Value| stats["webhook_dropped_total"]["backlog_full"] == 33 && stats["webhook_backlog_events"] == 7;
    assert!(wait_for_stats(&gateway, is_settled).await["webhook_backlog_bytes"].as_u64().unwrap() <= 64 << 10);
}

#[tokio::test]
async fn full_backlog_drops_only_the_events_of_the_largest_subject() {
    let receiver = Receiver::start(Some(StatusCode::SERVICE_UNAVAILABLE)).await;
    let gateway = receiver.start_gateway(&["--max-webhook-backlog", "16KiB"]).await;
    let other = gateway.http("POST", "/runs", &json!({"sub": "bob"}));
    send_request(other.json(&json!({"sessionId": "c", "prompt": "kept"}))).await;
    wait_for_stats(&gateway, |stats| stats["webhook_backlog_events"] == 1).await;
    complete_run(&gateway, "c", &"x".repeat(10_000)).await;
    wait_for_stats(&gateway, |stats| stats["webhook_dropped_total"]["backlog_full"] == 1).await;
    receiver.accept_requests();
    assert_eq!(receiver.wait_for_events(1, |attempt| attempt.is_accepted).await[0].body["data"]["subject"], "bob");
}

#[tokio::test]
async fn deleting_a_subject_removes_only_its_undelivered_events() {
    let receiver = Receiver::start(Some(StatusCode::SERVICE_UNAVAILABLE)).await;
    let gateway = receiver.start_gateway(&[]).await;
    complete_run(&gateway, "c", "deleted").await;
    let other = gateway.http("POST", "/runs", &json!({"sub": "bob"}));
    send_request(other.json(&json!({"sessionId": "c", "prompt": "kept"}))).await;
    wait_for_stats(&gateway, |stats| stats["webhook_backlog_events"] == 2).await;
    fetch_json(build_service_request(&gateway, "DELETE", "/subjects/ada")).await;
    wait_for_stats(&gateway, |stats| stats["webhook_backlog_events"] == 1).await;
    receiver.accept_requests();
    assert_eq!(receiver.wait_for_events(1, |attempt| attempt.is_accepted).await[0].body["data"]["subject"], "bob");
}

#[tokio::test]
async fn run_that_a_deletion_cancels_is_posted() {
    let receiver = Receiver::start(Some(StatusCode::OK)).await;
    let gateway = receiver.start_gateway(&[]).await;
    post_run(&gateway, json!({"agent": "absent"})).await;
    assert_eq!(send_request(gateway.http("DELETE", "/conversations/c", &json!({}))).await.0, 204);
    assert_eq!(receiver.wait_for_events(1, |_| true).await[0].body["data"]["outcome"], "CANCELLED");
}

#[tokio::test]
async fn invalid_settings_are_refused() {
    for (flags, cause) in [
        (&["--webhook-url=http://127.0.0.1/hook"][..], "needs HAIP_WEBHOOK_SECRET"),
        (&["--webhook-url=http://127.0.0.1/hook", "--webhook-secret=whsec_c2hvcnQ="], "at least 24 bytes"),
        (&["--webhook-url=http://example.invalid/hook", "--webhook-secret", WEBHOOK_SECRET], "must be https"),
    ] {
        let output = haip_command().arg("config").args(flags).output().await.unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && errors.contains(cause), "{errors}");
    }
}
