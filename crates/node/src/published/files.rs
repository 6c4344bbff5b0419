//! The folder in `/run/mica` where a node's disks appear as regular files.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};
use rustix::mount::{MoveMountFlags, OpenTreeFlags, UnmountFlags, move_mount, open_tree, unmount};

const FOLDER: &str = "/run/mica";

/// Returns the folder that holds the files of the node with this id.
pub fn folder_of(node: &str) -> PathBuf {
    Path::new(FOLDER).join(format!("{node:.16}"))
}

/// Puts a detached mount of one file at `path`, in place of whatever is there.
pub fn publish(mount: &OwnedFd, path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    for folder in path.ancestors().skip(1).take(2) {
        fs::set_permissions(folder, PermissionsExt::from_mode(0o755))?;
    }
    remove(path);
    fs::File::options().write(true).create_new(true).mode(0o000).open(path)?;
    Ok(move_mount(mount, "", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

/// Returns another detached mount of the file at `path`. It fails if someone has unmounted that.
pub fn bind(path: &Path) -> io::Result<OwnedFd> {
    let found = statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE)?;
    if !found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) {
        return Err(io::Error::other(format!("{} was unmounted", path.display())));
    }
    Ok(open_tree(CWD, path, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?)
}

/// Unmounts and deletes a file. Whoever still has it open gets errors once its session has ended.
pub fn remove(path: &Path) {
    while unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).is_ok() {}
    let _ = fs::remove_file(path);
}

/// Removes all of the node's files except the `spared` ones.
pub fn sweep(node: &str, spared: &[PathBuf]) {
    let paths =
        fs::read_dir(folder_of(node)).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| !spared.contains(path)).for_each(|path| remove(&path));
    let _ = fs::remove_dir(folder_of(node));
}
