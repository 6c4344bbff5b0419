//! Marking chunks that were found damaged, so that their data is uploaded again.

use std::collections::HashSet;

use futures::{StreamExt, TryStreamExt, stream};
use mica_format::node::ObjectUse;
use mica_format::{Hash, ObjectId};

use crate::gc::lists::DOOMED;
use crate::{Error, Result, Store};

const CHECKS_IN_FLIGHT: usize = 32;
const SUFFIX: &str = ".damaged";

/// The mark is an empty object among the doomed lists, which writers list anyway.
pub fn damaged_key(chunk: &Hash) -> String {
    format!("{DOOMED}{chunk}{SUFFIX}")
}

impl Store {
    /// Keeps later writers from taking the object for a copy of their data.
    pub async fn report_damaged(&self, object: ObjectId) {
        if let ObjectId::Chunk(chunk) = object
            && let Err(error) = self.put(&damaged_key(&chunk), Default::default()).await
        {
            tracing::warn!("could not mark {} as damaged: {error}", object.key());
        }
    }

    /// The keys of the marks whose chunks are whole again, or gone.
    pub(crate) async fn spent_damage_marks(&self) -> Result<Vec<String>> {
        let mut spent = Vec::new();
        for mark in self.list_objects(DOOMED).await? {
            let name = mark.key.strip_prefix(DOOMED).and_then(|it| it.strip_suffix(SUFFIX));
            let key = name.map(|name| format!("chunks/{name:.2}/{name}")).unwrap_or_default();
            let Some(ObjectId::Chunk(chunk)) = ObjectId::from_key(&key) else { continue };
            // A chunk is named by the hash of its bytes. One that cannot be read keeps its mark.
            let is_spent = match self.get(&key, None).await {
                Ok(bytes) => self.codec().hash(&bytes) == chunk,
                Err(error) => matches!(error, Error::Missing(_)),
            };
            spent.extend(is_spent.then_some(mark.key));
        }
        Ok(spent)
    }

    /// Those of a root's objects that are gone, cut short, archived, or were reported as damaged.
    pub async fn hurt_among(&self, rows: Vec<ObjectUse>) -> Result<HashSet<ObjectId>> {
        let marks: HashSet<_> =
            self.list_objects(DOOMED).await?.into_iter().map(|it| it.key).collect();
        let check = async |ObjectUse { object, total_bytes, .. }| {
            let is_marked =
                matches!(object, ObjectId::Chunk(chunk) if marks.contains(&damaged_key(&chunk)));
            let is_hurt = is_marked
                || self.metadata(&object.key()).await?.is_none_or(|metadata| {
                    metadata.is_archived || metadata.bytes < total_bytes.into()
                });
            Ok::<_, Error>(is_hurt.then_some(object))
        };
        let checks: Vec<_> = rows.into_iter().map(check).collect();
        let found: Vec<_> =
            stream::iter(checks).buffer_unordered(CHECKS_IN_FLIGHT).try_collect().await?;
        Ok(found.into_iter().flatten().collect())
    }
}
