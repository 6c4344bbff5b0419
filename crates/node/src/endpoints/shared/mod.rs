//! Files that share their pages: the read-only forks of one version of a snapshot.
//!
//! The kernel caches pages by inode. So these forks have one FUSE session between them, and the
//! file of each is a mount of it. The session ends with the last of them.

mod forks;

use std::collections::HashMap;
use std::fmt::Display;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use forks::Forks;
use mica_api::types::{Attached, Frontend};
use mica_engine::{Block, Disk};
use mica_format::Name;
use mica_fuse::{Descriptors, Server};
use mica_linux::mount_table::Entry;
use mica_store::host::Work;
use tokio::sync::Mutex;

use super::endpoint::{Endpoint, Resources, in_use};
use super::file::{self, BUSY_PATIENCE, BUSY_POLL};
use super::probe::probe;
use crate::failure::Result;
use crate::keeper::Kept;
use crate::published::files;

pub struct SharedFiles {
    resources: Arc<Resources>,
    /// This is held while a mount is made or removed, so each fork of a session has its mount.
    sessions: Mutex<Sessions>,
}

/// Each is under the key that the keeper has it by.
type Sessions = HashMap<String, Session>;

struct Session {
    server: Server,
    forks: Arc<Forks>,
}

pub struct SharedEndpoint {
    files: Arc<SharedFiles>,
    key: String,
    name: Name,
}

/// Returns `None` for a disk whose file is its own.
pub fn key_of(disk: &Disk) -> Option<String> {
    Some(format!("shared/{}-{}", disk.snapshot_version()?, disk.size_bytes()))
}

impl SharedFiles {
    pub fn new(resources: Arc<Resources>) -> Arc<Self> {
        Arc::new(Self { resources, sessions: Mutex::default() })
    }

    pub async fn open(self: &Arc<Self>, disk: &Arc<Disk>, key: String) -> Result<SharedEndpoint> {
        let name = disk.name();
        let cannot = |cause: &dyn Display| file::cannot_open(name, cause);
        probe(Frontend::File).await.map_err(|obstacle| cannot(&obstacle))?;
        let mut sessions = self.sessions.lock().await;
        let published = async {
            let mount = match sessions.get(&key) {
                Some(session) => self.join(session, disk).await?,
                None => self.begin(&mut sessions, &key, disk).await?,
            };
            let path = file::path_of(&self.resources, name);
            self.resources.host.run(Work::Blocking, move || files::publish(&mount, &path)).await
        };
        if let Err(cause) = published.await {
            self.leave(&mut sessions, &key, name).await;
            return Err(cannot(&cause));
        }
        Ok(SharedEndpoint { files: self.clone(), key, name: name.clone() })
    }

    /// Starts a session, and returns its mount.
    async fn begin(
        &self,
        sessions: &mut Sessions,
        key: &str,
        disk: &Arc<Disk>,
    ) -> io::Result<OwnedFd> {
        let (descriptors, mount) = mica_fuse::mount_shared(self.resources.group.id())?;
        sessions.insert(key.into(), self.serve(&descriptors, disk)?);
        let (keeper, key) = (self.resources.keeper.clone(), key.to_owned());
        let keep = move || keeper.keep(&key, vec![descriptors.connection, descriptors.journal]);
        self.resources.host.run(Work::Blocking, keep).await.map(|()| mount)
    }

    /// Adds the disk to the session, and returns another mount of that.
    async fn join(&self, session: &Session, disk: &Arc<Disk>) -> io::Result<OwnedFd> {
        let names = session.forks.names();
        let paths: Vec<_> = names.iter().map(|it| file::path_of(&self.resources, it)).collect();
        session.forks.add(disk);
        let bind = move || {
            let none = Err(io::ErrorKind::NotFound.into());
            paths.iter().fold(none, |bound, path| bound.or_else(|_| files::bind(path)))
        };
        self.resources.host.run(Work::Blocking, bind).await
    }

    fn serve(&self, descriptors: &Descriptors, disk: &Arc<Disk>) -> io::Result<Session> {
        let forks = Forks::of(disk);
        Ok(Session {
            server: Server::start(&self.resources.queues, descriptors, forks.clone())?,
            forks,
        })
    }

    /// Returns `None` unless the previous daemon left both the disk's mount and its session.
    pub async fn resume(
        self: &Arc<Self>,
        disk: &Arc<Disk>,
        kept: &mut Kept,
        mounts: &[Entry],
    ) -> Option<Result<SharedEndpoint>> {
        let name = disk.name();
        let key = key_of(disk).filter(|_| file::is_mounted(&self.resources, name, mounts))?;
        let mut sessions = self.sessions.lock().await;
        if let Some(session) = sessions.get(&key) {
            session.forks.add(disk);
        } else {
            let [connection, journal] = kept.remove(&key)?.try_into().ok()?;
            let descriptors = Descriptors { connection, journal };
            let started = self.serve(&descriptors, disk);
            self.resources.keeper.inherit(&key, vec![descriptors.connection, descriptors.journal]);
            match started {
                Ok(session) => sessions.insert(key.clone(), session),
                Err(cause) => return Some(Err(file::cannot_resume(name, &cause))),
            };
        }
        Some(Ok(SharedEndpoint { files: self.clone(), key, name: name.clone() }))
    }

    /// Removes the disk's file, and ends the session if no other fork has that.
    async fn leave(&self, sessions: &mut Sessions, key: &str, name: &Name) {
        let path = file::path_of(&self.resources, name);
        self.resources.host.run(Work::Blocking, move || files::remove(&path)).await;
        match sessions.get(key) {
            Some(session) if !session.forks.has_only(name) => session.forks.remove(name),
            _ => {
                let Some(session) = sessions.remove(key) else { return };
                self.resources.keeper.forget(key);
                session.server.close().await;
            }
        }
    }
}

impl SharedEndpoint {
    /// Removes the file, or else returns who uses it.
    async fn try_release(&self) -> Option<Vec<String>> {
        let Self { files, key, name } = self;
        let mut sessions = files.sessions.lock().await;
        // Whoever opened the file through another mount is served for as long as any fork is left.
        let is_needed =
            sessions.get(key).is_some_and(|it| it.forks.has_only(name) && it.server.is_open());
        let path = file::path_of(&files.resources, name);
        let users = file::try_unmount(&files.resources, &path, is_needed).await;
        if users.is_none() {
            files.leave(&mut sessions, key, name).await;
        }
        users
    }
}

#[async_trait]
impl Endpoint for SharedEndpoint {
    fn describe(&self) -> Attached {
        let path = file::path_of(&self.files.resources, &self.name);
        Attached::new(&self.name, Frontend::File, Some(path))
    }

    async fn release(&self) -> Result<()> {
        let deadline = Instant::now() + BUSY_PATIENCE;
        while let Some(users) = self.try_release().await {
            if Instant::now() >= deadline {
                return Err(in_use(&self.name, &users));
            }
            tokio::time::sleep(BUSY_POLL).await;
        }
        Ok(())
    }

    async fn close(&self, was_released: bool) {
        if !was_released {
            let mut sessions = self.files.sessions.lock().await;
            self.files.leave(&mut sessions, &self.key, &self.name).await;
        }
    }
}
