//! Returning free heap pages to the operating system after many conversations are unloaded, or large buffers are freed.

use crate::relay::ConversationRegistry;
use std::sync::Arc;
use std::time::Duration;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// Unloading fewer conversations frees too little memory to justify a heap traversal.
const MIN_UNLOADED_COUNT: usize = 200;
/// The same for buffers. While they are freed at a higher rate than this, their pages are about to be reused.
const MIN_RELEASED_BYTES: usize = 2 << 20;

pub(super) async fn trim_heap_periodically(registry: Arc<ConversationRegistry>) {
    let (mut peak_count, mut released_bytes) = (0, 0);
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        let live_count = registry.live_count();
        peak_count = live_count.max(peak_count);
        let recent_bytes = registry.memory().take_released_bytes();
        released_bytes += recent_bytes;
        let has_unused_buffers = released_bytes >= MIN_RELEASED_BYTES && recent_bytes < MIN_RELEASED_BYTES;
        if has_unused_buffers || peak_count - live_count >= MIN_UNLOADED_COUNT.max(live_count) {
            (peak_count, released_bytes) = (live_count, 0);
            _ = tokio::task::spawn_blocking(trim_heap).await;
        }
    }
}

/// By itself glibc returns only the top of its heap, which one live object is enough to pin.
#[allow(unsafe_code, reason = "the standard library has no equivalent of malloc_trim")]
fn trim_heap() {
    // SAFETY: it takes no pointer, and locks each arena as any allocation does.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::malloc_trim(0);
    }
}
