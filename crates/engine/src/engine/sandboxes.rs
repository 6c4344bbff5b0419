//! The snapshots, forks and rollbacks that need no request to the store.

use std::collections::BTreeMap;
use std::sync::Arc;

use mica_format::record::Contents;
use mica_format::{Name, Space};

use super::SnapshotOptions;
use super::registry::Registry;
use super::source::{self, Resolved, Source};
use crate::backing::{AttachOptions, Capture, Catalog, LocalSnapshot, NewSnapshot, capture};
use crate::error::retry_if_collected;
use crate::inherit::{Forked, Heritage, NewFork};
use crate::services::Services;
use crate::settings::size_of_fork;
use crate::{Disk, Error, Result};

/// The caller runs one operation at a time on each name.
#[derive(Clone, Copy)]
pub struct Sandboxes<'a> {
    pub(super) services: &'a Services,
    pub(super) catalog: &'a Catalog,
    pub(super) registry: &'a Registry,
}

impl Sandboxes<'_> {
    /// Whether an ephemeral fork of `source` needs no request.
    pub fn is_local(self, source: &Source) -> bool {
        match source {
            Source::Snapshot(name) => self.catalog.snapshots.get(name).is_some(),
            _ => self.running_disk(source).is_some(),
        }
    }

    /// A read-only disk is left out, since the store may have a newer commit of it.
    fn running_disk(self, source: &Source) -> Option<Arc<Disk>> {
        let Source::Disk(name, None) = source else { return None };
        let disk = self.registry.get(name).ok()??;
        (!disk.is_incoming() && !disk.is_on_device() && !mica_block::Block::is_read_only(&*disk))
            .then_some(disk)
    }

    /// Returns `None` unless `source` is local. The contents name it as their parent.
    pub(super) async fn capture(self, source: &Source) -> Result<Option<Capture>> {
        Ok(match (source, self.running_disk(source)) {
            (Source::Snapshot(name), _) => {
                self.catalog.snapshots.capture(name).map(|it| child_of(it, Space::Snapshot, name))
            }
            (_, Some(disk)) => {
                let mut capture = capture(vec![disk.local.clone()]).await?.remove(0);
                // The uuid tells which read-only forks have the same bytes.
                capture.contents.uuid = self.services.store.host().new_id();
                Some(child_of(capture, Space::Disk, disk.name()))
            }
            (_, None) => None,
        })
    }

    async fn capture_stored(self, source: &Source) -> Result<Capture> {
        retry_if_collected(|| async {
            let Resolved { contents, origin } =
                source::resolve(self.services, self.registry, source).await?;
            self.catalog.store.capture(contents, origin).await
        })
        .await
    }

    fn attached(self, name: &Name) -> Result<Arc<Disk>> {
        self.catalog.check_has_history(name)?;
        let cause = match self.registry.get(name)? {
            Some(disk) if !disk.is_incoming() => return Ok(disk),
            Some(_) => "is still moving to this node. Wait for its hand-over",
            None => {
                "is not attached on this node, and only then is the store not needed. Attach it first"
            }
        };
        Err(Error::Invalid(format!("disk \"{name}\" {cause}.")))
    }

    /// Takes a snapshot of an attached disk, which this node can use at once. With `upload`, it is
    /// saved in the background, and otherwise it is ephemeral.
    pub async fn snapshot(
        self,
        disk: &Name,
        name: &Name,
        options: &SnapshotOptions,
        upload: bool,
    ) -> Result<LocalSnapshot> {
        let names = BTreeMap::from([(disk.clone(), (name.clone(), options.clone()))]);
        Ok(self.snapshot_together(&names, upload, ()).await?.remove(0))
    }

    /// As [`Self::snapshot`], for several disks at one instant. `names` has each disk's snapshot.
    /// `at_rest` is dropped as soon as the guests may go on.
    pub async fn snapshot_together<T>(
        self,
        names: &BTreeMap<Name, (Name, SnapshotOptions)>,
        upload: bool,
        at_rest: T,
    ) -> Result<Vec<LocalSnapshot>> {
        let (snapshots, mut disks, mut new) = (&self.catalog.snapshots, Vec::new(), Vec::new());
        for (disk, (name, options)) in names {
            let mut checked = Contents::default();
            snapshots.check_free(name, options.replace)?;
            options.labelling().apply(&mut checked)?;
            disks.push(self.attached(disk)?.local.clone());
            new.push(NewSnapshot { labels: checked.labels, upload, replace: options.replace });
        }
        let (captures, mut taken) = (capture(disks).await?, Vec::new());
        drop(at_rest);
        for ((disk, (name, _)), (capture, new)) in names.iter().zip(captures.into_iter().zip(new)) {
            taken.push(snapshots.add(disk, name, capture, new).await?);
        }
        Ok(taken)
    }

    /// Gives an attached disk the bytes of `source`. Its guest must be paused.
    pub async fn roll_back(self, name: &Name, source: &Source) -> Result<()> {
        let disk = self.attached(name)?;
        let capture = match self.capture(source).await? {
            Some(capture) => capture,
            None => self.capture_stored(source).await?,
        };
        disk.backing.roll_back(capture).await
    }

    /// As [`Self::roll_back`], to the version of `snapshot` that is pinned here. It returns false if
    /// there is no such version.
    pub async fn roll_back_to_pinned(self, name: &Name, snapshot: &Name) -> Result<bool> {
        let disk = self.attached(name)?;
        let Some(capture) = self.pinned(snapshot) else { return Ok(false) };
        disk.backing.roll_back(capture).await.map(|()| true)
    }

    /// A snapshot that only this node has needs no pinning.
    fn pinned(self, snapshot: &Name) -> Option<Capture> {
        let snapshots = &self.catalog.snapshots;
        snapshots.template(snapshot).or_else(|| snapshots.capture(snapshot))
    }

    /// Keeps the stored snapshot's present version from GC, so that [`Self::attach_pinned`] can fork it.
    pub(super) async fn pin_template(self, name: &Name) -> Result<()> {
        let capture = self.capture_stored(&Source::Snapshot(name.clone())).await?;
        let snapshots = &self.catalog.snapshots;
        match snapshots.template(name) {
            Some(pinned) if pinned.contents == capture.contents => Ok(()),
            _ => snapshots.add_template(name, capture).await,
        }
    }

    /// Creates an ephemeral fork of the version of `snapshot` that is pinned here. It returns `None`
    /// if there is no such version.
    pub async fn attach_pinned(
        self,
        snapshot: &Name,
        fork: NewFork<'_>,
        options: AttachOptions,
    ) -> Result<Option<Forked<Arc<Disk>>>> {
        let Some(capture) = self.pinned(snapshot) else { return Ok(None) };
        let capture = child_of(capture, Space::Snapshot, snapshot);
        self.attach(Space::Snapshot, capture, fork, options).await.map(Some)
    }

    /// `space` says whether the capture is of a disk or of a snapshot.
    pub(super) async fn attach(
        self,
        space: Space,
        capture: Capture,
        fork: NewFork<'_>,
        options: AttachOptions,
    ) -> Result<Forked<Arc<Disk>>> {
        fork.settings.check_for_ephemeral()?;
        self.registry.check_free_on_node(fork.name)?;
        let version = options.read_only.then_some(capture.contents.uuid);
        let new = self.fork_of(&capture, fork.size_bytes)?;
        let Forked { fork: contents, not_inherited } =
            Heritage::of(space, &capture.contents).pass_on(new, fork, true)?;
        let mut pending = capture.fork(contents);
        pending.state.snapshot_version = version;
        let fork = Box::pin(self.registry.attach(fork.name, pending, options)).await?;
        Ok(Forked { fork, not_inherited })
    }

    /// Returns the contents of a new disk with the capture's root, and without settings.
    pub(super) fn fork_of(self, capture: &Capture, size_bytes: Option<u64>) -> Result<Contents> {
        let Contents { mut root, image, parent, .. } = capture.contents.clone();
        root.size_bytes = size_of_fork(&capture.contents, size_bytes)?;
        Ok(Contents { root, image, parent, ..self.services.new_contents() })
    }
}

fn child_of(mut capture: Capture, space: Space, name: &Name) -> Capture {
    capture.contents.parent = Some(format!("{space}:{name}"));
    capture
}
