//! Frames to JSON text. The receiver's fields are spliced around a payload that is never rebuilt.

use super::{Channel, Control, Frame, Kind, Seq, Timestamp, derive_uuid, json};
use base64::Engine;

/// The fields that differ for each receiver of a frame.
#[derive(Clone, Copy, Debug)]
pub struct SessionHeader<'a> {
    /// The receiver's session id, [escaped](json::escape).
    pub session: &'a str,
    /// The frame's sequence number in that session.
    pub seq: Seq,
    /// What the sender acknowledges.
    pub ack: Seq,
}

/// A frame's members, with their strings escaped.
pub(super) struct Parts<'a> {
    pub id: &'a [u8],
    pub ts: Timestamp,
    pub channel: Channel,
    pub kind: Kind,
    pub run_id: Option<&'a [u8]>,
    pub thread_id: Option<&'a [u8]>,
    pub payload: &'a [u8],
}

/// Appends a data frame's text to `out`. With `binary`, returns the audio that must follow as the next message.
pub fn write_frame<'a>(
    out: &mut Vec<u8>,
    header: SessionHeader<'_>,
    frame: &'a Frame<'_>,
    binary: bool,
) -> Option<&'a [u8]> {
    let [run_id, thread_id] = [&frame.run_id, &frame.thread_id].map(|id| id.as_deref().map(json::escape));
    let (id, mime) = (json::escape(&frame.id), frame.audio.as_ref().map(|audio| json::escape(&audio.mime)));
    let parts = Parts {
        id: id.as_bytes(),
        ts: frame.ts,
        channel: frame.channel,
        kind: frame.kind,
        run_id: run_id.as_deref().map(str::as_bytes),
        thread_id: thread_id.as_deref().map(str::as_bytes),
        payload: frame.payload().as_bytes(),
    };
    let audio = mime.as_deref().map(str::as_bytes).zip(frame.audio.as_ref().map(|audio| &*audio.bytes));
    parts.write(out, header, audio, binary)
}

/// Appends a control frame's text to `out`. Its id follows from `seed` and its seq, so a replay repeats it.
pub fn write_control(out: &mut Vec<u8>, header: SessionHeader<'_>, seed: u64, ts: Timestamp, control: &Control) {
    let (mut id, payload) = (uuid::Uuid::encode_buffer(), control.payload());
    let id = derive_uuid(seed, header.seq.0).hyphenated().encode_lower(&mut id).as_bytes();
    let (channel, kind, payload) = (Channel::SYSTEM, control.kind(), payload.as_bytes());
    Parts { id, ts, channel, kind, run_id: None, thread_id: None, payload }.write(out, header, None, false);
}

impl Parts<'_> {
    /// `audio` is a MIME type and the bytes.
    pub fn write<'a>(
        &self,
        out: &mut Vec<u8>,
        header: SessionHeader<'_>,
        audio: Option<(&[u8], &'a [u8])>,
        binary: bool,
    ) -> Option<&'a [u8]> {
        let mut digits = itoa::Buffer::new();
        out.reserve(self.payload.len() + 256);
        push(out, [b"{\"id\":\"", self.id, b"\",\"session\":\"", header.session.as_bytes()]);
        push(out, [b"\",\"seq\":\"", digits.format(header.seq.0).as_bytes()]);
        push(out, [b"\",\"ack\":\"", digits.format(header.ack.0).as_bytes()]);
        push(out, [b"\",\"ts\":\"", digits.format(self.ts.0).as_bytes()]);
        push(
            out,
            [b"\",\"channel\":\"", self.channel.name().as_bytes(), b"\",\"type\":\"", self.kind.name().as_bytes()],
        );
        if let Some(run_id) = self.run_id {
            push(out, [b"\",\"run_id\":\"", run_id]);
        }
        if let Some(thread_id) = self.thread_id {
            push(out, [b"\",\"thread_id\":\"", thread_id]);
        }
        match audio {
            None => push(out, [b"\",\"payload\":", self.payload, b"}"]),
            Some((mime, bytes)) if binary => {
                push(out, [b"\",\"bin_len\":", digits.format(bytes.len()).as_bytes()]);
                push(out, [b",\"bin_mime\":\"", mime, b"\",\"payload\":", self.payload, b"}"]);
                return Some(bytes);
            }
            Some((_, bytes)) => {
                let unclosed = self.payload.strip_suffix(b"}").unwrap_or_default();
                let data = base64::engine::general_purpose::STANDARD.encode(bytes);
                push(out, [b"\",\"payload\":", unclosed, b",\"data\":\"", data.as_bytes(), b"\"}}"]);
            }
        }
        None
    }
}

/// Inlined, so that the copies of constant pieces have a known length.
#[inline(always)]
fn push<const N: usize>(out: &mut Vec<u8>, pieces: [&[u8]; N]) {
    for piece in pieces {
        out.extend_from_slice(piece);
    }
}
