//! Carrying out one mount on a disk that has its block device: formatting, mounting and growing.

use std::path::Path;

use mica_api::ErrorKind;
use mica_api::types::{Frontend, Mounted};
use mica_engine::{Block, Change, Disk};
use mica_format::Name;
use mica_linux::accounts::{Caller, Owner};
use mica_linux::block_device::BlockDevice;
use mica_linux::filesystem::Filesystem;
use mica_linux::mount_options::MountOptions;
use mica_linux::mount_point::MountPoint;
use mica_linux::mounting::NewMount;
use mica_linux::{busy, mount_table};

use crate::endpoints::Endpoints;
use crate::failure::{Failure, Result};
use crate::filesystems::MountRecord;
use crate::filesystems::content::{self, Content, examine};
use crate::helper::Job;
use crate::root::RecordFolder;

/// A filesystem leaves the end of its disk unused if that is smaller than its units of allocation.
const MIN_GROWTH_BYTES: u64 = 16 << 20;

pub struct Plan {
    pub at: MountPoint,
    /// If it is set, a blank disk is formatted with it, and any other filesystem is refused.
    pub filesystem: Option<Filesystem>,
    pub owner: Option<Owner>,
    pub options: MountOptions,
    pub persist: bool,
}

/// A disk that is attached as a block device.
pub struct Target<'a> {
    disk: &'a Disk,
    device: BlockDevice,
    frontend: Frontend,
    endpoints: &'a Endpoints,
}

impl Plan {
    /// Fails if the kernel rejects an option for this filesystem.
    pub async fn check_options(&self, filesystem: Filesystem) -> Result<()> {
        if self.options.is_empty() {
            return Ok(());
        }
        Job::CheckMountOptions(filesystem, self.options.clone()).run().await
    }

    /// Returns `None` if the disk is not mounted. If it is mounted where the plan says, this
    /// applies the rest of the plan to that mount.
    pub async fn adopt(
        &self,
        target: &Target<'_>,
        records: &RecordFolder,
    ) -> Result<Option<Mounted>> {
        let (disk, name) = (target.disk, target.disk.name());
        let (mounts, dir) = (mount_table::on(&target.device), self.at.dir.canonicalize().ok());
        let Some(first) = mounts.first() else { return Ok(None) };
        let Some(entry) = mounts.iter().find(|entry| Some(&entry.dir) == dir.as_ref()) else {
            let dir = first.dir.display();
            let message = format!("disk \"{name}\" is mounted on {dir}. Unmount it first.");
            return Err(Failure::new(ErrorKind::Conflict, message));
        };
        disk.check_running()?;
        if self.filesystem.is_some_and(|wanted| wanted.name() != entry.filesystem) {
            return Err(other_filesystem(name, &entry.filesystem));
        }
        let earlier = records.load::<MountRecord>(name).filter(|record| record.dir == entry.dir);
        let (caller, options) = match earlier {
            Some(record) => (record.caller, record.options),
            None => (self.at.caller.clone(), MountOptions::default()),
        };
        if !self.options.is_empty() && self.options != options {
            let message =
                format!("disk \"{name}\" is mounted with other options. Unmount it first.");
            return Err(Failure::new(ErrorKind::Conflict, message));
        }
        if let Some(owner) = self.owner {
            Job::SetOwner(entry.clone(), owner).run::<()>().await?;
        }
        let mounted = target.describe(&entry.dir, &entry.filesystem, &options);
        records.save(name, &MountRecord::new(disk, &entry.dir, self.persist, caller, options)?)?;
        Ok(Some(mounted))
    }

