//! Adding, starting and deleting devices. Every call here waits for the kernel.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use io_uring::opcode::UringCmd80;
use io_uring::types::Fd;
use io_uring::{IoUring, squeue};
use zerocopy::IntoBytes;

use crate::abi::{self, Control, Info, Parameters};
use crate::limit;

const MAX_QUEUES: usize = 4;
const DEPTH: u16 = 128;
const MAX_IO_BYTES: u32 = 1 << 20;
const ANY_ID: u32 = u32::MAX;

/// Checks that the driver can keep a device alive while its server restarts.
pub fn probe() -> io::Result<()> {
    match driver_features()? & abi::FEATURES {
        abi::FEATURES => Ok(()),
        _ => Err(io::Error::other("the driver cannot recover a device")),
    }
}

fn driver_features() -> io::Result<u64> {
    let mut features = 0u64;
    command(abi::GET_FEATURES, ANY_ID, 0, features.as_mut_bytes()).map(|()| features)
}

/// The kernel's side of a device.
#[derive(Clone, Copy, Debug)]
pub struct Device(pub(crate) Info);

impl Device {
    /// Adds a device. It has no block device until a [`crate::Server`] starts it.
    pub fn add(owner: u64, size_bytes: u64, read_only: bool) -> io::Result<Self> {
        Self::add_with_sectors(owner, size_bytes, 512, read_only)
    }

    /// As [`Self::add`], with logical sectors of `sector_bytes`, a power of two from 512 to 4096.
    pub fn add_with_sectors(
        owner: u64,
        size_bytes: u64,
        sector_bytes: u32,
        read_only: bool,
    ) -> io::Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let mut info = Info {
            queues: cores.min(MAX_QUEUES) as u16,
            depth: DEPTH,
            max_io_bytes: MAX_IO_BYTES,
            id: ANY_ID,
            features: abi::FEATURES | abi::RESIZING,
            owner,
            ..Info::default()
        };
        limit::add_raising_limit(|| command(abi::ADD, ANY_ID, 0, info.as_mut_bytes()))?;
        let mut parameters =
            Parameters::new(size_bytes, sector_bytes, read_only, info.max_io_bytes);
        let set = command(abi::SET_PARAMETERS, info.id, 0, parameters.as_mut_bytes());
        set.map(|()| Self(info)).inspect_err(|_| _ = Self(info).delete())
    }

    /// Returns all of the machine's ublk devices, whoever made them.
    pub fn all() -> Vec<Self> {
        let entries = std::fs::read_dir("/sys/class/ublk-char").into_iter().flatten().flatten();
        let id = |entry: std::fs::DirEntry| {
            entry.file_name().to_str()?.strip_prefix("ublkc")?.parse().ok()
        };
        entries.filter_map(id).filter_map(|id| Self::find(id).ok()).collect()
    }

    pub fn find(id: u32) -> io::Result<Self> {
        let mut info = Info::default();
        command(abi::GET_INFO, id, 0, info.as_mut_bytes()).map(|()| Self(info))
    }

    /// Returns the N of `/dev/ublkbN`.
    pub fn id(&self) -> u32 {
        self.0.id
    }

    pub fn owner(&self) -> u64 {
        self.0.owner
    }

    /// Whether it had a block device when it was found.
    pub fn was_started(&self) -> bool {
        self.0.state != abi::STATE_DEAD
    }

    /// Changes the size of the block device, even while it is in use. Before Linux 6.16, this fails
    /// with [`io::ErrorKind::Unsupported`].
    pub fn resize(&self, size_bytes: u64) -> io::Result<()> {
        // The device's own flags do not matter. The driver also resizes one that release 1 added.
        if driver_features()? & abi::RESIZING == 0 {
            return Err(io::ErrorKind::Unsupported.into());
        }
        // Some drivers assume that there is a block device, though someone may have stopped it.
        if !Self::find(self.id())?.was_started() {
            return Err(rustix::io::Errno::NODEV.into());
        }
        command(abi::UPDATE_SIZE, self.id(), size_bytes / 512, &mut [])
    }

    /// Takes the block device away. Whoever has it open gets errors.
    pub(crate) fn stop(&self) -> io::Result<()> {
        self.send(abi::STOP)
    }

    /// Before Linux 6.9, this waits until nobody has the device open.
    pub fn delete(&self) -> io::Result<()> {
        self.send(abi::DELETE_WITHOUT_WAITING).or_else(|_| self.send(abi::DELETE))
    }

    pub(crate) fn send(&self, operation: u32) -> io::Result<()> {
        command(operation, self.id(), std::process::id().into(), &mut [])
    }
}

/// Runs a control command. Depending on `operation`, the kernel reads or fills `buffer`.
fn command(operation: u32, device: u32, data: u64, buffer: &mut [u8]) -> io::Result<()> {
    let driver = File::options().read(true).write(true).open("/dev/ublk-control")?;
    let mut ring = IoUring::<squeue::Entry128>::builder().build(2)?;
    let address = if buffer.is_empty() { 0 } else { buffer.as_mut_ptr() as u64 };
    let control =
        Control { device, queue_id: u16::MAX, len: buffer.len() as u16, address, data, _unused: 0 };
    let mut bytes = [0; 80];
    bytes[..size_of::<Control>()].copy_from_slice(control.as_bytes());
    let entry = UringCmd80::new(Fd(driver.as_raw_fd()), operation).cmd(bytes).build();
    // SAFETY: once the command is submitted, this returns only with its completion, so `buffer`
    // and `driver` outlive it.
    #[expect(unsafe_code)]
    unsafe { ring.submission().push(&entry) }.map_err(io::Error::other)?;
    loop {
        if let Err(error) = ring.submit_and_wait(1)
            && !ring.submission().is_empty()
        {
            return Err(error);
        }
        match ring.completion().next().map(|done| done.result()) {
            Some(0..) => return Ok(()),
            Some(error) => return Err(io::Error::from_raw_os_error(-error)),
            None => {}
        }
    }
}
