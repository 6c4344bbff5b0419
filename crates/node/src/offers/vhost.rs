//! The vhost-user front end, and what the keeper holds of it.
//!
//! The keeper always has the listening socket. A VMM that reconnects while no daemon runs then waits
//! for an answer, where Cloud Hypervisor would give up after a minute of refusals. An orderly
//! restart also passes on the session, since Firecracker and a paused VM do not reconnect.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;

use mica_engine::Disk;
use mica_format::Name;
use mica_vhost::{Parked, Server};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::device::Devices;
use crate::keeper::{Keeper, Kept, MAX_DESCRIPTORS};

/// Release 1 closes what it finds under this key. It would keep a socket under its own key,
/// `vhost/NAME`, open, and then find the path in use.
fn listener_key(name: &Name) -> String {
    format!("vhost-listener/{name}")
}

fn session_prefix(name: &Name) -> String {
    format!("vhost-session/{name}/")
}

/// Serves the disk on a new socket at `path`.
pub fn listen(devices: &Devices, disk: &Arc<Disk>, path: &Path) -> io::Result<Server> {
    serve(devices, disk, path, mica_nbd::bind_private(path)?.into_std()?, None)
}

fn serve(
    devices: &Devices,
    disk: &Arc<Disk>,
    path: &Path,
    listener: UnixListener,
    session: Option<Parked>,
) -> io::Result<Server> {
    let (name, listener) = (disk.name(), OwnedFd::from(listener));
    let serve = || {
        devices.group.share(path, 0o060)?;
        devices.keeper.keep(&listener_key(name), vec![listener.try_clone()?])?;
        Server::resume(&devices.queues, listener, name.as_str(), disk.clone(), session)
    };
    serve().inspect_err(|_| devices.keeper.forget(&listener_key(name)))
}

/// Hangs up on the VMM, and removes the socket.
pub async fn close(keeper: &Keeper, name: &Name, server: Server, path: &Path) {
    server.close().await;
    let _ = std::fs::remove_file(path);
    keeper.forget(&listener_key(name));
}

/// Gives the keeper a file with the session's state, and then the session's descriptors.
pub fn keep_session(keeper: &Keeper, name: &Name, session: Parked) -> io::Result<()> {
    let mut state = File::from(memfd_create("mica-vhost", MemfdFlags::CLOEXEC)?);
    state.write_all(&session.state)?;
    let mut descriptors = std::iter::once(state.into()).chain(session.descriptors).peekable();
    let mut part = 0;
    while descriptors.peek().is_some() {
        // The keys sort in the order of the parts.
        let key = format!("{}{part:04}", session_prefix(name));
        keeper.keep(&key, descriptors.by_ref().take(MAX_DESCRIPTORS).collect())?;
        part += 1;
    }
    Ok(())
}

/// What the last daemon left of one disk's front end.
pub struct Inherited {
    listener: UnixListener,
    session: Vec<OwnedFd>,
}

impl Inherited {
    /// The keeper goes on holding the listening socket, but forgets the session: once that goes on,
    /// its saved state is false.
    pub fn take(keeper: &Keeper, name: &Name, kept: &mut Kept) -> Option<Self> {
        let listener = kept.remove(&listener_key(name))?.pop()?.into();
        let (prefix, mut session) = (session_prefix(name), Vec::new());
        for (key, part) in kept.extract_if(.., |key, _| key.starts_with(&prefix)) {
            keeper.forget(&key);
            session.extend(part);
        }
        Some(Self { listener, session })
    }

    pub fn resume(self, devices: &Devices, disk: &Arc<Disk>, path: &Path) -> io::Result<Server> {
        let mut descriptors = self.session.into_iter();
        let read = |file: OwnedFd| {
            let file = File::from(file);
            let mut state = vec![0; file.metadata()?.len() as usize];
            file.read_exact_at(&mut state, 0).map(|()| state)
        };
        let state = descriptors.next().map(read).transpose()?;
        let session = state.map(|state| Parked { state, descriptors: descriptors.collect() });
        // The root may have been moved, or the socket's file deleted.
        let is_reachable = self.listener.local_addr()?.as_pathname() == Some(path)
            && path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket());
        let listener =
            if is_reachable { self.listener } else { mica_nbd::bind_private(path)?.into_std()? };
        serve(devices, disk, path, listener, session)
    }
}
