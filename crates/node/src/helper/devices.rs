//! Setting up loop devices, and letting go of devices.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use linux_raw_sys::loop_device::{
    LO_FLAGS_DIRECT_IO, LOOP_CLR_FD, LOOP_CONFIGURE, LOOP_CTL_GET_FREE, LOOP_GET_STATUS64,
    LOOP_SET_CAPACITY, loop_config, loop_info64,
};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::ioctl::{Getter, Setter, ioctl};

use super::control;
use crate::device::remove_node;
use crate::{Error, ErrorKind, Result};

/// Another process may take a free loop device first.
const ATTEMPTS: u32 = 1000;

pub fn add_loop(label: &str, read_only: bool, sector_bytes: u32) -> Result<String> {
    let add = || {
        let access = if read_only { OFlags::RDONLY } else { OFlags::RDWR };
        let file = rustix::fs::openat(io::stdin(), label, access | OFlags::DIRECT, Mode::empty())?;
        // SAFETY: it consists of integers, for which zeros are valid.
        #[expect(unsafe_code)]
        let mut config: loop_config = unsafe { std::mem::zeroed() };
        (config.fd, config.block_size) = (file.as_raw_fd() as u32, sector_bytes);
        config.info.lo_flags = LO_FLAGS_DIRECT_IO as u32;
        let loops = File::open("/dev/loop-control")?;
        for _ in 0..ATTEMPTS {
            let name = format!("loop{}", control(&loops, LOOP_CTL_GET_FREE)?);
            let device = File::options().read(true).write(true).open(format!("/dev/{name}"))?;
            // mkfs.btrfs takes loop devices whose files have the same name here for one.
            config.info.lo_file_name = [0; 64];
            config.info.lo_file_name[..5 + name.len()]
                .copy_from_slice(format!("mica.{name}").as_bytes());
            // SAFETY: this request reads one `loop_config`.
            #[expect(unsafe_code)]
            match unsafe { ioctl(&device, Setter::<LOOP_CONFIGURE, _>::new(config)) } {
                Err(Errno::BUSY) => std::thread::yield_now(),
                configured => {
                    configured?;
                    limit_dirty_pages(&name, rustix::process::is_io_flusher() != Ok(true));
                    return Ok(name);
                }
            }
        }
        Err::<_, io::Error>(Errno::BUSY.into())
    };
    add().map_err(|cause| ErrorKind::Failed.error(format!("cannot set up a loop device: {cause}")))
}

/// Under cgroup v1, reclaim makes a daemon that is no I/O flusher wait for old pages that are on
/// their way to its own device. While few pages may be dirty, none of them grows old.
fn limit_dirty_pages(device: &str, limited: bool) {
    let settings = match limited {
        true => [("strict_limit", "1"), ("max_bytes", "16777216")],
        false => [("strict_limit", "0"), ("max_ratio", "100")],
    };
    for (name, value) in settings {
        // Before Linux 6.2 there is no such setting.
        let _ = std::fs::write(format!("/sys/block/{device}/bdi/{name}"), value);
    }
}

pub fn grow_loop(path: &Path) -> Result<()> {
    let grow = || {
        let device = File::open(path)?;
        // This makes the kernel ask for the file's size, which the next request may take as it is.
        // SAFETY: this request writes one `loop_info64`.
        #[expect(unsafe_code)]
        unsafe { ioctl(&device, Getter::<LOOP_GET_STATUS64, loop_info64>::new()) }?;
        control(&device, LOOP_SET_CAPACITY).map(drop)
    };
    grow().map_err(Error::file("grow", path))
}

/// While another process has it open, the kernel frees it only when that lets go.
pub fn clear_loop(name: &str) -> io::Result<()> {
    limit_dirty_pages(name, false);
    control(&File::open(format!("/dev/{name}"))?, LOOP_CLR_FD).map(drop)
}

pub fn flush(path: &Path) -> Result<()> {
    File::open(path).and_then(|device| device.sync_all()).map_err(Error::file("flush", path))
}

pub fn release(path: &Path, loop_name: Option<&str>) -> Result<()> {
    // Opening waits for a last close that is still writing back. It fails under a filesystem.
    let device = match File::options().read(true).custom_flags(libc::O_EXCL).open(path) {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::BUSY) => {
            return Err(ErrorKind::Conflict.error(error));
        }
        opened => opened.map_err(Error::file("open", path))?,
    };
    // It fails on a disk that has stopped, which the detach itself reports.
    let _ = device.sync_all();
    remove_node(path);
    loop_name.map_or(Ok(()), clear_loop).map_err(Error::file("free the loop device of", path))
}
