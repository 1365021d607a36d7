//! The stream under a socket's tungstenite instance, which only reads: frames are written directly from the queue.
//!
//! It returns `WouldBlock` and wakes the queue, so tungstenite is called synchronously, with no waker for each message.

use crate::relay::OutboundQueue;
use bytes::{Buf, Bytes};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use std::io;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use tokio::io::{AsyncRead, ReadBuf};
use tokio::net::TcpStream;
use tokio_util::either::Either;

/// tungstenite's own buffer is small, since it lasts as long as the socket. Each read uses this much stack instead.
const READ_AHEAD_BYTES: usize = 32 << 10;

/// A plain TCP connection is unwrapped from the HTTP server's layers, which every frame would otherwise pass through.
pub(super) type Stream = Either<TcpStream, TokioIo<Upgraded>>;

pub(super) struct SocketAdapter {
    stream: Stream,
    queue: Arc<OutboundQueue>,
    read_ahead: Bytes,
    bytes_read: usize,
}

impl SocketAdapter {
    pub fn new(stream: Upgraded, queue: Arc<OutboundQueue>) -> Self {
        let (stream, read_ahead) = match stream.downcast::<TokioIo<TcpStream>>() {
            Ok(plain) => (Stream::Left(plain.io.into_inner()), Bytes::copy_from_slice(&plain.read_buf)),
            Err(other) => (Stream::Right(TokioIo::new(other)), Bytes::new()),
        };
        Self { stream, queue, read_ahead, bytes_read: 0 }
    }

    pub fn stream_mut(&mut self) -> &mut Stream {
        &mut self.stream
    }

    pub fn into_stream(self) -> Stream {
        self.stream
    }

    /// Returns how many bytes have been read since the last call, including those of an incomplete message.
    pub fn take_bytes_read(&mut self) -> usize {
        std::mem::take(&mut self.bytes_read)
    }

    fn read_stream(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (waker, mut scratch) = (Waker::from(self.queue.clone()), [MaybeUninit::uninit(); READ_AHEAD_BYTES]);
        let mut scratch = ReadBuf::uninit(&mut scratch);
        match Pin::new(&mut self.stream).poll_read(&mut Context::from_waker(&waker), &mut scratch) {
            Poll::Ready(result) => result?,
            Poll::Pending => return Err(io::ErrorKind::WouldBlock.into()),
        }
        let (head, rest) = scratch.filled().split_at(scratch.filled().len().min(buffer.len()));
        buffer[..head.len()].copy_from_slice(head);
        self.read_ahead = Bytes::copy_from_slice(rest);
        self.bytes_read += scratch.filled().len();
        Ok(head.len())
    }
}

impl io::Read for SocketAdapter {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.read_ahead.is_empty() {
            return self.read_stream(buffer);
        }
        let count = self.read_ahead.len().min(buffer.len());
        self.read_ahead.copy_to_slice(&mut buffer[..count]);
        if self.read_ahead.is_empty() {
            self.read_ahead = Bytes::new();
        }
        Ok(count)
    }
}

/// tungstenite writes only whole pongs, which are queued between frames. Some are dropped for a peer that pings and
/// never reads.
impl io::Write for SocketAdapter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.queue.has_control_capacity() {
            self.queue.push_raw(bytes.to_vec());
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
