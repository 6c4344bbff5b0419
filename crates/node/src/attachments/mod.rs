//! Attaching, saving and detaching disks, in the engine and at their endpoints together.

pub mod eviction;
mod group_move;
pub mod moves;
mod options;
mod recent;

use std::sync::Arc;
use std::time::Duration;

use group_move::Others;
use mica_api::ErrorKind;
use mica_api::types::{Attach, Attached, Committed, Frontend, MoveCancelled};
use mica_engine::{
    AttachOptions, Block, Condition, Disk, Engine, Event, Forked, MoveError, NewFork, Source,
};
use mica_format::Name;
use mica_linux::accounts::Caller;
use mica_store::{Recovery, Subject};
use moves::DetachPlan;
use options::{
    check_backing, check_exclusive, check_incoming, check_pinned, survivor, takeover_mode,
};
use recent::RecentDetaches;

use crate::catalog::Catalog;
use crate::catalog::request::{check_caller, fork, initial_settings, parse_when};
use crate::endpoints::{Attachment, Endpoints, FrontendChoice, requested_node};
use crate::failure::{Failure, Result};
use crate::filesystems::Filesystems;
use crate::sandboxes::not_pinned;
use crate::storage::{Locked, Storage};

/// How long a repeated attach waits to learn whether the disk is still this node's.
const OWNERSHIP_CHECK_WAIT: Duration = Duration::from_secs(1);
const DEFAULT_PREFETCH: usize = 4;

pub struct Attachments {
    pub storage: Arc<Storage>,
    pub endpoints: Arc<Endpoints>,
    pub filesystems: Arc<Filesystems>,
    pub catalog: Arc<Catalog>,
    pub recent: RecentDetaches,
}

/// The kernel unmounts a filesystem, and closes a block device, even if their last flush fails. So
/// the operation that causes that flush has to report what a backing device has lost.
pub struct LossWatch {
    disk: Option<Arc<Disk>>,
    reported_before: u64,
}

impl LossWatch {
    pub fn begin(engine: &Engine, name: &Name) -> Self {
        let disk = engine.disk(name).ok().flatten();
        Self { reported_before: disk.as_ref().map_or(0, |disk| disk.reported_losses()), disk }
    }

    /// Fails if the disk is detached by now, and a flush has reported a loss since [`Self::begin`].
    pub fn check(self) -> Result<()> {
        let Some(disk) =
            self.disk.filter(|it| it.is_detached() && it.reported_losses() > self.reported_before)
        else {
            return Ok(());
        };
        let name = disk.name();
        Err(Failure::new(
            ErrorKind::Failed,
            format!(
                "disk \"{name}\" is detached, but its device failed a flush and may have lost writes. Check its filesystem before you use it again."
            ),
        ))
    }
}

impl Attachments {
    pub async fn attach(&self, name: &Name, request: &Attach, caller: &Caller) -> Result<Attached> {
        request.create.iter().try_for_each(|create| check_caller(create, caller))?;
        let choice = FrontendChoice::of(request, caller)?;
        let device_node = requested_node(request, caller).await?;
        let engine = self.storage.lock_disk(name).await;
        let was_attached = !matches!(engine.disk(name), Ok(None));
        let mut attached = Box::pin(self.attach_locked(&engine, name, request, &choice)).await?;
        let owner = engine.disk(name)?.and_then(|disk| moves::owner_of(&disk));
        attached.moving_from = owner.map(|it| it.node.to_string());
        let Some(node) = device_node else { return Ok(attached) };
        let mknod = Some(node.path.clone());
        let added = self.endpoints.add_device_node(name, node).await;
        if added.is_err() && !was_attached {
            self.detach_locked(&engine, name, false).await?;
        }
        added.map(|()| Attached { mknod, ..attached })
    }

