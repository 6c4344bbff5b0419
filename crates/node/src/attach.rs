//! Attaching and detaching disks, with their front ends.

use std::sync::Arc;
use std::time::Duration;

use mica_engine::{AttachOptions, Block, Condition, Disk, Engine, Event, Survivor};
use mica_format::Name;
use mica_store::Subject;

use crate::api::types::{Attach, Attached, Committed};
use crate::attachment::{Attachment, Wish};
use crate::caller::Caller;
use crate::disks::parse_when;
use crate::node::{Node, Turn};
use crate::offers::no_device;
use crate::{ErrorKind, Result, device, mknod};

/// How long a repeated attach waits to learn whether the disk is still this node's.
const LOOK_WAIT: Duration = Duration::from_secs(1);

const DEFAULT_PREFETCH: usize = 4;
const REMEMBERED_DEPARTURES: usize = 1024;

impl Node {
    pub async fn attach(&self, name: &Name, request: &Attach, caller: &Caller) -> Result<Attached> {
        request.create.iter().try_for_each(|create| create.check_caller(caller))?;
        let wish = Wish::of(request, caller)?;
        let device_node = mknod::Wanted::of(request, caller).await?;
        let (_turn, engine) = (self.turn(Subject::disk(name)).await, self.engine().await);
        let was_here = !matches!(engine.disk(name), Ok(None));
        let attached = self.attach_in_turn(&engine, name, request, wish).await?;
        let Some(wanted) = device_node else { return Ok(attached) };
        let placed = self.add_device_node(name, &wanted).await;
        if placed.is_err() && !was_here {
            self.detach_in_turn(&engine, name, false).await?;
        }
        placed.map(|()| Attached { mknod: Some(wanted.path), ..attached })
    }

    pub(crate) async fn attach_in_turn(
        &self,
        engine: &Engine,
        name: &Name,
        request: &Attach,
        wish: Wish,
    ) -> Result<Attached> {
        let expect = request.expect_point.as_deref().map(parse_when).transpose()?;
        // What could never work is refused before it costs a claim, which may be a takeover.
        let usable = device::probe_any(wish.devices()).await;
        if let (Err(obstacles), None, None) = (&usable, wish.socket(), wish.file()) {
            return Err(no_device(name, obstacles));
        }
        engine.resume_device_disk(name, survivor(request)?).await?;
        if let Some(disk) = engine.disk(name)? {
            check_backing(engine, name, request)?;
            let _ = tokio::time::timeout(LOOK_WAIT, disk.look()).await;
            let is_spent =
                disk.status().condition == Condition::Fenced && disk.status().unsaved_bytes == 0;
            if !is_spent {
                return self.attach_again(&disk, request, &wish).await;
            }
            self.withdraw_offer(name).await?;
            disk.detach(false).await?;
        }
        self.forget_device_node(name).await;
        let prefetch = request.prefetch.map_or(DEFAULT_PREFETCH, usize::from);
        let options = AttachOptions {
            read_only: request.read_only,
            force: request.force,
            expect,
            prefetch,
            attachment: wish.first_choice(usable.is_ok()).encode(),
        };
        let disk = match &request.create {
            _ if request.ephemeral => self.attach_ephemeral(engine, name, request, options).await?,
            Some(create) => {
                match self.create_in_turn(engine, name, create, prefetch).await? {
                    Ok(_) | Err(mica_engine::Error::Store(mica_store::Error::Exists(_))) => {
                        check_backing(engine, name, request)?
                    }
                    Err(error) => return Err(error.into()),
                }
                engine.attach(name, options).await?
            }
            None => engine.attach(name, options).await?,
        };
        let offered = self.offer(&disk, &wish).await;
        match offered {
            Ok(_) => engine.announce(name, Event::Attached),
            Err(_) => _ = disk.detach(false).await?,
        }
        offered
    }

    async fn attach_ephemeral(
        &self,
        engine: &Engine,
        name: &Name,
        request: &Attach,
        options: AttachOptions,
    ) -> Result<Arc<Disk>> {
        let is_plain = !options.read_only && !options.force && options.expect.is_none();
        let create = request.create.as_ref().filter(|_| is_plain).ok_or_else(|| {
            ErrorKind::Usage.error("--ephemeral needs --create, and goes with none of --read-only, --force and --expect-point.")
        })?;
        // It would hide that disk. A link's name is random, and its caller is in a hurry.
        let subject = Subject::disk(name);
        if request.link.is_none() && engine.store().listing(&subject).await?.live_state().is_some()
        {
            return Err(mica_store::Error::Exists(subject).into());
        }
        let source = self.settled(engine, create.source()?).await?;
        Ok(engine.attach_ephemeral(name, &source, &create.traits(), options).await?)
    }

    /// Returns when the store has everything.
    pub async fn persist(&self, name: &Name) -> Result<Committed> {
        {
            let (_turn, engine) = (self.turn(Subject::disk(name)).await, self.engine().await);
            if let Some(disk) = engine.disk(name)? {
                disk.persist().await?;
            }
        }
        self.sync(name).await
    }

