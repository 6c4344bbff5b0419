//! A [`Drive`] with direct I/O.

use std::fs;
use std::io::{Error, ErrorKind, Result, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use mica_format::{PAGE, PAGE_BYTES, SECTOR_BYTES};
use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, FlockOperation, Mode, OFlags, fallocate, flock, major, minor};
use rustix::io::Errno;
use rustix::ioctl::{Opcode, Setter, ioctl, opcode};

use super::traits::{Aligned, Drive, Latency};

/// udev holds a device for a moment, and so does a daemon that is exiting.
const BUSY_PATIENCE: Duration = Duration::from_secs(2);
/// A drive is assumed to have this latency until it is measured.
const HARD_DISK: Duration = Duration::from_millis(8);
const ZEROS_BYTES: u64 = 4 << 20;
const BLKDISCARD: Opcode = opcode::none(0x12, 119);

pub struct Direct {
    file: fs::File,
    size_bytes: u64,
    sector_bytes: u64,
    /// Offsets and lengths have to be multiples of this.
    block_bytes: u64,
    latency: Mutex<Latency>,
}

/// Reads a sysfs attribute of a block device.
fn attribute(device: &fs::Metadata, name: &str) -> Option<String> {
    let number = Some(device.rdev()).filter(|_| device.file_type().is_block_device())?;
    let text =
        fs::read_to_string(format!("/sys/dev/block/{}:{}/{name}", major(number), minor(number)));
    Some(text.ok()?.trim_end_matches('\n').into())
}

/// Describes the last change of a file, or counts all changes of a block device.
fn changes(it: &fs::Metadata) -> Option<String> {
    if it.is_file() {
        return Some(format!("{} {} {}.{}", it.dev(), it.ino(), it.ctime(), it.ctime_nsec()));
    }
    // A write through the whole disk does not count for the partition that it hits.
    let disk = if attribute(it, "partition").is_some() { "../" } else { "" };
    let of_disk = |name| attribute(it, &format!("{disk}{name}"));
    of_disk("queue/iostats").filter(|is_counting| is_counting == "1")?;
    let counters = of_disk("stat")?;
    let counters: Vec<_> = counters.split_whitespace().collect();
    let (written_sectors, discarded_sectors) = (counters.get(6)?, counters.get(13)?);
    let below = match of_disk("loop/backing_file") {
        Some(file) => changes(&fs::metadata(file).ok()?)?,
        None => String::new(),
    };
    // The sequence number tells the device from an earlier one with its number.
    let sequence = of_disk("diskseq")?;
    Some(format!("{} {sequence} {written_sectors} {discarded_sectors} {below}", it.rdev()))
}

/// Whether both paths lead to one drive. A loop device counts as its backing file.
pub fn is_same(one: &Path, other: &Path) -> bool {
    let identity = |path: &Path| {
        let found = path.metadata().ok()?;
        let file = attribute(&found, "loop/backing_file")
            .filter(|_| attribute(&found, "loop/offset").as_deref() == Some("0"));
        let it = file.and_then(|file| fs::metadata(file).ok()).unwrap_or(found);
        Some(if it.file_type().is_block_device() { (it.rdev(), 0) } else { (it.dev(), it.ino()) })
    };
    identity(one).is_some_and(|one| Some(one) == identity(other))
}

/// This has to be checked, because a loop device ignores a lock on its file.
fn has_loop_device(file: &Path) -> Result<bool> {
    let (file, devices) =
        (file.canonicalize()?, fs::read_dir("/sys/block").into_iter().flatten().flatten());
    let mut backings =
        devices.filter_map(|it| fs::read_to_string(it.path().join("loop/backing_file")).ok());
    Ok(backings.any(|backing| Path::new(backing.trim_end_matches('\n')) == file))
}

