//! The allocator. glibc's would keep the largest buffers that each of its arenas has ever held.

use std::time::Duration;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const RELEASE_INTERVAL: Duration = Duration::from_secs(5);

/// Returns memory to the kernel once it has been free for a few seconds. The allocator does that
/// only while it is being called, so an idle daemon would keep what its last load needed.
pub async fn keep_releasing() {
    loop {
        tokio::time::sleep(RELEASE_INTERVAL).await;
        mimalloc::collect(false);
    }
}
