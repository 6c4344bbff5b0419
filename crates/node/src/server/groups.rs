//! The routes of consistency groups. The node that holds the disks carries out each request.

use mica_api::ErrorKind;
use mica_api::types::{
    CreateGroup, Deleted, GroupInfo, GroupMember, Info, SnapshotDisks, SnapshotGroup,
};
use mica_engine::settings::{Edit, normalize_key};
use mica_format::Name;
use mica_format::group::{Membership, SHARED_SETTINGS};
use mica_format::record::Contents;
use mica_store::Subject;

use super::call::Call;
use super::table::Table;
use crate::catalog::{Changed, summary};
use crate::failure::{Audience, Failure, Result};
use crate::groups::{Pause, parse_names};
use crate::node::Node;
use crate::peers::calls::{GroupEdit, PeerCall};
use crate::peers::owners::{self, Asked};

pub fn routes(table: &mut Table) {
    table.json("GET /groups listGroups", "List the consistency groups", async |call, ()| {
        call.groups.list().await
    });
    table.json("GET /groups/{name} showGroup", "Describe a consistency group", async |call, ()| {
        let name = call.name()?;
        Ok(call.groups.find(&name).await?.describe(&name))
    });
    table.json(
        "PUT /groups/{name} createGroup",
        "Have disks saved and taken over at one instant",
        async |call, CreateGroup { disks }| {
            edit(&call, &call.name()?, GroupEdit::Create(disks)).await
        },
    );
    table.json(
        "POST /groups/{name}/add addToGroup",
        "Add a disk to a consistency group",
        async |call, GroupMember { disk }| edit(&call, &call.name()?, GroupEdit::Add(disk)).await,
    );
    table.json(
        "POST /groups/{name}/remove removeFromGroup",
        "Take a disk out of a consistency group",
        async |call, GroupMember { disk }| {
            edit(&call, &call.name()?, GroupEdit::Remove(disk)).await
        },
    );
    table.json(
        "DELETE /groups/{name} deleteGroup",
        "Delete a consistency group, and keep its disks",
        async |call, ()| {
            edit(&call, &call.name()?, GroupEdit::Delete).await?;
            Ok(Deleted { name: call.target, deleted: true })
        },
    );
    table.json(
        "POST /groups/{name}/snapshot snapshotGroup",
        "Take a snapshot of each member, at one instant",
        async |call, SnapshotGroup { name, labels, no_wait }| {
            let prefix: Name = name.parse()?;
            let members = call.groups.find(&call.name()?).await?.members;
            let names = members.iter().map(|disk| member_snapshot(&prefix, disk));
            let snapshots = names.collect::<Result<_>>()?;
            snapshot(&call, SnapshotDisks { snapshots, labels, no_wait }).await
        },
    );
    table.json(
        "POST /group-snapshots snapshotDisks",
        "Take a snapshot of each of several disks, at one instant",
        async |call, request: SnapshotDisks| snapshot(&call, request).await,
    );
}

fn member_snapshot(prefix: &Name, disk: &Name) -> Result<(String, String)> {
    let snapshot = format!("{prefix}.{disk}");
    match snapshot.parse::<Name>() {
        Ok(_) => Ok((disk.to_string(), snapshot)),
        Err(_) => Err(Failure::new(
            ErrorKind::Usage,
            format!(
                "the snapshot of disk \"{disk}\" would be \"{snapshot}\", which is longer than 64 characters. Choose a shorter name."
            ),
        )),
    }
}

async fn edit(call: &Call, group: &Name, edit: GroupEdit) -> Result<GroupInfo> {
    let for_owner = PeerCall::EditGroup { group: group.to_string(), edit: edit.clone() };
    let disks = call.groups.plan(group, &edit).await?.concat();
    let asked = owners::ask_about_any(&*call.storage.engine().await, &disks, &for_owner).await?;
    match asked {
        Asked::Done(info) => Ok(info),
        Asked::Left(unanswered) => {
            Box::pin(call.groups.edit(group, edit)).await.map_err(|it| unanswered.explain(it))
        }
    }
}

/// If the disk is in a group, this applies the part of `change` that all members share. It returns the
/// rest, and a note.
pub async fn edit_shared_settings(call: &Call, change: Edit) -> Result<(Edit, Option<String>)> {
    let is_shared = |(key, _): &(String, String)| SHARED_SETTINGS.contains(&&*normalize_key(key));
    let pairs = match &change {
        Edit::Set(pairs) if pairs.iter().any(is_shared) => pairs.clone(),
        _ => return Ok((change, None)),
    };
    change.apply(&mut Contents::default())?;
    let (engine, name) = (call.storage.engine().await, call.name()?);
    let membership = match engine.disk(&name)? {
        Some(disk) => disk.membership(),
        None => Membership::of(&summary::find(&engine, &Subject::disk(&name)).await?.head.contents),
    };
    drop(engine);
    let Some(Membership { group, .. }) = membership else { return Ok((change, None)) };
    let (shared, own): (Vec<_>, Vec<_>) = pairs.into_iter().partition(is_shared);
    let keys: Vec<_> = shared.iter().map(|(key, _)| normalize_key(key)).collect();
    edit(call, &group, GroupEdit::Set(shared)).await?;
    Ok((
        Edit::Set(own),
        Some(format!("All disks of group \"{group}\" share {}.", keys.join(" and "))),
    ))
}

async fn snapshot(call: &Call, request: SnapshotDisks) -> Result<Vec<Info>> {
    let disks: Vec<_> = parse_names(&request.snapshots)?.into_keys().collect();
    let for_owner = PeerCall::SnapshotDisks { request: request.clone() };
    let asked = owners::ask_about_any(&*call.storage.engine().await, &disks, &for_owner).await?;
    match asked {
        Asked::Done(taken) => Ok(taken),
        Asked::Left(unanswered) => {
            snapshot_here(call, request, call.audience).await.map_err(|it| unanswered.explain(it))
        }
    }
}

pub async fn snapshot_here(node: &Node, request: SnapshotDisks, to: Audience) -> Result<Vec<Info>> {
    let (names, labels) = (parse_names(&request.snapshots)?, |_: &Name| request.labels.clone());
    let taking = node.joint_snapshots.take(&names, &labels, Pause::Freeze, !request.no_wait);
    let mut described = Vec::new();
    for summary in Box::pin(taking).await? {
        described.push(node.reports.show_changed(Changed { summary, note: None }, to).await);
    }
    Ok(described)
}
