//! A page's whole list is posted on each turn, but stored once. `benches/http-agent` measures longer conversations.

use super::*;

const TURN_COUNT: usize = 40;
const IMAGE_BYTES: usize = 100_000;

#[tokio::test]
async fn a_conversation_fits_a_limit_far_below_the_sum_of_its_requests() {
    // The requests total 4 MB. A gateway that stored them would trim the image, and break the chain.
    let fixture =
        RouteFixture::start("ai-sdk", build_answer("hello"), "", &["--max-conversation-size", "256KiB"]).await;
    let page = fixture.open_page().await;
    let image = json!({"type": "file", "mediaType": "image/png", "url": "A".repeat(IMAGE_BYTES)});
    let mut list = vec![json!({"id": "0", "role": "user", "parts": [image]})];
    let mut base = page.run_turn(None, Some(""), json!(list)).await.run_id;
    for turn in 1..TURN_COUNT {
        let answer = build_ui_message(&format!("a{turn}"), "assistant", "hello");
        let prompt = build_ui_message(&format!("u{turn}"), "user", "more");
        let run = page.run_turn(Some(&base), Some("more"), json!([[0, list.len()], answer, prompt])).await;
        run.assert_finished();
        list.extend([answer, prompt]);
        base = run.run_id;
    }
    assert!(fixture.route.last_request().body["messages"] == json!(list));
}
