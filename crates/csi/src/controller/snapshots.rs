//! Snapshots of single volumes.

use mica_api::types::{CreateSnapshot, Info};
use tonic::Status;

use super::pages::page;
use crate::daemon::{Daemon, Space, unless_missing};
use crate::parameters::{label, snapshot_labels};
use crate::spec::*;
use crate::{Result, names};

/// It returns when the store has the snapshot, so any node can restore it at once.
pub async fn create(daemon: Daemon, request: CreateSnapshotRequest) -> Result<SnapshotEntry> {
    let name = names::mapped(names::required("name", &request.name)?);
    let volume = names::required("source_volume_id", &request.source_volume_id)?;
    let mut labels = labels_for(&request.name, [volume], &request.parameters)?;
    let digest = labels.get(label::REQUEST).cloned();
    let snapshot = match daemon.find(Space::Snapshots, &name).await? {
        Some(snapshot) => snapshot,
        None => {
            let disk = names::existing("source_volume_id", volume)?.to_string();
            labels.insert(label::VOLUME.into(), disk.clone());
            let [last_commit, replace, ephemeral, no_wait] = [false; 4];
            let create = CreateSnapshot { disk, labels, last_commit, replace, ephemeral, no_wait };
            daemon.create(Space::Snapshots, &name, &create).await?
        }
    };
    if snapshot.labels.get(label::REQUEST) != digest.as_ref() {
        return Err(Status::already_exists(format!(
            "snapshot \"{name}\" exists, and was not made of this volume with these parameters. Choose another name."
        )));
    }
    Ok(entry(&snapshot))
}

/// Returns the labels that the parameters ask for, and the digest of the request.
pub fn labels_for<'a>(
    name: &'a str,
    volumes: impl IntoIterator<Item = &'a str>,
    parameters: &Map,
) -> Result<Map> {
    let mut labels = snapshot_labels(parameters)?;
    let asked = names::digest(labels.iter().flat_map(|(key, value)| [key.as_str(), value]));
    let volumes = names::digest(volumes);
    labels.insert(label::REQUEST.into(), names::digest([name, &volumes, &asked]));
    Ok(labels)
}

/// The volumes that were restored from the snapshot are not affected.
pub async fn delete(daemon: Daemon, request: DeleteSnapshotRequest) -> Result<Empty> {
    let Some(snapshot) = find(&daemon, &request.snapshot_id).await? else { return Ok(Empty {}) };
    if let Some(group) = snapshot.labels.get(label::GROUP) {
        return Err(Status::invalid_argument(format!(
            "snapshot \"{}\" is part of the group snapshot {group:?}. Delete that instead.",
            snapshot.name
        )));
    }
    let name = names::existing("snapshot_id", &snapshot.name)?;
    daemon.delete(Space::Snapshots, &name).await.map(|()| Empty {})
}

pub async fn get(daemon: Daemon, request: GetSnapshotRequest) -> Result<SnapshotEntry> {
    Ok(entry(&show(&daemon, &request.snapshot_id).await?))
}

pub async fn list(daemon: Daemon, request: ListSnapshotsRequest) -> Result<ListSnapshotsResponse> {
    let volume = &request.source_volume_id;
    let wanted = |snapshot: &Info| volume.is_empty() || volume_of(snapshot) == volume;
    let range = (request.max_entries, request.starting_token.as_str());
    let (snapshots, next_token) = match request.snapshot_id.as_str() {
        "" => page(&daemon, Space::Snapshots, range, wanted).await?,
        id => (find(&daemon, id).await?.into_iter().filter(wanted).collect(), String::new()),
    };
    Ok(ListSnapshotsResponse { entries: snapshots.iter().map(entry).collect(), next_token })
}

pub async fn show(daemon: &Daemon, id: &str) -> Result<Info> {
    daemon.show(Space::Snapshots, &names::existing("snapshot_id", id)?).await
}

async fn find(daemon: &Daemon, id: &str) -> Result<Option<Info>> {
    unless_missing(show(daemon, id).await)
}

fn entry(snapshot: &Info) -> SnapshotEntry {
    SnapshotEntry { snapshot: Some(describe(snapshot)) }
}

pub fn describe(snapshot: &Info) -> Snapshot {
    let created: jiff::Timestamp = snapshot.created.parse().unwrap_or_default();
    let (seconds, nanos) = (created.as_second(), created.subsec_nanosecond());
    Snapshot {
        size_bytes: snapshot.size as i64,
        snapshot_id: snapshot.name.clone(),
        source_volume_id: volume_of(snapshot).into(),
        creation_time: Some(Timestamp { seconds, nanos }),
        ready_to_use: snapshot.saved,
        group_snapshot_id: snapshot.labels.get(label::GROUP).cloned().unwrap_or_default(),
    }
}

/// Every snapshot needs a source, so one that was imported stands for its own.
fn volume_of(snapshot: &Info) -> &str {
    let parent = || snapshot.parent.as_ref()?.strip_prefix("disk:")?.split('@').next();
    snapshot.labels.get(label::VOLUME).map(String::as_str).or_else(parent).unwrap_or(&snapshot.name)
}
