//! The lists by which writers and the collector keep out of each other's way.

use std::collections::HashMap;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use mica_format::gc::Prefixes;
use mica_format::{Hash, ObjectId, WriterId};

use crate::{Error, Result, Store};

/// Chunks that a collector is about to delete. A writer must not count on them.
pub const DOOMED: &str = "gc/doomed/";
/// Commits that a collector has given up. Nobody may build on them.
pub const DROPPED: &str = "gc/dropped/";
/// Chunks that a writer is about to use. A collector must spare them.
pub const INTENTS: &str = "intents/";
const LISTS_IN_FLIGHT: usize = 16;

/// Lists never change, so each is downloaded once for as long as it exists.
pub type Known = HashMap<&'static str, HashMap<String, Arc<Prefixes>>>;

/// An intent is numbered like a pack, and is in flight for as long as that pack would be.
pub fn intent_key(writer: WriterId, number: u64) -> String {
    ObjectId::Pack { writer, number }.key().replacen("packs/", INTENTS, 1)
}

pub fn parse_intent_key(key: &str) -> Option<(WriterId, u64)> {
    match ObjectId::from_key(&format!("packs/{}", key.strip_prefix(INTENTS)?))? {
        ObjectId::Pack { writer, number } => Some((writer, number)),
        ObjectId::Chunk(_) => None,
    }
}

/// Whether `key` is a run's number, or that and a part's, under `folder`.
pub fn is_ours(folder: &str, key: &str) -> bool {
    key.strip_prefix(folder).is_some_and(|name| {
        name.split('-').all(|part| part.len() == 16 && u64::from_str_radix(part, 16).is_ok())
    })
}

impl Store {
    pub(crate) async fn put_list(&self, key: &str, list: &Prefixes) -> Result<()> {
        self.put(key, self.codec().seal(list, key).into()).await
    }

    /// `None` if it is gone.
    pub(crate) async fn get_list(&self, key: &str) -> Result<Option<Prefixes>> {
        match self.get(key, None).await {
            Err(Error::Missing(_)) => Ok(None),
            bytes => Ok(Some(self.codec().open(&bytes?, key).map_err(Error::format(key))?.0)),
        }
    }

    /// The lists that are under `folder` now.
    pub(crate) async fn lists(&self, folder: &'static str) -> Result<Vec<Arc<Prefixes>>> {
        let keys = self
            .list_objects(folder)
            .await?
            .into_iter()
            .map(|object| object.key)
            .filter(|key| is_ours(folder, key));
        let read = async |key: String| {
            let known = self.known_lists().get(folder).and_then(|lists| lists.get(&key)).cloned();
            let list =
                if known.is_some() { known } else { self.get_list(&key).await?.map(Arc::new) };
            Ok::<_, Error>(list.map(|list| (key, list)))
        };
        let reads: Vec<_> = keys.map(read).collect();
        let found: Vec<_> = stream::iter(reads).buffered(LISTS_IN_FLIGHT).try_collect().await?;
        let lists = found.iter().flatten().map(|(_, list)| list.clone()).collect();
        self.known_lists().insert(folder, found.into_iter().flatten().collect());
        Ok(lists)
    }

    /// Announces that a writer will use these chunks, and says for each whether it may. It writes
    /// first and looks second, as the collector does, so at least one of the two sees the other.
    pub(crate) async fn reserve_chunks(&self, intent: &str, chunks: &[Hash]) -> Result<Vec<bool>> {
        self.put_list(intent, &chunks.iter().map(Hash::prefix).collect()).await?;
        let doomed = match self.lists(DOOMED).await {
            // A list that cannot be read may hold any chunk.
            Err(Error::Format { .. }) => return Ok(vec![false; chunks.len()]),
            doomed => doomed?,
        };
        Ok(chunks
            .iter()
            .map(|chunk| !doomed.iter().any(|list| list.contains(chunk.prefix())))
            .collect())
    }
}
