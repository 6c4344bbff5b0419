//! Taking the snapshots that `snapshot-every` asks for, and deleting those beyond `snapshot-keep`.
//!
//! The snapshots in the store are the only state, so a schedule goes on wherever its disk is attached.

mod series;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use mica_engine::schedule::Schedule;
use mica_engine::{Disk, Engine};
use mica_format::record::Contents;
use mica_format::{Name, Space};
use mica_store::Head;
use series::{LABEL, Series, Target, Uuid, has_same_data};
use tokio::sync::broadcast::error::RecvError;
use tokio::time::{Instant, sleep};

use super::{JointSnapshots, Pause};
use crate::audit::{Act, callers};
use crate::failure::Result;

const TICK: Duration = Duration::from_secs(1);
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(30);
/// A disk whose snapshot is overdue gets one this soon after it has changed.
const MAX_IDLE_PAUSE: Duration = Duration::from_secs(600);
const RUNS_AT_ONCE: usize = 8;

/// A schedule with the disks that it has on this node.
struct Scheduled {
    schedule: Schedule,
    members: Vec<Name>,
    attached: Vec<Arc<Disk>>,
}

/// What the node remembers of a schedule, so that an unchanged disk costs no request.
#[derive(Clone)]
struct Progress {
    due: Instant,
    /// It is for these attaches and this schedule only.
    basis: (Vec<u64>, Schedule),
    /// The newest snapshot of each disk, by the disk's uuid. It is `None` until the store was asked.
    newest: Option<BTreeMap<Uuid, Head>>,
    /// Whether the store showed a member, perhaps a detached one, that had changed since then.
    is_behind: bool,
}

/// It never returns.
pub async fn run(snapshots: Arc<JointSnapshots>) {
    let (mut progress, mut busy) = (BTreeMap::<Target, Progress>::new(), BTreeSet::new());
    let mut events = snapshots.storage.engine().await.listen();
    let mut runs = FuturesUnordered::new();
    loop {
        let scheduled = find_schedules(&*snapshots.storage.engine().await);
        progress
            .retain(|target, it| scheduled.get(target).is_some_and(|now| now.basis() == it.basis));
        let is_idle = scheduled.is_empty() && busy.is_empty();
        for (target, scheduled) in scheduled {
            let fresh = || Progress {
                due: Instant::now(),
                basis: scheduled.basis(),
                newest: None,
                is_behind: false,
            };
            let known = progress.entry(target.clone()).or_insert_with(fresh).clone();
            if known.due <= Instant::now()
                && busy.len() < RUNS_AT_ONCE
                && busy.insert(target.clone())
            {
                let run = Run { snapshots: snapshots.clone(), target: target.clone(), scheduled };
                runs.push(tokio::spawn(run.once(known)).map(move |next| (target, next)));
            }
        }
        // A disk announces its attach, and the commit of a new setting.
        if is_idle && let Err(RecvError::Closed) = events.recv().await {
            events = snapshots.storage.engine().await.listen();
        }
        events = events.resubscribe();
        tokio::select! {
            Some((target, next)) = runs.next() => {
                busy.remove(&target);
                progress.extend(next.ok().map(|next| (target, next)));
            }
            () = sleep(TICK) => {}
        }
    }
}

fn find_schedules(engine: &Engine) -> BTreeMap<Target, Scheduled> {
    let mut found = BTreeMap::new();
    for disk in engine.disks() {
        if disk.is_ephemeral() || disk.writer().is_none() || disk.check_running().is_err() {
            continue;
        }
        let Some(schedule) = Schedule::of(&disk.description()) else { continue };
        let (target, members) = match disk.membership() {
            Some(membership) => (Target::Group(membership.group), membership.members),
            None => (Target::Disk(disk.name().clone()), vec![disk.name().clone()]),
        };
        let new = Scheduled { schedule, members, attached: Vec::new() };
        found.entry(target).or_insert(new).attached.push(disk);
    }
    found
}

impl Scheduled {
    fn basis(&self) -> (Vec<u64>, Schedule) {
        (self.attached.iter().map(|disk| disk.claimed_ms()).collect(), self.schedule)
    }
}

struct Run {
    snapshots: Arc<JointSnapshots>,
    target: Target,
    scheduled: Scheduled,
}

impl Run {
    async fn once(self, mut progress: Progress) -> Progress {
        let (began, every) = (Instant::now(), self.scheduled.schedule.every);
        let pause = match Box::pin(self.take_if_due(&mut progress)).await {
            Ok(pause) => pause,
            Err(failure) => {
                tracing::warn!("a scheduled snapshot of {} has failed: {failure}", self.target);
                progress.newest = None;
                began.elapsed() + every.min(MAX_RETRY_PAUSE)
            }
        };
        Progress { due: began + pause.min(MAX_IDLE_PAUSE), ..progress }
    }

