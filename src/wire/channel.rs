//! Channels, who may send on them, and their quotas.

use super::{Credit, ErrorCode, Fault};
use parking_lot::RwLock;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use std::fmt;

/// Which end of a conversation a peer is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PeerRole {
    /// A chat or voice client.
    Client,
    /// The conversation's agent.
    Agent,
}

/// A channel, as a handle on its name that is cheap to copy and compare.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Channel(u16);

const STANDARD: [&str; 5] = ["USER", "AGENT", "SYSTEM", "AUDIO_IN", "AUDIO_OUT"];
/// Bounds the memory of the interned names, which are never freed, to 128 KiB.
const MAX_CUSTOM_CHANNELS: usize = 1024;
static CUSTOM_NAMES: RwLock<Vec<&'static str>> = RwLock::new(Vec::new());

impl Channel {
    /// Text from clients.
    pub const USER: Self = Self(0);
    /// Text from the agent.
    pub const AGENT: Self = Self(1);
    /// Runs and control, from either side.
    pub const SYSTEM: Self = Self(2);
    /// Audio from clients.
    pub const AUDIO_IN: Self = Self(3);
    /// Audio from the agent.
    pub const AUDIO_OUT: Self = Self(4);

    /// The channel called `name`, if it is standard or was interned with [`Channel::intern`].
    pub fn lookup(name: &str) -> Option<Self> {
        let standard = STANDARD.iter().position(|known| *known == name);
        let index =
            standard.or_else(|| Some(STANDARD.len() + CUSTOM_NAMES.read().iter().position(|known| *known == name)?));
        index.map(|index| Self(index as u16))
    }

    /// The channel of this name, which is 1 to 128 letters, digits, `_` or `-`.
    pub fn intern(name: &str) -> Option<Self> {
        if let Some(channel) = Self::lookup(name) {
            return Some(channel);
        }
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'-';
        if !(1..=128).contains(&name.len()) || !name.bytes().all(is_allowed) {
            return None;
        }
        let mut added = CUSTOM_NAMES.write();
        if !added.contains(&name) && added.len() < MAX_CUSTOM_CHANNELS {
            added.push(String::leak(name.into()));
        }
        drop(added);
        Self::lookup(name)
    }

    pub(super) fn standard(number: u8) -> Option<Self> {
        (usize::from(number) < STANDARD.len()).then_some(Self(number.into()))
    }

    pub(super) fn standard_number(self) -> Option<u8> {
        (usize::from(self.0) < STANDARD.len()).then_some(self.0 as u8)
    }

    /// The name on the wire.
    pub fn name(self) -> &'static str {
        let index = usize::from(self.0);
        STANDARD.get(index).copied().unwrap_or_else(|| CUSTOM_NAMES.read()[index - STANDARD.len()])
    }
}

impl fmt::Display for Channel {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

/// An added channel is stored by name, since its handle differs from one process to the next.
#[derive(Serialize, Deserialize)]
enum Stored<'a> {
    User,
    Agent,
    System,
    AudioIn,
    AudioOut,
    Added(&'a str),
}

impl Serialize for Channel {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self::USER => Stored::User,
            Self::AGENT => Stored::Agent,
            Self::SYSTEM => Stored::System,
            Self::AUDIO_IN => Stored::AudioIn,
            Self::AUDIO_OUT => Stored::AudioOut,
            added => Stored::Added(added.name()),
        }
        .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Channel {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(match Stored::deserialize(deserializer)? {
            Stored::User => Self::USER,
            Stored::Agent => Self::AGENT,
            Stored::System => Self::SYSTEM,
            Stored::AudioIn => Self::AUDIO_IN,
            Stored::AudioOut => Self::AUDIO_OUT,
            Stored::Added(name) => Self::intern(name).ok_or_else(|| de::Error::custom("not a channel name"))?,
        })
    }
}

/// One channel of a gateway.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChannelSpec {
    /// Its name.
    pub channel: Channel,
    /// The side that sends on it, or `None` for both.
    pub sender: Option<PeerRole>,
    /// The maximum unconsumed frames and bytes.
    pub quota: Credit,
}

/// The channels of a gateway.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Channels(Vec<ChannelSpec>);

impl Default for Channels {
    fn default() -> Self {
        let (text, system, audio) =
            (Credit::new(100, 1 << 20), Credit::new(50, 512 << 10), Credit::new(1000, 10 << 20));
        let spec = |channel, sender, quota| ChannelSpec { channel, sender, quota };
        Self(vec![
            spec(Channel::USER, Some(PeerRole::Client), text),
            spec(Channel::AGENT, Some(PeerRole::Agent), text),
            spec(Channel::SYSTEM, None, system),
            spec(Channel::AUDIO_IN, Some(PeerRole::Client), audio),
            spec(Channel::AUDIO_OUT, Some(PeerRole::Agent), audio),
        ])
    }
}

impl Channels {
    /// Adds a channel, or replaces the one of that name.
    pub fn set(&mut self, spec: ChannelSpec) {
        match self.0.iter_mut().find(|known| known.channel == spec.channel) {
            Some(known) => *known = spec,
            None => self.0.push(spec),
        }
    }

    /// Every channel.
    pub fn iter(&self) -> impl Iterator<Item = &ChannelSpec> {
        self.0.iter()
    }

    /// The channel's settings, if this gateway has it.
    pub fn get(&self, channel: Channel) -> Option<&ChannelSpec> {
        self.0.iter().find(|spec| spec.channel == channel)
    }

    /// The error for a channel that this gateway does not have.
    pub fn unknown_channel_error(&self, name: &str) -> Fault {
        let known: Vec<&str> = self.0.iter().map(|spec| spec.channel.name()).collect();
        let name: String = name.chars().take(128).collect();
        Fault::new(
            ErrorCode::ProtocolViolation,
            format!("unknown channel {name:?}; the channels are {}", known.join(", ")),
        )
    }

    /// The credit that every channel can start with.
    pub fn min_quota(&self) -> Credit {
        self.0.iter().fold(Credit::UNLIMITED, |minimum, spec| {
            Credit::new(minimum.frames.min(spec.quota.frames), minimum.bytes.min(spec.quota.bytes))
        })
    }
}
