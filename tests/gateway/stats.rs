use crate::support::*;

async fn fetch_as_admin(gateway: &Gateway, path: &str) -> reqwest::Response {
    gateway.http("GET", path, &json!({"role": "admin"})).send().await.unwrap()
}

#[tokio::test]
async fn metrics_require_the_admin_role() {
    let gateway = Gateway::start(&[]).await;
    for path in ["/stats", "/metrics"] {
        assert_eq!(gateway.http("GET", path, &json!({})).send().await.unwrap().status(), 401);
        assert_eq!(fetch_as_admin(&gateway, path).await.status(), 200);
    }
}

#[tokio::test]
async fn metrics_count_events_and_contain_no_identifiers() {
    let Fixture { gateway, worker: _worker, client, agent } = Fixture::start(&[]).await;
    let run = json!({"run_id": new_id()});
    agent.send_with("SYSTEM", "RUN_STARTED", json!({}), &run, None);
    agent.send_message("AGENT", &["a", "b"]).await;
    client.wait_for_frame("MESSAGE_END", 1).await;
    client.send("SYSTEM", "RUN_CANCEL", run);
    client.wait_for_frame("RUN_FINISHED", 1).await;
    client.resume(&gateway).await;
    client.build_frame("SYSTEM", "PING", json!({}), &json!({}), None);
    client.send("SYSTEM", "REPLAY_REQUEST", json!({"from_seq": "1", "to_seq": "2"}));
    client.wait_for_frame("REPLAY_REQUEST", 1).await;
    let unknown_session = Peer::dial(&gateway, "", json!({})).await;
    unknown_session.send_hello(json!({"last_rx_seq": "7"}));
    unknown_session.socket().closed().await;

    let stats: Value = fetch_as_admin(&gateway, "/stats").await.json().await.unwrap();
    assert_eq!(stats["frames_total"]["AGENT"], json!({"in": 4, "out": 4}));
    assert_eq!(stats["runs_total"], json!({"finished": 0, "cancelled": 1, "error": 0}));
    assert_eq!(stats["resumes_total"], json!({"resumed": 1, "failed": 1}));
    assert_eq!(stats["sessions"], json!({"client": 1, "agent": 1}));
    assert_eq!(stats["connections_opened_total"], 4);
    for pointer in ["/gaps_total", "/replayed_frames_total", "/bytes_total/AGENT/in", "/delivery_seconds/count"] {
        assert!(stats.pointer(pointer).unwrap().as_u64().unwrap() > 0, "{pointer} in {stats}");
    }
    let text = fetch_as_admin(&gateway, "/metrics").await.text().await.unwrap();
    assert!(text.contains("haip_frames_total{channel=\"AGENT\",direction=\"in\"} 4\n"), "{text}");
    assert!(!text.contains("\"ada\"") && !text.contains(&client.state().session));
}

/// OpenMetrics names a counter's family without `_total`, and requires distinct family names.
#[tokio::test]
async fn metric_family_names_are_distinct() {
    let gateway = Gateway::start(&[]).await;
    let text = fetch_as_admin(&gateway, "/metrics").await.text().await.unwrap();
    let names: Vec<_> = text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()).collect();
    assert!(names.contains(&"haip_connections"), "{text}");
    for family in names.iter().filter_map(|name| name.strip_suffix("_total")) {
        assert!(!names.contains(&family), "{family} is both a counter and another metric");
    }
}
