//! Publishing, comparing and editing snapshots, and deletions that have a condition, purge or are undone.

use std::collections::BTreeMap;

use mica_block::Block;
use mica_format::node::Root;
use mica_format::record::Contents;
use mica_format::{Name, Space};
use mica_store::{Head, Origin, Subject};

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

    /// Changes the protection, the expiry or the labels of a stored snapshot.
    #[doc(hidden)]
    pub async fn edit_snapshot(&self, name: &Name, edit: &Edit) -> Result<Head> {
        self.snapshots().check_stored(name)?;
        edit.check_for_snapshot()?;
        let subject = Subject::snapshot(name);
        let operation = self.services.journal.begin_on(&subject).await;
        operation.store.amend(&subject, self.holder(), None, |contents| edit.apply(contents)).await
    }

    /// As [`Self::undelete`].
    #[doc(hidden)]
    pub async fn undelete_snapshot(&self, name: &Name) -> Result<Head> {
        let subject = Subject::snapshot(name);
        match self.snapshots().get(name) {
            Some(_) => Err(mica_store::Error::Exists(subject).into()),
            None => self.restore(&subject).await,
        }
    }

    pub(super) async fn restore(&self, subject: &Subject) -> Result<Head> {
        let mut last = self.store().last_before_deletion(subject).await?;
        crate::expiry::lift_if_passed(&mut last.contents, self.store().host().wall_ms());
        let origin = Origin { subject: subject.clone(), id: last.id };
        self.catalog.store.create(subject, last.contents, Some(&origin)).await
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