    pub async fn attach_locked(
        &self,
        engine: &Locked<'_>,
        name: &Name,
        request: &Attach,
        choice: &FrontendChoice,
    ) -> Result<Attached> {
        let takeover = check_incoming(request)
            .and(check_pinned(request))
            .and_then(|()| takeover_mode(request))?;
        check_exclusive(engine, name, request)?;
        let expect = request.expect_point.as_deref().map(parse_when).transpose()?;
        // A front end that cannot work is refused before the claim, which may be a takeover.
        let attachment = self.endpoints.plan(name, choice).await?.encode();
        engine.resume_device_disk(name, survivor(request)?).await?;
        if let Some(disk) = engine.disk(name)?.filter(|disk| disk.is_incoming())
            && !moves::attach_again(engine, &disk, request, takeover).await?
        {
            self.detach_locked(engine, name, false).await?;
        }
        if let Some(disk) = engine.disk(name)? {
            check_backing(engine, name, request)?;
            if !self.detach_if_stale(&disk, request).await? {
                return self.attach_again(&disk, request, choice).await;
            }
        }
        for other in engine.groups().others(name) {
            self.detach_if_stale(&other, request).await?;
        }
        self.forget_records(name).await;
        let prefetch = request.prefetch.map_or(DEFAULT_PREFETCH, usize::from);
        let Attach { read_only, force, .. } = *request;
        let options = AttachOptions { read_only, force, expect, prefetch, attachment };
        let (mut note, mut created, mut not_inherited) =
            (None, request.ephemeral, Default::default());
        if let Some(create) = request.create.as_ref().filter(|_| !request.ephemeral) {
            match self.catalog.create_locked(engine, name, create, prefetch).await? {
                Ok(new) => {
                    (note, created, not_inherited) = (new.fork.note, true, new.not_inherited)
                }
                Err(mica_engine::Error::Store(mica_store::Error::Exists(_)))
                    if !request.exclusive => {}
                Err(error) => return Err(error.into()),
            }
            check_backing(engine, name, request)?;
        }
        let disk = match takeover {
            _ if request.ephemeral => {
                let disk;
                (Forked { fork: disk, not_inherited }, note) =
                    Box::pin(self.attach_ephemeral(engine, name, request, options)).await?;
                disk
            }
            Some(mode) => Box::pin(engine.take_over(name, options, mode)).await?,
            None if request.incoming => {
                // A node that is drained would refuse the owner's session.
                self.storage.end_drain(engine);
                Box::pin(engine.attach_incoming(name, options)).await?
            }
            None => engine.attach(name, options).await?,
        };
        self.storage.end_drain(engine);
        let opened = self.endpoints.open(&disk, choice).await;
        match opened {
            Ok(_) => engine.announce(name, Event::Attached),
            Err(_) => _ = disk.detach(false).await?,
        }
        opened.map(|attached| Attached { note, created, not_inherited, ..attached })
    }

    /// Detaches the disk if it is fenced with nothing to rescue, so that it can be attached afresh.
    async fn detach_if_stale(&self, disk: &Disk, request: &Attach) -> Result<bool> {
        let _ = tokio::time::timeout(OWNERSHIP_CHECK_WAIT, disk.check_ownership()).await;
        let status = disk.status();
        let is_superseded = request.failover && disk.recovery().await? == Recovery::Complete;
        if !is_superseded && (status.condition != Condition::Fenced || status.unsaved_bytes > 0) {
            return Ok(false);
        }
        self.filesystems.close_endpoint(disk.name()).await?;
        disk.detach(is_superseded).await?;
        Ok(true)
    }

    /// Deletes what the node has recorded for one attach of the disk.
    async fn forget_records(&self, name: &Name) {
        self.endpoints.forget_device_node(name).await;
        self.filesystems.pending_mounts().remove(name);
    }

