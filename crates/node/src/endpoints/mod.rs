//! The endpoints of the attached disks. An endpoint is where a guest reaches a disk, and a front end
//! is a kind of endpoint.
//!
//! A front end is a file here that implements [`Endpoint`]. It has a variant in `attachment.rs`,
//! which `choice.rs` makes from a request, and `frontends.rs` opens and resumes.

mod attachment;
mod block;
mod choice;
mod device_nodes;
mod endpoint;
mod file;
mod frontends;
mod nbd;
mod probe;
mod shared;
mod sockets;
mod vhost;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

pub use attachment::Attachment;
pub use choice::FrontendChoice;
use device_nodes::DeviceNodes;
pub use device_nodes::requested_node;
use endpoint::Endpoint;
pub use endpoint::{NewSize, Resources};
use frontends::{Frontends, OpenError};
use futures::future::join_all;
use mica_api::types::Attached;
use mica_engine::{Block, Disk};
use mica_format::Name;
use mica_linux::block_device::BlockDevice;
use mica_linux::device_node::DeviceNode;
use parking_lot::Mutex;
pub use probe::probe;

use crate::failure::{Audience, Failure, Result};
use crate::keeper::Kept;
use crate::published::devices::Label;

/// Whoever opens or closes a disk's endpoint holds the lock of the disk's name.
pub struct Endpoints {
    frontends: Frontends,
    device_nodes: DeviceNodes,
    /// An error stands for a disk that is attached, but whose endpoint could not be opened again.
    by_disk: Mutex<BTreeMap<Name, Result<Arc<dyn Endpoint>>>>,
}

impl Endpoints {
    pub fn new(resources: Resources) -> Self {
        let device_nodes = DeviceNodes(resources.root.device_nodes());
        Self { frontends: Frontends::new(resources), device_nodes, by_disk: Mutex::default() }
    }

    fn get(&self, name: &Name) -> Option<Arc<dyn Endpoint>> {
        self.by_disk.lock().get(name)?.as_ref().ok().cloned()
    }

    fn all(&self) -> Vec<Arc<dyn Endpoint>> {
        self.by_disk.lock().values().flatten().cloned().collect()
    }

    pub fn describe(&self, name: &Name) -> Option<Attached> {
        Some(self.get(name)?.describe())
    }

    /// Says why the disk has no endpoint, or what its guest has done wrong.
    pub fn fault(&self, name: &Name, to: Audience) -> Option<String> {
        let entry = self.by_disk.lock().get(name)?.clone();
        entry.map_or_else(|failure| Some(failure.message(to).into()), |endpoint| endpoint.fault())
    }

    pub fn device(&self, name: &Name) -> Option<BlockDevice> {
        self.get(name)?.device().cloned()
    }

    pub fn devices(&self) -> Vec<(Name, BlockDevice)> {
        let names: Vec<_> = self.by_disk.lock().keys().cloned().collect();
        names.into_iter().filter_map(|name| self.device(&name).map(|it| (name, it))).collect()
    }

    fn device_number(&self, name: &Name) -> Option<u64> {
        self.device(name).map(|device| device.number)
    }

    /// Returns the paths that a block device of the disk can have, now or under an earlier daemon.
    pub fn device_paths(&self, name: &Name) -> [PathBuf; 2] {
        Label::new(&self.frontends.resources.node_id, name).paths()
    }

    /// Lists the processes that have the device open for more than a moment.
    pub async fn users_of(&self, device: &BlockDevice) -> Vec<String> {
        block::users(&self.frontends.resources, device).await
    }

    /// Fails if no front end of the choice can work on this machine. Otherwise it returns what to
    /// store until the endpoint is open, so that the next daemon can finish an interrupted attach.
    pub async fn plan(&self, name: &Name, choice: &FrontendChoice) -> Result<Attachment> {
        let (candidates, mut obstacles) = (choice.candidates(), Vec::new());
        for candidate in &candidates {
            if !candidate.is_block_device() {
                return Ok(candidate.clone());
            }
            match probe(candidate.frontend()).await {
                // The best device is stored even so, since a stored ublk falls back to loop.
                Ok(()) => return Ok(candidates[0].clone()),
                Err(obstacle) => obstacles.push(obstacle),
            }
        }
        Err(no_device(name, obstacles))
    }

    /// Opens the first front end of the choice that works, and stores that with the disk.
    pub async fn open(&self, disk: &Arc<Disk>, choice: &FrontendChoice) -> Result<Attached> {
        let mut obstacles = Vec::new();
        for candidate in choice.candidates() {
            match self.frontends.open(disk, &candidate).await {
                Ok(endpoint) => {
                    let reason = (!obstacles.is_empty()).then(|| join(obstacles));
                    let attached = Attached { reason, ..endpoint.describe() };
                    return self.register(disk, endpoint, candidate).await.map(|()| attached);
                }
                Err(OpenError::Obstacle(obstacle)) => obstacles.push(obstacle),
                Err(OpenError::Failed(failure)) => return Err(failure),
            }
        }
        Err(no_device(disk.name(), obstacles))
    }

