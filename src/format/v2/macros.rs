//! Macros that declare a stored type together with its tags.

/// Declares a struct, and implements [`Message`](super::codec::Message) for it.
///
/// ```text
/// message! {
///     #[derive(Debug)]
///     pub struct Example {
///         1 => pub name: Box<str>,
///         2 => size: Option<u64>,
///     }
///     transient {
///         cache: Vec<u8>,
///     }
/// }
/// ```
///
/// Tags must ascend, which is checked at compile time. An absent field decodes as zero, empty or `None`. A
/// `transient` field is not stored, and decodes as its `Default`.
macro_rules! message {
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident $(<$lifetime:lifetime>)? {
            $($(#[$field_attribute:meta])* $tag:literal => $field_visibility:vis $field:ident: $type:ty,)*
        }
        $(transient {
            $($(#[$transient_attribute:meta])* $transient_visibility:vis $transient:ident: $transient_type:ty,)*
        })?
    ) => {
        $(#[$attribute])*
        $visibility struct $name $(<$lifetime>)? {
            $($(#[$field_attribute])* $field_visibility $field: $type,)*
            $($($(#[$transient_attribute])* $transient_visibility $transient: $transient_type,)*)?
        }

        $crate::format::v2::macros::impl_message! {
            $name $(<$lifetime>)? { $($tag => $field),* } $(transient { $($transient),* })?
        }
    };
}

/// Assigns tags to the fields of a struct that is declared elsewhere. Every field must be listed.
macro_rules! impl_message {
    ($type:ty { $($tag:literal => $field:ident),* $(,)? } $(transient { $($transient:ident),* })?) => {
        const _: () = {
            use $crate::format::v2::codec::{Field, FieldReader, Message, is_ascending};

            assert!(is_ascending(&[$($tag),*]), "field tags must ascend");

            impl<'a> Message<'a> for $type {
                #[inline]
                fn body_len(&self) -> usize {
                    0 $(+ Field::field_len(&self.$field, $tag))*
                }

                #[inline]
                fn encode_body(&self, output: &mut Vec<u8>) {
                    $(Field::encode_field(&self.$field, $tag, output);)*
                }

                #[inline]
                fn decode_body(body: &'a [u8]) -> Result<Self, $crate::format::DecodeError> {
                    let reader = &mut FieldReader::new(body);
                    Ok(Self {
                        $($field: Field::decode_field(reader, $tag)?,)*
                        $($($transient: Default::default(),)*)?
                    })
                }
            }
        };
    };
}

/// Declares an enum, and implements [`Oneof`](super::codec::Oneof) and [`Message`](super::codec::Message) for it.
///
/// ```text
/// oneof! {
///     pub enum Example {
///         1 => Unit,
///         2 => Tuple(1 => offset: Offset),
///         3 => Struct { 1 => offset: Offset, 2 => count: u64 },
///     }
/// }
/// ```
///
/// Each variant is a message, so it can gain fields.
macro_rules! oneof {
    (
        $(#[$attribute:meta])*
        $visibility:vis enum $name:ident $(<$lifetime:lifetime>)? {
            $(
                $(#[$variant_attribute:meta])*
                $tag:literal => $variant:ident
                $({ $($field_tag:literal => $field:ident: $field_type:ty),* $(,)? })?
                $(($($element_tag:literal => $element:ident: $element_type:ty),*))?,
            )*
        }
    ) => {
        $(#[$attribute])*
        $visibility enum $name $(<$lifetime>)? {
            $($(#[$variant_attribute])* $variant $({ $($field: $field_type),* })? $(($($element_type),*))?,)*
        }

        $crate::format::v2::macros::impl_oneof! {
            $name $(<$lifetime>)? {
                $($tag => $variant $({ $($field_tag => $field),* })? $(($($element_tag => $element),*))?,)*
            }
        }
    };
}

/// Assigns tags to the variants of an enum that is declared elsewhere. Every variant must be listed.
macro_rules! impl_oneof {
    ($type:ty {
        $(
            $tag:literal => $variant:ident
            $({ $($field_tag:literal => $field:ident),* })?
            $(($($element_tag:literal => $element:ident),*))?,
        )*
    }) => {
        const _: () = {
            use prost::encoding::{WireType, encode_key, encode_varint, key_len};
            use $crate::format::DecodeError;
            use $crate::format::v2::codec::{Field, FieldReader, Message, Oneof, delimited_len, is_ascending};

            assert!(is_ascending(&[$($tag),*]), "variant tags must ascend");
            $(assert!(is_ascending(&[$($($field_tag),*)? $($($element_tag),*)?]), "field tags must ascend");)*

            impl<'a> Oneof<'a> for $type {
                #[inline]
                fn header(&self) -> (u32, usize) {
                    match self {
                        $(Self::$variant $({ $($field),* })? $(($($element),*))? => (
                            $tag,
                            0 $($(+ Field::field_len($field, $field_tag))*)?
                                $($(+ Field::field_len($element, $element_tag))*)?,
                        ),)*
                    }
                }

                #[inline]
                fn decode_variant(tag: u32, body: &'a [u8]) -> Result<Option<Self>, DecodeError> {
                    let reader = &mut FieldReader::new(body);
                    Ok(Some(match tag {
                        $($tag => Self::$variant
                            $({ $($field: Field::decode_field(reader, $field_tag)?),* })?
                            $(($(Field::decode_field(reader, $element_tag)?),*))?,)*
                        _ => return Ok(None),
                    }))
                }
            }

            impl<'a> Message<'a> for $type {
                #[inline]
                fn body_len(&self) -> usize {
                    let (tag, len) = self.header();
                    key_len(tag) + delimited_len(len)
                }

                #[inline]
                fn encode_body(&self, output: &mut Vec<u8>) {
                    let (tag, len) = self.header();
                    encode_key(tag, WireType::LengthDelimited, output);
                    encode_varint(len as u64, output);
                    match self {
                        $(Self::$variant $({ $($field),* })? $(($($element),*))? => {
                            $($(Field::encode_field($field, $field_tag, output);)*)?
                            $($(Field::encode_field($element, $element_tag, output);)*)?
                        })*
                    }
                }

                fn decode_body(mut body: &'a [u8]) -> Result<Self, DecodeError> {
                    Self::read_variant(&mut body)?.ok_or(DecodeError::Malformed("an enum has an unknown variant"))
                }
            }
        };
    };
}

pub(crate) use {impl_message, impl_oneof, message, oneof};
