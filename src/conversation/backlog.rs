//! The clients' entries that no agent has been sent. Credit bounds their number and size.

use super::bounded::push_back_compactly;
use crate::format::Offset;
use crate::format::v2::macros::message;
use crate::prefetch;
use crate::wire::{Channel, Credit};
use std::collections::VecDeque;

message! {
    #[derive(Debug, Default)]
    pub(super) struct Backlog {
        /// Sorted by offset.
        1 => entries: VecDeque<BacklogEntry>,
        2 => channel_totals: Vec<(Channel, Credit)>,
    }
}

message! {
    #[derive(Clone, Copy, Debug)]
    struct BacklogEntry {
        1 => offset: Offset,
        2 => channel: Channel,
        3 => size: u32,
    }
}

impl Backlog {
    pub fn push(&mut self, offset: Offset, channel: Channel, size: u32) {
        push_back_compactly(&mut self.entries, BacklogEntry { offset, channel, size });
        match self.channel_totals.iter_mut().find(|(key, _)| *key == channel) {
            Some((_, total)) => *total += Credit::frame(size as usize),
            None => self.channel_totals.push((channel, Credit::frame(size as usize))),
        }
    }

    pub fn prefetch(&self) {
        prefetch::prefetch_value(&*self.channel_totals);
        prefetch::prefetch_spare_capacity(self.entries.as_slices().0, 1);
    }

    pub fn channel_total(&self, channel: Channel) -> Credit {
        self.channel_totals.iter().find(|(key, _)| *key == channel).map_or_else(Credit::default, |(_, total)| *total)
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn first_offset(&self) -> Option<Offset> {
        self.entries.front().map(|entry| entry.offset)
    }

    pub fn contains(&self, offset: Offset) -> bool {
        self.entries.binary_search_by_key(&offset, |entry| entry.offset).is_ok()
    }

    /// Removes the entries that `matches` selects. Returns whether there were any.
    pub fn remove_matching(&mut self, matches: impl Fn(Channel, Offset) -> bool) -> bool {
        let previous_len = self.entries.len();
        self.entries.retain(|&BacklogEntry { offset, channel, size }| {
            let is_removed = matches(channel, offset);
            if is_removed && let Some((_, total)) = self.channel_totals.iter_mut().find(|(key, _)| *key == channel) {
                *total -= Credit::frame(size as usize);
            }
            !is_removed
        });
        self.entries.len() < previous_len
    }
}
