//! Why a source cannot be imported.

use std::fmt::Display;
use std::io;
use std::path::Path;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The source is intact, but cannot be imported with these options.
    Usage,
    NotFound,
    Failed,
}

impl ErrorKind {
    pub(crate) fn error(self, message: impl Display) -> Error {
        Error { kind: self, message: message.to_string() }
    }
}

impl Error {
    /// The message is the path followed by `predicate`.
    pub(crate) fn usage(path: &Path, predicate: impl Display) -> Self {
        ErrorKind::Usage.error(format!("{} {predicate}", path.display()))
    }

    pub(crate) fn has_no_tags(path: &Path) -> Self {
        Self::usage(path, "is not an OCI image, so it has no tags.")
    }

    pub(crate) fn damaged(what: impl Display, cause: impl Display) -> Self {
        ErrorKind::Failed
            .error(format!("{what} is damaged or cut short ({cause}). Get an intact copy."))
    }

    pub(crate) fn reading(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| {
            let is_missing = cause.kind() == io::ErrorKind::NotFound;
            let kind = if is_missing { ErrorKind::NotFound } else { ErrorKind::Failed };
            kind.error(format!("cannot read {}: {cause}.", path.display()))
        }
    }

    /// An OS error means that reading failed. Any other means that the data could not be decoded.
    pub(crate) fn decoding(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| match cause.raw_os_error() {
            Some(_) => Self::reading(path)(cause),
            None => Self::damaged(path.display(), cause),
        }
    }

    pub(crate) fn spooling(cause: io::Error) -> Self {
        let folder = temporary_folder();
        ErrorKind::Failed.error(format!(
            "cannot write a temporary file in {}: {cause}. Make room there, or set TMPDIR.",
            folder.display()
        ))
    }
}

pub(crate) fn invalid(cause: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause)
}

/// This prefers `/var/tmp`, because `/tmp` is often kept in memory.
pub fn temporary_folder() -> std::path::PathBuf {
    let is_usable = |path: &Path| rustix::fs::access(path, rustix::fs::Access::WRITE_OK).is_ok();
    match std::env::var_os("TMPDIR") {
        None if is_usable("/var/tmp".as_ref()) => "/var/tmp".into(),
        _ => std::env::temp_dir(),
    }
}
