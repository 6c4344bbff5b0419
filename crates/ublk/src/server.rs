//! Serving one device. Every call here waits for the kernel.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mica_block::Block;
use rustix::io::Errno;
use tokio::sync::watch;

use crate::lane::Lane;
use crate::{Device, Rings, abi};

/// The kernel takes a moment to clean up after a process.
const RECOVERY_PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(1);

pub struct Server {
    device: Device,
    /// Everything that can reach the disk holds a receiver.
    closing: watch::Sender<bool>,
}

impl Server {
    /// Gives a device that was just added its block device.
    pub fn start(rings: &Rings, device: Device, block: Arc<dyn Block>) -> io::Result<Self> {
        Self::serve(rings, device, block, abi::START)
    }

    /// Takes up a device whose server has died.
    pub fn recover(rings: &Rings, device: Device, block: Arc<dyn Block>) -> io::Result<Self> {
        let deadline = Instant::now() + RECOVERY_PATIENCE;
        while let Err(error) = device.send(abi::START_RECOVERY) {
            if Errno::from_io_error(&error) != Some(Errno::BUSY) || Instant::now() > deadline {
                return Err(error);
            }
            std::thread::sleep(POLL);
        }
        Self::serve(rings, device, block, abi::END_RECOVERY)
    }

    fn serve(rings: &Rings, device: Device, block: Arc<dyn Block>, go: u32) -> io::Result<Self> {
        let path = format!("/dev/ublkc{}", device.id());
        let channel = Arc::new(File::options().read(true).write(true).open(path)?);
        let (closing, watching) = watch::channel(false);
        let lane = |queue| Lane::new(&channel, &device.0, queue, block.clone(), watching.clone());
        let lanes = (0..device.0.queues).map(lane).collect::<io::Result<Vec<_>>>()?;
        lanes.into_iter().for_each(|lane| rings.serve(lane));
        device.send(go)?;
        Ok(Self { device, closing })
    }

    /// Fails the requests that wait, and deletes the device. Then nothing can reach the disk.
    pub fn remove(self) -> io::Result<()> {
        self.closing.send_replace(true);
        self.device.stop()?;
        while !self.closing.is_closed() {
            std::thread::sleep(POLL);
        }
        self.device.delete()
    }
}
