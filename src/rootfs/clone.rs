//! A file that starts as another: by reflink, or by a sparse copy. It gets its name only when it is whole.

use std::fs::File;
use std::io::{self, Seek};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::path::Path;

use mica_api::{Error, ErrorKind, Result};
use rustix::fs::{
    AtFlags, CWD, Mode, OFlags, SeekFrom, copy_file_range, fstatfs, ioctl_ficlone, linkat, seek,
    sendfile,
};
use rustix::io::Errno;
use tempfile::TempPath;

use super::mark;
use super::paths::taken;
use super::report::{Backend, Method, Provisioned};
use crate::args::Global;

const BUFFER_BYTES: usize = 128 << 10;
const BTRFS_MAGIC: u32 = 0x9123_683e;

pub fn provision(
    global: &Global,
    source: &Path,
    dest: &Path,
    backend: Backend,
) -> Result<Provisioned> {
    let (from, size_bytes) = open_source(source)?;
    let version = || from.metadata().map(|it| (it.mode(), it.len(), it.mtime(), it.mtime_nsec()));
    let before = version().map_err(Error::file("read", source))?;
    // A golden image is often read-only, and its clone is for writing.
    let draft =
        Draft::create(dest, before.0 & 0o666 | 0o600).map_err(Error::file("create", dest))?;
    let pair = Pair { from: &from, to: &draft.file, size_bytes };
    let failed = |cause| {
        let (source, dest) = (source.display(), dest.display());
        ErrorKind::Failed
            .error(format!("cannot copy {source} to {dest}: {cause}. Nothing was left there."))
    };
    let (method, fallback_reason) = match backend {
        Backend::Copy => (pair.copy_unshared().map(|()| Method::Copy).map_err(failed)?, None),
        _ => match pair.reflink() {
            Ok(()) => (Method::Reflink, None),
            Err(reason) if backend == Backend::Reflink => {
                let (source, dest) = (source.display(), dest.display());
                return Err(ErrorKind::Failed.error(format!(
                    "cannot reflink {source} to {dest}, because {reason}. Put both on one XFS or btrfs, or use --backend lazy or copy."
                )));
            }
            Err(reason) => pair
                .copy_with_fallback(reason)
                .map(|(method, reason)| (method, Some(reason)))
                .map_err(failed)?,
        },
    };
    if version().ok() != Some(before) {
        return Err(failed(io::Error::other("the source changed meanwhile")));
    }
    mark::put(global, &draft.file, method)?;
    draft.publish(dest).map_err(|cause| match cause.kind() {
        io::ErrorKind::AlreadyExists => taken(dest),
        _ => Error::file("create", dest)(cause),
    })?;
    Ok(Provisioned { method, fallback_reason, size_bytes })
}

/// Also returns its size.
fn open_source(path: &Path) -> Result<(File, u64)> {
    let kind = path.metadata().map_err(Error::file("read", path))?.file_type();
    if !kind.is_file() && !kind.is_block_device() {
        return Err(ErrorKind::Usage.error(format!(
            "{} is no image file. Give one, or a snapshot's name.",
            path.display()
        )));
    }
    let open = || {
        File::open(path)
            .and_then(|mut file| file.seek(io::SeekFrom::End(0)).map(|size| (file, size)))
    };
    open().map_err(Error::file("read", path))
}

/// A file without a name. On a filesystem without `O_TMPFILE`, it has a hidden name instead.
struct Draft {
    file: File,
    path: Option<TempPath>,
}

impl Draft {
    fn create(dest: &Path, mode: u32) -> io::Result<Self> {
        let folder = dest.parent().filter(|it| *it != Path::new("")).unwrap_or(".".as_ref());
        match rustix::fs::open(
            folder,
            OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC,
            Mode::from_raw_mode(mode),
        ) {
            Err(Errno::OPNOTSUPP | Errno::ISDIR) => {
                let mut builder = tempfile::Builder::new();
                let named =
                    builder.prefix(".mica-rootfs-").permissions(PermissionsExt::from_mode(mode));
                let (file, path) = named.tempfile_in(folder)?.into_parts();
                Ok(Self { file, path: Some(path) })
            }
            file => Ok(Self { file: file?.into(), path: None }),
        }
    }

