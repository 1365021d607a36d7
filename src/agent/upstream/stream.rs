//! The events of a response, with stall detection.

use super::error::UpstreamError;
use super::sse::SseReader;
use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use std::io;
use std::time::Duration;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::io::StreamReader;

/// Keep-alives extend the wait to this many stall timeouts, and no further: a proxy can send them for a dead server.
const MAX_KEEP_ALIVE_TIMEOUTS: u32 = 5;
/// How long a server has to close its stream after it has marked the response complete.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct EventStream {
    reader: SseReader<StreamReader<BoxStream<'static, io::Result<Bytes>>, Bytes>>,
    stall_timeout: Duration,
    last_progress_at: Instant,
    is_complete: bool,
}

impl EventStream {
    pub(super) fn new(response: reqwest::Response, stall_timeout: Duration) -> Self {
        let body = response.bytes_stream().map_err(|error| io::Error::other(error.without_url())).boxed();
        let reader = SseReader::new(StreamReader::new(body));
        Self { reader, stall_timeout, last_progress_at: Instant::now(), is_complete: false }
    }

    /// Returns the next event's data, or `None` at the end of a complete response. The end of an incomplete one is
    /// [`UpstreamError::Truncated`].
    pub async fn next_event(&mut self) -> Result<Option<Vec<u8>>, UpstreamError> {
        loop {
            let line = timeout_at(self.compute_deadline(), self.reader.read_line()).await;
            match line.unwrap_or(Err(UpstreamError::Stalled(self.stall_timeout))) {
                Ok(None) => {}
                Err(UpstreamError::Stalled(_) | UpstreamError::Truncated) if self.is_complete => return Ok(None),
                result => return result,
            }
        }
    }

    /// Records that the last event was not a keep-alive. `is_complete` is whether the server has marked the response
    /// complete, after which it does not matter how the stream ends.
    pub fn record_progress(&mut self, is_complete: bool) {
        (self.last_progress_at, self.is_complete) = (Instant::now(), is_complete);
    }

    /// Reads the rest of a complete response in the background, so that its connection can be reused.
    pub fn release_connection(mut self) {
        let read_to_end = async move { while self.reader.read_line().await.is_ok() {} };
        tokio::spawn(timeout(CLOSE_TIMEOUT, read_to_end));
    }

    fn compute_deadline(&self) -> Instant {
        if self.is_complete {
            return self.last_progress_at + CLOSE_TIMEOUT;
        }
        (Instant::now() + self.stall_timeout).min(self.last_progress_at + self.stall_timeout * MAX_KEEP_ALIVE_TIMEOUTS)
    }
}
