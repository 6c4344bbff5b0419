//! The ioctls that take no argument.

use std::io;
use std::os::fd::AsRawFd;

pub fn without_argument(file: &impl AsRawFd, request: u32) -> io::Result<i32> {
    // SAFETY: the callers' requests take no argument, so the kernel touches no memory of ours.
    #[expect(unsafe_code)]
    let result = unsafe { libc::ioctl(file.as_raw_fd(), request as _, 0) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
