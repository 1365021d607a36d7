//! A token function that starts to return another subject.

use super::*;
use haip_gateway::client::{Error, Runs, Token};
use std::sync::atomic::{AtomicU64, Ordering};

/// The first token is for `first` and expires in two seconds. Later ones are for `second`.
fn build_switching_options(address: &str, role: &'static str) -> Options {
    let call_count = AtomicU64::new(0);
    let fetch = move || {
        let (sub, ttl) = if call_count.fetch_add(1, Ordering::SeqCst) == 0 { ("first", 2) } else { ("second", 600) };
        let claims = json!({"sub": sub, "role": role, "exp": jsonwebtoken::get_current_timestamp() + ttl});
        std::future::ready(Ok::<_, Error>(sign_token(&claims)))
    };
    Options::new(&format!("ws://{address}"), Token::from_fn(fetch)).unwrap()
}

#[tokio::test]
async fn client_stops_and_drops_queued_sends_and_unread_events() {
    let gateway = Gateway::start(&[]).await;
    let proxy = TestProxy::start(&gateway).await;
    let options = build_switching_options(&proxy.address, "user");
    let mut client = Client::connect(options.clone(), Join::conversation("c")).await.unwrap();
    proxy.drop_frames(|_, text| text.contains(r#""type":"MESSAGE_"#));
    let receipt = client.send_text("private", None).await.unwrap();
    assert_eq!(with_timeout(receipt).await, Err(Error::SubjectChanged));
    assert_eq!(client.next_event().await.err(), Some(Error::SubjectChanged));
    let response = gateway.http("GET", "/conversations/c", &json!({"sub": "second"})).send().await.unwrap();
    assert_eq!(response.status(), 404);

    with_timeout(Client::connect(options, Join::conversation("c")))
        .await
        .expect("a new client may use the new subject");
}

#[tokio::test]
async fn worker_stops_and_drops_unaccepted_conversations() {
    let gateway = Gateway::start(&[]).await;
    let mut worker = Worker::connect(build_switching_options(&gateway.address, "agent"), "bot").await.unwrap();
    let _clients = (connect_client(&gateway.address, "a").await, connect_client(&gateway.address, "b").await);
    let mut accepted = with_timeout(worker.accept()).await.unwrap();
    assert_eq!(wait_for_final_error(&mut accepted).await, Error::SubjectChanged);
    assert_eq!(with_timeout(worker.accept()).await.err(), Some(Error::SubjectChanged));
}

#[tokio::test]
async fn rest_client_sends_no_request_as_the_new_subject() {
    let gateway = Gateway::start(&[]).await;
    let runs = Runs::new(build_switching_options(&gateway.address, "user")).unwrap();
    let run_id = runs.start("c", None, "first prompt").await.unwrap();
    assert_eq!(runs.start("c", None, "second prompt").await, Err(Error::SubjectChanged));
    assert_eq!(runs.follow(&run_id, 0).next().await.err(), Some(Error::SubjectChanged));
    let response = gateway.http("GET", "/conversations/c", &json!({"sub": "second"})).send().await.unwrap();
    assert_eq!(response.status(), 404);
}
