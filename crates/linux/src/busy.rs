//! Finding out who keeps a device, a file or a mount busy. No filesystem on one of mica's own
//! devices is read, since that could block.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, StatxFlags, makedev, statx};

use crate::block_device::BlockDevice;
use crate::mount_table::{self, Entry};

const MAX_NAMED: usize = 8;

fn processes() -> impl Iterator<Item = PathBuf> {
    let is_other = |entry: &fs::DirEntry| {
        let pid = entry.file_name().to_str().and_then(|name| name.parse::<u32>().ok());
        pid.is_some_and(|pid| pid != std::process::id())
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().filter(is_other).map(|entry| entry.path())
}

fn describe(process: &Path) -> String {
    let name = fs::read_to_string(process.join("comm")).unwrap_or_default();
    let pid = process.file_name().unwrap_or_default().display();
    format!("{} (pid {pid})", name.trim().escape_debug())
}

fn descriptors(process: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(process.join("fd")).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn is_node_of(path: &Path, number: u64) -> bool {
    statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE).is_ok_and(|found| {
        FileType::from_raw_mode(found.stx_mode.into()) == FileType::BlockDevice
            && makedev(found.stx_rdev_major, found.stx_rdev_minor) == number
    })
}

/// Lists the processes that have the device open.
pub fn of_device(device: &BlockDevice) -> Vec<String> {
    processes()
        .filter(|process| descriptors(process).any(|link| is_node_of(&link, device.number)))
        .map(|it| describe(&it))
        .collect()
}

/// Lists the paths to which a node of the device `number` is bound from `folder`, which is relative
/// to `/dev`. Such a path leads to whichever device has that number.
pub fn binds_of_node(folder: &str, number: u64) -> Vec<PathBuf> {
    let (folder, mounts) = (Path::new("/").join(folder), mount_table::read().into_iter());
    let bound =
        mounts.filter(|it| it.filesystem.ends_with("tmpfs") && it.root.starts_with(&folder));
    bound.map(|it| it.dir).filter(|dir| is_node_of(dir, number)).collect()
}

/// Lists the processes that have the file open or mapped. The file is a mount of its own, so it is
/// recognised by its filesystem, whichever path they used.
pub fn of_file(path: &Path) -> Vec<String> {
    let filesystem = |path: &Path| {
        let found = statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE).ok()?;
        Some(format!("{:02x}:{:02x}", found.stx_dev_major, found.stx_dev_minor))
    };
    let Some(own) = filesystem(path) else { return Vec::new() };
    let uses_it = |process: &PathBuf| {
        let maps = fs::read_to_string(process.join("maps")).unwrap_or_default();
        maps.lines().any(|line| line.split(' ').nth(3) == Some(&own))
            || descriptors(process).any(|link| filesystem(&link).as_ref() == Some(&own))
    };
    processes().filter(uses_it).map(|process| describe(&process)).collect()
}

/// Lists the device's mounts in all namespaces but this process's own.
pub fn foreign_mounts(device: &BlockDevice) -> Vec<Entry> {
    let mut seen: HashSet<_> = fs::read_link("/proc/self/ns/mnt").into_iter().collect();
    let namespaces =
        processes().filter(|it| fs::read_link(it.join("ns/mnt")).is_ok_and(|id| seen.insert(id)));
    namespaces
        .flat_map(|process| mount_table::of_process(&process))
        .filter(|entry| entry.is_on(device))
        .collect()
}

/// Lists what holds the device from within the kernel: mounts of other namespaces, and stacked devices.
pub fn holders_of_device(device: &BlockDevice) -> Vec<String> {
    let mounts = foreign_mounts(device).into_iter();
    let mounts = mounts
        .map(|it| format!("a mount on {} that {} sees", it.dir.display(), describe(&it.process)));
    let stacked =
        fs::read_dir(format!("/sys/block/{}/holders", device.kernel_name)).into_iter().flatten();
    mounts.chain(stacked.flatten().map(|it| format!("/dev/{}", it.file_name().display()))).collect()
}

/// Lists the processes and the mounts that use something below `dir`. Mounts on the `own` folders
/// are left out.
pub fn of_mount(dir: &Path, own: &[PathBuf]) -> Vec<String> {
    let is_below = |link: PathBuf| fs::read_link(link).is_ok_and(|target| target.starts_with(dir));
    let maps_it = |process: &Path| {
        let maps = fs::read_to_string(process.join("maps")).unwrap_or_default();
        maps.lines()
            .filter_map(|line| line.get(line.find('/')?..))
            .any(|it| Path::new(it).starts_with(dir))
    };
    let uses_it = |process: &PathBuf| {
        ["cwd", "root"]
            .map(|link| process.join(link))
            .into_iter()
            .chain(descriptors(process))
            .any(is_below)
            || maps_it(process)
    };
    let nested = mount_table::read()
        .into_iter()
        .filter(|it| it.dir.starts_with(dir) && !own.contains(&it.dir));
    let nested = nested.map(|entry| format!("the mount on {}", entry.dir.display()));
    processes().filter(uses_it).map(|process| describe(&process)).chain(nested).collect()
}

/// Joins the users for a message. If none was found, the kernel itself must be the user.
pub fn list(users: &[String]) -> String {
    match users.len() {
        0 => "the kernel, as for swap, a loop device, or a filesystem that was unmounted while frozen (mount and thaw that)".into(),
        1..=MAX_NAMED => users.join(", "),
        count => format!("{} and {} more", users[..MAX_NAMED].join(", "), count - MAX_NAMED),
    }
}
