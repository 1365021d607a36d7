//! A run's event stream.

use super::*;

/// A run that the agent has opened, in a conversation with a client.
async fn start_with_open_run(flags: &[&str]) -> (Fixture, Value) {
    let fixture = Fixture::start(flags).await;
    let run = fixture.agent.start_run();
    fixture.agent.ping().await;
    (fixture, run)
}

async fn read_chunk(stream: &mut reqwest::Response) -> String {
    String::from_utf8(stream.chunk().await.unwrap().unwrap().into()).unwrap()
}

#[tokio::test]
async fn each_text_and_tool_frame_of_the_agent_is_an_event_and_nothing_else_is() {
    let (Fixture { gateway, client, agent, .. }, run) = start_with_open_run(&[]).await;
    let stream = subscribe_to_run(&gateway, &run, "").await;
    assert_eq!(stream.headers()["content-type"], "text/event-stream; charset=utf-8");
    client.send_message_in_run(&run, "USER", &["the client's"]).await;
    client.ping().await;
    agent.send_message_in_run(&agent.start_run(), "AGENT", &["another run's"]).await;
    agent.send_message("AGENT", &["no run's"]).await;
    agent.send_audio("AUDIO_OUT", b"sound", &run).await;
    agent.send_tool_call("AGENT", "search", &run);
    agent.send_message_in_run(&run, "AGENT", &["a\n\ndata: b"]).await;
    agent.send_with("SYSTEM", "RUN_FINISHED", empty_object(), &run, None);

    let events = parse_events(&stream.text().await.unwrap());
    for (index, event) in events.iter().enumerate() {
        assert_eq!((&event["runId"], &event["sequence"]), (&run["run_id"], &json!(index + 1)));
        humantime::parse_rfc3339(event["timestamp"].as_str().filter(|time| time.ends_with('Z')).unwrap()).unwrap();
    }
    let (terminal_event, activities) = events.split_last().unwrap();
    let types: Vec<&Value> = activities.iter().map(|event| &event["activity"]["type"]).collect();
    assert_eq!(types, ["TOOL_CALL", "MESSAGE_START", "MESSAGE_PART", "MESSAGE_END"]);
    assert_eq!([&events[0]["activity"]["tool"], &events[2]["activity"]["text"]], ["search", "a\n\ndata: b"]);
    assert_eq!(terminal_event["result"], json!({"outcome": "OK", "summary": "a\n\ndata: b"}));
}

#[tokio::test]
async fn each_kind_of_terminal_frame_has_its_own_event() {
    let Fixture { gateway, agent, .. } = Fixture::start(&[]).await;
    let error = json!({"code": "FAILED", "message": "model failure"});
    let cases = [
        (
            "RUN_FINISHED",
            json!({"status": "ERROR", "summary": "s"}),
            "result",
            "result",
            json!({"outcome": "ERROR", "summary": "s"}),
        ),
        ("RUN_FINISHED", json!({"status": "CANCELLED"}), "cancelled", "reason", json!("the run was cancelled")),
        ("RUN_ERROR", error.clone(), "error", "error", error),
    ];
    for (frame, payload, kind, field, expected) in cases {
        let run = agent.start_run();
        agent.send_message_in_run(&run, "AGENT", &["text"]).await;
        agent.send_with("SYSTEM", frame, payload, &run, None);
        agent.ping().await;
        let terminal_event = read_events(&gateway, &run, "?after=3").await.remove(0);
        assert_eq!((&terminal_event["kind"], &terminal_event[field]), (&json!(kind), &expected));
    }
}

#[tokio::test]
async fn the_summary_joins_all_the_runs_messages_and_restores_a_split_surrogate_pair() {
    let (Fixture { gateway, agent, .. }, run) = start_with_open_run(&[]).await;
    agent.send_message_in_run(&run, "AGENT", &["one "]).await;
    let message = agent.start_message_with("AGENT", &["two "], &run).await;
    agent.ping().await;
    for half in [r"\ud83d", r"\ude00"] {
        let part =
            agent.build_frame("AGENT", "MESSAGE_PART", json!({"message_id": message, "text": "HALF"}), &run, None);
        agent.socket().send(part.json.to_string().replace("HALF", half));
    }
    agent.finish_run(&run);
    agent.ping().await;
    assert_eq!(read_events(&gateway, &run, "?after=7").await[0]["result"]["summary"], "one two 😀");
}

#[tokio::test]
async fn events_are_the_same_live_later_and_after_a_restart_from_any_cursor() {
    let (Fixture { mut gateway, agent, .. }, run) = start_with_open_run(&[]).await;
    let live = subscribe_to_run(&gateway, &run, "").await;
    agent.send_message_in_run(&run, "AGENT", &large_texts(150)).await;
    agent.finish_run(&run);
    let all = parse_events(&live.text().await.unwrap());
    assert_eq!((all.len(), &all[152]["result"]["summary"]), (153, &json!(large_texts(150).concat())));
    gateway.restart().await;
    for after in [0, 1, 75, 152, 153] {
        assert!(read_events(&gateway, &run, &format!("?after={after}")).await == all[after..], "{after}");
    }
}

#[tokio::test]
async fn a_subscriber_that_is_up_to_date_waits_for_the_next_event() {
    let (Fixture { gateway, agent, .. }, run) = start_with_open_run(&[]).await;
    agent.send_tool_call("AGENT", "first", &run);
    agent.ping().await;
    let request = gateway.http("GET", &run_path(&run, "events"), &empty_object()).header("last-event-id", "1");
    let mut stream = request.send().await.unwrap();
    agent.send_tool_call("AGENT", "second", &run);
    assert_eq!(parse_events(&read_chunk(&mut stream).await)[0]["activity"]["tool"], "second");
    drop(stream);
    agent.finish_run(&run);
    assert_eq!(
        read_events(&gateway, &run, "?after=2").await[0]["kind"],
        "result",
        "unsubscribing does not cancel the run"
    );
}

