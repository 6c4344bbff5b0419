//! Letting a process outlive the container that starts it.
//!
//! A runtime ends a container by killing its cgroup, and then deletes its root filesystem. So the
//! process needs a cgroup of the host and a copy of that filesystem. It cannot leave its PID and
//! network namespaces, so the container has to share the host's.

mod cgroup;
mod root_copy;

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub use cgroup::join_host_cgroup;
pub use root_copy::RootCopy;
use rustix::thread::move_into_link_name_space;

use crate::{Error, ErrorKind, Result};

/// The process that stands for the host.
const INIT: u32 = 1;

/// Returns the path by which a container reaches a file of the host.
pub fn host_path(path: impl AsRef<Path>) -> PathBuf {
    let path = path.as_ref();
    Path::new("/proc/1/root").join(path.strip_prefix("/").unwrap_or(path))
}

fn namespace(pid: u32, kind: &str) -> PathBuf {
    format!("/proc/{pid}/ns/{kind}").into()
}

fn shares(pid: u32, kind: &str) -> Result<bool> {
    let inode = |path: PathBuf| Ok(path.metadata().map_err(Error::file("read", &path))?.ino());
    let [own, other]: [Result<u64>; 2] =
        [std::process::id(), pid].map(|pid| inode(namespace(pid, kind)));
    Ok(own? == other?)
}

fn enter(pid: u32, kind: &str) -> Result<()> {
    let path = namespace(pid, kind);
    let enter = || Ok(move_into_link_name_space(File::open(&path)?.as_fd(), None)?);
    enter().map_err(Error::file("enter", &path))
}

pub fn shares_mounts_with(pid: u32) -> Result<bool> {
    shares(pid, "mnt")
}

/// Moves into the mount namespace of the process `pid`. The caller must have only one thread.
pub fn enter_mounts_of(pid: u32) -> Result<()> {
    enter(pid, "mnt")
}

/// Checks that this is a container which a process can outlive.
pub fn check() -> Result<()> {
    let needs = |what: &str| {
        ErrorKind::Refused.error(format!(
            "the daemon could not outlive this container. Run the command in a container {what}."
        ))
    };
    let privileged = |_| needs("that is privileged");
    if shares(INIT, "mnt").map_err(privileged)? {
        return Err(needs("that has the host's PID namespace"));
    }
    if !shares(INIT, "net").map_err(privileged)? {
        return Err(needs("that has the host's network"));
    }
    Ok(())
}
