//! Reading single JSON values in place, and writing strings.
//!
//! Message text stays *escaped*, exactly as its sender wrote it between the quotes. Concatenating escaped parts
//! restores a surrogate pair that was split between them, which decoded Rust strings could not represent.

use serde::Deserialize;
use serde_json::value::RawValue;
use std::borrow::Cow;
use std::collections::BTreeMap;

/// An object's members, with their values unparsed.
pub type Members<'a> = BTreeMap<String, &'a RawValue>;

/// The members of a JSON object.
pub fn parse_members(object: &str) -> serde_json::Result<Members<'_>> {
    serde_json::from_str(object)
}

/// The escaped contents of a JSON string.
pub fn strip_quotes(value: &str) -> Option<&str> {
    value.strip_prefix('"')?.strip_suffix('"')
}

/// The text of a JSON string.
pub fn parse_string(value: &str) -> Option<Cow<'_, str>> {
    strip_quotes(value).map(unescape)
}

/// Decodes escaped text. Half a surrogate pair becomes replacement characters.
pub fn unescape(escaped: &str) -> Cow<'_, str> {
    if has_escape(escaped.as_bytes()) { decode(escaped).into() } else { escaped.into() }
}

#[inline]
pub(super) fn has_escape(escaped: &[u8]) -> bool {
    any_byte(escaped, |byte| byte == b'\\')
}

#[cold]
fn decode(escaped: &str) -> String {
    // As bytes, serde_json accepts a lone surrogate.
    let quoted = format!("\"{escaped}\"");
    let bytes = serde_bytes::ByteBuf::deserialize(&mut serde_json::Deserializer::from_str(&quoted));
    String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned()
}

/// Escapes `text` for use between the quotes of a JSON string.
pub fn escape(text: &str) -> Cow<'_, str> {
    if !any_byte(text, |byte| (byte < b' ') | (byte == b'"') | (byte == b'\\')) {
        return text.into();
    }
    let mut quoted = serde_json::Value::from(text).to_string();
    quoted.pop();
    quoted.remove(0);
    quoted.into()
}

/// Splits escaped text before a trailing high surrogate, whose other half is still to come.
pub fn split_dangling_surrogate(escaped: &str) -> (&str, &str) {
    let Some((head, tail)) = escaped.len().checked_sub(6).and_then(|at| escaped.split_at_checked(at)) else {
        return (escaped, "");
    };
    let unit = tail.strip_prefix("\\u").and_then(|hex| u16::from_str_radix(hex, 16).ok());
    let backslashes = head.bytes().rev().take_while(|byte| *byte == b'\\').count();
    if matches!(unit, Some(0xD800..=0xDBFF)) && backslashes % 2 == 0 { (head, tail) } else { (escaped, "") }
}

/// Parses an unsigned integer, written as a decimal string or as a JSON number.
pub fn parse_u64(value: &str) -> Option<u64> {
    let digits = strip_quotes(value).unwrap_or(value);
    if digits.starts_with('+') { None } else { digits.parse().ok() }
}

/// Parses a non-negative number, quoted or not, and truncates its fraction.
pub fn parse_non_negative(value: &str) -> Option<u64> {
    let fractional = || strip_quotes(value).unwrap_or(value).parse::<f64>().ok().filter(|n| n.is_finite() && *n >= 0.0);
    parse_u64(value).or_else(|| fractional().map(|number| number as u64))
}

/// Whether `id` is a UUID in the form that the HAIP schema takes.
pub fn is_uuid(id: &str) -> bool {
    let standard =
        |uuid: uuid::Uuid| (1..=5).contains(&uuid.get_version_num()) && uuid.get_variant() == uuid::Variant::RFC4122;
    id.len() == 36 && uuid::Uuid::try_parse(id).is_ok_and(standard)
}

/// Whether valid JSON nests more than `limit` levels deep.
pub fn exceeds_depth(json: impl AsRef<[u8]>, limit: usize) -> bool {
    let json = json.as_ref();
    if json.len() <= 2 * limit || !any_byte(&json[1..], |byte| (byte == b'[') | (byte == b'{')) {
        return false;
    }
    let (mut depth, mut in_string, mut bytes) = (0, false, json.iter());
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => drop(bytes.next()),
            b'"' => in_string = !in_string,
            b'[' | b'{' if !in_string && depth == limit => return true,
            b'[' | b'{' if !in_string => depth += 1,
            b']' | b'}' if !in_string => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    false
}

/// With no early exit the compiler turns this into vector instructions.
fn any_byte(text: impl AsRef<[u8]>, test: impl Fn(u8) -> bool) -> bool {
    text.as_ref().iter().fold(false, |found, byte| found | test(*byte))
}
