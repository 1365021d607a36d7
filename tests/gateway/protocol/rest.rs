//! Runs and conversations over REST.

use super::*;

#[tokio::test]
async fn a_posted_run_reaches_the_agent_and_the_clients_as_a_start_and_a_user_message() {
    let Fixture { gateway, client, agent, .. } = Fixture::start(&[]).await;
    let (status, reply) =
        send_request(build_run_request(&gateway, json!({"prompt": "é \"x\"\n", "agent": "bot"}))).await;
    let expected =
        json!({"accepted": true, "runId": reply["runId"], "acceptedAt": reply["acceptedAt"], "sessionId": "c"});
    assert_eq!((status, &reply), (202, &expected));
    humantime::parse_rfc3339(reply["acceptedAt"].as_str().unwrap()).unwrap();
    for peer in [client, agent] {
        peer.wait_for_frame("MESSAGE_END", 1).await;
        assert_eq!((peer.data_frames()[0].kind(), peer.text("USER")), ("RUN_STARTED", "é \"x\"\n".into()));
        assert!(peer.data_frames().iter().all(|frame| frame["run_id"] == reply["runId"]));
    }
}

#[tokio::test]
async fn a_body_from_a_file_with_a_byte_order_mark_is_read() {
    let gateway = Gateway::start(&[]).await;
    let body = "\u{feff}{\r\n\"sessionId\": \"c\", \"prompt\": \"hello\"}\r\n";
    assert_eq!(send_request(gateway.http("POST", "/runs", &empty_object()).body(body)).await.0, 202);
}

#[tokio::test]
async fn an_invalid_body_is_400_and_an_oversized_body_is_413() {
    let gateway = Gateway::start(&["--max-text-size", "8KiB"]).await;
    let bad = [
        json!({"sessionId": null}),
        json!({"sessionId": ""}),
        json!({"prompt": ""}),
        json!({"prompt": 1}),
        json!({"agent": 1}),
    ];
    for body in bad {
        assert_eq!(request_error(build_run_request(&gateway, body)).await, "400 invalid_request");
    }
    for body in ["", "{", "[]"] {
        assert_eq!(
            request_error(gateway.http("POST", "/runs", &empty_object()).body(body)).await,
            "400 invalid_request"
        );
    }
    assert_eq!(request_error(build_run_request(&gateway, json!({"prompt": "x".repeat(8192)}))).await, "413 too_large");
    assert_eq!(
        request_error(gateway.http("GET", "/conversations/c", &empty_object())).await,
        "404 conversation_not_found"
    );
}

#[tokio::test]
async fn every_route_needs_a_user_token_and_hides_other_subjects_data() {
    let gateway = Gateway::start(&[]).await;
    let run = post_run(&gateway, json!({"agent": "absent"})).await;
    let routes = [
        ("GET", run_path(&run, "events"), "404 run_not_found"),
        ("POST", run_path(&run, "cancel"), "404 run_not_found"),
        ("GET", "/conversations/c".into(), "404 conversation_not_found"),
        ("DELETE", "/conversations/c".into(), "404 conversation_not_found"),
    ];
    for (method, path, expected_error) in &routes {
        assert_eq!(request_error(gateway.http(method, path, &json!({"sub": "bob"}))).await, *expected_error);
    }
    for (method, path, _) in routes.into_iter().chain([("POST", "/runs".into(), "")]) {
        for claims in [json!({"exp": 1}), json!({"aud": "x"}), json!({"role": "agent"})] {
            assert_eq!(request_error(gateway.http(method, &path, &claims)).await, "401 unauthorized");
        }
    }
    assert_eq!(get_transcript(&gateway).await["activeRun"]["runId"], run["run_id"]);
}

