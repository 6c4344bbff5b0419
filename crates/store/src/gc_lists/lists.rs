//! The lists of doomed chunks, dropped commits and intents.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use mica_format::gc::Prefixes;
use mica_format::record::{RecordId, RecordKind};
use mica_format::{Hash, ObjectId, WriterId};

use crate::bucket::Listed;
use crate::{Error, Result, Store, Subject};

/// Chunks that a collector is about to delete. A writer must not count on them.
pub const DOOMED: &str = "gc/doomed/";
/// Commits that a collector has given up. Nobody may build on them.
pub const DROPPED: &str = "gc/dropped/";
/// Chunks that a writer is about to use. A collector must spare them.
pub const INTENTS: &str = "intents/";
pub const DAMAGED_SUFFIX: &str = ".damaged";
/// GC assumes that no request, node or collector is ever paused for this long.
pub const WEEK: Duration = Duration::from_secs(7 * 24 * 3600);
const LISTS_IN_FLIGHT: usize = 16;

/// What a writer does with a chunk that it has announced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reservation {
    /// It uploads the chunk unless that exists.
    Granted,
    /// It uploads the chunk in any case, which repairs every disk that uses it.
    Damaged,
    /// It puts the frames into a pack.
    Doomed,
}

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

/// Whether `key` is `folder` followed by a run's number, and optionally a list's number.
pub fn is_run_key(folder: &str, key: &str) -> bool {
    key.strip_prefix(folder).is_some_and(|name| {
        name.split('-').all(|part| part.len() == 16 && u64::from_str_radix(part, 16).is_ok())
    })
}

/// The mark is an empty object among the doomed lists, which writers list anyway.
pub fn damaged_key(chunk: &Hash) -> String {
    format!("{DOOMED}{chunk}{DAMAGED_SUFFIX}")
}

pub async fn put_list(store: &Store, key: &str, list: &Prefixes) -> Result<()> {
    store.client.put(key, store.codec().seal(list, key).into()).await
}

/// Returns `None` if the list is gone.
pub async fn get_list(store: &Store, key: &str) -> Result<Option<Prefixes>> {
    match store.get(key, None).await {
        Err(Error::Missing(_)) => Ok(None),
        bytes => Ok(Some(store.codec().open(&bytes?, key).map_err(Error::format(key))?.0)),
    }
}

/// Reads the commits that collectors have dropped. A damaged list is skipped, since it only guards
/// against a PUT that lands late.
pub async fn dropped(store: &Store) -> Result<Dropped<'_>> {
    let lists = read_lists(store, DROPPED, &store.client.list_objects(DROPPED).await?).await?;
    Ok(Dropped { store, lists: lists.into_iter().flatten().collect() })
}

/// Reads the lists among `listed`, and gives `None` for one that is damaged.
async fn read_lists(
    store: &Store,
    folder: &'static str,
    listed: &[Listed],
) -> Result<Vec<Option<Arc<Prefixes>>>> {
    let keys = listed.iter().map(|object| object.key.clone()).filter(|key| is_run_key(folder, key));
    let read = async |key: String| {
        let known = store.known_lists().get(folder).and_then(|lists| lists.get(&key)).cloned();
        let list = match known {
            Some(list) => Some(list),
            None => match get_list(store, &key).await {
                Err(Error::Format { .. }) => None,
                list => Some(Arc::new(list?.unwrap_or_default())),
            },
        };
        Ok::<_, Error>((key, list))
    };
    let reads: Vec<_> = keys.map(read).collect();
    let found: Vec<_> = stream::iter(reads).buffered(LISTS_IN_FLIGHT).try_collect().await?;
    let lists = found.iter().map(|(_, list)| list.clone()).collect();
    let usable = found
        .into_iter()
        .filter_map(|(key, list)| Some((key, list.filter(|list| !list.as_slice().is_empty())?)));
    store.known_lists().insert(folder, usable.collect());
    Ok(lists)
}

/// Announces that a writer will use these chunks, and says for each whether it may. It writes first
/// and lists second, as the collector does, so at least one of the two sees the other.
pub async fn reserve_chunks(
    store: &Store,
    intent: &str,
    chunks: &[Hash],
) -> Result<Vec<Reservation>> {
    put_list(store, intent, &chunks.iter().map(Hash::prefix).collect()).await?;
    let listed = store.client.list_objects(DOOMED).await?;
    let doomed = read_lists(store, DOOMED, &listed).await?;
    let reserve = |chunk: &Hash| {
        // A list that cannot be read may hold any chunk.
        if doomed.iter().any(|list| list.as_ref().is_none_or(|list| list.contains(chunk.prefix())))
        {
            return Reservation::Doomed;
        }
        let mark = damaged_key(chunk);
        if listed.iter().any(|object| object.key == mark) {
            Reservation::Damaged
        } else {
            Reservation::Granted
        }
    };
    Ok(chunks.iter().map(reserve).collect())
}

pub fn record_prefix(store: &Store, subject: &Subject, id: &RecordId) -> u64 {
    store.codec().hash(subject.key(id).as_bytes()).prefix()
}

pub struct Dropped<'a> {
    store: &'a Store,
    lists: Vec<Arc<Prefixes>>,
}

impl Dropped<'_> {
    /// A claim in a list also covers every record that its writer may still send.
    pub fn has(&self, subject: &Subject, commit: &RecordId) -> bool {
        let claim = RecordId { sequence: 0, kind: RecordKind::Claim, ..*commit };
        let prefixes = [commit, &claim].map(|id| record_prefix(self.store, subject, id));
        self.lists.iter().any(|list| prefixes.iter().any(|&prefix| list.contains(prefix)))
    }
}
