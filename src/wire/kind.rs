//! Frame types.

use super::Extension;
use serde::{Deserialize, Serialize};
use std::fmt;

macro_rules! kinds {
    ($($variant:ident = $code:literal $name:literal,)*) => {
        /// A frame's `type`. Each discriminant is a stored code, which must not change.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub enum Kind {
            $(#[doc = concat!("`", $name, "`")] $variant = $code,)*
        }

        impl Kind {
            /// Every type.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name on the wire.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// The type with this name on the wire.
            pub fn from_name(name: &str) -> Option<Self> {
                match name { $($name => Some(Self::$variant),)* _ => None }
            }

            /// The type with this stored code.
            #[inline]
            pub(crate) fn from_code(code: u8) -> Option<Self> {
                match code { $($code => Some(Self::$variant),)* _ => None }
            }
        }

        const ALL_BITS: u32 = 0 $(| 1 << $code)*;
    };
}

kinds! {
    Hai = 0 "HAI",
    Ping = 1 "PING",
    Pong = 2 "PONG",
    Error = 3 "ERROR",
    ReplayRequest = 4 "REPLAY_REQUEST",
    FlowUpdate = 5 "FLOW_UPDATE",
    PauseChannel = 6 "PAUSE_CHANNEL",
    ResumeChannel = 7 "RESUME_CHANNEL",
    MessageStart = 8 "MESSAGE_START",
    MessagePart = 9 "MESSAGE_PART",
    MessageEnd = 10 "MESSAGE_END",
    AudioChunk = 11 "AUDIO_CHUNK",
    RunStarted = 12 "RUN_STARTED",
    RunFinished = 13 "RUN_FINISHED",
    RunCancel = 14 "RUN_CANCEL",
    RunError = 15 "RUN_ERROR",
    ToolCall = 16 "TOOL_CALL",
    ToolUpdate = 17 "TOOL_UPDATE",
    ToolDone = 18 "TOOL_DONE",
    ToolCancel = 19 "TOOL_CANCEL",
    ToolList = 20 "TOOL_LIST",
    ToolSchema = 21 "TOOL_SCHEMA",
    Event = 22 "EVENT",
    MessageImport = 23 "MESSAGE_IMPORT",
    ToolAssign = 24 "TOOL_ASSIGN",
    HistoryEnd = 25 "HISTORY_END",
}

impl Kind {
    /// Whether frames of this type are logged and forwarded. The others are control frames.
    pub fn is_data(self) -> bool {
        self.is_message()
            || self.is_tool()
            || self.ends_run()
            || matches!(self, Self::AudioChunk | Self::RunStarted | Self::RunCancel)
            || matches!(self, Self::Event | Self::MessageImport | Self::ToolAssign)
    }

    /// The extension that adds this type, or `None` for a type of HAIP 1.1.2.
    #[inline]
    pub fn extension(self) -> Option<Extension> {
        match self {
            Self::Event | Self::MessageImport => Some(Extension::Chat),
            Self::ToolAssign => Some(Extension::ToolAssignment),
            Self::HistoryEnd => Some(Extension::HistoryEnd),
            _ => None,
        }
    }

    /// `MESSAGE_START`, `MESSAGE_PART` or `MESSAGE_END`.
    pub fn is_message(self) -> bool {
        matches!(self, Self::MessageStart | Self::MessagePart | Self::MessageEnd)
    }

    /// Whether the `sender` extension adds its field to this type. A part has its message's sender, and an `EVENT` the
    /// agent's.
    #[inline]
    pub fn has_sender(self) -> bool {
        !matches!(self, Self::MessagePart | Self::Event | Self::Error)
    }

    /// Any `TOOL_*` of HAIP 1.1.2.
    pub fn is_tool(self) -> bool {
        matches!(
            self,
            Self::ToolCall | Self::ToolUpdate | Self::ToolDone | Self::ToolCancel | Self::ToolList | Self::ToolSchema
        )
    }

    /// `RUN_FINISHED` or `RUN_ERROR`.
    pub fn ends_run(self) -> bool {
        matches!(self, Self::RunFinished | Self::RunError)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

/// A set of frame types, as in `accept_events`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FrameTypeSet(u32);

impl FrameTypeSet {
    /// Every type.
    pub const ALL: Self = Self(ALL_BITS);

    /// The types of HAIP 1.1.2, which are the only ones that its schema allows in `accept_events`.
    pub fn standard() -> Self {
        Self::ALL.iter().filter(|kind| kind.extension().is_none()).collect()
    }

    /// Bit *n* is the type with stored code *n*.
    pub(crate) fn bits(self) -> u32 {
        self.0
    }

    pub(crate) fn from_bits(bits: u32) -> Self {
        Self(bits)
    }

    /// Whether `kind` is in the set.
    pub fn contains(self, kind: Kind) -> bool {
        self.0 & 1 << kind as u8 != 0
    }

    /// The types in the set.
    pub fn iter(self) -> impl Iterator<Item = Kind> {
        Kind::ALL.iter().copied().filter(move |kind| self.contains(*kind))
    }
}

impl FromIterator<Kind> for FrameTypeSet {
    fn from_iter<I: IntoIterator<Item = Kind>>(kinds: I) -> Self {
        Self(kinds.into_iter().fold(0, |bits, kind| bits | 1 << kind as u8))
    }
}
