//! The one error of the API and the command line, and the kind that each other error is of.

use std::fmt::Display;
use std::path::Path;

use mica_format::Space;
use mica_store::bucket::BucketError;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::api::types::time;
use crate::failure::{Audience, hints};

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
    /// In use, or already there.
    Conflict,
    /// By another node, which may let go.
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

    pub(crate) fn http_status(self) -> u16 {
        match self {
            Self::Usage => 400,
            Self::Forbidden => 403,
            Self::NotFound => 404,
            Self::Conflict | Self::Held => 409,
            Self::Refused => 422,
            Self::Failed => 500,
            Self::Unavailable => 503,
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

impl From<mica_store::Error> for Error {
    fn from(error: mica_store::Error) -> Self {
        mica_engine::Error::Store(error).into()
    }
}

impl From<mica_engine::Error> for Error {
    fn from(error: mica_engine::Error) -> Self {
        let hint = hints::for_engine(&error, Audience::CommandLine);
        let mut error = Self::of_engine(error);
        error.message.extend(hint.map(|hint| format!(" {hint}")));
        error
    }
}

impl Error {
    fn of_store(error: mica_store::Error) -> Self {
        use mica_store::Error::*;
        match &error {
            Held { subject, holder, since_ms } => {
                let (host, node, since) = (&holder.host, holder.node, time(*since_ms));
                ErrorKind::Held.error(match subject.space {
                    Space::Disk => format!(
                        "{subject} is attached on node {host} ({node}, since {since}). Detach it there, or take it over if that node is gone. After a takeover, the writes that it has not uploaded are lost from the disk."
                    ),
                    Space::Snapshot => format!(
                        "{subject} is being written by node {host} ({node}, since {since}). Wait for that, or run the command there."
                    ),
                })
            }
            NotFound(_)
            | NoStore(_)
            | NoPoint(_)
            | Collected(_)
            | NoSuchKey(_)
            | Bucket { cause: BucketError::NoBucket, .. } => ErrorKind::NotFound.error(error),
            Contended(_) | Fenced(_) => ErrorKind::Held.error(error),
            Exists(_)
            | OtherStore(_)
            | Moved { .. }
            | LastKey(_)
            | UnprovenKeys(_)
            | Collecting(_)
            | CollectorReplaced => ErrorKind::Conflict.error(error),
            Bucket { cause: BucketError::Unavailable(_), .. } => {
                ErrorKind::Unavailable.error(error)
            }
            NoKey(_) | WrongKey(_) | NotEncrypted(_) => ErrorKind::Refused.error(error),
            _ => ErrorKind::Failed.error(error),
        }
    }
}

impl Error {
    fn of_engine(error: mica_engine::Error) -> Self {
        use mica_engine::Error::*;
        match error {
            Store(error) => Self::of_store(error),
            NotFenced(_) | NoProfile(_) => ErrorKind::NotFound.error(error),
            Invalid(_) => ErrorKind::Usage.error(error),
            Device { .. } | NoRoom { .. } => ErrorKind::Refused.error(error),
            Attached(_)
            | OnDevice(_)
            | Diverged { .. }
            | AttachedEphemeral(_)
            | NameTaken(_)
            | Ephemeral(_)
            | ReadOnly(_)
            | Fenced { .. }
            | Leaving(_)
            | Protected(_) => ErrorKind::Conflict.error(error),
            _ => ErrorKind::Failed.error(error),
        }
    }
}

impl From<mica_format::InvalidName> for Error {
    fn from(error: mica_format::InvalidName) -> Self {
        ErrorKind::Usage.error(error)
    }
}