    async fn register(
        &self,
        disk: &Arc<Disk>,
        endpoint: Arc<dyn Endpoint>,
        requested: Attachment,
    ) -> Result<()> {
        let (name, stored) = (disk.name(), endpoint.bound_to().unwrap_or(requested).encode());
        self.by_disk.lock().insert(name.clone(), Ok(endpoint));
        if stored != disk.attachment()
            && let Err(error) = disk.set_attachment(stored).await
        {
            self.force_close(name).await;
            return Err(error.into());
        }
        if let Err(error) = self.device_nodes.restore(name, self.device_number(name)).await {
            tracing::error!("disk \"{name}\": {error}");
        }
        Ok(())
    }

    /// Opens the endpoint that is stored with the disk. A failure shows in the disk's status.
    pub async fn reopen(&self, disk: &Arc<Disk>) {
        let opened = async { self.open(disk, &Attachment::of(disk)?.into()).await };
        // A member of a group may be attached only because the others are.
        let is_idle_member = disk.attachment().is_empty() && disk.membership().is_some();
        let needs_none = is_idle_member || Attachment::is_evicted(disk);
        if !is_leaving(disk)
            && !needs_none
            && let Err(error) = opened.await
        {
            tracing::error!("disk \"{}\": {error}", disk.name());
            self.by_disk.lock().insert(disk.name().clone(), Err(error));
        }
    }

    pub async fn announce_size(&self, disk: &Disk) -> NewSize {
        match self.get(disk.name()) {
            Some(endpoint) => endpoint.announce_size(disk.size_bytes()).await,
            None => NewSize::Visible,
        }
    }

    /// Closes the disk's endpoint, unless it is in use. NBD clients are disconnected even so.
    pub async fn close(&self, name: &Name) -> Result<()> {
        if let Some(endpoint) = self.get(name) {
            let number = endpoint.device().map(|device| device.number);
            if number.is_some() {
                // The extra node goes first, since the device's number may soon be another's.
                self.device_nodes.remove(name).await;
            }
            if let Err(error) = endpoint.release().await {
                return self.device_nodes.restore(name, number).await.and(Err(error));
            }
        }
        self.remove(name, true).await;
        Ok(())
    }

    /// See [`Endpoint::check_unbound`].
    pub async fn check_unbound(&self, name: &Name) -> Result<()> {
        let Some(endpoint) = self.get(name) else { return Ok(()) };
        endpoint.check_unbound().await
    }

    /// Closes the disk's endpoint even if it is in use. Its guest gets errors.
    pub async fn force_close(&self, name: &Name) {
        self.device_nodes.remove(name).await;
        self.remove(name, false).await;
    }

    async fn remove(&self, name: &Name, was_released: bool) {
        let Some(Ok(endpoint)) = self.by_disk.lock().remove(name) else { return };
        endpoint.close(was_released).await;
    }

    pub async fn add_device_node(&self, name: &Name, node: DeviceNode) -> Result<()> {
        self.device_nodes.add(name, node, self.device_number(name)).await
    }

    pub async fn forget_device_node(&self, name: &Name) {
        self.device_nodes.forget(name).await;
    }

    /// Pauses the guests, and leaves the endpoints with the keeper for the next daemon.
    pub async fn hand_over(&self) {
        join_all(self.all().iter().map(|endpoint| endpoint.hand_over())).await;
    }

    /// Gives each disk an endpoint: the one that the previous daemon left, or else a new one.
    /// [`Frontends::resume`] explains `strict`.
    pub async fn resume(&self, mut disks: Vec<Arc<Disk>>, kept: Kept, strict: bool) -> Result<()> {
        disks.retain(|disk| !is_leaving(disk));
        let add =
            |name: &Name, endpoint| drop(self.by_disk.lock().insert(name.clone(), Ok(endpoint)));
        self.frontends.resume(&disks, kept, strict, add).await?;
        if let Err(error) = self.frontends.resources.keeper.replace_inherited() {
            tracing::error!("cannot start a keeper: {error}");
        }
        self.device_nodes.remove_stale(|name| self.device_number(name)).await;
        self.frontends.sweep(&self.all()).await;
        disks.retain(|disk| self.get(disk.name()).is_none());
        join_all(disks.iter().map(|disk| self.reopen(disk))).await;
        self.all().iter().for_each(|endpoint| endpoint.expect_guest());
        Ok(())
    }
}

/// Whether the disk's detach has gone too far to be undone.
fn is_leaving(disk: &Disk) -> bool {
    matches!(disk.check_running(), Err(mica_engine::Error::Leaving(_)))
}

fn join(mut obstacles: Vec<String>) -> String {
    obstacles.dedup();
    obstacles.join(", and ")
}

fn no_device(name: &Name, obstacles: Vec<String>) -> Failure {
    probe::refused(format!("disk \"{name}\" can have no block device: {}.", join(obstacles)))
}
