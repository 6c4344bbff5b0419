//! The ublk and loop front ends: a disk as a block device in `/dev/mica`.

mod drivers;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
pub use drivers::Drivers;
use drivers::{DeviceServer, binds_of};
use futures::future::join_all;
use mica_api::ErrorKind;
use mica_api::types::{Attached, Frontend};
use mica_engine::Disk;
use mica_linux::block_device::{self, BlockDevice, remove_node};
use mica_linux::busy;
use mica_store::host::Work;
use parking_lot::Mutex;

use super::endpoint::{Endpoint, NewSize, Resources, in_use};
use super::probe::probe;
use crate::failure::{Failure, Result};
use crate::helper::Job;
use crate::keeper::Kept;
use crate::published::devices::{self, Label};

/// udev opens a device for a moment whenever it has changed.
const BUSY_PATIENCE: Duration = Duration::from_secs(1);
const BUSY_POLL: Duration = Duration::from_millis(50);

pub struct BlockEndpoint {
    resources: Arc<Resources>,
    pub label: Label,
    frontend: Frontend,
    device: BlockDevice,
    server: Mutex<Option<DeviceServer>>,
}

impl BlockEndpoint {
    /// The error is a clause that says why this kind of device cannot be had.
    pub async fn open(
        drivers: &Drivers,
        disk: &Arc<Disk>,
        frontend: Frontend,
    ) -> Result<Self, String> {
        probe(frontend).await?;
        let resources = &drivers.resources;
        let label = Label::new(&resources.node_id, disk.name());
        let server = if frontend == Frontend::Ublk {
            let added = drivers.add_ublk(disk, label.clone()).await;
            added.map_err(|cause| format!("ublk fails: {cause}"))?
        } else {
            let added = drivers.add_loop(disk, label.clone()).await;
            added.map_err(|cause| format!("FUSE and loop fail: {cause}"))?
        };
        match publish(resources, &label, &server) {
            Ok(device) => Ok(Self::new(resources, label, device, server)),
            Err(cause) => {
                server.destroy(resources).await;
                Err(format!("/dev/mica/{} cannot be made: {cause}", label.disk))
            }
        }
    }

    /// Resumes the devices that the previous daemon left for `disks`, all at once.
    pub async fn resume_all(
        drivers: &Drivers,
        disks: &[Arc<Disk>],
        kept: &mut Kept,
    ) -> Vec<Result<Self>> {
        let (resources, mut resuming) = (&drivers.resources, Vec::new());
        for found in devices::find(&resources.node_id) {
            let Some(disk) = disks.iter().find(|it| found.disk.as_ref() == Some(it.name())) else {
                continue;
            };
            // The kernel can recover a ublk device. A loop device is lost with its FUSE session.
            let descriptors = kept.remove(&drivers::key(&found.kernel_name));
            let Some(descriptors) = descriptors.or(found.ublk.map(|_| Vec::new())) else {
                continue;
            };
            resuming.push(async move {
                let label = Label::new(&resources.node_id, disk.name());
                let resumed = drivers.resume(&found, disk, descriptors).await.and_then(|server| {
                    let device = publish(resources, &label, &server)?;
                    Ok(Self::new(resources, label, device, server))
                });
                resumed.map_err(|cause| {
                    let (device, name) = (&found.kernel_name, disk.name());
                    let message =
                        format!("cannot resume /dev/{device} of disk \"{name}\": {cause}.");
                    Failure::new(ErrorKind::Failed, message)
                })
            });
        }
        join_all(resuming).await
    }

    fn new(
        resources: &Arc<Resources>,
        label: Label,
        device: BlockDevice,
        server: DeviceServer,
    ) -> Self {
        let (frontend, server) = (server.frontend(), Mutex::new(Some(server)));
        Self { resources: resources.clone(), label, frontend, device, server }
    }
}

#[async_trait]
impl Endpoint for BlockEndpoint {
    fn describe(&self) -> Attached {
        Attached::new(&self.label.disk, self.frontend, Some(self.device.path.clone()))
    }

    fn device(&self) -> Option<&BlockDevice> {
        Some(&self.device)
    }

