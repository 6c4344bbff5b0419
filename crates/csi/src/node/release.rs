//! Unstaging a volume, so that another node can have it.

use std::time::SystemTime;

use mica_api::types::{Committed, DiskStatus, Info, Rescue, Unmounted};
use mica_api::{ErrorKind, Name};
use tonic::Status;

use super::mount_table::MountTable;
use super::real_path;
use crate::daemon::{Daemon, status_of, unless_missing};
use crate::spec::{Empty, NodeUnstageVolumeRequest};
use crate::{Result, names};

/// It succeeds only once the store or the next node has every write. Until then the orchestrator
/// keeps the volume on this node, and tries again.
pub async fn unstage(daemon: Daemon, request: NodeUnstageVolumeRequest) -> Result<Empty> {
    let path = real_path("staging_target_path", &request.staging_target_path)?;
    let Some(name) = unless_missing(names::existing("volume_id", &request.volume_id))? else {
        return Ok(Empty {});
    };
    if let Some(disk) = daemon.attached(&name) {
        let mounts = MountTable::read()?;
        let is_elsewhere = disk.mountpoint.is_some() && mounts.filesystem_at(&path, disk).is_none();
        if is_elsewhere || disk.ephemeral {
            return Ok(Empty {});
        }
        if let Some(target) = mounts.published(disk, &path) {
            return Err(Status::failed_precondition(format!(
                "volume \"{name}\" is still published on {}. Unpublish it first.",
                target.display()
            )));
        }
    }
    release(&daemon, &name, IfInDoubt::Wait).await.map(|()| Empty {})
}

/// What to do with a fenced copy while its new owner may not have saved the writes that it took over.
#[derive(Clone, Copy, PartialEq)]
pub enum IfInDoubt {
    Wait,
    /// This is for an owner that the orchestrator has given up on, which may never save them.
    Rescue,
}

/// Unmounts and detaches the disk. The daemon is asked even if it does not list the disk, because it
/// may still be attaching it for a driver that was killed.
pub async fn release(daemon: &Daemon, name: &Name, in_doubt: IfInDoubt) -> Result<()> {
    let error = match daemon.on_disk::<Unmounted>(name, "unmount", &()).await {
        Ok(unmounted) => {
            unmounted.warning.iter().for_each(|warning| tracing::warn!("{warning}"));
            return Ok(());
        }
        Err(error) => error,
    };
    match daemon.attached_now(name).await? {
        // After a failure, the disk may be gone from the list while this node's claim remains.
        None if !matches!(error.kind, ErrorKind::Unavailable | ErrorKind::Failed) => Ok(()),
        Some(disk) if is_fenced(&disk) => match clear_fenced(daemon, name, &disk, in_doubt).await {
            // The driver's own search for old copies may have discarded this one meanwhile.
            Err(_) if daemon.attached_now(name).await?.is_none() => Ok(()),
            cleared => cleared,
        },
        // It is the bucket that is missing. An orchestrator must not take the volume for gone.
        _ if error.kind == ErrorKind::NotFound => Err(Status::unavailable(error.message)),
        _ => Err(status_of(error)),
    }
}

pub fn is_fenced(disk: &DiskStatus) -> bool {
    disk.state == "fenced"
}

/// Gets rid of this node's copy of a disk that another node has taken over. If the new owner may
/// lack flushed writes, the copy becomes a disk of its own, for a person to look at.
async fn clear_fenced(
    daemon: &Daemon,
    name: &Name,
    disk: &DiskStatus,
    in_doubt: IfInDoubt,
) -> Result<()> {
    match daemon.on_disk::<Committed>(name, "discard-superseded", &()).await {
        Err(error) if error.kind == ErrorKind::Refused => {}
        Err(error) if error.kind == ErrorKind::Unavailable && in_doubt == IfInDoubt::Rescue => {}
        discarded => return discarded.map(drop).map_err(status_of),
    }
    if disk.unsaved_bytes == 0 {
        return daemon.on_disk::<Committed>(name, "detach", &()).await.map(drop).map_err(status_of);
    }
    let seconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let rescue = Rescue { new_name: format!("{:.45}.rescued-{seconds}", name.as_str()) };
    let rescued: Info = daemon.on_disk(name, "rescue", &rescue).await.map_err(|error| {
        if error.kind == ErrorKind::Unavailable {
            return status_of(error);
        }
        Status::failed_precondition(format!(
            "volume \"{name}\" has writes here that its new node may lack, and they cannot be rescued: {error} To give them up, use `mica disk detach {name} --discard`."
        ))
    })?;
    tracing::warn!(
        "the writes that volume \"{name}\" may have lost are in disk \"{}\"",
        rescued.name
    );
    Ok(())
}
