//! The nodes that accept connections from their peers.
//!
//! A key is `nodes/<node>.<generation>-<random>`. It never gets other contents, so a registration is
//! downloaded once. A node that changes its registration writes the next generation.

use std::collections::{BTreeMap, HashMap};

use futures::{StreamExt, TryStreamExt, stream};
use mica_format::Id;
use mica_format::peer::Registration;

use crate::{Error, Result, Store};

const FOLDER: &str = "nodes/";
const DOWNLOADS_IN_FLIGHT: usize = 32;

/// The newest registration of each node, by its key.
pub type Registrations = BTreeMap<String, Registration>;

/// Returns the node and the generation that a key names.
fn parse(key: &str) -> Option<(Id, u64)> {
    let (node, rest) = key.strip_prefix(FOLDER)?.split_once('.')?;
    Some((Id::parse(node)?, u64::from_str_radix(rest.split_once('-')?.0, 16).ok()?))
}

impl Store {
    /// Each node's keys are in order from old to new.
    async fn registration_keys(&self) -> Result<Vec<(Id, String)>> {
        self.open().await?;
        let objects = self.client.list_objects(FOLDER).await?;
        Ok(objects.into_iter().filter_map(|it| Some((parse(&it.key)?.0, it.key))).collect())
    }

    /// Returns `None` if it is gone, damaged, or not that of `node`.
    async fn registration(&self, node: Id, key: &str) -> Result<Option<Registration>> {
        let bytes = match self.get(key, None).await {
            Err(Error::Missing(_)) => return Ok(None),
            bytes => bytes?,
        };
        let opened = self.codec().open::<Registration>(&bytes, key).map_err(Error::format(key));
        let opened = opened.inspect_err(|error| tracing::warn!("a node is left out: {error}"));
        Ok(opened.ok().map(|(it, _)| it).filter(|it| it.node == node))
    }

    /// Downloads only those that are not among the `known` ones.
    #[doc(hidden)]
    pub async fn registrations(&self, known: &Registrations) -> Result<Registrations> {
        let newest: HashMap<_, _> = self.registration_keys().await?.into_iter().collect();
        let mut newest: Vec<_> = newest.into_iter().collect();
        newest.sort_by(|one, other| one.1.cmp(&other.1));
        let read = |(node, key): (Id, String)| async move {
            let found = match known.get(&key) {
                Some(known) => Some(known.clone()),
                None => self.registration(node, &key).await?,
            };
            Ok(found.map(|found| (key, found)))
        };
        let found = stream::iter(newest).map(read).buffered(DOWNLOADS_IN_FLIGHT);
        found.try_filter_map(async |found| Ok(found)).try_collect().await
    }

    /// Writes nothing if the store has this registration already.
    #[doc(hidden)]
    pub async fn register(&self, own: &Registration) -> Result<()> {
        let mut old = self.keys_of_node(own.node).await?;
        match old.last() {
            Some(key) if self.registration(own.node, key).await?.as_ref() == Some(own) => {
                old.pop();
            }
            newest => {
                let last = newest.and_then(|key| parse(key)).map_or(0, |(_, number)| number);
                let (next, random) = (last.saturating_add(1), self.host().random());
                let key = format!("{FOLDER}{}.{next:016x}-{random:016x}", own.node);
                self.client.put(&key, self.codec().seal(own, &key).into()).await?;
            }
        }
        // A node may lack the right to delete, and an old generation does no harm.
        let _ = self.remove_all(&old).await;
        Ok(())
    }

    /// Returns whether the node was registered.
    #[doc(hidden)]
    pub async fn forget_node(&self, node: Id) -> Result<bool> {
        let keys = self.keys_of_node(node).await?;
        self.remove_all(&keys).await.map(|()| !keys.is_empty())
    }

    async fn keys_of_node(&self, node: Id) -> Result<Vec<String>> {
        let all = self.registration_keys().await?.into_iter();
        Ok(all.filter_map(|(other, key)| (other == node).then_some(key)).collect())
    }

    async fn remove_all(&self, keys: &[String]) -> Result<()> {
        for key in keys {
            self.client.remove(key).await?;
        }
        Ok(())
    }
}
