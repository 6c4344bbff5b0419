//! What io_uring does for a front end: it runs a planned read's transfers later, and in any order.

use std::cell::RefCell;
use std::os::fd::RawFd;
use std::sync::Weak;
use std::time::Duration;

use mica_engine::Block;
use mica_engine::files::{File, Wait};

thread_local! {
    /// A simulation runs on one thread. A descriptor is an index here.
    static FILES: RefCell<Vec<Weak<dyn File>>> = RefCell::default();
}

pub(super) fn new_descriptor(file: Weak<dyn File>) -> RawFd {
    FILES.with_borrow_mut(|files| {
        files.push(file);
        files.len() as RawFd - 1
    })
}

/// Each transfer takes `pause`. `None` means that the read has to be deferred.
pub async fn read_on_ring(
    disk: &dyn Block,
    offset: u64,
    len: usize,
    pause: Duration,
) -> Option<Vec<u8>> {
    let plan = disk.plan_read(offset, len)?;
    let mut buffer = vec![0xdd; plan.buffer_bytes()];
    for transfer in plan.transfers().iter().rev() {
        tokio::time::sleep(pause).await;
        let file = FILES.with_borrow(|files| files[transfer.descriptor as usize].upgrade());
        let file = file.expect("a plan keeps its files open");
        file.read_at(&mut buffer[transfer.into.clone()], transfer.at, Wait::Yes).ok()?;
    }
    plan.finish(&mut buffer).map(|data| buffer[data].to_vec())
}
