//! The engine's errors. Each gives its cause and a remedy, and names no command, flag or route:
//! the node adds those, to suit its caller.

use std::ops::Range;
use std::path::{Path, PathBuf};

use mica_format::Name;

use crate::units::format_size;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] mica_store::Error),
    /// The caller asked for something that can never work.
    #[error("{0}")]
    Invalid(String),
    #[error("disk \"{0}\" is attached on this node. Detach it first.")]
    Attached(Name),
    #[error(
        "disk \"{0}\" is attached on this node, and is ephemeral, so a detach deletes it. To keep it, persist it first."
    )]
    AttachedEphemeral(Name),
    #[error("the store has another disk \"{0}\" by now. Rescue this one under another name.")]
    NameTaken(Name),
    #[error("disk \"{0}\" is attached read-only on this node. Detach it first.")]
    ReadOnly(Name),
    #[error(
        "disk \"{name}\" now belongs to another node. Its {} of unsaved writes are kept here. Rescue them into a new disk, or discard them.",
        format_size(*unsaved_bytes)
    )]
    Fenced { name: Name, unsaved_bytes: u64 },
    #[error(
        "disk \"{name}\" has stopped: {cause}. Its log is kept. Restart the daemon once the cause is repaired, rescue what is left into a new disk (unless it is on a device), or discard the log."
    )]
    Failed { name: Name, cause: String },
    #[error("disk \"{0}\" is being detached. Detach it again to finish that.")]
    Leaving(Name),
    #[error(
        "disk \"{0}\" is not fenced, failed or ephemeral on this node, so there is nothing to rescue."
    )]
    NotFenced(Name),
    #[error(
        "disk \"{0}\" is ephemeral, so the store has nothing of it. Persist it first, which makes it an ordinary disk."
    )]
    Ephemeral(Name),
    #[error(
        "disk \"{0}\" is on a local device, so it has that device's size, one writer, and no snapshots, forks or history. To get those, detach it and import the device as a snapshot."
    )]
    OnDevice(Name),
    #[error("disk \"{name}\" cannot use its device {path}: {cause}{}", kept(*unsaved_bytes))]
    Device { name: Name, path: String, cause: String, unsaved_bytes: u64 },
    /// A device and its log may no longer belong together. `unsaved_bytes` is `None` if nothing
    /// is at stake.
    #[error("disk \"{name}\" has stopped: {cause}. {}", choices(*unsaved_bytes))]
    Diverged { name: Name, cause: String, unsaved_bytes: Option<u64> },
    /// It is the name of a disk or of a snapshot, whichever the caller has asked about.
    #[error("\"{0}\" is protected. Turn its `protect` setting off first.")]
    Protected(Name),
    #[error(
        "the bytes at offset {0} were unreadable when their page was saved. Write them again, or get them from an earlier restore point."
    )]
    Lost(u64),
    #[error(
        "the log of disk \"{name}\" cannot read the {} bytes at offset {}{}. Write them again, or detach the disk with a discard, which saves everything else and leaves the device's older bytes there.",
        first.end - first.start,
        first.start,
        if *others > 0 { format!(", nor {others} more ranges (see the daemon's log)") } else { String::new() }
    )]
    Unreadable { name: Name, first: Range<u64>, others: usize },
    #[error(
        "that takes {needed} or more of the cache, pins included, which has {limit} and keeps a tenth free. Enlarge the cache, unpin something, or warm only the boot profile."
    )]
    NoRoom { needed: String, limit: String },
    #[error(
        "{0} has no boot profile yet, or a damaged one. Boot a fork of its image once, or warm all of it."
    )]
    NoProfile(mica_store::Subject),
    #[error("cannot use {}: {cause}.", path.display())]
    File { path: PathBuf, cause: String },
}

fn kept(unsaved_bytes: u64) -> String {
    match unsaved_bytes {
        0 => String::new(),
        bytes => format!(
            " Its {} of unsaved writes are kept. If the device is gone for good, discard them.",
            format_size(bytes)
        ),
    }
}

fn choices(unsaved_bytes: Option<u64>) -> String {
    match unsaved_bytes {
        None => "If the device is the right one, detach the disk and attach it again.".into(),
        Some(0) => {
            "Nothing is left of its writes. Keep the device as it is, and check its filesystem."
                .into()
        }
        Some(bytes) => format!(
            "The log's {} of writes are kept. Either keep the device, which drops them, or keep the log, which writes them over the device.",
            format_size(bytes)
        ),
    }
}

impl Error {
    /// Of a disk that could not be resumed, as far as that is known.
    pub(crate) fn unsaved_bytes(&self) -> u64 {
        match self {
            Self::Device { unsaved_bytes, .. } => *unsaved_bytes,
            Self::Diverged { unsaved_bytes, .. } => unsaved_bytes.unwrap_or(0),
            _ => 0,
        }
    }

    /// Converts the error of publishing a name. With `replace`, only protection keeps a name taken.
    pub(crate) fn of_publish(error: mica_store::Error, replace: bool) -> Self {
        match error {
            mica_store::Error::Exists(subject) if replace => Self::Protected(subject.name),
            error => error.into(),
        }
    }

    pub fn file<E: ToString>(path: &Path) -> impl FnOnce(E) -> Self + '_ {
        move |cause| Self::File { path: path.into(), cause: cause.to_string() }
    }
}

/// Tries again if GC deleted the commit that `attempt` had found before it could use it.
pub(crate) async fn retry_if_collected<T, F: Future<Output = Result<T>>>(
    attempt: impl Fn() -> F,
) -> Result<T> {
    for _ in 1..mica_store::Error::COLLECTION_ATTEMPTS {
        match attempt().await {
            Err(Error::Store(error)) if error.is_collected() => {}
            outcome => return outcome,
        }
    }
    attempt().await
}
