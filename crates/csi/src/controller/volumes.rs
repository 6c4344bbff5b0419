//! The controller's calls about volumes that exist.

use mica_api::types::{Evict, Evicted, Info, NodeState, Resize};
use tonic::{Code, Status};

use super::create::{check_same_filesystem, describe};
use super::pages::page;
use crate::access::Access;
use crate::capacity::Capacity;
use crate::daemon::{Daemon, Space, status_of, unless_missing};
use crate::parameters::{Failover, Parameters, filesystem_of, label};
use crate::spec::*;
use crate::{Result, fencing, names};

/// It is refused while a node that answers holds the disk. Snapshots and clones are not affected.
pub async fn delete(daemon: Daemon, request: DeleteVolumeRequest) -> Result<Empty> {
    let Some(name) = unless_missing(names::existing("volume_id", &request.volume_id))? else {
        return Ok(Empty {});
    };
    let refusal = match daemon.delete(Space::Disks, &name).await {
        Err(status) if status.code() == Code::FailedPrecondition => status,
        deleted => return deleted.map(|()| Empty {}),
    };
    // A lost node never unstages the volume, and no stage will take it from there.
    let disk = daemon.show(Space::Disks, &name).await?;
    let owner = disk.owner.as_ref().filter(|_| !disk.is_protected() && disk.group().is_none());
    let request = Evict { only_if_lost: true, ..eviction(&disk, owner.ok_or(refusal)?)? };
    daemon.on_disk::<Evicted>(&name, "evict", &request).await.map_err(status_of)?;
    daemon.delete(Space::Disks, &name).await.map(|()| Empty {})
}

fn eviction(disk: &Info, node: &str) -> Result<Evict> {
    let accept_loss = Failover::of(disk)? == Some(Failover::LastCommit);
    Ok(Evict { node: node.into(), accept_loss, only_if_lost: false })
}

/// The stage attaches the disk. This call only notes which owner the orchestrator has given up on.
pub async fn publish(
    daemon: Daemon,
    request: ControllerPublishVolumeRequest,
) -> Result<ControllerPublishVolumeResponse> {
    let node = names::required("node_id", &request.node_id)?;
    let sharing = Access::parse(request.volume_capability.as_ref())?.sharing;
    Parameters::of_context(&request.volume_context)?;
    let name = names::existing("volume_id", &request.volume_id)?;
    if !is_node_id(&daemon, node) {
        return Err(Status::not_found(format!("{node:?} is not the id of a mica node.")));
    }
    let disk = daemon.show(Space::Disks, &name).await?;
    Ok(ControllerPublishVolumeResponse { publish_context: fencing::given_up(&disk, sharing) })
}

/// A node that is alive has released the disk in its unstage. One that is lost keeps a volume with
/// one writer until the next stage, which then need not wait for an upload.
///
/// The stage of a volume that migrates cannot tell a lost owner from one that is still in use. Only
/// this call says that the orchestrator has given up on a node.
pub async fn unpublish(daemon: Daemon, request: ControllerUnpublishVolumeRequest) -> Result<Empty> {
    let Some(name) = unless_missing(names::existing("volume_id", &request.volume_id))? else {
        return Ok(Empty {});
    };
    let disk = daemon.find(Space::Disks, &name).await?.filter(|it| it.group().is_none());
    let Some((disk, owner)) = disk.as_ref().and_then(|it| Some((it, it.owner.as_ref()?))) else {
        return Ok(Empty {});
    };
    // A request that names no node is for all of them.
    let node = if request.node_id.is_empty() { owner } else { &request.node_id };
    let migrates = disk.labels.contains_key(label::MIGRATES);
    if is_node_id(&daemon, node) && (migrates || node != owner) {
        let evicted = daemon.on_disk::<Evicted>(&name, "evict", &eviction(disk, node)?).await;
        // Any other volume moves only within a stage, which that node may have left unfinished. If
        // its owner is lost too, a failure here would keep the orchestrator from the failover.
        if migrates {
            evicted.map_err(status_of)?;
        }
    }
    Ok(Empty {})
}

