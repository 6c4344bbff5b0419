//! [`Files`] on a real filesystem.

use std::fs;
use std::io::{ErrorKind, IoSlice, IoSliceMut, Result};
use std::num::NonZero;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustix::fs::{Advice, OFlags};
use rustix::io::{Errno, ReadWriteFlags};
use rustix::process::{Resource, getrlimit};

use super::direct;
use super::page_cache::{RECENT_READS, resident_bytes};
use super::traits::{Drive, File, Files, ReadTarget, Wait, lacks_descriptors};

/// After a read has missed the page cache, this many have to hit before one is tried blindly again.
const PROBES: u8 = 32;
/// This is `RWF_DONTCACHE`, which starts writeback at once and drops the pages afterwards.
const DONT_CACHE: ReadWriteFlags = ReadWriteFlags::from_bits_retain(0x80);
/// Descriptors for direct I/O may take one in this many of those that the process can have.
const DIRECT_DIVISOR: u64 = 16;

static DIRECT_FILES: AtomicU64 = AtomicU64::new(0);

/// Creates files and folders that only their owner can read: they hold guests' data.
pub struct SystemFiles;

impl SystemFiles {
    /// Fails if reads of the files in this folder cannot use direct I/O.
    #[doc(hidden)]
    pub fn check_direct_io(dir: &Path) -> Result<()> {
        let path = dir.join(format!("direct-io-probe.{}", std::process::id()));
        fs::write(&path, [])?;
        let opened = open_direct(&path);
        let has_cachestat = resident_bytes(&fs::remove_file(&path).and(opened)?, &(0..1)).is_some();
        let lack = || std::io::Error::other("the system call cachestat is missing or forbidden");
        has_cachestat.then_some(()).ok_or_else(lack)
    }
}

fn open_direct(path: &Path) -> Result<fs::File> {
    fs::File::options().read(true).custom_flags(libc::O_DIRECT | libc::O_NOATIME).open(path)
}

impl Files for SystemFiles {
    fn open(&self, path: &Path) -> Result<Arc<dyn File>> {
        let file = fs::File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(path)?;
        // Both calls only save work. Neighbours in these files are rarely neighbours on a disk.
        let _ = rustix::fs::fcntl_setfl(&file, OFlags::NOATIME);
        let _ = rustix::fs::fadvise(&file, 0, None, Advice::Random);
        Ok(Arc::new(SystemFile { file, direct: OnceLock::new(), probes_left: PROBES.into() }))
    }

    fn open_drive(&self, path: &Path) -> Result<Arc<dyn Drive>> {
        Ok(Arc::new(direct::Direct::open(path)?))
    }

    fn is_same_drive(&self, one: &Path, other: &Path) -> bool {
        one == other || direct::is_same(one, other)
    }

    fn lasting_path(&self, path: &Path) -> Result<std::path::PathBuf> {
        direct::lasting_path(path)
    }

    fn remove(&self, path: &Path) -> Result<()> {
        fs::remove_file(path)
    }

    fn link(&self, from: &Path, to: &Path) -> Result<()> {
        fs::hard_link(from, to)
    }

    fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        fs::rename(from, to)
    }

    fn create_dir(&self, path: &Path) -> Result<()> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(path)
    }

    fn list(&self, path: &Path) -> Result<Vec<String>> {
        let names =
            fs::read_dir(path)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
        let mut names = names.collect::<Result<Vec<_>>>()?;
        names.sort();
        Ok(names)
    }

    fn remove_dir(&self, path: &Path) -> Result<()> {
        fs::remove_dir(path)
    }

    fn sync_dir(&self, path: &Path) -> Result<()> {
        loop {
            match fs::File::open(path) {
                // An error here would stop a disk for good, and some client will soon free a
                // descriptor.
                Err(error) if lacks_descriptors(&error) => {
                    std::thread::sleep(Duration::from_millis(50))
                }
                dir => return dir?.sync_all(),
            }
        }
    }
}

/// A second descriptor of a file, for direct I/O.
struct DirectFile(fs::File);

impl DirectFile {
    /// Returns `None` if that is not permitted, or such descriptors have used up their share.
    fn reopen(file: &fs::File) -> Option<Self> {
        let most = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / DIRECT_DIVISOR;
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let file =
            (DIRECT_FILES.load(Relaxed) < most).then(|| open_direct(path.as_ref()).ok())??;
        DIRECT_FILES.fetch_add(1, Relaxed);
        Some(Self(file))
    }
}

impl Drop for DirectFile {
    fn drop(&mut self) {
        DIRECT_FILES.fetch_sub(1, Relaxed);
    }
}

