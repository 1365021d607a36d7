//! Answers in progress when the gateway receives SIGTERM.

use super::*;

async fn start_paused_answer(flags: &[&str]) -> (RouteFixture, Page, String) {
    let fixture = RouteFixture::start("ai-sdk", build_answer("next"), "", flags).await;
    fixture.route.queue_script([vec![send_text_delta("before "), Step::Pause], build_answer("after")].concat());
    let page = fixture.open_page().await;
    let run_id = page.send_prompt("first").await;
    page.peer.wait_for_frame("MESSAGE_PART", 1).await;
    send_signal(&fixture.gateway.process, "TERM").await;
    wait_until(|| "the drain".into(), async || fixture.gateway.output().contains("run_count=1").then_some(())).await;
    (fixture, page, run_id)
}

async fn wait_for_exit(gateway: &mut Gateway) {
    assert!(tokio::time::timeout(TEST_TIMEOUT, gateway.process.wait()).await.unwrap().unwrap().success());
}

#[tokio::test]
async fn an_active_answer_finishes_and_a_new_prompt_waits_for_the_restart() {
    let (mut fixture, page, first) = start_paused_answer(&["--drain-timeout", "5m"]).await;
    let readiness = fixture.gateway.http("GET", "/ready", &json!({})).send().await.unwrap();
    assert_eq!(readiness.status(), 503);
    let second = page.send_prompt("second").await;
    page.peer.wait_until("the ack", |state| (state.acked == state.sent.len()).then_some(())).await;
    fixture.route.resume_script();

    page.wait_for_run(&first).await.assert_finished();
    assert_eq!((page.peer.socket().closed().await.0, page.peer.text("AGENT")), (1012, "before after".into()));
    wait_for_exit(&mut fixture.gateway).await;
    assert_eq!(fixture.route.requests().len(), 1);
    fixture.gateway.restart().await;
    fixture.open_page().await.wait_for_run(&second).await.assert_finished();
    assert_eq!(list_texts(&fixture.route.last_request()), ["second"]);
}

#[tokio::test]
async fn the_drain_timeout_ends_the_wait() {
    let (mut fixture, _page, run_id) = start_paused_answer(&["--drain-timeout", "200ms"]).await;
    wait_for_exit(&mut fixture.gateway).await;
    fixture.gateway.restart().await;
    assert_eq!(fixture.open_page().await.wait_for_run(&run_id).await.outcome()["code"], "AGENT_LOST");
    assert_eq!(fixture.route.requests().len(), 1);
}

#[tokio::test]
async fn a_second_signal_ends_the_wait() {
    let (mut fixture, page, _) = start_paused_answer(&["--drain-timeout", "5m"]).await;
    send_signal(&fixture.gateway.process, "INT").await;
    assert_eq!(page.peer.socket().closed().await.0, 1012);
    wait_for_exit(&mut fixture.gateway).await;
}
