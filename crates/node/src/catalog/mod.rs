//! Creating, changing and deleting disks and snapshots, one operation at a time for each name.

pub mod changes;
pub mod deletions;
pub mod rename;
pub mod request;
pub mod rights;
pub mod summary;

use std::sync::Arc;
use std::time::Duration;

use mica_api::ErrorKind;
use mica_api::image::{Piece, Reader};
use mica_api::types::{Committed, CreateDisk, CreateSnapshot, ImportOptions, RestorePoint, time};
use mica_engine::settings::Edit;
use mica_engine::{Condition, Engine, Forked, ImportBase, SnapshotOptions, Source};
use mica_format::group::Membership;
use mica_format::{Name, Space};
use mica_store::{Head, Subject, Summary, When};
use request::parse_when;

use crate::endpoints::Endpoints;
use crate::failure::{Failure, Result};
use crate::filesystems::Filesystems;
use crate::peers::calls::PeerCall;
use crate::peers::owners::{self, Asked, Unanswered};
use crate::storage::{Locked, Storage};

/// How long an edit of an attached disk waits to be committed. It applies on this node either way.
const EDIT_COMMIT_WAIT: Duration = Duration::from_secs(3);

pub struct Catalog {
    pub storage: Arc<Storage>,
    pub endpoints: Arc<Endpoints>,
    pub filesystems: Arc<Filesystems>,
}

/// A disk or a snapshot as an operation has left it.
pub struct Changed {
    pub summary: Summary,
    /// What else the user should know about the outcome.
    pub note: Option<String>,
}

impl Changed {
    fn unheld(subject: Subject, head: Head) -> Self {
        Self { summary: Summary { subject, head, held: None }, note: None }
    }
}

impl Catalog {
    pub async fn create_disk(&self, name: &Name, request: &CreateDisk) -> Result<Forked<Changed>> {
        let engine = self.storage.lock_disk(name).await;
        self.create_locked(&engine, name, request, 0).await?.map_err(Into::into)
    }

    /// The outer error is about the request or its source. The inner one is the engine's own, so
    /// that the caller can tell when the disk exists already.
    pub async fn create_locked(
        &self,
        engine: &Locked<'_>,
        name: &Name,
        request: &CreateDisk,
        prefetch: usize,
    ) -> Result<mica_engine::Result<Forked<Changed>>> {
        let settings = request::initial_settings(request);
        let fork = request::fork(name, request, &settings)?;
        let (created, note) = match request {
            CreateDisk {
                device: Some(path),
                size: None,
                from_snapshot: None,
                from_disk: None,
                ..
            } if path.is_absolute() => {
                let created = engine.create_device_disk(name, path, &settings).await;
                (created.map(|fork| Forked { fork, not_inherited: Default::default() }), None)
            }
            _ => {
                let (source, note) = self.clean_source(engine, request).await?;
                (engine.create_fork(&source, fork, prefetch).await, note)
            }
        };
        Ok(created.map(|Forked { fork: head, not_inherited }| {
            let fork = Changed { note, ..Changed::unheld(Subject::disk(name), head) };
            Forked { fork, not_inherited }
        }))
    }

    /// Returns the request's source, and a note if that lacks the newest writes of a disk.
    pub async fn clean_source(
        &self,
        engine: &Engine,
        request: &CreateDisk,
    ) -> Result<(Source, Option<String>)> {
        let source = request::source(request)?;
        let Source::Disk(name, None) = source else { return Ok((source, None)) };
        Ok(match self.commit_for_copy(engine, &name).await? {
            Asked::Done(point) => (Source::Disk(name, Some(point)), None),
            Asked::Left(unanswered) => {
                let is_behind =
                    unanswered.has_cause() && owners::holding_peer(engine, &name).await?.is_some();
                let note = is_behind.then(|| {
                    format!(
                        "The fork has only the last commit of disk \"{name}\", without the writes that its owner has not uploaded. {unanswered}"
                    )
                });
                (Source::Disk(name, None), note)
            }
        })
    }

    /// Commits a disk that a peer holds, or that is mounted here, with its filesystem clean. Any
    /// other disk is left to the engine.
    async fn commit_for_copy(&self, engine: &Engine, name: &Name) -> Result<Asked<When>> {
        let call = PeerCall::Commit { disk: name.to_string() };
        Ok(match owners::ask::<Committed>(engine, name, &call).await? {
            Asked::Done(committed) => Asked::Done(parse_when(&committed.point)?),
            Asked::Left(unanswered) => {
                match self.filesystems.commit_frozen(engine.disk(name)?).await? {
                    Some(head) => Asked::Done(When::Point(head.id.point())),
                    None => Asked::Left(unanswered),
                }
            }
        })
    }