struct SystemFile {
    file: fs::File,
    /// The same file for direct I/O. It is opened by the first read that needs it.
    direct: OnceLock<Option<DirectFile>>,
    /// A read that must not wait still makes Linux fetch what it lacks, which direct I/O would then
    /// fetch again. So while this is above 0, such a read first asks what the page cache has.
    probes_left: AtomicU8,
}

impl SystemFile {
    /// Returns `None` if the filesystem cannot tell whether a read would wait.
    fn read_from_memory(&self, buffer: &mut [u8], at: u64) -> Option<bool> {
        let (probes_left, len) = (self.probes_left.load(Relaxed), buffer.len());
        let is_absent = probes_left > 0
            && resident_bytes(&self.file, &(at..at + len as u64)).is_some_and(|it| it < len as u64);
        let parts = &mut [IoSliceMut::new(buffer)];
        let is_read = !is_absent
            && match rustix::io::preadv2(&self.file, parts, at, ReadWriteFlags::NOWAIT) {
                Err(Errno::OPNOTSUPP) => return None,
                read => read == Ok(len),
            };
        if !is_read || probes_left > 0 {
            self.probes_left.store(if is_read { probes_left - 1 } else { PROBES }, Relaxed);
        }
        Some(is_read)
    }

    fn write_with(&self, parts: &mut [IoSlice], at: u64, flags: ReadWriteFlags) -> Result<()> {
        let (mut parts, mut at) = (parts, at);
        IoSlice::advance_slices(&mut parts, 0);
        while !parts.is_empty() {
            let written = match rustix::io::pwritev2(&self.file, parts, at, flags) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Err(Errno::INTR) => 0,
                written => written?,
            };
            IoSlice::advance_slices(&mut parts, written);
            at += written as u64;
        }
        Ok(())
    }

    fn advise(&self, bytes: Range<u64>, advice: Advice) {
        let len = NonZero::new(bytes.end - bytes.start);
        len.inspect(|_| _ = rustix::fs::fadvise(&self.file, bytes.start, len, advice));
    }
}

impl File for SystemFile {
    fn read_at(&self, buffer: &mut [u8], at: u64, wait: Wait) -> Result<()> {
        match wait {
            Wait::Later => self.prefetch(at..at + buffer.len() as u64),
            Wait::Yes => self.file.read_exact_at(buffer, at)?,
            Wait::No => match self.read_from_memory(buffer, at) {
                Some(true) => {}
                Some(false) => return Err(ErrorKind::WouldBlock.into()),
                // tmpfs is such a filesystem, and never waits.
                None => self.file.read_exact_at(buffer, at)?,
            },
        }
        Ok(())
    }

    fn read_target(&self, bytes: Range<u64>) -> Option<ReadTarget> {
        let buffered = self.file.as_raw_fd();
        let resident = resident_bytes(&self.file, &bytes);
        let is_cold = resident.is_none_or(|bytes| bytes == 0);
        // If the kernel cannot tell, the attempt to read from memory may have begun to fetch the bytes.
        let direct = (resident == Some(0) && !RECENT_READS.is_repeated(buffered as u64, &bytes))
            .then(|| self.direct.get_or_init(|| DirectFile::reopen(&self.file)).as_ref())
            .flatten();
        Some(ReadTarget { descriptor: direct.map_or(buffered, |it| it.0.as_raw_fd()), is_cold })
    }

    fn prefetch(&self, bytes: Range<u64>) {
        self.advise(bytes, Advice::WillNeed);
    }

    fn write_at(&self, parts: &mut [IoSlice], at: u64) -> Result<()> {
        self.write_with(parts, at, ReadWriteFlags::empty())
    }

    fn write_uncached(&self, parts: &mut [IoSlice], at: u64) -> Result<()> {
        let end = at + parts.iter().map(|part| part.len() as u64).sum::<u64>();
        match self.write_with(parts, at, DONT_CACHE) {
            // The advice starts writeback too, though it leaves the pages in memory.
            Err(error) if Errno::from_io_error(&error) == Some(Errno::OPNOTSUPP) => {
                self.write_at(parts, at).map(|()| self.advise(at..end, Advice::DontNeed))
            }
            outcome => outcome,
        }
    }

    fn sync(&self) -> Result<()> {
        self.file.sync_data()
    }

    fn size(&self) -> Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    fn links(&self) -> Result<u64> {
        Ok(std::os::unix::fs::MetadataExt::nlink(&self.file.metadata()?))
    }

    fn truncate(&self, size: u64) -> Result<()> {
        self.file.set_len(size)
    }

    fn punch(&self, bytes: Range<u64>) {
        let flags = rustix::fs::FallocateFlags::PUNCH_HOLE | rustix::fs::FallocateFlags::KEEP_SIZE;
        let _ = rustix::fs::fallocate(&self.file, flags, bytes.start, bytes.end - bytes.start);
    }
}
