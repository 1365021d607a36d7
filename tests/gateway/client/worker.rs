//! Many sessions on one socket.

use super::*;
use crate::support::{Value, numbered_strings};
use haip_gateway::client::Error;
use haip_gateway::wire::ErrorCode;

#[tokio::test]
async fn every_session_is_resumed_and_an_unread_one_blocks_no_other() {
    let mut gateway = Gateway::start(&[]).await;
    let mut options = agent_options(&gateway.address);
    options.max_unread.frames = 4;
    let mut worker = Worker::connect(options, "bot").await.unwrap();
    let blocked = connect_client(&gateway.address, "stuck").await;
    let _unread = with_timeout(worker.accept()).await.unwrap();
    for _ in 0..10 {
        blocked.send_text("unread", None).await.unwrap();
    }
    let mut pairs = Vec::new();
    for name in numbered_strings(0..20) {
        let (client, bot) =
            (connect_client(&gateway.address, &name).await, with_timeout(worker.accept()).await.unwrap());
        assert_eq!((&*bot.info.name, &*bot.info.subject), (&*name, "ada"));
        bot.send_text(&name, None).await.unwrap();
        pairs.push((name, client, bot));
    }
    gateway.restart().await;
    for (name, client, bot) in &mut pairs {
        client.send_text(name, None).await.unwrap();
        assert_eq!(join_text(&read_frames_until(bot, Kind::MessageEnd).await), *name);
        assert_eq!(join_text(&read_frames_until(client, Kind::MessageEnd).await), *name);
    }
}

#[tokio::test]
async fn fatal_error_or_deletion_affects_only_its_session() {
    let gateway = Gateway::start(&[]).await;
    let proxy = TestProxy::start(&gateway).await;
    let (mut worker, mut client, mut bot) = connect_pair(&gateway.address, &proxy.address).await;
    let (other, mut other_bot) =
        (connect_client(&gateway.address, "other").await, with_timeout(worker.accept()).await.unwrap());
    let mut is_corrupted = false;
    proxy.set_rule(move |_, parcel| {
        let mut frame: Value = serde_json::from_str(get_envelope(parcel)).unwrap();
        if frame["type"] == "MESSAGE_PART" && !std::mem::replace(&mut is_corrupted, true) {
            frame["ack"] = "999999".into();
            *parcel = Parcel::text(frame.to_string());
        }
        Verdict::default()
    });
    bot.send_text("whole", None).await.unwrap();
    let is_fatal = |cause: &Error| matches!(cause, Error::Refused(fault) if fault.is(ErrorCode::SeqViolation));
    wait_for_event(&mut bot, |event| matches!(event, Event::Reconnecting { cause, .. } if is_fatal(cause))).await;
    assert_eq!(join_text(&read_frames_until(&mut client, Kind::MessageEnd).await), "whole");

    gateway.http("DELETE", "/conversations/c", &json!({})).send().await.unwrap();
    assert!(matches!(wait_for_final_error(&mut bot).await, Error::Ended(fault) if fault.is(ErrorCode::SessionEnded)));
    other.send_text("unharmed", None).await.unwrap();
    let events = wait_for_event(&mut other_bot, |event| matches!(event, Event::Frame(_))).await;
    assert!(!events.iter().any(|event| matches!(event, Event::Reconnecting { .. })));
}

#[tokio::test]
async fn successor_gets_the_messages_and_the_late_worker_is_notified() {
    let gateway = Gateway::start(&["--agent-grace", "300ms"]).await;
    let proxy = TestProxy::start(&gateway).await;
    let (late, client, mut bot) = connect_pair(&gateway.address, &proxy.address).await;
    client.send_text("question", None).await.unwrap();
    read_frames_until(&mut bot, Kind::MessageEnd).await;
    with_timeout(bot.send_text("answer", None).await.unwrap()).await.unwrap();
    let mut successor = Worker::connect(agent_options(&gateway.address), "bot").await.unwrap();
    proxy.set_rule(|_, _| Verdict { cut: true, ..Verdict::default() });
    late.cut();
    let reassigned = with_timeout(successor.accept()).await.unwrap();
    assert_eq!(reassigned.messages().iter().map(|message| message.text()).collect::<Vec<_>>(), ["question", "answer"]);
    proxy.drop_frames(|_, _| false);
    assert!(matches!(wait_for_final_error(&mut bot).await, Error::Ended(fault) if fault.is(ErrorCode::ResumeFailed)));
}

#[tokio::test]
async fn context_messages_are_in_stored_order_after_overlap_and_cancel() {
    let gateway = Gateway::start(&["--agent-grace", "300ms"]).await;
    let (worker, client, mut bot) = connect_pair(&gateway.address, &gateway.address).await;
    let mut open_answers = Vec::new();
    for number in 1..=3 {
        let (run_id, _) = client.ask(&format!("q{number}")).await.unwrap();
        read_frames_until(&mut bot, Kind::MessageEnd).await;
        let mut answer = bot.stream_text(Some(&run_id));
        answer.write(&format!("a{number}")).await.unwrap();
        with_timeout(bot.flush()).await.unwrap();
        if number == 2 {
            client.cancel(&run_id, None).await.unwrap();
        } else {
            open_answers.push((run_id, answer));
        }
    }
    for (run_id, answer) in open_answers.into_iter().rev() {
        answer.end().await.unwrap();
        with_timeout(bot.finish_run(&run_id, Ok(())).await.unwrap()).await.unwrap();
    }
    let mut successor = Worker::connect(agent_options(&gateway.address), "bot").await.unwrap();
    worker.close().await;
    let conversation = with_timeout(successor.accept()).await.unwrap();
    let texts: Vec<_> = conversation.messages().iter().map(|message| message.text()).collect();
    assert_eq!(texts, ["q1", "a1", "q2", "a2", "q3", "a3"]);
    let response = gateway.http("GET", "/conversations/c", &json!({})).send().await.unwrap();
    let stored: Value = response.json().await.unwrap();
    let stored: Vec<_> =
        stored["messages"].as_array().unwrap().iter().map(|message| message["text"].as_str().unwrap()).collect();
    assert_eq!(texts, stored);
}
