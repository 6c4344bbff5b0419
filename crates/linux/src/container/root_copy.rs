//! Replacing a container's root filesystem with a copy in memory.
//!
//! The kernel frees the copy when its last process ends, so nothing is ever left to clean up.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::mount::{
    MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_bind_recursive, mount_change,
    mount_remount, unmount,
};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::{Error, ErrorKind, Result, mount_table};

/// Where the copy is built. `scripts/build-image` makes it, for containers that are read-only.
const STAGE: &str = "/.root-copy";
const MAX_MIB: u32 = 1024;

/// A copy that is being built, in a new mount namespace of this process.
pub struct RootCopy {
    /// The container's mounts that lie directly on its root filesystem.
    mounts: BTreeSet<PathBuf>,
}

fn in_copy(path: &Path) -> PathBuf {
    Path::new(STAGE).join(path.strip_prefix("/").unwrap_or(path))
}

impl RootCopy {
    /// Copies the root filesystem, without what is mounted on it. The caller must have only one thread.
    pub fn new() -> Result<Self> {
        let all: BTreeSet<_> = (mount_table::read().into_iter().map(|entry| entry.dir))
            .filter(|dir| dir.parent().is_some())
            .collect();
        let is_outermost = |dir: &&PathBuf| !dir.ancestors().skip(1).any(|it| all.contains(it));
        let copy = Self { mounts: all.iter().filter(is_outermost).cloned().collect() };
        mount_stage().map_err(|cause| {
            ErrorKind::Refused.error(format!(
                "cannot mount a tmpfs on {STAGE}: {cause}. Run the command in a container that is privileged."
            ))
        })?;
        copy.copy_entries("/".as_ref()).map_err(|cause| {
            ErrorKind::Failed.error(format!(
                "cannot copy the container's files into memory: {cause}. Use an image of less than {MAX_MIB} MiB."
            ))
        })?;
        Ok(copy)
    }

    /// Whether `path`, which has no symbolic link, is on a mount instead of in the copy.
    pub fn is_on_mount(&self, path: &Path) -> bool {
        self.mounts.iter().any(|dir| path.starts_with(dir))
    }

    /// Adds or replaces a file that only root can read. A mount on the same path hides it.
    pub fn add(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        let target = in_copy(path);
        let add = || {
            target.parent().map_or(Ok(()), fs::create_dir_all)?;
            let _ = fs::remove_file(&target);
            let mut file =
                fs::File::options().write(true).create_new(true).mode(0o600).open(&target)?;
            io::Write::write_all(&mut file, bytes)
        };
        add().map_err(Error::file("write", &target))
    }

    /// Makes the copy this process's root, with all of the container's mounts. It is read-only, so
    /// that no data can end up in memory by mistake.
    pub fn enter(self) -> Result<()> {
        for dir in &self.mounts {
            // A bind of a shared mount is shared too, so the host still sees what is mounted below.
            mount_bind_recursive(dir, in_copy(dir))
                .map_err(|errno| Error::file("bind", dir)(errno.into()))?;
        }
        let pivot = || {
            mount_remount(STAGE, MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID, "")?;
            rustix::process::pivot_root(STAGE, in_copy(STAGE.as_ref()))?;
            std::env::set_current_dir("/")?;
            // The old root is now at STAGE. While it is shared, unmounting it would unmount every
            // volume on the host too.
            mount_change(STAGE, MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
            Ok(unmount(STAGE, UnmountFlags::DETACH)?)
        };
        pivot().map_err(Error::file("change the root to", STAGE.as_ref()))
    }

    fn copy_entries(&self, dir: &Path) -> io::Result<()> {
        for entry in fs::read_dir(dir)? {
            let entry = entry?;
            let (path, kind) = (entry.path(), entry.file_type()?);
            let target = in_copy(&path);
            let is_mount = self.mounts.contains(&path) || path == Path::new(STAGE);
            if kind.is_dir() {
                fs::create_dir(&target)?;
                if !is_mount {
                    self.copy_entries(&path)?;
                }
            } else if is_mount {
                fs::File::create(&target)?;
            } else if kind.is_symlink() {
                symlink(fs::read_link(&path)?, &target)?;
            } else if kind.is_file() {
                fs::copy(&path, &target)?;
            }
        }
        Ok(())
    }
}

fn mount_stage() -> io::Result<()> {
    // SAFETY: only unsharing the table of file descriptors is unsafe, and this leaves that alone.
    #[expect(unsafe_code)]
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
    // `pivot_root` refuses a shared root. The mounts on it keep their propagation.
    mount_change("/", MountPropagationFlags::PRIVATE)?;
    fs::create_dir_all(STAGE)?;
    let options = std::ffi::CString::new(format!("size={MAX_MIB}m,mode=755"))?;
    Ok(mount("mica", STAGE, "tmpfs", MountFlags::NOSUID, options.as_c_str())?)
}
