//! Disks as mounted filesystems.

pub(crate) mod filesystem;
mod live;
pub(crate) mod record;
pub(crate) mod table;
mod unmount;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use filesystem::{Content, Filesystem};
use mica_engine::{Block, Change, Disk};
use mica_format::Name;
use mica_store::Subject;
use record::Record;

use crate::api::types::{Attach, Mount, Mounted};
use crate::attachment::Wish;
use crate::caller::{Caller, parse_owner};
use crate::device::{Place, users};
use crate::helper::mountpoint::Wanted;
use crate::helper::{Job, Mounting};
use crate::node::{Node, Turn};
use crate::service::systemd;
use crate::{ErrorKind, Result};

/// A guest's read waits for the store for ever, and a command does not.
const READ_PATIENCE: Duration = Duration::from_secs(20);
/// A filesystem leaves a last part of its disk unused if that is smaller than its units.
const MIN_GROWTH_BYTES: u64 = 16 << 20;

/// What one mount is to be.
struct Plan {
    at: Wanted,
    filesystem: Option<Filesystem>,
    owner: Option<(u32, u32)>,
    persist: bool,
    /// How the disk is attached, unless it is already.
    read_only: bool,
    wish: Wish,
}

impl Node {
    pub async fn mount(&self, name: &Name, request: Mount, caller: Caller) -> Result<Mounted> {
        if !request.dir.is_absolute() {
            return Err(ErrorKind::Usage.error("the folder to mount on needs an absolute path."));
        }
        let plan = Plan {
            owner: request.owner.as_deref().map(parse_owner).transpose()?,
            at: self.wanted(request.dir, caller, false),
            filesystem: request.fs,
            persist: !request.no_persist,
            read_only: false,
            wish: Wish::Device,
        };
        // The unit's own command takes only the disk's turn.
        let _unit = self.take_turn(Turn::Unit(name.clone())).await;
        let mut mounted = self.mount_planned(name, plan).await?;
        if !systemd::serves(&self.root) {
            let lacking = "No service is installed, so the mount does not return after a reboot. See `mica service setup`.";
            mounted.notes.extend((!request.no_persist).then(|| lacking.into()));
        } else if request.no_persist {
            systemd::disable_mount(name, false).await;
        } else {
            systemd::enable_mount(name).await.map_err(|error| {
                ErrorKind::Failed.error(format!(
                    "disk \"{name}\" is mounted, but will not return after a reboot: {error}"
                ))
            })?;
            mounted.persistent = true;
        }
        Ok(mounted)
    }

    /// Mounts the disk where its record says. That is what its unit does.
    pub async fn remount(&self, name: &Name) -> Result<Mounted> {
        let Record { dir, persist, caller, read_only, attachment } =
            Record::read(&self.root, name)?.ok_or_else(|| {
                ErrorKind::NotFound.error(format!(
                    "disk \"{name}\" has no mount on this node. Use `mica disk mount`."
                ))
            })?;
        let at = self.wanted(dir, caller, true);
        self.mount_planned(
            name,
            Plan { at, filesystem: None, owner: None, persist, read_only, wish: attachment.into() },
        )
        .await
    }

    fn wanted(&self, dir: PathBuf, caller: Caller, is_known: bool) -> Wanted {
        Wanted { dir, caller, roots: self.mount_roots.clone(), is_known }
    }

    async fn mount_planned(&self, name: &Name, mut plan: Plan) -> Result<Mounted> {
        let (_turn, engine) = (self.turn(Subject::disk(name)).await, self.engine().await);
        self.check_no_dead_mount(name, &table::read())?;
        engine.resume_device_disk(name, None).await?;
        let attached = engine.disk(name)?;
        let read_only = attached.as_ref().map_or(plan.read_only, |disk| disk.is_read_only());
        if read_only && plan.owner.is_some() {
            return Err(ErrorKind::Usage
                .error(format!("disk \"{name}\" is attached read-only. Leave out --owner.")));
        }
        if let Some(disk) = &attached
            && let Some(mounted) = self.mounted_already(disk, &plan).await?
        {
            return Ok(mounted);
        }
        plan.at.dir = Job::Inspect(plan.at.clone()).run().await?;
        if let Some((other, _)) = Record::all(&self.root)
            .iter()
            .find(|(other, it)| other != name && it.dir == plan.at.dir)
        {
            return Err(ErrorKind::Conflict.error(format!(
                "disk \"{other}\" is to return to {}. Run `mica disk unmount {other}` first.",
                plan.at.dir.display()
            )));
        }
        let request = Attach { read_only, ..Attach::default() };
        let wish = if attached.is_some() { Wish::Device } else { plan.wish.clone() };
        self.attach_in_turn(&engine, name, &request, wish).await?;
        let (Some(disk), Some(place)) = (engine.disk(name)?, self.place_of(name)) else {
            return Err(ErrorKind::Failed.error(format!("disk \"{name}\" went away. Try again.")));
        };
        let mounted = self.mount_attached(&disk, &place, plan).await;
        if mounted.is_err() && attached.is_none() {
            // If the store is away, the disk stays attached, and `status` shows that.
            let _ = self.detach_in_turn(&engine, name, false).await;
        }
        mounted
    }

