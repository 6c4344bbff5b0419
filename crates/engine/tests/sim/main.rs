//! The real engine in a simulated world: its time, SSD and network are under the test's control.

#![allow(clippy::unwrap_used, reason = "these are tests")]

mod cache;
mod checkpoint;
mod crash;
mod gc;
mod io;
mod map;
mod ownership;
mod pressure;
mod random;

use std::sync::Arc;
use std::time::Duration;

use mica_engine::settings::Edit;
use mica_engine::{Block, Change, Disk, IoError};
use mica_testkit::sim::{Faults, World, name};

const GIB: u64 = 1 << 30;

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn down() -> Faults {
    Faults { down: true, ..Faults::default() }
}

/// As a front end does it: in place if it can be, and otherwise by waiting.
async fn apply(disk: &Disk, change: Change<'_>) -> Result<(), IoError> {
    if disk.try_write(&[change]) == 1 { Ok(()) } else { disk.write(change).await }
}

async fn write(disk: &Disk, offset: usize, data: &[u8]) {
    apply(disk, Change::write(offset as u64, data)).await.unwrap();
}

async fn try_read(disk: &Disk, offset: usize, len: usize) -> Result<Vec<u8>, IoError> {
    let mut buffer = vec![0xee; len];
    if disk.try_read(offset as u64, &mut buffer) {
        Ok(buffer)
    } else {
        disk.read(offset as u64, len).await
    }
}

async fn read(disk: &Disk, offset: usize, len: usize) -> Vec<u8> {
    try_read(disk, offset, len).await.unwrap()
}

async fn flush(disk: &Disk) -> Result<(), IoError> {
    (disk as &dyn Block).flushed().await
}

async fn set(disk: &Disk, key: &str, value: &str) {
    disk.edit(Edit::Set(vec![(key.into(), value.into())])).await.unwrap();
}

/// Puts a detached disk with these bytes into the store.
async fn stored_disk(world: &World, disk: &str, bytes: &[u8]) {
    let node = world.node().await;
    let disk = node.create(disk, bytes.len() as u64).await;
    write(&disk, 0, bytes).await;
    disk.detach(false).await.unwrap();
}

/// The disk's newest commit, as a node that has never seen it reads it.
async fn committed(world: &World, disk: &str) -> Arc<Disk> {
    let options = mica_engine::AttachOptions { read_only: true, ..Default::default() };
    world.node().await.engine().attach(&name(disk), options).await.unwrap()
}
