//! How full and how healthy a staged volume is, and growing it.

use std::path::{Path, PathBuf};

use mica_api::Name;
use mica_api::types::{DiskStatus, Info, MirrorState, MoveState, Resize};
use tonic::Status;

use super::mount_table::MountTable;
use super::publish::is_alive;
use super::{blocking, real_path};
use crate::capacity::Capacity;
use crate::daemon::{Daemon, status_of};
use crate::spec::*;
use crate::{Result, names};

/// A volume on the path that a request names.
struct Found<'a> {
    name: Name,
    disk: &'a DiskStatus,
    path: PathBuf,
    /// It is false if the path has what is left of a device that has died.
    is_alive: bool,
}

impl<'a> Found<'a> {
    fn at(daemon: &'a Daemon, id: &str, path: &str) -> Result<Self> {
        names::required("volume_path", path)?;
        let name = names::existing("volume_id", id)?;
        let missing = || Status::not_found(format!("volume \"{name}\" is not on {path:?}."));
        let disk = daemon.attached(&name).ok_or_else(missing)?;
        let (path, mounts) = (real_path("", path).map_err(|_| missing())?, MountTable::read()?);
        let is_alive = match mounts.at(&path) {
            _ if is_alive(&mounts, &path, disk) => true,
            Some(mount) if mount.has_name(&name) => false,
            // The staging path of a raw block volume is an empty folder.
            None if disk.mountpoint.is_none() && path.is_dir() => true,
            _ => return Err(missing()),
        };
        Ok(Self { name, disk, path, is_alive })
    }

    fn problem(&self) -> Option<String> {
        let disk = self.disk;
        let what = match disk.state.as_str() {
            "attached" if !self.is_alive => {
                "has lost its device, and has to be staged again".into()
            }
            "attached" if disk.mirror.as_ref().is_some_and(|it| it.state == MirrorState::None) => {
                "has no mirror".into()
            }
            "attached" if disk.moving.as_ref().is_some_and(|it| it.state == MoveState::Waiting) => {
                "is moving, and waits for the other node".into()
            }
            "attached" => return None,
            state => format!("is {state}"),
        };
        let cause = disk.last_error.as_ref().map_or(".".into(), |error| format!(": {error}"));
        Some(format!("The volume {what}{cause}"))
    }
}

pub async fn stats(
    daemon: Daemon,
    request: NodeGetVolumeStatsRequest,
) -> Result<NodeGetVolumeStatsResponse> {
    let found = Found::at(&daemon, &request.volume_id, &request.volume_path)?;
    let total = found.disk.size as i64;
    let size_only = vec![VolumeUsage { total, unit: VolumeUsage::BYTES, ..VolumeUsage::default() }];
    let (usage, problem) = match found.disk.mountpoint.is_some() && found.is_alive {
        false => (size_only, found.problem()),
        true => match usage_of(&found.path).await {
            Ok(usage) => (usage, found.problem()),
            Err(status) => (size_only, found.problem().or(Some(status.message().into()))),
        },
    };
    Ok(NodeGetVolumeStatsResponse { usage, volume_condition: Some(VolumeCondition::of(problem)) })
}

async fn usage_of(path: &Path) -> Result<Vec<VolumeUsage>> {
    let (what, path) = (format!("examine {}", path.display()), path.to_owned());
    let found = blocking(what, move || Ok(rustix::fs::statvfs(path)?)).await?;
    let usage = |unit, scale: u64, counts: [u64; 3]| {
        let [total, free, available] = counts.map(|it| it.saturating_mul(scale) as i64);
        VolumeUsage { total, available, used: total - free, unit }
    };
    Ok(vec![
        usage(VolumeUsage::BYTES, found.f_frsize, [found.f_blocks, found.f_bfree, found.f_bavail]),
        usage(VolumeUsage::INODES, 1, [found.f_files, found.f_ffree, found.f_favail]),
    ])
}

/// A resize to the disk's present size still grows its device and its filesystem.
pub async fn expand(
    daemon: Daemon,
    request: NodeExpandVolumeRequest,
) -> Result<NodeExpandVolumeResponse> {
    let Found { name, disk, .. } = Found::at(&daemon, &request.volume_id, &request.volume_path)?;
    let size = Capacity::parse(request.capacity_range.as_ref())?.at_least(disk.size)?;
    let grown: Info = daemon.on_disk(&name, "resize", &Resize { size }).await.map_err(status_of)?;
    match grown.note {
        Some(left_to_do) => Err(Status::failed_precondition(left_to_do)),
        None => Ok(NodeExpandVolumeResponse { capacity_bytes: grown.size as i64 }),
    }
}
