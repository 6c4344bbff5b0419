//! Disks as block devices in `/dev/mica`: through ublk, or through FUSE and a loop device.

pub(crate) mod file;
mod label;
mod probe;
pub(crate) mod users;

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use label::Found;
pub(crate) use label::{Label, parse_number, remove_node, sweep};
use mica_engine::{Block, Disk};
use mica_format::Name;
use mica_fuse::{Descriptors, Shape};
use mica_queue::Queues;
use mica_store::host::{Host, Work};
use mica_ublk::Rings;
use parking_lot::Mutex;
pub(crate) use probe::{probe, probe_any};

use crate::api::types::Frontend;
use crate::caller::Group;
use crate::helper::Job;
use crate::keeper::{Keeper, Kept};
use crate::{ErrorKind, Result};

/// udev opens a device for a moment whenever it has changed.
const BUSY_PATIENCE: Duration = Duration::from_secs(1);
const BUSY_POLL: Duration = Duration::from_millis(50);

/// What all devices of a node share.
pub(crate) struct Devices {
    pub node: String,
    pub group: Group,
    pub host: Arc<dyn Host>,
    pub queues: Arc<Queues>,
    pub keeper: Arc<Keeper>,
    /// Started for the first ublk device.
    pub rings: Mutex<Option<Arc<Rings>>>,
}

pub(crate) struct Device {
    pub place: Place,
    server: Server,
}

/// Where a device is.
#[derive(Clone, Debug)]
pub(crate) struct Place {
    pub frontend: Frontend,
    pub path: PathBuf,
    /// The kernel's name, such as `loop3`.
    pub name: String,
    pub number: u64,
}

enum Server {
    Ublk(mica_ublk::Server),
    Loop(mica_fuse::Server),
}

impl Place {
    /// As the kernel has it, which after a resize may be less than the disk's.
    pub fn size_bytes(&self) -> u64 {
        let sectors = std::fs::read_to_string(format!("/sys/block/{}/size", self.name));
        sectors.ok().and_then(|text| text.trim().parse::<u64>().ok()).unwrap_or(0) * 512
    }
}

fn key(device: &str) -> String {
    format!("device/{device}")
}

impl Devices {
    pub async fn add(&self, frontend: Frontend, disk: &Arc<Disk>) -> Result<Device, String> {
        probe(frontend).await?;
        let (name, server) = match frontend {
            Frontend::Ublk => {
                self.add_ublk(disk).await.map_err(|cause| format!("ublk fails: {cause}"))
            }
            _ => self.add_loop(disk).await.map_err(|cause| format!("FUSE and loop fail: {cause}")),
        }?;
        self.publish(name, disk.name(), server).await
    }

    async fn add_ublk(&self, disk: &Arc<Disk>) -> io::Result<(String, Server)> {
        let (rings, disk, label) = (self.rings()?, disk.clone(), self.label(disk.name()));
        let keeper = self.keeper.clone();
        let add = move || {
            let owner = label::ublk_owner(&label.node);
            let (size, sector) = (disk.size_bytes(), disk.sector_bytes());
            let device =
                mica_ublk::Device::add_with_sectors(owner, size, sector, disk.is_read_only())?;
            let name = label::ublk_name(&device);
            let started = (label.put_on(&name))
                .and_then(|()| keeper.keep(&key(&name), Vec::new()))
                .and_then(|()| mica_ublk::Server::start(&rings, device, disk));
            if started.is_err() {
                label::remove_marker(&name);
                keeper.forget(&key(&name));
                let _ = device.delete();
            }
            Ok((name, Server::Ublk(started?)))
        };
        self.host.run(Work::Blocking, add).await
    }

