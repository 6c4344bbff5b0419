//! The error that the API returns and the command line prints.

use std::fmt::Display;
use std::path::Path;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What failed, on what, and what to do next. It never holds a secret.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    #[serde(rename = "code")]
    pub kind: ErrorKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    /// Something broke on the node or in the store.
    Failed,
    /// The request is malformed, or could never work.
    Usage,
    NotFound,
    /// The thing is in use, or exists already.
    Conflict,
    /// Another node holds it, and may release it.
    Held,
    /// The caller lacks the right.
    Forbidden,
    /// The node, as it is set up, cannot do that.
    Refused,
    /// The store does not answer, or the daemon is stopping. The same request may work later.
    Unavailable,
}

impl ErrorKind {
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Failed | Self::Forbidden | Self::Refused | Self::Unavailable => 1,
            Self::Usage => 2,
            Self::NotFound => 3,
            Self::Conflict | Self::Held => 4,
        }
    }

    pub fn error(self, message: impl Display) -> Error {
        Error { kind: self, message: message.to_string() }
    }
}

impl Error {
    /// Makes the error for a failure to `verb` the file at `path`.
    pub fn file<'a>(verb: &'a str, path: &'a Path) -> impl FnOnce(std::io::Error) -> Self + 'a {
        move |cause| {
            use std::io::ErrorKind::*;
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

impl From<mica_format::InvalidName> for Error {
    fn from(error: mica_format::InvalidName) -> Self {
        ErrorKind::Usage.error(error)
    }
}
