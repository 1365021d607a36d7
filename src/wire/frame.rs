//! Data frames: the part of a frame that is the same for every receiver.

use super::{Channel, Fault, FrameSender, Kind, MAX_PART_BYTES, Span, Timestamp, fields, json};
use std::borrow::Cow;
use std::sync::Arc;

/// A data frame without its `session`, `seq` and `ack`. The payload stays the JSON that its sender wrote.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    /// The frame's own id.
    pub id: Cow<'a, str>,
    /// When its sender created it. An endpoint sets it if it is zero.
    pub ts: Timestamp,
    /// Its channel.
    pub channel: Channel,
    /// Its type.
    pub kind: Kind,
    /// The run that it belongs to.
    pub run_id: Option<Cow<'a, str>>,
    /// The sender's own grouping key, which the gateway only forwards.
    pub thread_id: Option<Cow<'a, str>>,
    pub(super) payload: Cow<'a, str>,
    pub(super) topic: Span,
    pub(super) text: Span,
    /// The bytes of an `AUDIO_CHUNK`, in whichever form they travel.
    pub audio: Option<Audio<'a>>,
    /// Who sent it, on a frame from the gateway. It is ignored when a peer sends the frame.
    pub sender: Option<Arc<FrameSender>>,
}

/// The bytes of an `AUDIO_CHUNK`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Audio<'a> {
    /// The sender's `bin_mime`, or else the payload's `mime`.
    pub mime: Cow<'a, str>,
    /// The audio, untouched.
    pub bytes: Cow<'a, [u8]>,
}

impl Frame<'_> {
    /// The payload, a JSON object. Audio is never in it.
    pub fn payload(&self) -> &str {
        &self.payload
    }

    /// The frame's `message_id`, its `call_id`, or the id of the run that it cancels. Otherwise empty.
    pub fn topic(&self) -> Cow<'_, str> {
        json::unescape(self.topic.slice(&self.payload))
    }

    /// The text of a `MESSAGE_START` or `MESSAGE_PART`, [escaped](json).
    pub fn escaped_text(&self) -> &str {
        self.text.slice(&self.payload)
    }

    /// A copy that borrows nothing.
    pub fn into_owned(self) -> Frame<'static> {
        let own = |text: Cow<'_, str>| Cow::Owned(text.into_owned());
        Frame {
            id: own(self.id),
            run_id: self.run_id.map(own),
            thread_id: self.thread_id.map(own),
            payload: own(self.payload),
            audio: self.audio.map(|audio| Audio { mime: own(audio.mime), bytes: audio.bytes.into_owned().into() }),
            ts: self.ts,
            channel: self.channel,
            kind: self.kind,
            topic: self.topic,
            text: self.text,
            sender: self.sender,
        }
    }

    /// Sets or clears the frame's `run_id`.
    #[must_use]
    pub fn in_run(mut self, run_id: Option<&str>) -> Self {
        self.run_id = run_id.map(|id| id.to_owned().into());
        self
    }

    /// Removes the payload's member `name`. The frame must have no text.
    pub(crate) fn remove_member(&mut self, name: &str) -> Result<(), Fault> {
        let mut members = fields::parse_checked(self.kind, &self.payload)?;
        if members.remove(name).is_some() {
            let payload = serde_json::to_string(&members).unwrap_or_default();
            self.topic = fields::check_data(self.kind, &payload, None)?.topic;
            self.payload = payload.into();
        }
        Ok(())
    }

    /// Whether this `TOOL_ASSIGN` moves an earlier call to another session.
    pub(crate) fn is_takeover(&self) -> bool {
        json::parse_members(&self.payload)
            .is_ok_and(|members| fields::get_member(&members, "is_takeover") == Some("true"))
    }

    /// Replaces the text of a `MESSAGE_START` or `MESSAGE_PART`, and keeps the payload's other members.
    pub fn set_escaped_text(&mut self, escaped: &str) {
        let mut members = json::parse_members(&self.payload).unwrap_or_default();
        members.remove("text");
        let mut payload = serde_json::to_string(&members).unwrap_or_default();
        let topic =
            json::parse_members(&payload).ok().and_then(|members| json::strip_quotes(members.get("message_id")?.get()));
        self.topic = topic.map_or_else(Span::default, |topic| Span::of(topic, &payload));
        payload.pop();
        payload.push_str(",\"text\":\"");
        self.text = Span::new(payload.len(), escaped.len());
        payload.extend([escaped, "\"}"]);
        self.payload = payload.into();
    }
}

