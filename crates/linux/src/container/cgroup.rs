//! Leaving a container's cgroups.

use std::fs;
use std::io;

use super::{INIT, enter, host_path};
use crate::{Error, ErrorKind, Result, mount_table};

const HIERARCHIES: &str = "/sys/fs/cgroup";

/// Moves this process into the host's cgroup `name`, which is made if it is missing. In each
/// hierarchy of version 1 it moves to the top instead, since a new cpuset there would have no CPUs.
pub fn join_host_cgroup(name: &str) -> Result<()> {
    // The kernel may refuse a move to a cgroup that the caller's namespace does not show.
    enter(INIT, "cgroup")?;
    let mounts = mount_table::of_process("/proc/1".as_ref());
    let folders: Vec<_> = (mounts.iter().filter(|mount| mount.dir.starts_with(HIERARCHIES)))
        .filter_map(|mount| match mount.filesystem.as_str() {
            "cgroup2" => Some(host_path(mount.dir.join(name))),
            "cgroup" => Some(host_path(&mount.dir)),
            _ => None,
        })
        .collect();
    if folders.is_empty() {
        return Err(ErrorKind::Refused.error(format!(
            "the host has no cgroups in {HIERARCHIES}, so the daemon cannot leave the container's. Mount them there."
        )));
    }
    for folder in folders {
        let join = || -> io::Result<()> {
            fs::create_dir_all(&folder)?;
            fs::write(folder.join("cgroup.procs"), std::process::id().to_string())
        };
        join().map_err(Error::file("join the cgroup", &folder))?;
    }
    Ok(())
}