    fn publish(self, dest: &Path) -> io::Result<()> {
        let unnamed = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        match self.path {
            // A network filesystem reports a lack of room only when the data is sent.
            Some(path) => self.file.sync_all().and_then(|()| Ok(path.persist_noclobber(dest)?)),
            None => Ok(linkat(CWD, unnamed, CWD, dest, AtFlags::SYMLINK_FOLLOW)?),
        }
    }
}

struct Pair<'a> {
    from: &'a File,
    to: &'a File,
    size_bytes: u64,
}

/// Whether another way to copy may work.
fn is_unsupported(error: &io::Error) -> bool {
    let errnos = [Errno::XDEV, Errno::OPNOTSUPP, Errno::NOSYS, Errno::INVAL, Errno::PERM];
    Errno::from_io_error(error).is_some_and(|errno| errnos.contains(&errno))
}

impl Pair<'_> {
    /// The error is a clause that says why a reflink is not possible.
    fn reflink(&self) -> Result<(), String> {
        ioctl_ficlone(self.to, self.from).map_err(|errno| match errno {
            Errno::XDEV => "the source and the destination are on different filesystems, which reflink cannot cross".into(),
            Errno::OPNOTSUPP | Errno::NOTTY | Errno::NOSYS => "the filesystem does not support reflink".into(),
            errno => format!("the filesystem refuses the reflink ({})", io::Error::from(errno)),
        })
    }

    /// Copies in the kernel, or else through a buffer. It adds to the `reason` in that case.
    fn copy_with_fallback(&self, reason: String) -> io::Result<(Method, String)> {
        let in_kernel = self.copy_data(|at, len| {
            Ok(copy_file_range(self.from, Some(&mut { at }), self.to, Some(&mut { at }), len)?)
        });
        match in_kernel {
            Err(cause) if is_unsupported(&cause) => {
                let reason = format!("{reason}, and the kernel cannot copy between them ({cause})");
                self.copy_plainly().map(|()| (Method::PlainCopy, reason))
            }
            copied => copied.map(|()| (Method::Copy, reason)),
        }
    }

    /// Unlike `copy_file_range`, `sendfile` never shares blocks. On btrfs it is slower than a buffer.
    fn copy_unshared(&self) -> io::Result<()> {
        if fstatfs(self.to).is_ok_and(|it| it.f_type as u32 == BTRFS_MAGIC) {
            return self.copy_buffered(|_| false);
        }
        let in_kernel = self.copy_data(|at, len| {
            seek(self.to, SeekFrom::Start(at))?;
            Ok(sendfile(self.to, self.from, Some(&mut { at }), len)?)
        });
        if in_kernel.as_ref().is_err_and(is_unsupported) { self.copy_plainly() } else { in_kernel }
    }

    /// The source may not know its holes, so zeros become holes.
    fn copy_plainly(&self) -> io::Result<()> {
        self.copy_buffered(mica_node::is_zero)
    }

    fn copy_buffered(&self, is_hole: impl Fn(&[u8]) -> bool) -> io::Result<()> {
        let mut buffer = vec![0; BUFFER_BYTES];
        self.copy_data(|at, len| {
            let len = self.from.read_at(&mut buffer[..len.min(BUFFER_BYTES)], at)?;
            if !is_hole(&buffer[..len]) {
                self.to.write_all_at(&buffer[..len], at)?;
            }
            Ok(len)
        })
    }

    /// `step` copies some of the bytes at an offset, and returns how many. Holes stay holes.
    fn copy_data(&self, mut step: impl FnMut(u64, usize) -> io::Result<usize>) -> io::Result<()> {
        self.to.set_len(self.size_bytes)?;
        let mut at = 0;
        while let Some(data) = self.data_from(at) {
            at = data.start;
            while at < data.end {
                match step(at, (data.end - at).min(1 << 30) as usize)? {
                    0 => return Err(io::Error::other("the source shrank meanwhile")),
                    len => at += len as u64,
                }
            }
        }
        Ok(())
    }

    fn data_from(&self, at: u64) -> Option<Range<u64>> {
        let start = match seek(self.from, SeekFrom::Data(at)) {
            Err(Errno::NXIO) => return None,
            // The filesystem cannot tell holes from data, so all of the rest counts as data.
            start => start.unwrap_or(at),
        };
        let end = seek(self.from, SeekFrom::Hole(start)).ok().filter(|&end| end > start);
        Some(start..end.unwrap_or(u64::MAX).min(self.size_bytes)).filter(|data| !data.is_empty())
    }
}
