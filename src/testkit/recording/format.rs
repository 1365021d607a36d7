//! The line format of a recording, and its parser.

use crate::testkit::ParseError;
use crate::wire::{Body, ErrorCode, Fault, FrameAssembler, InboundFrame, PeerRole};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use std::time::Duration;

/// A year, which keeps every sum of times far from overflow.
const MAX_AT_MS: f64 = 365.0 * 86_400_000.0;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with `at_ms`, `from` and `frame`")]
pub(super) struct Line<'a> {
    pub at_ms: f64,
    pub from: PeerRole,
    #[serde(borrow)]
    pub frame: &'a RawValue,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub audio: Option<String>,
}

/// One frame of a recording.
#[derive(Clone, Debug)]
pub struct Entry {
    /// Its time since the recording's first frame.
    pub at: Duration,
    /// The side that it came from. A frame from the gateway counts as coming from the opposite side.
    pub from: PeerRole,
    /// The frame, which is valid.
    pub packet: InboundFrame<'static>,
}

/// Reads a recording. A byte-order mark, CRLF and blank lines make no difference.
pub fn read(text: &str) -> Result<Vec<Entry>, ParseError> {
    // Concatenated files may have a byte-order mark at the start of each.
    let lines = text.lines().map(|line| line.trim_start_matches('\u{feff}')).zip(1..);
    let non_blank = lines.filter(|(text, _)| !text.trim().is_empty());
    non_blank.map(|(text, line)| parse_line(text).map_err(|cause| ParseError::new(line, &cause))).collect()
}

fn parse_line(text: &str) -> Result<Entry, String> {
    let line: Line = serde_json::from_str(text)
        .map_err(|error| format!("not a recorded frame: {error}").replace(" at line 1 column ", " at column "))?;
    if !(0.0..=MAX_AT_MS).contains(&line.at_ms) {
        return Err(format!("`at_ms` is {}; expected 0 to {MAX_AT_MS} (one year)", line.at_ms));
    }
    let audio = line.audio.map(|audio| STANDARD.decode(audio)).transpose().map_err(|_| "`audio` is not base64")?;
    let packet = assemble_frame(line.frame.get(), audio.as_deref()).map_err(|fault| fault.message)?;
    Ok(Entry { at: Duration::from_secs_f64(line.at_ms / 1000.0), from: line.from, packet })
}

/// Parses an envelope and its binary message into one valid frame.
pub(super) fn assemble_frame(text: &str, audio: Option<&[u8]>) -> Result<InboundFrame<'static>, Fault> {
    let (mut reader, mut packet) = (FrameAssembler::default(), None);
    reader.push_text(text, None, |read| packet = Some(read.into_owned()));
    let packet = audio.map(|audio| reader.push_binary(audio).into_owned()).or(packet);
    match packet.ok_or_else(|| Fault::new(ErrorCode::BinaryFrameError, "the frame has `bin_len`, but no `audio`"))? {
        InboundFrame { body: Body::Invalid(fault), .. } => Err(*fault),
        packet => Ok(packet),
    }
}
