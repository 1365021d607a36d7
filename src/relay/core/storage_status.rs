//! What clients may still store once their conversation's owner has reached the storage quota.
//!
//! Agents are never refused, so an answer that has begun is stored whole.

use crate::wire::{Body, Control, ErrorCode, Fault, Frame, InboundFrame, Kind};

/// The margin above the quota within which clients can still join, and finish what is open.
const MARGIN_SHARE: u64 = 8;
const MIN_MARGIN_BYTES: u64 = 16 << 20;
/// A frame that ends a message or a run is accepted within the margin if it is no larger than this.
const MAX_FINISHING_FRAME_BYTES: u64 = 4 << 10;
/// What a connection may send once the margin is used up: enough to read an answer to its end.
const MAX_OVERDRAFT_BYTES: u32 = 64 << 10;
/// What is stored for a frame beside its payload, such as the `PONG` or the `ERROR` that answers it.
const FRAME_OVERHEAD_BYTES: u32 = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum StorageStatus {
    #[default]
    Available,
    /// New data is refused.
    OverQuota(QuotaExceeded),
    /// The margin is used up too. Handshakes are refused, and a session that goes on sending is closed.
    Exhausted(QuotaExceeded),
}

/// Has the quota in bytes. The message is sent to the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the storage quota of {0} bytes is reached; delete a conversation, or wait until one expires")]
pub(crate) struct QuotaExceeded(u64);

impl From<QuotaExceeded> for Fault {
    fn from(error: QuotaExceeded) -> Self {
        Self::new(ErrorCode::LimitExceeded, error.to_string())
    }
}

impl StorageStatus {
    pub fn new(stored_bytes: u64, quota: u64) -> Self {
        match stored_bytes.checked_sub(quota) {
            None => Self::Available,
            Some(excess) if excess < (quota / MARGIN_SHARE).max(MIN_MARGIN_BYTES) => {
                Self::OverQuota(QuotaExceeded(quota))
            }
            Some(_) => Self::Exhausted(QuotaExceeded(quota)),
        }
    }

    pub fn check_new_data(self) -> Result<(), QuotaExceeded> {
        match self {
            Self::Available => Ok(()),
            Self::OverQuota(error) | Self::Exhausted(error) => Err(error),
        }
    }

    pub fn check_handshake(self, conversation_exists: bool) -> Result<(), QuotaExceeded> {
        if matches!(self, Self::OverQuota(_)) && conversation_exists { Ok(()) } else { self.check_new_data() }
    }

    /// Adds any `frame` of a client to its connection's `overdraft_bytes`. An error is fatal.
    #[inline]
    pub(super) fn charge_overdraft(
        self,
        frame: &InboundFrame<'_>,
        overdraft_bytes: &mut u32,
    ) -> Result<(), QuotaExceeded> {
        let Self::Exhausted(error) = self else { return Ok(()) };
        if !matches!(frame.body, Body::Control(Control::Grant(..) | Control::Pong(_))) {
            let size = u32::try_from(frame.size).unwrap_or(u32::MAX);
            *overdraft_bytes = overdraft_bytes.saturating_add(size).saturating_add(FRAME_OVERHEAD_BYTES);
        }
        if *overdraft_bytes > MAX_OVERDRAFT_BYTES { Err(error) } else { Ok(()) }
    }

    /// Checks a client's data `frame` of `size` bytes.
    #[inline]
    pub(super) fn check_frame(self, frame: &Frame<'_>, size: u64) -> Result<(), QuotaExceeded> {
        let Err(error) = self.check_new_data() else { return Ok(()) };
        let is_accepted = match frame.kind {
            // The agent's answer waits for it.
            Kind::ToolDone => true,
            Kind::MessageEnd | Kind::RunCancel | Kind::RunFinished | Kind::RunError | Kind::ToolCancel => {
                size <= MAX_FINISHING_FRAME_BYTES
            }
            _ => false,
        };
        if is_accepted { Ok(()) } else { Err(error) }
    }
}