    pub async fn create_snapshot(&self, name: &Name, request: CreateSnapshot) -> Result<Changed> {
        let disk: Name = request.disk.parse()?;
        let options = SnapshotOptions { labels: request.labels, replace: request.replace };
        let engine = self.storage.lock(&[Subject::snapshot(name)]).await;
        let hidden = engine.snapshots().hold(name, options.replace).await?;
        let (source, unanswered) = match request.last_commit {
            true => (Source::LastCommit(disk), Default::default()),
            false => match self.commit_for_copy(&engine, &disk).await? {
                Asked::Done(point) => (Source::Disk(disk, Some(point)), Default::default()),
                Asked::Left(unanswered) => (Source::Disk(disk, None), unanswered),
            },
        };
        let created = engine.publish_snapshot(name, &source, &options).await;
        let head = created.map_err(|error| {
            Unanswered::explain(&unanswered, Failure::about(Space::Snapshot, error))
        })?;
        engine.snapshots().replace(hidden).await?;
        Ok(Changed::unheld(Subject::snapshot(name), head))
    }

    pub async fn import(
        &self,
        name: &Name,
        options: ImportOptions,
        image: &mut Reader,
    ) -> Result<Changed> {
        let snapshot = options.base.as_deref().map(str::parse).transpose()?;
        let base =
            snapshot.map(|snapshot| ImportBase { snapshot, is_rearranged: options.rearranged });
        let snapshot_options = request::import_options(&options)?;
        let engine = self.storage.lock(&[Subject::snapshot(name)]).await;
        let hidden = engine.snapshots().hold(name, snapshot_options.replace).await?;
        let begun = engine.import_with(name, base.as_ref(), &snapshot_options).await;
        let mut import = begun.map_err(|error| Failure::about(Space::Snapshot, error))?;
        let received = async {
            loop {
                match image.next().await? {
                    Piece::Data { offset, bytes } => import.write(offset, &bytes).await?,
                    Piece::End { size } => return Ok::<_, Failure>(size),
                }
            }
        };
        let head = match received.await {
            Ok(size) => import.finish(size).await?,
            Err(error) => return Err(import.abandon(error).await),
        };
        engine.snapshots().replace(hidden).await?;
        Ok(Changed::unheld(Subject::snapshot(name), head))
    }

    pub async fn delete(&self, subject: &Subject) -> Result<()> {
        let engine = self.storage.lock(std::slice::from_ref(subject)).await;
        engine.delete(subject).await.map_err(|error| Failure::about(subject.space, error))
    }

    pub async fn purge(&self, subject: &Subject) -> Result<()> {
        let engine = self.storage.lock(std::slice::from_ref(subject)).await;
        rights::check_purge(&engine, subject).await?;
        engine.purge(subject).await.map_err(|error| Failure::about(subject.space, error))
    }

    pub async fn edit(&self, name: &Name, edit: Edit) -> Result<Changed> {
        // An attached disk is edited without the lock of its name, so that a limit can be lifted
        // while a detach holds that lock and waits.
        let attached = self.storage.engine().await.disk(name)?;
        let disk = match attached {
            Some(disk) => disk,
            None => {
                let engine = self.storage.lock_disk(name).await;
                let Some(attached_meanwhile) = engine.disk(name)? else {
                    engine.edit_disk(name, edit).await?;
                    let summary = summary::find(&engine, &Subject::disk(name)).await?;
                    return Ok(Changed { summary, note: None });
                };
                attached_meanwhile
            }
        };
        let is_resize = matches!(edit, Edit::Resize(_));
        disk.edit(edit).await?;
        let mut note = None;
        if is_resize {
            let _locked = self.storage.lock_disk(name).await;
            note = self.filesystems.grow(&disk).await;
        }
        if disk.edit_needs_sync() {
            let syncing = disk.clone();
            let sync = tokio::spawn(async move { syncing.sync().await });
            if !matches!(tokio::time::timeout(EDIT_COMMIT_WAIT, sync).await, Ok(Ok(Ok(_)))) {
                disk.check_running()?;
            }
        }
        Ok(Changed { summary: summary::of_attached(&*self.storage.engine().await, &disk), note })
    }

    pub async fn edit_snapshot(&self, name: &Name, edit: Edit) -> Result<Changed> {
        let subject = Subject::snapshot(name);
        let engine = self.storage.lock(std::slice::from_ref(&subject)).await;
        Ok(Changed::unheld(subject, engine.edit_snapshot(name, &edit).await?))
    }

    pub async fn history(&self, name: &Name, all: bool) -> Result<Vec<RestorePoint>> {
        self.storage.engine().await.check_has_history(name)?;
        let (store, subject) = (self.storage.store().await, Subject::disk(name));
        let history =
            if all { store.all_history(&subject).await? } else { store.history(&subject).await? };
        let describe = |Head { id, time_ms, contents, .. }: &Head| RestorePoint {
            point: id.point().to_string(),
            time: time(*time_ms),
            size: contents.root.size_bytes,
            used_bytes: contents.root.used_bytes(),
        };
        Ok(history.iter().map(describe).collect())
    }

