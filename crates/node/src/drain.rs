//! Draining a node: detaching every disk and giving up every mirror, so that the machine can be retired.

use std::collections::{BTreeMap, BTreeSet};
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use mica_api::ErrorKind;
use mica_api::types::{Committed, Drain, Drained, Undrained};
use mica_engine::{Block, DiskStatus};
use mica_format::Name;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use crate::attachments::LossWatch;
use crate::failure::{Audience, Failure, Result};
use crate::node::Node;
use crate::reports::{describe_interrupted, last_error};
use crate::storage::drained;

/// Uploads have a limit of their own, so more disks at once would only delay the small ones.
const DISKS_AT_ONCE: usize = 16;
const PASSED: &str = "the deadline has passed.";
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// Without a deadline, a drain waits this long for the names of interrupted operations to be released.
const RELEASE_PATIENCE: Duration = Duration::from_secs(10);
/// The owners of the logs that this node mirrors get this long to choose other mirrors.
pub const MIRROR_PATIENCE: Duration = Duration::from_secs(10);
/// A deadline is capped at a century, so that adding it to the clock cannot overflow.
const LONGEST_DEADLINE: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// Detaches every disk, the smallest backlog first. With a deadline it tries again until then.
pub async fn drain(node: &Arc<Node>, request: Drain, to: Audience) -> Drained {
    let Drain { deadline_ms, delete_ephemeral } = request;
    // A full SSD must not keep the disks from being saved.
    if let Err(error) = drained::mark(&node.root, &*node.storage.engine().await) {
        tracing::error!("a restart will end this drain: {error}");
    }
    let deadline =
        deadline_ms.map(|ms| Instant::now() + Duration::from_millis(ms).min(LONGEST_DEADLINE));
    let outcomes = Mutex::new(BTreeMap::<Name, Result<Committed>>::new());
    let losses = Mutex::new(Vec::new());
    let is_over = move || deadline.is_some_and(|deadline| Instant::now() >= deadline);
    // The caller has agreed to delete only the ephemeral disks that exist now.
    let deletable: BTreeSet<_> = node
        .storage
        .engine()
        .await
        .statuses()
        .into_iter()
        .filter(|it| it.is_ephemeral && delete_ephemeral)
        .map(|it| it.name)
        .collect();
    let snapshots = node.storage.engine().await.snapshots().list().into_iter();
    let deletable_snapshots: BTreeSet<_> =
        snapshots.filter(|it| delete_ephemeral && !it.is_uploading).map(|it| it.name).collect();
    let is_kept = |disk: &DiskStatus| disk.is_ephemeral && !deletable.contains(&disk.name);
    let due = async || {
        node.storage
            .engine()
            .await
            .statuses()
            .into_iter()
            .filter(|disk| !is_kept(disk))
            .collect::<Vec<_>>()
    };
    let rounds = async {
        while !is_over() {
            let mut disks = due().await;
            disks.sort_by_key(|disk| disk.unsaved_bytes);
            let drain_one = async |name: Name| {
                let watch = LossWatch::begin(&*node.storage.engine().await, &name);
                let (node, disk, may_delete) =
                    (node.clone(), name.clone(), deletable.contains(&name));
                // The detach gets a task of its own, so that the deadline cannot cancel it halfway.
                let work = async move { drain_disk(&node, &disk, may_delete, is_over).await };
                if let Ok(outcome) = tokio::spawn(work).await {
                    if let Err(loss) = watch.check() {
                        let (name, error) = (name.to_string(), loss.message(to).into());
                        losses.lock().push(Undrained { name, unsaved_bytes: 0, error });
                    }
                    outcomes.lock().insert(name, outcome);
                }
            };
            let work: Vec<_> = disks.into_iter().map(|disk| drain_one(disk.name)).collect();
            let give_up_mirrors =
                async { node.storage.engine().await.replicas().drain(MIRROR_PATIENCE).await };
            tokio::join!(
                stream::iter(work).buffer_unordered(DISKS_AT_ONCE).count(),
                drain_snapshots(node, &deletable_snapshots),
                give_up_mirrors
            );
            let engine = node.storage.engine().await;
            if outcomes.lock().values().flatten().any(|it| it.handed_to.is_some()) {
                // A hand-over has made this node a mirror again.
                engine.replicas().drain(MIRROR_PATIENCE).await;
            }
            engine.await_interrupted_operations(RELEASE_PATIENCE).await;
            let holds_nothing = engine.snapshots().list().iter().all(|it| !it.is_uploading)
                && engine.interrupted_operations().is_empty()
                && engine.replicas().count() == 0;
            drop(engine);
            if deadline.is_none() || (holds_nothing && due().await.is_empty()) {
                return;
            }
            sleep(RETRY_PAUSE).await;
        }
    };
    tokio::select! {
        () = rounds => {}
        () = async { match deadline { Some(at) => sleep_until(at).await, None => pending().await } } => {}
    }

    let (engine, mut outcomes) = (node.storage.engine().await, outcomes.into_inner());
    let describe = |disk: DiskStatus| {
        let failure = outcomes.remove(&disk.name).and_then(Result::err);
        let failure = failure.map(|failure| failure.message(to).into());
        let otherwise = if deadline.is_some() { PASSED } else { "it was attached meanwhile." };
        let error = if is_kept(&disk) {
            ephemeral_is_kept(to)
        } else {
            failure.or(last_error(&engine, &disk, to)).unwrap_or(otherwise.into())
        };
        Undrained { name: disk.name.to_string(), unsaved_bytes: disk.unsaved_bytes, error }
    };
    let interrupted = engine.interrupted_operations().into_iter().map(|subject| {
        let name = subject.as_ref().map_or("gc".into(), |subject| subject.name.to_string());
        Undrained { name, unsaved_bytes: 0, error: describe_interrupted(subject) }
    });
    let mirrored = engine.replicas().disks().into_iter().map(|name| {
        let error = format!("this node is its mirror, and its owner has not chosen another. If that node is gone, attach the disk with {}.", to.switch("failover"));
        Undrained { name: name.to_string(), unsaved_bytes: 0, error }
    });
    let snapshots = engine.snapshots().list().into_iter().map(|it| {
        let consent = to.pick("-y".into(), to.switch("delete-ephemeral"));
        let error = match it.is_uploading {
            true => format!("the snapshot is not saved: {}", it.error.unwrap_or(PASSED.into())),
            false => format!("it is an ephemeral snapshot. Persist it, or drain with {consent}."),
        };
        Undrained { name: it.name.to_string(), unsaved_bytes: it.unsaved_bytes, error }
    });
    let left: Vec<_> = engine
        .statuses()
        .into_iter()
        .map(describe)
        .chain(interrupted)
        .chain(mirrored)
        .chain(snapshots)
        .chain(losses.into_inner())
        .collect();
    Drained { ok: left.is_empty(), detached: outcomes.into_values().flatten().collect(), left }
}

