//! Making and removing bind mounts.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::CWD;
use rustix::io::Errno;
use rustix::mount::{MoveMountFlags, OpenTreeFlags, UnmountFlags, move_mount, open_tree};

/// Binds a folder or a device node to `target`, which is created if it is missing.
///
/// The mount appears in one step, and is read-only by then. A remount would come too late if the
/// driver is killed, and would not reach the copies of the mount in other namespaces.
pub fn bind(source: &Path, target: &Path, read_only: bool) -> io::Result<()> {
    target.parent().map(fs::create_dir_all).transpose()?;
    let created = match source.metadata()?.is_dir() {
        true => fs::create_dir(target),
        false => fs::File::create_new(target).map(drop),
    };
    ignoring(ErrorKind::AlreadyExists, created)?;
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let mount = open_tree(CWD, source, flags)?;
    if read_only {
        make_read_only(&mount)?;
    }
    Ok(move_mount(&mount, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

#[allow(unsafe_code, reason = "rustix lacks mount_setattr")]
fn make_read_only(mount: &OwnedFd) -> io::Result<()> {
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_RDONLY,
        attr_clr: 0,
        propagation: 0,
        userns_fd: 0,
    };
    // SAFETY: The kernel only reads the path, and as many bytes of `attributes` as that has.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            &raw const attributes,
            size_of_val(&attributes),
        )
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

pub fn unmount(target: &Path) -> io::Result<()> {
    match rustix::mount::unmount(target, UnmountFlags::NOFOLLOW) {
        // Someone else has unmounted it meanwhile.
        Err(Errno::INVAL | Errno::NOENT) => Ok(()),
        outcome => Ok(outcome?),
    }
}

/// Removes what [`bind`] has created. A folder or a file that holds anything stays.
pub fn remove_target(target: &Path) -> io::Result<()> {
    let removed = target.symlink_metadata().and_then(|found| match found.is_dir() {
        true => fs::remove_dir(target),
        false if found.is_file() && found.len() == 0 => fs::remove_file(target),
        false => Err(io::Error::other("it is not the empty file that the driver made")),
    });
    ignoring(ErrorKind::NotFound, removed)
}

fn ignoring(kind: ErrorKind, outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == kind { Ok(()) } else { Err(error) })
}
