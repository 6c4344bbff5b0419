//! Measuring what the store holds, and testing that it behaves as mica needs.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures::future::join_all;

use crate::bucket::{BucketError, ListRequest};
use crate::client::{Paginator, out_of_order};
use crate::{Error, Result, Store};

const FOLDERS: [&str; 12] = [
    "chunks",
    "packs",
    "disks",
    "snapshots",
    "pins",
    "profiles",
    "intents",
    "gc",
    "keys",
    "nodes",
    "copies",
    "format",
];
/// No object ever has this key.
const UNUSED_KEY: &str = "chunks/permission-check";
const PROBE_ROUNDS: u64 = 8;
/// The keys are written out of order, so that a store which lists by age fails the probe.
const PROBE_KEYS: [u8; 12] = [7, 2, 10, 4, 0, 9, 5, 11, 1, 8, 3, 6];
const PROBE_PAGE_KEYS: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub objects: u64,
    pub bytes: u64,
}

impl Store {
    /// Returns the usage of each top-level folder. It lists every object.
    pub async fn usage(&self) -> Result<BTreeMap<&'static str, Usage>> {
        self.open().await?;
        let measure = async |folder: &'static str| {
            let mut pages = Paginator::new(ListRequest::all(&format!("{folder}/")));
            let mut usage = Usage::default();
            while let Some(page) = pages.next(&self.client.patient()).await? {
                usage.objects += page.objects.len() as u64;
                usage.bytes += page.objects.iter().map(|object| object.bytes).sum::<u64>();
            }
            Ok::<_, Error>((folder, usage))
        };
        Ok(futures::future::try_join_all(FOLDERS.map(measure)).await?.into_iter().collect())
    }

    /// Whether the credentials may delete data. Finding that out deletes nothing.
    #[doc(hidden)]
    pub async fn may_delete(&self) -> Result<bool> {
        self.open().await?;
        match self.client.remove(UNUSED_KEY).await {
            // Credentials that may not even read are wrong, and not merely restricted.
            Err(Error::Bucket { cause: BucketError::Denied(_), .. }) => {
                self.check_present().await.map(|()| false)
            }
            removed => removed.map(|_| true),
        }
    }

    fn probe_folder(&self) -> String {
        format!("probes/{:016x}/", self.host().random())
    }

    /// Tests that a listing of several pages is complete and in order. It needs no marker, so it
    /// can run before the store is created.
    pub async fn probe_listing(&self) -> Result<()> {
        let folder = self.probe_folder();
        let keys = PROBE_KEYS.map(|number| format!("{folder}{number:02}"));
        // The first PUT goes alone, so that a wrong endpoint or key costs only one request.
        self.client.put(&keys[0], Bytes::new()).await?;
        let check = async {
            let puts =
                join_all(keys[1..].iter().map(|key| self.client.put(key, Bytes::new()))).await;
            puts.into_iter().collect::<Result<()>>()?;
            let mut pages =
                Paginator::new(ListRequest { limit: PROBE_PAGE_KEYS, ..ListRequest::all(&folder) });
            let mut listed = Vec::new();
            while let Some(page) = pages.next(&self.client).await? {
                listed.extend(page.objects.into_iter().map(|object| object.key));
            }
            if !pages.is_ordered() {
                Err(self.client.error(out_of_order()))
            } else if !keys.iter().all(|key| listed.contains(key)) {
                Err(Error::Inconsistent(self.url().into()))
            } else {
                Ok(())
            }
        };
        let checked = check.await;
        let removals = join_all(keys.iter().map(|key| self.client.remove(key))).await;
        checked.and(removals.into_iter().try_for_each(|removal| removal.map(drop)))
    }

    /// Tests that listings are in order, and that a completed PUT shows in the very next LIST and
    /// GET, and a DELETE likewise.
    pub async fn probe(&self) -> Result<()> {
        self.probe_listing().await?;
        let folder = self.probe_folder();
        for round in 0..PROBE_ROUNDS {
            let (key, bytes) =
                (format!("{folder}{round}"), Bytes::from(self.host().new_id().0.to_vec()));
            let is_listed = async || {
                Ok::<_, Error>(
                    self.client.list_objects(&folder).await?.iter().any(|object| object.key == key),
                )
            };
            // A store that caches "no such object" would show it here.
            let was_absent = self.client.size_of(&key).await?.is_none();
            self.client.put(&key, bytes.clone()).await?;
            let shows = async {
                Ok::<_, Error>(
                    is_listed().await? && self.get(&key, Some(4..12)).await? == bytes[4..12],
                )
            }
            .await;
            self.client.remove(&key).await?;
            let shows = if matches!(shows, Err(Error::Missing(_))) { false } else { shows? };
            if !(was_absent && shows) || is_listed().await? {
                return Err(Error::Inconsistent(self.url().into()));
            }
        }
        Ok(())
    }
}
