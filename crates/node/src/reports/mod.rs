//! Describing the node, its disks and its snapshots in the API's terms. It changes nothing.
//!
//! A disk's status may hold an error, so most methods are told which audience will read it.

mod activity;
mod ages;

use std::sync::Arc;

use mica_api::ErrorKind;
use mica_api::types::{
    Activity, Ages, DiskStatus, Filter, Info, MirrorStatus, NodeState, Status, time,
};
use mica_engine::{Cache, Engine};
use mica_format::record::Contents;
use mica_format::{Id, Name, Space};
use mica_linux::mount_table::{self, Entry};
use mica_store::{NameRange, Subject, Summary};

use crate::catalog::{Changed, summary};
use crate::copies::Copies;
use crate::endpoints::{Attachment, Endpoints};
use crate::failure::{Audience, Failure, Result, hints};
use crate::filesystems::{Filesystems, MountRecord, PendingMount};
use crate::last_runs::LastRuns;
use crate::root::Root;
use crate::storage::{Storage, drained};

pub struct Reports {
    pub root: Root,
    pub cache: Arc<Cache>,
    pub copies: Arc<Copies>,
    pub storage: Arc<Storage>,
    pub endpoints: Arc<Endpoints>,
    pub filesystems: Arc<Filesystems>,
    pub last_runs: LastRuns,
}

impl Reports {
    /// Makes no request to the store.
    pub async fn status(&self, to: Audience) -> Status {
        let (engine, known) = (self.storage.engine().await, self.storage.known_store());
        let ([log_bytes, ephemeral_log_bytes], log_limit) = engine.log_usage();
        let store_id = known.as_ref().and_then(|known| Id::parse(&known.id));
        let no_backup = known.as_ref().is_some_and(|known| known.url.is_none()).then(|| {
            let store = to.pick("--store", "`PUT /v1/store`");
            format!("The store is inside the state directory, so it is no backup. Choose a bucket with {store}.")
        });
        let interrupted = engine.interrupted_operations().into_iter().map(describe_interrupted);
        let warnings: Vec<_> = no_backup.into_iter().chain(interrupted).collect();
        let mounts = mount_table::read();
        let describe = |status| self.disk_status(&engine, status, &mounts, to);
        Status {
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").into(),
            node: engine.holder().node.to_string(),
            host: engine.holder().host.clone(),
            root: self.root.path().into(),
            store: engine.store().url().into(),
            key_id: engine.store().key().zip(store_id).map(|(key, id)| key.slot_name(id)),
            store_id: known.map(|known| known.id).unwrap_or_default(),
            warning: (!warnings.is_empty()).then(|| warnings.join(" ")),
            log_bytes,
            ephemeral_log_bytes,
            log_limit,
            disks: engine.statuses().into_iter().map(describe).collect(),
            unsaved_snapshots: engine
                .snapshots()
                .list()
                .iter()
                .map(|it| it.name.to_string())
                .collect(),
            drained: drained::is_marked(&self.root),
            mirroring: engine.replicas().disks().iter().map(Name::to_string).collect(),
        }
    }

    pub async fn activity(&self) -> Activity {
        let activity = activity::activity(&*self.storage.engine().await, self.cache.usage());
        Activity { copies: self.copies.activity(), ..activity }
    }

    pub async fn ages(&self) -> Ages {
        ages::ages(&self.storage, &self.last_runs).await
    }

    /// Returns what Prometheus scrapes.
    pub async fn metrics(&self) -> String {
        let ages = self.ages().await;
        mica_api::daemon::metrics::render(self.activity().await, ages)
    }

