//! Transcripts and run summaries are streamed, and transcripts have pages.

use super::fixture::*;
use crate::protocol::helpers::*;
use crate::support::*;

async fn get_page(gateway: &Gateway, query: &str) -> Value {
    let (status, page) = send_request(gateway.http("GET", &format!("/conversations/c?{query}"), &empty_object())).await;
    assert_eq!(status, 200, "{page}");
    page
}

#[tokio::test]
async fn unread_transcripts_and_summaries_of_one_large_message_hold_little_memory() {
    let Fixture { mut gateway, agent, .. } = start_fixture(&[]).await;
    let (text, run) = (generate_text(8 * MIB), agent.start_run());
    send_large_message(&agent, &text, &run).await;
    agent.finish_run(&run);
    agent.wait_for_ack().await;
    gateway.restart().await;
    let baseline = read_memory_bytes(&gateway, "VmHWM:");
    // The message's start, its 16 parts and its end precede the result.
    let summary_path = run_path(&run, "events?after=18");
    let _unread = (
        open_unread_responses(&gateway, "/conversations/c", 30).await,
        open_unread_responses(&gateway, &summary_path, 30).await,
    );
    assert!(get_transcript(&gateway).await["messages"][0]["text"] == text);
    assert!(read_events(&gateway, &run, "?after=18").await[0]["result"]["summary"] == text);
    let growth = read_memory_bytes(&gateway, "VmHWM:") - baseline;
    assert!(growth < 64 * MIB, "the peak grew by {growth} bytes");
}

#[tokio::test]
async fn pages_of_any_size_join_to_the_whole_transcript() {
    let Fixture { gateway, client, agent, .. } = start_fixture(&[]).await;
    let open_id = agent.start_message("AGENT", &["op"]).await;
    let run = client.start_run();
    client.start_message_with("USER", &["abandoned"], &run).await;
    client.cancel_run(&run);
    client.ping().await;
    for text in large_texts(60) {
        agent.send_message("AGENT", &[&text, "\"é\n"]).await;
    }
    agent.send_part("AGENT", &open_id, "en");
    agent.ping().await;
    let transcript = get_transcript(&gateway).await;
    let messages = transcript["messages"].as_array().unwrap();
    let find_message = |text: &str| messages.iter().find(|message| message["text"] == text).unwrap();
    assert_eq!(
        (&find_message("open")["isStreaming"], &find_message("abandoned")["interrupted"]),
        (&json!(true), &json!(true))
    );
    assert_eq!((messages.len(), transcript.get("hasMore")), (62, None));
    for limit in [1, 7, 31, 62, 1000] {
        let (mut joined, mut before) = (Vec::new(), String::new());
        while joined.len() < messages.len() {
            let page = get_page(&gateway, &format!("limit={limit}{before}")).await;
            let page_messages = page["messages"].as_array().unwrap();
            assert_eq!(page_messages.len(), limit.min(messages.len() - joined.len()));
            before = format!("&before={}", page_messages[0]["id"].as_str().unwrap());
            joined.splice(..0, page_messages.iter().cloned());
            assert_eq!(page["hasMore"], joined.len() < messages.len());
        }
        assert!(joined == *messages, "limit={limit}");
    }
    for index in [0, 1, 2, 40] {
        let page = get_page(&gateway, &format!("before={}", messages[index]["id"].as_str().unwrap())).await;
        assert!(page["messages"] == json!(messages[..index]), "before message {index}");
    }
    for query in ["limit=0", "limit=-1", "limit=many", "before=unknown", "limit=1&before="] {
        let request = gateway.http("GET", &format!("/conversations/c?{query}"), &empty_object());
        assert_eq!(request_error(request).await, "400 invalid_request", "{query}");
    }
}

#[tokio::test]
async fn a_page_does_not_read_the_messages_around_it() {
    let Fixture { gateway, agent, .. } = start_fixture(&[]).await;
    send_large_message(&agent, &generate_text(4 * MIB), &empty_object()).await;
    agent.send_message("AGENT", &["the page"]).await;
    let later_id = start_large_message(&agent, "AGENT", &generate_text(4 * MIB), &empty_object()).await;
    wait_for_metric(&gateway, "memory_bytes", "conversations", |bytes| bytes == 0).await;
    let page = get_page(&gateway, &format!("limit=1&before={later_id}")).await;
    assert_eq!((&page["messages"][0]["text"], &page["hasMore"]), (&json!("the page"), &json!(true)));
    let cached_bytes = read_metric(&gateway, "memory_bytes", "conversations").await;
    assert!(cached_bytes < 2 * MIB, "the page has read {cached_bytes} bytes");
}

#[tokio::test]
async fn a_transcript_fails_before_its_end_if_the_conversation_is_deleted() {
    let Fixture { gateway, agent, .. } = start_fixture(&[]).await;
    send_large_message(&agent, &generate_text(12 * MIB), &empty_object()).await;
    let response = gateway.http("GET", "/conversations/c", &empty_object()).send().await.unwrap();
    assert_eq!(send_request(gateway.http("DELETE", "/conversations/c", &empty_object())).await.0, 204);
    assert!(response.bytes().await.is_err());
}