    /// Also returns the note about the disk's source, if there is one.
    async fn attach_ephemeral(
        &self,
        engine: &Engine,
        name: &Name,
        request: &Attach,
        options: AttachOptions,
    ) -> Result<(Forked<Arc<Disk>>, Option<String>)> {
        let is_of_snapshot = request.create.as_ref().is_some_and(|it| it.from_snapshot.is_some());
        let may_be_read_only = is_of_snapshot && request.frontend == Frontend::File;
        let is_plain =
            (!options.read_only || may_be_read_only) && !options.force && options.expect.is_none();
        let create = request.create.as_ref().filter(|_| is_plain).ok_or_else(|| {
            Failure::worded(ErrorKind::Usage, |to| {
                let [ephemeral, create, read_only, force, expect] =
                    ["ephemeral", "create", "read-only", "force", "expect-point"].map(|it| to.option(it));
                format!("{ephemeral} needs {create}, and goes with none of {read_only}, {force} and {expect}.")
            })
        })?;
        let (source, settings) =
            (crate::catalog::request::source(create)?, initial_settings(create));
        let fork = fork(name, create, &settings)?;
        if request.pinned {
            return Ok((attach_pinned(engine, source, fork, options).await?, None));
        }
        // An ephemeral disk would hide a disk of its name in the store. The check is skipped for a
        // disk with a link, whose name is random, and for a fork that needs no other request.
        let (subject, is_local) = (Subject::disk(name), engine.sandboxes().is_local(&source));
        let asks_store = request.exclusive || (request.link.is_none() && !is_local);
        if asks_store && engine.store().listing(&subject).await?.live_state().is_some() {
            return Err(mica_store::Error::Exists(subject).into());
        }
        if is_local {
            let parent =
                if let Source::Disk(parent, _) = &source { engine.disk(parent)? } else { None };
            let frozen = self.filesystems.freeze(parent).await?;
            let attached = engine.attach_fork(&source, fork, options).await;
            frozen.thaw().await;
            return Ok((attached?, None));
        }
        let (source, note) = self.catalog.clean_source(engine, create).await?;
        Ok((engine.attach_fork(&source, fork, options).await?, note))
    }

    /// Answers a request for a disk that is attached already.
    async fn attach_again(
        &self,
        disk: &Arc<Disk>,
        request: &Attach,
        choice: &FrontendChoice,
    ) -> Result<Attached> {
        disk.check_running()?;
        let (name, endpoint) = (disk.name(), self.endpoints.describe(disk.name()));
        let differs = disk.is_read_only() != request.read_only
            || (request.ephemeral && !disk.is_ephemeral())
            || (request.create.is_some() && !request.ephemeral && disk.is_ephemeral())
            || (endpoint.is_some() && !choice.is_met_by(&Attachment::of(disk)?));
        match endpoint {
            _ if differs && disk.is_ephemeral() => {
                Err(mica_engine::Error::AttachedEphemeral(name.clone()).into())
            }
            _ if differs => Err(Failure::new(
                ErrorKind::Conflict,
                format!("disk \"{name}\" is attached here with other options. Detach it first."),
            )),
            Some(attached) => Ok(attached),
            None => self.endpoints.open(disk, choice).await,
        }
    }

    /// Returns when the backing has everything that was written so far.
    pub async fn sync(&self, name: &Name) -> Result<Committed> {
        let engine = self.storage.engine().await;
        let Some(disk) = engine.disk(name)? else {
            let newest = Committed::new(name, engine.newest_commit(name).await?.id);
            return Ok(Committed { on_device: engine.is_on_device(name), ..newest });
        };
        disk.check_running()?;
        self.filesystems.flush(name).await?;
        let synced = Committed::new(name, disk.sync().await?.id);
        Ok(Committed { warning: disk.damage(), on_device: disk.is_on_device(), ..synced })
    }

    /// Makes an ephemeral disk an ordinary one, and returns when the store has everything.
    pub async fn persist(&self, name: &Name) -> Result<Committed> {
        let engine = self.storage.lock_disk(name).await;
        if let Some(disk) = engine.disk(name)? {
            disk.persist().await?;
        }
        drop(engine);
        self.sync(name).await
    }

