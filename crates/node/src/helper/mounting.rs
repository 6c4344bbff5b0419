//! Mounting, unmounting and freezing filesystems.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

use linux_raw_sys::ioctl::{FIFREEZE, FITHAW};
use rustix::fs::{
    AtFlags, Gid, Mode, OFlags, ResolveFlags, StatxFlags, Uid, chownat, openat2, statx,
};
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, UnmountFlags, fsconfig_create,
    fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen, move_mount,
};
use serde::{Deserialize, Serialize};

use super::control;
use super::mountpoint::{Wanted, guard, open_real};
use crate::mount::filesystem::Filesystem;
use crate::mount::table::Entry;
use crate::{Error, ErrorKind, Result};

#[derive(Serialize, Deserialize)]
pub struct Mounting {
    pub device: PathBuf,
    pub filesystem: Filesystem,
    pub read_only: bool,
    pub at: Wanted,
    /// Of the filesystem's top folder.
    pub owner: Option<(u32, u32)>,
}

impl Mounting {
    /// The filesystem appears in one step, with its owner set.
    pub fn mount(&self) -> Result<bool> {
        let mount = self.open_filesystem().map_err(|cause| {
            let (device, filesystem) = (self.device.display(), self.filesystem);
            if self.read_only && cause == Errno::ROFS {
                return ErrorKind::Failed.error(format!(
                    "the {filesystem} filesystem on {device} has to replay its journal, which a read-only disk does not allow. Mount a fork of it."
                ));
            }
            ErrorKind::Failed.error(format!(
                "the kernel does not mount the {filesystem} filesystem on {device}: {cause}. See `dmesg` and `mica status`."
            ))
        })?;
        let folder = self.at.open()?;
        let is_guarded = guard(&folder);
        let by_descriptors =
            MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        move_mount(&mount, "", &folder, "", by_descriptors)
            .map_err(|errno| Error::file("mount on", &self.at.dir)(errno.into()))?;
        Ok(is_guarded)
    }

    fn open_filesystem(&self) -> rustix::io::Result<OwnedFd> {
        let context = fsopen(self.filesystem.to_string(), FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_set_string(&context, "source", &self.device)?;
        // Whoever can attach a disk decides its every byte.
        let mut attributes = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV;
        if self.read_only {
            fsconfig_set_flag(&context, "ro")?;
            attributes |= MountAttrFlags::MOUNT_ATTR_RDONLY;
        }
        if self.filesystem == Filesystem::Xfs {
            // Forks have the same UUID, which XFS takes for one disk that is seen twice.
            fsconfig_set_flag(&context, "nouuid")?;
        }
        fsconfig_create(&context)?;
        let mount = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?;
        if let Some((uid, gid)) = self.owner {
            let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
            chownat(&mount, "", Some(uid), Some(gid), AtFlags::EMPTY_PATH)?;
        }
        Ok(mount)
    }
}

/// Fails unless `name` in `folder` leads to the mount `entry`. A filesystem that has shut itself
/// down answers nothing, and only there can it not be told from another.
fn check_mount(folder: impl AsFd, name: &std::ffi::OsStr, entry: &Entry) -> io::Result<()> {
    match statx(folder, name, AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW, StatxFlags::MNT_ID) {
        Ok(found) if found.stx_mnt_id != entry.id => {
            Err(io::Error::other("something else is mounted over it"))
        }
        Ok(_) | Err(Errno::IO) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

/// The first of one filesystem's mounts that nothing covers. One may be of a single file.
fn open_mount(entries: &[Entry]) -> io::Result<OwnedFd> {
    let open = |entry: &Entry| {
        let root = rustix::fs::open(entry.process.join("root"), OFlags::PATH, Mode::empty())?;
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
        let top = openat2(root, &entry.dir, OFlags::NONBLOCK, Mode::empty(), resolve)?;
        check_mount(&top, "".as_ref(), entry).map(|()| top)
    };
    let first =
        entries.iter().map(open).reduce(|first, next| first.or_else(|error| next.or(Err(error))));
    first.unwrap_or(Err(io::ErrorKind::NotFound.into()))
}

pub fn blame(verb: &'static str, entries: &[Entry]) -> impl FnOnce(io::Error) -> Error {
    let dir = entries.first().map(|entry| entry.dir.display().to_string()).unwrap_or_default();
    move |cause| ErrorKind::Failed.error(format!("cannot {verb} {dir}: {cause}."))
}

pub fn set_owner(entry: Entry, (uid, gid): (u32, u32)) -> Result<()> {
    let (entries, uid, gid) = ([entry], Uid::from_raw(uid), Gid::from_raw(gid));
    let changed =
        open_mount(&entries).and_then(|top| Ok(rustix::fs::fchown(top, Some(uid), Some(gid))?));
    changed.map_err(blame("change the owner of", &entries))
}

/// A mount point cannot be renamed, so from within its parent its name is safe to use.
pub fn unmount(entry: &Entry) -> Result<()> {
    let unmount = || {
        let (parent, name) = entry.dir.parent().zip(entry.dir.file_name()).ok_or(Errno::BUSY)?;
        let parent = open_real(parent)?;
        check_mount(&parent, name, entry)?;
        rustix::process::fchdir(&parent)?;
        Ok(rustix::mount::unmount(name, UnmountFlags::NOFOLLOW)?)
    };
    unmount().map_err(|cause: io::Error| match Errno::from_io_error(&cause) {
        Some(Errno::BUSY) => ErrorKind::Conflict.error(cause),
        _ => Error::file("unmount", &entry.dir)(cause),
    })
}

pub fn flush(entries: &[Entry]) -> Result<()> {
    open_mount(entries)
        .and_then(|top| Ok(rustix::fs::syncfs(top)?))
        .map_err(blame("flush", entries))
}

/// Thaws when it is dropped. `None` if someone else had frozen the filesystem, who will thaw it.
pub struct Frozen(Option<OwnedFd>);

impl Frozen {
    pub fn new(entries: &[Entry]) -> io::Result<Self> {
        let top = open_mount(entries)?;
        match control(&top, FIFREEZE) {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::BUSY) => Ok(Self(None)),
            frozen => frozen.map(|_| Self(Some(top))),
        }
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        self.0.iter().for_each(|top| drop(control(top, FITHAW)));
    }
}
