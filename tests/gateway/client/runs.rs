//! The run consumer, and its driver over HTTP.

use super::*;
use crate::support::{Value, merge_json};
use haip_gateway::client::{Error, RunConsumer, RunEvent, RunEventKind, RunUpdate, Runs};

fn data(sequence: u64, overrides: &Value) -> String {
    let activity = json!({"type": "MESSAGE_PART", "message_id": "m", "text": "TEXT"});
    let time = "2026-01-02T03:04:05.678Z";
    merge_json(
        json!({"runId": "r", "sequence": sequence, "timestamp": time, "kind": "activity", "activity": activity}),
        overrides,
    )
    .to_string()
}

fn event(sequence: u64, overrides: &Value) -> RunEvent {
    RunEvent::parse(data(sequence, overrides)).unwrap()
}

#[test]
fn consumer_accepts_each_event_once_and_none_after_the_terminal_event() {
    let mut consumer = RunConsumer::new("r", 0);
    let mut accept =
        |sequence, overrides| consumer.accept(event(sequence, &overrides)).map(|event| event.is_some()).ok();
    assert_eq!(accept(1, json!({"runId": "other"})), Some(false));
    assert_eq!([1, 1, 3, 2].map(|sequence| accept(sequence, json!({}))), [Some(true), Some(false), None, Some(true)]);
    assert_eq!(accept(3, json!({"kind": "cancelled", "reason": "enough"})), Some(true));
    assert_eq!([3, 4].map(|sequence| accept(sequence, json!({}))), [Some(false), None]);
    assert_eq!((consumer.cursor(), consumer.next_retry()), (None, None));
}

#[test]
fn retries_are_bounded_and_only_progress_renews_them() {
    let mut consumer = RunConsumer::new("r", 4);
    let delays: Vec<_> = std::iter::from_fn(|| consumer.next_retry()).map(|delay| delay.as_millis()).collect();
    assert_eq!(delays, [500, 1000, 2000, 4000, 4000, 4000]);
    consumer.accept(event(4, &json!({}))).unwrap();
    assert_eq!(consumer.next_retry(), None);
    consumer.accept(event(5, &json!({}))).unwrap();
    assert_eq!((consumer.cursor(), consumer.next_retry().unwrap().as_millis()), (Some(5), 500));
}

#[test]
fn malformed_event_is_an_error_and_a_split_surrogate_pair_is_not() {
    let invalid_fields =
        json!([{"runId": ""}, {"sequence": 0}, {"sequence": "1"}, {"timestamp": "now"}, {"kind": "result"}]);
    for invalid_field in invalid_fields.as_array().unwrap() {
        assert!(matches!(RunEvent::parse(data(1, invalid_field)), Err(Error::BadResponse(_))), "{invalid_field}");
    }
    let mut consumer = RunConsumer::new("r", 0);
    let texts = [(1, r"a\ud83d"), (2, r"\ude00")].map(|(sequence, half)| {
        let event = RunEvent::parse(data(sequence, &json!({})).replace("TEXT", half)).unwrap();
        consumer.accept(event).unwrap().unwrap().text().into_owned()
    });
    assert_eq!(texts, ["a", "😀"]);
}

#[tokio::test]
async fn event_stream_resumes_after_a_killed_gateway() {
    let mut gateway = Gateway::start(&[]).await;
    let mut worker = Worker::connect(agent_options(&gateway.address), "bot").await.unwrap();
    let runs = Runs::new(user_options(&gateway.address)).unwrap();
    let run = runs.start("a/b c", Some("bot"), "question").await.unwrap();
    let conflict = runs.start("a/b c", None, "another").await;
    assert!(matches!(conflict, Err(Error::Refused(fault)) if fault.code == "run_conflict"));
    let bot = with_timeout(worker.accept()).await.unwrap();
    let mut answer = bot.stream_text(Some(&run));
    answer.write("before, ").await.unwrap();

    let (mut event_stream, mut received_text, mut reconnect_count, mut answer) =
        (runs.follow(&run, 0), String::new(), 0, Some(answer));
    let mut last = None;
    while let Some(update) = with_timeout(event_stream.next()).await.unwrap() {
        match update {
            RunUpdate::Event(event) => received_text += &last.insert(event).text(),
            RunUpdate::Reconnecting(_) => reconnect_count += 1,
        }
        if let Some(mut answer) = answer.take_if(|_| !received_text.is_empty()) {
            gateway.restart().await;
            answer.write("after").await.unwrap();
            answer.end().await.unwrap();
            bot.finish_run(&run, Ok(())).await.unwrap();
        }
    }
    assert!(received_text == "before, after" && reconnect_count > 0, "{received_text:?} with {reconnect_count} breaks");
    assert_eq!(last.unwrap().kind, RunEventKind::Result { outcome: "OK".into(), summary: received_text });
    assert_eq!((runs.cancel(&run).await, runs.has_conversation("a/b c").await), (Ok(false), Ok(true)));
    assert!(matches!(runs.follow("unknown", 0).next().await, Err(Error::Refused(_))));
}
