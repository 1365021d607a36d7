//! A thread-local pool of byte buffers. Pooled buffers are already grown and cached, and an idle conversation holds none.

use std::cell::RefCell;

/// A thread retains at most 4 MiB.
const MAX_POOLED_BUFFERS: usize = 256;
const MAX_BUFFER_BYTES: usize = 16 << 10;

thread_local! {
    static POOL: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// Returns an empty buffer.
pub(crate) fn take() -> Vec<u8> {
    POOL.with_borrow_mut(Vec::pop).unwrap_or_default()
}

pub(crate) fn recycle(mut buffer: Vec<u8>) {
    if (1..=MAX_BUFFER_BYTES).contains(&buffer.capacity()) {
        buffer.clear();
        POOL.with_borrow_mut(|pool| pool.extend((pool.len() < MAX_POOLED_BUFFERS).then_some(buffer)));
    }
}
