//! Snapshots of several volumes at one instant.
//!
//! The store has no record of a group snapshot. Its members' names share a prefix, and their labels
//! say how many they are and which attempt has taken them.

use std::collections::BTreeSet;

use mica_api::Name;
use mica_api::types::{Filter, Info, SnapshotDisks};
use tonic::Status;

use super::snapshots::{describe, labels_for};
use crate::daemon::{Daemon, Space, status_of, unless_missing};
use crate::parameters::label;
use crate::spec::*;
use crate::{Result, names};

pub fn capabilities() -> ServiceCapabilities {
    ServiceCapabilities::of(&[group_controller_can::CREATE_DELETE_GET_VOLUME_GROUP_SNAPSHOT])
}

pub async fn create(
    daemon: Daemon,
    request: CreateVolumeGroupSnapshotRequest,
) -> Result<GroupSnapshotEntry> {
    let id = names::mapped(names::required("name", &request.name)?);
    let volumes = request.source_volume_ids.iter().map(|it| names::existing("a volume id", it));
    let volumes: BTreeSet<Name> = volumes.collect::<Result<_>>()?;
    if volumes.is_empty() {
        return Err(Status::invalid_argument("source_volume_ids is missing."));
    }
    let mut labels =
        labels_for(&request.name, volumes.iter().map(Name::as_str), &request.parameters)?;
    let found = Group::find(&daemon, id).await?;
    if found.members.iter().any(|it| it.labels.get(label::REQUEST) != labels.get(label::REQUEST)) {
        return Err(Status::already_exists(format!(
            "group snapshot \"{}\" exists, and was not made of these volumes with these parameters. Choose another name.",
            found.id
        )));
    }
    if found.is_whole() {
        return Ok(found.describe());
    }
    // What an interrupted attempt has left is of another instant than the rest would be.
    found.delete(&daemon).await?;
    labels.extend([
        (label::GROUP.into(), found.id.to_string()),
        (label::GROUP_SIZE.into(), volumes.len().to_string()),
        (label::GROUP_ATTEMPT.into(), jiff::Timestamp::now().to_string()),
    ]);
    let member = |it: &Name| (it.to_string(), names::group_member(&found.id, it));
    let snapshots: Map = volumes.iter().map(member).collect();
    let request = SnapshotDisks { snapshots, labels, ..SnapshotDisks::default() };
    let members = daemon.post("group-snapshots", &request).await.map_err(status_of)?;
    Ok(Group::new(found.id, members).describe())
}

pub async fn get(
    daemon: Daemon,
    request: GetVolumeGroupSnapshotRequest,
) -> Result<GroupSnapshotEntry> {
    let id = names::existing("group_snapshot_id", &request.group_snapshot_id)?;
    let found = Group::find(&daemon, id).await?;
    if !found.is_whole() {
        return Err(Status::not_found(format!("there is no group snapshot \"{}\".", found.id)));
    }
    found.check_members(&request.snapshot_ids).map(|()| found.describe())
}

pub async fn delete(daemon: Daemon, request: DeleteVolumeGroupSnapshotRequest) -> Result<Empty> {
    let id = names::existing("group_snapshot_id", &request.group_snapshot_id);
    let Some(id) = unless_missing(id)? else { return Ok(Empty {}) };
    let found = Group::find(&daemon, id).await?;
    found.check_members(&request.snapshot_ids)?;
    found.delete(&daemon).await.map(|()| Empty {})
}

/// As much of a group snapshot as exists.
struct Group {
    id: Name,
    members: Vec<Info>,
}

impl Group {
    fn new(id: Name, mut members: Vec<Info>) -> Self {
        members.sort_by(|a, b| a.name.cmp(&b.name));
        Self { id, members }
    }

    async fn find(daemon: &Daemon, id: Name) -> Result<Self> {
        let label = Some(format!("{}={id}", label::GROUP));
        let filter = Filter { prefix: names::group_prefix(&id), label, ..Filter::default() };
        Ok(Self::new(id, daemon.list(Space::Snapshots, &filter).await?))
    }

    fn is_whole(&self) -> bool {
        let Some(first) = self.members.first() else { return false };
        let attempt = first.labels.get(label::GROUP_ATTEMPT);
        first.labels.get(label::GROUP_SIZE) == Some(&self.members.len().to_string())
            && (self.members.iter())
                .all(|it| it.saved && it.labels.get(label::GROUP_ATTEMPT) == attempt)
    }

    /// The caller may list members that an interrupted delete has removed already, or none at all.
    fn check_members(&self, given: &[String]) -> Result<()> {
        let prefix = names::group_prefix(&self.id);
        let agree = given.iter().all(|it| it.starts_with(&prefix))
            && self.members.iter().all(|it| given.contains(&it.name));
        if !agree && !given.is_empty() && !self.members.is_empty() {
            return Err(Status::invalid_argument(format!(
                "snapshot_ids does not list the members of group snapshot \"{}\".",
                self.id
            )));
        }
        Ok(())
    }

    async fn delete(&self, daemon: &Daemon) -> Result<()> {
        for member in &self.members {
            daemon.delete(Space::Snapshots, &names::existing("a member", &member.name)?).await?;
        }
        Ok(())
    }

    fn describe(&self) -> GroupSnapshotEntry {
        let snapshots: Vec<_> = self.members.iter().map(describe).collect();
        let group = VolumeGroupSnapshot {
            group_snapshot_id: self.id.to_string(),
            creation_time: snapshots.first().and_then(|it| it.creation_time.clone()),
            ready_to_use: snapshots.iter().all(|it| it.ready_to_use),
            snapshots,
        };
        GroupSnapshotEntry { group_snapshot: Some(group) }
    }
}
