//! Tokens, and what each one can access.

use super::*;

async fn connect_and_wait_for_close(gateway: &Gateway, path: &str, headers: &[(&'static str, &str)]) -> (u16, String) {
    Socket::open(build_upgrade_request(gateway, path, headers), |_, _| ()).await.closed().await
}

async fn is_handshake_complete(gateway: &Gateway, path: &str, headers: &[(&'static str, &str)]) -> bool {
    let peer = Peer::new(&new_id(), "", empty_object());
    let receiver = peer.clone();
    peer.attach(
        Socket::open(build_upgrade_request(gateway, path, headers), move |frame, _| receiver.receive(frame)).await,
    );
    peer.handshake(empty_object()).await.seq() == 1
}

fn claims_expiring_in(seconds: u64) -> Value {
    json!({"exp": jsonwebtoken::get_current_timestamp() + seconds})
}

#[tokio::test]
async fn a_token_comes_in_a_header_the_query_or_a_subprotocol_on_either_path() {
    let (gateway, token) = (Gateway::start(&[]).await, sign_token(&empty_object()));
    let offer = format!("haip, token.{token}");
    for path in ["/haip/websocket", "/"] {
        assert!(is_handshake_complete(&gateway, path, &[("authorization", &format!("Bearer {token}"))]).await);
        assert!(is_handshake_complete(&gateway, &format!("{path}?token={token}"), &[]).await);
        assert!(is_handshake_complete(&gateway, path, &[("sec-websocket-protocol", &offer)]).await);
    }
    let request = build_upgrade_request(&gateway, "/", &[("sec-websocket-protocol", &offer)]);
    let (_, response) = tokio_tungstenite::connect_async(request).await.unwrap();
    assert_eq!(response.headers()["sec-websocket-protocol"], "haip");
}

#[tokio::test]
async fn a_bad_token_gets_the_upgrade_and_then_1008_with_a_reason() {
    let gateway = Gateway::start(&[]).await;
    let lacking = ["sub", "iat", "exp", "iss", "aud"].map(|claim| json!({claim: null}));
    let wrong = [json!({"iss": "x"}), json!({"aud": "x"}), json!({"role": "agent"}), json!({"conversation": 7})];
    let (good, other) = (sign_token(&empty_object()), sign_token(&json!({"sub": "bob"})));
    let (signed, _) = good.rsplit_once('.').unwrap();
    let forged = format!("{signed}.{}", other.rsplit_once('.').unwrap().1);
    let unsigned = format!("eyJhbGciOiJub25lIn0.{}.", signed.split_once('.').unwrap().1);
    for bad in lacking.iter().chain(&wrong).map(sign_token).chain([forged, unsigned, "nonsense".into(), String::new()])
    {
        let (code, reason) = connect_and_wait_for_close(&gateway, &format!("/haip/websocket?token={bad}"), &[]).await;
        assert_eq!((code, reason.is_empty()), (1008, false), "{bad}");
    }
}

#[tokio::test]
async fn a_token_that_has_only_expired_gets_4002_with_no_leeway() {
    let gateway = Gateway::start(&[]).await;
    let expired = json!({"exp": jsonwebtoken::get_current_timestamp() - 1});
    for (overrides, code) in [(empty_object(), 4002), (json!({"aud": "x"}), 1008), (json!({"role": "agent"}), 1008)] {
        let path = format!("/haip/websocket?token={}", sign_token(&merge_json(overrides, &expired)));
        assert_eq!(connect_and_wait_for_close(&gateway, &path, &[]).await.0, code);
    }
}

#[tokio::test]
async fn a_token_that_expires_in_mid_connection_gets_4002_and_a_new_one_resumes() {
    let gateway = Gateway::start(&[]).await;
    let client = connect_client(&gateway, "", claims_expiring_in(4), empty_object()).await;
    let message = client.start_message("USER", &["half "]).await;
    assert_eq!(client.socket().closed().await.0, 4002);
    client.state().claims = empty_object();
    client.resume(&gateway).await;
    client.send_part("USER", &message, "and half");
    client.end_message("USER", &message);
    client.wait_for_frame("RUN_FINISHED", 1).await;
    assert_eq!(client.text("AGENT"), "half and half");
}

#[tokio::test]
async fn a_workers_token_expires_in_mid_connection_too() {
    let gateway = Gateway::start(&[]).await;
    let path = format!(
        "/haip/agent?name=bot&token={}",
        sign_token(&merge_json(claims_expiring_in(2), &json!({"role": "agent"})))
    );
    assert_eq!(connect_and_wait_for_close(&gateway, &path, &[]).await.0, 4002);
}

#[tokio::test]
async fn a_worker_needs_the_agent_role_and_a_name_that_its_token_allows() {
    let gateway = Gateway::start(&[]).await;
    let restricted_claims = json!({"role": "agent", "agents": ["bot"]});
    let path = |query: &str, claims: &Value| format!("/haip/agent?{query}&token={}", sign_token(claims));
    let agent = json!({"role": "agent"});
    let refused = [
        ("name=bot", &empty_object()),
        ("name=bot", &json!({"role": "admin"})),
        ("name=b", &restricted_claims),
        ("", &agent),
        ("name=echo", &agent),
    ];
    for (query, claims) in refused {
        assert_eq!(connect_and_wait_for_close(&gateway, &path(query, claims), &[]).await.0, 1008, "{query} {claims}");
    }
    let _worker =
        Socket::open(build_upgrade_request(&gateway, &path("name=bot", &restricted_claims), &[]), |_, _| ()).await;
    wait_for_connections(&gateway, 1).await;
    assert_eq!(Peer::client(&gateway, "agent=bot").await.capabilities()["agent"]["connected"], true);
}

#[tokio::test]
async fn any_origin_may_call_and_cookies_are_ignored() {
    let (gateway, token) = (Gateway::start(&[]).await, sign_token(&empty_object()));
    assert!(is_handshake_complete(&gateway, &format!("/?token={token}"), &[("origin", "https://any.example")]).await);
    assert_eq!(connect_and_wait_for_close(&gateway, "/", &[("cookie", &format!("token={token}"))]).await.0, 1008);
}

#[tokio::test]
async fn allow_origin_restricts_origins() {
    let gateway = Gateway::start(&["--allow-origin", "https://app.example"]).await;
    let path = format!("/?token={}", sign_token(&empty_object()));
    assert!(is_handshake_complete(&gateway, &path, &[("origin", "https://app.example")]).await);
    assert!(is_handshake_complete(&gateway, &path, &[]).await);
    assert_eq!(
        connect_and_wait_for_close(&gateway, &path, &[("origin", "https://app.example.other.example")]).await.0,
        1008
    );
    let response =
        build_run_request(&gateway, empty_object()).header("origin", "https://other.example").send().await.unwrap();
    assert_eq!((response.status().as_u16(), response.headers().get("access-control-allow-origin")), (401, None));
}

#[tokio::test]
async fn a_bad_query_parameter_is_named_in_the_close() {
    let gateway = Gateway::start(&[]).await;
    for (name, value) in [("history", "some"), ("history", "after:"), ("conversation", ""), ("agent", "")] {
        let (code, reason) = connect_and_wait_for_close(
            &gateway,
            &format!("/?{name}={value}&token={}", sign_token(&empty_object())),
            &[],
        )
        .await;
        assert!(code == 1008 && reason.contains(name), "{code} {reason}");
    }
}

#[tokio::test]
async fn the_same_name_under_another_sub_is_another_conversation() {
    let Fixture { gateway, client, .. } = Fixture::start(&[]).await;
    client.send_message("USER", &["private"]).await;
    client.ping().await;
    let bob = connect_client(&gateway, "conversation=c", json!({"sub": "bob"}), empty_object()).await;
    let (theirs, ours) = (bob.capabilities(), client.capabilities());
    assert_ne!(theirs["conversation"]["id"], ours["conversation"]["id"]);
    assert_eq!((&theirs["conversation"]["subject"], &theirs["history_frames"]), (&json!("bob"), &json!(0)));
}

#[tokio::test]
async fn session_id_alone_grants_no_access() {
    let Fixture { gateway, client, .. } = Fixture::start(&[]).await;
    for claims in [json!({"sub": "bob"}), json!({"conversation": "c"})] {
        let other_peer = duplicate_session(&client, &gateway, "conversation=c", claims).await;
        other_peer.send_hello(json!({"last_rx_seq": "1"}));
        other_peer.expect_fatal_error("RESUME_FAILED").await;
    }
    duplicate_session(&client, &gateway, "conversation=c", json!({"sub": "bob"})).await.handshake(empty_object()).await;
    client.ping().await;
}

#[tokio::test]
async fn a_conversation_claim_shares_one_conversation_in_a_namespace_of_its_own() {
    let Fixture { gateway, client: private, .. } = Fixture::start(&[]).await;
    let ada = connect_client(&gateway, "conversation=c", json!({"conversation": "c"}), empty_object()).await;
    let bob = connect_client(&gateway, "", json!({"sub": "bob", "conversation": "c"}), empty_object()).await;
    ada.send_message("USER", &["for all"]).await;
    bob.wait_for_frame("RUN_FINISHED", 1).await;
    assert_eq!((bob.text("USER"), bob.text("AGENT")), ("for all".into(), "for all".into()));
    private.wait_for_idle().await;
    assert_eq!(private.data_frames(), []);
}

#[tokio::test]
async fn a_conversation_claim_grants_nothing_else_and_cannot_delete() {
    let (gateway, shared) = (Gateway::start(&[]).await, json!({"conversation": "room"}));
    let private = post_run(&gateway, empty_object()).await;
    assert_eq!(
        connect_and_wait_for_close(&gateway, &format!("/?conversation=c&token={}", sign_token(&shared)), &[]).await.0,
        1008
    );
    assert_eq!(request_error(gateway.http("GET", "/conversations/c", &shared)).await, "404 conversation_not_found");
    assert_eq!(request_error(gateway.http("GET", &run_path(&private, "events"), &shared)).await, "404 run_not_found");
    let start = |name: &str| gateway.http("POST", "/runs", &shared).json(&json!({"sessionId": name, "prompt": "hi"}));
    assert_eq!(request_error(start("c")).await, "404 conversation_not_found");

    let run = json!({"run_id": send_request(start("room")).await.1["runId"]});
    let bob = json!({"sub": "bob", "conversation": "room"});
    assert_eq!(send_request(gateway.http("GET", &run_path(&run, "events"), &bob)).await.0, 200);
    assert_eq!(
        request_error(gateway.http("GET", &run_path(&run, "events"), &empty_object())).await,
        "404 run_not_found"
    );
    assert_eq!(request_error(gateway.http("DELETE", "/conversations/room", &shared)).await, "401 unauthorized");
    assert_eq!(send_request(gateway.http("GET", "/conversations/room", &bob)).await.0, 200);
}

#[tokio::test]
async fn a_shared_session_resumes_only_with_a_token_that_can_access_it() {
    let gateway = Gateway::start(&[]).await;
    let guest = connect_client(&gateway, "", json!({"conversation": "room"}), empty_object()).await;
    for claims in [empty_object(), json!({"conversation": "hall"}), json!({"sub": "bob", "conversation": "room"})] {
        let other = duplicate_session(&guest, &gateway, "", claims).await;
        other.send_hello(json!({"last_rx_seq": "1"}));
        other.expect_fatal_error("RESUME_FAILED").await;
    }
    guest.resume(&gateway).await;
    guest.ping().await;
}