/// Returns a link that udev makes from the device's own identity, or else the path as it is.
pub fn lasting_path(path: &Path) -> Result<PathBuf> {
    if !path.metadata()?.file_type().is_block_device() {
        return path.canonicalize();
    }
    let links =
        ["by-id", "by-partuuid", "by-path"].into_iter().enumerate().flat_map(|(rank, folder)| {
            let entries =
                fs::read_dir(Path::new("/dev/disk").join(folder)).into_iter().flatten().flatten();
            entries.map(move |entry| {
                let name = entry.file_name().to_string_lossy().into_owned();
                // A physical volume's link comes from the contents, which a guest can change.
                (name.starts_with("lvm-pv"), rank, !name.starts_with("wwn-"), entry.path())
            })
        });
    let best =
        links.filter(|(is_of_contents, .., link)| !is_of_contents && is_same(link, path)).min();
    Ok(best.map_or(path.into(), |(.., link)| link))
}

impl Direct {
    /// `O_EXCL` keeps mounts, LVM and md away from a block device, and `flock` keeps udev away.
    pub fn open(path: &Path) -> Result<Self> {
        let kind = path.metadata()?.file_type();
        if !kind.is_block_device() && !kind.is_file() {
            return Err(Error::other("it is neither a block device nor a regular file"));
        }
        if kind.is_file() && has_loop_device(path)? {
            return Err(ErrorKind::ResourceBusy.into());
        }
        let alone = if kind.is_file() { OFlags::empty() } else { OFlags::EXCL };
        let open = || {
            let fd = rustix::fs::open(path, OFlags::RDWR | OFlags::CLOEXEC | alone, Mode::empty())?;
            flock(&fd, FlockOperation::NonBlockingLockExclusive).map(|()| fs::File::from(fd))
        };
        let deadline = Instant::now() + BUSY_PATIENCE;
        let mut file = loop {
            match open() {
                Err(Errno::BUSY | Errno::WOULDBLOCK) if Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(10))
                }
                Err(Errno::WOULDBLOCK) => return Err(ErrorKind::ResourceBusy.into()),
                opened => break opened?,
            }
        };
        // A filesystem without direct I/O serves it from its page cache.
        let _ = rustix::fs::fcntl_setfl(&file, OFlags::DIRECT);
        let size_bytes = file.seek(SeekFrom::End(0))?;
        let latency = Mutex::new(Latency { read: HARD_DISK, write: HARD_DISK });
        let sector_bytes = match kind.is_file() {
            true => SECTOR_BYTES,
            false => rustix::fs::ioctl_blksszget(&file)?.into(),
        };
        if sector_bytes > PAGE_BYTES {
            return Err(Error::other(format!(
                "its sectors have {sector_bytes} bytes. Use a device with sectors of up to 4096"
            )));
        }
        let mut drive = Self { file, size_bytes, sector_bytes, block_bytes: SECTOR_BYTES, latency };
        // A hole in a file may be readable at any alignment, so what `statx` reports counts too.
        let stated = rustix::fs::statx(
            &drive.file,
            "",
            rustix::fs::AtFlags::EMPTY_PATH,
            rustix::fs::StatxFlags::DIOALIGN,
        );
        if stated.is_ok_and(|it| u64::from(it.stx_dio_offset_align) > SECTOR_BYTES)
            || drive.read(&mut [0], 0).is_err_and(|error| error.kind() == ErrorKind::InvalidInput)
        {
            drive.block_bytes = PAGE_BYTES;
        }
        if size_bytes == 0 || !size_bytes.is_multiple_of(drive.block_bytes) {
            return Err(Error::other(format!(
                "its size is 0, or no multiple of {} bytes",
                drive.block_bytes
            )));
        }
        Ok(drive)
    }

    /// Calls `work` with an aligned buffer for the blocks around `len` bytes at `at`. It also gets
    /// the offset of the first block, and the range of those bytes within the buffer.
    fn with_blocks(
        &self,
        at: u64,
        len: usize,
        work: impl FnOnce(&mut [u8], u64, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let (start, end) =
            (at - at % self.block_bytes, (at + len as u64).next_multiple_of(self.block_bytes));
        let within = (at - start) as usize;
        work(Aligned::default().take((end - start) as usize), start, within..within + len)
    }

    /// Whether the kernel takes these bytes as they are.
    fn is_aligned(&self, bytes: &[u8], at: u64) -> bool {
        bytes.as_ptr().addr().is_multiple_of(PAGE)
            && (at | bytes.len() as u64).is_multiple_of(self.block_bytes)
    }

    /// Times a request. The estimate follows the quickest ones, which have not waited behind
    /// others.
    fn timed(
        &self,
        of: fn(&mut Latency) -> &mut Duration,
        request: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let began = Instant::now();
        request()?;
        let mut latency = self.latency.lock();
        let known = of(&mut latency);
        *known = began.elapsed().clamp(known.mul_f64(0.7), known.mul_f64(1.1));
        Ok(())
    }
}