    async fn attach_again(
        &self,
        disk: &Arc<Disk>,
        request: &Attach,
        wish: &Wish,
    ) -> Result<Attached> {
        disk.check_running()?;
        let (name, offered) = (disk.name(), self.offered(disk.name()));
        let differs = disk.is_read_only() != request.read_only
            || (request.ephemeral && !disk.is_ephemeral())
            || (request.create.is_some() && !request.ephemeral && disk.is_ephemeral())
            || (offered.is_some() && !wish.is_met_by(&Attachment::of(disk)?));
        match offered {
            _ if differs && disk.is_ephemeral() => {
                Err(mica_engine::Error::AttachedEphemeral(name.clone()).into())
            }
            _ if differs => Err(ErrorKind::Conflict.error(format!(
                "disk \"{name}\" is attached here with other options. Detach it first."
            ))),
            Some(attached) => Ok(attached),
            None => self.offer(disk, wish).await,
        }
    }

    /// Returns when the store has everything. If it cannot, the disk stays attached.
    pub async fn detach(&self, name: &Name, discard: bool) -> Result<Committed> {
        let _unit = self.take_turn(Turn::Unit(name.clone())).await;
        let detached = {
            let (_turn, engine) = (self.turn(Subject::disk(name)).await, self.engine().await);
            self.detach_in_turn(&engine, name, discard).await?
        };
        self.forget_mount(name).await;
        Ok(detached)
    }

    pub(crate) async fn detach_in_turn(
        &self,
        engine: &Engine,
        name: &Name,
        discard: bool,
    ) -> Result<Committed> {
        if discard {
            engine.discard_unopened(name).await?;
        } else {
            match engine.resume_device_disk(name, None).await {
                Err(mica_engine::Error::Diverged { unsaved_bytes: None, .. }) => {
                    self.check_unmounted(name)?;
                    engine.discard_unopened(name).await?
                }
                resumed => resumed?,
            }
        }
        let Some(disk) = engine.disk(name)? else {
            return self.detach_absent(engine, name, discard).await;
        };
        self.check_unmounted(name)?;
        // The bulk goes first, so that clients are cut off only for a detach that is likely to work.
        let deleted = disk.is_ephemeral();
        if !discard && !deleted && disk.check_running().is_ok() && disk.status().unsaved_bytes > 0 {
            disk.sync().await?;
        }
        let _impatient = disk.fail_waiting_writes();
        self.withdraw_offer(name).await?;
        let detached = disk.detach(discard).await;
        if detached.is_err() {
            self.offer_again(&disk).await;
        }
        let detached = Committed {
            warning: disk.damage(),
            deleted,
            on_device: disk.is_on_device(),
            ..Committed::new(name, detached?)
        };
        self.forget_device_node(name).await;
        if deleted {
            let mut departed = self.departed.lock();
            departed.truncate(REMEMBERED_DEPARTURES);
            departed.push_front(detached.clone());
        }
        Ok(detached)
    }

    /// Nothing of the disk is here, which is all that a discard asks for.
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
            engine.let_go(name).await.map(|head| (head, None))
        };
        let departed = self.departed.lock().iter().find(|it| it.name == name.as_str()).cloned();
        let (head, held) = match (found, departed) {
            (Err(mica_engine::Error::Store(mica_store::Error::NotFound(_))), Some(departed)) => {
                return Ok(departed);
            }
            (found, _) => found?,
        };
        let warning =
            held.filter(|(holder, _)| holder.node != engine.holder().node).map(|(holder, _)| {
                format!("disk \"{name}\" stays attached on node {} ({}).", holder.host, holder.node)
            });
        Ok(Committed { on_device, warning, ..Committed::new(name, head.id) })
    }
}

/// Which is to last, if a device and its log may no longer belong together.
fn survivor(request: &Attach) -> Result<Option<Survivor>> {
    match (request.keep_device, request.keep_log) {
        (false, false) => Ok(None),
        (true, true) => Err(ErrorKind::Usage.error("choose one of --keep-device and --keep-log.")),
        _ if request.read_only => {
            Err(ErrorKind::Usage.error("--keep-device and --keep-log do not go with --read-only."))
        }
        (true, false) => Ok(Some(Survivor::Device)),
        (false, true) => Ok(Some(Survivor::Log)),
    }
}

/// A disk that exists stands in for the one to create only if it has the same backing.
fn check_backing(engine: &Engine, name: &Name, request: &Attach) -> Result<()> {
    match &request.create {
        Some(create) if !engine.has_backing(name, create.device.as_deref()) => {
            Err(ErrorKind::Conflict.error(format!(
                "disk \"{name}\" already exists, with another backing. Choose another name, or leave out --create."
            )))
        }
        _ => Ok(()),
    }
}
