//! How a copy ends, for one name and as a whole.

use mica_format::Name;
use mica_format::record::Point;

use crate::Error;

/// What a run did with one name. The other names are not affected by it.
#[derive(Clone, Debug)]
pub enum Outcome {
    Unchanged,
    /// `point` is the newest commit of the source that was copied. `bytes` are before compression.
    Copied {
        point: Point,
        bytes: u64,
    },
    Deleted,
    Refused(Refusal),
    Failed(Error),
}

/// Why a name in the destination was left as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("it is attached or in use in the destination.")]
    Held,
    #[error("it was attached or changed in the destination after it was copied.")]
    Changed,
    #[error("the destination has one of that name which was not copied from this store.")]
    Unrelated,
    #[error("it was deleted and created anew in the source, and the destination has the old one.")]
    Recreated,
    #[error("it was deleted or replaced in the source, but is protected in the destination.")]
    Protected,
    #[error("the destination has a later commit of it than the source.")]
    Newer,
    #[error("another disk of its consistency group could not be copied.")]
    Group,
}

/// Why a whole run has ended early.
#[derive(Clone, Debug, thiserror::Error)]
pub enum CopyError {
    #[error(transparent)]
    Store(#[from] Error),
    #[error("{0} is the source store itself, or a copy of its files. Choose another destination.")]
    SameStore(String),
    #[error("there is no disk or snapshot \"{0}\".")]
    NoSuchName(Name),
}
