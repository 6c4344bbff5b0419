//! Creating, changing and deleting disks and snapshots, with regard to the disks attached here.

use mica_format::node::Root;
use mica_format::record::Contents;
use mica_format::{Id, Name, Space};
use mica_store::{Head, Origin, Subject, When};

use crate::settings::{Edit, Settings, check_size};
use crate::{Block, Engine, Error, Result};

/// Where a disk's bytes come from.
#[derive(Clone, Debug)]
pub enum Source {
    Zeros {
        size_bytes: u64,
    },
    Snapshot(Name),
    /// As it is now, or as it was then. One that is attached here is committed first.
    Disk(Name, Option<When>),
    /// What the store has of a disk, whoever holds it.
    LastCommit(Name),
}

/// Tries again if the commit that `attempt` found was collected before it could use it.
pub(crate) async fn despite_collection<T, F: Future<Output = Result<T>>>(
    attempt: impl Fn() -> F,
) -> Result<T> {
    for _ in 1..mica_store::Error::COLLECTION_ATTEMPTS {
        match attempt().await {
            Err(Error::Store(error)) if error.is_collected() => {}
            outcome => return outcome,
        }
    }
    attempt().await
}

impl Engine {
    /// A fork copies nothing. `traits` gives the disk its labels and settings.
    pub async fn create_disk(&self, name: &Name, source: &Source, traits: &Edit) -> Result<Head> {
        self.create_disk_to_attach(name, source, traits, 0).await
    }

    /// As [`Self::create_disk`], while the boot profile is already on its way. See [`AttachOptions::prefetch`].
    ///
    /// [`AttachOptions::prefetch`]: crate::AttachOptions::prefetch
    pub async fn create_disk_to_attach(
        &self,
        name: &Name,
        source: &Source,
        traits: &Edit,
        prefetch: usize,
    ) -> Result<Head> {
        let (subject, contents) = (Subject::disk(name), self.described(traits)?);
        if self.disk(name)?.is_some() || self.is_on_device(name) {
            return Err(mica_store::Error::Exists(subject).into());
        }
        despite_collection(|| self.create(&subject, contents.clone(), source, prefetch)).await
    }

    /// `last_commit` settles for what the store has, which is the only way to a snapshot of a disk
    /// that another node holds.
    pub async fn create_snapshot(
        &self,
        disk: &Name,
        name: &Name,
        last_commit: bool,
    ) -> Result<Head> {
        if !last_commit && self.disk(disk)?.is_none_or(|disk| disk.is_read_only()) {
            self.newest_commit(disk).await?;
        }
        let source = if last_commit {
            Source::LastCommit(disk.clone())
        } else {
            Source::Disk(disk.clone(), None)
        };
        let subject = Subject::snapshot(name);
        despite_collection(|| self.create(&subject, self.new_contents(), &source, 0)).await
    }

    pub async fn create_snapshot_at(&self, disk: &Name, name: &Name, when: When) -> Result<Head> {
        let source = Source::Disk(disk.clone(), Some(when));
        self.create(&Subject::snapshot(name), self.new_contents(), &source, 0).await
    }

    async fn create(
        &self,
        subject: &Subject,
        contents: Contents,
        source: &Source,
        prefetch: usize,
    ) -> Result<Head> {
        let (contents, origin) = self.derive(subject, contents, source, prefetch).await?;
        let operation = self.node.journal.begin_on(subject).await;
        Ok(operation.store.create(subject, self.holder(), contents, origin.as_ref()).await?)
    }

    /// Gives the new `contents` of `subject` the bytes of `source`.
    pub(crate) async fn derive(
        &self,
        subject: &Subject,
        mut contents: Contents,
        source: &Source,
        prefetch: usize,
    ) -> Result<(Contents, Option<Origin>)> {
        let (from, origin) = self.resolve(source).await?;
        contents.root = from.root;
        if let Some(Origin { subject: parent, id }) = &origin {
            contents.parent = Some(match parent.space {
                Space::Snapshot => format!("snapshot:{}", parent.name),
                Space::Disk => format!("disk:{}@{}", parent.name, id.point()),
            });
        }
        contents.image =
            if subject.space == Space::Snapshot { contents.root.image() } else { from.image };
        if contents.image != Id::default() && prefetch > 0 {
            self.node.profiles.image(contents.image).stream(prefetch);
        }
        Ok((contents, origin))
    }

    pub(crate) async fn resolve(&self, source: &Source) -> Result<(Contents, Option<Origin>)> {
        let subject = match source {
            Source::Zeros { size_bytes } => {
                return Ok((
                    Contents { root: Root::empty(check_size(*size_bytes)?), ..Contents::default() },
                    None,
                ));
            }
            Source::Snapshot(name) => Subject::snapshot(name),
            Source::Disk(name, _) | Source::LastCommit(name) => {
                self.check_lasting(name).map(|()| Subject::disk(name))?
            }
        };
        let head = match source {
            Source::Disk(_, Some(when)) => self.store().restore_point(&subject, *when).await?,
            Source::Disk(name, None)
                if let Some(disk) = self.disk(name)?.filter(|disk| !disk.is_read_only()) =>
            {
                disk.sync().await?
            }
            _ => {
                let state = self.store().listing(&subject).await?.live_state();
                let state = state.ok_or_else(|| mica_store::Error::NotFound(subject.clone()))?;
                self.store().head_at(&subject, state).await?
            }
        };
        Ok((head.contents, Some(Origin { subject, id: head.id })))
    }

