//! Zero-copy encoding of tagged fields, on prost's primitives. prost's own messages cannot borrow their input.
//!
//! Fields are written in ascending tag order, so decoding is one pass with no dispatch loop.

use crate::format::DecodeError;
use prost::encoding::{self, DecodeContext, WireType};
use std::collections::VecDeque;

/// A type that is encoded as one value.
pub(crate) trait Value<'a>: Sized {
    const WIRE_TYPE: WireType;

    /// The encoded size, including any length prefix.
    fn value_len(&self) -> usize;
    fn encode_value(&self, output: &mut Vec<u8>);
    fn decode_value(input: &mut &'a [u8]) -> Result<Self, DecodeError>;

    /// Whether the field can be omitted, because it equals [`default_value`](Self::default_value).
    #[inline]
    fn is_default(&self) -> bool {
        false
    }

    /// The value of an absent field.
    fn default_value() -> Result<Self, DecodeError> {
        Err(DecodeError::Malformed("a required field is missing"))
    }
}

/// A type that is encoded as a sequence of fields.
pub(crate) trait Message<'a>: Sized {
    fn body_len(&self) -> usize;
    fn encode_body(&self, output: &mut Vec<u8>);
    fn decode_body(body: &'a [u8]) -> Result<Self, DecodeError>;

    #[cfg(test)]
    fn encode_to_vec(&self) -> Vec<u8> {
        let mut output = Vec::with_capacity(self.body_len());
        self.encode_body(&mut output);
        output
    }
}

/// An enum. It is a message with one field, whose tag selects the variant.
pub(crate) trait Oneof<'a>: Sized {
    /// The variant's tag, and the encoded size of its fields.
    fn header(&self) -> (u32, usize);

    /// Returns `None` if no variant has this `tag`.
    fn decode_variant(tag: u32, body: &'a [u8]) -> Result<Option<Self>, DecodeError>;

    /// Consumes one field of `input`. Returns `None` if it is not a known variant.
    #[inline]
    fn read_variant(input: &mut &'a [u8]) -> Result<Option<Self>, DecodeError> {
        match decode_key(input)? {
            (tag, WireType::LengthDelimited) => Self::decode_variant(tag, decode_bytes(input)?),
            (tag, wire_type) => skip_value(tag, wire_type, input).map(|()| None),
        }
    }
}

/// A field of a message: one value, an optional value, or repeated values.
pub(crate) trait Field<'a>: Sized {
    fn field_len(&self, tag: u32) -> usize;
    fn encode_field(&self, tag: u32, output: &mut Vec<u8>);
    fn decode_field(reader: &mut FieldReader<'a>, tag: u32) -> Result<Self, DecodeError>;
}

/// Reads a message's fields in ascending tag order, and skips those that are not requested.
pub(crate) struct FieldReader<'a>(&'a [u8]);

impl<'a> FieldReader<'a> {
    #[inline]
    pub fn new(body: &'a [u8]) -> Self {
        Self(body)
    }

    /// The next value with this `tag`, if there is one.
    #[inline(always)]
    pub fn read_value<T: Value<'a>>(&mut self, tag: u32) -> Result<Option<T>, DecodeError> {
        // A tag below 16 has a one-byte key.
        self.0 = match self.0.split_first() {
            None => return Ok(None),
            Some((&key, rest)) if tag < 16 && u32::from(key) == tag << 3 | T::WIRE_TYPE as u32 => rest,
            Some((&key, _)) if tag < 16 && u32::from(key >> 3) > tag => return Ok(None),
            Some(_) => match seek_field(self.0, tag, T::WIRE_TYPE)? {
                (rest, true) => rest,
                (rest, false) => {
                    self.0 = rest;
                    return Ok(None);
                }
            },
        };
        T::decode_value(&mut self.0).map(Some)
    }
}

/// Skips the fields before `tag`. Returns the remaining input, and whether it starts with that field's value.
#[inline(never)]
fn seek_field(mut input: &[u8], tag: u32, expected: WireType) -> Result<(&[u8], bool), DecodeError> {
    while !input.is_empty() {
        let mut rest = input;
        let (next_tag, wire_type) = decode_key(&mut rest)?;
        if next_tag > tag {
            break;
        }
        if next_tag == tag {
            let mismatch = DecodeError::Malformed("a field has the wrong wire type");
            return if wire_type == expected { Ok((rest, true)) } else { Err(mismatch) };
        }
        skip_value(next_tag, wire_type, &mut rest)?;
        input = rest;
    }
    Ok((input, false))
}

#[inline]
fn decode_key(input: &mut &[u8]) -> Result<(u32, WireType), DecodeError> {
    encoding::decode_key(input).map_err(|_| DecodeError::Malformed("a field key is invalid"))
}

fn skip_value(tag: u32, wire_type: WireType, input: &mut &[u8]) -> Result<(), DecodeError> {
    encoding::skip_field(wire_type, tag, input, DecodeContext::default())
        .map_err(|_| DecodeError::Malformed("an unknown field is truncated"))
}

/// Keys and most values are one byte, and prost's loop is not inlined for them.
#[inline(always)]
pub(crate) fn encode_varint(value: u64, output: &mut Vec<u8>) {
    if value < 0x80 { output.push(value as u8) } else { encoding::encode_varint(value, output) }
}

#[inline(always)]
pub(crate) fn decode_varint(input: &mut &[u8]) -> Result<u64, DecodeError> {
    encoding::decode_varint(input).map_err(|_| DecodeError::Malformed("a varint is invalid"))
}

