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

pub fn add_loop(label: &str, read_only: bool) -> Result<String> {
    let add = || {
        let access = if read_only { OFlags::RDONLY } else { OFlags::RDWR };
        let file = rustix::fs::openat(io::stdin(), label, access | OFlags::DIRECT, Mode::empty())?;
        // SAFETY: it consists of integers, for which zeros are valid.
        #[expect(unsafe_code)]
        let mut config: loop_config = unsafe { std::mem::zeroed() };
        (config.fd, config.block_size) = (file.as_raw_fd() as u32, 512);
        config.info.lo_flags = LO_FLAGS_DIRECT_IO as u32;
        let loops = File::open("/dev/loop-control")?;
        for _ in 0..ATTEMPTS {
            let name = format!("loop{}", control(&loops, LOOP_CTL_GET_FREE)?);
            let device = File::options().read(true).write(true).open(format!("/dev/{name}"))?;
            // SAFETY: this request reads one `loop_config`.
            #[expect(unsafe_code)]
            match unsafe { ioctl(&device, Setter::<LOOP_CONFIGURE, _>::new(config)) } {
                Err(Errno::BUSY) => std::thread::yield_now(),
                configured => return Ok(configured.map(|()| name)?),
            }
        }
        Err::<_, io::Error>(Errno::BUSY.into())
    };
    add().map_err(|cause| ErrorKind::Failed.error(format!("cannot set up a loop device: {cause}")))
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
    control(&File::open(format!("/dev/{name}"))?, LOOP_CLR_FD).map(drop)
}

pub fn flush(path: &Path) -> Result<()> {
    File::open(path).and_then(|device| device.sync_all()).map_err(Error::file("flush", path))
}

pub fn release(path: &Path, is_loop: bool) -> Result<()> {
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
    if is_loop {
        control(&device, LOOP_CLR_FD).map_err(Error::file("free the loop device of", path))?;
    }
    Ok(())
}
