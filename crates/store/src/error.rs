//! The store's errors. Each gives its cause and a remedy, and names no command, flag or route: the
//! node adds those, to suit its caller.

use mica_format::record::{Holder, Point};

use crate::Subject;
use crate::bucket::BucketError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("the store {store} {cause}")]
    Bucket { store: String, cause: BucketError },
    #[error("there is no mica store at {0}. Check the bucket and the prefix, or create the store.")]
    NoStore(String),
    #[error(
        "{0} is not the store that this node's disks came from. Point the node at that one again."
    )]
    OtherStore(String),
    #[error(
        "{0} has several markers under format/, as if two stores had been copied into one. Delete the one that does not belong."
    )]
    SeveralMarkers(String),
    #[error(
        "another process is creating the store {0}, or has just died doing so. Try again in a minute."
    )]
    InitContended(String),
    #[error(
        "the store {0} does not list an object that it has accepted. mica needs a store whose listings show completed uploads."
    )]
    Inconsistent(String),
    #[error("{0} does not exist.")]
    NotFound(Subject),
    #[error("{0} already exists. Choose another name, or delete it first.")]
    Exists(Subject),
    #[error("{subject} is held by node {} ({})", holder.host, holder.node)]
    Held { subject: Subject, holder: Holder, since_ms: u64 },
    #[error("other nodes keep claiming {0}. Try again.")]
    Contended(Subject),
    #[error("{0} was taken over by another node")]
    Fenced(Subject),
    #[error("{subject} is at point {to}, not at the one that was expected.")]
    Moved { subject: Subject, to: Point },
    #[error("{0} has no such point.")]
    NoPoint(Subject),
    #[error("that commit of {0} has been collected. Choose one that remains.")]
    Collected(Subject),
    #[error("the store {0} is encrypted. Give its key.")]
    NoKey(String),
    #[error("the key file is not a key of the store {0}. Give the right one.")]
    WrongKey(String),
    #[error(
        "the store {0} is not encrypted, so it has no keys. Leave out the key, or create a new store with it."
    )]
    NotEncrypted(String),
    #[error("the store has no key {0:?}.")]
    NoSuchKey(String),
    #[error(
        "key {0} is the store's last, and nothing could be read without it. Add another first."
    )]
    LastKey(String),
    #[error(
        "no other key than {0} is known to open the store. Open the store with another key first."
    )]
    UnprovenKeys(String),
    #[error("node {} ({}) is collecting garbage. Wait for it, or force a collection if that node is gone. A forced collection also deletes old commits that are damaged.", .0.host, .0.node)]
    Collecting(Holder),
    #[error("a forced collection has replaced this run, which stopped.")]
    CollectorReplaced,
    #[error(
        "GC stopped, because it cannot tell what {subject} needs at point {point}: {cause} Verify the store."
    )]
    Unreadable { subject: Subject, point: Point, cause: String },
    #[error("object {0} is missing from the store.")]
    Missing(String),
    #[error("{key} {cause}.")]
    Format { key: String, cause: mica_format::Error },
}

impl Error {
    /// Whether the same call may succeed later, once the network or the settings are repaired.
    pub fn is_transient(&self) -> bool {
        matches!(
            self,
            Self::Bucket { .. }
                | Self::NoStore(_)
                | Self::OtherStore(_)
                | Self::SeveralMarkers(_)
                | Self::NoKey(_)
                | Self::WrongKey(_)
                | Self::NotEncrypted(_)
        )
    }

    /// How often to look for a name's newest commit again, if each is collected before it is used.
    pub const COLLECTION_ATTEMPTS: u32 = 8;

    /// Whether a record that was there a moment ago is gone.
    pub fn is_collected(&self) -> bool {
        matches!(self, Self::Missing(_) | Self::Collected(_))
    }

    pub(crate) fn is_damage(&self) -> bool {
        matches!(self, Self::Format { cause: mica_format::Error::Damaged(_), .. })
    }

    pub(crate) fn or_collected(self, subject: &Subject) -> Self {
        if self.is_collected() { Self::Collected(subject.clone()) } else { self }
    }

    /// Makes the error for the object at `key` that did not decode.
    pub fn format(key: &str) -> impl FnOnce(mica_format::Error) -> Self + '_ {
        move |cause| Self::Format { key: key.into(), cause }
    }
}
