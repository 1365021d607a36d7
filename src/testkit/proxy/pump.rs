//! Moves frames between the two sockets of one proxied connection.

use super::delay_queue::DelayQueue;
use super::{Tap, Verdict};
use crate::testkit::parcel::RawFrameAssembler;
use crate::testkit::{Direction, Parcel};
use futures::{Sink, SinkExt, Stream, StreamExt};
use parking_lot::Mutex;
use std::task::Poll;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::{Message, Result};

/// How long to wait for the reply to a close frame.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// State shared by both directions.
struct Connection<'a, T: Tap> {
    tap: &'a T,
    socket: T::Socket,
    stalled_until: [Option<Instant>; 2],
    is_closing: bool,
}

/// Runs until either socket closes. The directions are independent, so backpressure in one never blocks the other.
pub(super) async fn proxy_connection<T: Tap>(
    peer: WebSocketStream<impl AsyncRead + AsyncWrite + Unpin>,
    server: WebSocketStream<impl AsyncRead + AsyncWrite + Unpin>,
    tap: &T,
) {
    let ((to_peer, from_peer), (to_server, from_server)) = (peer.split(), server.split());
    let shared =
        Mutex::new(Connection { tap, socket: Default::default(), stalled_until: [None; 2], is_closing: false });
    tokio::select! {
        () = forward_frames(Direction::Up, from_peer, to_server, &shared) => {}
        () = forward_frames(Direction::Down, from_server, to_peer, &shared) => {}
    }
}

/// Write errors are ignored: the other direction reads that socket, and may still have to forward its close frame.
async fn forward_frames<T: Tap>(
    direction: Direction,
    mut source: impl Stream<Item = Result<Message>> + Unpin,
    mut sink: impl Sink<Message> + Unpin,
    shared: &Mutex<Connection<'_, T>>,
) {
    let (mut assembler, mut queue) = (RawFrameAssembler::default(), DelayQueue::default());
    let close = 'reading: loop {
        let Some(message) = receive_message(&mut source, &mut sink, &mut queue).await else { break None };
        wait_for_stall_end(direction, &mut sink, shared).await;
        for mut parcel in assembler.push(&message) {
            let verdict = shared.lock().apply_tap(direction, &mut parcel);
            if verdict.cut {
                break 'reading None;
            }
            wait_for_stall_end(direction, &mut sink, shared).await;
            queue.push(parcel, verdict, Instant::now());
        }
        match message {
            Message::Close(_) => break Some(message),
            Message::Ping(_) => _ = sink.feed(message).await,
            _ => {}
        }
    };
    while let Some(deadline) = queue.deadline() {
        sleep_until(deadline).await;
        write_due_frames(&mut sink, &mut queue).await;
        _ = sink.flush().await;
    }
    _ = sink.flush().await;
    if let Some(close) = close {
        _ = sink.send(close).await;
        // The library sends its reply to the close frame during the next read.
        _ = tokio::time::timeout(CLOSE_TIMEOUT, source.next()).await;
        if !std::mem::replace(&mut shared.lock().is_closing, true) {
            sleep(CLOSE_TIMEOUT).await;
        }
    }
}

/// Waits for the next message. Meanwhile it writes due frames, and flushes only when `source` has nothing to read.
async fn receive_message(
    source: &mut (impl Stream<Item = Result<Message>> + Unpin),
    sink: &mut (impl Sink<Message> + Unpin),
    queue: &mut DelayQueue,
) -> Option<Message> {
    loop {
        write_due_frames(sink, queue).await;
        if queue.has_capacity()
            && let Poll::Ready(message) = futures::poll!(source.next())
        {
            return message?.ok();
        }
        _ = sink.flush().await;
        let deadline = queue.deadline();
        tokio::select! {
            message = source.next(), if queue.has_capacity() => return message?.ok(),
            () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {}
        }
    }
}

async fn write_due_frames(sink: &mut (impl Sink<Message> + Unpin), queue: &mut DelayQueue) {
    while let Some(parcel) = queue.pop(Instant::now()) {
        for message in parcel.into_messages() {
            _ = sink.feed(message).await;
        }
    }
}

/// A socket that is not read answers no WebSocket ping either, like a dead network.
async fn wait_for_stall_end<T: Tap>(
    direction: Direction,
    sink: &mut (impl Sink<Message> + Unpin),
    shared: &Mutex<Connection<'_, T>>,
) {
    let stalled_until = shared.lock().stalled_until[direction as usize].take();
    if let Some(deadline) = stalled_until {
        _ = sink.flush().await;
        sleep_until(deadline).await;
    }
}

impl<T: Tap> Connection<'_, T> {
    fn apply_tap(&mut self, direction: Direction, parcel: &mut Parcel) -> Verdict {
        let verdict = self.tap.frame(&mut self.socket, direction, parcel);
        for (deadline, stall) in self.stalled_until.iter_mut().zip(verdict.stall).filter(|(_, stall)| !stall.is_zero())
        {
            *deadline = Some(Instant::now() + stall);
        }
        verdict
    }
}