#[tokio::test]
async fn the_cursor_is_after_or_else_last_event_id_and_must_be_a_plain_decimal() {
    let gateway = Gateway::start(&[]).await;
    let run = post_run(&gateway, empty_object()).await;
    let all = read_events(&gateway, &run, "").await;
    let get = |query: &str, id: &str| {
        gateway.http("GET", &run_path(&run, &format!("events{query}")), &empty_object()).header("last-event-id", id)
    };
    for (query, id, skipped) in [("", "2", 2), ("?after=1", "2", 1), ("?after=0", "bad", 0)] {
        assert_eq!(parse_events(&get(query, id).send().await.unwrap().text().await.unwrap()), all[skipped..]);
    }
    let (last, beyond) = (all.len().to_string(), (all.len() + 1).to_string());
    for invalid in ["-1", "+1", "01", "1.0", "1e0", "x", "99999999999999999999", &beyond] {
        assert_eq!(request_error(get("", invalid)).await, "400 invalid_request", "{invalid}");
        assert_eq!(request_error(get(&format!("?after={invalid}"), "1")).await, "400 invalid_request", "{invalid}");
    }
    assert_eq!(request_error(get("?after=", "1")).await, "400 invalid_request");
    assert_eq!(send_request(get("", &last)).await.0, 204);
    let at_the_end = get(&format!("?after={last}"), &last).send().await.unwrap();
    assert_eq!((at_the_end.status().as_u16(), at_the_end.text().await.unwrap()), (200, String::new()));
}

#[tokio::test]
async fn an_event_source_gives_its_token_in_the_query() {
    let gateway = Gateway::start(&[]).await;
    let path = run_path(&post_run(&gateway, empty_object()).await, "events");
    for (query, status) in [(format!("?token={}", sign_token(&empty_object())), 200), (String::new(), 401)] {
        let (client, request) = gateway.http("GET", &format!("{path}{query}"), &empty_object()).build_split();
        let mut request = request.unwrap();
        request.headers_mut().clear();
        assert_eq!(client.execute(request).await.unwrap().status(), status);
    }
}

#[tokio::test]
async fn a_stream_ends_when_its_token_expires() {
    let (Fixture { gateway, .. }, run) = start_with_open_run(&[]).await;
    let expiring = json!({"exp": jsonwebtoken::get_current_timestamp() + 4});
    let stream = gateway.http("GET", &run_path(&run, "events"), &expiring).timeout(TEST_TIMEOUT).send().await.unwrap();
    assert_eq!((stream.status().as_u16(), parse_events(&stream.text().await.unwrap())), (200, vec![]));
}

#[tokio::test]
async fn an_idle_stream_gets_a_keep_alive_comment() {
    let (Fixture { gateway, agent, .. }, run) = start_with_open_run(&[]).await;
    let mut stream = subscribe_to_run(&gateway, &run, "").await;
    let keep_alive = read_chunk(&mut stream).await;
    assert!(keep_alive.starts_with(':') && keep_alive.ends_with("\n\n"), "{keep_alive}");
    agent.finish_run(&run);
    assert_eq!(parse_events(&stream.text().await.unwrap()).len(), 1);
}

async fn find_exposed_fields(flags: &[&str]) -> Vec<&'static str> {
    let (Fixture { gateway, agent, .. }, run) = start_with_open_run(flags).await;
    let frames = [
        ("TOOL_CALL", json!({"call_id": "c", "tool": "t", "params": {"key": "PARAMS"}, "extra": "EXTRA"})),
        ("TOOL_UPDATE", json!({"call_id": "c", "status": "RUNNING", "partial": "PARTIAL"})),
        ("TOOL_DONE", json!({"call_id": "c", "result": "RESULT"})),
        ("RUN_ERROR", json!({"code": "FAILED", "message": "model failure", "detail": {"trace": "DETAIL"}})),
    ];
    for (kind, payload) in frames {
        // Line breaks inside a value must not break the event.
        agent.socket().send(format!("{:#}", agent.build_frame("SYSTEM", kind, payload, &run, None).json));
    }
    let exposed = json!(read_events(&gateway, &run, "").await).to_string();
    ["PARAMS", "EXTRA", "PARTIAL", "RESULT", "DETAIL"].into_iter().filter(|secret| exposed.contains(secret)).collect()
}

#[tokio::test]
async fn only_fields_on_the_allow_list_are_shown() {
    assert_eq!(find_exposed_fields(&[]).await, [""; 0]);
    assert_eq!(find_exposed_fields(&["--sse-fields", "activity.params,error.detail"]).await, ["PARAMS", "DETAIL"]);
}

#[tokio::test]
async fn a_subscriber_that_does_not_read_blocks_no_peer_and_loses_nothing() {
    let (Fixture { gateway, client, agent, .. }, run) = start_with_open_run(&[]).await;
    let unread = subscribe_to_run(&gateway, &run, "").await;
    agent.send_message_in_run(&run, "AGENT", &vec!["x".repeat(50_000); 60]).await;
    agent.send_with("SYSTEM", "RUN_FINISHED", json!({"summary": "long"}), &run, None);
    client.wait_for_frame("RUN_FINISHED", 1).await;
    assert_eq!(parse_events(&unread.text().await.unwrap()).len(), 63);
}
