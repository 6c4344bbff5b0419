//! The file front end: a disk as a regular file in `/run/mica`, which is a FUSE mount of its own.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use mica_api::ErrorKind;
use mica_api::types::{Attached, Frontend};
use mica_engine::Disk;
use mica_format::Name;
use mica_fuse::{Descriptors, Server, Shape};
use mica_linux::accounts::Owner;
use mica_linux::busy;
use mica_linux::mount_table::Entry;
use mica_store::host::Work;
use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, unmount};

use super::endpoint::{Endpoint, Resources, in_use};
use super::probe::{probe, refused};
use crate::failure::{Failure, Result};
use crate::keeper::Kept;
use crate::published::files;

/// A file stays open for a moment after its last user has closed it.
pub const BUSY_PATIENCE: Duration = Duration::from_secs(1);
pub const BUSY_POLL: Duration = Duration::from_millis(50);

pub struct FileEndpoint {
    resources: Arc<Resources>,
    name: Name,
    path: PathBuf,
    server: Mutex<Option<Server>>,
}

fn key(name: &Name) -> String {
    format!("file/{name}")
}

pub fn path_of(resources: &Resources, name: &Name) -> PathBuf {
    files::folder_of(&resources.node_id).join(name.as_str())
}

pub fn is_mounted(resources: &Resources, name: &Name, mounts: &[Entry]) -> bool {
    let folder = files::folder_of(&resources.node_id).canonicalize();
    folder.is_ok_and(|folder| mounts.iter().any(|entry| entry.dir == folder.join(name.as_str())))
}

pub fn cannot_open(name: &Name, cause: &dyn Display) -> Failure {
    refused(format!("disk \"{name}\" cannot be attached as a file: {cause}."))
}

pub fn cannot_resume(name: &Name, cause: &dyn Display) -> Failure {
    Failure::new(ErrorKind::Failed, format!("cannot resume the file of disk \"{name}\": {cause}."))
}

/// Unmounts the file, or else returns who uses it.
pub async fn try_unmount(resources: &Resources, path: &Path, is_open: bool) -> Option<Vec<String>> {
    let path = path.to_owned();
    let release = move || {
        let is_busy = is_open || unmount(&path, UnmountFlags::NOFOLLOW) == Err(Errno::BUSY);
        is_busy.then(|| busy::of_file(&path))
    };
    resources.host.run(Work::Blocking, release).await
}

impl FileEndpoint {
    /// No step waits for the file's own FUSE session, so this needs no helper process.
    pub async fn open(resources: &Arc<Resources>, disk: &Arc<Disk>, owner: Owner) -> Result<Self> {
        let name = disk.name();
        let cannot = |cause: &dyn Display| cannot_open(name, cause);
        probe(Frontend::File).await.map_err(|obstacle| cannot(&obstacle))?;
        let shape = Shape::File { uid: owner.uid, gid: owner.gid };
        let (session, mount) = mica_fuse::mount(shape).map_err(|cause| cannot(&cause))?;
        let server = Server::start(&resources.queues, &session, disk.clone());
        let file = Self::new(resources, name, server.map_err(|cause| cannot(&cause))?);
        let (keeper, key, path) = (resources.keeper.clone(), key(name), file.path.clone());
        let publish = move || {
            keeper.keep(&key, vec![session.connection, session.journal])?;
            files::publish(&mount, &path)
        };
        if let Err(cause) = resources.host.run(Work::Blocking, publish).await {
            file.close(false).await;
            return Err(cannot(&cause));
        }
        Ok(file)
    }

    /// Returns `None` unless the previous daemon left both the file's mount and its session.
    pub fn resume(
        resources: &Arc<Resources>,
        disk: &Arc<Disk>,
        kept: &mut Kept,
        mounts: &[Entry],
    ) -> Option<Result<Self>> {
        let name = disk.name();
        is_mounted(resources, name, mounts).then_some(())?;
        let [connection, journal] = kept.remove(&key(name))?.try_into().ok()?;
        let session = Descriptors { connection, journal };
        let started = Server::start(&resources.queues, &session, disk.clone());
        resources.keeper.inherit(&key(name), vec![session.connection, session.journal]);
        let resumed = started.map(|server| Self::new(resources, name, server));
        Some(resumed.map_err(|cause| cannot_resume(name, &cause)))
    }

    fn new(resources: &Arc<Resources>, name: &Name, server: Server) -> Self {
        Self {
            resources: resources.clone(),
            name: name.clone(),
            path: path_of(resources, name),
            server: Mutex::new(Some(server)),
        }
    }
}

#[async_trait]
impl Endpoint for FileEndpoint {
    fn describe(&self) -> Attached {
        Attached::new(&self.name, Frontend::File, Some(self.path.clone()))
    }

    async fn release(&self) -> Result<()> {
        let deadline = Instant::now() + BUSY_PATIENCE;
        loop {
            // An unmount alone would miss whoever opened the file through another mount.
            let is_open = self.server.lock().as_ref().is_some_and(Server::is_open);
            let Some(users) = try_unmount(&self.resources, &self.path, is_open).await else {
                return Ok(());
            };
            if Instant::now() >= deadline {
                return Err(in_use(&self.name, &users));
            }
            tokio::time::sleep(BUSY_POLL).await;
        }
    }

    async fn close(&self, _: bool) {
        let Some(server) = self.server.lock().take() else { return };
        self.resources.keeper.forget(&key(&self.name));
        server.close().await;
        let path = self.path.clone();
        self.resources.host.run(Work::Blocking, move || files::remove(&path)).await;
    }
}
