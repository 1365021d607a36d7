//! The encodings of numbers, strings, identifiers and tuples.

use super::codec::{
    Field, FieldReader, Message, Value, decode_bytes, decode_varint, delimited_len, encode_bytes, encode_varint,
};
use super::macros::impl_message;
use crate::format::{DecodeError, NodeId, Offset, RequestId, SessionEpoch, SessionNumber};
use crate::wire::{Seq, Timestamp};
use prost::encoding::{WireType, encoded_len_varint};
use std::borrow::Cow;
use std::time::Duration;

/// Encodes a type as a varint, given conversions to `u64` and back to an `Option`. Zero is the default.
macro_rules! impl_varint {
    ($($type:ty: |$value:ident| $to_u64:expr, |$number:ident| $from_u64:expr;)*) => {$(
        impl Value<'_> for $type {
            const WIRE_TYPE: WireType = WireType::Varint;

            #[inline]
            fn value_len(&self) -> usize {
                let $value = *self;
                encoded_len_varint($to_u64)
            }

            #[inline]
            fn encode_value(&self, output: &mut Vec<u8>) {
                let $value = *self;
                encode_varint($to_u64, output);
            }

            #[inline]
            fn decode_value(input: &mut &[u8]) -> Result<Self, DecodeError> {
                let $number = decode_varint(input)?;
                $from_u64.ok_or(DecodeError::Malformed(concat!("a `", stringify!($type), "` is out of range")))
            }

            #[inline]
            fn is_default(&self) -> bool {
                let $value = *self;
                $to_u64 == 0
            }

            #[inline]
            fn default_value() -> Result<Self, DecodeError> {
                Self::decode_value(&mut [0].as_slice())
            }
        }
    )*};
}

/// Encodes a type as bytes, given conversions to `&[u8]` and back to a `Result`. Empty is the default.
macro_rules! impl_bytes {
    ($($type:ty: |$value:ident| $to_bytes:expr, |$bytes:ident| $from_bytes:expr;)*) => {$(
        impl<'a> Value<'a> for $type {
            const WIRE_TYPE: WireType = WireType::LengthDelimited;

            #[inline]
            fn value_len(&self) -> usize {
                let $value = self;
                delimited_len($to_bytes.len())
            }

            #[inline]
            fn encode_value(&self, output: &mut Vec<u8>) {
                let $value = self;
                encode_bytes($to_bytes, output);
            }

            #[inline]
            fn decode_value(input: &mut &'a [u8]) -> Result<Self, DecodeError> {
                let $bytes = decode_bytes(input)?;
                $from_bytes
            }

            #[inline]
            fn is_default(&self) -> bool {
                let $value = self;
                $to_bytes.is_empty()
            }

            fn default_value() -> Result<Self, DecodeError> {
                let $bytes: &'a [u8] = &[];
                $from_bytes
            }
        }
    )*};
}

pub(super) use {impl_bytes, impl_varint};

impl_varint! {
    u64: |value| value, |number| Some(number);
    i64: |value| value.cast_unsigned(), |number| Some(number.cast_signed());
    u32: |value| u64::from(value), |number| u32::try_from(number).ok();
    usize: |value| value as u64, |number| usize::try_from(number).ok();
    bool: |value| u64::from(value), |number| Some(number != 0);
    Offset: |value| value.0, |number| Some(Offset(number));
    Seq: |value| value.0, |number| Some(Seq(number));
    Timestamp: |value| value.0, |number| Some(Timestamp(number));
    NodeId: |value| value.0, |number| Some(NodeId(number));
    RequestId: |value| value.0, |number| Some(RequestId(number));
    SessionNumber: |value| u64::from(value.0), |number| u32::try_from(number).ok().map(SessionNumber);
}

impl_bytes! {
    &'a [u8]: |value| *value, |bytes| Ok(bytes);
    Cow<'a, [u8]>: |value| value.as_ref(), |bytes| Ok(bytes.into());
    &'a str: |value| value.as_bytes(), |bytes| decode_utf8(bytes);
    Box<str>: |value| value.as_bytes(), |bytes| decode_utf8(bytes).map(Box::from);
    String: |value| value.as_bytes(), |bytes| decode_utf8(bytes).map(String::from);
}

fn decode_utf8(bytes: &[u8]) -> Result<&str, DecodeError> {
    str::from_utf8(bytes).map_err(|_| DecodeError::Malformed("a string is not UTF-8"))
}

impl_message!(SessionEpoch { 1 => number, 2 => epoch });

/// A tuple is a message whose tags count from 1.
macro_rules! impl_tuple {
    ($($element:ident $index:tt),*) => {
        impl<'a, $($element: Field<'a>),*> Message<'a> for ($($element,)*) {
            #[inline]
            fn body_len(&self) -> usize {
                [$(self.$index.field_len($index + 1)),*].iter().sum()
            }

            #[inline]
            fn encode_body(&self, output: &mut Vec<u8>) {
                $(self.$index.encode_field($index + 1, output);)*
            }

            #[inline]
            fn decode_body(body: &'a [u8]) -> Result<Self, DecodeError> {
                let reader = &mut FieldReader::new(body);
                Ok(($($element::decode_field(reader, $index + 1)?,)*))
            }
        }
    };
}

impl_tuple!(A 0, B 1);
impl_tuple!(A 0, B 1, C 2);

/// Seconds and nanoseconds, so that a limit decodes to exactly the configured value.
impl Message<'_> for Duration {
    fn body_len(&self) -> usize {
        (self.as_secs(), self.subsec_nanos()).body_len()
    }

    fn encode_body(&self, output: &mut Vec<u8>) {
        (self.as_secs(), self.subsec_nanos()).encode_body(output);
    }

    fn decode_body(body: &[u8]) -> Result<Self, DecodeError> {
        let (seconds, nanoseconds) = <(u64, u32)>::decode_body(body)?;
        Ok(Self::from_secs(seconds).saturating_add(Self::from_nanos(nanoseconds.into())))
    }
}
