//! Marking chunks that were found damaged, so that their data is uploaded again.

use std::collections::HashSet;

use futures::{StreamExt, TryStreamExt, stream};
use mica_format::ObjectId;
use mica_format::node::ObjectUse;

use super::lists::{DAMAGED_SUFFIX, DOOMED, damaged_key};
use crate::{Error, Result, Store};

const CHECKS_IN_FLIGHT: usize = 32;

impl Store {
    /// Keeps later writers from deduplicating their data against the object.
    pub async fn report_damaged(&self, object: ObjectId) {
        if let ObjectId::Chunk(chunk) = object
            && let Err(error) = self.client.put(&damaged_key(&chunk), Default::default()).await
        {
            tracing::warn!("could not mark {} as damaged: {error}", object.key());
        }
    }

    /// Finds those of a root's objects that are missing, truncated, archived or reported as
    /// damaged.
    pub async fn damaged_among(&self, rows: Vec<ObjectUse>) -> Result<HashSet<ObjectId>> {
        let marks: HashSet<_> =
            self.client.list_objects(DOOMED).await?.into_iter().map(|it| it.key).collect();
        let check = async |ObjectUse { object, total_bytes, .. }| {
            let is_marked =
                matches!(object, ObjectId::Chunk(chunk) if marks.contains(&damaged_key(&chunk)));
            let is_damaged = is_marked
                || self.client.metadata(&object.key()).await?.is_none_or(|metadata| {
                    metadata.is_archived || metadata.bytes < total_bytes.into()
                });
            Ok::<_, Error>(is_damaged.then_some(object))
        };
        let checks: Vec<_> = rows.into_iter().map(check).collect();
        let found: Vec<_> =
            stream::iter(checks).buffer_unordered(CHECKS_IN_FLIGHT).try_collect().await?;
        Ok(found.into_iter().flatten().collect())
    }
}

/// Returns the keys of the marks whose chunks have been repaired or deleted.
pub async fn obsolete_damage_marks(store: &Store) -> Result<Vec<String>> {
    let mut obsolete = Vec::new();
    for mark in store.client.list_objects(DOOMED).await? {
        let name = mark.key.strip_prefix(DOOMED).and_then(|it| it.strip_suffix(DAMAGED_SUFFIX));
        let key = name.map(|name| format!("chunks/{name:.2}/{name}")).unwrap_or_default();
        let Some(ObjectId::Chunk(chunk)) = ObjectId::from_key(&key) else { continue };
        // A chunk is named by the hash of its bytes. One that cannot be read keeps its mark.
        let is_obsolete = match store.get(&key, None).await {
            Ok(bytes) => store.codec().hash(&bytes) == chunk,
            Err(error) => matches!(error, Error::Missing(_)),
        };
        obsolete.extend(is_obsolete.then_some(mark.key));
    }
    Ok(obsolete)
}
