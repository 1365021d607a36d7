use super::fixture::*;
use crate::protocol::helpers::*;
use crate::support::*;

#[tokio::test]
async fn imported_messages_are_context_and_not_prompts() {
    let gateway = Gateway::start(&[]).await;
    let worker = Worker::connect(&gateway, "bot").await;
    let client = connect_chat_client(&gateway, "compact").await;
    let (other, first_agent) = (Peer::client(&gateway, QUERY).await, worker.session(0).await);
    let run = client.start_turn(empty_object());
    client.send_import(&run, "m1", "user", "old \"question\"");
    client.send_import(&run, "m2", "assistant", "old answer");
    client.send_import(&run, "m1", "user", "repeated id");
    client.send_message_in_run(&run, "USER", &["new question"]).await;
    client.send_request_message(&run, "request");

    let agent = worker.session(1).await;
    let context = summarize_messages(&agent.capabilities()["conversation"]["messages"]);
    assert_eq!(context, ["user: old \"question\"", "assistant: old answer"]);
    agent.answer_turn(&run, "new answer").await;
    assert_eq!((first_agent.text("USER"), agent.text("USER")), (String::new(), "new question".into()));

    other.wait_for_frame("RUN_FINISHED", 1).await;
    assert_eq!(
        (other.text("USER"), other.text("AGENT")),
        ("old \"question\"new question".into(), "old answernew answer".into())
    );
    assert!(other.data_frames().iter().all(|frame| frame["run_id"] == run["run_id"]));
    client.wait_for_frame("RUN_FINISHED", 1).await;
    assert_eq!((client.text("AGENT"), client.error_codes()), ("new answer".into(), vec![]));
    let transcript = get_transcript(&gateway).await;
    assert_eq!(summarize_messages(&transcript["messages"])[..2], context);
    assert!(transcript["messages"][1]["interrupted"].is_null());
    let events = read_events(&gateway, &run, "").await;
    assert_eq!((events.len(), &events[3]["result"]["summary"]), (4, &json!("new answer")));
}

#[tokio::test]
async fn imports_return_their_credit_without_an_agent() {
    let gateway = Gateway::start(&[]).await;
    let client = connect_chat_client(&gateway, "compact").await;
    for index in 0..300 {
        let import = json!({"message_id": new_id(), "role": "user", "text": index.to_string()});
        client.send_with_credit("USER", "MESSAGE_IMPORT", import, &empty_object(), None).await;
    }
    client.ping().await;
    assert_eq!(read_transcript(&gateway).await.len(), 300);
}

#[tokio::test]
async fn an_import_is_refused_with_a_bad_role_or_after_another_subject_has_written() {
    let gateway = Gateway::start(&[]).await;
    let (ada, bob) = (connect_member(&gateway, "ada").await, connect_member(&gateway, "bob").await);
    ada.send_import(&empty_object(), "m0", "assistant", "ignored in a shared conversation");
    ada.send_import(&empty_object(), "m1", "user", "accepted");
    ada.send_import(&empty_object(), "m2", "system", "refused");
    ada.ping().await;
    bob.send_import(&empty_object(), "m3", "assistant", "refused");
    bob.send_message("USER", &["from bob"]).await;
    bob.ping().await;
    let run = ada.start_turn(empty_object());
    ada.send_import(&run, "m4", "assistant", "refused");
    ada.send_message_in_run(&run, "USER", &["from ada"]).await;
    ada.wait_for_idle().await;
    assert_eq!(
        (ada.error_codes().join(" "), bob.error_codes().join(" ")),
        ("PROTOCOL_VIOLATION UNAUTHORIZED".into(), "UNAUTHORIZED".into())
    );
    let (_, transcript) = send_request(gateway.http("GET", "/conversations/c", &json!({"conversation": "c"}))).await;
    assert_eq!(summarize_messages(&transcript["messages"]), ["user: accepted", "user: from bob", "user: from ada"]);
}