    /// The keeper gets the session last. Until then it ends with the daemon, and so does the helper.
    async fn add_loop(&self, disk: &Arc<Disk>) -> io::Result<(String, Server)> {
        let (descriptors, mount) = mica_fuse::mount(Shape::Folder)?;
        let server = mica_fuse::Server::start(&self.queues, &descriptors, disk.clone())?;
        let job = Job::AddLoop {
            label: self.label(disk.name()).to_string(),
            read_only: disk.is_read_only(),
            sector_bytes: disk.sector_bytes(),
        };
        let name: String = match job.run_with(mount.into()).await {
            Ok(name) => name,
            Err(error) => {
                server.close().await;
                return Err(io::Error::other(error));
            }
        };
        let Descriptors { connection, journal } = descriptors;
        if let Err(error) = self.keeper.keep(&key(&name), vec![connection, journal]) {
            self.destroy(&name, Server::Loop(server)).await;
            return Err(error);
        }
        Ok((name, Server::Loop(server)))
    }

    async fn publish(&self, name: String, disk: &Name, server: Server) -> Result<Device, String> {
        let frontend =
            if matches!(server, Server::Ublk(_)) { Frontend::Ublk } else { Frontend::Loop };
        let publish = |number| Ok((self.label(disk).publish(number, self.group)?, number));
        match label::number_of(&name).and_then(publish) {
            Ok((path, number)) => {
                Ok(Device { place: Place { frontend, path, name, number }, server })
            }
            Err(cause) => {
                self.destroy(&name, server).await;
                Err(format!("/dev/mica/{disk} cannot be made: {cause}"))
            }
        }
    }

    /// Takes up the devices that the last daemon left for `disks`.
    pub async fn resume(
        &self,
        disks: &[Arc<Disk>],
        kept: &mut Kept,
    ) -> Vec<(Name, Result<Device>)> {
        let found = label::find(&self.node);
        let resuming = found.iter().filter_map(|found| {
            let disk = disks.iter().find(|disk| found.disk.as_ref() == Some(disk.name()))?;
            let descriptors = kept.get(&key(&found.name));
            (found.ublk.is_some() || descriptors.is_some()).then_some((found, disk))
        });
        let resuming: Vec<_> = resuming.collect();
        let take_up = |(found, disk): (&'_ Found, &'_ Arc<Disk>)| {
            let (found, disk) = (found.clone(), disk.clone());
            let descriptors = kept.remove(&key(&found.name)).unwrap_or_default();
            async move { (disk.name().clone(), self.take_up(&found, &disk, descriptors).await) }
        };
        futures::future::join_all(resuming.into_iter().map(take_up)).await
    }

    /// The disks that the last daemon left a device for.
    pub fn disks_left(&self) -> Vec<Name> {
        label::find(&self.node).into_iter().filter_map(|found| found.disk).collect()
    }

    /// Removes the node's other devices. Their sessions must be closed by now.
    pub async fn sweep(&self, spared: Vec<String>) {
        if label::find(&self.node).iter().any(|found| !spared.contains(&found.name)) {
            let _ = Job::Sweep { node: self.node.clone(), spared }.run::<()>().await;
        }
    }

    async fn take_up(
        &self,
        Found { name, ublk, .. }: &Found,
        disk: &Arc<Disk>,
        descriptors: Vec<OwnedFd>,
    ) -> Result<Device> {
        let take_up = async {
            let server = if let Some(device) = *ublk {
                let (rings, disk) = (self.rings()?, disk.clone());
                let recover = move || mica_ublk::Server::recover(&rings, device, disk);
                self.keeper.inherit(&key(name), Vec::new());
                Server::Ublk(self.host.run(Work::Blocking, recover).await?)
            } else {
                let [connection, journal] =
                    descriptors.try_into().map_err(|_| io::ErrorKind::InvalidData)?;
                let session = Descriptors { connection, journal };
                let server = mica_fuse::Server::start(&self.queues, &session, disk.clone())?;
                self.keeper.inherit(&key(name), vec![session.connection, session.journal]);
                Server::Loop(server)
            };
            let number = label::number_of(name)?;
            let path = self.label(disk.name()).publish(number, self.group)?;
            let frontend = if ublk.is_some() { Frontend::Ublk } else { Frontend::Loop };
            Ok::<_, io::Error>(Device {
                place: Place { frontend, path, name: name.clone(), number },
                server,
            })
        };
        take_up.await.map_err(|cause| {
            let disk = disk.name();
            ErrorKind::Failed
                .error(format!("cannot take up /dev/{name} of disk \"{disk}\": {cause}."))
        })
    }

