//! Mounting, unmounting and freezing filesystems.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

use linux_raw_sys::ioctl::{FIFREEZE, FITHAW};
use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags, StatxFlags, openat2, statx};
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, UnmountFlags, fsconfig_create,
    fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen, move_mount,
};
use serde::{Deserialize, Serialize};

use crate::accounts::Owner;
use crate::filesystem::Filesystem;
use crate::ioctl::without_argument;
use crate::mount_point::{MountPoint, make_immutable, open_real};
use crate::mount_table::Entry;
use crate::{Error, ErrorKind, Result};

#[derive(Serialize, Deserialize)]
pub struct NewMount {
    pub device: PathBuf,
    pub filesystem: Filesystem,
    pub read_only: bool,
    pub at: MountPoint,
    /// The owner that the filesystem's top folder is given.
    pub owner: Option<Owner>,
}

impl NewMount {
    /// The filesystem appears in one step, with its owner set. Returns whether the folder under it
    /// was made immutable.
    pub fn mount(&self) -> Result<bool> {
        let mount = self.open_filesystem().map_err(|cause| {
            let (device, filesystem) = (self.device.display(), self.filesystem.name());
            if self.read_only && cause == Errno::ROFS {
                return ErrorKind::Failed.error(format!(
                    "the {filesystem} filesystem on {device} has to replay its journal, which a read-only disk does not allow. Mount a fork of it."
                ));
            }
            ErrorKind::Failed.error(format!(
                "the kernel does not mount the {filesystem} filesystem on {device}: {cause}. See `dmesg` and the disk's status."
            ))
        })?;
        let folder = self.at.open()?;
        let is_immutable = make_immutable(&folder);
        let by_descriptors =
            MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        move_mount(&mount, "", &folder, "", by_descriptors)
            .map_err(|errno| Error::file("mount on", &self.at.dir)(errno.into()))?;
        Ok(is_immutable)
    }

    fn open_filesystem(&self) -> rustix::io::Result<OwnedFd> {
        // Another node may have written to the disk since a program here has read it.
        let device =
            rustix::fs::open(&self.device, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
        rustix::fs::fadvise(device, 0, None, rustix::fs::Advice::DontNeed)?;
        let context = fsopen(self.filesystem.name(), FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_set_string(&context, "source", &self.device)?;
        // Anyone who can attach the disk could plant a setuid program or a device node on it.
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
        if let Some(owner) = self.owner {
            owner.take(&mount)?;
        }
        Ok(mount)
    }
}

/// Fails unless `name` in `folder` leads to the mount `entry`. A filesystem that has shut itself
/// down answers with an I/O error, and is accepted unchecked so that it can be unmounted.
fn check_mount(folder: impl AsFd, name: &std::ffi::OsStr, entry: &Entry) -> io::Result<()> {
    match statx(folder, name, AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW, StatxFlags::MNT_ID) {
        Ok(found) if found.stx_mnt_id != entry.id => {
            Err(io::Error::other("something else is mounted over it"))
        }
        Ok(_) | Err(Errno::IO) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

/// Opens the first of one filesystem's mounts that no other mount covers. It may be a single file.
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

fn cannot(verb: &'static str, entries: &[Entry]) -> impl FnOnce(io::Error) -> Error {
    let dir = entries.first().map(|entry| entry.dir.display().to_string()).unwrap_or_default();
    move |cause| ErrorKind::Failed.error(format!("cannot {verb} {dir}: {cause}."))
}

pub fn set_owner(entry: Entry, owner: Owner) -> Result<()> {
    let entries = [entry];
    let changed = open_mount(&entries).and_then(|top| Ok(owner.take(top)?));
    changed.map_err(cannot("change the owner of", &entries))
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
        Some(Errno::BUSY) => ErrorKind::Busy.error(cause),
        _ => Error::file("unmount", &entry.dir)(cause),
    })
}

pub fn flush(entries: &[Entry]) -> Result<()> {
    open_mount(entries)
        .and_then(|top| Ok(rustix::fs::syncfs(top)?))
        .map_err(cannot("flush", entries))
}

/// A frozen filesystem, which is thawed on drop. It holds `None` if someone else had frozen the
/// filesystem already, since thawing it is then up to them.
pub struct Frozen(Option<OwnedFd>);

impl Frozen {
    pub fn new(entries: &[Entry]) -> Result<Self> {
        let top = open_mount(entries).map_err(cannot("freeze", entries))?;
        match without_argument(&top, FIFREEZE) {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::BUSY) => Ok(Self(None)),
            frozen => frozen.map(|_| Self(Some(top))).map_err(cannot("freeze", entries)),
        }
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        self.0.iter().for_each(|top| drop(without_argument(top, FITHAW)));
    }
}
