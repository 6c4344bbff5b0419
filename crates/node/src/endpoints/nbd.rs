//! The NBD front end. Its connections survive an orderly restart, but not a crash.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use async_trait::async_trait;
use mica_api::types::{Attached, Frontend};
use mica_engine::Disk;
use mica_format::Name;
use mica_nbd::{Address, Handover, Server};
use parking_lot::Mutex;

use super::attachment::Attachment;
use super::endpoint::{Endpoint, NewSize, Resources};
use super::sockets;
use crate::failure::Result;
use crate::keeper::{Kept, read_state_file, state_file};
use crate::root::escape_for_uri;

pub struct NbdEndpoint {
    resources: Arc<Resources>,
    name: Name,
    address: Address,
    server: Mutex<Option<Server>>,
}

/// The keeper holds the listener under this key, and each client under this key and a number.
fn key(name: &Name) -> String {
    format!("nbd/{name}/")
}

fn address_of(resources: &Resources, name: &Name, attachment: &Attachment) -> Result<Address> {
    match attachment {
        Attachment::NbdUnix(path) => Ok(Address::Unix(path.clone())),
        Attachment::NbdTcp(address) => Ok(Address::Tcp(*address)),
        _ => sockets::default_path(resources, name).map(Address::Unix),
    }
}

impl NbdEndpoint {
    pub async fn open(
        resources: &Arc<Resources>,
        disk: &Arc<Disk>,
        attachment: &Attachment,
    ) -> Result<Self> {
        let name = disk.name();
        let address = address_of(resources, name, attachment)?;
        let listen = async {
            let server =
                Server::start(&resources.queues, &address, name.as_str(), disk.clone()).await?;
            if let Address::Unix(path) = &address {
                resources.group.share(path, 0o060)?;
            }
            Ok(Self::new(resources, name, server))
        };
        listen.await.map_err(|cause| sockets::cannot_listen(&address, cause))
    }

    /// Returns `None` if the previous daemon handed over no server for the disk.
    pub fn resume(
        resources: &Arc<Resources>,
        disk: &Arc<Disk>,
        kept: &mut Kept,
    ) -> io::Result<Option<Self>> {
        let (name, prefix) = (disk.name(), key(disk.name()));
        let Some(listener) = kept.remove(&prefix).and_then(|mut it| it.pop()) else {
            return Ok(None);
        };
        let client = |(_, descriptors): (String, Vec<OwnedFd>)| {
            let [socket, state] = descriptors.try_into().map_err(|_| io::ErrorKind::InvalidData)?;
            read_state_file(state).map(|state| (socket, state))
        };
        let clients = kept.extract_if(.., |key, _| key.starts_with(&prefix)).map(client);
        let handover = Handover { listener, clients: clients.collect::<io::Result<_>>()? };
        let address = Attachment::of(disk).and_then(|it| address_of(resources, name, &it));
        let address = address.map_err(io::Error::other)?;
        let server =
            Server::resume(&resources.queues, &address, name.as_str(), disk.clone(), handover)?;
        Ok(Some(Self::new(resources, name, server)))
    }

    fn new(resources: &Arc<Resources>, name: &Name, server: Server) -> Self {
        Self {
            resources: resources.clone(),
            name: name.clone(),
            address: server.address().clone(),
            server: Mutex::new(Some(server)),
        }
    }

    fn keep(&self, Handover { listener, clients }: Handover) -> io::Result<()> {
        let (keeper, key) = (&self.resources.keeper, key(&self.name));
        keeper.keep(&key, vec![listener])?;
        clients.into_iter().enumerate().try_for_each(|(number, (socket, state))| {
            keeper.keep(&format!("{key}{number}"), vec![socket, state_file(&state)?])
        })
    }
}

#[async_trait]
impl Endpoint for NbdEndpoint {
    fn describe(&self) -> Attached {
        let name = &self.name;
        let (path, uri) = match &self.address {
            Address::Unix(path) => {
                let socket = escape_for_uri(&path.to_string_lossy());
                (Some(path.clone()), format!("nbd+unix:///{name}?socket={socket}"))
            }
            Address::Tcp(address) => (None, format!("nbd://{address}/{name}")),
        };
        Attached { uri: Some(uri), ..Attached::new(name, Frontend::Nbd, path) }
    }

    /// If port 0 was asked for, the kernel has chosen one.
    fn bound_to(&self) -> Option<Attachment> {
        match self.address {
            Address::Tcp(address) => Some(Attachment::NbdTcp(address)),
            Address::Unix(_) => None,
        }
    }

    async fn announce_size(&self, _: u64) -> NewSize {
        NewSize::Pending("NBD clients see the new size when they connect again.".into())
    }

    async fn close(&self, _: bool) {
        let Some(server) = self.server.lock().take() else { return };
        server.close().await;
    }

    async fn hand_over(&self) {
        let Some(server) = self.server.lock().take() else { return };
        if let Err(error) = self.keep(server.hand_over().await) {
            tracing::error!("NBD clients will have to connect again: {error}");
        }
    }
}
