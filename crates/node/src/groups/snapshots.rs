//! Snapshots of several disks at one instant.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::{join_all, try_join_all};
use mica_api::ErrorKind;
use mica_engine::{Disk, Engine, SnapshotOptions, Source};
use mica_format::Name;
use mica_format::group::MAX_MEMBERS;
use mica_format::record::Contents;
use mica_store::{Head, Subject, Summary, When};

use crate::catalog::summary;
use crate::failure::{Failure, Result};
use crate::filesystems::{Filesystems, Freezer};
use crate::storage::Storage;

pub struct JointSnapshots {
    pub storage: Arc<Storage>,
    pub filesystems: Arc<Filesystems>,
}

/// Returns the labels of a disk's snapshot.
pub type Labels<'a> = dyn Fn(&Name) -> BTreeMap<String, String> + Sync + 'a;

/// What the programs on the disks' filesystems notice.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pause {
    /// Their writes wait for a moment, and the filesystems in the snapshots are clean.
    Freeze,
    /// They notice nothing, and the snapshots are crash-consistent.
    None,
}

/// Returns the name of each disk's snapshot.
pub fn parse_names(snapshots: &BTreeMap<String, String>) -> Result<BTreeMap<Name, Name>> {
    let usage = |message: String| Err(Failure::new(ErrorKind::Usage, message));
    if !(1..=MAX_MEMBERS).contains(&snapshots.len()) {
        return usage(format!("give 1 to {MAX_MEMBERS} disks."));
    }
    let mut names = BTreeMap::<Name, Name>::new();
    for (disk, snapshot) in snapshots {
        let snapshot = snapshot.parse()?;
        if names.values().any(|other| *other == snapshot) {
            return usage(format!(
                "snapshot \"{snapshot}\" is given twice. Give each disk its own."
            ));
        }
        names.insert(disk.parse()?, snapshot);
    }
    Ok(names)
}

impl JointSnapshots {
    /// `names` has each disk's snapshot. No other node may hold any of the disks. After an error, it
    /// deletes the snapshots that it has taken, as far as it can.
    pub async fn take(
        &self,
        names: &BTreeMap<Name, Name>,
        labels: &Labels<'_>,
        pause: Pause,
        waits: bool,
    ) -> Result<Vec<Summary>> {
        let options = |disk: &Name| SnapshotOptions { labels: labels(disk), replace: false };
        names.keys().try_for_each(|it| options(it).labelling().apply(&mut Contents::default()))?;
        let is_running = |engine: &Engine, disk: &Name| {
            engine.sandboxes().is_local(&Source::Disk(disk.clone(), None))
        };
        let engine = self.storage.engine().await;
        let absent: Vec<_> = names.keys().filter(|disk| !is_running(&engine, disk)).collect();
        drop(engine);
        // A disk that is not attached has to stay as it is until the others are cut.
        let disks = absent.iter().copied().map(Subject::disk);
        let subjects: Vec<_> = disks.chain(names.values().map(Subject::snapshot)).collect();
        let engine = self.storage.lock(&subjects).await;

        let (mut running, mut commits) = (Vec::new(), BTreeMap::new());
        for disk in names.keys() {
            match engine.disk(disk)?.filter(|_| is_running(&engine, disk)) {
                Some(disk) => running.push(disk),
                None => {
                    engine.check_has_history(disk)?;
                    commits.insert(disk.clone(), newest_commit(&engine, disk).await?);
                }
            }
        }
        let checks: Vec<_> = names.values().map(|it| check_free(&engine, it, waits)).collect();
        try_join_all(checks).await?;
        let freezer = self.filesystems.prepare_freeze(&running).await?;
        let freezer = if pause == Pause::Freeze { freezer } else { Freezer::default() };
        let taking = Taking { engine: &engine, names, options: &options };
        let cut = match waits && commit_together(&running) {
            true => taking.commit(&running, &freezer).await.map(|heads| commits.extend(heads)),
            false => taking.capture(&running, &freezer).await,
        };
        freezer.until_thawed().await;
        cut?;
        taking.finish(&commits, waits).await
    }
}

