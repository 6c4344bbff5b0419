//! The interfaces to files and to drives.

use std::io::{IoSlice, Result};
use std::ops::Range;
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use mica_format::{PAGE, SECTOR_BYTES};
use rustix::io::Errno;

/// A file that is created or removed stays so through a power cut only once its folder is synced.
pub trait Files: Send + Sync + 'static {
    /// Creates the file if it is missing.
    fn open(&self, path: &Path) -> Result<Arc<dyn File>>;
    fn remove(&self, path: &Path) -> Result<()>;
    /// Creates the folder if it is missing. Its parent must exist.
    fn create_dir(&self, path: &Path) -> Result<()>;
    /// Returns the names in the folder, in order.
    fn list(&self, path: &Path) -> Result<Vec<String>>;
    fn remove_dir(&self, path: &Path) -> Result<()>;
    fn sync_dir(&self, path: &Path) -> Result<()>;
    /// Opens a drive for this process alone. It fails with `ResourceBusy` if anything else holds
    /// it.
    fn open_drive(&self, path: &Path) -> Result<Arc<dyn Drive>>;
    /// Whether both paths lead to one drive.
    fn is_same_drive(&self, one: &Path, other: &Path) -> bool;
    /// Returns a path that leads to the same drive after a reboot.
    fn lasting_path(&self, path: &Path) -> Result<PathBuf>;
    /// Gives a file another name, which must be unused.
    fn link(&self, _from: &Path, _to: &Path) -> Result<()> {
        Err(std::io::ErrorKind::Unsupported.into())
    }
    /// Both folders have to be synced for this to survive a power cut.
    fn rename(&self, _from: &Path, _to: &Path) -> Result<()> {
        Err(std::io::ErrorKind::Unsupported.into())
    }
}

impl dyn Files {
    /// As [`Files::list`], for a folder that is created at its first use.
    pub(crate) fn list_if_present(&self, path: &Path) -> Result<Vec<String>> {
        match self.list(path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(Vec::new()),
            names => names,
        }
    }
}

/// A block device, or a file that stands for one. A power cut leaves each sector whole. Calls
/// that run at once must not touch the same page.
pub trait Drive: Send + Sync + 'static {
    fn size_bytes(&self) -> u64;
    /// The logical sector size, which partition tables and filesystems on the drive depend on.
    fn sector_bytes(&self) -> u64 {
        SECTOR_BYTES
    }
    fn is_read_only(&self) -> bool {
        false
    }
    fn read(&self, buffer: &mut [u8], at: u64) -> Result<()>;
    fn write(&self, bytes: &[u8], at: u64) -> Result<()>;
    fn zero(&self, bytes: Range<u64>) -> Result<()>;
    /// Whether [`Self::discard`] is anything else than [`Self::zero`].
    fn can_discard(&self) -> bool {
        false
    }
    /// Tells the drive that these bytes are unused. They may read as anything afterwards.
    fn discard(&self, bytes: Range<u64>) -> Result<()> {
        self.zero(bytes)
    }
    /// After an error, any write since the last successful sync may be lost.
    fn sync(&self) -> Result<()>;
    fn latency(&self) -> Latency;
    /// Returns a text that changes with each write to the drive by anyone on this machine, and
    /// with each boot. It is `None` if there is no way to tell.
    fn change_stamp(&self) -> Option<String> {
        None
    }
}

/// Memory that a [`Drive`] uses without a copy.
#[derive(Default)]
pub(crate) struct Aligned(Vec<u8>);

impl Aligned {
    /// Returns `len` aligned bytes, which may hold data from an earlier use.
    pub fn take(&mut self, len: usize) -> &mut [u8] {
        if self.0.len() < len + PAGE {
            self.0 = vec![0; len.next_power_of_two() + PAGE];
        }
        let skip = self.0.as_ptr().align_offset(PAGE);
        &mut self.0[skip..][..len]
    }
}

/// What a request costs a drive, whatever its size.
#[derive(Clone, Copy, Debug)]
pub struct Latency {
    pub read: Duration,
    pub write: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Yes,
    /// Fail with `WouldBlock` unless the bytes are in memory.
    No,
    /// Only have the SSD begin, so that many reads which follow wait for it once. The buffer is
    /// not filled, whatever the outcome.
    Later,
}

/// Where to submit a read of a [`File`].
#[doc(hidden)]
pub struct ReadTarget {
    /// It stays open for as long as the file does.
    pub descriptor: RawFd,
    /// Whether none of the bytes is in memory, or on its way there.
    pub is_cold: bool,
}

pub trait File: Send + Sync + 'static {
    /// Fills `buffer`, or fails with `UnexpectedEof`.
    fn read_at(&self, buffer: &mut [u8], at: u64, wait: Wait) -> Result<()>;
    /// Writes all of `parts`. After an error, any of it may have been written.
    fn write_at(&self, parts: &mut [IoSlice], at: u64) -> Result<()>;
    /// As [`Self::write_at`], for bytes that need not stay in memory once the SSD has them.
    fn write_uncached(&self, parts: &mut [IoSlice], at: u64) -> Result<()> {
        self.write_at(parts, at)
    }
    /// Prepares for a read of these whole pages that the caller submits itself.
    #[doc(hidden)]
    fn read_target(&self, _: Range<u64>) -> Option<ReadTarget> {
        None
    }
    /// Begins to bring these bytes into memory.
    fn prefetch(&self, _: Range<u64>) {}
    /// After an error, what was written since the last sync may be lost, even if it still reads.
    fn sync(&self) -> Result<()>;
    fn size(&self) -> Result<u64>;
    fn truncate(&self, size: u64) -> Result<()>;
    /// Gives the room of these bytes back, if the filesystem can. Then they read as zeros.
    fn punch(&self, _: Range<u64>) {}
    /// How many names the file has.
    fn links(&self) -> Result<u64> {
        Err(std::io::ErrorKind::Unsupported.into())
    }
}

impl dyn File {
    pub fn write(&self, bytes: &[u8], at: u64) -> Result<()> {
        self.write_at(&mut [IoSlice::new(bytes)], at)
    }

    /// Reads the first `limit` bytes of the file, or all of a shorter one.
    pub fn read_start(&self, limit: u64) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.size()?.min(limit) as usize];
        self.read_at(&mut bytes, 0, Wait::Yes)?;
        Ok(bytes)
    }
}

/// Whether a write failed only for lack of room.
pub(crate) fn is_full(error: &std::io::Error) -> bool {
    use std::io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge)
}

pub(crate) fn lacks_descriptors(error: &std::io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
}
