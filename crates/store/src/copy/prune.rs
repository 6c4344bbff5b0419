//! Passing deletions on, and removing what only the copies of deleted names needed.

use std::collections::HashSet;

use mica_format::Space;
use mica_format::record::{Coverage, Holder};

use super::destination::{Copied, Destination, FOLDER, note_key};
use super::name::check_counts;
use super::outcome::{Outcome, Refusal};
use super::source_map;
use crate::bucket::ListRequest;
use crate::client::Paginator;
use crate::{Error, Head, Result, Store, Subject};

pub struct Pruner<'a> {
    pub source: &'a Store,
    pub destination: &'a Destination,
    pub holder: &'a Holder,
}

impl Pruner<'_> {
    /// Deletes a copy whose name the source no longer has. It can be undeleted like any other name.
    pub async fn delete(&self, Copied { subject, head, .. }: &Copied) -> Result<Outcome> {
        // A list of names leaves out one whose records are damaged.
        if self.source.listing(subject).await?.live_state().is_some() {
            return Ok(Outcome::Unchanged);
        }
        if head.contents.is_protected() {
            return Ok(Outcome::Refused(Refusal::Protected));
        }
        self.write_tombstone(subject, Some(head)).await.map(|()| Outcome::Deleted)
    }

    async fn write_tombstone(&self, subject: &Subject, state: Option<&Head>) -> Result<()> {
        let store = self.destination.store();
        let claim = store.claim_yielding(subject, self.holder, state).await?;
        let coverage = Coverage { maintenance: state.is_none(), ..Coverage::default() };
        check_counts(store, subject, claim.send_last(store, None, coverage).await?.id).await
    }

    /// Gives up the partial copies of names that neither store has, and deletes the notes and the
    /// saved maps that no copy needs.
    pub async fn sweep(&self, in_source: &HashSet<Subject>) -> Result<()> {
        let (store, source) = (self.destination.store(), self.source.open().await?.id);
        let names = self.destination.names(source, None).await?;
        // What is not a copy of this source may be one of another, whose saved maps are unknown.
        let mut are_maps_known = names.values().all(Result::is_ok);
        for space in [Space::Disk, Space::Snapshot] {
            for name in store.client.list_folders(&format!("{FOLDER}{}", space.folder())).await? {
                let Ok(name) = name.parse() else { continue };
                let subject = Subject { space, name };
                match (names.contains_key(&subject), in_source.contains(&subject)) {
                    (true, _) => {}
                    (false, true) => are_maps_known = false,
                    (false, false) => self.forget(&subject).await?,
                }
            }
        }
        if !are_maps_known {
            return Ok(());
        }
        let used: HashSet<_> =
            names.values().flatten().map(|copy| copy.provenance.saved_map.to_string()).collect();
        for map in store.client.list_folders(source_map::FOLDER).await? {
            let mut pages =
                Paginator::new(ListRequest::all(&format!("{}{map}/", source_map::FOLDER)));
            while !used.contains(&map)
                && let Some(page) = pages.next(&store.client).await?
            {
                let keys: Vec<_> = page.objects.into_iter().map(|object| object.key).collect();
                self.destination.discard(Box::new(keys.into_iter())).await;
            }
        }
        Ok(())
    }

    async fn forget(&self, subject: &Subject) -> Result<()> {
        let notes = self.destination.notes(subject).await?;
        let listing = self.destination.store().listing(subject).await?;
        if listing.live_state().is_some() {
            return Ok(());
        }
        // A tombstone ends the claim that keeps a partial copy from GC, and voids its late commit.
        if listing.open_claims().next().is_some() {
            match self.write_tombstone(subject, None).await {
                Err(Error::Held { .. } | Error::Exists(_) | Error::Contended(_)) => return Ok(()),
                written => written?,
            }
        }
        let keys: Vec<_> = notes.iter().map(|id| note_key(subject, id)).collect();
        self.destination.discard(Box::new(keys.into_iter())).await;
        Ok(())
    }
}
