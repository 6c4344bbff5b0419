//! The vhost-user front end.
//!
//! The keeper always has the listening socket. A VMM that reconnects while no daemon runs then waits
//! for an answer, where Cloud Hypervisor would give up after a minute of refusals. An orderly
//! restart also passes on the session, since Firecracker and a paused VM do not reconnect.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use mica_api::ErrorKind;
use mica_api::types::{Attached, Frontend};
use mica_engine::Disk;
use mica_format::Name;
use mica_vhost::{Handover, Server};
use parking_lot::Mutex;

use super::attachment::Attachment;
use super::endpoint::{Endpoint, NewSize, Resources};
use super::sockets;
use crate::failure::{Failure, Result};
use crate::keeper::{Kept, MAX_DESCRIPTORS, read_state_file, state_file};

/// After a restart, a VMM takes up to a second to connect again.
const RECONNECT_PATIENCE: Duration = Duration::from_millis(1500);
/// A detach waits out that time, and a VMM that is just exiting.
const BUSY_PATIENCE: Duration = Duration::from_secs(2);
const BUSY_POLL: Duration = Duration::from_millis(10);

pub struct VhostEndpoint {
    resources: Arc<Resources>,
    name: Name,
    path: PathBuf,
    server: Mutex<Option<Server>>,
}

/// Release 1 closes what it finds under this key. It would keep a socket under its own key,
/// `vhost/NAME`, open, and then find the path in use.
fn listener_key(name: &Name) -> String {
    format!("vhost-listener/{name}")
}

fn session_prefix(name: &Name) -> String {
    format!("vhost-session/{name}/")
}

fn bind(path: &Path) -> io::Result<UnixListener> {
    mica_nbd::bind_private(path)?.into_std()
}

impl VhostEndpoint {
    pub fn open(
        resources: &Arc<Resources>,
        disk: &Arc<Disk>,
        path: Option<PathBuf>,
    ) -> Result<Self> {
        let path = path.map_or_else(|| sockets::default_path(resources, disk.name()), Ok)?;
        let served = bind(&path).and_then(|it| Self::serve(resources, disk, &path, it, None));
        served.map_err(|cause| sockets::cannot_listen(path.display(), cause))
    }

    /// Returns `None` if the previous daemon left no socket for the disk.
    pub fn resume(
        resources: &Arc<Resources>,
        disk: &Arc<Disk>,
        kept: &mut Kept,
    ) -> io::Result<Option<Self>> {
        let name = disk.name();
        let Ok(Attachment::VhostUser(path)) = Attachment::of(disk) else { return Ok(None) };
        let path = path.map_or_else(|| sockets::default_path(resources, name), Ok);
        let path = path.map_err(io::Error::other)?;
        let Some(listener) = kept.remove(&listener_key(name)).and_then(|mut it| it.pop()) else {
            return Ok(None);
        };
        // The keeper forgets the session, because its saved state is stale once it goes on.
        let (prefix, mut descriptors) = (session_prefix(name), Vec::new());
        for (key, part) in kept.extract_if(.., |key, _| key.starts_with(&prefix)) {
            resources.keeper.forget(&key);
            descriptors.extend(part);
        }
        let mut descriptors = descriptors.into_iter();
        let state = descriptors.next().map(read_state_file).transpose()?;
        let session = state.map(|state| Handover { state, descriptors: descriptors.collect() });
        // The root may have been moved, or the socket's file deleted.
        let listener = UnixListener::from(listener);
        let is_reachable = listener.local_addr()?.as_pathname() == Some(&path)
            && path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket());
        let listener = if is_reachable { listener } else { bind(&path)? };
        Self::serve(resources, disk, &path, listener, session).map(Some)
    }

    fn serve(
        resources: &Arc<Resources>,
        disk: &Arc<Disk>,
        path: &Path,
        listener: UnixListener,
        session: Option<Handover>,
    ) -> io::Result<Self> {
        let (name, listener) = (disk.name(), OwnedFd::from(listener));
        let serve = || {
            resources.group.share(path, 0o060)?;
            resources.keeper.keep(&listener_key(name), vec![listener.try_clone()?])?;
            Server::resume(&resources.queues, listener, name.as_str(), disk.clone(), session)
        };
        let server = serve().inspect_err(|_| resources.keeper.forget(&listener_key(name)))?;
        let (resources, server) = (resources.clone(), Mutex::new(Some(server)));
        Ok(Self { resources, name: name.clone(), path: path.into(), server })
    }

    /// Gives the keeper a file with the session's state, and then the session's descriptors.
    fn keep_session(&self, session: Handover) -> io::Result<()> {
        let state = state_file(&session.state)?;
        let mut descriptors = std::iter::once(state).chain(session.descriptors).peekable();
        let mut part = 0;
        while descriptors.peek().is_some() {
            // The keys sort in the order of the parts.
            let key = format!("{}{part:04}", session_prefix(&self.name));
            self.resources
                .keeper
                .keep(&key, descriptors.by_ref().take(MAX_DESCRIPTORS).collect())?;
            part += 1;
        }
        Ok(())
    }

    fn is_in_use(&self) -> bool {
        self.server.lock().as_ref().is_some_and(Server::is_in_use)
    }
}

#[async_trait]
impl Endpoint for VhostEndpoint {
    fn describe(&self) -> Attached {
        Attached::new(&self.name, Frontend::VhostUser, Some(self.path.clone()))
    }

    fn fault(&self) -> Option<String> {
        self.server.lock().as_ref()?.fault()
    }

    async fn announce_size(&self, _: u64) -> NewSize {
        if self.server.lock().as_ref().is_none_or(Server::announce_size) {
            return NewSize::Visible;
        }
        NewSize::Pending("This VMM ignores a new size. Plug the disk into the VM again.".into())
    }

    async fn release(&self) -> Result<()> {
        let (name, deadline) = (&self.name, Instant::now() + BUSY_PATIENCE);
        while self.is_in_use() {
            if Instant::now() >= deadline {
                return Err(Failure::new(
                    ErrorKind::Conflict,
                    format!(
                        "disk \"{name}\" is in use by a VM. Stop the VM, or unplug the disk from it, and try again."
                    ),
                ));
            }
            tokio::time::sleep(BUSY_POLL).await;
        }
        Ok(())
    }

    async fn close(&self, _: bool) {
        let Some(server) = self.server.lock().take() else { return };
        server.close().await;
        let _ = std::fs::remove_file(&self.path);
        self.resources.keeper.forget(&listener_key(&self.name));
    }

    /// The server stays in place, so that a detach which is under way still finds it in use.
    async fn hand_over(&self) {
        let Some(handing_over) = self.server.lock().as_ref().map(Server::hand_over) else { return };
        if let Some(session) = handing_over.await
            && let Err(error) = self.keep_session(session)
        {
            tracing::error!("the VMM of disk \"{}\" has to connect again: {error}", self.name);
        }
    }

    fn expect_guest(&self) {
        self.server.lock().iter_mut().for_each(|server| server.expect_vmm(RECONNECT_PATIENCE));
    }
}
