//! Senders, tool assignment and the end of history.

use super::*;
use haip_gateway::client::History;
use haip_gateway::wire::{Channel, Credit, Frame, SenderRole};

async fn connect_member(gateway: &Gateway, subject: &str) -> Client {
    let token = sign_token(&json!({"sub": subject, "conversation": "c"}));
    let options = Options::new(&format!("ws://{}", gateway.address), token).unwrap();
    let mut client = Client::connect(options, Join::conversation("c").agent("bot")).await.unwrap();
    wait_for_event(&mut client, |event| matches!(event, Event::Joined { .. })).await;
    client
}

fn build_call(call_id: &str, run_id: &str) -> Frame<'static> {
    let payload = json!({"call_id": call_id, "tool": "t"});
    Frame::new(Channel::SYSTEM, Kind::ToolCall, &payload).unwrap().in_run(Some(run_id))
}

/// The id of the next call, and whether it is marked as history.
async fn read_call(client: &mut Client) -> (String, bool) {
    let call = read_frames_until(client, Kind::ToolCall).await.pop().unwrap();
    (call.topic().into_owned(), call.is_history)
}

#[tokio::test]
async fn every_frame_has_its_sender_and_only_the_worker_gets_claims() {
    let gateway = Gateway::start(&[]).await;
    let mut worker = Worker::connect(agent_options(&gateway.address), "bot").await.unwrap();
    let (ada, mut bob) = (connect_member(&gateway, "ada").await, connect_member(&gateway, "bob").await);
    let mut bot = with_timeout(worker.accept()).await.unwrap();
    ada.ask("hi").await.unwrap();
    for (session, has_claims) in [(&mut *bot, true), (&mut *bob, false)] {
        let frames = read_frames_until(session, Kind::MessageEnd).await;
        assert_eq!(frames.len(), 4);
        for sender in frames.iter().map(|frame| frame.sender.as_ref().unwrap()) {
            assert_eq!((sender.role, sender.subject.as_deref()), (SenderRole::User, Some("ada")));
        }
        let claims = frames[1].sender.as_ref().unwrap().claims.as_deref();
        assert_eq!(claims.is_some_and(|claims| claims.contains(r#""conversation":"c""#)), has_claims);
    }
}

#[tokio::test]
async fn a_call_is_live_in_one_client_until_another_takes_it_over() {
    let gateway = Gateway::start(&[]).await;
    let mut worker = Worker::connect(agent_options(&gateway.address), "bot").await.unwrap();
    let (mut opener, mut second) = (connect_member(&gateway, "ada").await, connect_member(&gateway, "ada").await);
    let bob = connect_member(&gateway, "bob").await;
    let mut bot = with_timeout(worker.accept()).await.unwrap();
    let (run_id, _) = opener.ask("hi").await.unwrap();
    read_frames_until(&mut bot, Kind::MessageEnd).await;
    bob.send(build_call("forged", &run_id)).await.unwrap();
    read_frames_until(&mut bot, Kind::ToolCall).await;
    bot.send(build_call("real", &run_id)).await.unwrap();

    assert_eq!(read_call(&mut opener).await, ("real".into(), false));
    assert_eq!(read_call(&mut second).await, ("real".into(), true));
    opener.close().await;
    assert_eq!(read_call(&mut second).await, ("real".into(), false));
}

#[tokio::test]
async fn a_cancel_during_history_does_not_delay_joined() {
    let gateway = Gateway::start(&[]).await;
    let (_worker, mut client, mut bot) = connect_pair(&gateway.address, &gateway.address).await;
    let (run_id, _) = client.ask("hi").await.unwrap();
    read_frames_until(&mut bot, Kind::MessageEnd).await;
    for _ in 0..50 {
        bot.send_audio("a", "audio/pcm", b"speech", Some(&run_id)).await.unwrap();
    }
    bot.flush().await.unwrap();
    let mut options = user_options(&gateway.address);
    options.max_unread = Credit::new(8, 1 << 20);
    let mut reader = Client::connect(options, Join::conversation("c").history(History::All)).await.unwrap();
    read_frames_until(&mut reader, Kind::AudioChunk).await;
    client.cancel(&run_id, None).await.unwrap();
    read_frames_until(&mut client, Kind::RunFinished).await;

    wait_for_event(&mut reader, |event| matches!(event, Event::Joined { .. })).await;
    let live = read_frames_until(&mut reader, Kind::RunFinished).await;
    assert_eq!(
        live.iter().map(|frame| (frame.kind, frame.is_history)).collect::<Vec<_>>(),
        [(Kind::RunCancel, false), (Kind::RunFinished, false)]
    );
}