    /// `to` is a snapshot, a point or a time.
    pub async fn roll_back(&self, name: &Name, to: &str) -> Result<Changed> {
        let engine = self.storage.lock_disk(name).await;
        let (source, note) = match rollback_source(&engine, name, to).await? {
            Source::Disk(_, Some(when)) => {
                engine.check_has_history(name)?;
                let head = engine.store().restore_point(&Subject::disk(name), when).await?;
                let (point, time) = (head.id.point(), time(head.time_ms));
                let note = format!("It has the data of point {point}, which is as of {time}.");
                (Source::Disk(name.clone(), Some(When::Point(point))), Some(note))
            }
            source => (source, None),
        };
        let head = engine.roll_back(name, &source).await?;
        let reminder = Membership::of(&head.contents).map(|Membership { group, .. }| {
            format!("The other disks of group \"{group}\" stay as they are. Roll them back to the same instant.")
        });
        let note = [note, reminder].into_iter().flatten().reduce(|a, b| format!("{a} {b}"));
        Ok(Changed { note, ..Changed::unheld(Subject::disk(name), head) })
    }

    pub async fn undelete(&self, subject: Subject) -> Result<Changed> {
        let engine = self.storage.lock(std::slice::from_ref(&subject)).await;
        let restored = match subject.space {
            Space::Disk => Box::pin(engine.undelete(&subject.name)).await,
            Space::Snapshot => Box::pin(engine.undelete_snapshot(&subject.name)).await,
        };
        let cause = match restored {
            Err(mica_engine::Error::Store(mica_store::Error::NotFound(_)))
                if engine.store().is_purged(&subject).await? =>
            {
                format!("{subject} was purged, so it has no history to restore it from.")
            }
            Err(mica_engine::Error::Store(mica_store::Error::Collected(_)))
                if subject.space == Space::Snapshot =>
            {
                format!("{subject} has been collected, so nothing is left to restore it from.")
            }
            head => return Ok(Changed::unheld(subject, head?)),
        };
        Err(Failure::new(ErrorKind::NotFound, cause))
    }

    pub async fn rescue(&self, name: &Name, new: &Name) -> Result<Changed> {
        if name == new {
            return Err(Failure::worded(ErrorKind::Usage, |to| {
                let option = to.option("as");
                format!("the rescued disk needs a name of its own. Choose another with {option}.")
            }));
        }
        let unit = self.filesystems.lock_unit(name).await;
        let engine = self.storage.lock(&[Subject::disk(name), Subject::disk(new)]).await;
        self.filesystems.check_unmounted(name)?;
        let old = engine.disk(name).ok().flatten();
        // Only a fenced disk is detached by its rescue.
        if old.as_ref().is_some_and(|disk| disk.status().condition == Condition::Fenced) {
            self.endpoints.check_unbound(name).await?;
        }
        let head = engine.rescue(name, new).await?;
        if engine.disk(name)?.is_none() {
            self.endpoints.force_close(name).await;
            drop(engine);
            // The disk has left this node, so it must not be mounted at the next boot.
            self.filesystems.forget(name, &unit).await;
        }
        let note = old.and_then(|disk| disk.damage());
        Ok(Changed { note, ..Changed::unheld(Subject::disk(new), head) })
    }
}

/// A point such as `2-1` is also a valid name, so the store decides which of the two is meant.
pub async fn rollback_source(engine: &Engine, name: &Name, to: &str) -> Result<Source> {
    let store = engine.store();
    Ok(match (parse_when(to), to.parse::<Name>()) {
        (_, Ok(snapshot)) if engine.snapshots().get(&snapshot).is_some() => {
            Source::Snapshot(snapshot)
        }
        (Ok(when), Ok(snapshot))
            if store.listing(&Subject::snapshot(&snapshot)).await?.live_state().is_some() =>
        {
            if store.restore_point(&Subject::disk(name), when).await.is_ok() {
                return Err(Failure::new(
                    ErrorKind::Usage,
                    format!("{to} is both a snapshot and a point. Write snapshot:{to} or @{to}."),
                ));
            }
            Source::Snapshot(snapshot)
        }
        (Ok(when), _) => Source::Disk(name.clone(), Some(when)),
        (_, Ok(snapshot)) => Source::Snapshot(snapshot),
        _ => match to.strip_prefix("snapshot:") {
            Some(snapshot) => Source::Snapshot(snapshot.parse()?),
            None => Source::Disk(name.clone(), Some(parse_when(to.trim_start_matches('@'))?)),
        },
    })
}