    async fn announce_size(&self, size_bytes: u64) -> NewSize {
        if self.device.size_bytes() >= size_bytes {
            return NewSize::Visible;
        }
        let pending = |cause: String| {
            NewSize::Pending(format!(
                "The device keeps its size until it is attached again: {cause}"
            ))
        };
        let ublk = self.server.lock().as_ref().and_then(DeviceServer::ublk_device);
        let Some(ublk) = ublk else {
            if let Some(Err(error)) = self.server.lock().as_ref().map(|it| it.grow_file(size_bytes))
            {
                return pending(format!("its file cannot grow ({error})."));
            }
            let grown = Job::GrowLoop(self.device.path.clone()).run().await;
            return grown.map_or_else(|error| pending(error.to_string()), |()| NewSize::Visible);
        };
        match self.resources.host.run(Work::Blocking, move || ublk.resize(size_bytes)).await {
            Ok(()) => NewSize::Visible,
            Err(cause) if cause.kind() == io::ErrorKind::Unsupported => NewSize::NeedsReopen,
            Err(cause) => pending(format!("ublk cannot resize it ({cause}).")),
        }
    }

    async fn check_unbound(&self) -> Result<()> {
        match binds_of(&self.resources, &self.device.kernel_name).await.first() {
            Some(path) => {
                Err(in_use(&self.label.disk, &[format!("the mount on {}", path.display())]))
            }
            None => Ok(()),
        }
    }

    /// Flushes the device, and deletes its node.
    async fn release(&self) -> Result<()> {
        let Self { resources, label, device, .. } = self;
        if Label::of(&device.kernel_name).as_ref() != Some(label) {
            // Someone has freed the device by hand, and its number may be another's by now.
            remove_node(&device.path);
            return Ok(());
        }
        self.check_unbound().await?;
        let deadline = Instant::now() + BUSY_PATIENCE;
        loop {
            let users = users(resources, device).await;
            if !users.is_empty() {
                return Err(in_use(&label.disk, &users));
            }
            // The node is published again, in case someone has deleted it.
            let path = label.publish(device.number, resources.group).unwrap_or(device.path.clone());
            let loop_name = (self.frontend == Frontend::Loop).then(|| device.kernel_name.clone());
            match (Job::ReleaseDevice { path, loop_name }).run().await {
                Err(error) if error.kind == ErrorKind::Conflict => {}
                released => return released,
            }
            if Instant::now() >= deadline {
                let device = device.clone();
                let holders = move || busy::holders_of_device(&device);
                return Err(in_use(
                    &label.disk,
                    &resources.host.run(Work::Blocking, holders).await,
                ));
            }
            tokio::time::sleep(BUSY_POLL).await;
        }
    }

    async fn close(&self, was_released: bool) {
        let Some(server) = self.server.lock().take() else { return };
        if was_released {
            return server.close(&self.resources).await;
        }
        remove_node(&self.device.path);
        server.destroy(&self.resources).await;
    }
}

fn publish(resources: &Resources, label: &Label, server: &DeviceServer) -> io::Result<BlockDevice> {
    let number = block_device::number_of(&server.kernel_name)?;
    let path = label.publish(number, resources.group)?;
    Ok(BlockDevice { path, kernel_name: server.kernel_name.clone(), number })
}

/// Lists the processes that have the device open for more than a moment.
pub async fn users(resources: &Resources, device: &BlockDevice) -> Vec<String> {
    let deadline = Instant::now() + BUSY_PATIENCE;
    loop {
        let device = device.clone();
        let users = resources.host.run(Work::Blocking, move || busy::of_device(&device)).await;
        if users.is_empty() || Instant::now() >= deadline {
            return users;
        }
        tokio::time::sleep(BUSY_POLL).await;
    }
}

/// Removes the node's devices, except those with the `spared` kernel names. The FUSE sessions of
/// those that go must be closed by now.
pub async fn sweep(node_id: &str, spared: Vec<String>) {
    if devices::find(node_id).iter().any(|found| !spared.contains(&found.kernel_name)) {
        let _ = Job::SweepDevices { node: node_id.into(), spared }.run::<()>().await;
    }
}
