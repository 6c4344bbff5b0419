//! The two ways to make a block device: ublk, and a loop device on a FUSE file.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use mica_api::types::Frontend;
use mica_engine::{Block, Disk};
use mica_fuse::{Descriptors, Shape};
use mica_store::host::Work;
use mica_ublk::Rings;
use parking_lot::Mutex;

use crate::endpoints::endpoint::Resources;
use crate::helper::Job;
use crate::published::devices::{self, FoundDevice, Label};

pub struct Drivers {
    pub resources: Arc<Resources>,
    /// The threads that serve all ublk devices. They are started for the first one.
    rings: Mutex<Option<Arc<Rings>>>,
}

/// Answers the kernel's requests to one block device.
pub struct DeviceServer {
    pub kernel_name: String,
    driver: Driver,
}

enum Driver {
    Ublk(mica_ublk::Server),
    Loop(mica_fuse::Server),
}

/// The keeper holds a loop device's FUSE session under this key. For a ublk device it holds no
/// descriptor, but the key keeps it running, so that it can restart a daemon that dies.
pub fn key(kernel_name: &str) -> String {
    format!("device/{kernel_name}")
}

impl Drivers {
    pub fn new(resources: Arc<Resources>) -> Self {
        Self { resources, rings: Mutex::default() }
    }

    pub async fn add_ublk(&self, disk: &Arc<Disk>, label: Label) -> io::Result<DeviceServer> {
        let (rings, disk, keeper) = (self.rings()?, disk.clone(), self.resources.keeper.clone());
        let add = move || {
            let owner = devices::ublk_owner(&label.node);
            let (size, sector) = (disk.size_bytes(), disk.sector_bytes());
            let device =
                mica_ublk::Device::add_with_sectors(owner, size, sector, disk.is_read_only())?;
            let kernel_name = devices::ublk_name(&device);
            let started = (label.put_on(&kernel_name))
                .and_then(|()| keeper.keep(&key(&kernel_name), Vec::new()))
                .and_then(|()| mica_ublk::Server::start(&rings, device, disk));
            if started.is_err() {
                devices::remove_marker(&kernel_name);
                keeper.forget(&key(&kernel_name));
                let _ = device.delete();
            }
            Ok(DeviceServer { kernel_name, driver: Driver::Ublk(started?) })
        };
        self.resources.host.run(Work::Blocking, add).await
    }

    /// The keeper gets the FUSE session last. If the daemon dies before that, the session ends with
    /// it, and so the helper cannot be left waiting for an answer.
    pub async fn add_loop(&self, disk: &Arc<Disk>, label: Label) -> io::Result<DeviceServer> {
        let (session, mount) = mica_fuse::mount(Shape::Folder)?;
        let fuse = mica_fuse::Server::start(&self.resources.queues, &session, disk.clone())?;
        let job = Job::AddLoop {
            file_name: label.to_string(),
            read_only: disk.is_read_only(),
            sector_bytes: disk.sector_bytes(),
        };
        let server = match job.run_with(mount.into()).await {
            Ok(kernel_name) => DeviceServer { kernel_name, driver: Driver::Loop(fuse) },
            Err(error) => {
                fuse.close().await;
                return Err(io::Error::other(error));
            }
        };
        let descriptors = vec![session.connection, session.journal];
        if let Err(error) = self.resources.keeper.keep(&key(&server.kernel_name), descriptors) {
            server.destroy(&self.resources).await;
            return Err(error);
        }
        Ok(server)
    }

    /// Serves a device that the previous daemon left, with the descriptors that its keeper held.
    pub async fn resume(
        &self,
        found: &FoundDevice,
        disk: &Arc<Disk>,
        descriptors: Vec<OwnedFd>,
    ) -> io::Result<DeviceServer> {
        let Resources { keeper, host, queues, .. } = &*self.resources;
        let (kernel_name, disk) = (found.kernel_name.clone(), disk.clone());
        let driver = if let Some(device) = found.ublk {
            let rings = self.rings()?;
            keeper.inherit(&key(&kernel_name), Vec::new());
            let recover = move || mica_ublk::Server::recover(&rings, device, disk);
            Driver::Ublk(host.run(Work::Blocking, recover).await?)
        } else {
            let [connection, journal] =
                descriptors.try_into().map_err(|_| io::ErrorKind::InvalidData)?;
            let session = Descriptors { connection, journal };
            let fuse = mica_fuse::Server::start(queues, &session, disk)?;
            keeper.inherit(&key(&kernel_name), vec![session.connection, session.journal]);
            Driver::Loop(fuse)
        };
        Ok(DeviceServer { kernel_name, driver })
    }

    fn rings(&self) -> io::Result<Arc<Rings>> {
        let mut rings = self.rings.lock();
        if let Some(rings) = &*rings {
            return Ok(rings.clone());
        }
        Ok(rings.insert(Arc::new(Rings::start(&tokio::runtime::Handle::current())?)).clone())
    }
}

impl DeviceServer {
    pub fn frontend(&self) -> Frontend {
        match self.driver {
            Driver::Ublk(_) => Frontend::Ublk,
            Driver::Loop(_) => Frontend::Loop,
        }
    }

    pub fn ublk_device(&self) -> Option<mica_ublk::Device> {
        match &self.driver {
            Driver::Ublk(server) => Some(server.device()),
            Driver::Loop(_) => None,
        }
    }

    /// Grows the file under a loop device. It does nothing for a ublk device.
    pub fn grow_file(&self, size_bytes: u64) -> std::io::Result<()> {
        match &self.driver {
            Driver::Ublk(_) => Ok(()),
            Driver::Loop(fuse) => fuse.announce_size(size_bytes),
        }
    }

    /// Stops serving. A ublk device is deleted, and a loop device must have been freed already.
    pub async fn close(self, resources: &Resources) {
        let Self { kernel_name, driver } = self;
        devices::remove_marker(&kernel_name);
        resources.keeper.forget(&key(&kernel_name));
        match driver {
            Driver::Loop(fuse) => fuse.close().await,
            Driver::Ublk(ublk) => {
                if let Err(error) = resources.host.run(Work::Blocking, move || ublk.remove()).await
                {
                    tracing::warn!("cannot delete /dev/{kernel_name}: {error}");
                }
            }
        }
    }

    /// Stops serving, and then frees a loop device that is still this node's. One whose node is bound
    /// somewhere keeps its number, until a later sweep.
    pub async fn destroy(self, resources: &Resources) {
        let (name, is_loop) = (self.kernel_name.clone(), self.frontend() == Frontend::Loop);
        self.close(resources).await;
        if is_loop
            && Label::of(&name).is_some_and(|label| label.node == resources.node_id)
            && binds_of(resources, &name).await.is_empty()
        {
            let _ = Job::ClearLoop(name).run::<()>().await;
        }
    }
}

pub async fn binds_of(resources: &Resources, kernel_name: &str) -> Vec<PathBuf> {
    let kernel_name = kernel_name.to_owned();
    resources.host.run(Work::Blocking, move || devices::binds_of(&kernel_name)).await
}
