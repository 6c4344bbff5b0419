//! Emptying a node.

use std::collections::{BTreeMap, BTreeSet};
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use mica_engine::{Block, DiskStatus};
use mica_format::Name;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use crate::api::Service;
use crate::api::types::{Committed, Drain, Drained, Undrained};
use crate::node::{Node, describe_interrupted};
use crate::{ErrorKind, Result};

/// The uploads have a bound of their own. More disks would only keep the small ones from finishing first.
const DISKS_AT_ONCE: usize = 16;
const PASSED: &str = "the deadline has passed.";
const EPHEMERAL: &str =
    "it is ephemeral, so a detach would delete it. Persist it, or drain with -y.";
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// Without a deadline, a drain waits this long for the names of interrupted operations to be released.
const RELEASE_PATIENCE: Duration = Duration::from_secs(10);
/// A century, which no clock overflows with.
const LONGEST_DEADLINE: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// Detaches every disk, the smallest backlog first. With a deadline it tries again until then.
pub(crate) async fn drain(service: &Arc<Service>, request: Drain) -> Drained {
    let Drain { deadline_ms, delete_ephemeral } = request;
    let deadline =
        deadline_ms.map(|ms| Instant::now() + Duration::from_millis(ms).min(LONGEST_DEADLINE));
    let (node, outcomes) = (&service.node, Mutex::new(BTreeMap::<Name, Result<Committed>>::new()));
    let is_over = move || deadline.is_some_and(|deadline| Instant::now() >= deadline);
    // Those that come later are none of what the caller has agreed to.
    let doomed: BTreeSet<_> = node
        .engine()
        .await
        .statuses()
        .into_iter()
        .filter(|it| it.is_ephemeral && delete_ephemeral)
        .map(|it| it.name)
        .collect();
    let is_kept = |disk: &DiskStatus| disk.is_ephemeral && !doomed.contains(&disk.name);
    let due = async || {
        node.engine().await.statuses().into_iter().filter(|disk| !is_kept(disk)).collect::<Vec<_>>()
    };
    let rounds = async {
        while !is_over() {
            let mut disks = due().await;
            disks.sort_by_key(|disk| disk.unsaved_bytes);
            let drain_one = async |name: Name| {
                let (service, disk, may_delete) =
                    (service.clone(), name.clone(), doomed.contains(&name));
                // A task of its own, since a detach that has begun must not be dropped at the deadline.
                let work = async move { service.node.let_go_of(&disk, may_delete, is_over).await };
                if let Ok(outcome) = tokio::spawn(work).await {
                    outcomes.lock().insert(name, outcome);
                }
            };
            let work: Vec<_> = disks.into_iter().map(|disk| drain_one(disk.name)).collect();
            stream::iter(work).buffer_unordered(DISKS_AT_ONCE).count().await;
            let engine = node.engine().await;
            engine.await_interrupted_operations(RELEASE_PATIENCE).await;
            let holds_no_name = engine.interrupted_operations().is_empty();
            drop(engine);
            if deadline.is_none() || (holds_no_name && due().await.is_empty()) {
                return;
            }
            sleep(RETRY_PAUSE).await;
        }
    };
    tokio::select! {
        () = rounds => {}
        () = async { match deadline { Some(at) => sleep_until(at).await, None => pending().await } } => {}
    }

    let (statuses, mut outcomes) = (node.engine().await.statuses(), outcomes.into_inner());
    let describe = |disk: DiskStatus| {
        let failure = outcomes.remove(&disk.name).and_then(Result::err).map(|error| error.message);
        let otherwise = if deadline.is_some() { PASSED } else { "it was attached meanwhile." };
        let error = if is_kept(&disk) {
            EPHEMERAL.into()
        } else {
            failure.or(disk.last_error).unwrap_or(otherwise.into())
        };
        Undrained { name: disk.name.to_string(), unsaved_bytes: disk.unsaved_bytes, error }
    };
    let interrupted = node.engine().await.interrupted_operations().into_iter().map(|subject| {
        let name = subject.as_ref().map_or("gc".into(), |subject| subject.name.to_string());
        Undrained { name, unsaved_bytes: 0, error: describe_interrupted(subject) }
    });
    let left: Vec<_> = statuses.into_iter().map(describe).chain(interrupted).collect();
    Drained { ok: left.is_empty(), detached: outcomes.into_values().flatten().collect(), left }
}

impl Node {
    /// A disk that is in use stays, but is saved as it is now.
    async fn let_go_of(
        &self,
        name: &Name,
        may_delete: bool,
        is_over: impl Fn() -> bool,
    ) -> Result<Committed> {
        let disk = self.engine().await.disk(name).ok().flatten();
        if !may_delete && disk.as_ref().is_some_and(|it| it.is_ephemeral()) {
            return Err(ErrorKind::Conflict.error(EPHEMERAL));
        }
        if disk.is_some_and(|it| {
            it.check_lasting().is_ok() && it.check_running().is_ok() && !it.is_read_only()
        }) {
            // A mount whose device has died cannot be flushed, and can still be taken down.
            self.sync(name).await.map(drop).or_else(|error| match error.kind {
                ErrorKind::Unavailable => Err(error),
                _ => Ok(()),
            })?;
        }
        if is_over() {
            return Err(ErrorKind::Failed.error(PASSED));
        }
        crate::volume::check_no_container(self, name).await?;
        self.unmount_and_detach(name).await
    }
}
