//! Appends that limit a list's length or capacity.

use std::collections::VecDeque;

/// Appends `item` to `list`, after removing the oldest item if `list` has `max_len` items.
pub(super) fn push_bounded<T>(list: &mut Vec<T>, item: T, max_len: usize) {
    if list.len() >= max_len {
        list.remove(0);
    }
    list.push(item);
}

/// Appends `item` to `queue`. The first allocation has one slot, not four, since many conversations stay that short.
pub(super) fn push_back_compactly<T>(queue: &mut VecDeque<T>, item: T) {
    if queue.capacity() == 0 {
        queue.reserve_exact(1);
    }
    queue.push_back(item);
}
