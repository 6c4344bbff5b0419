//! Looking at the store as a whole: what it holds, and whether it behaves as mica needs.

use std::collections::BTreeMap;

use bytes::Bytes;

use crate::bucket::ListRequest;
use crate::{Error, Result, Store};

const FOLDERS: [&str; 10] = [
    "chunks",
    "packs",
    "disks",
    "snapshots",
    "pins",
    "profiles",
    "intents",
    "gc",
    "keys",
    "format",
];
const PROBE_ROUNDS: u64 = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub objects: u64,
    pub bytes: u64,
}

impl Store {
    /// By folder. It lists every object.
    pub async fn usage(&self) -> Result<BTreeMap<&'static str, Usage>> {
        self.open().await?;
        let measure = async |folder: &'static str| {
            let (mut request, mut usage) =
                (ListRequest::all(&format!("{folder}/")), Usage::default());
            loop {
                let page = self.patient().list_page(&mut request).await?;
                usage.objects += page.objects.len() as u64;
                usage.bytes += page.objects.iter().map(|object| object.bytes).sum::<u64>();
                if request.token.is_none() {
                    return Ok::<_, Error>((folder, usage));
                }
            }
        };
        Ok(futures::future::try_join_all(FOLDERS.map(measure)).await?.into_iter().collect())
    }

    /// Tests that a completed PUT shows in the very next LIST and GET, and a DELETE likewise.
    pub async fn probe(&self) -> Result<()> {
        let folder = format!("probes/{:016x}/", self.host().random());
        for round in 0..PROBE_ROUNDS {
            let (key, bytes) =
                (format!("{folder}{round}"), Bytes::from(self.host().new_id().0.to_vec()));
            let is_listed = async || {
                Ok::<_, Error>(
                    self.list_objects(&folder).await?.iter().any(|object| object.key == key),
                )
            };
            // A store that caches "no such object" would show it here.
            let was_absent = self.size_of(&key).await?.is_none();
            self.put(&key, bytes.clone()).await?;
            let shows = async {
                Ok::<_, Error>(
                    is_listed().await? && self.get(&key, Some(4..12)).await? == bytes[4..12],
                )
            }
            .await;
            self.remove(&key).await?;
            let shows = if matches!(shows, Err(Error::Missing(_))) { false } else { shows? };
            if !(was_absent && shows) || is_listed().await? {
                return Err(Error::Inconsistent(self.url().into()));
            }
        }
        Ok(())
    }
}
