//! A parser of server-sent events as upstream servers write them.
//!
//! A standard parser would drop two things that matter here: a field named `error`, and a last event with no blank
//! line after it.

use super::error::{ErrorBody, UpstreamError};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, Take};

/// A generated file is one event.
const MAX_EVENT_BYTES: usize = 16 << 20;
/// About a million tokens. It bounds the output of a server that never ends its stream.
const MAX_STREAM_BYTES: u64 = 256 << 20;

pub(super) struct SseReader<R> {
    reader: Take<R>,
    /// The `data` fields of the current event.
    data: Vec<u8>,
}

impl<R: AsyncBufRead + Unpin> SseReader<R> {
    pub fn new(reader: R) -> Self {
        Self { reader: reader.take(MAX_STREAM_BYTES), data: Vec::new() }
    }

    /// Reads one line, and returns the data of the event that it completes, if any. The end of the stream is
    /// [`UpstreamError::Truncated`].
    pub async fn read_line(&mut self) -> Result<Option<Vec<u8>>, UpstreamError> {
        let (mut line, remaining_bytes) = (Vec::new(), MAX_EVENT_BYTES - self.data.len());
        let result = (&mut self.reader).take(remaining_bytes as u64).read_until(b'\n', &mut line).await;
        if line.len() == remaining_bytes {
            return Err(UpstreamError::Malformed("an event of over 16 MiB"));
        }
        if result.is_err() || line.is_empty() {
            return self.take_event().map(Some).ok_or(UpstreamError::Truncated);
        }
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line);
        if let Some(body) = line.strip_prefix(b"error:") {
            return Err(UpstreamError::Reported(ErrorBody::new(body)));
        }
        self.data.extend_from_slice(line.strip_prefix(b"data:").unwrap_or_default());
        Ok(if line.trim_ascii().is_empty() { self.take_event() } else { None })
    }

    fn take_event(&mut self) -> Option<Vec<u8>> {
        Some(std::mem::take(&mut self.data)).filter(|data| !data.trim_ascii().is_empty())
    }
}
