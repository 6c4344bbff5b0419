//! The list of front ends: how each opens an endpoint, and how each resumes one after a restart.

use std::sync::Arc;

use mica_api::types::Frontend;
use mica_engine::Disk;
use mica_format::Name;
use mica_linux::mount_table;

use super::attachment::Attachment;
use super::block::{self, BlockEndpoint, Drivers};
use super::endpoint::{Endpoint, Resources};
use super::file::FileEndpoint;
use super::nbd::NbdEndpoint;
use super::shared::{self, SharedFiles};
use super::vhost::VhostEndpoint;
use crate::failure::{Failure, Result};
use crate::keeper::Kept;
use crate::published::files;

pub struct Frontends {
    pub resources: Arc<Resources>,
    drivers: Drivers,
    shared: Arc<SharedFiles>,
}

pub enum OpenError {
    /// This kind of endpoint cannot be had here, for the reason in the clause. Another kind may work.
    Obstacle(String),
    Failed(Failure),
}

impl From<Failure> for OpenError {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

impl Frontends {
    pub fn new(resources: Resources) -> Self {
        let resources = Arc::new(resources);
        let shared = SharedFiles::new(resources.clone());
        Self { drivers: Drivers::new(resources.clone()), shared, resources }
    }

    pub async fn open(
        &self,
        disk: &Arc<Disk>,
        attachment: &Attachment,
    ) -> Result<Arc<dyn Endpoint>, OpenError> {
        let resources = &self.resources;
        Ok(match attachment {
            Attachment::Nbd | Attachment::NbdUnix(_) | Attachment::NbdTcp(_) => {
                Arc::new(NbdEndpoint::open(resources, disk, attachment).await?)
            }
            Attachment::VhostUser(path) => {
                Arc::new(VhostEndpoint::open(resources, disk, path.clone())?)
            }
            Attachment::Ublk | Attachment::Loop => {
                let opened = BlockEndpoint::open(&self.drivers, disk, attachment.frontend()).await;
                Arc::new(opened.map_err(OpenError::Obstacle)?)
            }
            Attachment::File { .. } if let Some(key) = shared::key_of(disk) => {
                Arc::new(self.shared.open(disk, key).await?)
            }
            Attachment::File { owner, .. } => {
                Arc::new(FileEndpoint::open(resources, disk, *owner).await?)
            }
        })
    }

    /// Resumes what the previous daemon left, and passes each endpoint to `add`. If `strict`, a
    /// device or a file that cannot be resumed is an error, and stays paused for another daemon.
    pub async fn resume(
        &self,
        disks: &[Arc<Disk>],
        mut kept: Kept,
        strict: bool,
        add: impl Fn(&Name, Arc<dyn Endpoint>),
    ) -> Result<()> {
        let resources = &self.resources;
        let report = |error: Failure| {
            if strict {
                return Err(error);
            }
            tracing::error!("{error}");
            Ok(())
        };
        for resumed in BlockEndpoint::resume_all(&self.drivers, disks, &mut kept).await {
            match resumed {
                Ok(device) => add(&device.label.disk.clone(), Arc::new(device)),
                Err(error) => report(error)?,
            }
        }
        let mounts = mount_table::read();
        for disk in disks {
            match FileEndpoint::resume(resources, disk, &mut kept, &mounts) {
                Some(Ok(file)) => add(disk.name(), Arc::new(file)),
                Some(Err(error)) => report(error)?,
                None => {}
            }
            match self.shared.resume(disk, &mut kept, &mounts).await {
                Some(Ok(file)) => add(disk.name(), Arc::new(file)),
                Some(Err(error)) => report(error)?,
                None => {}
            }
        }
        for (name, disk) in disks.iter().map(|disk| (disk.name(), disk)) {
            match VhostEndpoint::resume(resources, disk, &mut kept) {
                Ok(Some(socket)) => add(name, Arc::new(socket)),
                Ok(None) => {}
                Err(error) => {
                    tracing::error!("the VMM of disk \"{name}\" has to connect again: {error}")
                }
            }
        }
        // The keeper forgets the rest first. The saved state of an NBD connection is stale as soon
        // as the connection goes on, and must not be resumed a second time.
        kept.keys().for_each(|key| resources.keeper.forget(key));
        for (name, disk) in disks.iter().map(|disk| (disk.name(), disk)) {
            match NbdEndpoint::resume(resources, disk, &mut kept) {
                Ok(Some(socket)) => add(name, Arc::new(socket)),
                Ok(None) => {}
                Err(error) => {
                    tracing::error!("the NBD clients of disk \"{name}\" were lost: {error}")
                }
            }
        }
        Ok(())
    }

    /// Removes the devices and the files that the previous daemon left, except the `resumed` ones.
    pub async fn sweep(&self, resumed: &[Arc<dyn Endpoint>]) {
        let node_id = &self.resources.node_id;
        let devices = resumed.iter().filter_map(|it| Some(it.device()?.kernel_name.clone()));
        let devices = devices.collect();
        block::sweep(node_id, devices).await;
        let files = resumed.iter().map(|it| it.describe());
        let files = files.filter(|it| it.frontend == Frontend::File).filter_map(|it| it.path);
        files::sweep(node_id, &files.collect::<Vec<_>>());
    }
}
