//! Block devices and mounts. These run on this machine's kernel, and again in a guest that has ublk.

mod devices;
mod filesystems;
mod mounts;
mod restarts;

use std::any::Any;
use std::fs;
use std::sync::{PoisonError, RwLock};

use mica_testkit::real::is_root_or_skip;

use crate::*;

static KERNEL: RwLock<()> = RwLock::new(());

/// A test's right to make devices. `None` if it has to be skipped.
pub fn share_kernel() -> Option<impl Any> {
    let shared = || KERNEL.read().unwrap_or_else(PoisonError::into_inner);
    is_root_or_skip("make block devices").then(shared)
}

/// For a test that counts devices, or makes a namespace, which would hold the others' mounts.
pub fn own_kernel() -> Option<impl Any> {
    let owned = || KERNEL.write().unwrap_or_else(PoisonError::into_inner);
    is_root_or_skip("make block devices").then(owned)
}

/// Makes the disk `d`, and mounts it on `mnt` in the node's folder.
#[track_caller]
pub fn mount_new(node: &Node, filesystem: &str) {
    node.run("disk create d --size 512M");
    assert_eq!(node.run(&format!("disk mount d mnt --fs {filesystem}"))["formatted"], true);
}

fn has_ublk() -> bool {
    fs::exists("/dev/ublk-control").unwrap()
}

/// A ublk device can grow while it is in use only since Linux 6.16.
pub fn devices_grow_in_use() -> bool {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let numbers = release.split(|c: char| !c.is_ascii_digit()).take(2);
    !has_ublk() || numbers.map(|it| it.parse::<u32>().unwrap()).ge([6, 16])
}

/// Overwrites all chunk objects of a folder store.
fn scramble_chunks(node: &Node) {
    let chunks = files_below(&node.path("store/chunks"));
    assert!(!chunks.is_empty());
    chunks.iter().for_each(|(bytes, path)| fs::write(path, vec![7; *bytes as usize]).unwrap());
}
