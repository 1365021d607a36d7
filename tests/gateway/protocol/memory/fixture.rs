//! Large conversations, peers that hold memory, and measurements.

use crate::protocol::helpers::*;
use crate::support::*;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

pub const MIB: usize = 1 << 20;
pub const MESSAGE_TYPES: [&str; 3] = ["MESSAGE_START", "MESSAGE_PART", "MESSAGE_END"];

/// A fixture whose client receives no messages.
pub async fn start_fixture(flags: &[&str]) -> Fixture {
    Fixture::with_hello(flags, json!({"accept_events": ["HAI", "PONG", "ERROR"]})).await
}

/// Text that does not compress to much less than half.
pub fn generate_text(byte_count: usize) -> String {
    let ids: String = (0..1800).map(|_| new_id()).collect();
    let mut text: String = (0..byte_count.div_ceil(ids.len())).map(|index| format!("{index}{ids}")).collect();
    text.truncate(byte_count);
    text
}

/// Sends ASCII `text` as a message without its end, within the quota of bytes. Returns its id.
pub async fn start_large_message(peer: &Peer, channel: &str, text: &str, run: &Value) -> String {
    let id = peer.start_message_with(channel, &[""; 0], run).await;
    for part in text.as_bytes().chunks(MIB / 2) {
        peer.send_with(
            channel,
            "MESSAGE_PART",
            json!({"message_id": id, "text": str::from_utf8(part).unwrap()}),
            run,
            None,
        );
        peer.ping().await;
    }
    id
}

pub async fn send_large_message(agent: &Peer, text: &str, run: &Value) {
    let id = start_large_message(agent, "AGENT", text, run).await;
    agent.send_with("AGENT", "MESSAGE_END", json!({"message_id": id}), run, None);
    agent.wait_for_ack().await;
}

/// Sends a request as `ada`, with `rest` after its `Authorization` header, and reads nothing.
pub async fn send_raw_request(gateway: &Gateway, method_and_path: &str, rest: &str) -> TcpStream {
    let (mut stream, token) = (TcpStream::connect(&gateway.address).await.unwrap(), sign_token(&empty_object()));
    let request = format!("{method_and_path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\n{rest}");
    // The gateway may reject it before its end.
    _ = stream.write_all(request.as_bytes()).await;
    stream
}

/// Sends `count` GETs of `path`, and returns once each response has begun.
pub async fn open_unread_responses(gateway: &Gateway, path: &str, count: usize) -> Vec<TcpStream> {
    let mut streams = Vec::new();
    for _ in 0..count {
        let stream = send_raw_request(gateway, &format!("GET {path}"), "\r\n").await;
        _ = stream.peek(&mut [0]).await;
        streams.push(stream);
    }
    streams
}

/// Sends all but the last byte of a body of 1 MiB.
pub async fn send_unfinished_body(gateway: &Gateway) -> TcpStream {
    send_raw_request(gateway, "POST /runs", &format!("Content-Length: {MIB}\r\n\r\n{}", " ".repeat(MIB - 1))).await
}

/// Skips a seq, and sends `count` audio frames of `byte_count` bytes behind the gap.
pub fn send_audio_behind_gap(peer: &Peer, count: u8, byte_count: usize) {
    peer.build_frame("SYSTEM", "PING", json!({}), &empty_object(), None);
    for index in 0..count {
        let payload = json!({"message_id": "speech", "mime": "audio/pcm"});
        peer.send_with("AUDIO_IN", "AUDIO_CHUNK", payload, &empty_object(), Some(vec![index; byte_count]));
    }
}

/// A field of the process's status, such as `VmRSS:` or `VmHWM:`.
pub fn read_memory_bytes(gateway: &Gateway, field: &str) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", gateway.process.id().unwrap())).unwrap();
    status.split_once(field).unwrap().1.split_whitespace().next().unwrap().parse::<usize>().unwrap() << 10
}

pub async fn read_metric(gateway: &Gateway, name: &str, pool: &str) -> usize {
    let (_, stats) = send_request(gateway.http("GET", "/stats", &json!({"role": "admin"}))).await;
    stats[name][pool].as_u64().unwrap() as usize
}

pub async fn wait_for_metric(gateway: &Gateway, name: &str, pool: &str, is_expected: impl Fn(usize) -> bool) {
    let check = async || is_expected(read_metric(gateway, name, pool).await).then_some(());
    wait_until(|| format!("a value of {name} for {pool}"), check).await;
}
