//! Both ends of the requests that a node passes to the peer that holds their disk.

use std::sync::{Arc, Weak};

use async_trait::async_trait;
use mica_api::ErrorKind;
use mica_api::types::{Committed, Info};
use mica_engine::settings::Edit;
use mica_engine::{CallHandler, Disk};
use mica_format::record::{Contents, Holder};
use mica_format::{Id, Name};
use mica_store::Subject;
use serde::Serialize;
use serde_json::Value;

use super::call::{Call, Server};
use super::groups;
use crate::attachments::eviction::Eviction;
use crate::audit::{Act, callers};
use crate::catalog::rights;
use crate::failure::{Audience, Failure, Result};
use crate::mounts::pending;
use crate::node::Node;
use crate::peers::calls::{PeerAnswer, PeerCall, UnsavedBytes};
use crate::peers::owners::{self, Asked};

/// Saves a disk, wherever it is attached.
pub async fn sync(call: &Call) -> Result<Committed> {
    let name = call.name()?;
    let for_owner = PeerCall::Sync { disk: name.to_string() };
    let asked = owners::ask(&*call.storage.engine().await, &name, &for_owner).await?;
    match asked {
        Asked::Done(synced) => Ok(synced),
        Asked::Left(unanswered) => {
            let synced = call.attachments.sync(&call.watch_upload().await?).await;
            synced.map_err(|failure| unanswered.explain(failure))
        }
    }
}

/// Edits a disk, wherever it is attached.
pub async fn edit(call: &Call, edit: Edit) -> Result<Info> {
    let (own, note) = Box::pin(groups::edit_shared_settings(call, edit)).await?;
    let info = match own {
        Edit::Set(pairs) if pairs.is_empty() && note.is_some() => {
            call.reports.show(&Subject::disk(&call.name()?), call.audience).await?
        }
        own => edit_own_settings(call, own).await?,
    };
    Ok(Info { note: info.note.clone().or(note), ..info })
}

async fn edit_own_settings(call: &Call, edit: Edit) -> Result<Info> {
    let (name, disk) = (call.name()?, call.target.clone());
    let for_owner = match edit.clone() {
        Edit::Resize(size) => PeerCall::Resize { disk, size },
        Edit::Set(pairs) => PeerCall::Set { disk, pairs },
    };
    let engine = call.storage.engine().await;
    if !owners::is_held_here(&engine, &name) {
        // An edit that could never work is refused as such, even while the store is down.
        edit.apply(&mut Contents::default())?;
    }
    rights::check_edit(&engine, &name, &edit).await?;
    let asked = owners::ask(&engine, &name, &for_owner).await?;
    drop(engine);
    match asked {
        Asked::Done(info) => {
            // The owner's device or socket means nothing on this node.
            let attached = call.reports.status(call.audience).await.disks;
            let attachment = attached.into_iter().find(|it| it.name == name.as_str());
            Ok(Info { attachment, ..info })
        }
        Asked::Left(unanswered) => {
            let edited = call.catalog.edit(&name, edit).await;
            call.describe(edited.map_err(|failure| unanswered.explain(failure))).await
        }
    }
}

/// The engine holds this, and the server holds the engine.
struct Handler(Weak<Server>);

/// Has the server answer the calls of other nodes.
pub async fn answer_peers(server: &Arc<Server>) {
    server.node.storage.answer_calls(Arc::new(Handler(Arc::downgrade(server)))).await;
}

#[async_trait]
impl CallHandler for Handler {
    async fn answer(&self, caller: &Holder, call: &[u8]) -> Vec<u8> {
        let server = self.0.upgrade().filter(|server| !server.control.is_ending.initialized());
        let answer = match (server, PeerCall::decode(call)) {
            (None, _) => PeerAnswer::Refused("is stopping or restarting".into()),
            (_, Err(_)) => PeerAnswer::Refused(format!(
                "does not understand the request, and runs version {}",
                env!("CARGO_PKG_VERSION")
            )),
            (Some(server), Ok(call)) => {
                audited(&server.node, caller, call).await.unwrap_or_else(PeerAnswer::Failed)
            }
        };
        serde_json::to_vec(&answer).expect("an answer is JSON already")
    }
}

