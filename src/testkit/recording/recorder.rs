//! Records the frames that cross a proxy.

use super::format::{Line, assemble_frame};
use super::redactor::Redactor;
use crate::testkit::proxy::{Tap, Verdict};
use crate::testkit::{Direction, Parcel};
use crate::wire::PeerRole;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use parking_lot::Mutex;
use serde_json::value::RawValue;
use std::collections::HashMap;
use std::io::{self, Write};
use std::time::Instant;
use tokio_util::sync::CancellationToken;

/// The size limit of a recording, which is read into memory at once.
const MAX_BYTES: usize = 1 << 30;

/// A proxy's tap that writes each valid frame as a line, and forwards it unchanged.
///
/// It never sees a URL or a header. A JWT in a frame, or split across the frames of a message or tool call, is
/// replaced by `[token]`. So a line may be buffered until the next such frame, [`finish`](Self::finish) or drop.
pub struct Recorder<W: Write> {
    writer: Mutex<RecordingWriter<W>>,
    failed: CancellationToken,
}

/// The fields of a line other than its frame: `at_ms`, `from` and `audio`.
type LineMetadata = (f64, PeerRole, Option<String>);

struct RecordingWriter<W: Write> {
    out: W,
    redactor: Redactor<LineMetadata>,
    started: Option<Instant>,
    /// The direction of each session's first frame, which is the client side's.
    /// A client opens its own; the gateway opens a worker's.
    client_directions: HashMap<String, Direction>,
    frames: u64,
    bytes: usize,
    error: Option<io::Error>,
}

impl<W: Write> Recorder<W> {
    /// Frames wait for each write, so `out` should be a file or memory.
    pub fn new(out: W) -> Self {
        let writer = RecordingWriter {
            out,
            redactor: Redactor::new(),
            started: None,
            client_directions: HashMap::new(),
            frames: 0,
            bytes: 0,
            error: None,
        };
        Self { writer: Mutex::new(writer), failed: CancellationToken::new() }
    }

    /// How many frames have been written.
    pub fn frame_count(&self) -> u64 {
        self.writer.lock().frames
    }

    /// Waits for a write to fail, or the recording to reach 1 GiB. Nothing is written after that.
    pub async fn wait_for_failure(&self) {
        self.failed.cancelled().await;
    }

    /// Writes the buffered lines. Returns the error of any write that has failed.
    pub fn finish(&self) -> io::Result<()> {
        let mut writer = self.writer.lock();
        writer.write_ready(true);
        writer.error.as_ref().map_or(Ok(()), |error| Err(io::Error::new(error.kind(), error.to_string())))
    }
}

impl<W: Write + Send + 'static> Tap for Recorder<W> {
    type Socket = ();

    fn frame(&self, (): &mut (), direction: Direction, parcel: &mut Parcel) -> Verdict {
        let (text, audio) = (parcel.text.as_deref().unwrap_or_default(), parcel.audio.as_deref());
        let Ok(packet) = assemble_frame(text, audio) else { return Verdict::default() };
        let writer = &mut *self.writer.lock();
        if writer.error.is_none() {
            let client_direction = *writer.client_directions.entry(packet.session.to_string()).or_insert(direction);
            let from = if direction == client_direction { PeerRole::Client } else { PeerRole::Agent };
            let at_ms = writer.started.get_or_insert_with(Instant::now).elapsed().as_micros() as f64 / 1000.0;
            let metadata = (at_ms, from, audio.map(|audio| STANDARD.encode(audio)));
            writer.redactor.push(text, &packet, direction, parcel.size(), metadata);
            if !writer.write_ready(false) {
                self.failed.cancel();
            }
        }
        Verdict::default()
    }
}

impl<W: Write> RecordingWriter<W> {
    /// Returns false if a write has failed, now or before.
    fn write_ready(&mut self, is_final: bool) -> bool {
        while self.error.is_none()
            && let Some((text, metadata)) = self.redactor.pop(is_final)
        {
            self.error = self.write(&text, metadata).err();
        }
        self.error.is_none()
    }

    fn write(&mut self, text: &str, (at_ms, from, audio): LineMetadata) -> io::Result<()> {
        // In valid JSON a line break can only be white space.
        let frame = RawValue::from_string(text.replace(['\r', '\n'], " "))?;
        let mut line = serde_json::to_vec(&Line { at_ms, from, frame: &frame, audio })?;
        line.push(b'\n');
        self.bytes += line.len();
        if self.bytes > MAX_BYTES {
            return Err(io::Error::other("the recording has reached its limit of 1 GiB"));
        }
        self.out.write_all(&line).inspect(|()| self.frames += 1)
    }
}

impl<W: Write> Drop for RecordingWriter<W> {
    fn drop(&mut self) {
        self.write_ready(true);
    }
}
