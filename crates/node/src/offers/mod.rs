//! The front ends of attached disks: setting them up, and taking them away.

mod handover;
mod vhost;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mica_engine::Disk;
use mica_format::Name;
use mica_nbd::{Address, Server};

use crate::api::types::{Attached, Frontend};
use crate::attachment::{self, Attachment, Wish};
use crate::device::file::MountedFile;
use crate::device::{Device, Place};
use crate::mount::table;
use crate::node::Node;
use crate::{Error, ErrorKind, Result};

/// After a restart, a VMM takes up to a second to connect again.
const RECONNECT_PATIENCE: Duration = Duration::from_millis(1500);
/// It outlasts that, and a VMM that is just ending.
const BUSY_PATIENCE: Duration = Duration::from_secs(2);
const BUSY_POLL: Duration = Duration::from_millis(10);

pub(crate) enum Offer {
    Nbd(Server),
    Vhost(mica_vhost::Server, PathBuf),
    Device(Device),
    File(MountedFile),
}

impl Offer {
    pub fn describe(&self, name: &Name) -> Attached {
        let (frontend, path) = match self {
            Self::Nbd(server) => return attachment::describe(name, server.address()),
            Self::Device(Device { place, .. }) => (place.frontend, &place.path),
            Self::Vhost(_, path) => (Frontend::VhostUser, path),
            Self::File(file) => (Frontend::File, &file.path),
        };
        Attached::new(name, frontend, Some(path.clone()))
    }
}

impl Node {
    pub(crate) fn offered(&self, name: &Name) -> Option<Attached> {
        Some(self.offers.lock().get(name)?.as_ref().ok()?.describe(name))
    }

    pub(crate) fn place_of(&self, name: &Name) -> Option<Place> {
        match self.offers.lock().get(name)? {
            Ok(Offer::Device(device)) => Some(device.place.clone()),
            _ => None,
        }
    }

    /// Why the disk is not offered, or what its guest did wrong.
    pub(crate) fn fault_of(&self, name: &Name) -> Option<String> {
        match self.offers.lock().get(name)? {
            Err(error) => Some(error.to_string()),
            Ok(Offer::Vhost(server, _)) => server.fault(),
            Ok(_) => None,
        }
    }

    /// `None` unless the disk is offered over vhost-user.
    pub(crate) fn ask_vhost(
        &self,
        name: &Name,
        question: fn(&mica_vhost::Server) -> bool,
    ) -> Option<bool> {
        if let Some(Ok(Offer::Vhost(server, _))) = self.offers.lock().get(name) {
            Some(question(server))
        } else {
            None
        }
    }

    fn file_of(&self, name: &Name) -> Option<PathBuf> {
        self.offered(name).filter(|it| it.frontend == Frontend::File)?.path
    }

    pub(crate) fn places(&self) -> Vec<(Name, Place)> {
        let names: Vec<_> = self.offers.lock().keys().cloned().collect();
        names.into_iter().filter_map(|name| self.place_of(&name).map(|it| (name, it))).collect()
    }

