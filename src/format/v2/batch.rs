//! A batch: a header field, then one field for each command.

use super::codec::{Field, Message, Oneof, decode_bytes};
use super::command::Command;
use super::macros::message;
use super::version::{STATE_MACHINE_VERSION, check_version};
use crate::format::DecodeError;
use crate::wire::Timestamp;
use prost::encoding::WireType;

const HEADER_TAG: u32 = 1;
const HEADER_KEY: u8 = (HEADER_TAG as u8) << 3 | WireType::LengthDelimited as u8;
const INITIAL_CAPACITY: usize = 512;

message! {
    struct BatchHeader {
        1 => version: u32,
        2 => origin: u32,
        3 => at: Timestamp,
    }
}

/// The commands that one node appended in one atomic write. Iteration skips unknown commands.
#[derive(Clone, Copy, Debug)]
pub struct Batch<'a> {
    /// The state-machine version whose rules apply.
    pub version: u32,
    /// Lets a node recognise its own batches.
    pub origin: u32,
    /// That node's time.
    pub at: Timestamp,
    commands: &'a [u8],
}

impl<'a> Batch<'a> {
    /// Decodes a batch's header. It fails if the batch requires a newer state machine.
    #[inline]
    pub fn open(bytes: &'a [u8]) -> Result<Self, DecodeError> {
        let mut commands = bytes.strip_prefix(&[HEADER_KEY]).ok_or(DecodeError::Malformed("a batch has no header"))?;
        let header = decode_bytes(&mut commands)?;
        check_version(header)?;
        let BatchHeader { version, origin, at } = BatchHeader::decode_body(header)?;
        Ok(Self { version, origin, at, commands })
    }

    /// Appends `command` to the batch in `bytes`, after a header if `bytes` is empty.
    pub fn push(bytes: &mut Vec<u8>, origin: u32, now: Timestamp, command: &Command<'_>) {
        if bytes.is_empty() {
            bytes.reserve(INITIAL_CAPACITY);
            BatchHeader { version: STATE_MACHINE_VERSION, origin, at: now }.encode_field(HEADER_TAG, bytes);
        }
        command.encode_body(bytes);
    }
}

impl<'a> Iterator for Batch<'a> {
    type Item = Result<Command<'a>, DecodeError>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        while !self.commands.is_empty() {
            match Command::read_variant(&mut self.commands) {
                Ok(Some(command)) => return Some(Ok(command)),
                Ok(None) => {}
                Err(error) => {
                    self.commands = &[];
                    return Some(Err(error));
                }
            }
        }
        None
    }
}
