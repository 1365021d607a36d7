//! One text message to one [`InboundFrame`].

use super::envelope::{Envelope, Member};
use super::fields::{self, EXPECTED_ID, EXPECTED_UNSIGNED, type_error};
use super::{Audio, Channel, Channels, Control, ErrorCode, Fault, Frame, FrameSender, Kind, Seq, Timestamp, json};
use super::{MAX_CONTROL_BYTES, MAX_JSON_DEPTH, check_depth};
use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use std::borrow::Cow;
use std::sync::Arc;

/// A received frame. An invalid one keeps whichever of its session fields could be parsed.
#[derive(Clone, Debug)]
pub struct InboundFrame<'a> {
    /// The frame's id, or empty.
    pub id: Cow<'a, str>,
    /// Its session, or empty.
    pub session: Cow<'a, str>,
    /// Its sequence number.
    pub seq: Option<Seq>,
    /// What its sender acknowledges.
    pub ack: Option<Seq>,
    /// The channel whose credit it consumes. Control frames consume none.
    pub credit_channel: Option<Channel>,
    /// Its audio bytes, or else its length as sent.
    pub size: usize,
    /// The length of the binary message that must follow. [`FrameAssembler`](super::FrameAssembler) waits for that.
    pub bin_len: Option<usize>,
    /// Its content.
    pub body: Body<'a>,
}

/// The content of an [`InboundFrame`].
#[derive(Clone, Debug)]
pub enum Body<'a> {
    /// A frame for the conversation.
    Data(Frame<'a>),
    /// A frame for the link.
    Control(Control),
    /// The reason why the frame is rejected.
    Invalid(Box<Fault>),
}

impl InboundFrame<'_> {
    /// A message that cannot be parsed as a frame.
    pub fn malformed(fault: Fault) -> Self {
        let (id, session, body) = ("".into(), "".into(), Body::Invalid(Box::new(fault)));
        Self { id, session, seq: None, ack: None, credit_channel: None, size: 0, bin_len: None, body }
    }

    /// Rejects the frame with `fault`, unless it is already invalid. It still consumes its `seq`.
    pub fn reject(&mut self, fault: Fault) {
        if !matches!(self.body, Body::Invalid(_)) {
            self.body = Body::Invalid(Box::new(fault.with_related_id(&self.id)));
        }
    }

    /// A copy that borrows nothing.
    pub fn into_owned(self) -> InboundFrame<'static> {
        InboundFrame {
            id: self.id.into_owned().into(),
            session: self.session.into_owned().into(),
            seq: self.seq,
            ack: self.ack,
            credit_channel: self.credit_channel,
            size: self.size,
            bin_len: self.bin_len,
            body: match self.body {
                Body::Data(frame) => Body::Data(frame.into_owned()),
                Body::Control(control) => Body::Control(control),
                Body::Invalid(fault) => Body::Invalid(fault),
            },
        }
    }
}

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// Parses a text message. A gateway passes its `channels`, which also enforces the size limit of control frames.
pub fn parse<'a>(text: &'a str, channels: Option<&Channels>) -> InboundFrame<'a> {
    let mut envelope = Envelope::default();
    if let Err(error) = envelope.read(text) {
        let cause =
            if error.is_data() { "the message is not a JSON object".into() } else { format!("not JSON: {error}") };
        return InboundFrame::malformed(Fault::new(ErrorCode::ProtocolViolation, cause));
    }
    let mut inbound = InboundFrame {
        id: as_id(&envelope.id).unwrap_or_default(),
        session: as_id(&envelope.session).unwrap_or_default(),
        seq: envelope.seq.as_u64().map(Seq),
        ack: envelope.ack.as_u64().map(Seq),
        credit_channel: None,
        size: text.len(),
        bin_len: envelope.bin_len.as_u64().map(|len| usize::try_from(len).unwrap_or(usize::MAX)),
        body: Body::Control(Control::Resume(Channel::SYSTEM)),
    };
    inbound.body = match envelope.parse_body(text, channels, &mut inbound) {
        Ok(body) => body,
        Err(fault) => Body::Invalid(Box::new(fault.with_related_id(&inbound.id))),
    };
    inbound
}

impl<'a> Envelope<'a> {
    fn parse_body(
        &self,
        text: &str,
        channels: Option<&Channels>,
        inbound: &mut InboundFrame<'a>,
    ) -> Result<Body<'a>, Fault> {
        let resolve_channel = |name: &str| match channels {
            Some(known) => Channel::lookup(name)
                .filter(|c| known.get(*c).is_some())
                .ok_or_else(|| known.unknown_channel_error(name)),
            None => Channel::intern(name).ok_or_else(|| type_error("channel", "a channel name")),
        };
        let type_name = read_required("type", &self.kind, "a string", Member::as_text);
        let kind = type_name.as_ref().ok().and_then(|name| Kind::from_name(name));
        let channel = read_required("channel", &self.channel, "a string", Member::as_text).and_then(resolve_channel);
        inbound.credit_channel = channel.as_ref().ok().copied().filter(|_| kind.is_none_or(Kind::is_data));

