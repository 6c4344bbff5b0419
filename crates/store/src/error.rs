use mica_format::record::Holder;

use crate::Subject;
use crate::bucket::BucketError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("the store {store} {cause}")]
    Bucket { store: String, cause: BucketError },
    #[error(
        "there is no mica store at {0}. Check the bucket and the prefix, or create it with `mica store init`."
    )]
    NoStore(String),
    #[error(
        "{0} is not the store that this node's disks came from. Point the node at that one again."
    )]
    OtherStore(String),
    #[error(
        "{0} has several objects under format/, so a `mica store init` is running or was cut short. If this lasts, delete all but the oldest."
    )]
    SeveralMarkers(String),
    #[error(
        "the store {0} does not list an object that it has accepted. mica needs a store whose listings show completed uploads."
    )]
    Inconsistent(String),
    #[error("{0} does not exist. See `mica {space} ls`.", space = .0.space)]
    NotFound(Subject),
    #[error("{0} already exists. Choose another name, or delete it first.")]
    Exists(Subject),
    #[error("{subject} is held by node {} ({})", holder.host, holder.node)]
    Held { subject: Subject, holder: Holder, since_ms: u64 },
    #[error("other nodes keep claiming {0}. Try again.")]
    Contended(Subject),
    #[error("{0} was taken over by another node")]
    Fenced(Subject),
    #[error("object {0} is missing from the store")]
    Missing(String),
    #[error("{key} {cause}.")]
    Format { key: String, cause: mica_format::Error },
}

impl Error {
    /// Whether the same call may succeed later, once the network or the credentials are mended.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Bucket { .. })
    }

    /// Makes the error for the object at `key` that did not decode.
    pub fn format(key: &str) -> impl FnOnce(mica_format::Error) -> Self + '_ {
        move |cause| Self::Format { key: key.into(), cause }
    }
}
