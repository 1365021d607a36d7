//! The settings of a check, and the categories that select its rules.

use crate::client::TlsConfig;
use serde::Serialize;
use std::time::Duration;

/// The specification that requires a rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    /// HAIP 1 itself.
    Haip,
    /// This gateway, where HAIP leaves the case open.
    Gateway,
}

impl Origin {
    /// `haip` or `gateway`.
    pub fn name(self) -> &'static str {
        ["haip", "gateway"][self as usize]
    }
}

/// The kind of peer that is checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum PeerUnderTest {
    /// A server, for which the checker acts as a client.
    Server,
    /// A client, for which the checker acts as the server.
    Client,
}

/// The settings of a check.
#[derive(Clone, Debug)]
pub struct Options {
    /// How long a rule waits for a frame. To confirm that none is sent, it waits at least a fifth of this.
    pub timeout: Duration,
    /// How long a client has to start and connect.
    pub start_timeout: Duration,
    /// Whether the peer echoes. If not, the rules that need it are skipped.
    pub echoes: bool,
    /// The rules to run, by name or by [`Origin`]. Empty means all.
    pub only: Vec<String>,
    /// The trusted certificates for a `wss://` server.
    pub tls_config: TlsConfig,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(5),
            start_timeout: Duration::from_secs(60),
            echoes: true,
            only: Vec::new(),
            tls_config: TlsConfig::default(),
        }
    }
}