impl Drive for Direct {
    fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    fn sector_bytes(&self) -> u64 {
        self.sector_bytes
    }

    fn is_read_only(&self) -> bool {
        self.file.metadata().is_ok_and(|found| attribute(&found, "ro").as_deref() == Some("1"))
    }

    fn read(&self, buffer: &mut [u8], at: u64) -> Result<()> {
        if self.is_aligned(buffer, at) {
            return self.timed(|it| &mut it.read, || self.file.read_exact_at(buffer, at));
        }
        self.with_blocks(at, buffer.len(), |blocks, start, within| {
            self.timed(|it| &mut it.read, || self.file.read_exact_at(blocks, start))?;
            buffer.copy_from_slice(&blocks[within]);
            Ok(())
        })
    }

    fn write(&self, bytes: &[u8], at: u64) -> Result<()> {
        if self.is_aligned(bytes, at) {
            return self.timed(|it| &mut it.write, || self.file.write_all_at(bytes, at));
        }
        self.with_blocks(at, bytes.len(), |blocks, start, within| {
            if blocks.len() > bytes.len() {
                self.file.read_exact_at(blocks, start)?;
            }
            blocks[within].copy_from_slice(bytes);
            self.timed(|it| &mut it.write, || self.file.write_all_at(blocks, start))
        })
    }

    fn zero(&self, bytes: Range<u64>) -> Result<()> {
        let in_place = |how| {
            fallocate(
                &self.file,
                how | FallocateFlags::KEEP_SIZE,
                bytes.start,
                bytes.end - bytes.start,
            )
            .is_ok()
        };
        if in_place(FallocateFlags::PUNCH_HOLE) || in_place(FallocateFlags::ZERO_RANGE) {
            return Ok(());
        }
        let zeros = vec![0; ZEROS_BYTES.min(bytes.end - bytes.start) as usize];
        bytes
            .clone()
            .step_by(ZEROS_BYTES as usize)
            .try_for_each(|at| self.write(&zeros[..ZEROS_BYTES.min(bytes.end - at) as usize], at))
    }

    fn can_discard(&self) -> bool {
        let Ok(found) = self.file.metadata() else { return false };
        // A partition has no queue of its own.
        let limits = ["queue/discard_max_bytes", "../queue/discard_max_bytes"];
        limits.iter().find_map(|name| attribute(&found, name)).is_some_and(|bytes| bytes != "0")
    }

    fn discard(&self, bytes: Range<u64>) -> Result<()> {
        let len = bytes.end - bytes.start;
        // SAFETY: this request reads two 64-bit numbers, which are an offset and a length.
        #[expect(unsafe_code)]
        match unsafe { ioctl(&self.file, Setter::<BLKDISCARD, _>::new([bytes.start, len])) } {
            // The range is not in whole sectors, or the device does not discard after all.
            Err(Errno::INVAL | Errno::OPNOTSUPP) => self.zero(bytes),
            outcome => Ok(outcome?),
        }
    }

    fn sync(&self) -> Result<()> {
        self.file.sync_data()?;
        let found = self.file.metadata()?;
        match found.is_file() && (found.nlink() == 0 || found.len() < self.size_bytes) {
            true => Err(Error::other(
                "the file was deleted, replaced or cut short. Put it back, and restart the daemon",
            )),
            false => Ok(()),
        }
    }

    fn change_stamp(&self) -> Option<String> {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        Some(format!("{} {}", boot.trim(), changes(&self.file.metadata().ok()?)?))
    }

    fn latency(&self) -> Latency {
        *self.latency.lock()
    }
}
