//! The items of a journal group. Each takes one position.
//!
//! In format 2 an item is a length-delimited protobuf message, so a new field or kind of item needs no new version:
//!
//! ```text
//! message Item { bytes key = 1; oneof body { bytes batch = 2; IndexEntry index_entry = 3; uint64 skip_to = 4; } }
//! message IndexEntry { bytes lookup_key = 1; uint64 expires_at = 2; }
//! ```

use crate::store::contract::Position;
use crate::store::error::StoreError;
use crate::store::key::Key;
use crate::wire::Timestamp;
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint, encoded_len_varint};
use serde::Deserialize;
use std::collections::HashMap;

/// Maps a lookup key to its conversation and its expiry.
pub(super) type IndexEntries = HashMap<Key, (Key, Timestamp)>;

#[derive(Debug, PartialEq)]
pub(super) enum Item {
    Batch(Key, Vec<u8>),
    IndexEntry {
        lookup_key: Key,
        key: Key,
        expires_at: Timestamp,
    },
    /// The position of the next item. After a power cut the archive can be ahead of the journal.
    SkipTo(Position),
}

#[derive(Message)]
struct ItemMessage {
    #[prost(bytes = "vec", tag = "1")]
    key: Vec<u8>,
    #[prost(oneof = "Body", tags = "2, 3, 4")]
    body: Option<Body>,
}

#[derive(prost::Oneof)]
enum Body {
    #[prost(bytes = "vec", tag = "2")]
    Batch(Vec<u8>),
    #[prost(message, tag = "3")]
    IndexEntry(IndexEntryMessage),
    #[prost(uint64, tag = "4")]
    SkipTo(u64),
}

#[derive(Message)]
struct IndexEntryMessage {
    #[prost(bytes = "vec", tag = "1")]
    lookup_key: Vec<u8>,
    #[prost(uint64, tag = "2")]
    expires_at: u64,
}

/// An item of format 1, as postcard. The order of its variants is part of that format.
#[derive(Deserialize)]
enum ItemV1<'a> {
    Batch([u8; 16], &'a [u8]),
    IndexEntry([u8; 16], [u8; 16], u64),
    SkipTo(u64),
}

/// Encodes field by field, since building an [`ItemMessage`] would copy `batch` on a frame's path.
pub(super) fn encode_batch(key: Key, batch: &[u8], output: &mut Vec<u8>) {
    let fields = [(1, key.0.as_slice()), (2, batch)];
    let length: usize = fields.iter().map(|(_, bytes)| 1 + encoded_len_varint(bytes.len() as u64) + bytes.len()).sum();
    encode_varint(length as u64, output);
    for (tag, bytes) in fields {
        encode_key(tag, WireType::LengthDelimited, output);
        encode_varint(bytes.len() as u64, output);
        output.extend_from_slice(bytes);
    }
}

pub(super) fn encode_index_entry(lookup_key: Key, key: Key, expires_at: Timestamp, output: &mut Vec<u8>) {
    let entry = IndexEntryMessage { lookup_key: lookup_key.0.into(), expires_at: expires_at.0 };
    output.extend(
        ItemMessage { key: key.0.into(), body: Some(Body::IndexEntry(entry)) }.encode_length_delimited_to_vec(),
    );
}

pub(super) fn encode_skip(next: Position, output: &mut Vec<u8>) {
    output.extend(ItemMessage { key: Vec::new(), body: Some(Body::SkipTo(next.0)) }.encode_length_delimited_to_vec());
}

/// Decodes the first item of `input`, which is in format `version`, and advances `input` past it.
pub(super) fn decode_item(version: u32, input: &mut &[u8]) -> Result<Item, StoreError> {
    if version == 1 {
        return decode_item_v1(input);
    }
    let message = ItemMessage::decode_length_delimited(input).map_err(undecodable)?;
    let parse_key = |bytes: &[u8]| bytes.try_into().map(Key).map_err(undecodable);
    match message.body {
        Some(Body::Batch(batch)) => Ok(Item::Batch(parse_key(&message.key)?, batch)),
        Some(Body::IndexEntry(entry)) => Ok(Item::IndexEntry {
            lookup_key: parse_key(&entry.lookup_key)?,
            key: parse_key(&message.key)?,
            expires_at: Timestamp(entry.expires_at),
        }),
        Some(Body::SkipTo(next)) => Ok(Item::SkipTo(Position(next))),
        // Skipping it would lose data when its segment is deleted.
        None => Err(StoreError::InvalidConfig("the journal has an item that only a newer gateway can read".into())),
    }
}

fn decode_item_v1(input: &mut &[u8]) -> Result<Item, StoreError> {
    let item;
    (item, *input) = postcard::take_from_bytes(input).map_err(undecodable)?;
    Ok(match item {
        ItemV1::Batch(key, batch) => Item::Batch(Key(key), batch.to_vec()),
        ItemV1::IndexEntry(lookup_key, key, expires_at) => {
            Item::IndexEntry { lookup_key: Key(lookup_key), key: Key(key), expires_at: Timestamp(expires_at) }
        }
        ItemV1::SkipTo(next) => Item::SkipTo(Position(next)),
    })
}

fn undecodable(error: impl std::fmt::Display) -> StoreError {
    StoreError::Corrupt(format!("a journal item does not decode: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_match_their_golden_bytes() {
        let (key, lookup_key, mut bytes) = (Key([7; 16]), Key([9; 16]), Vec::new());
        encode_batch(key, b"hi", &mut bytes);
        encode_index_entry(lookup_key, key, Timestamp(5), &mut bytes);
        encode_skip(Position(300), &mut bytes);
        let expected: [&[u8]; 7] = [
            b"\x16\x0a\x10",
            &key.0,
            b"\x12\x02hi\x28\x0a\x10",
            &key.0,
            b"\x1a\x14\x0a\x10",
            &lookup_key.0,
            b"\x10\x05\x03\x20\xac\x02",
        ];
        assert_eq!(bytes, expected.concat());
        let entry = Item::IndexEntry { lookup_key, key, expires_at: Timestamp(5) };
        let mut input = bytes.as_slice();
        for item in [Item::Batch(key, b"hi".into()), entry, Item::SkipTo(Position(300))] {
            assert_eq!(decode_item(2, &mut input).unwrap(), item);
        }
    }

    #[test]
    fn an_unknown_field_is_ignored_and_an_unknown_item_is_refused() {
        assert_eq!(decode_item(2, &mut &b"\x04\x20\x01\x78\x01"[..]).unwrap(), Item::SkipTo(Position(1)));
        assert!(matches!(decode_item(2, &mut &b"\x02\x78\x01"[..]), Err(StoreError::InvalidConfig(_))));
    }
}