        read_required("id", &self.id, EXPECTED_ID, |_| (!inbound.id.is_empty()).then_some(()))?;
        read_required("session", &self.session, EXPECTED_ID, |_| (!inbound.session.is_empty()).then_some(()))?;
        read_required("seq", &self.seq, "a whole number from 1", |_| inbound.seq.filter(|seq| seq.0 > 0))?;
        read_optional("ack", &self.ack, EXPECTED_UNSIGNED, |_| inbound.ack)?;
        read_optional("bin_len", &self.bin_len, EXPECTED_UNSIGNED, |_| inbound.bin_len)?;
        read_optional("pv", &self.pv, EXPECTED_UNSIGNED, Member::as_u64)?;
        let ts = Timestamp(read_required("ts", &self.ts, "a time in milliseconds", Member::as_non_negative)?);
        let (type_name, channel) = (type_name?, channel?);
        let kind = kind.ok_or_else(|| unsupported_error("type", type_name))?;
        let flag = |crit: &Member<'_>| if let Member::Bool(flag) = crit { Some(*flag) } else { None };
        if let (Some(true), Some(name)) =
            (read_optional("crit", &self.crit, "true or false", flag)?, self.unknown.as_text())
        {
            return Err(unsupported_error("critical field", name));
        }
        let payload = self.payload.ok_or_else(|| missing_field_error("payload"))?;
        if inbound.bin_len.is_some() && kind != Kind::AudioChunk {
            return Err(Fault::new(ErrorCode::BinaryFrameError, format!("{kind} cannot have `bin_len`")));
        }
        if !kind.is_data() {
            if channels.is_some() && text.len() > MAX_CONTROL_BYTES {
                let message =
                    format!("the control frame has {} bytes, and the limit is {MAX_CONTROL_BYTES}", text.len());
                return Err(Fault::new(ErrorCode::ProtocolViolation, message));
            }
            check_depth(payload.as_bytes(), MAX_JSON_DEPTH)?;
            return Control::parse(kind, payload, resolve_channel).map(Body::Control);
        }

        let spans = fields::check_data(kind, payload, self.stream_fields.as_ref())?;
        let thread = |value: &Member<'a>| value.to_text().filter(|id| id.is_empty() || fields::is_id(id));
        let mut frame = Frame {
            id: inbound.id.clone(),
            ts,
            channel,
            kind,
            run_id: read_optional("run_id", &self.run_id, EXPECTED_ID, as_id)?,
            thread_id: read_optional("thread_id", &self.thread_id, "a string of up to 128 characters", thread)?,
            payload: payload.into(),
            topic: spans.topic,
            text: spans.text,
            audio: None,
            // A gateway ignores what a peer claims here.
            sender: self.sender.filter(|_| channels.is_none()).and_then(FrameSender::parse).map(Arc::new),
        };
        if kind == Kind::AudioChunk {
            let bytes = match (inbound.bin_len, spans.base64.and_then(json::parse_string)) {
                (Some(_), _) => Vec::new(),
                (None, Some(data)) => BASE64.decode(&*data).map_err(|_| type_error("data", "base64"))?,
                (None, None) => {
                    return Err(Fault::new(ErrorCode::ProtocolViolation, "AUDIO_CHUNK needs `bin_len` or `data`"));
                }
            };
            if spans.base64.is_some() || payload.contains("\"data\"") {
                // Audio is kept apart from its payload, since each receiver chooses its form.
                frame.remove_member("data")?;
            }
            let mime = read_optional("bin_mime", &self.bin_mime, "a string", Member::to_text)?
                .or_else(|| spans.mime.and_then(json::parse_string));
            inbound.size = inbound.bin_len.unwrap_or(bytes.len());
            frame.audio = Some(Audio { mime: mime.unwrap_or_default(), bytes: bytes.into() });
        }
        Ok(Body::Data(frame))
    }
}

fn unsupported_error(what: &str, name: &str) -> Fault {
    let name: String = name.chars().take(64).collect();
    Fault::new(ErrorCode::UnsupportedType, format!("unknown {what} {name:?}"))
}

fn missing_field_error(name: &str) -> Fault {
    Fault::new(ErrorCode::ProtocolViolation, format!("the frame lacks `{name}`"))
}

fn as_id<'a>(member: &Member<'a>) -> Option<Cow<'a, str>> {
    member.to_text().filter(|id| fields::is_id(id))
}

#[inline]
fn read_optional<'m, 'a, T>(
    name: &str,
    member: &'m Member<'a>,
    expected: &str,
    read: impl FnOnce(&'m Member<'a>) -> Option<T>,
) -> Result<Option<T>, Fault> {
    if member.is_absent() { Ok(None) } else { read(member).map(Some).ok_or_else(|| type_error(name, expected)) }
}

#[inline]
fn read_required<'m, 'a, T>(
    name: &str,
    member: &'m Member<'a>,
    expected: &str,
    read: impl FnOnce(&'m Member<'a>) -> Option<T>,
) -> Result<T, Fault> {
    read_optional(name, member, expected, read)?.ok_or_else(|| missing_field_error(name))
}
