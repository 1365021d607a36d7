//! CPU cache prefetching for the token path.
//!
//! A conversation that streams at a model's rate is evicted from the cache between frames. Its sequential cache
//! misses then take longer than the work itself, whereas prefetched lines are fetched in parallel.

use std::task::Waker;

const CACHE_LINE_BYTES: usize = 64;
const L1_CACHE: i32 = 0;
/// Prefetching more would only evict other lines.
const MAX_PREFETCH_BYTES: usize = 2048;
/// A task's header and the start of its future.
const TASK_BYTES: usize = 512;

/// An address range. The memory may have been freed since: a prefetch reads nothing and cannot fault.
#[derive(Clone, Copy)]
pub struct MemoryRegion {
    start: usize,
    length: usize,
}

impl MemoryRegion {
    /// The bytes of `value` itself, not those that it points to.
    #[inline]
    pub fn of<T: ?Sized>(value: &T) -> Self {
        Self { start: std::ptr::from_ref(value).addr(), length: size_of_val(value) }
    }

    pub fn of_task(waker: &Waker) -> Self {
        Self { start: waker.data().addr(), length: TASK_BYTES }
    }

    #[inline]
    pub fn prefetch(self) {
        let first_line = self.start / CACHE_LINE_BYTES * CACHE_LINE_BYTES;
        for line in (first_line..self.start + self.length.min(MAX_PREFETCH_BYTES)).step_by(CACHE_LINE_BYTES) {
            branches::prefetch_read_data::<u8, L1_CACHE>(std::ptr::without_provenance(line));
        }
    }
}

#[inline]
pub fn prefetch_value<T: ?Sized>(value: &T) {
    MemoryRegion::of(value).prefetch();
}

/// Prefetches the memory that the next `count` items pushed after `items` will occupy.
#[inline]
pub fn prefetch_spare_capacity<T>(items: &[T], count: usize) {
    MemoryRegion { start: items.as_ptr_range().end.addr(), length: count * size_of::<T>() }.prefetch();
}
