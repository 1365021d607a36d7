//! Messages that take longer to transfer than the keep-alive and gap timeouts.

use super::*;
use crate::support::{Duration, sleep};
use haip_gateway::internal::link::Endpoint;
use haip_gateway::wire::{self, Channel, Frame, Timestamp};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};

/// It takes 3 s or more through the throttled proxy.
const TEXT_BYTES: usize = 900_000;

/// Starts a TCP proxy that carries at most 300 kB/s in each direction, and returns its address.
async fn start_throttled_proxy(gateway: &Gateway) -> String {
    async fn copy_slowly(mut source: OwnedReadHalf, mut target: OwnedWriteHalf) {
        let mut buffer = [0; 6000];
        while let Ok(size @ 1..) = source.read(&mut buffer).await
            && target.write_all(&buffer[..size]).await.is_ok()
        {
            sleep(Duration::from_millis(20)).await;
        }
    }
    let (listener, upstream) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), gateway.address.clone());
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(async move {
        loop {
            let (client_reader, client_writer) = listener.accept().await.unwrap().0.into_split();
            let (gateway_reader, gateway_writer) = TcpStream::connect(&upstream).await.unwrap().into_split();
            tokio::spawn(copy_slowly(client_reader, gateway_writer));
            tokio::spawn(copy_slowly(gateway_reader, client_writer));
        }
    });
    address
}

async fn connect_slow_client(gateway: &Gateway) -> Client {
    let mut options = user_options(&start_throttled_proxy(gateway).await);
    options.silence_limit = Duration::from_millis(1500);
    Client::connect(options, Join::conversation("c").agent("bot")).await.unwrap()
}

fn build_large_message(channel: Channel) -> [Frame<'static>; 2] {
    let payload = json!({"message_id": "m", "text": "x".repeat(TEXT_BYTES)});
    [Frame::new(channel, Kind::MessageStart, &payload).unwrap(), Frame::message_end(channel, "m")]
}

/// Waits for a frame of type `kind`, and returns the size of the text before it. The socket must not be replaced.
async fn receive_without_reconnect(client: &mut Client, kind: Kind) -> usize {
    let mut text_bytes = 0;
    loop {
        match with_timeout(client.next_event()).await.unwrap() {
            Event::Reconnecting { cause, .. } => panic!("{cause}"),
            Event::Frame(frame) if frame.kind == kind => return text_bytes,
            Event::Frame(frame) => text_bytes += frame.text().len(),
            _ => {}
        }
    }
}

#[tokio::test]
async fn slow_download_outlasts_both_keep_alives() {
    let gateway = Gateway::start(&["--ping-interval", "700ms"]).await;
    let (_worker, _client, bot) = connect_pair(&gateway.address, &gateway.address).await;
    with_timeout(bot.send_all(build_large_message(Channel::AGENT)).await.unwrap()).await.unwrap();
    let mut client = connect_slow_client(&gateway).await;
    assert_eq!(receive_without_reconnect(&mut client, Kind::MessageEnd).await, TEXT_BYTES);
    bot.send_text("live", None).await.unwrap();
    assert_eq!(receive_without_reconnect(&mut client, Kind::MessageEnd).await, 4);
}

#[tokio::test]
async fn slow_upload_outlasts_the_keep_alive() {
    let gateway = Gateway::start(&[]).await;
    let (_worker, _client, mut bot) = connect_pair(&gateway.address, &gateway.address).await;
    let mut client = connect_slow_client(&gateway).await;
    client.send_all(build_large_message(Channel::USER)).await.unwrap();
    let reply = async {
        assert_eq!(join_text(&read_frames_until(&mut bot, Kind::MessageEnd).await).len(), TEXT_BYTES);
        bot.send_text("done", None).await.unwrap();
    };
    assert_eq!(tokio::join!(reply, receive_without_reconnect(&mut client, Kind::MessageEnd)).1, 4);
}

#[test]
fn slow_input_postpones_the_gap_timeout_and_replay_requests_of_a_resume() {
    let at = |seconds| Timestamp(1_000_000) + Duration::from_secs(seconds);
    let [mut sender, mut receiver] = [(); 2].map(|()| Endpoint::new("s".into(), None));
    let forward_frame = |from: &mut Endpoint, to: &mut Endpoint| {
        to.receive(wire::parse(&from.poll_transmit(at(0)).unwrap().unwrap().text, None), at(0)).unwrap();
    };
    sender.send(Frame::message_end(Channel::AGENT, "m"));
    for _ in 0..2 {
        sender.open(at(0));
        receiver.open(at(0));
        forward_frame(&mut receiver, &mut sender);
        forward_frame(&mut sender, &mut receiver);
        assert!(sender.poll_transmit(at(0)).unwrap().unwrap().text.contains(r#""type":"MESSAGE_END""#));
    }
    for second in 1..=30 {
        receiver.record_slow_input(at(second));
        while let Some(transmit) = receiver.poll_transmit(at(second)).unwrap() {
            assert!(!transmit.text.contains(r#""type":"REPLAY_REQUEST""#));
        }
    }
    assert!(receiver.poll_transmit(at(39)).is_ok());
    assert_eq!(receiver.poll_transmit(at(40)).unwrap_err().code, "SEQ_VIOLATION");
}