    /// Returns the time until the next snapshot may be due.
    async fn take_if_due(&self, progress: &mut Progress) -> Result<Duration> {
        let every = self.scheduled.schedule.every;
        let known = match &mut progress.newest {
            Some(known) => known,
            None => {
                let known = self.prune().await?;
                progress.is_behind = self.members().await?.values().any(|it| !is_in(&known, it));
                progress.newest.insert(known)
            }
        };
        let now = jiff::Timestamp::now();
        let last_ms = known.values().map(|it| it.contents.created_ms).min();
        let age =
            last_ms.map(|ms| Duration::from_millis((now.as_millisecond() as u64).abs_diff(ms)));
        if let Some(left) = age.and_then(|age| every.checked_sub(age)).filter(|it| !it.is_zero()) {
            return Ok(left);
        }
        if !progress.is_behind && !self.has_changed(known).await? {
            return Ok(every);
        }
        let name_of = |disk: &Name| (disk.clone(), self.target.snapshot_name(disk, now));
        let members = self.members().await?;
        let names: BTreeMap<_, _> = members.keys().map(name_of).collect();
        let shown: BTreeMap<_, _> =
            names.iter().map(|(disk, name)| (disk.as_str(), name.as_str())).collect();
        let label = |head: &Head| [(LABEL.to_owned(), uuid_of(head))].into();
        let labels = |disk: &Name| members.get(disk).map(label).unwrap_or_default();
        let act =
            Act::new(callers::daemon("schedule"), "snapshotDisks", self.target.name().to_string());
        // A thaw writes to the filesystem, so a frozen disk would never count as unchanged.
        let taking = Box::pin(self.snapshots.take(&names, &labels, Pause::None, true));
        self.snapshots.storage.audit().record(act.asking(serde_json::json!(shown)), taking).await?;
        (*known, progress.is_behind) = (self.prune().await?, false);
        Ok(every)
    }

    async fn has_changed(&self, newest: &BTreeMap<Uuid, Head>) -> Result<bool> {
        for disk in &self.scheduled.attached {
            self.snapshots.filesystems.flush(disk.name()).await?;
            let head = disk.head();
            // A checkpoint may end between the two looks, so the commit is compared again.
            if !is_in(newest, &head)
                || disk.has_unsaved_writes()
                || disk.head().same_since != head.same_since
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Returns the last commit of each member.
    async fn members(&self) -> Result<BTreeMap<Name, Head>> {
        let Scheduled { members, attached, .. } = &self.scheduled;
        if members.len() == attached.len() {
            return Ok(attached.iter().map(|it| (it.name().clone(), it.head())).collect());
        }
        let stored = self.snapshots.storage.store().await.members(attached[0].name()).await?;
        Ok(stored.iter().map(|it| (it.name.clone(), it.head().clone())).collect())
    }

    /// Deletes the surplus snapshots, and returns the newest ones.
    async fn prune(&self) -> Result<BTreeMap<Uuid, Head>> {
        let storage = &self.snapshots.storage;
        let disks: BTreeSet<_> = self.members().await?.values().map(uuid_of).collect();
        let listed =
            storage.store().await.summaries(Space::Snapshot, &self.target.prefix()).await?;
        let series = Series::new(&self.target, listed, &disks, jiff::Timestamp::now());
        for snapshot in series.surplus(disks.len(), self.scheduled.schedule.keep) {
            let (subject, contents) = (&snapshot.subject, &snapshot.head.contents);
            let engine = storage.lock(std::slice::from_ref(subject)).await;
            let is_same = |found: &Contents| found == contents;
            let act =
                Act::new(callers::daemon("schedule"), "deleteSnapshot", subject.name.to_string());
            let deleting = Box::pin(engine.delete_if(subject, false, &is_same));
            if let Err(error) = storage.audit().record(act, deleting).await {
                tracing::warn!(
                    "{subject} is beyond its schedule's snapshot-keep, but stays: {error}"
                );
            }
        }
        Ok(series.newest(disks.len()))
    }
}

fn uuid_of(commit: &Head) -> Uuid {
    commit.contents.uuid.to_string()
}

/// Whether one of the `snapshots` has the data of a disk's `commit`.
fn is_in(snapshots: &BTreeMap<Uuid, Head>, commit: &Head) -> bool {
    snapshots.get(&uuid_of(commit)).is_some_and(|snapshot| has_same_data(commit, snapshot))
}