impl Frame<'static> {
    /// A data frame with any payload, which is checked as a receiver would check it.
    pub fn new(channel: Channel, kind: Kind, payload: &serde_json::Value) -> Result<Self, Fault> {
        let payload = payload.to_string();
        let spans = fields::check_data(kind, &payload, None)?;
        let (topic, text) = (spans.topic, spans.text);
        Ok(Self { topic, text, ..Self::from_raw_payload(channel, kind, payload) })
    }

    /// A `MESSAGE_START` with no text.
    pub fn message_start(channel: Channel, message_id: &str) -> Self {
        Self::with_topic(channel, Kind::MessageStart, "message_id", message_id, &[])
    }

    /// `text` as `MESSAGE_PART` frames: one, unless it is too long for that.
    pub fn message_parts<'t>(channel: Channel, message_id: &'t str, text: &'t str) -> impl Iterator<Item = Self> + 't {
        let mut rest = text;
        std::iter::from_fn(move || {
            // One byte can take six when escaped.
            let (part, remaining) = rest.split_at(rest.floor_char_boundary(MAX_PART_BYTES / 6));
            rest = remaining;
            (!part.is_empty()).then(|| Self::from_escaped_part(channel, message_id, &json::escape(part)))
        })
    }

    pub(crate) fn from_escaped_part(channel: Channel, message_id: &str, escaped: &str) -> Self {
        let rest = [",\"text\":\"", escaped, "\""];
        let mut frame = Self::with_topic(channel, Kind::MessagePart, "message_id", message_id, &rest);
        frame.text = Span::new(frame.payload.len() - escaped.len() - 2, escaped.len());
        frame
    }

    /// A `MESSAGE_END`.
    pub fn message_end(channel: Channel, message_id: &str) -> Self {
        Self::with_topic(channel, Kind::MessageEnd, "message_id", message_id, &[])
    }

    /// The frames of a complete text message.
    pub fn message<'t>(channel: Channel, message_id: &'t str, text: &'t str) -> impl Iterator<Item = Self> + 't {
        let (start, end) = (Self::message_start(channel, message_id), Self::message_end(channel, message_id));
        [start].into_iter().chain(Self::message_parts(channel, message_id, text)).chain([end])
    }

    /// An `AUDIO_CHUNK`.
    pub fn audio_chunk(channel: Channel, message_id: &str, mime: &str, bytes: Vec<u8>) -> Self {
        let rest = [",\"mime\":\"", &json::escape(mime), "\""];
        let audio = Some(Audio { mime: mime.to_owned().into(), bytes: bytes.into() });
        Self { audio, ..Self::with_topic(channel, Kind::AudioChunk, "message_id", message_id, &rest) }
    }

    /// A `RUN_STARTED`.
    pub fn run_started(run_id: &str) -> Self {
        Self::from_raw_payload(Channel::SYSTEM, Kind::RunStarted, "{}".into()).in_run(Some(run_id))
    }

    /// A `RUN_FINISHED` whose status is `OK`, `CANCELLED` or `ERROR`.
    pub fn run_finished(run_id: &str, status: &str) -> Self {
        let payload = serde_json::json!({"status": status}).to_string();
        Self::from_raw_payload(Channel::SYSTEM, Kind::RunFinished, payload).in_run(Some(run_id))
    }

    /// A `RUN_ERROR`.
    pub fn run_error(run_id: &str, fault: &Fault) -> Self {
        Self::from_raw_payload(Channel::SYSTEM, Kind::RunError, fault.payload()).in_run(Some(run_id))
    }

    /// A `RUN_CANCEL`. `played_ms` tells a voice agent how much of its audio was played.
    pub fn run_cancel(run_id: &str, played_ms: Option<u64>) -> Self {
        let played = played_ms.map(|ms| format!(",\"played_ms\":{ms}")).unwrap_or_default();
        Self::with_topic(Channel::SYSTEM, Kind::RunCancel, "run_id", run_id, &[&played]).in_run(Some(run_id))
    }

    /// A `TOOL_ASSIGN` of the call `call_id` to the session `session_id`, or to none.
    pub fn tool_assign(channel: Channel, call_id: &str, session_id: Option<&str>, is_takeover: bool) -> Self {
        let session = serde_json::Value::from(session_id).to_string();
        let takeover = if is_takeover { ",\"is_takeover\":true" } else { "" };
        Self::with_topic(channel, Kind::ToolAssign, "call_id", call_id, &[",\"session\":", &session, takeover])
    }

    /// An `ERROR` that is logged in order with a conversation's data frames.
    pub(crate) fn logged_error(fault: &Fault) -> Self {
        Self::from_raw_payload(Channel::SYSTEM, Kind::Error, fault.payload())
    }

    fn with_topic(channel: Channel, kind: Kind, key: &str, topic: &str, rest: &[&str]) -> Self {
        let topic = json::escape(topic);
        let mut payload = String::with_capacity(24 + topic.len() + rest.iter().map(|text| text.len()).sum::<usize>());
        payload.extend(["{\"", key, "\":\"", &topic, "\""].iter().chain(rest).chain(&["}"]).copied());
        let topic = Span::new(key.len() + 5, topic.len());
        Self { topic, ..Self::from_raw_payload(channel, kind, payload) }
    }

    fn from_raw_payload(channel: Channel, kind: Kind, payload: String) -> Self {
        Self {
            id: new_id().into(),
            ts: Timestamp::default(),
            channel,
            kind,
            run_id: None,
            thread_id: None,
            payload: payload.into(),
            topic: Span::default(),
            text: Span::default(),
            audio: None,
            sender: None,
        }
    }
}

/// A random UUID.
pub fn new_id() -> String {
    uuid::Builder::from_random_bytes(rand::random()).into_uuid().into()
}

/// Derives a UUID from `seed` and `number`, for an id that must be reproducible.
pub fn derive_uuid(seed: u64, number: u64) -> uuid::Uuid {
    let bits = xxhash_rust::xxh3::xxh3_128((u128::from(seed) << 64 | u128::from(number)).to_le_bytes().as_slice());
    uuid::Builder::from_random_bytes(bits.to_le_bytes()).into_uuid()
}
