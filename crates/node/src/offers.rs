//! The front ends of attached disks: setting them up, taking them away, and passing them on.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use futures::future::join_all;
use mica_engine::Disk;
use mica_format::Name;
use mica_nbd::{Address, Parked, Server};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::api::types::{Attached, Frontend};
use crate::attachment::{self, Attachment, Wish};
use crate::device::file::{self, MountedFile};
use crate::device::{Device, Place};
use crate::keeper::Kept;
use crate::mount::table;
use crate::node::Node;
use crate::{ErrorKind, Result};

const NBD_KEYS: &str = "nbd/";

pub(crate) enum Offer {
    Nbd(Server),
    Device(Device),
    File(MountedFile),
}

impl Offer {
    pub fn describe(&self, name: &Name) -> Attached {
        let (frontend, path) = match self {
            Self::Nbd(server) => return attachment::describe(name, server.address()),
            Self::Device(Device { place, .. }) => (place.frontend, &place.path),
            Self::File(file) => (Frontend::File, &file.path),
        };
        Attached {
            name: name.to_string(),
            frontend,
            path: Some(path.clone()),
            uri: None,
            reason: None,
        }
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
            Offer::Nbd(
                self.listen(disk, &socket.address(&self.root, name, self.devices.group)?).await?,
            )
        };
        let attachment = match &offer {
            Offer::Device(device) if device.place.frontend == Frontend::Ublk => Attachment::Ublk,
            Offer::Device(_) => Attachment::Loop,
            Offer::File(_) => wish.first_choice(false),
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
        Ok(attached)
    }

    async fn listen(&self, disk: &Arc<Disk>, address: &Address) -> Result<Server> {
        let listen = async {
            let server =
                Server::start(&self.devices.queues, address, disk.name().as_str(), disk.clone())
                    .await?;
            if let Address::Unix(path) = address {
                self.devices.group.share(path, 0o060)?;
            }
            Ok(server)
        };
        listen.await.map_err(|cause: io::Error| {
            let is_taken = cause.kind() == io::ErrorKind::AddrInUse;
            let kind = if is_taken { ErrorKind::Conflict } else { ErrorKind::Failed };
            kind.error(format!(
                "cannot listen on {address}: {cause}. Attach the disk with another --listen."
            ))
        })
    }

    /// Offers the disk as it was before. A failure shows in its status.
    pub(crate) async fn offer_again(&self, disk: &Arc<Disk>) {
        if !is_leaving(disk)
            && let Err(error) =
                self.offer(disk, &Attachment::decode(&disk.attachment()).into()).await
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
            self.devices.release(name, &place).await?;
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
        self.remove_offer(name, false).await;
    }

    async fn remove_offer(&self, name: &Name, was_released: bool) {
        let offer = self.offers.lock().remove(name);
        match offer {
            Some(Ok(Offer::Nbd(server))) => server.close().await,
            Some(Ok(Offer::Device(device))) => self.devices.remove(device, was_released).await,
            Some(Ok(Offer::File(file))) => self.devices.remove_file(name, file).await,
            _ => {}
        }
    }

    /// Gives the NBD sockets to the keeper, which has all that the devices need already.
    pub(crate) async fn park_offers(&self) {
        let is_nbd = |_: &Name, offer: &mut Result<Offer>| matches!(offer, Ok(Offer::Nbd(_)));
        let servers: Vec<_> = self.offers.lock().extract_if(.., is_nbd).collect();
        let park = async |(name, offer): (Name, Result<Offer>)| {
            let Ok(Offer::Nbd(server)) = offer else { return Ok(()) };
            let Parked { listener, clients } = server.park().await;
            self.devices.keeper.keep(&format!("{NBD_KEYS}{name}/"), vec![listener])?;
            clients.into_iter().enumerate().try_for_each(|(number, (socket, conversation))| {
                let mut file = File::from(memfd_create("mica-nbd", MemfdFlags::CLOEXEC)?);
                file.write_all(&conversation)?;
                self.devices
                    .keeper
                    .keep(&format!("{NBD_KEYS}{name}/{number}"), vec![socket, file.into()])
            })
        };
        for error in
            join_all(servers.into_iter().map(park)).await.into_iter().filter_map(io::Result::err)
        {
            tracing::error!("NBD clients will have to connect again: {error}");
        }
    }

