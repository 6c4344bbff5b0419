//! [`Files`] on a real filesystem.

use std::fs;
use std::io::{ErrorKind, IoSlice, IoSliceMut, Result};
use std::num::NonZero;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{Advice, OFlags};
use rustix::io::{Errno, ReadWriteFlags};

use super::direct;
use super::traits::{Drive, File, Files, Wait, lacks_descriptors};

/// Creates files and folders that only their owner can read: they hold guests' data.
pub struct SystemFiles;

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
        Ok(Arc::new(SystemFile(file)))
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

struct SystemFile(fs::File);

impl File for SystemFile {
    fn read_at(&self, buffer: &mut [u8], at: u64, wait: Wait) -> Result<()> {
        if wait == Wait::Later {
            let len = NonZero::new(buffer.len() as u64);
            len.inspect(|_| _ = rustix::fs::fadvise(&self.0, at, len, Advice::WillNeed));
            return Ok(());
        }
        if wait == Wait::No {
            match rustix::io::preadv2(
                &self.0,
                &mut [IoSliceMut::new(buffer)],
                at,
                ReadWriteFlags::NOWAIT,
            ) {
                Ok(read) if read == buffer.len() => return Ok(()),
                // This filesystem cannot tell whether a read would wait. tmpfs is one, and never
                // waits.
                Err(Errno::OPNOTSUPP) => {}
                Ok(_) | Err(_) => return Err(ErrorKind::WouldBlock.into()),
            }
        }
        self.0.read_exact_at(buffer, at)
    }

    fn write_at(&self, mut parts: &mut [IoSlice], mut at: u64) -> Result<()> {
        IoSlice::advance_slices(&mut parts, 0);
        while !parts.is_empty() {
            let written = rustix::io::retry_on_intr(|| rustix::io::pwritev(&self.0, parts, at))?;
            if written == 0 {
                return Err(ErrorKind::WriteZero.into());
            }
            IoSlice::advance_slices(&mut parts, written);
            at += written as u64;
        }
        Ok(())
    }

    fn sync(&self) -> Result<()> {
        self.0.sync_data()
    }

    fn size(&self) -> Result<u64> {
        Ok(self.0.metadata()?.len())
    }

    fn truncate(&self, size: u64) -> Result<()> {
        self.0.set_len(size)
    }

    fn punch(&self, bytes: std::ops::Range<u64>) {
        let flags = rustix::fs::FallocateFlags::PUNCH_HOLE | rustix::fs::FallocateFlags::KEEP_SIZE;
        let _ = rustix::fs::fallocate(&self.0, flags, bytes.start, bytes.end - bytes.start);
    }
}