/// A node without peers is registered nowhere, so only the form of its id can be checked.
fn is_node_id(daemon: &Daemon, id: &str) -> bool {
    id.len() == daemon.status.node.len() && id.bytes().all(|it| it.is_ascii_hexdigit())
}

pub async fn validate(
    daemon: Daemon,
    request: ValidateVolumeCapabilitiesRequest,
) -> Result<ValidateVolumeCapabilitiesResponse> {
    if request.volume_capabilities.is_empty() {
        return Err(Status::invalid_argument("volume_capabilities is missing."));
    }
    let disk =
        daemon.show(Space::Disks, &names::existing("volume_id", &request.volume_id)?).await?;
    let check = || {
        Parameters::of_context(&request.volume_context)?;
        let accesses = Access::parse_all(&request.volume_capabilities)?;
        let mut pairs = accesses.iter().filter_map(|it| filesystem_of(&disk).zip(it.filesystem()));
        pairs.try_for_each(|(chosen, wanted)| check_same_filesystem(chosen, wanted))
    };
    if let Err(status) = check() {
        let message = status.message().into();
        return Ok(ValidateVolumeCapabilitiesResponse { confirmed: None, message });
    }
    // The parameters are not confirmed, since the daemon checks settings only as it applies them.
    let ValidateVolumeCapabilitiesRequest { volume_context, volume_capabilities, .. } = request;
    let confirmed = Confirmed { volume_context, volume_capabilities, ..Confirmed::default() };
    Ok(ValidateVolumeCapabilitiesResponse { confirmed: Some(confirmed), message: String::new() })
}

pub async fn list(daemon: Daemon, request: ListVolumesRequest) -> Result<ListVolumesResponse> {
    let range = (request.max_entries, request.starting_token.as_str());
    let (disks, next_token) = page(&daemon, Space::Disks, range, |_| true).await?;
    Ok(ListVolumesResponse { entries: disks.iter().map(entry).collect(), next_token })
}

pub async fn get(daemon: Daemon, request: ControllerGetVolumeRequest) -> Result<VolumeEntry> {
    Ok(entry(&daemon.show_with_owner(&names::existing("volume_id", &request.volume_id)?).await?))
}

/// The node that holds a volume reports on the rest of its condition.
fn entry(disk: &Info) -> VolumeEntry {
    let lost = disk.owner_host.as_ref().filter(|_| disk.owner_state == Some(NodeState::Down));
    let problem = lost.map(|host| format!("Node {host} holds the volume, and does not answer."));
    let status = VolumeStatus { volume_condition: Some(VolumeCondition::of(problem)) };
    VolumeEntry { volume: Some(describe(disk)), status: Some(status) }
}

pub async fn expand(
    daemon: Daemon,
    request: ControllerExpandVolumeRequest,
) -> Result<ControllerExpandVolumeResponse> {
    if request.capacity_range.is_none() {
        return Err(Status::invalid_argument("capacity_range is missing."));
    }
    let capacity = Capacity::parse(request.capacity_range.as_ref())?;
    let name = names::existing("volume_id", &request.volume_id)?;
    let mut disk = daemon.show(Space::Disks, &name).await?;
    let size = capacity.at_least(disk.size)?;
    if size > disk.size {
        disk = daemon.on_disk(&name, "resize", &Resize { size }).await.map_err(status_of)?;
    }
    // The owner has usually grown the filesystem by now. If it could not, its node's call says why.
    let capacity_bytes = disk.size as i64;
    Ok(ControllerExpandVolumeResponse { capacity_bytes, node_expansion_required: true })
}

/// The daemon applies all of the settings, or none.
pub async fn modify(daemon: Daemon, request: ControllerModifyVolumeRequest) -> Result<Empty> {
    let name = names::existing("volume_id", &request.volume_id)?;
    let parameters = Parameters::parse(&request.mutable_parameters)?;
    let disk = daemon.show(Space::Disks, &name).await?;
    if parameters.filesystem.is_some_and(|wanted| Some(wanted) != filesystem_of(&disk)) {
        return Err(Status::invalid_argument("the parameter \"fs\" of a volume cannot change."));
    }
    let settings = parameters.to_settings();
    daemon.on_disk::<Info>(&name, "settings", &settings).await.map_err(status_of)?;
    Ok(Empty {})
}