    /// Who has the device open for more than a moment.
    pub async fn users(&self, place: &Place) -> Vec<String> {
        let deadline = Instant::now() + BUSY_PATIENCE;
        loop {
            let users = self.ask(place, users::of_device).await;
            if users.is_empty() || Instant::now() >= deadline {
                return users;
            }
            tokio::time::sleep(BUSY_POLL).await;
        }
    }

    /// Flushes the device and takes its node away, unless it is in use. [`Self::remove`] follows.
    pub async fn release(&self, disk: &Name, place: &Place) -> Result<()> {
        if Label::of(&place.name) != Some(self.label(disk)) {
            // Someone has freed it by hand, and the number may be another device's by now.
            remove_node(&place.path);
            return Ok(());
        }
        let deadline = Instant::now() + BUSY_PATIENCE;
        let users = loop {
            let users = self.users(place).await;
            if !users.is_empty() {
                break users;
            }
            // Someone may have deleted the node.
            let path =
                self.label(disk).publish(place.number, self.group).unwrap_or(place.path.clone());
            let loop_name = (place.frontend == Frontend::Loop).then(|| place.name.clone());
            match (Job::Release { path, loop_name }).run().await {
                Err(error) if error.kind == ErrorKind::Conflict => {}
                released => return released,
            }
            if Instant::now() >= deadline {
                break self.ask(place, users::holders_of_device).await;
            }
            tokio::time::sleep(BUSY_POLL).await;
        };
        Err(users::in_use(disk, &users))
    }

    pub async fn ask<T: Send + 'static>(&self, place: &Place, who: fn(&Place) -> Vec<T>) -> Vec<T> {
        let place = place.clone();
        self.host.run(Work::Blocking, move || who(&place)).await
    }

    /// Whoever still uses the device gets errors. Once it returns, no request can reach the disk.
    pub async fn remove(&self, Device { place, server }: Device, was_released: bool) {
        if was_released {
            return self.close(&place.name, server).await;
        }
        remove_node(&place.path);
        self.destroy(&place.name, server).await;
    }

    async fn destroy(&self, name: &str, server: Server) {
        let is_loop = matches!(server, Server::Loop(_));
        self.close(name, server).await;
        if is_loop && Label::of(name).is_some_and(|label| label.node == self.node) {
            let _ = Job::ClearLoop(name.into()).run::<()>().await;
        }
    }

    async fn close(&self, name: &str, server: Server) {
        label::remove_marker(name);
        self.keeper.forget(&key(name));
        match server {
            Server::Loop(server) => server.close().await,
            Server::Ublk(server) => {
                if let Err(error) = self.host.run(Work::Blocking, move || server.remove()).await {
                    tracing::warn!("cannot delete /dev/{name}: {error}");
                }
            }
        }
    }

    /// Where the disk's node may be.
    pub fn paths_of(&self, disk: &Name) -> [PathBuf; 2] {
        self.label(disk).paths()
    }

    fn label(&self, disk: &Name) -> Label {
        Label { node: self.node.clone(), disk: disk.clone() }
    }

    fn rings(&self) -> io::Result<Arc<Rings>> {
        let mut rings = self.rings.lock();
        match &*rings {
            Some(rings) => Ok(rings.clone()),
            None => Ok(rings
                .insert(Arc::new(Rings::start(&tokio::runtime::Handle::current())?))
                .clone()),
        }
    }
}
