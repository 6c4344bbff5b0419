//! The real engine in a simulated world: its time, SSD and network are under the test's control.

#![allow(clippy::unwrap_used, reason = "these are tests")]

mod adoption;
mod aged;
mod cache;
mod calls;
mod checkpoint;
mod cold;
mod compaction;
mod copy;
mod crash;
mod device;
mod device_faults;
mod device_random;
mod device_restart;
mod diff;
mod ephemeral;
mod faults;
mod gc;
mod groups;
mod history;
mod hot_set;
mod import;
mod interrupted;
mod io;
mod map;
mod mirror;
mod moves;
mod names;
mod ownership;
mod peer_cache;
mod policy;
mod pressure;
mod profile;
mod quota;
mod random;
mod rename;
mod restore;
mod ring;
mod sharing;
mod slowdown;
mod snapshots;
mod stores;
mod verify;
mod warm;

use std::sync::Arc;
use std::time::Duration;

use mica_engine::settings::Edit;
use mica_engine::{AttachOptions, Block, Change, Disk, GcOptions, ImportBase, IoError, Source};
use mica_store::gc::Report;
use mica_store::{Problem, Subject, Verifier};
use mica_testkit::sim::{Faults, Request, SimNode, Verb, World, name, read_on_ring};

const GIB: u64 = 1 << 30;
/// In seconds.
const DAY: u64 = 24 * 3600;
/// Deletes all that it may.
const EAGER: GcOptions =
    GcOptions { grace: Duration::ZERO, keep: Some(Duration::ZERO), dry_run: false, force: false };

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn down() -> Faults {
    Faults { down: true, ..Faults::default() }
}

fn hung() -> Faults {
    Faults { hung: true, ..Faults::default() }
}

/// Such requests wait, if their key holds `text`.
fn held(verb: Verb, text: &'static str) -> Faults {
    Faults { held: Some((verb, text)), ..Faults::default() }
}

/// 30 ms away.
fn link(bytes_per_second: u64) -> Faults {
    Faults { latency_ms: 30, bytes_per_second, ..Faults::default() }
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
        return Ok(buffer);
    }
    // Some reads are made as where io_uring is not permitted.
    let pause_ms = (offset + len) as u64 / 512 % 5;
    if pause_ms < 4
        && let Some(data) =
            read_on_ring(disk, offset as u64, len, Duration::from_millis(pause_ms)).await
    {
        return Ok(data);
    }
    disk.read(offset as u64, len).await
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
    let options = AttachOptions { read_only: true, ..Default::default() };
    world.node().await.engine().attach(&name(disk), options).await.unwrap()
}

/// The GETs of frames since the last call: how many, and their bytes.
fn downloads(node: &SimNode) -> (usize, usize) {
    let has_frames = |it: &Request| {
        ["chunks/", "packs/", "profiles/"].iter().any(|folder| it.key.starts_with(folder))
    };
    let mut gets = node.bucket.take_requests();
    gets.retain(|request| request.verb == Verb::Get && has_frames(request));
    (gets.len(), gets.iter().map(|get| get.bytes).sum())
}

async fn import(node: &SimNode, snapshot: &str, bytes: &[u8], base: Option<ImportBase>) {
    let mut import = node.engine().import(&name(snapshot), base.as_ref()).await.unwrap();
    for (number, piece) in
        bytes.chunks(1 << 20).enumerate().filter(|(_, it)| !mica_format::is_zero(it))
    {
        import.write((number as u64) << 20, piece).await.unwrap();
    }
    import.finish(bytes.len() as u64).await.unwrap();
}

/// A new fork of the snapshot, attached.
async fn fork(node: &SimNode, snapshot: &str, disk: &str, prefetch: usize) -> Arc<Disk> {
    let (engine, source) = (node.engine(), Source::Snapshot(name(snapshot)));
    engine.create_disk(&name(disk), &source, &Default::default()).await.unwrap();
    engine.attach(&name(disk), AttachOptions { prefetch, ..Default::default() }).await.unwrap()
}

/// Attaches with prefetch, as the daemon does by default.
async fn resume(node: &SimNode, disk: &str, force: bool) -> Arc<Disk> {
    let options = AttachOptions { prefetch: 4, force, ..Default::default() };
    node.engine().attach(&name(disk), options).await.unwrap()
}

/// Reads and checks a page at each of the `offsets`, one at a time.
async fn read_pages(disk: &Disk, data: &[u8], offsets: impl IntoIterator<Item = usize>) {
    for at in offsets {
        mica_testkit::assert_same(&read(disk, at, 4096).await, &data[at..][..4096]);
    }
}

async fn take_over(node: &SimNode, disk: &str) -> Arc<Disk> {
    node.engine()
        .attach(&name(disk), AttachOptions { force: true, ..Default::default() })
        .await
        .unwrap()
}

async fn collect(node: &SimNode, options: GcOptions) -> Report {
    node.engine().collect(options).await.unwrap().0
}

async fn problems(world: &World, disk: &str) -> Vec<Problem> {
    Verifier::new(&world.store(), true).check(&Subject::disk(&name(disk))).await.unwrap()
}

fn flip_a_bit(world: &World, key: &str, at: usize) {
    let mut object = world.bucket.object(key).unwrap();
    object[at] ^= 1;
    world.bucket.tamper(key, Some(object));
}
