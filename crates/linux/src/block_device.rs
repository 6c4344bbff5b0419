//! A block device, as `/dev` and `/sys` show it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Advice, fadvise, makedev};
use rustix::io::Errno;

use crate::{Error, ErrorKind, Result, loop_device};

#[derive(Clone, Debug)]
pub struct BlockDevice {
    /// The device node that users are given.
    pub path: PathBuf,
    /// The name under `/sys/block`, such as `loop3`.
    pub kernel_name: String,
    pub number: u64,
}

impl BlockDevice {
    /// Returns the size that the kernel knows, which lags behind the disk's after a resize.
    pub fn size_bytes(&self) -> u64 {
        let sectors = fs::read_to_string(format!("/sys/block/{}/size", self.kernel_name));
        sectors.ok().and_then(|text| text.trim().parse::<u64>().ok()).unwrap_or(0) * 512
    }
}

pub fn number_of(kernel_name: &str) -> io::Result<u64> {
    let text = fs::read_to_string(format!("/sys/block/{kernel_name}/dev"))?;
    parse_number(text.trim()).ok_or_else(|| io::ErrorKind::InvalidData.into())
}

/// Parses `MAJOR:MINOR`.
pub(crate) fn parse_number(text: &str) -> Option<u64> {
    let (major, minor) = text.split_once(':')?;
    Some(makedev(major.parse().ok()?, minor.parse().ok()?))
}

/// Deletes a device node. Its permissions go first, because someone may have another link to it,
/// and the kernel will give its number to another device.
pub fn remove_node(path: &Path) {
    let _ = fs::set_permissions(path, PermissionsExt::from_mode(0o000));
    let _ = fs::remove_file(path);
}

pub fn flush(path: &Path) -> Result<()> {
    File::open(path).and_then(|device| device.sync_all()).map_err(Error::file("flush", path))
}

/// Flushes the device, and drops its pages from the page cache, except those that are mapped.
pub fn drop_cache(path: &Path) -> Result<()> {
    let drop_cache = || -> io::Result<()> {
        let device = File::open(path)?;
        device.sync_all()?;
        Ok(fadvise(&device, 0, None, Advice::DontNeed)?)
    };
    drop_cache().map_err(Error::file("flush", path))
}

/// Flushes the device and deletes its node, unless the kernel has claimed it. A loop device, which
/// `loop_name` names, is also freed.
pub fn release(path: &Path, loop_name: Option<&str>) -> Result<()> {
    // An exclusive open waits for a last close that is still writing back, and fails under a mount.
    let device = match File::options().read(true).custom_flags(libc::O_EXCL).open(path) {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::BUSY) => {
            return Err(ErrorKind::Busy.error(error));
        }
        opened => opened.map_err(Error::file("open", path))?,
    };
    // The flush fails on a disk that has stopped. The detach that follows reports that.
    let _ = device.sync_all();
    remove_node(path);
    let freed = loop_name.map_or(Ok(()), loop_device::clear);
    freed.map_err(Error::file("free the loop device of", path))
}