    /// Through the first front end that `wish` allows and that works.
    pub(crate) async fn offer(&self, disk: &Arc<Disk>, wish: &Wish) -> Result<Attached> {
        let (name, mut obstacles) = (disk.name(), Vec::new());
        let offer = 'found: {
            if let Some(owner) = wish.file() {
                break 'found Offer::File(self.devices.add_file(disk, owner).await?);
            }
            for &frontend in wish.devices() {
                match self.devices.add(frontend, disk).await {
                    Ok(device) => break 'found Offer::Device(device),
                    Err(obstacle) if obstacles.contains(&obstacle) => {}
                    Err(obstacle) => obstacles.push(obstacle),
                }
            }
            let Some(socket) = wish.socket() else {
                return Err(no_device(name, &obstacles));
            };
            let address = socket.address(&self.root, name, self.devices.group)?;
            match (&socket, &address) {
                (Attachment::VhostUser(_), Address::Unix(path)) => {
                    vhost::listen(&self.devices, disk, path)
                        .map(|server| Offer::Vhost(server, path.clone()))
                }
                _ => self.listen(disk, &address).await,
            }
            .map_err(|cause| cannot_listen(&address, cause))?
        };
        let attachment = match &offer {
            Offer::Device(device) if device.place.frontend == Frontend::Ublk => Attachment::Ublk,
            Offer::Device(_) => Attachment::Loop,
            Offer::File(_) | Offer::Vhost(..) => wish.first_choice(false),
            Offer::Nbd(server) => match server.address() {
                Address::Tcp(bound) => Attachment::NbdTcp(*bound),
                Address::Unix(_) => wish.socket().unwrap_or_default(),
            },
        };
        let reason = (!obstacles.is_empty()).then(|| obstacles.join(", and "));
        let attached = Attached { reason, ..offer.describe(name) };
        self.offers.lock().insert(name.clone(), Ok(offer));
        if attachment.encode() != disk.attachment()
            && let Err(error) = disk.set_attachment(attachment.encode()).await
        {
            self.cut_off(name).await;
            return Err(error.into());
        }
        if let Err(error) = self.renew_device_node(name).await {
            tracing::error!("disk \"{name}\": {error}");
        }
        Ok(attached)
    }

    async fn listen(&self, disk: &Arc<Disk>, address: &Address) -> io::Result<Offer> {
        let server =
            Server::start(&self.devices.queues, address, disk.name().as_str(), disk.clone())
                .await?;
        if let Address::Unix(path) = address {
            self.devices.group.share(path, 0o060)?;
        }
        Ok(Offer::Nbd(server))
    }

    /// Offers the disk as it was before. A failure shows in its status.
    pub(crate) async fn offer_again(&self, disk: &Arc<Disk>) {
        let offered = async { self.offer(disk, &Attachment::of(disk)?.into()).await };
        if !is_leaving(disk)
            && let Err(error) = offered.await
        {
            tracing::error!("disk \"{}\": {error}", disk.name());
            self.offers.lock().insert(disk.name().clone(), Err(error));
        }
    }

    pub(crate) fn check_unmounted(&self, name: &Name) -> Result<()> {
        self.check_no_dead_mount(name, &table::read())?;
        match self.place_of(name).and_then(|place| table::on(&place).pop()) {
            Some(entry) => Err(ErrorKind::Conflict.error(format!(
                "disk \"{name}\" is mounted on {}. Use `mica disk unmount {name}`.",
                entry.dir.display()
            ))),
            None => Ok(()),
        }
    }

    /// Hangs up on the disk's clients, or removes its device. A device that is in use stays.
    pub(crate) async fn withdraw_offer(&self, name: &Name) -> Result<()> {
        self.check_unmounted(name)?;
        if let Some(place) = self.place_of(name) {
            // First, since the device's number may soon be another's.
            self.withdraw_device_node(name).await;
            if let Err(error) = self.devices.release(name, &place).await {
                return self.renew_device_node(name).await.and(Err(error));
            }
        }
        let deadline = Instant::now() + BUSY_PATIENCE;
        while self.ask_vhost(name, mica_vhost::Server::is_in_use) == Some(true) {
            if Instant::now() >= deadline {
                return Err(ErrorKind::Conflict.error(format!(
                    "disk \"{name}\" is in use by a VM. Stop the VM, or unplug the disk from it, and run the command again."
                )));
            }
            tokio::time::sleep(BUSY_POLL).await;
        }
        if let Some(path) = self.file_of(name) {
            let is_open = || matches!(self.offers.lock().get(name), Some(Ok(Offer::File(file))) if file.server.is_open());
            self.devices.release_file(name, path, is_open).await?;
        }
        self.remove_offer(name, true).await;
        Ok(())
    }

    /// As [`Self::withdraw_offer`], but whoever uses the device gets errors.
    pub(crate) async fn cut_off(&self, name: &Name) {
        self.withdraw_device_node(name).await;
        self.remove_offer(name, false).await;
    }

    async fn remove_offer(&self, name: &Name, was_released: bool) {
        let offer = self.offers.lock().remove(name);
        match offer {
            Some(Ok(Offer::Nbd(server))) => server.close().await,
            Some(Ok(Offer::Vhost(server, path))) => {
                vhost::close(&self.devices.keeper, name, server, &path).await
            }
            Some(Ok(Offer::Device(device))) => self.devices.remove(device, was_released).await,
            Some(Ok(Offer::File(file))) => self.devices.remove_file(name, file).await,
            _ => {}
        }
    }
}

fn cannot_listen(address: &Address, cause: io::Error) -> Error {
    let is_taken = cause.kind() == io::ErrorKind::AddrInUse;
    let kind = if is_taken { ErrorKind::Conflict } else { ErrorKind::Refused };
    kind.error(format!(
        "cannot listen on {address}: {cause}. Attach the disk with another --listen."
    ))
}

fn is_leaving(disk: &Disk) -> bool {
    matches!(disk.check_running(), Err(mica_engine::Error::Leaving(_)))
}

pub(crate) fn no_device(name: &Name, obstacles: &[String]) -> Error {
    let obstacles = obstacles.join(", and ");
    ErrorKind::Refused
        .error(format!("disk \"{name}\" can have no block device: {obstacles}. See `mica doctor`."))
}
