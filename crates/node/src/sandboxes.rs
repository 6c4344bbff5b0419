//! The snapshots and rollbacks of attached disks that need no request to the store.

use std::sync::Arc;

use mica_api::ErrorKind;
use mica_api::types::CreateSnapshot;
use mica_engine::{Block, Error, SnapshotOptions, Source};
use mica_format::Name;
use mica_store::Subject;

use crate::catalog::{Changed, rollback_source, summary};
use crate::failure::{Failure, Result};
use crate::filesystems::Filesystems;
use crate::storage::Storage;

pub struct Sandboxes {
    pub storage: Arc<Storage>,
    pub filesystems: Arc<Filesystems>,
}

impl Sandboxes {
    /// Returns `None` if the request is for the store to carry out.
    pub async fn snapshot(&self, name: &Name, request: &CreateSnapshot) -> Result<Option<Changed>> {
        let CreateSnapshot { ephemeral, no_wait, last_commit, .. } = *request;
        if [ephemeral, no_wait, last_commit].into_iter().filter(|it| *it).count() > 1 {
            return Err(Failure::worded(ErrorKind::Usage, |to| {
                let [one, two, three] =
                    ["ephemeral", "no-wait", "last-commit"].map(|it| to.option(it));
                format!("choose one of {one}, {two} and {three}.")
            }));
        }
        let (disk, engine) =
            (request.disk.parse()?, self.storage.lock(&[Subject::snapshot(name)]).await);
        // A disk that is not attached here has nothing to wait for, or is a peer's to commit.
        let is_here = engine.sandboxes().is_local(&Source::Disk(Name::clone(&disk), None));
        if !(ephemeral || (no_wait && is_here)) {
            return Ok(None);
        }
        let options = SnapshotOptions { labels: request.labels.clone(), replace: request.replace };
        let frozen = self.filesystems.freeze(engine.disk(&disk)?).await?;
        let taken = engine.sandboxes().snapshot(&disk, name, &options, no_wait).await;
        frozen.thaw().await;
        Ok(Some(Changed { summary: summary::of_local_snapshot(taken?), note: None }))
    }

    /// Returns once the store has the snapshot. Forks and a deletion can go on meanwhile.
    pub async fn persist(&self, name: &Name, replace: bool) -> Result<Changed> {
        let engine = self.storage.engine().await;
        let failure = match engine.snapshots().persist(name, replace).await {
            Ok(true) => {
                let summary = engine.store().summary(&Subject::snapshot(name)).await?;
                return Ok(Changed { summary, note: None });
            }
            Ok(false) => Failure::new(
                ErrorKind::Conflict,
                format!("snapshot \"{name}\" was deleted or replaced before it was saved."),
            ),
            Err(Error::Store(mica_store::Error::Exists(_))) => {
                Failure::worded(ErrorKind::Conflict, |to| {
                    let replace = to.switch("replace");
                    format!(
                        "the store has another snapshot \"{name}\". To overwrite that one, use {replace}."
                    )
                })
            }
            Err(error) => Failure::about(mica_format::Space::Snapshot, error),
        };
        Err(failure)
    }

    /// `to` is a snapshot, a point or a time. With `pinned`, it is a pinned template.
    pub async fn roll_back(&self, name: &Name, to: &str, pinned: bool) -> Result<Changed> {
        let engine = self.storage.lock_disk(name).await;
        self.filesystems.check_unmounted_anywhere(name).await?;
        let source = match pinned {
            true => Source::Snapshot(to.parse()?),
            false => rollback_source(&engine, name, to).await?,
        };
        let size_bytes = engine.disk(name)?.map(|disk| disk.size_bytes());
        // What the kernel still holds of a block device is part of what is rolled back.
        self.filesystems.drop_device_cache(name).await?;
        match source {
            Source::Snapshot(template) if pinned => {
                if !engine.sandboxes().roll_back_to_pinned(name, &template).await? {
                    return Err(not_pinned(&template));
                }
            }
            source => engine.sandboxes().roll_back(name, &source).await?,
        }
        self.filesystems.drop_device_cache(name).await?;
        let disk = engine.disk(name)?.ok_or_else(|| Error::Leaving(name.clone()))?;
        let note = if size_bytes == Some(disk.size_bytes()) {
            None
        } else {
            self.filesystems.grow(&disk).await
        };
        Ok(Changed { summary: summary::of_attached(&engine, &disk), note })
    }
}

pub fn not_pinned(snapshot: &Name) -> Failure {
    Failure::worded(ErrorKind::NotFound, |to| {
        let route = format!("POST /v1/snapshots/{snapshot}/warm");
        let (warm, pin) =
            (to.operation(&format!("snapshot warm {snapshot}"), &route), to.switch("pin"));
        format!("snapshot \"{snapshot}\" is not pinned on this node. Use {warm} with {pin}.")
    })
}