    async fn mounted_already(&self, disk: &Disk, plan: &Plan) -> Result<Option<Mounted>> {
        let name = disk.name();
        let Some(place) = self.place_of(name) else { return Ok(None) };
        let (mounts, dir) = (table::on(&place), plan.at.dir.canonicalize().ok());
        let Some(first) = mounts.first() else { return Ok(None) };
        let Some(entry) = mounts.iter().find(|entry| Some(&entry.dir) == dir.as_ref()) else {
            let dir = first.dir.display();
            return Err(ErrorKind::Conflict
                .error(format!("disk \"{name}\" is mounted on {dir}. Unmount it first.")));
        };
        disk.check_running()?;
        if plan.filesystem.is_some_and(|wanted| wanted.to_string() != entry.filesystem) {
            return Err(other_filesystem(name, &entry.filesystem));
        }
        if let Some(owner) = plan.owner {
            Job::SetOwner(entry.clone(), owner).run::<()>().await?;
        }
        let earlier = Record::load(&self.root, name).filter(|record| record.dir == entry.dir);
        let caller = earlier.map_or(plan.at.caller.clone(), |record| record.caller);
        Record::new(disk, &entry.dir, plan.persist, caller)?.save(&self.root, name)?;
        Ok(Some(Mounted::new(name, &place, &entry.dir, &entry.filesystem)))
    }

    async fn mount_attached(&self, disk: &Arc<Disk>, place: &Place, plan: Plan) -> Result<Mounted> {
        let name = disk.name();
        let (filesystem, taken_bytes) = match examine(disk).await? {
            Content::Blank if !plan.at.is_known && !disk.is_on_device() && !disk.is_read_only() => {
                (self.format(disk, place, plan.filesystem.unwrap_or_default()).await?, None)
            }
            Content::Filesystem(found, bytes) if plan.filesystem.is_none_or(|it| it == found) => {
                (found, Some(bytes))
            }
            Content::Filesystem(found, _) => {
                return Err(other_filesystem(name, &found.to_string()));
            }
            Content::Blank | Content::Other => {
                return Err(ErrorKind::Refused.error(format!(
                    "disk \"{name}\" does not start with ext4, XFS or btrfs, and mica formats only a new disk. Attach it, and look at it with `blkid -p`."
                )));
            }
        };
        let owner = match plan.at.caller {
            Caller::User { uid, gid, .. } if taken_bytes.is_none() => {
                plan.owner.or(Some((uid, gid)))
            }
            _ => plan.owner,
        };
        let (dir, earlier) = (plan.at.dir.clone(), Record::load(&self.root, name));
        Record::new(disk, &dir, plan.persist, plan.at.caller.clone())?.save(&self.root, name)?;
        let (device, read_only) = (place.path.clone(), disk.is_read_only());
        let job = Job::Mount(Mounting { device, filesystem, read_only, at: plan.at, owner });
        let is_guarded: bool = job.run().await.inspect_err(|_| match &earlier {
            Some(earlier) => drop(earlier.save(&self.root, name)),
            None => Record::remove(&self.root, name),
        })?;

        let mut mounted = Mounted::new(name, place, &dir, &filesystem.to_string());
        mounted.formatted = taken_bytes.is_none();
        mounted.notes.extend((!is_guarded).then(|| {
            format!(
                "The filesystem of {} cannot lock it, so it takes writes while the disk is away.",
                dir.display()
            )
        }));
        let has_grown = |end: &u64| end.saturating_add(MIN_GROWTH_BYTES) <= place.size_bytes();
        if let Some(end) = taken_bytes.filter(|end| has_grown(end) && !read_only) {
            mounted.notes.extend(live::grow_filesystem(disk, place, filesystem, end).await);
        }
        Ok(mounted)
    }

    async fn format(
        &self,
        disk: &Arc<Disk>,
        place: &Place,
        filesystem: Filesystem,
    ) -> Result<Filesystem> {
        // What they have written may still be in the kernel's cache.
        let users = self.devices.users(place).await;
        if !users.is_empty() || !matches!(examine(disk).await?, Content::Blank) {
            let (name, users) = (disk.name(), users::list(&users));
            return Err(ErrorKind::Conflict.error(format!(
                "disk \"{name}\" is in use by {users}. End that, and mount it again."
            )));
        }
        let made = filesystem.make(&place.path).await;
        if made.is_err() && self.devices.users(place).await.is_empty() {
            // Half a filesystem would keep the next attempt from formatting the disk.
            let _ = disk.write(Change::zero(0, disk.size_bytes())).await;
        }
        made.map(|()| filesystem)
    }
}

fn other_filesystem(name: &Name, found: &str) -> crate::Error {
    ErrorKind::Conflict.error(format!(
        "disk \"{name}\" already has a filesystem, which is {found}. Leave out --fs."
    ))
}

async fn examine(disk: &Arc<Disk>) -> Result<Content> {
    let content = tokio::time::timeout(READ_PATIENCE, filesystem::examine(&**disk)).await;
    let kind = if content.is_ok() { ErrorKind::Failed } else { ErrorKind::Unavailable };
    content.ok().and_then(Result::ok).ok_or_else(|| {
        let cause = disk.status().last_error.unwrap_or("the store does not answer.".into());
        let name = disk.name();
        kind.error(format!("disk \"{name}\" cannot be read, so it was left as it is: {cause}"))
    })
}
