//! Frame validation, routing, and the errors for invalid frames.

use super::*;

/// Sends a tool call with the fields of `envelope`. Expects an `ERROR` with `code` whose message contains `cause`,
/// and that the next frame is forwarded normally.
async fn assert_rejected(fixture: &Fixture, envelope: Value, code: &str, cause: &str) {
    let (error_count, forwarded_count) =
        (fixture.client.frames_of_type("ERROR").len(), fixture.agent.data_frames().len());
    let sent = fixture.client.send_tool_call("USER", "bad", &envelope);
    fixture.client.send_tool_call("USER", "good", &empty_object());
    let error = &fixture.client.wait_for_frame("ERROR", error_count + 1).await["payload"];
    assert!(error["code"] == code && error["message"].as_str().unwrap().contains(cause), "{envelope}: {error}");
    if envelope.get("id").is_none() {
        assert_eq!(error["related_id"], sent["id"]);
    }
    assert_eq!(
        fixture.agent.wait_for_data(forwarded_count + 1).await[forwarded_count]["payload"]["tool"],
        "good",
        "{envelope}"
    );
}

#[tokio::test]
async fn a_data_frame_reaches_the_other_peers_with_only_session_seq_and_ack_changed() {
    let Fixture { gateway, client, agent, .. } = Fixture::start(&[]).await;
    let second = Peer::client(&gateway, "conversation=c").await;
    let overrides = merge_json(client.start_run(), &json!({"thread_id": "t", "ts": "12345"}));
    let payload = json!({"message_id": "m", "author": "anyone", "text": "é\n\"", "extra": {"list": [1, 2.5, null]}});
    let sent = client.send_with("USER", "MESSAGE_START", payload, &overrides, None);
    for receiver in [&agent, &second] {
        let received = receiver.wait_for_frame("MESSAGE_START", 1).await;
        let rewritten_fields =
            json!({"session": receiver.state().session, "seq": received["seq"], "ack": received["ack"]});
        assert_eq!(received.json, merge_json(sent.json.clone(), &rewritten_fields));
    }
    client.wait_for_idle().await;
    assert_eq!(client.data_frames(), []);
}

#[tokio::test]
async fn control_frames_stay_between_a_peer_and_the_gateway() {
    let Fixture { gateway: _gateway, client, agent, .. } = Fixture::start(&[]).await;
    client.send("SYSTEM", "ERROR", json!({"code": "MINE", "message": "only for the gateway"}));
    client.send("SYSTEM", "PONG", empty_object());
    client.send("SYSTEM", "REPLAY_REQUEST", json!({"from_seq": "1"}));
    client.grant_credit("AGENT", 1, 1);
    client.pause_channel("USER").await;
    client.resume_channel("AGENT");
    client.send_tool_call("USER", "last", &empty_object());
    assert_eq!(agent.wait_for_frame("TOOL_CALL", 1).await.seq(), 2);
    assert_eq!(client.frames_of_type("ERROR"), []);
}

#[tokio::test]
async fn each_side_sends_only_on_its_own_channels_and_on_system() {
    let fixture = Fixture::start(&[]).await;
    for channel in ["AGENT", "AUDIO_OUT"] {
        assert_rejected(&fixture, json!({"channel": channel}), "UNAUTHORIZED", channel).await;
    }
    for channel in ["USER", "AUDIO_IN", "SYSTEM"] {
        fixture.agent.send_tool_call(channel, channel, &empty_object());
    }
    fixture.client.wait_for_frame("TOOL_CALL", 1).await;
    fixture.agent.ping().await;
    assert_eq!(fixture.client.frame_summaries(), ["TOOL_CALL SYSTEM"]);
    assert_eq!(fixture.agent.error_codes(), ["UNAUTHORIZED"; 2]);
}

#[tokio::test]
async fn the_error_for_an_unknown_channel_lists_the_known_channels() {
    let fixture = Fixture::start(&[]).await;
    let known = "USER, AGENT, SYSTEM, AUDIO_IN, AUDIO_OUT";
    assert_rejected(&fixture, json!({"channel": "VIDEO"}), "PROTOCOL_VIOLATION", known).await;
    let pause = json!({"type": "PAUSE_CHANNEL", "payload": {"channel": "VIDEO"}});
    assert_rejected(&fixture, pause, "PROTOCOL_VIOLATION", known).await;
}

#[tokio::test]
async fn configuration_can_add_a_channel() {
    let config = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&config, "[channels.NOTES]\nsender = \"client\"\nframes = 7\n").unwrap();
    let Fixture { gateway: _gateway, client, agent, .. } =
        Fixture::start(&["--config", config.path().to_str().unwrap()]).await;
    assert_eq!(client.capabilities()["flow_control"]["initial_credit_messages"], 7);
    client.send_message("NOTES", &numbered_strings(0..20)).await;
    agent.wait_for_frame("MESSAGE_END", 1).await;
    assert_eq!(agent.text("NOTES"), numbered_strings(0..20).concat());
    agent.send_tool_call("NOTES", "not mine", &empty_object());
    agent.wait_for_error("UNAUTHORIZED").await;
}

