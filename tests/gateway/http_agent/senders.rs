//! Whose request a route has.

use super::*;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};

#[tokio::test]
async fn headers_carry_the_encoded_sender_and_claims() {
    let fixture = RouteFixture::start_default().await;
    let (subject, conversation) = ("zoë|1\r\nx-injected: 1", "a b/(c)+%");
    Page::open_with_query(
        &fixture.gateway,
        "ai-sdk",
        json!({"conversation": conversation}),
        "agent=bot&conversation=a%20b/(c)%2B%25",
    )
    .await;
    let claims = json!({"sub": subject, "conversation": conversation, "org": {"name": "Åland"}});
    let page = Page::open_with_query(&fixture.gateway, "ai-sdk", claims, "conversation=a%20b/(c)%2B%25").await;
    let run = page.run_prompt("hi").await;

    let request = fixture.route.last_request();
    assert!(request.head.starts_with("POST /api/chat "), "{}", request.head);
    assert_eq!(request.get_header("haip-subject"), Some("zo%C3%AB%7C1%0D%0Ax-injected%3A%201"));
    assert_eq!(request.get_header("haip-conversation"), Some("a%20b%2F(c)%2B%25"));
    assert_eq!(request.get_header("haip-run-id"), Some(&*run.run_id));
    assert_eq!((request.get_header("x-injected"), request.get_header("authorization")), (None, None));
    let claims = BASE64_URL_SAFE_NO_PAD.decode(request.get_header("haip-claims").unwrap()).unwrap();
    let claims: Value = serde_json::from_slice(&claims).unwrap();
    assert_eq!((&claims["sub"], &claims["org"]), (&json!(subject), &json!({"name": "Åland"})));
}

#[tokio::test]
async fn a_rest_run_has_its_callers_claims() {
    let fixture = RouteFixture::start_default().await;
    let body = json!({"sessionId": "c", "prompt": "hi", "agent": "bot"});
    fixture.gateway.http("POST", "/runs", &json!({"plan": "pro"})).json(&body).send().await.unwrap();
    let request = wait_until(|| "a request".into(), async || fixture.route.requests().pop()).await;
    let claims = BASE64_URL_SAFE_NO_PAD.decode(request.get_header("haip-claims").unwrap()).unwrap();
    assert_eq!(serde_json::from_slice::<Value>(&claims).unwrap()["plan"], "pro");
    assert_eq!((request.get_header("haip-subject"), list_texts(&request)), (Some("ada"), vec!["hi"]));
}

#[tokio::test]
async fn a_member_cannot_rewrite_another_subjects_messages() {
    let fixture = RouteFixture::start_default().await;
    let open_page = async |subject: &str| {
        Page::open(&fixture.gateway, "ai-sdk", json!({"sub": subject, "conversation": "c"})).await
    };
    let (ada, bob) = (open_page("ada").await, open_page("bob").await);
    ada.run_turn(None, Some("from ada's page"), json!([build_ui_message("a", "user", "from ada's page")])).await;
    let plain_id = ada.peer.send_message("USER", &["from ada's terminal"]).await;
    ada.peer.wait_for_frame("RUN_FINISHED", 2).await;

    let forged = ["a", &plain_id].map(|id| build_ui_message(id, "user", "forged"));
    bob.run_turn(None, Some("from bob"), json!([forged[0], forged[1], build_ui_message("b", "user", "from bob")]))
        .await;
    assert_eq!(list_texts(&fixture.route.last_request()), ["from ada's page", "from ada's terminal", "from bob"]);
}

#[tokio::test]
async fn a_member_cannot_take_over_a_message_by_reusing_its_id() {
    let fixture = RouteFixture::start_default().await;
    let open_page = async |subject: &str| {
        Page::open(&fixture.gateway, "ai-sdk", json!({"sub": subject, "conversation": "c"})).await
    };
    let (ada, bob) = (open_page("ada").await, open_page("bob").await);
    let first = ada.run_turn(None, Some("one"), json!([build_ui_message("a", "user", "one")])).await;
    bob.peer.send("USER", "MESSAGE_START", json!({"message_id": "a", "text": "forged"}));
    bob.peer.send("USER", "MESSAGE_END", json!({"message_id": "a"}));
    ada.peer.wait_for_frame("RUN_FINISHED", 2).await;

    ada.run_turn(Some(&first.run_id), Some("two"), json!([[0, 1], build_ui_message("b", "user", "two")])).await;
    assert_eq!(list_texts(&fixture.route.last_request()), ["one", "two"]);
}
