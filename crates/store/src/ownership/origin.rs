//! Checking that a commit which something builds on has been neither collected nor lost.

use mica_format::node::Root;
use mica_format::record::RecordId;
use minicbor::{Decode, Encode};

use crate::{Error, Result, Store, Subject, gc_lists};

/// The commit that a root was taken from.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Origin {
    #[n(0)]
    pub subject: Subject,
    #[n(1)]
    pub id: RecordId,
}

/// Checks that no collector has dropped `origin`. Call it after writing a pending record or a pin
/// with its root: a collector that drops it later is then sure to see that.
pub async fn check_origin(store: &Store, origin: &Origin) -> Result<()> {
    let Origin { subject, id } = origin;
    if store.listing(subject).await?.state() == Some(*id) {
        return Ok(());
    }
    // A PUT that lands late can bring a collected record back, without its objects.
    let exists = store.client.size_of(&subject.key(id)).await?.is_some();
    if exists && !gc_lists::dropped(store).await?.has(subject, id) {
        return Ok(());
    }
    Err(Error::Collected(subject.clone()))
}

/// Whether a record that the store once had is gone, although no collector gave it up.
pub async fn has_lost(store: &Store, subject: &Subject, id: &RecordId) -> Result<bool> {
    // A collector publishes its list before it deletes, so the list is read second.
    Ok(store.client.size_of(&subject.key(id)).await?.is_none()
        && !gc_lists::dropped(store).await?.has(subject, id))
}

impl Store {
    /// Checks that the store still has the object that was written last for `root`.
    pub async fn check_root(&self, root: &Root) -> Result<()> {
        let Some(key) = root.table.map(|table| table.object.key()) else { return Ok(()) };
        self.client.size_of(&key).await?.map(drop).ok_or(Error::Missing(key))
    }
}
