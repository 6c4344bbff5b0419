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
use mica_block::{Block, Change, IoError};
use rustix::io::Errno;
use tokio::sync::watch;
use zerocopy::IntoBytes;

use crate::abi::{self, Exchange, Info, Request};

/// A request's data is copied by a read or a write of the channel. That is one more system call
/// than with a buffer for each tag, but a device holds no memory.
pub struct Lane {
    pub block: Arc<dyn Block>,
    pub closing: watch::Receiver<bool>,
    pub depth: u16,
    channel: Arc<File>,
    queue: u16,
    requests: MmapRaw,
}

impl Lane {
    pub fn new(
        channel: &Arc<File>,
        info: &Info,
        queue: u16,
        block: Arc<dyn Block>,
        closing: watch::Receiver<bool>,
    ) -> io::Result<Self> {
        let span = |depth: usize| {
            (depth * size_of::<Request>()).next_multiple_of(rustix::param::page_size())
        };
        let requests = MmapOptions::new()
            .offset((usize::from(queue) * span(abi::MAX_DEPTH)) as u64)
            .len(span(info.depth.into()))
            .map_raw_read_only(&**channel)?;
        Ok(Self { block, closing, depth: info.depth, channel: channel.clone(), queue, requests })
    }

    /// Asks for a request under `tag`, after answering the last one with `result`.
    pub fn exchange(&self, tag: u16, result: Option<i32>) -> Entry {
        let operation = if result.is_some() { abi::COMMIT_AND_FETCH } else { abi::FETCH };
        let exchange = Exchange { queue: self.queue, tag, result: result.unwrap_or(-1), buffer: 0 };
        let mut bytes = [0; 16];
        bytes.copy_from_slice(exchange.as_bytes());
        UringCmd16::new(Fd(self.channel.as_raw_fd()), operation).cmd(bytes).build()
    }

    pub fn request(&self, tag: u16) -> Request {
        assert!(tag < self.depth);
        // SAFETY: the mapping is aligned and holds the tag's entry, and any bytes are a `Request`.
        #[expect(unsafe_code)]
        unsafe {
            self.requests.as_ptr().cast::<Request>().add(tag.into()).read_volatile()
        }
    }

    /// Gets the data of a write.
    pub fn take(&self, tag: u16, data: &mut [u8]) -> Result<(), IoError> {
        self.channel.read_exact_at(data, abi::data_at(self.queue, tag)).map_err(|_| IoError::Failed)
    }

    /// Hands over the data of a read.
    pub fn give(&self, tag: u16, data: &[u8]) -> Result<(), IoError> {
        self.channel.write_all_at(data, abi::data_at(self.queue, tag)).map_err(|_| IoError::Failed)
    }

    /// Serves a request that has to wait, for the store or for room in the log.
    pub async fn wait_for(&self, tag: u16) -> Result<(), IoError> {
        let request = self.request(tag);
        if request.kind() == abi::READ {
            return self.give(tag, &self.block.read(request.offset(), request.data_bytes()).await?);
        }
        let mut data = vec![0; request.data_bytes()];
        self.take(tag, &mut data)?;
        self.block.write(change(&request, &data)).await?;
        if request.wants_flush() { self.block.flushed().await } else { Ok(()) }
    }

    /// What the kernel is told of the request under `tag`.
    pub fn result(&self, tag: u16, outcome: Result<(), IoError>) -> i32 {
        match outcome {
            Ok(()) => self.request(tag).data_bytes() as i32,
            Err(_) => -Errno::IO.raw_os_error(),
        }
    }
}

pub fn change<'a>(request: &Request, data: &'a [u8]) -> Change<'a> {
    match request.kind() {
        abi::WRITE => Change::write(request.offset(), data),
        abi::DISCARD => Change::discard(request.offset(), request.len()),
        _ => Change::zero(request.offset(), request.len()),
    }
}
