//! Creating, changing and deleting disks and snapshots, with regard to the disks attached here.

use std::collections::BTreeMap;

use mica_format::node::Root;
use mica_format::record::Contents;
use mica_format::{Name, Space};
use mica_store::{Head, Origin, Subject};

use crate::settings::{Edit, check_size, set_label};
use crate::{Block, Engine, Error, Result};

/// What a new disk starts as.
#[derive(Clone, Debug)]
pub enum Source {
    Zeros { size_bytes: u64 },
    Snapshot(Name),
    Disk(Name),
}

impl Engine {
    /// A fork copies nothing.
    pub async fn create_disk(
        &self,
        name: &Name,
        source: &Source,
        labels: &BTreeMap<String, String>,
    ) -> Result<Head> {
        let mut contents = self.new_contents();
        for (key, value) in labels {
            set_label(&mut contents.labels, key, value).map_err(Error::Invalid)?;
        }
        let subject = Subject::disk(name);
        if self.disk(name)?.is_some() {
            return Err(mica_store::Error::Exists(subject).into());
        }
        let (from, head) = match source {
            Source::Zeros { size_bytes } => {
                contents.root = Root::empty(check_size(*size_bytes)?);
                return Ok(self.store().create(&subject, self.holder(), contents, None).await?);
            }
            Source::Snapshot(from) => {
                let from = Subject::snapshot(from);
                let head = self.store().summary(&from).await?.head;
                (from, head)
            }
            Source::Disk(from) => (Subject::disk(from), self.newest_commit(from, true).await?),
        };
        self.fork(&subject, contents, from, head).await
    }

    /// A disk that is attached here is committed first. `last_commit` settles for what the store
    /// has, which is the only way to a snapshot of a disk that another node holds.
    pub async fn create_snapshot(
        &self,
        disk: &Name,
        name: &Name,
        last_commit: bool,
    ) -> Result<Head> {
        let from = Subject::disk(disk);
        let head = match last_commit {
            true => self.store().summary(&from).await?.head,
            false => self.newest_commit(disk, false).await?,
        };
        self.fork(&Subject::snapshot(name), self.new_contents(), from, head).await
    }

    /// A commit with all that was written to the disk. One that another node holds has none such.
    pub async fn newest_commit(&self, name: &Name, even_if_held: bool) -> Result<Head> {
        if let Some(disk) = self.disk(name)?.filter(|disk| !disk.is_read_only()) {
            return disk.sync().await;
        }
        let summary = self.store().summary(&Subject::disk(name)).await?;
        match summary.held.filter(|_| !even_if_held) {
            Some((holder, since_ms)) => {
                Err(mica_store::Error::Held { subject: summary.subject, holder, since_ms }.into())
            }
            None => Ok(summary.head),
        }
    }

    async fn fork(
        &self,
        subject: &Subject,
        mut contents: Contents,
        from: Subject,
        head: Head,
    ) -> Result<Head> {
        contents.parent = Some(match from.space {
            Space::Snapshot => format!("snapshot:{}", from.name),
            Space::Disk => format!("disk:{}@{}", from.name, head.id.point()),
        });
        if subject.space == Space::Disk {
            contents.image = head.contents.image;
        }
        contents.root = head.contents.root;
        let origin = Origin { subject: from, id: head.id };
        Ok(self.store().create(subject, self.holder(), contents, Some(&origin)).await?)
    }

    pub(crate) fn new_contents(&self) -> Contents {
        let host = self.store().host();
        let uuid = host.new_id();
        Contents { uuid, image: uuid, created_ms: host.wall_ms(), ..Contents::default() }
    }

    /// A disk that is attached here commits the edit in the background.
    pub async fn edit_disk(&self, name: &Name, edit: Edit) -> Result<()> {
        if let Some(disk) = self.disk(name)? {
            return disk.edit(edit).await;
        }
        // What could never work is refused before it costs a claim.
        edit.apply(&mut Contents::default())?;
        self.store()
            .amend(&Subject::disk(name), self.holder(), |contents| edit.apply(contents))
            .await
            .map(drop)
    }

    /// Forks and snapshots of it are not affected.
    pub async fn delete(&self, subject: &Subject) -> Result<()> {
        if subject.space == Space::Disk {
            self.check_detached(&subject.name)?;
        }
        Ok(self.store().delete(subject, self.holder()).await?)
    }
}
