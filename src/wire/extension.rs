//! Protocol extensions, which a peer requests with `capabilities.extensions` in its `HAI`.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::fmt;

/// An addition to HAIP 1.1.2. Each discriminant is a stored code, which must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extension {
    /// Request messages, `EVENT` and `MESSAGE_IMPORT`.
    Chat = 0,
    /// `TOOL_ASSIGN`.
    ToolAssignment = 1,
    /// The envelope field `sender`.
    Sender = 2,
    /// `HISTORY_END`.
    HistoryEnd = 3,
}

impl Extension {
    /// Every extension.
    pub const ALL: [Self; 4] = [Self::Chat, Self::ToolAssignment, Self::Sender, Self::HistoryEnd];

    /// The name on the wire.
    pub fn name(self) -> &'static str {
        match self {
            Self::Chat => "chat",
            Self::ToolAssignment => "tool_assignment",
            Self::Sender => "sender",
            Self::HistoryEnd => "history_end",
        }
    }
}

/// A set of extensions. In JSON it is an array of names, of which unknown ones are ignored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ExtensionSet(u32);

impl ExtensionSet {
    /// The empty set.
    pub const NONE: Self = Self(0);
    /// The extensions that the gateway grants. A built-in agent has all of them.
    pub const SUPPORTED: Self = Self::NONE
        .with(Extension::Chat)
        .with(Extension::ToolAssignment)
        .with(Extension::Sender)
        .with(Extension::HistoryEnd);

    /// The set with `extension` added.
    #[must_use]
    pub const fn with(self, extension: Extension) -> Self {
        Self(self.0 | 1 << extension as u8)
    }

    /// Whether `extension` is in the set.
    #[inline]
    pub fn contains(self, extension: Extension) -> bool {
        self.0 & 1 << extension as u8 != 0
    }

    /// The extensions that are in both sets.
    #[must_use]
    pub fn intersection(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    /// Whether the set has no extension.
    pub fn is_empty(&self) -> bool {
        self.0 == 0
    }

    /// The extensions in the set.
    pub fn iter(self) -> impl Iterator<Item = Extension> {
        Extension::ALL.into_iter().filter(move |extension| self.contains(*extension))
    }

    /// Bit *n* is the extension with stored code *n*.
    pub(crate) fn bits(self) -> u32 {
        self.0
    }

    pub(crate) fn from_bits(bits: u32) -> Self {
        Self(bits)
    }
}

impl fmt::Display for Extension {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

impl FromIterator<Extension> for ExtensionSet {
    fn from_iter<I: IntoIterator<Item = Extension>>(extensions: I) -> Self {
        extensions.into_iter().fold(Self::NONE, Self::with)
    }
}

impl Serialize for ExtensionSet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.iter().map(Extension::name).collect::<Vec<_>>().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for ExtensionSet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let names = Vec::<String>::deserialize(deserializer)?;
        Ok(Extension::ALL.into_iter().filter(|extension| names.iter().any(|name| name == extension.name())).collect())
    }
}
