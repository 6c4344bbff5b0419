//! Conversions between the API's types and those of the engine, the store, Linux and axum.

use std::path::Path;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use mica_format::Space;
use mica_linux::filesystem::Filesystem as LinuxFilesystem;
use mica_store::bucket::BucketError;

use crate::types::{Filesystem, Key, Problem, time};
use crate::{Error, ErrorKind, Result};

impl From<mica_store::Error> for Error {
    fn from(error: mica_store::Error) -> Self {
        use mica_store::Error::*;
        match &error {
            Held { subject, holder, since_ms } => {
                let (host, node) = (&holder.host, holder.node);
                let since = match since_ms {
                    0 => String::new(),
                    _ => format!(", since {}", time(*since_ms)),
                };
                ErrorKind::Held.error(match subject.space {
                    Space::Disk => format!(
                        "{subject} is attached on node {host} ({node}{since}). Detach it there, or take it over if that node is gone. After a takeover, the writes that it has not uploaded are lost from the disk."
                    ),
                    Space::Snapshot => format!(
                        "{subject} is being written by node {host} ({node}{since}). Wait for that, or try on that node."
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

impl From<mica_engine::Error> for Error {
    fn from(error: mica_engine::Error) -> Self {
        use mica_engine::Error::*;
        match error {
            Store(error) => error.into(),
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

impl From<mica_linux::Error> for Error {
    fn from(error: mica_linux::Error) -> Self {
        use mica_linux::ErrorKind::*;
        let kind = match error.kind {
            Failed => ErrorKind::Failed,
            Usage => ErrorKind::Usage,
            NotFound => ErrorKind::NotFound,
            Busy => ErrorKind::Conflict,
            Forbidden => ErrorKind::Forbidden,
            Refused => ErrorKind::Refused,
        };
        kind.error(error)
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let status = match self.kind {
            ErrorKind::Usage => StatusCode::BAD_REQUEST,
            ErrorKind::Forbidden => StatusCode::FORBIDDEN,
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::Conflict | ErrorKind::Held => StatusCode::CONFLICT,
            ErrorKind::Refused => StatusCode::UNPROCESSABLE_ENTITY,
            ErrorKind::Failed => StatusCode::INTERNAL_SERVER_ERROR,
            ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        };
        (status, Json(self)).into_response()
    }
}

impl From<mica_store::Problem> for Problem {
    fn from(mica_store::Problem { subject, point, range, cause }: mica_store::Problem) -> Self {
        let (offset, length) = range.map(|range| (range.start, range.end - range.start)).unzip();
        Self {
            kind: subject.space.to_string(),
            name: subject.name.to_string(),
            point: point.map(|point| point.to_string()),
            offset,
            length,
            cause,
        }
    }
}

impl From<mica_store::KeyInfo> for Key {
    fn from(key: mica_store::KeyInfo) -> Self {
        Self { id: key.id, added: time(key.added_ms), in_use: key.in_use }
    }
}

impl From<Filesystem> for LinuxFilesystem {
    fn from(filesystem: Filesystem) -> Self {
        match filesystem {
            Filesystem::Ext4 => Self::Ext4,
            Filesystem::Xfs => Self::Xfs,
            Filesystem::Btrfs => Self::Btrfs,
        }
    }
}

/// Release 1 exported these two methods.
impl Filesystem {
    pub async fn make(self, device: &Path) -> Result<()> {
        Ok(LinuxFilesystem::from(self).make(device).await?)
    }

    pub async fn grow(self, device: &Path, dir: &Path) -> Result<()> {
        Ok(LinuxFilesystem::from(self).grow(device, dir).await?)
    }
}
