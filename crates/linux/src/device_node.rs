//! Making and removing a device node in a folder that someone else may change meanwhile.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, StatVfsMountFlags, chmod, fstat, mknodat, openat, unlinkat,
};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::accounts::Owner;
use crate::mount_point::open_real;
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeviceNode {
    /// The path has no symbolic link.
    pub path: PathBuf,
    pub owner: Owner,
}

/// Checks that a device node would work at `path`, and returns the path without symbolic links.
pub fn inspect(path: &Path) -> Result<PathBuf> {
    let (folder, name) = (path.parent().unwrap_or(path), path.file_name().unwrap_or_default());
    let folder = folder.canonicalize().map_err(Error::file("make a node in", folder))?;
    if rustix::fs::statvfs(&folder).is_ok_and(|it| it.f_flag.contains(StatVfsMountFlags::NODEV)) {
        let folder = folder.display();
        return Err(ErrorKind::Refused.error(format!(
            "{folder} is mounted with nodev, so no device could be opened there. Choose another directory."
        )));
    }
    Ok(folder.join(name))
}

fn open_folder(path: &Path) -> io::Result<(OwnedFd, &OsStr)> {
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
    Ok((open_real(folder)?, name))
}

/// Sets the owner and the mode if `name` is a node of the device `number`, and says whether it is.
fn set_access(
    folder: &OwnedFd,
    name: &OsStr,
    number: u64,
    owner: Owner,
    mode: u32,
) -> io::Result<bool> {
    let node = openat(folder, name, OFlags::PATH | OFlags::NOFOLLOW, Mode::empty())?;
    let found = fstat(&node)?;
    let is_ours =
        FileType::from_raw_mode(found.st_mode) == FileType::BlockDevice && found.st_rdev == number;
    if is_ours {
        owner.take(&node)?;
        chmod(format!("/proc/self/fd/{}", node.as_raw_fd()), Mode::from_raw_mode(mode))?;
    }
    Ok(is_ours)
}

pub fn make(DeviceNode { path, owner }: &DeviceNode, number: u64) -> Result<()> {
    let make = || {
        let (folder, name) = open_folder(path)?;
        match mknodat(&folder, name, FileType::BlockDevice, Mode::empty(), number) {
            Ok(()) | Err(Errno::EXIST) => set_access(&folder, name, number, *owner, 0o600),
            Err(errno) => Err(errno.into()),
        }
    };
    match make().map_err(Error::file("make", path))? {
        true => Ok(()),
        false => Err(ErrorKind::Busy.error(format!(
            "{} exists already. Remove it, or choose another path for the device node.",
            path.display()
        ))),
    }
}

pub fn remove(path: &Path, number: u64) -> Result<()> {
    let remove = || {
        let (folder, name) = open_folder(path)?;
        // The permissions go first, because its owner may have made another link to it.
        if set_access(&folder, name, number, Owner { uid: 0, gid: 0 }, 0)? {
            unlinkat(&folder, name, AtFlags::empty())?;
        }
        Ok(())
    };
    match remove().map_err(Error::file("remove", path)) {
        Err(error) if error.kind == ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}
