//! The credit and pauses that the peer has granted to this end.

use crate::wire::{Channel, Credit, ErrorCode, Fault, Timestamp};
use smallvec::SmallVec;
use std::time::Duration;

const STARVATION_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub(super) struct SendWindow {
    initial: Option<Credit>,
    /// Only the channels that have been used.
    windows: SmallVec<ChannelWindow, 1>,
    starvation: CreditStarvation,
}

#[derive(Debug)]
struct ChannelWindow {
    channel: Channel,
    balance: Credit,
    /// The highest `balance.frames` so far, which estimates the channel's quota.
    peak_frames: i64,
    is_paused: bool,
}

/// Detects a peer that advertised an initial credit and never grants more.
#[derive(Clone, Copy, Debug, Default)]
enum CreditStarvation {
    #[default]
    Undetected,
    Since(Timestamp, Channel),
    Resolved,
}

impl SendWindow {
    pub fn new(initial: Option<Credit>) -> Self {
        Self { initial, ..Self::default() }
    }

    fn channel_mut(&mut self, channel: Channel) -> &mut ChannelWindow {
        let index = self.windows.iter().position(|window| window.channel == channel).unwrap_or_else(|| {
            let balance = self.initial.unwrap_or(Credit::UNLIMITED);
            self.windows.push(ChannelWindow { channel, balance, peak_frames: balance.frames, is_paused: false });
            self.windows.len() - 1
        });
        &mut self.windows[index]
    }

    pub fn can_send(&mut self, channel: Channel, now: Timestamp) -> bool {
        let window = self.channel_mut(channel);
        let (is_paused, has_credit) = (window.is_paused, window.balance.is_available());
        if !has_credit && matches!(self.starvation, CreditStarvation::Undetected) {
            self.starvation = CreditStarvation::Since(now, channel);
        }
        has_credit && !is_paused
    }

    pub fn charge(&mut self, channel: Channel, cost: Credit) -> bool {
        let window = self.channel_mut(channel);
        window.balance -= cost;
        window.balance.is_available()
    }

    pub fn grant(&mut self, channel: Channel, credit: Credit) {
        if credit != Credit::default() {
            self.starvation = CreditStarvation::Resolved;
            let window = self.channel_mut(channel);
            window.balance += credit;
            window.peak_frames = window.peak_frames.max(window.balance.frames);
        }
    }

    pub fn set_paused(&mut self, channel: Channel, is_paused: bool) {
        self.channel_mut(channel).is_paused = is_paused;
    }

    pub fn resume_all(&mut self) {
        self.windows.iter_mut().for_each(|window| window.is_paused = false);
    }

    /// The number of frames whose credit is outstanding. The peer returns credit only for in-order frames.
    pub fn outstanding_frames(&self) -> u64 {
        self.windows.iter().map(|window| window.peak_frames.abs_diff(window.balance.frames)).sum()
    }

    pub fn deadline(&self) -> Option<Timestamp> {
        match self.starvation {
            CreditStarvation::Since(since, _) => Some(since + STARVATION_TIMEOUT),
            CreditStarvation::Undetected | CreditStarvation::Resolved => None,
        }
    }

    pub fn poll_warning(&mut self, now: Timestamp) -> Option<Fault> {
        let CreditStarvation::Since(since, channel) = self.starvation else { return None };
        (now >= since + STARVATION_TIMEOUT).then(|| {
            self.starvation = CreditStarvation::Resolved;
            let message = format!(
                "frames wait on {channel} because the credit in your HAI is spent: send FLOW_UPDATE with `channel`, \
                 `add_messages` and `add_bytes`, or leave `flow_control` out of your HAI"
            );
            Fault::new(ErrorCode::CreditExhausted, message)
        })
    }
}
