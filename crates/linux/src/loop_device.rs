//! Setting up, growing and freeing loop devices.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use linux_raw_sys::loop_device::{
    LO_FLAGS_DIRECT_IO, LOOP_CLR_FD, LOOP_CONFIGURE, LOOP_CTL_GET_FREE, LOOP_SET_CAPACITY,
    loop_config,
};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::ioctl::{Setter, ioctl};

use crate::ioctl::without_argument;
use crate::{Error, ErrorKind, Result};

/// Another process may take a free loop device first.
const ATTEMPTS: u32 = 1000;

/// Puts a loop device on a file in the folder that is standard input, and returns its kernel name.
pub fn add(file_name: &str, read_only: bool, sector_bytes: u32) -> Result<String> {
    let add = || {
        let access = if read_only { OFlags::RDONLY } else { OFlags::RDWR };
        let file =
            rustix::fs::openat(io::stdin(), file_name, access | OFlags::DIRECT, Mode::empty())?;
        // SAFETY: it consists of integers, for which zeros are valid.
        #[expect(unsafe_code)]
        let mut config: loop_config = unsafe { std::mem::zeroed() };
        (config.fd, config.block_size) = (file.as_raw_fd() as u32, sector_bytes);
        config.info.lo_flags = LO_FLAGS_DIRECT_IO as u32;
        let loops = File::open("/dev/loop-control")?;
        for _ in 0..ATTEMPTS {
            let name = format!("loop{}", without_argument(&loops, LOOP_CTL_GET_FREE)?);
            let device = File::options().read(true).write(true).open(format!("/dev/{name}"))?;
            // mkfs.btrfs mistakes loop devices with the same `lo_file_name` for one device.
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

/// Under cgroup v1, memory reclaim can make the daemon wait for old dirty pages of its own device,
/// unless it is marked as an I/O flusher. A low limit on dirty pages keeps them from growing old.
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

/// Has the loop device take the present size of its file.
pub fn grow(path: &Path) -> Result<()> {
    let grow = || without_argument(&File::open(path)?, LOOP_SET_CAPACITY).map(drop);
    grow().map_err(Error::file("grow", path))
}

/// Frees the loop device. If another process has it open, the kernel waits until that closes it.
pub fn clear(name: &str) -> io::Result<()> {
    limit_dirty_pages(name, false);
    without_argument(&File::open(format!("/dev/{name}"))?, LOOP_CLR_FD).map(drop)
}
