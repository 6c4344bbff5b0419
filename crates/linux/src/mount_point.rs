//! Finding, checking and write-protecting the folder that a disk is mounted on.
//!
//! Every check is made on an open folder, and the mount goes onto that same descriptor. So it does
//! not matter what happens to the path in between.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{
    Access, AtFlags, CWD, Dir, IFlags, Mode, OFlags, ResolveFlags, StatxAttributes, StatxFlags,
    accessat, fchmod, ioctl_getflags, ioctl_setflags, mkdirat, openat2, statx,
};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::accounts::Caller;
use crate::{Error, ErrorKind, Result};

const FOLDER: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

#[derive(Clone, Serialize, Deserialize)]
pub struct MountPoint {
    pub dir: PathBuf,
    pub caller: Caller,
    /// A caller who is not an administrator may mount only below these folders.
    pub roots: Vec<PathBuf>,
    /// Whether the disk was mounted here before. If so, stray files in the folder are tolerated. The
    /// path had no symbolic link then, so one that has appeared since is refused.
    pub is_remount: bool,
}

/// The deepest folder of the path that exists, and the names below it.
struct Resolved<'a> {
    folder: OwnedFd,
    real: PathBuf,
    missing: Vec<&'a OsStr>,
}

impl MountPoint {
    /// Checks that a disk may be mounted here, and returns the path without symbolic links.
    pub fn inspect(&self) -> Result<PathBuf> {
        let resolved = self.resolve()?;
        Ok(resolved.missing.iter().fold(resolved.real, |path, name| path.join(name)))
    }

    /// Checks the folder again, creates it if it is missing, and opens it.
    pub(crate) fn open(&self) -> Result<OwnedFd> {
        let Resolved { mut folder, missing, .. } = self.resolve()?;
        for name in missing {
            let mode = Mode::from_raw_mode(0o755);
            let create = || {
                mkdirat(&folder, name, mode)?;
                let beneath = ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
                let created = openat2(&folder, name, FOLDER, Mode::empty(), beneath)?;
                // Someone who can write the parent may have put another folder in its place.
                if is_empty(&created)? {
                    fchmod(&created, mode).map(|()| created)
                } else {
                    Err(Errno::EXIST)
                }
            };
            folder = create().map_err(|errno| Error::file("create", &self.dir)(errno.into()))?;
        }
        Ok(folder)
    }

    fn resolve(&self) -> Result<Resolved<'_>> {
        let dir = self.dir.display();
        let unusable = |cause: io::Error| {
            ErrorKind::Refused
                .error(format!("cannot mount on {dir}: {cause}. Choose another directory."))
        };
        let (folder, missing) = self.caller.act(|| self.open_existing()).map_err(unusable)?;
        let real = std::fs::read_link(format!("/proc/self/fd/{}", folder.as_raw_fd()));
        let resolved = Resolved { real: real.map_err(unusable)?, folder, missing };
        if self.caller != Caller::Administrator {
            self.check_rights(&resolved)?;
        }
        if !resolved.missing.is_empty() {
            return Ok(resolved);
        }
        let found = statx(&resolved.folder, "", AtFlags::EMPTY_PATH, StatxFlags::empty());
        if found.is_ok_and(|it| it.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)) {
            return Err(ErrorKind::Busy.error(format!(
                "something else is mounted on {dir}. Unmount that, or choose another directory."
            )));
        }
        if !self.is_remount
            && !is_empty(&resolved.folder).map_err(|errno| unusable(errno.into()))?
        {
            return Err(ErrorKind::Busy.error(format!(
                "{dir} is not empty, and the disk would hide its files. Move them, or choose another directory."
            )));
        }
        Ok(resolved)
    }

    fn open_existing(&self) -> io::Result<(OwnedFd, Vec<&OsStr>)> {
        let resolve =
            if self.is_remount { ResolveFlags::NO_SYMLINKS } else { ResolveFlags::NO_MAGICLINKS };
        let mut missing = Vec::new();
        for path in self.dir.ancestors() {
            match (openat2(CWD, path, FOLDER, Mode::empty(), resolve), path.file_name()) {
                (Err(Errno::NOENT), Some(name)) => missing.insert(0, name),
                (opened, _) => return Ok((opened?, missing)),
            }
        }
        Err(Errno::NOENT.into())
    }

    fn check_rights(&self, Resolved { folder, real, missing }: &Resolved) -> Result<()> {
        let roots: Vec<_> = self.roots.iter().filter_map(|root| root.canonicalize().ok()).collect();
        let is_root = roots.contains(real);
        if !roots.iter().any(|root| real.starts_with(root)) || (is_root && missing.is_empty()) {
            let roots: Vec<_> = self.roots.iter().map(|root| root.display().to_string()).collect();
            return Err(ErrorKind::Forbidden.error(format!(
                "only root may mount on {}. Choose a directory below one of: {}.",
                self.dir.display(),
                roots.join(", ")
            )));
        }
        if is_root || missing.is_empty() {
            return Ok(());
        }
        let may_write = || Ok(accessat(folder, ".", Access::WRITE_OK, AtFlags::empty())?);
        self.caller.act(may_write).map_err(Error::file("create", &self.dir))
    }
}

fn is_empty(folder: &OwnedFd) -> rustix::io::Result<bool> {
    let is_dots = |name: &[u8]| name == b"." || name == b"..";
    Ok(Dir::read_from(folder)?.flatten().all(|entry| is_dots(entry.file_name().to_bytes())))
}

/// Makes the folder refuse writes, even root's. Returns whether its filesystem can do that.
pub(crate) fn make_immutable(folder: &OwnedFd) -> bool {
    ioctl_getflags(folder)
        .and_then(|flags| ioctl_setflags(folder, flags | IFlags::IMMUTABLE))
        .is_ok()
}

pub fn make_mutable(dir: &Path) -> Result<()> {
    let clear_flag = || {
        let folder = open_real(dir)?;
        Ok(ioctl_setflags(&folder, ioctl_getflags(&folder)? - IFlags::IMMUTABLE)?)
    };
    clear_flag().map_err(Error::file("unlock", dir))
}

/// Opens a folder by a path that has no symbolic link.
pub(crate) fn open_real(dir: &Path) -> io::Result<OwnedFd> {
    Ok(openat2(CWD, dir, FOLDER, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
}
