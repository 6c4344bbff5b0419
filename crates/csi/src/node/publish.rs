//! Publishing a staged volume on a workload's target path, and taking it away again.

use std::path::{Path, PathBuf};

use mica_api::Name;
use mica_api::types::DiskStatus;
use tonic::Status;

use super::mount_table::{Mount, MountTable};
use super::stage::share;
use super::{bind, blocking, real_path};
use crate::access::{Access, Sharing};
use crate::daemon::{Daemon, Space, unless_missing};
use crate::spec::{Empty, NodePublishVolumeRequest, NodeUnpublishVolumeRequest};
use crate::{Result, names};

pub async fn publish(daemon: Daemon, request: NodePublishVolumeRequest) -> Result<Empty> {
    let target = real_path("target_path", &request.target_path)?;
    let access = Access::parse(request.volume_capability.as_ref())?;
    let name = names::existing("volume_id", &request.volume_id)?;
    let staging = real_path("staging_target_path", &request.staging_target_path)
        .map_err(|status| Status::failed_precondition(status.message()))?;
    let Some(disk) = daemon.attached(&name) else {
        daemon.show(Space::Disks, &name).await?;
        return Err(not_staged(&name, &staging));
    };
    if !matches!(disk.state.as_str(), "attached" | "behind") {
        return Err(Status::failed_precondition(disk.last_error.as_ref().unwrap_or(&disk.state)));
    }
    let mounts = MountTable::read()?;
    let source = Source::find(&mounts, &name, disk, &staging, &access)?;
    let is_staged_read_only = matches!(source, Source::Filesystem(staged) if staged.is_read_only);
    let read_only = is_read_only(&access, request.readonly)? || is_staged_read_only;
    match mounts.at(&target) {
        Some(mount) if source.is_shown_by(mount) && mount.is_read_only == read_only => {
            return Ok(Empty {});
        }
        // This is left from a device that has died. The volume has been staged again since.
        Some(mount) if mount.has_name(&name) && !is_alive(&mounts, &target, disk) => {
            unmount(&target).await?
        }
        Some(_) => {
            return Err(Status::already_exists(format!(
                "{} has another volume, or this one with other options.",
                target.display()
            )));
        }
        None => {}
    }
    if access.sharing == Sharing::OneWorkload
        && let Some(other) = mounts.published(disk, &staging)
    {
        return Err(Status::failed_precondition(format!(
            "volume \"{name}\" is for a single workload, and is published on {}.",
            other.display()
        )));
    }
    if let Some(id) = access.mount.and_then(|it| it.group).filter(|_| !read_only) {
        share(&staging, id).await?;
    }
    let (what, from) = (format!("publish on {}", target.display()), source.path());
    blocking(what, move || bind::bind(&from, &target, read_only)).await.map(|()| Empty {})
}

pub async fn unpublish(daemon: Daemon, request: NodeUnpublishVolumeRequest) -> Result<Empty> {
    let target = real_path("target_path", &request.target_path)?;
    let name = unless_missing(names::existing("volume_id", &request.volume_id))?;
    let mounts = MountTable::read()?;
    if let Some(mount) = mounts.at(&target) {
        let is_own = |name: &Name| {
            mount.has_name(name)
                || daemon.attached(name).is_some_and(|disk| is_alive(&mounts, &target, disk))
        };
        if !name.as_ref().is_some_and(is_own) {
            return Err(Status::failed_precondition(format!(
                "what is mounted on {} is not this volume.",
                target.display()
            )));
        }
        unmount(&target).await?;
    }
    let what = format!("remove {}", target.display());
    blocking(what, move || bind::remove_target(&target)).await.map(|()| Empty {})
}

/// What a publish binds to its target.
enum Source<'a> {
    Filesystem(&'a Mount),
    Device(&'a DiskStatus, &'a Path),
}

impl<'a> Source<'a> {
    fn find(
        mounts: &'a MountTable,
        name: &Name,
        disk: &'a DiskStatus,
        staging: &Path,
        access: &Access,
    ) -> Result<Self> {
        let source = match access.mount {
            // A bind of the bare staging folder would send the workload's writes to the host's disk.
            Some(_) => mounts.filesystem_at(staging, disk).map(Self::Filesystem),
            None if disk.mountpoint.is_some() => None,
            None => disk.path.as_deref().map(|path| Self::Device(disk, path)),
        };
        source.ok_or_else(|| not_staged(name, staging))
    }

    fn path(&self) -> PathBuf {
        match self {
            Self::Filesystem(staged) => staged.path.clone(),
            Self::Device(_, path) => path.into(),
        }
    }

    fn is_shown_by(&self, mount: &Mount) -> bool {
        match self {
            Self::Filesystem(staged) => mount.has_content_of(staged),
            Self::Device(disk, _) => mount.is_device_of(disk),
        }
    }
}

fn is_read_only(access: &Access, is_asked_for: bool) -> Result<bool> {
    match &access.mount {
        _ if access.sharing == Sharing::Readers => Ok(true),
        Some(mount) => Ok(is_asked_for || mount.is_read_only),
        // A read-only mount of a device node does not keep anyone from writing to the device.
        None if is_asked_for => Err(Status::failed_precondition(
            "a raw block volume is read-only only with a read-only access mode.",
        )),
        None => Ok(false),
    }
}

/// Whether the path has the disk's present filesystem or device.
pub(super) fn is_alive(mounts: &MountTable, path: &Path, disk: &DiskStatus) -> bool {
    mounts.filesystem_at(path, disk).is_some()
        || mounts.at(path).is_some_and(|mount| mount.is_device_of(disk))
}

async fn unmount(target: &Path) -> Result<()> {
    let (what, target) = (format!("unmount {}", target.display()), target.to_owned());
    blocking(what, move || bind::unmount(&target)).await
}

fn not_staged(name: &Name, staging: &Path) -> Status {
    Status::failed_precondition(format!(
        "volume \"{name}\" is not staged on {} for this kind of access. Stage it first.",
        staging.display()
    ))
}
