//! The credit that this end has granted to the peer.

use super::{FrameSink, Policy};
use crate::wire::{Channel, Credit};
use smallvec::SmallVec;

/// Each socket starts with new credit and free retransmissions. To keep reconnects from bypassing the quota, no frame
/// is accepted while this many quotas of bytes are unconsumed.
const MAX_UNCONSUMED_QUOTAS: i64 = 16;

#[derive(Debug, Default)]
pub(super) struct ReceiveWindow {
    /// Only the channels that have been used.
    windows: SmallVec<ChannelWindow, 1>,
}

#[derive(Debug)]
struct ChannelWindow {
    channel: Channel,
    quota: Credit,
    balance: Credit,
    /// Whether the advertised credit still has to be raised to the channel's own.
    is_new: bool,
}

impl ReceiveWindow {
    pub fn can_accept(&self, channel: Channel, is_free: bool, policy: &Policy, sink: &impl FrameSink) -> bool {
        let Some(quota) = policy.quota(channel).filter(|_| policy.is_gateway()) else { return true };
        let unconsumed = sink.unconsumed(channel);
        if (quota - unconsumed).is_available() {
            return true;
        }
        let has_credit = self.windows.iter().all(|window| window.channel != channel || window.balance.is_available());
        (is_free || has_credit) && unconsumed.bytes < quota.bytes.saturating_mul(MAX_UNCONSUMED_QUOTAS)
    }

    pub fn charge(&mut self, channel: Channel, cost: Credit, policy: &Policy) {
        if let Some(window) = self.windows.iter_mut().find(|window| window.channel == channel) {
            window.balance -= cost;
        } else if let (Some(quota), Some(initial)) = (policy.quota(channel), policy.initial_credit()) {
            self.windows.push(ChannelWindow { channel, quota, balance: initial - cost, is_new: quota != initial });
        }
    }

    /// Grants credit in batches of half a quota. It grants sooner if the sender's credit is exhausted, or if
    /// `can_piggyback` says that a control frame is due anyway.
    pub fn poll_grant(&mut self, can_piggyback: bool, sink: &impl FrameSink) -> Option<(Channel, Credit)> {
        self.windows.iter_mut().find_map(|window| {
            let capacity = window.quota - sink.unconsumed(window.channel);
            let pending = (capacity - window.balance).positive();
            let is_batch =
                pending.frames > (window.quota.frames - 1) / 2 || pending.bytes > (window.quota.bytes - 1) / 2;
            let is_due = is_batch || can_piggyback || window.is_new || !window.balance.is_available();
            (is_due && capacity.is_available() && pending != Credit::default()).then(|| {
                window.balance += pending;
                window.is_new = false;
                (window.channel, pending)
            })
        })
    }
}