#[tokio::test]
async fn of_racing_posts_one_is_accepted_and_the_rest_conflict_as_with_a_sockets_run() {
    let Fixture { gateway, client, .. } = Fixture::start(&[]).await;
    let run = client.start_run();
    client.ping().await;
    assert_eq!(request_error(build_run_request(&gateway, empty_object())).await, "409 run_conflict");
    client.finish_run(&run);
    client.ping().await;
    let replies =
        futures::future::join_all((0..6).map(|_| send_request(build_run_request(&gateway, empty_object())))).await;
    let mut statuses: Vec<u16> = replies.iter().map(|(status, _)| *status).collect();
    statuses.sort_unstable();
    assert_eq!(statuses, [202, 409, 409, 409, 409, 409]);
}

#[tokio::test]
async fn an_idempotency_key_gives_the_same_run_while_open_once_ended_and_after_a_restart() {
    let mut gateway = Gateway::start(&["--agent-grace", "5m"]).await;
    let post_with_key = |gateway: &Gateway, name: &str| {
        send_request(
            build_run_request(gateway, json!({"agent": "absent", "sessionId": name})).header("idempotency-key", "k"),
        )
    };
    let (first, racing) = tokio::join!(post_with_key(&gateway, "c"), post_with_key(&gateway, "c"));
    assert_eq!((first.0, &racing), (202, &first));
    send_request(gateway.http("POST", &run_path(&json!({"run_id": first.1["runId"]}), "cancel"), &empty_object()))
        .await;
    gateway.restart().await;
    assert_eq!(post_with_key(&gateway, "c").await, first);
    assert_ne!(post_with_key(&gateway, "d").await.1["runId"], first.1["runId"]);
    assert_eq!(get_transcript(&gateway).await["messages"].as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn a_cancel_reports_whether_it_ended_the_run() {
    let Fixture { gateway, client, agent, .. } = Fixture::start(&[]).await;
    let run = agent.start_run();
    agent.ping().await;
    for cancelled in [true, false] {
        let reply = send_request(gateway.http("POST", &run_path(&run, "cancel"), &empty_object())).await;
        assert_eq!(reply, (200, json!({"cancelled": cancelled})));
    }
    assert_eq!(agent.wait_for_frame("RUN_CANCEL", 1).await["payload"]["run_id"], run["run_id"]);
    assert_eq!(client.wait_for_frame("RUN_FINISHED", 1).await["payload"]["status"], "CANCELLED");
    assert_eq!(request_error(gateway.http("POST", "/runs/unknown/cancel", &empty_object())).await, "404 run_not_found");
}

#[tokio::test]
async fn a_conversation_shows_what_is_streaming_what_was_interrupted_and_its_active_run() {
    let Fixture { gateway, client, agent, .. } = Fixture::start(&[]).await;
    let (_, accepted) = send_request(build_run_request(&gateway, empty_object())).await;
    let run = json!({"run_id": accepted["runId"]});
    let prompt = agent.wait_for_frame("MESSAGE_END", 1).await["payload"]["message_id"].clone();
    agent.send_audio("AUDIO_OUT", b"sound", &run).await;
    let reply = agent.start_message_with("AGENT", &["so ", "far"], &run).await;
    agent.ping().await;
    let messages = |state: &str| {
        json!([
            {"id": prompt, "role": "user", "text": "hi", "sender": {"role": "user", "subject": "ada"}},
            {"id": reply, "role": "assistant", "text": "so far", "sender": {"role": "agent", "subject": "fleet"}, state: true},
        ])
    };
    let active = json!({"runId": accepted["runId"], "acceptedAt": accepted["acceptedAt"]});
    assert_eq!(get_transcript(&gateway).await, json!({"messages": messages("isStreaming"), "activeRun": active}));
    client.cancel_run(&run);
    client.ping().await;
    assert_eq!(get_transcript(&gateway).await, json!({"messages": messages("interrupted")}));
}

#[tokio::test]
async fn a_conversation_name_may_contain_path_characters() {
    let gateway = Gateway::start(&[]).await;
    post_run(&gateway, json!({"sessionId": "../a b/é?"})).await;
    let (status, body) =
        send_request(gateway.http("GET", "/conversations/..%2Fa%20b%2F%C3%A9%3F", &empty_object())).await;
    assert_eq!((status, &body["messages"][0]["text"]), (200, &json!("hi")));
}

#[tokio::test]
async fn deleting_ends_runs_and_sessions_and_is_final_across_a_kill() {
    let Fixture { mut gateway, client, agent, .. } = Fixture::start(&[]).await;
    let run = post_run(&gateway, empty_object()).await;
    agent.wait_for_frame("MESSAGE_END", 1).await;
    let stream = subscribe_to_run(&gateway, &run, "").await;
    assert_eq!(send_request(gateway.http("DELETE", "/conversations/c", &empty_object())).await.0, 204);
    client.expect_fatal_error("SESSION_ENDED").await;
    agent.wait_for_error("SESSION_ENDED").await;
    assert_eq!(client.frame_summaries().last().unwrap(), "RUN_FINISHED CANCELLED");
    assert_eq!(parse_events(&stream.text().await.unwrap())[0]["kind"], "cancelled");

    for _ in 0..2 {
        assert_eq!(
            request_error(gateway.http("GET", "/conversations/c", &empty_object())).await,
            "404 conversation_not_found"
        );
        assert_eq!(
            request_error(gateway.http("DELETE", "/conversations/c", &empty_object())).await,
            "404 conversation_not_found"
        );
        assert_eq!(
            request_error(gateway.http("GET", &run_path(&run, "events"), &empty_object())).await,
            "404 run_not_found"
        );
        gateway.restart().await;
    }
    let id = client.capabilities()["conversation"]["id"].clone();
    client.reconnect(&gateway).await;
    client.send_hello(json!({"last_rx_seq": "1"}));
    client.expect_fatal_error("SESSION_ENDED").await;
    let fresh = Peer::client(&gateway, "conversation=c&history=all").await.capabilities();
    assert_eq!((&fresh["history_frames"], &fresh["agent"]["name"]), (&json!(0), &json!("echo")));
    assert_ne!(fresh["conversation"]["id"], id);
}

#[tokio::test]
async fn health_needs_no_token_and_counts_sockets() {
    let Fixture { gateway, client, .. } = Fixture::start(&[]).await;
    client.socket().drop_connection();
    wait_for_connections(&gateway, 1).await;
    let (status, health) = send_request(gateway.http("GET", "/health", &json!({"aud": "x"}))).await;
    assert_eq!((status, &health["status"], &health["totalConnections"]), (200, &json!("ok"), &json!(2)));
    assert!(health["uptime"].is_number());
}

#[tokio::test]
async fn a_page_of_any_origin_may_call_and_read_errors_but_never_with_credentials() {
    let gateway = Gateway::start(&[]).await;
    let build_cross_origin_request =
        |method, path| gateway.http(method, path, &json!({"aud": "x"})).header("origin", "https://a.example");
    for (method, path) in [("POST", "/runs"), ("GET", "/runs/r/events"), ("DELETE", "/conversations/c")] {
        let requested_headers = "authorization,content-type,idempotency-key,last-event-id";
        let preflight = build_cross_origin_request("OPTIONS", path).header("access-control-request-method", method);
        let allowed = preflight.header("access-control-request-headers", requested_headers).send().await.unwrap();
        assert!(allowed.status().is_success());
        assert_eq!(allowed.headers()["access-control-allow-headers"], requested_headers);
        assert!(allowed.headers()["access-control-allow-methods"].to_str().unwrap().contains(method));
        for response in [allowed, build_cross_origin_request(method, path).send().await.unwrap()] {
            assert_eq!(response.headers()["access-control-allow-origin"], "*");
            assert_eq!(response.headers().get("access-control-allow-credentials"), None);
        }
    }
}
