//! The tags of the wire types that commands and sent logs contain. They do not depend on declaration order.

use super::codec::{Value, decode_bytes, decode_varint, delimited_len, encode_bytes, encode_varint};
use super::macros::{impl_message, impl_oneof};
use super::scalars::{impl_bytes, impl_varint};
use crate::format::DecodeError;
use crate::wire::{
    Channel, Control, Credit, EncodedFrame, ExtensionSet, Fault, FrameTypeSet, Hello, History, Kind, PeerRole,
};
use prost::encoding::{WireType, encoded_len_varint};

impl_varint! {
    Kind: |kind| kind as u64, |number| u8::try_from(number).ok().and_then(Kind::from_code);
    PeerRole: |role| encode_role(role), |number| decode_role(number);
    FrameTypeSet: |set| u64::from(set.bits()), |number| u32::try_from(number).ok().map(FrameTypeSet::from_bits);
    ExtensionSet: |set| u64::from(set.bits()), |number| u32::try_from(number).ok().map(ExtensionSet::from_bits);
}

fn encode_role(role: PeerRole) -> u64 {
    match role {
        PeerRole::Client => 1,
        PeerRole::Agent => 2,
    }
}

fn decode_role(number: u64) -> Option<PeerRole> {
    match number {
        1 => Some(PeerRole::Client),
        2 => Some(PeerRole::Agent),
        _ => None,
    }
}

impl_bytes! {
    EncodedFrame<'a>: |frame| frame.as_bytes(), |bytes| decode_frame(bytes);
    // By name, because a custom channel's handle differs between processes.
    Channel: |channel| channel.name().as_bytes(), |bytes| decode_channel(bytes);
}

#[inline]
fn decode_frame(bytes: &[u8]) -> Result<EncodedFrame<'_>, DecodeError> {
    EncodedFrame::from_bytes(bytes).ok_or(DecodeError::Malformed("an encoded frame is invalid"))
}

fn decode_channel(name: &[u8]) -> Result<Channel, DecodeError> {
    str::from_utf8(name).ok().and_then(Channel::intern).ok_or(DecodeError::Malformed("a channel name is invalid"))
}

impl_message!(Credit { 1 => frames, 2 => bytes });

impl_message!(Fault { 1 => code, 2 => message, 3 => related_id, 4 => oldest_seq });

impl_message! {
    Hello {
        1 => compatible, 2 => accepts, 3 => binary_frames, 4 => credit, 5 => last_rx, 6 => capabilities,
        7 => extensions,
    }
}

impl_oneof! {
    Control {
        1 => Hello(1 => hello),
        2 => Ping(1 => payload),
        3 => Pong(1 => payload),
        4 => Error(1 => fault),
        5 => Replay(1 => from, 2 => to),
        6 => Grant(1 => channel, 2 => credit),
        7 => Pause(1 => channel),
        8 => Resume(1 => channel),
        9 => HistoryEnd,
    }
}

impl_oneof! {
    History {
        1 => Compact,
        2 => After(1 => message_id),
        3 => None,
        4 => All,
    }
}