/// The encoded size of `len` bytes with their length prefix.
#[inline]
pub(crate) fn delimited_len(len: usize) -> usize {
    encoding::encoded_len_varint(len as u64) + len
}

#[inline]
pub(crate) fn encode_bytes(bytes: &[u8], output: &mut Vec<u8>) {
    encode_varint(bytes.len() as u64, output);
    output.extend_from_slice(bytes);
}

#[inline(always)]
pub(crate) fn decode_bytes<'a>(input: &mut &'a [u8]) -> Result<&'a [u8], DecodeError> {
    let len = usize::try_from(decode_varint(input)?).unwrap_or(usize::MAX);
    input.split_off(..len).ok_or(DecodeError::Malformed("a length-delimited field is truncated"))
}

#[inline]
fn tagged_len<'a>(value: &impl Value<'a>, tag: u32) -> usize {
    encoding::key_len(tag) + value.value_len()
}

#[inline]
fn encode_tagged<'a, T: Value<'a>>(value: &T, tag: u32, output: &mut Vec<u8>) {
    encode_varint(u64::from(tag << 3 | T::WIRE_TYPE as u32), output);
    value.encode_value(output);
}

/// Whether `tags` are positive and strictly ascending, as [`FieldReader`] requires.
pub(crate) const fn is_ascending(tags: &[u32]) -> bool {
    match tags {
        [] => true,
        [only] => *only > 0,
        [first, rest @ ..] => *first > 0 && *first < rest[0] && is_ascending(rest),
    }
}

impl<'a, T: Message<'a>> Value<'a> for T {
    const WIRE_TYPE: WireType = WireType::LengthDelimited;

    #[inline]
    fn value_len(&self) -> usize {
        delimited_len(self.body_len())
    }

    #[inline]
    fn encode_value(&self, output: &mut Vec<u8>) {
        encode_varint(self.body_len() as u64, output);
        self.encode_body(output);
    }

    #[inline]
    fn decode_value(input: &mut &'a [u8]) -> Result<Self, DecodeError> {
        Self::decode_body(decode_bytes(input)?)
    }

    #[inline]
    fn is_default(&self) -> bool {
        self.body_len() == 0
    }

    #[inline]
    fn default_value() -> Result<Self, DecodeError> {
        Self::decode_body(&[])
    }
}

impl<'a, T: Message<'a>> Message<'a> for Box<T> {
    fn body_len(&self) -> usize {
        T::body_len(self)
    }

    fn encode_body(&self, output: &mut Vec<u8>) {
        T::encode_body(self, output);
    }

    fn decode_body(body: &'a [u8]) -> Result<Self, DecodeError> {
        T::decode_body(body).map(Box::new)
    }
}

impl<'a, T: Value<'a>> Field<'a> for T {
    #[inline]
    fn field_len(&self, tag: u32) -> usize {
        if self.is_default() { 0 } else { tagged_len(self, tag) }
    }

    #[inline]
    fn encode_field(&self, tag: u32, output: &mut Vec<u8>) {
        if !self.is_default() {
            encode_tagged(self, tag, output);
        }
    }

    #[inline]
    fn decode_field(reader: &mut FieldReader<'a>, tag: u32) -> Result<Self, DecodeError> {
        reader.read_value(tag)?.map_or_else(T::default_value, Ok)
    }
}

impl<'a, T: Value<'a>> Field<'a> for Option<T> {
    #[inline]
    fn field_len(&self, tag: u32) -> usize {
        self.as_ref().map_or(0, |value| tagged_len(value, tag))
    }

    #[inline]
    fn encode_field(&self, tag: u32, output: &mut Vec<u8>) {
        if let Some(value) = self {
            encode_tagged(value, tag, output);
        }
    }

    #[inline]
    fn decode_field(reader: &mut FieldReader<'a>, tag: u32) -> Result<Self, DecodeError> {
        reader.read_value(tag)
    }
}

macro_rules! impl_repeated_field {
    ($($collection:ident),*) => {$(
        impl<'a, T: Value<'a>> Field<'a> for $collection<T> {
            #[inline]
            fn field_len(&self, tag: u32) -> usize {
                self.iter().map(|value| tagged_len(value, tag)).sum()
            }

            #[inline]
            fn encode_field(&self, tag: u32, output: &mut Vec<u8>) {
                self.iter().for_each(|value| encode_tagged(value, tag, output));
            }

            #[inline]
            fn decode_field(reader: &mut FieldReader<'a>, tag: u32) -> Result<Self, DecodeError> {
                let mut values = Vec::<T>::new();
                while let Some(value) = reader.read_value(tag)? {
                    values.push(value);
                }
                // A restored conversation should take no more memory than a live one.
                values.shrink_to_fit();
                Ok(values.into())
            }
        }
    )*};
}

impl_repeated_field!(Vec, VecDeque);

/// Bytes are one value, not a repeated field.
impl<'a> Field<'a> for Vec<u8> {
    fn field_len(&self, tag: u32) -> usize {
        self.as_slice().field_len(tag)
    }

    fn encode_field(&self, tag: u32, output: &mut Vec<u8>) {
        self.as_slice().encode_field(tag, output);
    }

    fn decode_field(reader: &mut FieldReader<'a>, tag: u32) -> Result<Self, DecodeError> {
        <&[u8]>::decode_field(reader, tag).map(<[u8]>::to_vec)
    }
}
