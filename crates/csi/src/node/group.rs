//! Giving a group the use of all files of a volume, as a pod's `fsGroup` asks.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::{
    AtFlags, Dir, FileType, Gid, Mode, OFlags, Stat, chmod, chownat, fstat, open, openat, syncfs,
};
use rustix::io::Errno;

/// Each level holds two descriptors and a frame of the stack.
const MAX_DEPTH: usize = 400;
const FOLDER: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// It does nothing if the top folder is right already. That folder changes last, so an interrupted
/// run is repeated.
pub fn share(top: &Path, group: u32) -> io::Result<()> {
    let top = open(top, FOLDER, Mode::empty())?;
    let found = fstat(&top)?;
    if is_shared(&found, group) {
        return Ok(());
    }
    share_below(&top, group, 0)?;
    syncfs(&top)?;
    share_one(&top, &found, group)
}

/// Every file is changed through a descriptor, so a symbolic link cannot lead out of the volume, even
/// if a workload makes one meanwhile.
fn share_below(folder: &OwnedFd, group: u32, depth: usize) -> io::Result<()> {
    if depth > MAX_DEPTH {
        return Err(io::Error::other(format!("its folders are over {MAX_DEPTH} levels deep")));
    }
    for entry in Dir::new(openat(folder, ".", FOLDER, Mode::empty())?)? {
        let entry = entry?;
        if matches!(entry.file_name().to_bytes(), b"." | b"..") {
            continue;
        }
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = match openat(folder, entry.file_name(), flags, Mode::empty()) {
            Err(Errno::NOENT) => continue,
            opened => opened?,
        };
        let found = fstat(&file)?;
        if FileType::from_raw_mode(found.st_mode).is_dir() {
            share_below(&file, group, depth + 1)?;
        }
        share_one(&file, &found, group)?;
    }
    Ok(())
}

fn share_one(file: &OwnedFd, found: &Stat, group: u32) -> io::Result<()> {
    if is_shared(found, group) {
        return Ok(());
    }
    chownat(file, "", None, Some(Gid::from_raw(group)), AtFlags::EMPTY_PATH)?;
    if !FileType::from_raw_mode(found.st_mode).is_symlink() {
        let mode = Mode::from_raw_mode(found.st_mode | wanted_bits(found));
        chmod(format!("/proc/self/fd/{}", file.as_raw_fd()), mode)?;
    }
    Ok(())
}

fn is_shared(found: &Stat, group: u32) -> bool {
    found.st_gid == group && found.st_mode & wanted_bits(found) == wanted_bits(found)
}

/// A folder gets the setgid bit, so that new files in it have its group.
fn wanted_bits(found: &Stat) -> u32 {
    if FileType::from_raw_mode(found.st_mode).is_dir() { 0o2770 } else { 0o660 }
}
