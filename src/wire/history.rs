//! The `history` parameter of a client's URL.

use serde::{Deserialize, Serialize};

/// Which history a new session receives.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum History {
    /// Each message with its parts merged, with run and tool frames in place.
    #[default]
    Compact,
    /// The same, from after this message.
    After(String),
    /// Only what is still open.
    None,
    /// The original frames, as far as they are retained.
    All,
}

impl std::str::FromStr for History {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match (text, text.strip_prefix("after:")) {
            ("compact", _) => Ok(Self::Compact),
            ("none", _) => Ok(Self::None),
            ("all", _) => Ok(Self::All),
            (_, Some(id)) if !id.is_empty() => Ok(Self::After(id.into())),
            _ => Err("history must be compact, after:MESSAGE_ID, none or all"),
        }
    }
}

impl std::fmt::Display for History {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Compact => formatter.write_str("compact"),
            Self::After(id) => write!(formatter, "after:{id}"),
            Self::None => formatter.write_str("none"),
            Self::All => formatter.write_str("all"),
        }
    }
}
