//! Serving one device. Every call here waits for the kernel.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mica_block::{Block, Dispatcher};
use rustix::io::Errno;
use tokio::sync::watch;

use crate::queue::Queue;
use crate::{Device, Rings, abi};

/// The kernel takes a moment to clean up after a process.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(1);

pub struct Server {
    device: Device,
    /// Everything that can reach the disk holds a receiver.
    closing: watch::Sender<bool>,
}

impl Server {
    /// Starts a newly added device, which creates its block device.
    pub fn start(rings: &Rings, device: Device, block: Arc<dyn Block>) -> io::Result<Self> {
        Self::serve(rings, device, block, abi::START)
    }

    /// Resumes a device whose server has died.
    pub fn recover(rings: &Rings, device: Device, block: Arc<dyn Block>) -> io::Result<Self> {
        let deadline = Instant::now() + RECOVERY_TIMEOUT;
        while let Err(error) = device.send(abi::START_RECOVERY) {
            if Errno::from_io_error(&error) != Some(Errno::BUSY) || Instant::now() > deadline {
                return Err(error);
            }
            std::thread::sleep(POLL);
        }
        Self::serve(rings, device, block, abi::END_RECOVERY)
    }

    fn serve(
        rings: &Rings,
        device: Device,
        block: Arc<dyn Block>,
        start_command: u32,
    ) -> io::Result<Self> {
        let path = format!("/dev/ublkc{}", device.id());
        let char_device = Arc::new(File::options().read(true).write(true).open(path)?);
        let (closing, watching) = watch::channel(false);
        let dispatcher = || Dispatcher::new(block.clone(), rings.runtime.clone(), watching.clone());
        let queue = |id| Queue::new(&char_device, &device.0, id, dispatcher());
        let queues = (0..device.0.queues).map(queue).collect::<io::Result<Vec<_>>>()?;
        queues.into_iter().for_each(|queue| rings.serve(queue));
        device.send(start_command)?;
        Ok(Self { device, closing })
    }

    pub fn device(&self) -> Device {
        self.device
    }

    /// Fails the deferred requests and deletes the device. Afterwards nothing can reach the disk.
    pub fn remove(self) -> io::Result<()> {
        self.closing.send_replace(true);
        self.device.stop()?;
        while !self.closing.is_closed() {
            std::thread::sleep(POLL);
        }
        self.device.delete()
    }
}
