//! The envelope's members, read in one pass and still untyped, so that one mistyped member leaves the rest readable.

use super::Span;
use super::fields::StreamFields;
use serde::de::{self, Deserialize, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;
use std::borrow::Cow;
use std::fmt;

/// A member's value. `null` is the same as none.
#[derive(Default)]
pub(super) enum Member<'a> {
    #[default]
    Absent,
    Text(Cow<'a, str>),
    Unsigned(u64),
    Float(f64),
    Bool(bool),
    Other,
}

#[derive(Default)]
pub(super) struct Envelope<'a> {
    pub id: Member<'a>,
    pub session: Member<'a>,
    pub seq: Member<'a>,
    pub ack: Member<'a>,
    pub ts: Member<'a>,
    pub channel: Member<'a>,
    pub kind: Member<'a>,
    pub pv: Member<'a>,
    pub crit: Member<'a>,
    pub run_id: Member<'a>,
    pub thread_id: Member<'a>,
    pub bin_len: Member<'a>,
    pub bin_mime: Member<'a>,
    pub payload: Option<&'a str>,
    pub sender: Option<&'a str>,
    /// The payload's members, if the same pass could read them.
    pub stream_fields: Option<StreamFields<'a>>,
    /// The name of a member that HAIP does not define.
    pub unknown: Member<'a>,
}

impl<'a> Envelope<'a> {
    /// Fills in the members that `text` has. In place, since an envelope is too large to move cheaply.
    pub fn read(&mut self, text: &'a str) -> serde_json::Result<()> {
        // An invalid payload must not invalidate the envelope, so a second pass leaves the payload unparsed.
        EnvelopeVisitor { envelope: self, text, parses_payload: true }.run().or_else(|_| {
            *self = Self::default();
            EnvelopeVisitor { envelope: self, text, parses_payload: false }.run()
        })
    }
}

struct EnvelopeVisitor<'e, 'a> {
    envelope: &'e mut Envelope<'a>,
    text: &'a str,
    parses_payload: bool,
}

impl EnvelopeVisitor<'_, '_> {
    #[inline]
    fn run(self) -> serde_json::Result<()> {
        let mut deserializer = serde_json::Deserializer::from_str(self.text);
        deserializer.deserialize_map(self)?;
        deserializer.end()
    }
}

/// The value of the member called `name`, which is followed by the one called `next`, or by the end of the object.
/// serde gives a value's members or its text, but not both. Names with no escapes are slices of `object`, though.
fn slice_member_value<'a>(object: &'a str, name: &Member<'_>, next: Option<&Member<'_>>) -> Option<&'a str> {
    let find_range = |name: &Member<'_>| match name {
        Member::Text(Cow::Borrowed(name)) => Some(Span::of(name, object).range()),
        _ => None,
    };
    let end = next.map_or(Some(object.len()), |next| Some(find_range(next)?.start - 1))?;
    let between = object.get(find_range(name)?.end + 1..end)?.trim_ascii();
    Some(between.strip_prefix(':')?.strip_suffix([',', '}'])?.trim_ascii())
}

impl<'a> Visitor<'a> for EnvelopeVisitor<'_, 'a> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<(), A::Error> {
        let (Self { envelope, text, parses_payload }, mut payload_name) = (self, None);
        loop {
            let name = map.next_key::<Member<'a>>()?;
            if let Some(before) = payload_name.take() {
                let payload = slice_member_value(text, &before, name.as_ref());
                envelope.payload = Some(payload.ok_or_else(|| de::Error::custom("a name has an escape"))?);
            }
            let Some(name) = name else { return Ok(()) };
            let member = match name.as_text().unwrap_or_default() {
                "id" => &mut envelope.id,
                "session" => &mut envelope.session,
                "seq" => &mut envelope.seq,
                "ack" => &mut envelope.ack,
                "ts" => &mut envelope.ts,
                "channel" => &mut envelope.channel,
                "type" => &mut envelope.kind,
                "pv" => &mut envelope.pv,
                "crit" => &mut envelope.crit,
                "run_id" => &mut envelope.run_id,
                "thread_id" => &mut envelope.thread_id,
                "bin_len" => &mut envelope.bin_len,
                "bin_mime" => &mut envelope.bin_mime,
                "payload" if parses_payload => {
                    (envelope.stream_fields, payload_name) = (Some(map.next_value()?), Some(name));
                    continue;
                }
                "payload" => {
                    envelope.payload = map.next_value::<Option<&RawValue>>()?.map(RawValue::get);
                    continue;
                }
                "sender" => {
                    envelope.sender = map.next_value::<Option<&RawValue>>()?.map(RawValue::get);
                    continue;
                }
                _ => {
                    map.next_value::<IgnoredAny>()?;
                    envelope.unknown = name;
                    continue;
                }
            };
            *member = map.next_value()?;
        }
    }
}

impl<'a> Member<'a> {
    pub fn is_absent(&self) -> bool {
        matches!(self, Self::Absent)
    }

    pub fn as_text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub fn to_text(&self) -> Option<Cow<'a, str>> {
        if let Self::Text(text) = self { Some(text.clone()) } else { None }
    }

    /// An unsigned integer, written as a decimal string or as a JSON number.
    pub fn as_u64(&self) -> Option<u64> {
        match self {
            Self::Unsigned(number) => Some(*number),
            Self::Text(digits) if !digits.starts_with('+') => digits.parse().ok(),
            _ => None,
        }
    }

    /// As [`as_u64`](Self::as_u64), but a fraction is dropped.
    pub fn as_non_negative(&self) -> Option<u64> {
        match self {
            Self::Float(number) if *number >= 0.0 => Some(*number as u64),
            _ => self.as_u64().or_else(|| super::json::parse_non_negative(self.as_text()?)),
        }
    }
}

impl<'a> Deserialize<'a> for Member<'a> {
    #[inline]
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(MemberVisitor)
    }
}

struct MemberVisitor;

impl<'a> Visitor<'a> for MemberVisitor {
    type Value = Member<'a>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("any value")
    }

    fn visit_borrowed_str<E: de::Error>(self, text: &'a str) -> Result<Member<'a>, E> {
        Ok(Member::Text(text.into()))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Member<'a>, E> {
        Ok(Member::Text(text.to_owned().into()))
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Member<'a>, E> {
        Ok(Member::Unsigned(number))
    }

    fn visit_i64<E: de::Error>(self, _: i64) -> Result<Member<'a>, E> {
        Ok(Member::Other)
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Member<'a>, E> {
        Ok(Member::Float(number))
    }

    fn visit_bool<E: de::Error>(self, flag: bool) -> Result<Member<'a>, E> {
        Ok(Member::Bool(flag))
    }

    fn visit_unit<E: de::Error>(self) -> Result<Member<'a>, E> {
        Ok(Member::Absent)
    }

    fn visit_seq<A: SeqAccess<'a>>(self, items: A) -> Result<Member<'a>, A::Error> {
        IgnoredAny.visit_seq(items).map(|_| Member::Other)
    }

    fn visit_map<A: MapAccess<'a>>(self, members: A) -> Result<Member<'a>, A::Error> {
        IgnoredAny.visit_map(members).map(|_| Member::Other)
    }
}
