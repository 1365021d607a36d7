//! A gateway whose limits are lower than the client assumes.

use super::*;
use haip_gateway::client::{Error, Receipt};
use haip_gateway::wire::{Channel, ErrorCode, Frame};

async fn is_too_large(receipt: Receipt) -> bool {
    match with_timeout(receipt).await {
        Ok(()) => false,
        Err(Error::TooLarge(_)) => true,
        Err(error) => panic!("{error}"),
    }
}

async fn wait_for_error_code(session: &mut Session, code: &str) {
    wait_for_event(session, |event| matches!(event, Event::Error(fault) if fault.code == code)).await;
}

async fn send_around_a_large_chunk(sender: &mut Session, receiver: &mut Session) {
    let mut receipts = Vec::new();
    for size in [10, 20_000, 30, 40_000, 50] {
        receipts.push(is_too_large(sender.send_audio("a", "audio/opus", &vec![0; size], None).await.unwrap()));
    }
    assert_eq!(futures::future::join_all(receipts).await, [false, true, false, true, false]);
    wait_for_error_code(sender, "TOO_LARGE").await;
    wait_for_error_code(sender, "TOO_LARGE").await;
    for size in [10, 30, 50] {
        let chunk = read_frames_until(receiver, Kind::AudioChunk).await.pop().unwrap();
        assert_eq!(chunk.frame.audio.unwrap().bytes.len(), size);
    }
}

#[tokio::test]
async fn audio_over_the_limit_fails_and_what_follows_it_arrives() {
    let gateway = Gateway::start(&["--max-binary-size", "16KiB"]).await;
    let (mut worker, mut client, mut bot) = connect_pair(&gateway.address, &gateway.address).await;
    let _other = (connect_client(&gateway.address, "other").await, with_timeout(worker.accept()).await.unwrap());
    send_around_a_large_chunk(&mut client, &mut bot).await;
    send_around_a_large_chunk(&mut bot, &mut client).await;
}

#[tokio::test]
async fn larger_frame_that_was_received_is_not_discarded() {
    let gateway = Gateway::start(&["--max-binary-size", "16KiB"]).await;
    let (_worker, client, mut bot) = connect_pair(&gateway.address, &gateway.address).await;
    let long = "x".repeat(100_000);
    let accepted = client.send_text(&long, None).await.unwrap();
    assert!(is_too_large(client.send_audio("a", "audio/opus", &[0; 20_000], None).await.unwrap()).await);
    assert!(!is_too_large(accepted).await);
    assert!(join_text(&read_frames_until(&mut bot, Kind::MessageEnd).await) == long);
}

#[tokio::test]
async fn a_message_that_loses_a_part_never_ends() {
    let gateway = Gateway::start(&["--max-text-size", "16KiB"]).await;
    let (_worker, client, mut bot) = connect_pair(&gateway.address, &gateway.address).await;
    let (long, part) = ("x".repeat(20_000), |text| Frame::message_parts(Channel::USER, "m", text));
    let frames = [Frame::message_start(Channel::USER, "m")].into_iter().chain(part(&long)).chain(part("more"));
    assert!(is_too_large(client.send_all(frames).await.unwrap()).await);
    assert!(is_too_large(client.send(Frame::message_end(Channel::USER, "m")).await.unwrap()).await);
    client.send_text("whole", None).await.unwrap();
    assert_eq!(join_text(&read_frames_until(&mut bot, Kind::MessageEnd).await), "whole");
}

#[tokio::test]
async fn a_run_whose_prompt_is_refused_is_cancelled() {
    for flag in ["--max-text-size", "--max-message-size"] {
        let gateway = Gateway::start(&[flag, "16KiB"]).await;
        let mut client = Client::connect(user_options(&gateway.address), Join::default()).await.unwrap();
        let (run, stored) = client.ask(&"x".repeat(20_000)).await.unwrap();
        assert!(with_timeout(stored).await.is_err());
        let is_cancelled = |frame: &Received| frame.is_in(&run) && frame.ending() == Some(Ok("CANCELLED".into()));
        wait_for_event(&mut client, |event| matches!(event, Event::Frame(frame) if is_cancelled(frame))).await;
        client.ask("short").await.unwrap();
        assert_eq!(join_text(&read_frames_until(&mut client, Kind::RunFinished).await), "short");
    }
}

#[tokio::test]
async fn a_limit_below_the_handshake_stops_the_client() {
    let gateway = Gateway::start(&["--max-text-size", "100"]).await;
    let mut client = Client::start(user_options(&gateway.address), Join::default());
    assert!(matches!(wait_for_final_error(&mut client).await, Error::TooLarge(_)));
}

#[tokio::test]
async fn rejection_lost_in_a_disconnect_still_fails_its_receipt() {
    let gateway = Gateway::start(&["--max-message-size", "100"]).await;
    let proxy = TestProxy::start(&gateway).await;
    let (_worker, client, _bot) = connect_pair(&proxy.address, &gateway.address).await;
    // Everything from the refusal to the first `ack` of the message is lost, and then the socket.
    let (mut end, mut is_losing, mut is_over) = (None, false, false);
    proxy.set_rule(move |direction, parcel| {
        let is = |kind: &str| get_envelope(parcel).contains(&format!(r#""type":"{kind}""#));
        if direction == Direction::Up || is_over {
            end = end.or(parcel.packet().seq.filter(|_| is("MESSAGE_END")));
            return Verdict::default();
        }
        is_losing |= is("ERROR");
        is_over = end.is_some() && parcel.packet().ack >= end;
        Verdict { drop: is_losing, cut: is_over, ..Verdict::default() }
    });
    let refused = client.send_text(&"x".repeat(200), None).await.unwrap();
    assert!(matches!(with_timeout(refused).await, Err(Error::Refused(fault)) if fault.is(ErrorCode::LimitExceeded)));
}
