//! Making a FUSE filesystem.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::fs::{MemfdFlags, Mode, OFlags, memfd_create};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_flag,
    fsconfig_set_string, fsmount, fsopen,
};

use crate::journal::Journal;
use crate::wire::{Access, MAX_IO_BYTES, REGULAR_FILE};

/// These descriptors hold the whole state of a session.
pub struct Descriptors {
    pub connection: OwnedFd,
    /// The requests that were read but not answered.
    pub journal: OwnedFd,
}

/// What the root of the mount is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    /// A directory in which every name leads to the file. The file belongs to root.
    Folder,
    /// The file itself, with its initial owner.
    File { uid: u32, gid: u32 },
}

/// As [`mount`], for a file that never changes. The kernel keeps its pages, so all who map it share
/// them. Only root and the group `gid` may read it.
#[doc(hidden)]
pub fn mount_shared(gid: Option<u32>) -> io::Result<(Descriptors, OwnedFd)> {
    let (descriptors, mount) = mount(Shape::File { uid: 0, gid: 0 })?;
    let (_, mut inbox) = Journal::open(descriptors.journal.try_clone()?.into())?;
    let mode = REGULAR_FILE | if gid.is_some() { 0o440 } else { 0o400 };
    inbox.set_access(Access { mode, uid: 0, gid: gid.unwrap_or(0) });
    inbox.set_shared();
    Ok((descriptors, mount))
}

/// Creates a session and its mount. The mount is in no namespace, so it ends with its last user.
pub fn mount(shape: Shape) -> io::Result<(Descriptors, OwnedFd)> {
    let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK;
    let connection = rustix::fs::open("/dev/fuse", flags, Mode::empty())?;
    let context = fsopen("fuse", FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (key, value) in [
        ("source", "mica".into()),
        ("fd", connection.as_raw_fd().to_string()),
        ("rootmode", if shape == Shape::Folder { "40000" } else { "100000" }.into()),
        ("user_id", "0".into()),
        ("group_id", "0".into()),
        ("max_read", MAX_IO_BYTES.to_string()),
    ] {
        fsconfig_set_string(&context, key, value)?;
    }
    // A loop device's requests come with the credentials of whatever thread runs them.
    fsconfig_set_flag(&context, "allow_other")?;
    fsconfig_set_flag(&context, "default_permissions")?;
    fsconfig_create(&context)?;
    let attributes = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV;
    let mount = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?;
    let journal = memfd_create("mica-fuse", MemfdFlags::CLOEXEC)?;
    if let Shape::File { uid, gid } = shape {
        Journal::open(journal.try_clone()?.into())?.1.set_access(Access {
            mode: REGULAR_FILE | 0o600,
            uid,
            gid,
        });
    }
    Ok((Descriptors { connection, journal }, mount))
}