    /// The commit with all that was written to a disk which this node does not hold. If another
    /// node holds it, there is no such commit.
    pub async fn newest_commit(&self, name: &Name) -> Result<Head> {
        if let Some((head, _)) = self.device_disks().remove(name) {
            return Ok(head);
        }
        let summary = self.store().summary(&Subject::disk(name)).await?;
        match summary.held {
            Some((holder, since_ms)) => {
                Err(mica_store::Error::Held { subject: summary.subject, holder, since_ms }.into())
            }
            None => Ok(summary.head),
        }
    }

    /// As [`Self::newest_commit`], but a claim that this node left behind in a crash is released.
    pub async fn let_go(&self, name: &Name) -> Result<Head> {
        self.check_detached(name)?;
        match self.newest_commit(name).await {
            Err(Error::Store(mica_store::Error::Held { subject, holder, .. }))
                if holder.node == self.holder().node =>
            {
                let operation = self.node.journal.begin_on(&subject).await;
                operation.store.amend(&subject, self.holder(), None, |_| Ok(())).await
            }
            outcome => outcome,
        }
    }

    pub(crate) fn described(&self, traits: &Edit) -> Result<Contents> {
        let mut contents = self.new_contents();
        traits.apply(&mut contents).map(|()| contents)
    }

    pub(crate) fn new_contents(&self) -> Contents {
        let host = self.store().host();
        Contents { uuid: host.new_id(), created_ms: host.wall_ms(), ..Contents::default() }
    }

    /// A disk that is attached here commits the edit in the background.
    pub async fn edit_disk(&self, name: &Name, edit: Edit) -> Result<()> {
        if let Some(disk) = self.disk(name)? {
            return disk.edit(edit).await;
        }
        if self.is_on_device(name) {
            return self.edit_device_disk(name, edit).await;
        }
        // What could never work is refused before it costs a claim.
        edit.apply(&mut Contents::default())?;
        let subject = Subject::disk(name);
        let operation = self.node.journal.begin_on(&subject).await;
        operation.store.amend(&subject, self.holder(), None, |it| edit.apply(it)).await.map(drop)
    }

    /// Makes the bytes and the size of `source` the disk's own, in a new commit. Its settings stay,
    /// and so does its old state, in its history.
    pub async fn roll_back(&self, name: &Name, source: &Source) -> Result<Head> {
        self.check_detached(name).and_then(|()| self.check_lasting(name))?;
        let (subject, (from, origin)) =
            (Subject::disk(name), despite_collection(|| self.resolve(source)).await?);
        let change = |contents: &mut Contents| {
            check_unprotected(name, contents)
                .map(|()| (contents.root, contents.image) = (from.root, from.image))
        };
        let operation = self.node.journal.begin_on(&subject).await;
        operation.store.amend(&subject, self.holder(), origin.as_ref(), change).await
    }

    /// Forks and snapshots of it are not affected.
    pub async fn delete(&self, subject: &Subject) -> Result<()> {
        if subject.space == Space::Disk {
            self.check_detached(&subject.name)?;
            if self.is_on_device(&subject.name) {
                return self.delete_device_disk(&subject.name).await;
            }
        }
        let operation = self.node.journal.begin_on(subject).await;
        operation
            .store
            .delete(subject, self.holder(), |contents| check_unprotected(&subject.name, contents))
            .await?;
        self.unpin(subject).await.map(drop)
    }

    /// Works until GC has collected the disk's last commit.
    pub async fn undelete(&self, name: &Name) -> Result<Head> {
        self.check_detached(name).and_then(|()| self.check_lasting(name))?;
        let subject = Subject::disk(name);
        let last = self.store().last_before_deletion(&subject).await?;
        let origin = Origin { subject: subject.clone(), id: last.id };
        let operation = self.node.journal.begin_on(&subject).await;
        Ok(operation.store.create(&subject, self.holder(), last.contents, Some(&origin)).await?)
    }

    /// Makes a new disk of what a fenced disk holds on this node, and detaches the fenced one.
    pub async fn rescue(&self, name: &Name, new: &Name) -> Result<Head> {
        if self.is_on_device(name) {
            return Err(Error::OnDevice(name.clone()));
        }
        let disk = self.disk(name)?.ok_or_else(|| Error::NotFenced(name.clone()))?;
        self.check_detached(new).map_err(|_| mica_store::Error::Exists(Subject::disk(new)))?;
        disk.rescue(&Subject::disk(new), self.new_contents()).await
    }
}

pub(crate) fn check_unprotected(name: &Name, contents: &Contents) -> Result<()> {
    if Settings::of(&contents.settings).protect {
        Err(Error::Protected(name.clone()))
    } else {
        Ok(())
    }
}
