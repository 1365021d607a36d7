//! Joins an audio envelope to the binary message that follows it.

use super::{Body, Channels, ErrorCode, Fault, Frame, InboundFrame, parse};

/// Assembles one socket's messages into complete frames.
#[derive(Debug, Default)]
pub struct FrameAssembler {
    envelope: Option<Box<InboundFrame<'static>>>,
}

impl FrameAssembler {
    /// The size of the envelope that awaits its audio.
    pub fn buffered_bytes(&self) -> usize {
        match self.envelope.as_ref().map(|envelope| &envelope.body) {
            Some(Body::Data(frame)) => frame.payload().len() + frame.audio.as_ref().map_or(0, |audio| audio.mime.len()),
            _ => 0,
        }
    }

    /// Handles a text message. Calls `on_frame` for an earlier envelope whose audio is missing, and then for this
    /// frame, unless it awaits audio itself.
    pub fn push_text(&mut self, text: &str, channels: Option<&Channels>, mut on_frame: impl FnMut(InboundFrame<'_>)) {
        if let Some(mut envelope) = self.envelope.take() {
            envelope.reject(Fault::new(
                ErrorCode::BinaryFrameError,
                "expected the binary message of `bin_len`, but received text",
            ));
            on_frame(*envelope);
        }
        let inbound = parse(text, channels);
        match inbound.bin_len {
            Some(_) => self.envelope = Some(Box::new(inbound.into_owned())),
            None => on_frame(inbound),
        }
    }

    /// Handles a binary message, and returns the frame that it completes.
    pub fn push_binary<'a>(&mut self, bytes: &'a [u8]) -> InboundFrame<'a> {
        let Some(envelope) = self.envelope.take() else {
            return InboundFrame::malformed(Fault::new(
                ErrorCode::BinaryFrameError,
                "a binary message has no preceding envelope with `bin_len`",
            ));
        };
        let mut inbound: InboundFrame<'a> = *envelope;
        let announced = inbound.bin_len.take().unwrap_or_default();
        if announced != bytes.len() {
            let message = format!("`bin_len` is {announced}, but the binary message has {} bytes", bytes.len());
            inbound.reject(Fault::new(ErrorCode::BinaryFrameError, message));
        }
        inbound.size = bytes.len();
        if let Body::Data(Frame { audio: Some(audio), .. }) = &mut inbound.body {
            audio.bytes = bytes.into();
        }
        inbound
    }
}
