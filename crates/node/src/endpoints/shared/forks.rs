//! The read-only forks of one snapshot, as one disk.

use std::sync::Arc;

use async_trait::async_trait;
use mica_block::{Block, Change, FlushDone, IoError, PlannedRead, Span};
use mica_engine::Disk;
use mica_format::Name;
use parking_lot::RwLock;

/// They all have the same bytes, so the oldest that still runs serves every read.
pub struct Forks {
    size_bytes: u64,
    disks: RwLock<Vec<Arc<Disk>>>,
}

impl Forks {
    pub fn of(disk: &Arc<Disk>) -> Arc<Self> {
        Arc::new(Self { size_bytes: disk.size_bytes(), disks: vec![disk.clone()].into() })
    }

    pub fn add(&self, disk: &Arc<Disk>) {
        self.disks.write().push(disk.clone());
    }

    pub fn remove(&self, name: &Name) {
        self.disks.write().retain(|disk| disk.name() != name);
    }

    pub fn names(&self) -> Vec<Name> {
        self.disks.read().iter().map(|disk| disk.name().clone()).collect()
    }

    pub fn has_only(&self, name: &Name) -> bool {
        self.disks.read().iter().all(|disk| disk.name() == name)
    }

    fn serving(&self) -> Option<Arc<Disk>> {
        self.disks.read().iter().find(|disk| disk.check_running().is_ok()).cloned()
    }
}

#[async_trait]
impl Block for Forks {
    fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    fn is_read_only(&self) -> bool {
        true
    }

    fn try_read_in_steps(
        &self,
        offset: u64,
        len: usize,
        step: &mut [u8],
        deliver: &mut dyn FnMut(&[u8]),
    ) -> bool {
        self.serving().is_some_and(|disk| disk.try_read_in_steps(offset, len, step, deliver))
    }

    fn plan_read(&self, offset: u64, len: usize) -> Option<Box<dyn PlannedRead>> {
        self.serving()?.plan_read(offset, len)
    }

    fn try_write(&self, _: &[Change]) -> usize {
        0
    }

    fn try_flush(&self) -> bool {
        true
    }

    async fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>, IoError> {
        loop {
            let disk = self.serving().ok_or(IoError::Failed)?;
            match disk.read(offset, len).await {
                // The fork was released meanwhile, and the users of the others must not notice.
                Err(_) if disk.check_running().is_err() => {}
                outcome => return outcome,
            }
        }
    }

    async fn write(&self, _: Change<'_>) -> Result<(), IoError> {
        Err(IoError::ReadOnly)
    }

    fn flush(&self, done: FlushDone) {
        done(Ok(()));
    }

    async fn spans(&self, _: u64, len: u64) -> Result<Vec<Span>, IoError> {
        Ok(vec![Span { len, has_data: true }])
    }
}
