//! Raw frames as they are on the wire, valid or not.

use crate::wire::{self, Body, InboundFrame, Kind};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use std::fmt;
use tokio_tungstenite::tungstenite::{Message, Utf8Bytes};

/// The direction of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    /// From a client or worker to the server.
    Up,
    /// From the server.
    Down,
}

impl Direction {
    /// Both, in the order of `direction as usize`.
    pub const BOTH: [Self; 2] = [Self::Up, Self::Down];

    /// The opposite direction.
    #[must_use]
    pub fn reverse(self) -> Self {
        Self::BOTH[1 - self as usize]
    }
}

impl fmt::Display for Direction {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(["up", "down"][*self as usize])
    }
}

/// An envelope together with its audio. A broken peer can send either without the other.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Parcel {
    /// The text message.
    pub text: Option<Utf8Bytes>,
    /// The binary message after it.
    pub audio: Option<Bytes>,
}

impl Parcel {
    /// A frame with no binary message.
    pub fn text(text: impl Into<Utf8Bytes>) -> Self {
        Self { text: Some(text.into()), audio: None }
    }

    /// Parses the envelope.
    pub fn packet(&self) -> InboundFrame<'_> {
        wire::parse(self.text.as_deref().unwrap_or_default(), None)
    }

    pub(super) fn size(&self) -> usize {
        self.text.as_ref().map_or(0, |text| text.len()) + self.audio.as_ref().map_or(0, Bytes::len)
    }

    pub(super) fn into_messages(self) -> impl Iterator<Item = Message> {
        self.text.map(Message::Text).into_iter().chain(self.audio.map(Message::Binary))
    }
}

/// The type of a valid frame.
pub(super) fn get_kind(packet: &InboundFrame<'_>) -> Option<Kind> {
    match &packet.body {
        Body::Data(frame) => Some(frame.kind),
        Body::Control(control) => Some(control.kind()),
        Body::Invalid(_) => None,
    }
}

/// Assembles one socket's messages into parcels. Unlike [`wire::FrameAssembler`], it keeps their bytes unchanged.
#[derive(Debug, Default)]
pub(super) struct RawFrameAssembler {
    envelope: Option<Utf8Bytes>,
}

impl RawFrameAssembler {
    /// Returns the parcels that `message` completes. Text or a close also flushes an envelope whose audio is missing.
    pub fn push(&mut self, message: &Message) -> impl Iterator<Item = Parcel> + use<> {
        let parcels = match message {
            Message::Binary(audio) => [Some(Parcel { text: self.envelope.take(), audio: Some(audio.clone()) }), None],
            Message::Text(text) if text.contains("bin_len") && wire::parse(text, None).bin_len.is_some() => {
                [self.envelope.replace(text.clone()).map(Parcel::text), None]
            }
            Message::Text(text) => [self.envelope.take().map(Parcel::text), Some(Parcel::text(text.clone()))],
            Message::Close(_) => [self.envelope.take().map(Parcel::text), None],
            Message::Ping(_) | Message::Pong(_) | Message::Frame(_) => [None, None],
        };
        parcels.into_iter().flatten()
    }
}