#[tokio::test]
async fn a_missing_or_mistyped_field_is_named_and_the_frame_consumes_its_seq() {
    let fixture = Fixture::start(&[]).await;
    let missing = ["id", "session", "ts", "channel", "type", "payload"].map(|field| (field, json!(null)));
    let mistyped = [
        ("id", json!("")),
        ("id", json!("x".repeat(129))),
        ("ts", json!("today")),
        ("ack", json!("-1")),
        ("type", json!(7)),
        ("payload", json!([])),
        ("run_id", json!(7)),
        ("crit", json!("yes")),
        ("session", json!("someone else's")),
    ];
    for (field, value) in missing.into_iter().chain(mistyped) {
        assert_rejected(&fixture, json!({field: value}), "PROTOCOL_VIOLATION", field).await;
    }
    assert_rejected(&fixture, json!({"payload": {"tool": "t"}}), "PROTOCOL_VIOLATION", "call_id").await;
    let numeric = json!({"type": "MESSAGE_START", "payload": {"message_id": "m", "text": 5}});
    assert_rejected(&fixture, numeric, "PROTOCOL_VIOLATION", "text").await;
}

#[tokio::test]
async fn a_message_without_a_valid_seq_consumes_none() {
    let Fixture { gateway: _gateway, client, .. } = Fixture::start(&[]).await;
    let texts =
        ["", "not JSON", "[]", "null", "{}", r#"{"seq":"2""#, r#"{"seq":"two"}"#, r#"{"seq":0}"#, r#"{"seq":-2}"#];
    texts.into_iter().for_each(|text| client.socket().send(text));
    client.ping().await;
    assert_eq!(client.error_codes(), ["PROTOCOL_VIOLATION"; 9]);
}

#[tokio::test]
async fn an_unknown_type_or_an_unknown_critical_field_is_unsupported() {
    let fixture = Fixture::start(&[]).await;
    assert_rejected(&fixture, json!({"type": "TELEPORT"}), "UNSUPPORTED_TYPE", "TELEPORT").await;
    assert_rejected(&fixture, json!({"crit": true, "novel": 1}), "UNSUPPORTED_TYPE", "novel").await;
    fixture.client.send_tool_call("USER", "known fields", &json!({"crit": true, "pv": 1}));
    fixture.client.send_tool_call("USER", "not critical", &json!({"crit": false, "novel": 1}));
    fixture.agent.wait_for_data(4).await;
    assert_eq!(fixture.agent.frame_summaries()[2..], ["TOOL_CALL known fields", "TOOL_CALL not critical"]);
}

#[tokio::test]
async fn a_peers_control_frame_is_at_most_four_kibibytes() {
    let fixture = Fixture::start(&[]).await;
    let ping = json!({"type": "PING", "payload": {"nonce": "x".repeat(4096)}});
    assert_rejected(&fixture, ping, "PROTOCOL_VIOLATION", "4096").await;
    fixture.client.send("SYSTEM", "PING", json!({"nonce": "x".repeat(3800)}));
    assert_eq!(fixture.client.wait_for_frame("PONG", 1).await["payload"]["nonce"], "x".repeat(3800));
}

#[tokio::test]
async fn numeric_counters_null_fields_and_unknown_fields_are_accepted() {
    let Fixture { gateway, agent, .. } = Fixture::start(&[]).await;
    let client = Peer::new("a \"session\" \\ of\nmine é", "conversation=c", empty_object());
    client.reconnect(&gateway).await;
    client.handshake(json!({"novel": true, "last_rx_seq": null})).await;
    let (id, start) = ("é".repeat(128), json!({"message_id": "1", "text": null, "author": null}));
    let lenient_fields =
        json!({"id": id, "seq": 2, "ack": 1, "ts": 5, "run_id": null, "thread_id": null, "bin_len": null, "x": 1});
    client.send_with("USER", "MESSAGE_START", start.clone(), &lenient_fields, None);
    let chunk = json!({"message_id": "1", "mime": "audio/wav", "duration_ms": 20.5});
    client.send_with("USER", "AUDIO_CHUNK", chunk.clone(), &empty_object(), Some(vec![1]));
    let received = agent.wait_for_data(2).await;
    assert_eq!((&received[0]["id"], &received[0]["ts"], &received[0]["payload"]), (&json!(id), &json!("5"), &start));
    assert_eq!((&received[1]["channel"], &received[1]["payload"]), (&json!("USER"), &chunk));
    client.resume(&gateway).await;
    client.wait_for_idle().await;
    assert_eq!(client.frames_of_type("ERROR"), []);
    assert_eq!(client.wait_for_frame("HAI", 2).await["session"], client.state().session);
}

#[tokio::test]
async fn a_payload_passes_byte_for_byte() {
    let Fixture { gateway, agent, .. } = Fixture::start(&[]).await;
    let mut raw_client = connect_raw_client(&gateway, &["MESSAGE_START"]).await;
    let payload =
        r#"{ "text":"\u00e9\/\ud83d", "message_id":"m", "n":1.10e400, "big":123456789012345678901234567890 }"#;
    let frame = agent.build_frame("AGENT", "MESSAGE_START", json!("PAYLOAD"), &empty_object(), None);
    agent.socket().send(frame.json.to_string().replace("\"PAYLOAD\"", payload));
    let text = read_text(&mut raw_client).await;
    assert!(text.contains(payload), "{text}");
}

#[tokio::test]
async fn a_surrogate_pair_split_between_parts_is_restored_wherever_parts_are_joined() {
    let gateway = Gateway::start(&[]).await;
    let client = Peer::client(&gateway, "conversation=c").await;
    let message = client.start_message("USER", &["a"]).await;
    for half in [r"\ud83d", r"\ude00"] {
        let part = client.build_frame(
            "USER",
            "MESSAGE_PART",
            json!({"message_id": message, "text": "HALF"}),
            &empty_object(),
            None,
        );
        client.socket().send(part.json.to_string().replace("HALF", half));
    }
    client.end_message("USER", &message);
    client.wait_for_frame("RUN_FINISHED", 1).await;
    let late_joiner = Peer::client(&gateway, "conversation=c").await;
    late_joiner.wait_for_frame("RUN_FINISHED", 1).await;
    assert_eq!([client.text("AGENT"), late_joiner.text("USER")], ["a😀"; 2]);
    assert_eq!(get_transcript(&gateway).await["messages"][0]["text"], "a😀");
}

#[tokio::test]
async fn gateway_frames_have_uuids_decimal_strings_and_no_unknown_fields() {
    let gateway = Gateway::start(&[]).await;
    let client = Peer::client(&gateway, "").await;
    client.cancel_run(&client.start_run());
    client.send_message("USER", &["hi"]).await;
    client.send_part("USER", "never started", "x");
    client.wait_for_frame("RUN_FINISHED", 2).await;
    client.wait_for_idle().await;
    let (frames, mut ids) = (client.state().in_order.clone(), std::collections::HashSet::new());
    for frame in frames {
        assert!(ids.insert(uuid::Uuid::parse_str(frame["id"].as_str().unwrap()).unwrap()), "{frame:?}");
        for field in ["seq", "ack", "ts"] {
            assert!(frame[field].as_str().unwrap().parse::<u64>().is_ok(), "{frame:?}");
        }
        let known = ["id", "session", "seq", "ack", "ts", "channel", "type", "payload", "run_id"];
        assert!(frame.as_object().unwrap().keys().all(|key| known.contains(&key.as_str())), "{frame:?}");
    }
}

#[tokio::test]
async fn maximum_u64_values_cause_no_overflow() {
    let Fixture { gateway, client, agent, .. } = Fixture::with_hello(&[], hello_with_credit(u64::MAX, u64::MAX)).await;
    let max = u64::MAX.to_string();
    client.grant_credit("AGENT", u64::MAX, u64::MAX);
    client.grant_credit("AGENT", u64::MAX, u64::MAX);
    client.send("SYSTEM", "REPLAY_REQUEST", json!({"from_seq": max, "to_seq": max}));
    client.ping().await;
    agent.send_tool_call("AGENT", "late", &json!({"ts": max}));
    client.wait_for_frame("TOOL_CALL", 1).await;

    let behind = duplicate_session(&client, &gateway, "", empty_object()).await;
    behind.send_hello(json!({"last_rx_seq": max}));
    assert_eq!(behind.socket().closed().await.0, 1008);
    let ahead = Peer::dial(&gateway, "", empty_object()).await;
    let hello = merge_json(client.state().sent[0]["payload"].clone(), &json!({"last_rx_seq": "0"}));
    ahead.send_with("SYSTEM", "HAI", hello, &json!({"seq": max}), None);
    ahead.wait_for_frame("REPLAY_REQUEST", 1).await;
    client.send_tool_call("USER", "far", &json!({"seq": max}));
    client.expect_fatal_error("SEQ_VIOLATION").await;
}

#[tokio::test]
async fn an_error_about_an_id_that_is_no_uuid_has_it_in_its_detail() {
    let Fixture { gateway: _gateway, client, .. } = Fixture::start(&[]).await;
    client.send_tool_call("AGENT", "wrong side", &json!({"id": "mine"}));
    let error = &client.wait_for_error("UNAUTHORIZED").await["payload"];
    assert_eq!((error.get("related_id"), &error["detail"]["related_id"]), (None, &json!("mine")));
}
