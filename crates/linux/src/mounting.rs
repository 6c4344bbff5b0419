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
use crate::mount_options::{self, MountOptions};
use crate::mount_point::{MountPoint, make_immutable, open_real};
use crate::mount_table::Entry;
use crate::{Error, ErrorKind, Result};

#[derive(Serialize, Deserialize)]
pub struct NewMount {
    pub device: PathBuf,
    pub filesystem: Filesystem,
    pub read_only: bool,
    pub options: MountOptions,
    pub at: MountPoint,
    /// The owner that the filesystem's top folder is given.
    pub owner: Option<Owner>,
}

impl NewMount {
    /// The filesystem appears in one step, with its owner set. Returns whether the folder under it
    /// was made immutable.
    pub fn mount(&self) -> Result<bool> {
        let context = configure(self.filesystem, &self.options)?;
        let mount = self.open_filesystem(&context).map_err(|it| self.explain(&context, it))?;
        let folder = self.at.open()?;
        let is_immutable = make_immutable(&folder);
        let by_descriptors =
            MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        move_mount(&mount, "", &folder, "", by_descriptors)
            .map_err(|errno| Error::file("mount on", &self.at.dir)(errno.into()))?;
        Ok(is_immutable)
    }

    fn explain(&self, context: &OwnedFd, cause: Errno) -> Error {
        let (device, filesystem) = (self.device.display(), self.filesystem.name());
        if self.read_only && cause == Errno::ROFS {
            return ErrorKind::Failed.error(format!(
                "the {filesystem} filesystem on {device} has to replay its journal, which a read-only disk does not allow. Mount a fork of it."
            ));
        }
        let options = match self.options.is_empty() {
            true => String::new(),
            false => format!(" with the options {}", self.options),
        };
        ErrorKind::Failed.error(format!(
            "the kernel does not mount the {filesystem} filesystem on {device}{options}: {}. See `dmesg` and the disk's status.",
            reason(context, cause)
        ))
    }

    fn open_filesystem(&self, context: &OwnedFd) -> rustix::io::Result<OwnedFd> {
        // Another node may have written to the disk since a program here has read it.
        let device =
            rustix::fs::open(&self.device, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
        rustix::fs::fadvise(device, 0, None, rustix::fs::Advice::DontNeed)?;
        fsconfig_set_string(context, "source", &self.device)?;
        let mut attributes = self.options.attributes();
        if self.read_only || self.options.is_read_only() {
            fsconfig_set_flag(context, "ro")?;
            attributes |= MountAttrFlags::MOUNT_ATTR_RDONLY;
        }
        if self.filesystem == Filesystem::Xfs {
            // Forks have the same UUID, which XFS takes for one disk that is seen twice.
            fsconfig_set_flag(context, "nouuid")?;
        }
        fsconfig_create(context)?;
        let mount = fsmount(context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?;
        if let Some(owner) = self.owner {
            owner.take(&mount)?;
        }
        Ok(mount)
    }
}

/// Has the kernel parse the options, and touches no device. It may still reject them in a mount.
pub fn check_options(filesystem: Filesystem, options: &MountOptions) -> Result<()> {
    configure(filesystem, options).map(drop)
}

/// Returns a filesystem context that has the options, and no device yet.
fn configure(filesystem: Filesystem, options: &MountOptions) -> Result<OwnedFd> {
    let name = filesystem.name();
    let context = fsopen(name, FsOpenFlags::FSOPEN_CLOEXEC).map_err(|cause| {
        ErrorKind::Failed.error(format!("the kernel does not mount {name}: {cause}. See `dmesg`."))
    })?;
    for option in options.for_filesystem() {
        let accepted = match mount_options::split(option) {
            (key, Some(value)) => fsconfig_set_string(&context, key, value),
            (key, None) => fsconfig_set_flag(&context, key),
        };
        accepted.map_err(|cause| {
            ErrorKind::Usage.error(format!(
                "the kernel rejects the mount option {option:?}: {}. See `man 5 {name}` and `dmesg`.",
                reason(&context, cause)
            ))
        })?;
    }
    Ok(context)
}

/// Returns the errors that the kernel has queued on a filesystem context, or else `cause`.
fn reason(context: &OwnedFd, cause: Errno) -> String {
    let (mut buffer, mut errors) = ([0; 1024], Vec::new());
    // Each read takes one message, whose first letter is its severity.
    while let Ok(len @ 1..) = rustix::io::read(context, &mut buffer[..]) {
        let message = String::from_utf8_lossy(&buffer[..len]);
        errors.extend(
            message.strip_prefix("e ").map(|it| it.trim_end_matches(['\n', '.']).to_owned()),
        );
    }
    if errors.is_empty() { cause.to_string() } else { errors.join("; ") }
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
