//! The volumes that this node has mounted: who uses each, and releasing those that nobody uses, so
//! that another node can have them.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use mica_api::ErrorKind;
use mica_format::Name;
use tokio::sync::Notify;

use super::users::Users;
use crate::attachments::Attachments;
use crate::endpoints::Endpoints;
use crate::failure::{Audience, Failure, Result};
use crate::filesystems::Filesystems;
use crate::locks::{Guard, LockMap};
use crate::mounts::Mounts;
use crate::reports::Reports;
use crate::root::Root;

const RETRY_PAUSE: Duration = Duration::from_secs(5);
/// How long users that need a container may go without one before they are dropped.
const MISSING_CONTAINER_PATIENCE: Duration = Duration::from_secs(60);

pub struct MountedVolumes {
    pub root: Root,
    pub endpoints: Arc<Endpoints>,
    pub filesystems: Arc<Filesystems>,
    pub attachments: Arc<Attachments>,
    pub mounts: Arc<Mounts>,
    pub reports: Arc<Reports>,
    pub locks: LockMap<Name>,
    /// Wakes [`Self::keep_releasing`] when a volume may be left without a user.
    pub may_be_unused: Notify,
}

impl MountedVolumes {
    pub async fn lock(&self, name: &Name) -> Guard {
        self.locks.lock(name.clone()).await
    }

    fn is_mounted(&self, name: &Name) -> bool {
        self.filesystems.record(name).is_some_and(|record| record.dir == self.root.volume_dir(name))
    }

    /// A volume has no users after a reboot, or after someone has unmounted its disk by hand.
    pub fn users(&self, name: &Name) -> Users {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let stored = self.root.volume_users().load::<Users>(name).unwrap_or_default();
        stored.still_valid(boot, self.is_mounted(name))
    }

    pub fn save_users(&self, name: &Name, users: &Users) -> Result<()> {
        Ok(self.root.volume_users().save(name, users)?)
    }

    /// Releases the volumes that no request will: after a reboot, after a mount that failed or that
    /// its caller gave up on, and once the store is back. It runs as long as the daemon.
    pub async fn keep_releasing(&self) {
        // Each volume has its own future, so that a long upload of one holds up no other.
        let (mut names, mut settling) = (BTreeSet::new(), FuturesUnordered::new());
        loop {
            for (name, _) in self.root.volume_users().all::<Users>() {
                if names.insert(name.clone()) {
                    settling.push(self.settle(name));
                }
            }
            loop {
                tokio::select! {
                    biased;
                    Some(settled) = settling.next() => { names.remove(&settled); }
                    () = self.may_be_unused.notified() => break,
                }
            }
        }
    }

    /// Returns the name once nothing is left to do for the volume until its next request.
    async fn settle(&self, name: Name) -> Name {
        let mut container_missing_since = None;
        loop {
            let lock = self.lock(&name).await;
            let mut users = self.users(&name);
            let is_settled = if users.needs_container() && !self.has_container(&name).await {
                let since = container_missing_since.get_or_insert_with(Instant::now);
                if since.elapsed() >= MISSING_CONTAINER_PATIENCE {
                    users.clear();
                    if self.save_users(&name, &users).is_ok() {
                        tracing::warn!("volume \"{name}\" is released, since no container has it");
                    }
                }
                false
            } else {
                container_missing_since = None;
                !users.is_empty() || self.release(&name, &lock).await.is_ok()
            };
            if is_settled {
                return name;
            }
            drop(lock);
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    /// Unmounts and detaches a volume, unless a container has it.
    pub async fn release(&self, name: &Name, _lock: &Guard) -> Result<()> {
        if self.is_mounted(name) {
            self.check_no_container(name).await?;
            self.mounts.unmount(name).await?;
        }
        let mut users = self.users(name);
        if users.is_attaching {
            self.undo_attach(name).await?;
            users.is_attaching = false;
            self.save_users(name, &users)?;
        }
        Ok(())
    }

    /// A mount that fails halfway may leave the disk attached, or claimed in the store.
    async fn undo_attach(&self, name: &Name) -> Result<()> {
        let has_other_endpoint =
            self.endpoints.describe(name).is_some() && self.endpoints.device(name).is_none();
        if has_other_endpoint || self.filesystems.record(name).is_some() {
            // Someone has attached or mounted the disk by hand since.
            return Ok(());
        }
        match self.attachments.detach(name, false).await {
            // The disk is another node's or is deleted, or someone has begun to use its device.
            Err(error) if matches!(error.kind, ErrorKind::Held | ErrorKind::Conflict) => Ok(()),
            // This is final if the disk is missing, but not if the whole store is.
            Err(error) if error.kind == ErrorKind::NotFound => {
                self.reports.find_disk(name, Audience::CommandLine).await.map(drop)
            }
            detached => detached.map(drop),
        }
    }

    /// Asks the kernel and not the count of users, which is wrong after Docker or Podman has crashed.
    pub async fn check_no_container(&self, name: &Name) -> Result<()> {
        if self.is_mounted(name) && self.has_container(name).await {
            let message =
                format!("volume \"{name}\" is in use by a container. Stop that, and try again.");
            return Err(Failure::new(ErrorKind::Conflict, message));
        }
        Ok(())
    }

    async fn has_container(&self, name: &Name) -> bool {
        let Some(device) = self.endpoints.device(name) else { return false };
        // The node's own mount propagates to other namespaces, and to containers that see the
        // host's files. Those copies do not count, since they disappear with it.
        let top = self.root.volume_dir(name);
        let is_copy = |dir: &Path| dir.ends_with(top.strip_prefix("/").unwrap_or(&top));
        self.filesystems.foreign_mounts(&device).await.iter().any(|entry| !is_copy(&entry.dir))
    }
}