    pub async fn list(&self, space: Space, filter: &Filter, to: Audience) -> Result<Vec<Info>> {
        let malformed = || Failure::new(ErrorKind::Usage, "write a label as KEY=VALUE.");
        let label = filter.label.as_ref().map(|it| it.split_once('=').ok_or_else(malformed));
        let label = label.transpose()?;
        let has_label = |contents: &Contents| {
            label.is_none_or(|(key, value)| contents.labels.get(key).is_some_and(|it| it == value))
        };
        let range = NameRange {
            prefix: &filter.prefix,
            after: filter.after.as_deref().unwrap_or_default(),
            limit: filter.limit.map_or(usize::MAX, |limit| limit.get() as usize),
        };
        let engine = self.storage.engine().await;
        let summaries = match filter.local {
            true => summary::list_local(&engine, space, range, &has_label),
            false => summary::list(&engine, space, range, &has_label).await?,
        };
        Ok(summaries.into_iter().map(|it| self.info(&engine, it, to)).collect())
    }

    pub async fn show(&self, subject: &Subject, to: Audience) -> Result<Info> {
        let engine = self.storage.engine().await;
        Ok(self.info(&engine, summary::find(&engine, subject).await?, to))
    }

    pub async fn show_changed(&self, Changed { summary, note }: Changed, to: Audience) -> Info {
        Info { note, ..self.info(&*self.storage.engine().await, summary, to) }
    }

    /// Returns `None` only if the store says that there is no such disk. A store or a bucket that is
    /// itself missing is an error. For a disk that is attached here, it makes no request.
    pub async fn find_disk(&self, name: &Name, to: Audience) -> Result<Option<Info>> {
        let engine = self.storage.engine().await;
        let found = match engine.disk(name) {
            Ok(Some(disk)) => Ok(summary::of_attached(&engine, &disk)),
            _ => summary::find(&engine, &Subject::disk(name)).await,
        };
        match found {
            Err(mica_store::Error::NotFound(_)) => Ok(None),
            found => Ok(Some(self.info(&engine, found?, to))),
        }
    }

    /// A disk that is attached here is described as it is here, which may be ahead of the store.
    fn info(
        &self,
        engine: &Engine,
        Summary { subject, head, held }: Summary,
        to: Audience,
    ) -> Info {
        let (name, is_disk) = (&subject.name, subject.space == Space::Disk);
        let here = if is_disk { engine.disk(name) } else { Ok(None) };
        let status = match &here {
            Ok(disk) => disk.as_ref().map(|disk| disk.status()),
            Err(_) => engine.statuses().into_iter().find(|it| it.name == *name),
        };
        let unsaved = engine.snapshots().get(name).filter(|_| !is_disk);
        let is_ephemeral = matches!(&here, Ok(Some(disk)) if disk.is_ephemeral())
            || unsaved.as_ref().is_some_and(|it| !it.is_uploading);
        let device = engine.device_disks().remove(name).filter(|_| is_disk).map(|(_, path)| path);
        let writer = summary::writer(engine, &subject);
        let (used_bytes, stored_bytes) =
            (head.contents.root.used_bytes(), head.contents.root.stored_bytes);
        let contents = writer.map_or(head.contents, |disk| disk.description());
        let is_own =
            held.as_ref().filter(|_| is_disk).map(|(it, _)| it.node == engine.holder().node);
        Info {
            name: name.to_string(),
            size: contents.root.size_bytes,
            owner: held.as_ref().map(|(holder, _)| holder.node.to_string()),
            owner_since: held.as_ref().map(|&(_, ms)| ms).filter(|&ms| ms > 0).map(time),
            owner_host: held.map(|(holder, _)| holder.host),
            owner_state: is_own.map(|own| if own { NodeState::Up } else { NodeState::Unknown }),
            unsaved_bytes: status
                .as_ref()
                .filter(|_| is_own == Some(true))
                .map(|it| it.unsaved_bytes)
                .or(unsaved.as_ref().map(|it| it.unsaved_bytes)),
            uuid: contents.uuid.to_string(),
            parent: contents.parent,
            created: time(contents.created_ms),
            point: head.id.point().to_string(),
            time: time(head.time_ms),
            used_bytes,
            stored_bytes,
            settings: contents.settings,
            labels: contents.labels,
            ephemeral: is_ephemeral,
            saved: !is_ephemeral && unsaved.is_none() && device.is_none(),
            device,
            attachment: status.map(|it| self.disk_status(engine, it, &mount_table::read(), to)),
            note: unsaved.and_then(|it| it.error),
            not_inherited: Default::default(),
        }
    }