    /// Returns when the backing has everything. If that fails, the disk stays attached.
    pub async fn detach(&self, name: &Name, discard: bool) -> Result<Committed> {
        let unit = self.filesystems.lock_unit(name).await;
        let engine = self.storage.lock_disk(name).await;
        let losses = LossWatch::begin(&engine, name);
        let mut detached = Box::pin(self.detach_locked(&engine, name, discard)).await?;
        moves::await_mount(&engine, &mut detached).await;
        drop(engine);
        self.filesystems.forget(name, &unit).await;
        if discard { Ok(detached) } else { losses.check().map(|()| detached) }
    }

    /// Discards the log of a fenced disk, but only if its new owner has saved every flushed write.
    pub async fn discard_superseded(&self, name: &Name) -> Result<Committed> {
        let unit = self.filesystems.lock_unit(name).await;
        let engine = self.storage.lock_disk(name).await;
        let disk = engine.disk(name)?.ok_or(mica_engine::Error::NotFenced(name.clone()))?;
        match disk.recovery().await? {
            Recovery::Complete => {}
            Recovery::Unsaved => {
                let message = format!(
                    "the new owner of disk \"{name}\" has not saved the writes that it took over, so this node keeps its copy. Try again, or rescue the disk if that node is lost too."
                );
                return Err(Failure::new(ErrorKind::Unavailable, message));
            }
            Recovery::None => {
                let message = format!(
                    "disk \"{name}\" was not failed over from this node, which may have the only copy of flushed writes."
                );
                return Err(Failure::new(ErrorKind::Refused, message));
            }
        }
        let detached = self.detach_locked(&engine, name, true).await?;
        drop(engine);
        self.filesystems.forget(name, &unit).await;
        Ok(detached)
    }

    pub async fn detach_locked(
        &self,
        engine: &Locked<'_>,
        name: &Name,
        discard: bool,
    ) -> Result<Committed> {
        if discard {
            engine.discard_unopened(name).await?;
        } else {
            match engine.resume_device_disk(name, None).await {
                Err(mica_engine::Error::Diverged { unsaved_bytes: None, .. }) => {
                    self.filesystems.check_unmounted(name)?;
                    engine.discard_unopened(name).await?
                }
                resumed => resumed?,
            }
        }
        let Some(disk) = engine.disk(name)? else {
            return self.detach_absent(engine, name, discard).await;
        };
        self.filesystems.check_unmounted(name)?;
        let plan = DetachPlan::make(&disk, discard).await?;
        if let DetachPlan::HandOver(_, to) = &plan {
            let others = Others::of(&disk, to, engine, &self.endpoints)?;
            return Box::pin(self.hand_over(engine, &disk, plan, others)).await;
        }
        // Most of the data is saved first, so that clients are disconnected only for a detach that
        // is likely to work.
        let is_saved = matches!(plan, DetachPlan::Plain(_)) && !discard && !disk.is_ephemeral();
        if is_saved && disk.check_running().is_ok() && disk.status().unsaved_bytes > 0 {
            // If a device has lost writes, every sync fails although it saves the log. The detach
            // itself reports that loss, and only once.
            if let Err(error) = disk.sync().await
                && disk.status().unsaved_bytes > 0
            {
                return Err(error.into());
            }
        }
        self.depart(&disk, plan, discard).await
    }

    async fn hand_over(
        &self,
        engine: &Engine,
        disk: &Arc<Disk>,
        plan: DetachPlan<'_>,
        others: Others,
    ) -> Result<Committed> {
        let others = match others {
            Others::Ready(others) => others,
            Others::InUse(waits_for) => {
                self.filesystems.close_endpoint(disk.name()).await?;
                disk.set_attachment(String::new()).await?;
                return Ok(Committed { waits_for, ..Committed::new(disk.name(), disk.head().id) });
            }
        };
        // All are ready before the first leaves, since none can be saved while they are on two nodes.
        let mut plans = Vec::new();
        for other in &others {
            let plan = DetachPlan::make(other, false).await?;
            if !matches!(plan, DetachPlan::HandOver(..)) {
                other.check_running()?;
                let message = format!(
                    "the move of disk \"{}\" has ended meanwhile. Try again.",
                    other.name()
                );
                return Err(Failure::new(ErrorKind::Conflict, message));
            }
            plans.push(plan);
        }
        let mut done = self.depart(disk, plan, false).await?;
        let mut departed = Vec::new();
        for (other, plan) in others.iter().zip(plans) {
            departed.push(self.depart(other, plan, false).await?);
        }
        for mut other in departed {
            moves::await_mount(engine, &mut other).await;
            done.warning = done.warning.or(other.warning);
        }
        Ok(done)
    }

