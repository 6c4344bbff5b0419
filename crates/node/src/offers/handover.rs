//! Passing the front ends from one daemon to the next.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use futures::future::join_all;
use mica_engine::Disk;
use mica_format::Name;
use mica_nbd::{Address, Parked, Server};
use rustix::fs::{MemfdFlags, memfd_create};

use super::{Offer, RECONNECT_PATIENCE, is_leaving, vhost};
use crate::attachment::Attachment;
use crate::device::file;
use crate::keeper::Kept;
use crate::mount::table;
use crate::node::Node;
use crate::{ErrorKind, Result};

const NBD_KEYS: &str = "nbd/";

impl Node {
    /// Gives the sockets' sessions to the keeper, which has all that the devices need already.
    pub(crate) async fn park_offers(&self) {
        tokio::join!(self.park_nbd(), self.park_vhost());
    }

    /// The servers stay among the offers, so that a detach which is under way finds them in use.
    async fn park_vhost(&self) {
        let park = |(name, offer): (&Name, &Result<Offer>)| {
            let Ok(Offer::Vhost(server, _)) = offer else { return None };
            let (name, parking) = (name.clone(), server.park());
            Some(async move {
                if let Some(session) = parking.await
                    && let Err(error) = vhost::keep_session(&self.devices.keeper, &name, session)
                {
                    tracing::error!("the VMM of disk \"{name}\" has to connect again: {error}");
                }
            })
        };
        let parking: Vec<_> = self.offers.lock().iter().filter_map(park).collect();
        join_all(parking).await;
    }

    async fn park_nbd(&self) {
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
        for disk in &disks {
            if let Err(error) = self.resume_vhost(disk, &mut kept) {
                tracing::error!(
                    "the VMM of disk \"{}\" has to connect again: {error}",
                    disk.name()
                );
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
        self.withdraw_stale_device_nodes().await;
        self.devices.sweep(self.places().into_iter().map(|(_, place)| place.name).collect()).await;
        let files: Vec<_> = disks.iter().filter_map(|disk| self.file_of(disk.name())).collect();
        file::sweep(&self.devices.node, &files);
        disks.retain(|disk| self.offered(disk.name()).is_none());
        join_all(disks.iter().map(|disk| self.offer_again(disk))).await;
        for offer in self.offers.lock().values_mut() {
            if let Ok(Offer::Vhost(server, _)) = offer {
                server.expect_vmm(RECONNECT_PATIENCE);
            }
        }
        Ok(())
    }

    fn resume_vhost(&self, disk: &Arc<Disk>, kept: &mut Kept) -> io::Result<()> {
        let name = disk.name();
        let Ok(attachment @ Attachment::VhostUser(_)) = Attachment::of(disk) else { return Ok(()) };
        let address = attachment.address(&self.root, name, self.devices.group);
        if let Address::Unix(path) = address.map_err(io::Error::other)?
            && let Some(inherited) = vhost::Inherited::take(&self.devices.keeper, name, kept)
        {
            let server = inherited.resume(&self.devices, disk, &path)?;
            self.offers.lock().insert(name.clone(), Ok(Offer::Vhost(server, path)));
        }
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
            Attachment::of(disk).and_then(|it| it.address(&self.root, name, self.devices.group));
        let address = address.map_err(io::Error::other)?;
        let server =
            Server::resume(&self.devices.queues, &address, name.as_str(), disk.clone(), parked)?;
        self.offers.lock().insert(name.clone(), Ok(Offer::Nbd(server)));
        Ok(())
    }
}