    pub async fn mount(self, target: &Target<'_>, records: &RecordFolder) -> Result<Mounted> {
        let (disk, device, name) = (target.disk, &target.device, target.disk.name());
        let read_only = disk.is_read_only();
        let (filesystem, existing) = match examine(disk).await? {
            Content::Blank if self.options.is_read_only() => {
                let message = format!(
                    "disk \"{name}\" is blank, and a read-only mount formats nothing. Leave out ro."
                );
                return Err(Failure::new(ErrorKind::Refused, message));
            }
            Content::Blank if !self.at.is_remount && disk.may_be_formatted() && !read_only => {
                let filesystem = self.filesystem.unwrap_or(Filesystem::Ext4);
                self.check_options(filesystem).await?;
                target.format(filesystem).await.map(|()| (filesystem, None))?
            }
            Content::Filesystem(found)
                if self.filesystem.is_none_or(|it| it == found.filesystem) =>
            {
                (found.filesystem, Some(found))
            }
            Content::Filesystem(found) => {
                return Err(other_filesystem(name, found.filesystem.name()));
            }
            Content::Blank | Content::Other => {
                return Err(Failure::new(
                    ErrorKind::Refused,
                    format!(
                        "disk \"{name}\" does not start with ext4, XFS or btrfs, and mica formats only a new disk. Attach it, and inspect it with `blkid -p`."
                    ),
                ));
            }
        };
        // A user who is not an administrator gets the filesystem that was made for them.
        let is_users = existing.is_none() && self.at.caller != Caller::Administrator;
        let owner = self.owner.or(is_users.then(|| self.at.caller.owner()));
        let (dir, earlier) = (self.at.dir.clone(), records.load::<MountRecord>(name));
        let Self { at, options, persist, .. } = self;
        let record = MountRecord::new(disk, &dir, persist, at.caller.clone(), options.clone())?;
        records.save(name, &record)?;
        let mount =
            NewMount { device: device.path.clone(), filesystem, read_only, options, at, owner };
        let is_immutable: bool = Job::Mount(mount).run().await.inspect_err(|_| match &earlier {
            Some(earlier) => drop(records.save(name, earlier)),
            None => records.remove(name),
        })?;

        let mut mounted = target.describe(&dir, filesystem.name(), &record.options);
        mounted.notes.extend(record.options.warnings());
        mounted.formatted = existing.is_none();
        if !is_immutable {
            mounted.notes.push(format!(
                "{} cannot be made immutable on its filesystem, so it accepts writes while the disk is not mounted.",
                dir.display()
            ));
        }
        if let Some(found) = existing
            && !read_only
            && !record.options.is_read_only()
            && found.size_bytes.saturating_add(MIN_GROWTH_BYTES) <= device.size_bytes()
        {
            mounted.notes.extend(content::grow(disk, device, found).await);
        }
        Ok(mounted)
    }
}

impl<'a> Target<'a> {
    pub fn find(disk: &'a Disk, endpoints: &'a Endpoints) -> Option<Self> {
        let (device, frontend) =
            (endpoints.device(disk.name())?, endpoints.describe(disk.name())?.frontend);
        Some(Self { disk, device, frontend, endpoints })
    }

    pub fn describe(&self, dir: &Path, filesystem: &str, options: &MountOptions) -> Mounted {
        let mounted =
            Mounted::new(self.disk.name(), self.frontend, &self.device.path, dir, filesystem);
        Mounted { options: options.to_vec(), ..mounted }
    }

    async fn format(&self, filesystem: Filesystem) -> Result<()> {
        let Self { disk, device, endpoints, .. } = self;
        // The disk may only look blank, because a user's writes are still in the kernel's cache.
        let users = endpoints.users_of(device).await;
        if !users.is_empty() || examine(disk).await? != Content::Blank {
            let (name, users) = (disk.name(), busy::list(&users));
            let message =
                format!("disk \"{name}\" is in use by {users}. End that, and mount it again.");
            return Err(Failure::new(ErrorKind::Conflict, message));
        }
        let made = filesystem.make(&device.path).await;
        if made.is_err() && endpoints.users_of(device).await.is_empty() {
            // Half a filesystem would keep the next attempt from formatting the disk.
            let _ = disk.write(Change::zero(0, disk.size_bytes())).await;
        }
        Ok(made?)
    }
}

fn other_filesystem(name: &Name, found: &str) -> Failure {
    Failure::worded(ErrorKind::Conflict, |to| {
        let fs = to.option("fs");
        format!("disk \"{name}\" already has a filesystem, which is {found}. Leave out {fs}.")
    })
}