    fn disk_status(
        &self,
        engine: &Engine,
        status: mica_engine::DiskStatus,
        mounts: &[Entry],
        to: Audience,
    ) -> DiskStatus {
        let name = &status.name;
        let attachment = Attachment::decode(name, &status.attachment);
        let local_failure = || {
            self.filesystems.check_no_dead_mount(name, mounts)?;
            attachment.as_ref().map_err(Failure::clone)?;
            self.root.mounts().read::<MountRecord>(name)?;
            let pending = self.filesystems.pending_mounts().read::<PendingMount>(name)?;
            pending.and_then(|it| it.failure).map_or(Ok(()), Err)
        };
        let last_error = last_error(engine, &status, to)
            .or_else(|| self.endpoints.fault(name, to))
            .or_else(|| local_failure().err().map(|failure| failure.message(to).into()));
        let (endpoint, device) = (self.endpoints.describe(name), self.endpoints.device(name));
        let mount = device.and_then(|device| mounts.iter().find(|it| it.is_on(&device)));
        let quota = engine.disk(name).ok().flatten().and_then(|disk| disk.quota());
        DiskStatus {
            name: name.to_string(),
            state: activity::state_name(status.condition),
            size: status.size_bytes,
            unsaved_bytes: status.unsaved_bytes,
            unsaved_age_seconds: status.unsaved_age.as_secs(),
            unsaved_age_ms: status.unsaved_age.as_millis() as u64,
            staged_bytes: status.staged_bytes,
            last_error,
            frontend: endpoint.as_ref().map(|it| it.frontend),
            path: endpoint.as_ref().and_then(|it| it.path.clone()),
            uri: endpoint.and_then(|it| it.uri),
            mountpoint: mount.map(|entry| entry.dir.display().to_string()),
            ephemeral: status.is_ephemeral,
            quota: quota.map(|it| it.limit_bytes),
            quota_used_bytes: quota.and_then(|it| it.used_bytes),
            mirror: mirror_of(engine, name),
            moving: engine.disk(name).ok().flatten().and_then(|disk| activity::move_of(&disk)),
            link: if let Ok(Attachment::File { link, .. }) = attachment { link } else { None },
        }
    }
}

pub fn mirror_of(engine: &Engine, name: &Name) -> Option<MirrorStatus> {
    let mirror = engine.disk(name).ok()??.mirror()?;
    Some(MirrorStatus {
        node: mirror.node.map(|id| id.to_string()),
        state: activity::mirror_state(mirror.state),
    })
}

/// Returns the engine's account of a disk's trouble. For a disk that has stopped, it adds the
/// command or the request that gets out of that state.
pub fn last_error(
    engine: &Engine,
    status: &mica_engine::DiskStatus,
    to: Audience,
) -> Option<String> {
    let text = status.last_error.clone()?;
    let running = engine.disk(&status.name).and_then(|it| {
        // An incoming disk has nothing to rescue.
        it.filter(|it| !it.is_incoming()).map_or(Ok(()), |it| it.check_running())
    });
    match running.err().and_then(|error| hints::for_engine(&error, to)) {
        Some(hint) => Some(format!("{text} {hint}")),
        None => Some(text),
    }
}

/// `None` stands for a run of GC.
pub fn describe_interrupted(subject: Option<Subject>) -> String {
    let held = subject.map_or("the right to run GC".into(), |subject| subject.to_string());
    format!("An interrupted operation still holds {held}, until this node reaches the store again.")
}
