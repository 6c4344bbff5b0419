//! Snapshots with labels or in place of another, and deletions that have a condition or purge.

use std::collections::BTreeMap;

use mica_block::Block;
use mica_format::node::Root;
use mica_format::record::Contents;
use mica_format::{Name, Space};
use mica_store::{Head, Subject};

use super::{Engine, Resolved, Source};
use crate::error::retry_if_collected;
use crate::settings::Edit;
use crate::{Changes, Error, Import, ImportBase, Result};

#[derive(Clone, Debug, Default)]
pub struct SnapshotOptions {
    pub labels: BTreeMap<String, String>,
    /// The name may exist, and then moves to the new snapshot in one step.
    pub replace: bool,
}

impl SnapshotOptions {
    /// Returns the edit that gives a snapshot its labels.
    pub fn labelling(&self) -> Edit {
        let pair = |(key, value): (&String, &String)| (format!("label.{key}"), value.clone());
        Edit::Set(self.labels.iter().map(pair).collect())
    }
}

impl Engine {
    /// Stores a snapshot of `source`. A disk as it is now must not be held by another node.
    #[doc(hidden)]
    pub async fn publish_snapshot(
        &self,
        name: &Name,
        source: &Source,
        options: &SnapshotOptions,
    ) -> Result<Head> {
        let (subject, labelling) = (Subject::snapshot(name), options.labelling());
        labelling.apply(&mut Contents::default())?;
        if let Source::Disk(disk, None) = source
            && self.disk(disk)?.is_none_or(|disk| disk.is_read_only())
        {
            self.newest_commit(disk).await?;
        }
        let publish = || async {
            let new = self.new_contents(&labelling)?;
            let from = self.resolve(source).await?;
            let base = from.contents.image;
            let Resolved { contents, origin } = from.fork(&self.services, Space::Snapshot, new, 0);
            let derive = self.services.profiles.derive(contents.image, base);
            let publish =
                self.catalog.store.publish(&subject, contents, origin.as_ref(), options.replace);
            tokio::join!(biased; publish, derive).0
        };
        retry_if_collected(publish).await
    }

    /// Returns what `target` has changed since `base`, or without one, all of its data.
    #[doc(hidden)]
    pub async fn changes(&self, base: Option<&Source>, target: &Source) -> Result<Changes> {
        let base = async {
            match base {
                Some(base) => self.root_of(base).await,
                None => Ok(Root::default()),
            }
        };
        let (base, target) =
            tokio::try_join!(biased; Box::pin(base), Box::pin(self.root_of(target)))?;
        Ok(Changes { reader: self.services.reader.clone(), base, target })
    }

    async fn root_of(&self, source: &Source) -> Result<Root> {
        Ok(retry_if_collected(|| self.resolve(source)).await?.contents.root)
    }

    /// As [`Self::import`].
    #[doc(hidden)]
    pub async fn import_with(
        &self,
        name: &Name,
        base: Option<&ImportBase>,
        options: &SnapshotOptions,
    ) -> Result<Import> {
        let (new, mut found) = (self.new_contents(&options.labelling())?, None);
        if let Some(base) = base {
            let source = Source::Snapshot(base.snapshot.clone());
            let Resolved { contents, origin } =
                retry_if_collected(|| self.resolve(&source)).await?;
            found = origin.map(|origin| (base, contents, origin));
        }
        Import::begin(&self.services, name, found, new, options.replace).await
    }

    /// As [`Self::delete`], and gives up the name's history, so that the next GC frees its data.
    /// The name may be deleted already.
    #[doc(hidden)]
    pub async fn purge(&self, subject: &Subject) -> Result<()> {
        self.remove(subject, true, |_| Ok(())).await
    }

    /// Deletes or purges a name that was chosen from a list, if it still `matches` once it is
    /// claimed.
    #[doc(hidden)]
    pub async fn delete_if(
        &self,
        subject: &Subject,
        purge: bool,
        matches: &(dyn Fn(&Contents) -> bool + Sync),
    ) -> Result<()> {
        let allow = |contents: Option<&Contents>| match contents.is_some_and(matches) {
            true => Ok(()),
            false => Err(Error::Invalid(format!("{subject} has changed since it was chosen."))),
        };
        self.remove(subject, purge, allow).await
    }

    pub(super) async fn remove(
        &self,
        subject: &Subject,
        purge: bool,
        allow: impl FnOnce(Option<&Contents>) -> Result<()>,
    ) -> Result<()> {
        if subject.space == Space::Disk {
            // The store would take the claim of a disk that is attached here for an abandoned one.
            self.check_detached(&subject.name)?;
            if let Some((head, _)) = self.device_disks().remove(&subject.name) {
                allow(Some(&head.contents))?;
                return self.catalog.delete(&subject.name).await;
            }
            return self.catalog.store.remove(subject, purge, allow).await;
        }
        let (snapshots, name) = (self.snapshots(), &subject.name);
        let (removed, was_here) = match snapshots.get(name) {
            Some(local) => {
                allow(Some(&local.head.contents))?;
                snapshots.delete(name).await?;
                // Any other stored snapshot of that name has nothing to do with this one.
                if !local.replaces {
                    return Ok(());
                }
                (self.catalog.store.remove(subject, purge, |_| Ok(())).await, true)
            }
            None => (self.catalog.store.remove(subject, purge, allow).await, false),
        };
        if !matches!(removed, Ok(()) | Err(Error::Store(mica_store::Error::NotFound(_)))) {
            return removed;
        }
        if snapshots.delete_template(name).await? || was_here {
            return self.unpin(subject).await.map(drop);
        }
        removed
    }
}