/// Finishes the uploads of snapshots, and deletes the `deletable` ones. What fails is left over.
async fn drain_snapshots(node: &Node, deletable: &BTreeSet<Name>) {
    let engine = node.storage.engine().await;
    for snapshot in engine.snapshots().list() {
        if snapshot.is_uploading {
            let _ = engine.snapshots().persist(&snapshot.name, false).await;
        } else if deletable.contains(&snapshot.name) {
            let _ = engine.snapshots().delete(&snapshot.name).await;
        }
    }
}

/// Saves the disk and detaches it. A disk that is in use stays attached, but is saved as it is now.
async fn drain_disk(
    node: &Node,
    name: &Name,
    may_delete: bool,
    is_over: impl Fn() -> bool,
) -> Result<Committed> {
    let disk = node.storage.engine().await.disk(name).ok().flatten();
    if !may_delete && disk.as_ref().is_some_and(|it| it.is_ephemeral()) {
        return Err(Failure::worded(ErrorKind::Conflict, ephemeral_is_kept));
    }
    if disk.is_some_and(|it| {
        // A hand-over waits for no upload.
        let is_moving = it.moves().and_then(|moves| moves.status()).is_some();
        !is_moving
            && it.check_persistent().is_ok()
            && it.check_running().is_ok()
            && !it.is_read_only()
    }) {
        // Only an unavailable store ends the attempt. A mount whose device has died cannot be
        // flushed, but it can still be unmounted.
        node.attachments.sync(name).await.map(drop).or_else(|error| match error.kind {
            ErrorKind::Unavailable => Err(error),
            _ => Ok(()),
        })?;
    }
    if is_over() {
        return Err(Failure::new(ErrorKind::Failed, PASSED));
    }
    node.volumes.mounted.check_no_container(name).await?;
    node.mounts.unmount_and_detach(name).await
}

fn ephemeral_is_kept(to: Audience) -> String {
    let consent = to.pick("-y".into(), to.switch("delete-ephemeral"));
    format!(
        "it is ephemeral, so a detach would delete it. Persist it, move it to another node, or drain with {consent}."
    )
}