async fn newest_commit(engine: &Engine, disk: &Name) -> Result<Head> {
    engine.newest_commit(disk).await.map_err(|error| match error {
        mica_engine::Error::Store(mica_store::Error::Held { holder, .. }) => {
            let (host, node) = (holder.host, holder.node);
            Failure::new(ErrorKind::Held, format!(
                "disk \"{disk}\" is attached on node {host} ({node}). Snapshots at one instant need all attached disks on one node, and have to be asked of that node or of its peers."
            ))
        }
        error => error.into(),
    })
}

async fn check_free(engine: &Engine, snapshot: &Name, asks_store: bool) -> Result<()> {
    let subject = Subject::snapshot(snapshot);
    let exists = engine.snapshots().get(snapshot).is_some()
        || (asks_store && engine.store().listing(&subject).await?.live_state().is_some());
    if exists { Err(mica_store::Error::Exists(subject).into()) } else { Ok(()) }
}

/// Whether one checkpoint saves all of the disks. Its upload then serves the snapshots too.
fn commit_together(disks: &[Arc<Disk>]) -> bool {
    let Some((first, others)) = disks.split_first() else { return false };
    let group = |disk: &Disk| disk.membership().map(|it| it.group);
    !first.is_ephemeral()
        && others.iter().all(|it| group(it).is_some() && group(it) == group(first))
}

struct Taking<'a> {
    engine: &'a Engine,
    names: &'a BTreeMap<Name, Name>,
    options: &'a (dyn Fn(&Name) -> SnapshotOptions + Sync),
}

impl Taking<'_> {
    async fn commit(&self, disks: &[Arc<Disk>], freezer: &Freezer) -> Result<BTreeMap<Name, Head>> {
        let mut heads =
            Box::pin(self.engine.groups().sync_at(&disks[0], || freezer.hold())).await?;
        heads.retain(|name, _| disks.iter().any(|disk| disk.name() == name));
        match disks.iter().find(|disk| !heads.contains_key(disk.name())) {
            Some(disk) => Err(Failure::new(
                ErrorKind::Conflict,
                format!(
                    "disk \"{}\" was detached or has left its group meanwhile. Try again.",
                    disk.name()
                ),
            )),
            None => Ok(heads),
        }
    }

    async fn capture(&self, disks: &[Arc<Disk>], freezer: &Freezer) -> Result<()> {
        let describe =
            |disk: &Name| (disk.clone(), (self.names[disk].clone(), (self.options)(disk)));
        let names: BTreeMap<_, _> = disks.iter().map(|it| describe(it.name())).collect();
        let (sandboxes, at_rest) = (self.engine.sandboxes(), freezer.hold().await);
        let taken = Box::pin(sandboxes.snapshot_together(&names, true, at_rest)).await;
        if taken.is_err() {
            for (snapshot, _) in names.values() {
                let _ = self.engine.snapshots().delete(snapshot).await;
            }
        }
        Ok(taken.map(drop)?)
    }

    /// Stores the snapshots of the `commits`. If it `waits`, it also uploads the captured ones.
    async fn finish(&self, commits: &BTreeMap<Name, Head>, waits: bool) -> Result<Vec<Summary>> {
        let engine = self.engine;
        let finish = async |(disk, name): (&Name, &Name)| -> Result<Summary> {
            let subject = Subject::snapshot(name);
            if let Some(commit) = commits.get(disk) {
                let source = Source::Disk(disk.clone(), Some(When::Point(commit.id.point())));
                let options = (self.options)(disk);
                let head = Box::pin(engine.publish_snapshot(name, &source, &options)).await?;
                return Ok(Summary { subject, head, held: None });
            }
            if waits {
                engine.snapshots().persist(name, false).await?;
            }
            Ok(summary::find(engine, &subject).await?)
        };
        let finishing: Vec<_> = self.names.iter().map(finish).collect();
        let outcomes = join_all(finishing).await;
        if outcomes.iter().any(Result::is_err) {
            for (name, outcome) in self.names.values().zip(&outcomes) {
                let _ = match outcome {
                    Ok(taken) => Box::pin(engine.delete(&taken.subject)).await,
                    Err(_) => engine.snapshots().delete(name).await,
                };
            }
        }
        outcomes.into_iter().collect()
    }
}
