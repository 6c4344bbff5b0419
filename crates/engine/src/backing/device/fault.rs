//! Why a device cannot be used.

use std::io;

use mica_format::Name;

use crate::Error;
use crate::units::format_size;

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("it is missing. Connect it, and try again")]
    Missing,
    #[error("it is mounted, or in use. Unmount it, or stop what holds it")]
    Busy,
    #[error("it is read-only. Make it writable, or attach the disk read-only")]
    ReadOnly,
    #[error("it has {}, and had {}. Connect the right one", format_size(*now), format_size(*then))]
    Shrunk { now: u64, then: u64 },
    #[error(
        "it has {}, and had {}. If it is the right one, delete the disk and create it again",
        format_size(*now), format_size(*then)
    )]
    Resized { now: u64, then: u64 },
    #[error("its path is not valid Unicode")]
    PathNotUnicode,
    #[error("it is the device of disk \"{0}\". Use that disk, or delete it")]
    Taken(Name),
    #[error("it failed a flush during cleaning, which has to be repeated")]
    FlushFailedInRound,
    #[error(
        "it failed a flush, and may have lost writes that the guest had not flushed yet. The guest's next flush fails for that, and so does the first attempt to detach the disk. All else is safe. Check the filesystem"
    )]
    LostWrites,
    #[error("{0}")]
    Io(io::Error),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::Missing,
            io::ErrorKind::ResourceBusy => Self::Busy,
            _ => Self::Io(error),
        }
    }
}

impl Fault {
    /// The error of the disk `name`, whose device is at `path`.
    pub fn of(self, name: &Name, path: &str) -> Error {
        let (name, path, cause) = (name.clone(), path.into(), format!("{self}."));
        Error::Device { name, path, cause, unsaved_bytes: 0 }
    }
}