    /// Offers every disk, with what the last daemon left of its front end. If `strict`, a device
    /// that cannot be taken up is an error, and stays paused for a daemon that does better.
    pub(crate) async fn resume_offers(&self, mut kept: Kept, strict: bool) -> Result<()> {
        let mut disks = self.engine().await.disks();
        disks.retain(|disk| !is_leaving(disk));
        for (name, device) in self.devices.resume(&disks, &mut kept).await {
            match device {
                Ok(device) => drop(self.offers.lock().insert(name, Ok(Offer::Device(device)))),
                Err(error) if strict => return Err(error),
                Err(error) => tracing::error!("{error}"),
            }
        }
        let mounts = table::read();
        for disk in &disks {
            let cannot = |cause| {
                ErrorKind::Failed
                    .error(format!("cannot take up the file of disk \"{}\": {cause}.", disk.name()))
            };
            match self.devices.resume_file(disk, &mut kept, &mounts).transpose().map_err(cannot) {
                Ok(file) => self
                    .offers
                    .lock()
                    .extend(file.map(|it| (disk.name().clone(), Ok(Offer::File(it))))),
                Err(error) if strict => return Err(error),
                Err(error) => tracing::error!("{error}"),
            }
        }
        // Once a conversation goes on, what the keeper has of it is false.
        kept.keys().for_each(|key| self.devices.keeper.forget(key));
        for disk in &disks {
            if let Err(error) = self.resume_nbd(disk, &mut kept) {
                tracing::error!("the NBD clients of disk \"{}\" were lost: {error}", disk.name());
            }
        }
        drop(kept);
        if let Err(error) = self.devices.keeper.relieve() {
            tracing::error!("cannot start a keeper: {error}");
        }
        self.devices.sweep(self.places().into_iter().map(|(_, place)| place.name).collect()).await;
        let files: Vec<_> = disks.iter().filter_map(|disk| self.file_of(disk.name())).collect();
        file::sweep(&self.devices.node, &files);
        disks.retain(|disk| self.offered(disk.name()).is_none());
        join_all(disks.iter().map(|disk| self.offer_again(disk))).await;
        Ok(())
    }

    fn resume_nbd(&self, disk: &Arc<Disk>, kept: &mut Kept) -> io::Result<()> {
        let (name, prefix) = (disk.name(), format!("{NBD_KEYS}{}/", disk.name()));
        let Some(listener) = kept.remove(&prefix).and_then(|mut it| it.pop()) else {
            return Ok(());
        };
        let client = |(_, descriptors): (String, Vec<OwnedFd>)| {
            let [socket, file] = descriptors.try_into().map_err(|_| io::ErrorKind::InvalidData)?;
            let file = File::from(file);
            let mut conversation = vec![0; file.metadata()?.len() as usize];
            file.read_exact_at(&mut conversation, 0).map(|()| (socket, conversation))
        };
        let clients = kept.extract_if(.., |key, _| key.starts_with(&prefix)).map(client);
        let parked = Parked { listener, clients: clients.collect::<io::Result<_>>()? };
        let address =
            Attachment::decode(&disk.attachment()).address(&self.root, name, self.devices.group);
        let address = address.map_err(io::Error::other)?;
        let server =
            Server::resume(&self.devices.queues, &address, name.as_str(), disk.clone(), parked)?;
        self.offers.lock().insert(name.clone(), Ok(Offer::Nbd(server)));
        Ok(())
    }
}

fn is_leaving(disk: &Disk) -> bool {
    matches!(disk.check_running(), Err(mica_engine::Error::Leaving(_)))
}

pub(crate) fn no_device(name: &Name, obstacles: &[String]) -> crate::Error {
    let obstacles = obstacles.join(", and ");
    ErrorKind::Failed
        .error(format!("disk \"{name}\" can have no block device: {obstacles}. See `mica doctor`."))
}
