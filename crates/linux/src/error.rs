//! This crate's error. It is serializable, so that a helper process can report it.

use std::fmt::Display;
use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorKind {
    Failed,
    /// An argument is malformed, or names an unknown user or group.
    Usage,
    NotFound,
    /// The device or the path is in use.
    Busy,
    /// The caller lacks the right.
    Forbidden,
    /// The path cannot be used that way.
    Refused,
}

impl ErrorKind {
    pub(crate) fn error(self, message: impl Display) -> Error {
        Error { kind: self, message: message.to_string() }
    }
}

impl Error {
    /// Makes the error for a failure to `verb` the file at `path`.
    pub fn file<'a>(verb: &'a str, path: &'a Path) -> impl FnOnce(io::Error) -> Self + 'a {
        move |cause| {
            use io::ErrorKind::*;
            let kind = match cause.kind() {
                NotFound => ErrorKind::NotFound,
                PermissionDenied | InvalidInput | InvalidFilename | NotADirectory => {
                    ErrorKind::Refused
                }
                _ => ErrorKind::Failed,
            };
            kind.error(format!("cannot {verb} {}: {cause}.", path.display()))
        }
    }
}
