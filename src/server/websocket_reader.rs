//! Reads WebSocket messages, and releases the memory of a large one.
//!
//! tungstenite's read buffer only grows, and it does not report its size. So the frame headers are followed here, and
//! its state is replaced when it holds no bytes.

use super::socket_adapter::SocketAdapter;
use std::io::{self, Cursor, Read, Write};
use tokio_tungstenite::tungstenite::protocol::frame::FrameHeader;
use tokio_tungstenite::tungstenite::protocol::frame::coding::OpCode;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig, WebSocketContext};
use tokio_tungstenite::tungstenite::{Error, Message};

/// RFC 6455, section 5.2.
const MAX_HEADER_BYTES: usize = 14;
/// A buffer of up to this many times its initial size is reused for the next message.
const RETAINED_BUFFER_FACTOR: usize = 64;

pub(super) struct WebSocketReader {
    protocol: WebSocketContext,
    stream: TrackedStream,
}

struct TrackedStream {
    adapter: SocketAdapter,
    tracker: FrameTracker,
}

/// The position in the frames that have been read.
#[derive(Default)]
struct FrameTracker {
    header: [u8; MAX_HEADER_BYTES],
    header_len: u8,
    is_fragmented: bool,
    remaining_payload_bytes: u32,
    message_bytes: u32,
    max_message_bytes: u32,
}

impl WebSocketReader {
    pub fn new(adapter: SocketAdapter, config: WebSocketConfig) -> Self {
        let stream = TrackedStream { adapter, tracker: FrameTracker::default() };
        Self { protocol: WebSocketContext::new(Role::Server, Some(config)), stream }
    }

    pub fn adapter_mut(&mut self) -> &mut SocketAdapter {
        &mut self.stream.adapter
    }

    pub fn into_adapter(self) -> SocketAdapter {
        self.stream.adapter
    }

    pub fn read_message(&mut self) -> Result<Message, Error> {
        self.protocol.read(&mut self.stream)
    }

    /// The size to which the buffer has grown.
    pub fn buffer_size(&self) -> usize {
        self.stream.tracker.max_message_bytes as usize
    }

    /// Like [`release_buffer`](Self::release_buffer), but only if the buffer is too large to reuse.
    pub fn release_large_buffer(&mut self) -> bool {
        self.release_buffer_above(RETAINED_BUFFER_FACTOR)
    }

    /// Releases an empty buffer that has grown, and returns whether it did. The last read must have returned
    /// `WouldBlock`, so that no whole message remains.
    pub fn release_buffer(&mut self) -> bool {
        self.release_buffer_above(1)
    }

    fn release_buffer_above(&mut self, factor: usize) -> bool {
        let config = self.protocol.get_config();
        if self.buffer_size() <= factor * config.read_buffer_size || !self.stream.tracker.is_between_messages() {
            return false;
        }
        self.protocol = WebSocketContext::new(Role::Server, Some(*config));
        self.stream.tracker = FrameTracker::default();
        true
    }
}

impl FrameTracker {
    fn is_between_messages(&self) -> bool {
        self.header_len == 0 && self.remaining_payload_bytes == 0 && !self.is_fragmented
    }

    fn advance(&mut self, mut bytes: &[u8]) {
        loop {
            let payload_len = bytes.len().min(self.remaining_payload_bytes as usize);
            self.remaining_payload_bytes -= payload_len as u32;
            bytes = &bytes[payload_len..];
            if bytes.is_empty() {
                return;
            }
            let known_len = usize::from(self.header_len);
            let total_len = MAX_HEADER_BYTES.min(known_len + bytes.len());
            self.header[known_len..total_len].copy_from_slice(&bytes[..total_len - known_len]);
            let mut cursor = Cursor::new(&self.header[..total_len]);
            // After an invalid header, tungstenite fails the connection.
            let Ok(Some((header, length))) = FrameHeader::parse(&mut cursor) else {
                self.header_len = total_len as u8;
                return;
            };
            bytes = &bytes[cursor.position() as usize - known_len..];
            self.start_frame(&header, u32::try_from(length).unwrap_or(u32::MAX));
        }
    }

    fn start_frame(&mut self, header: &FrameHeader, length: u32) {
        (self.header_len, self.remaining_payload_bytes) = (0, length);
        let size = if self.is_fragmented { self.message_bytes.saturating_add(length) } else { length };
        self.max_message_bytes = self.max_message_bytes.max(size);
        if matches!(header.opcode, OpCode::Data(_)) {
            (self.message_bytes, self.is_fragmented) = (size, !header.is_final);
        }
    }
}

impl Read for TrackedStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.adapter.read(buffer).inspect(|count| self.tracker.advance(&buffer[..*count]))
    }
}

impl Write for TrackedStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.adapter.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.adapter.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tokio_tungstenite::tungstenite::protocol::frame::Frame;
    use tokio_tungstenite::tungstenite::protocol::frame::coding::Data;

    #[test]
    fn message_boundaries_are_found_for_any_read_size() {
        let data = |size, kind, is_final| Frame::message(vec![0x81; size], OpCode::Data(kind), is_final);
        let messages = [
            vec![data(0, Data::Text, true)],
            vec![data(300, Data::Binary, false), Frame::ping(vec![1]), data(70_000, Data::Continue, true)],
            vec![data(5, Data::Binary, true)],
        ];
        let (mut bytes, mut boundaries) = (Vec::new(), Vec::new());
        for frames in messages {
            for mut frame in frames {
                frame.header_mut().mask = Some([1, 2, 3, 4]);
                frame.format(&mut bytes).unwrap();
            }
            boundaries.push(bytes.len());
        }
        for read_size in [1, 2, 3, 7, 192, bytes.len()] {
            let (mut tracker, mut position) = (FrameTracker::default(), 0);
            for chunk in bytes.chunks(read_size) {
                tracker.advance(chunk);
                position += chunk.len();
                assert_eq!(tracker.is_between_messages(), boundaries.contains(&position), "{read_size} {position}");
            }
            assert_eq!(tracker.max_message_bytes, 70_300);
        }
    }
}
