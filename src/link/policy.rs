//! How the gateway's end of a link differs from a peer's.

use crate::wire::{Channel, Channels, Credit, ErrorCode, Fault, PeerRole};

/// What a link allows its peer to send.
#[derive(Debug)]
pub enum Policy {
    /// The gateway's end, which enforces the protocol.
    Gateway {
        /// The gateway's channels.
        channels: Channels,
        /// The peer's role.
        peer: PeerRole,
    },
    /// A client's or worker's end, which accepts any frame and recovers where it can.
    Peer {
        /// The maximum unconsumed on each channel, or `None` for no limit.
        quota: Option<Credit>,
    },
}

impl Policy {
    /// The credit that each channel starts with, as advertised in `HAI`.
    pub fn initial_credit(&self) -> Option<Credit> {
        match self {
            Self::Gateway { channels, .. } => Some(channels.min_quota()),
            Self::Peer { quota } => *quota,
        }
    }

    pub(super) fn quota(&self, channel: Channel) -> Option<Credit> {
        match self {
            Self::Gateway { channels, .. } => channels.get(channel).map(|spec| spec.quota),
            Self::Peer { quota } => *quota,
        }
    }

    pub(super) fn check_sender(&self, channel: Channel) -> Option<Fault> {
        let Self::Gateway { channels, peer } = self else { return None };
        let owner = match channels.get(channel)?.sender.filter(|sender| sender != peer)? {
            PeerRole::Client => "clients send",
            PeerRole::Agent => "the agent sends",
        };
        Some(Fault::new(ErrorCode::Unauthorized, format!("only {owner} on {channel}")))
    }

    pub(super) fn is_gateway(&self) -> bool {
        matches!(self, Self::Gateway { .. })
    }

    /// An agent is exempt: its frames wait only for the store, whose latency it does not control.
    pub(super) fn enforces_credit(&self) -> bool {
        matches!(self, Self::Gateway { peer: PeerRole::Client, .. })
    }
}