    async fn depart(
        &self,
        disk: &Arc<Disk>,
        plan: DetachPlan<'_>,
        discard: bool,
    ) -> Result<Committed> {
        // The guest stays connected through a refusal.
        if let (DetachPlan::CallOff(moves, _), false) = (&plan, discard) {
            moves.check_not_last_copy().await?;
        }
        // A write that waits for room in the log would keep the endpoint from closing. In a hand-over,
        // the other node's guest would get that error.
        let is_handed_over = matches!(plan, DetachPlan::HandOver(..));
        let _failing_blocked_writes = (!is_handed_over).then(|| disk.fail_waiting_writes());
        self.filesystems.close_endpoint(disk.name()).await?;
        let detached = Box::pin(plan.carry_out(disk, discard)).await;
        match &detached {
            Ok(detached) => {
                self.forget_records(disk.name()).await;
                self.recent.add(detached);
            }
            Err(_) => self.endpoints.reopen(disk).await,
        }
        detached
    }

    /// Calls the disk's move off. On the incoming node, that detaches it.
    pub async fn cancel_move(&self, name: &Name, force: bool) -> Result<MoveCancelled> {
        let engine = self.storage.lock_disk(name).await;
        let (disk, no_move) = (engine.disk(name)?, || MoveError::NoMove(name.clone()));
        let disk = disk.ok_or_else(no_move)?;
        let (moves, mut owner) = (disk.moves().ok_or_else(no_move)?, engine.holder().clone());
        if let Some(other) = moves::owner_of(&disk) {
            owner = other.clone();
            self.depart(&disk, DetachPlan::CallOff(moves, Some(other)), force).await?;
        } else if moves.is_outgoing() || moves.is_abandoned() {
            moves.call_off(force).await?;
            if self.endpoints.describe(name).is_none() {
                self.endpoints.reopen(&disk).await;
            }
        } else {
            return Err(no_move().into());
        }
        Ok(MoveCancelled { name: name.to_string(), stays_on: owner.node.to_string() })
    }

    /// Detaches a disk of which this node has nothing but, perhaps, a claim in the store. A discard
    /// has nothing to drop then, and only reports the disk's state.
    async fn detach_absent(
        &self,
        engine: &Engine,
        name: &Name,
        discard: bool,
    ) -> Result<Committed> {
        let on_device = engine.is_on_device(name);
        let found = if discard && !on_device {
            let summary = engine.store().summary(&Subject::disk(name)).await;
            summary.map(|it| (it.head, it.held)).map_err(Into::into)
        } else {
            engine.release_abandoned_claim(name).await.map(|head| (head, None))
        };
        if let Err(mica_engine::Error::Store(error)) = &found
            && let Some(reply) = self.recent.find(name, error)
        {
            return Ok(reply);
        }
        let (head, held) = found?;
        let warning =
            held.filter(|(holder, _)| holder.node != engine.holder().node).map(|(holder, _)| {
                format!("disk \"{name}\" stays attached on node {} ({}).", holder.host, holder.node)
            });
        Ok(Committed { on_device, warning, ..Committed::new(name, head.id) })
    }
}

async fn attach_pinned(
    engine: &Engine,
    source: Source,
    fork: NewFork<'_>,
    options: AttachOptions,
) -> Result<Forked<Arc<Disk>>> {
    let Source::Snapshot(snapshot) = source else { unreachable!("the options were checked") };
    let attached = engine.sandboxes().attach_pinned(&snapshot, fork, options).await?;
    attached.ok_or_else(|| not_pinned(&snapshot))
}
