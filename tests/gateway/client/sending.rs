//! What a session sends and delivers.

use super::*;
use crate::support::{Peer, numbered_strings};
use futures::FutureExt;
use haip_gateway::client::{Error, History};
use haip_gateway::wire::{Channel, Credit, ErrorCode, Frame, MAX_BINARY_BYTES, MAX_TEXT_BYTES};

#[tokio::test]
async fn large_text_and_audio_are_split_and_an_oversized_frame_is_never_sent() {
    let gateway = Gateway::start(&[]).await;
    let (_worker, client, mut bot) = connect_pair(&gateway.address, &gateway.address).await;
    let huge_chunk = Frame::audio_chunk(Channel::AUDIO_IN, "a", "audio/pcm", vec![0; MAX_BINARY_BYTES + 1]);
    let payload = json!({"message_id": "m", "text": "x".repeat(MAX_TEXT_BYTES)});
    for frame in [huge_chunk, Frame::new(Channel::USER, Kind::MessageStart, &payload).unwrap()] {
        assert!(matches!(client.send(frame).await, Err(Error::TooLarge(_))));
    }
    let long = "\u{1}é".repeat(160_000);
    client.send_text(&long, None).await.unwrap();
    assert!(join_text(&read_frames_until(&mut bot, Kind::MessageEnd).await) == long);
    let audio: Vec<u8> = (0..=250).cycle().take(MAX_BINARY_BYTES + 1).collect();
    client.send_audio("a", "audio/pcm", &audio, None).await.unwrap();
    client.end_audio("a", None).await.unwrap();
    let frames = read_frames_until(&mut bot, Kind::MessageEnd).await;
    assert!(
        frames.iter().filter_map(|frame| Some(&*frame.audio.as_ref()?.bytes)).collect::<Vec<_>>().concat() == audio
    );
}

#[tokio::test]
async fn sends_wait_at_the_bound_but_a_cancel_does_not() {
    let mut gateway = Gateway::start(&[]).await;
    let mut options = user_options(&gateway.address);
    options.max_unstored = Credit::new(4, 1 << 20);
    let client = Client::connect(options, Join::default().agent("absent")).await.unwrap();
    gateway.kill().await;
    let (run, mut stored) = client.ask("four frames").await.unwrap();
    assert!(client.send_text("more", None).now_or_never().is_none());
    assert!((&mut stored).now_or_never().is_none());
    with_timeout(client.cancel(&run, None)).await.unwrap();
    gateway.restart().await;
    let more = with_timeout(client.send_text("more", None)).await.unwrap();
    assert_eq!((with_timeout(stored).await, with_timeout(more).await), (Ok(()), Ok(())));

    gateway.kill().await;
    let unstored = client.send_text("never", None).await.unwrap();
    client.close().await;
    assert_eq!(with_timeout(unstored).await, Err(Error::Closed));
}

#[tokio::test]
async fn a_refused_frame_fails_its_own_receipt_even_while_events_are_unread() {
    let gateway = Gateway::start(&["--max-message-size", "100"]).await;
    let (_worker, mut client, bot) = connect_pair(&gateway.address, &gateway.address).await;
    with_timeout(bot.send_text("unread", None).await.unwrap()).await.unwrap();
    let mut message = client.stream_text(None);
    message.write(&"x".repeat(200)).await.unwrap();
    let (refused, accepted) = (message.end().await.unwrap(), client.send_text("short", None).await.unwrap());
    assert!(matches!(with_timeout(refused).await, Err(Error::Refused(fault)) if fault.is(ErrorCode::LimitExceeded)));
    assert_eq!(with_timeout(accepted).await, Ok(()));
    wait_for_event(&mut client, |event| matches!(event, Event::Error(fault) if fault.is(ErrorCode::LimitExceeded)))
        .await;
}

#[tokio::test]
async fn surrogate_pair_split_between_parts_is_joined() {
    let gateway = Gateway::start(&[]).await;
    let mut client = connect_client(&gateway.address, "c").await;
    let other = Peer::client(&gateway, "conversation=c").await;
    let id = other.start_message("USER", &["a"]).await;
    for half in [r"\ud83d", r"\ude00b\ud83d"] {
        let part =
            other.build_frame("USER", "MESSAGE_PART", json!({"message_id": id, "text": "HALF"}), &json!({}), None);
        other.socket().send(part.json.to_string().replace("HALF", half));
    }
    other.send("USER", "MESSAGE_END", json!({"message_id": id}));
    let frames = read_frames_until(&mut client, Kind::MessageEnd).await;
    assert_eq!(join_text(&frames[..4]), "a😀b");
    assert!(frames[4].text().starts_with(char::REPLACEMENT_CHARACTER));
    assert_eq!(frames[2].escaped_text(), r"\ud83d");
}

#[tokio::test]
async fn history_is_marked_and_a_small_credit_loses_nothing() {
    let gateway = Gateway::start(&[]).await;
    let (_worker, _client, bot) = connect_pair(&gateway.address, &gateway.address).await;
    for past in numbered_strings(0..20) {
        bot.send_text(&past, None).await.unwrap();
    }
    with_timeout(bot.flush()).await.unwrap();
    let mut options = user_options(&gateway.address);
    options.max_unread = Credit::new(2, 1000);
    let mut late = Client::connect(options.clone(), Join::conversation("c")).await.unwrap();
    let mut present = Client::connect(options, Join::conversation("c").history(History::None)).await.unwrap();
    bot.send_text("live", None).await.unwrap();

    let events = wait_for_event(&mut late, |event| matches!(event, Event::Joined { is_rejoin: false })).await;
    let past: Vec<_> =
        events.into_iter().filter_map(|e| if let Event::Frame(f) = e { Some(f) } else { None }).collect();
    assert!(past.iter().all(|frame| frame.is_history));
    assert_eq!(join_text(&past), numbered_strings(0..20).concat());
    for client in [&mut late, &mut present] {
        let live = read_frames_until(client, Kind::MessageEnd).await;
        assert!(join_text(&live) == "live" && live.iter().all(|frame| !frame.is_history));
    }
}

#[tokio::test]
async fn pause_survives_a_reconnect_and_cancel_carries_played_ms() {
    let gateway = Gateway::start(&[]).await;
    let (_worker, mut client, mut bot) = connect_pair(&gateway.address, &gateway.address).await;
    client.set_paused(Channel::AUDIO_OUT, true);
    client.cut();
    wait_for_event(&mut client, |event| matches!(event, Event::Connected(_))).await;
    let (run, stored) = client.ask("speak").await.unwrap();
    with_timeout(stored).await.unwrap();
    bot.send_audio("a", "audio/pcm", b"speech", Some(&run)).await.unwrap();
    bot.send_text("words", Some(&run)).await.unwrap();
    assert!(read_frames_until(&mut client, Kind::MessageEnd).await.iter().all(|frame| frame.audio.is_none()));
    client.set_paused(Channel::AUDIO_OUT, false);
    read_frames_until(&mut client, Kind::AudioChunk).await;

    client.cancel(&run, Some(1200)).await.unwrap();
    let ending = read_frames_until(&mut client, Kind::RunFinished).await.pop().unwrap();
    assert_eq!(ending.ending(), Some(Ok("CANCELLED".into())));
    assert!(
        read_frames_until(&mut bot, Kind::RunCancel).await.pop().unwrap().payload().contains(r#""played_ms":1200"#)
    );
}
