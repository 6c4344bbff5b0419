//! One hardware queue of a device.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use io_uring::opcode::UringCmd16;
use io_uring::squeue::Entry;
use io_uring::types::Fd;
use memmap2::{MmapOptions, MmapRaw};
use mica_block::{Dispatcher, IoError};
use zerocopy::IntoBytes;

use crate::abi::{self, Info, IoCommand, Request};

/// A request's data is copied by reading or writing the character device. That takes one more
/// system call than a buffer for each tag would, but an idle device holds no memory.
pub struct Queue {
    pub dispatcher: Dispatcher,
    pub depth: u16,
    char_device: Arc<File>,
    queue_id: u16,
    requests: MmapRaw,
}

impl Queue {
    pub fn new(
        char_device: &Arc<File>,
        info: &Info,
        queue_id: u16,
        dispatcher: Dispatcher,
    ) -> io::Result<Self> {
        let span = |depth: usize| {
            (depth * size_of::<Request>()).next_multiple_of(rustix::param::page_size())
        };
        let requests = MmapOptions::new()
            .offset((usize::from(queue_id) * span(abi::MAX_DEPTH)) as u64)
            .len(span(info.depth.into()))
            .map_raw_read_only(&**char_device)?;
        Ok(Self {
            dispatcher,
            depth: info.depth,
            char_device: char_device.clone(),
            queue_id,
            requests,
        })
    }

    /// Returns the command that fetches a request for `tag`, and completes the last one with
    /// `result`.
    pub fn io_command(&self, tag: u16, result: Option<i32>) -> Entry {
        let operation = if result.is_some() { abi::COMMIT_AND_FETCH } else { abi::FETCH };
        let io_command =
            IoCommand { queue_id: self.queue_id, tag, result: result.unwrap_or(-1), buffer: 0 };
        let mut bytes = [0; 16];
        bytes.copy_from_slice(io_command.as_bytes());
        UringCmd16::new(Fd(self.char_device.as_raw_fd()), operation).cmd(bytes).build()
    }

    /// Returns the command that completes the request with `tag`, and fetches the next one.
    pub fn completion(&self, tag: u16, outcome: Result<(), IoError>) -> Entry {
        let result = match outcome {
            Ok(()) => self.request(tag).data_bytes() as i32,
            Err(IoError::NO_SPACE) => -rustix::io::Errno::NOSPC.raw_os_error(),
            Err(_) => -rustix::io::Errno::IO.raw_os_error(),
        };
        self.io_command(tag, Some(result))
    }

    pub fn request(&self, tag: u16) -> Request {
        assert!(tag < self.depth);
        // SAFETY: the mapping is aligned and holds the tag's entry, and any bytes are a `Request`.
        #[expect(unsafe_code)]
        unsafe {
            self.requests.as_ptr().cast::<Request>().add(tag.into()).read_volatile()
        }
    }

    /// Copies a write's data from the kernel.
    pub fn copy_in(&self, tag: u16, data: &mut [u8]) -> Result<(), IoError> {
        self.char_device
            .read_exact_at(data, abi::data_at(self.queue_id, tag))
            .map_err(|_| IoError::Failed)
    }

    /// Copies a read's data to the kernel.
    pub fn copy_out(&self, tag: u16, data: &[u8]) -> Result<(), IoError> {
        self.char_device
            .write_all_at(data, abi::data_at(self.queue_id, tag))
            .map_err(|_| IoError::Failed)
    }
}