/// Puts every call into the audit log, except those that only ask.
async fn audited(node: &Node, caller: &Holder, call: PeerCall) -> Result<PeerAnswer<Value>> {
    use PeerCall::{AwaitMount, MountOptions, Unsaved};
    if matches!(call, Unsaved { .. } | AwaitMount { .. } | MountOptions { .. }) {
        return carry_out(node, call).await;
    }
    // A call is an object with one field, which has the call's name.
    let encoded = serde_json::json!(call);
    let (action, fields) = encoded.as_object().and_then(|it| it.iter().next()).unzip();
    let mut fields = fields.cloned().unwrap_or_default();
    if let PeerCall::SnapshotDisks { request } = &call {
        fields = serde_json::json!(request.snapshots);
    }
    let disk = fields["disk"].as_str().or(fields["group"].as_str()).unwrap_or_default().to_owned();
    if let PeerCall::Set { pairs, .. } = &call {
        fields = pairs.iter().cloned().collect();
    }
    let act = Act::new(callers::peer(caller), action.map_or("call", String::as_str), disk);
    let begun = node.storage.audit().begin(act.asking(fields)).await;
    let answer = carry_out(node, call).await;
    match &answer {
        Ok(PeerAnswer::Done(reply)) => begun.end(Ok(reply)).await,
        Ok(_) => begun.end(Err(&ErrorKind::NotFound.error("this node does not hold it."))).await,
        Err(failure) => begun.end(Err(&failure.to_error(Audience::CommandLine))).await,
    }
    answer
}

/// Nothing here asks another node, so a call cannot go round in circles.
async fn carry_out(node: &Node, call: PeerCall) -> Result<PeerAnswer<Value>> {
    match call {
        PeerCall::Sync { disk } => {
            let Some(disk) = held(node, &disk).await? else { return Ok(PeerAnswer::NotHeld) };
            done(node.attachments.sync(disk.name()).await?)
        }
        PeerCall::Commit { disk } => {
            let Some(disk) = held(node, &disk).await? else { return Ok(PeerAnswer::NotHeld) };
            let head = match node.filesystems.commit_frozen(Some(disk.clone())).await? {
                Some(head) => head,
                None => disk.sync().await?,
            };
            done(Committed::new(disk.name(), head.id))
        }
        PeerCall::Resize { disk, size } => edit_held(node, &disk, Edit::Resize(size)).await,
        PeerCall::Set { disk, pairs } => edit_held(node, &disk, Edit::Set(pairs)).await,
        PeerCall::AwaitMount { disk } => {
            done(pending::until_mounted(&node.mounts, &disk.parse()?).await?)
        }
        PeerCall::MountOptions { disk } => {
            done(node.filesystems.record(&disk.parse()?).map(|it| it.options).unwrap_or_default())
        }
        PeerCall::Evict { disk, node: evicted, only_if_lost } => {
            let (attachments, name) = (&node.attachments, &disk.parse()?);
            let Some(node) = Id::parse(&evicted) else { return Ok(PeerAnswer::NotHeld) };
            let is_held =
                Eviction { attachments, name, node, only_if_lost }.carry_out_here().await?;
            if is_held { done(()) } else { Ok(PeerAnswer::NotHeld) }
        }
        PeerCall::EditGroup { group, edit } => {
            done(Box::pin(node.groups.edit(&group.parse()?, edit)).await?)
        }
        PeerCall::SnapshotDisks { request } => {
            done(groups::snapshot_here(node, request, Audience::Api).await?)
        }
        PeerCall::Unsaved { prefix } => {
            let engine = node.storage.engine().await;
            let mut disks = engine.disks();
            disks.retain(|it| it.name().as_str().starts_with(&prefix));
            disks.retain(|it| owners::answers_for(&engine, it));
            let unsaved = disks.iter().map(|it| (it.name().to_string(), it.status().unsaved_bytes));
            done(unsaved.collect::<UnsavedBytes>())
        }
    }
}

async fn edit_held(node: &Node, disk: &str, edit: Edit) -> Result<PeerAnswer<Value>> {
    let Some(disk) = held(node, disk).await? else { return Ok(PeerAnswer::NotHeld) };
    let edited = node.catalog.edit(disk.name(), edit).await?;
    done(Info { attachment: None, ..node.reports.show_changed(edited, Audience::Api).await })
}

/// Returns the store's disk of that name, if this node holds it.
async fn held(node: &Node, disk: &str) -> Result<Option<Arc<Disk>>> {
    let name: Name = disk.parse()?;
    let engine = node.storage.engine().await;
    Ok(engine.disk(&name)?.filter(|disk| owners::answers_for(&engine, disk)))
}

fn done(answer: impl Serialize) -> Result<PeerAnswer<Value>> {
    let encoded = serde_json::to_value(answer);
    encoded.map(PeerAnswer::Done).map_err(|error| Failure::new(ErrorKind::Failed, error))
}
