//! Where things are in the root, and the lock that keeps it to one daemon.

use std::fs::{self, File, TryLockError};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use mica_api::{Error, ErrorKind, Result};
use mica_format::Name;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::identity::NodeFile;
use super::installed::installed_root;
use super::records::{RecordFolder, short_hash};

const SYSTEM_ROOT: &str = "/var/lib/mica";
pub(crate) const SYSTEM_CONFIG: &str = "/etc/mica/config.toml";
/// The folder in the root that holds the disks' sockets.
pub(crate) const SOCKETS: &str = "sockets";
const MAX_DAEMON_LOG_BYTES: u64 = 16 << 20;
/// The longest path that a Unix socket can have.
pub(crate) const MAX_SOCKET_PATH: usize = 107;

#[derive(Clone, Debug)]
pub struct Root(PathBuf);

/// Held by the one process that may change the root.
pub struct RootLock {
    _file: File,
}

/// A path to a socket in the root. If the real path is too long for a socket, it leads through an
/// open descriptor of the root, and is valid only while this value exists.
pub struct SocketPath {
    pub path: PathBuf,
    _dir: Option<File>,
}

impl AsRef<Path> for SocketPath {
    fn as_ref(&self) -> &Path {
        &self.path
    }
}

impl Root {
    pub fn locate(given: Option<PathBuf>) -> Result<Self> {
        let variable =
            |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let default = || match rustix::process::geteuid().is_root() {
            true => Some(SYSTEM_ROOT.into()),
            false => Some(
                variable("XDG_STATE_HOME")
                    .or_else(|| Some(variable("HOME")?.join(".local/state")))?
                    .join("mica"),
            ),
        };
        let path = given.or_else(installed_root).or_else(default).ok_or_else(|| {
            ErrorKind::Usage.error("HOME is not set. Choose a directory with --root.")
        })?;
        let absolute =
            std::path::absolute(&path).map_err(Error::file("find the state directory", &path))?;
        if absolute.to_str().is_none() {
            return Err(ErrorKind::Usage.error(format!(
                "the state directory {} is not valid Unicode. Choose another with --root.",
                path.display()
            )));
        }
        Ok(Self(absolute.components().collect()))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn disks(&self) -> PathBuf {
        self.0.join("disks")
    }

    pub(crate) fn mounts(&self) -> RecordFolder {
        RecordFolder(self.0.join("mounts"))
    }

    pub(crate) fn pending_mounts(&self) -> RecordFolder {
        RecordFolder(self.0.join("pending-mounts"))
    }

    /// Its files are named after the ids of stores, and not after disks.
    pub(crate) fn last_runs(&self) -> RecordFolder {
        RecordFolder(self.0.join("last-runs"))
    }

    pub(crate) fn device_nodes(&self) -> RecordFolder {
        RecordFolder(self.0.join("nodes"))
    }

    pub(crate) fn volume_users(&self) -> RecordFolder {
        RecordFolder(self.0.join("volume-users"))
    }

    pub(crate) fn known_volumes(&self) -> RecordFolder {
        RecordFolder(self.0.join("known-volumes"))
    }

    /// Returns where a container volume is mounted, by a path without symbolic links.
    pub(crate) fn volume_dir(&self, name: &Name) -> PathBuf {
        self.0.canonicalize().unwrap_or(self.0.clone()).join("volumes").join(name.as_str())
    }

    pub fn embedded_store(&self) -> PathBuf {
        self.0.join("store")
    }

    pub(crate) fn audit_log(&self) -> PathBuf {
        self.0.join("audit.log")
    }

    pub fn daemon_log(&self) -> PathBuf {
        self.0.join("daemon.log")
    }

    pub fn open_daemon_log(&self) -> std::io::Result<File> {
        let path = self.daemon_log();
        if fs::metadata(&path).is_ok_and(|log| log.len() > MAX_DAEMON_LOG_BYTES) {
            let _ = fs::rename(&path, path.with_extension("log.1"));
        }
        File::options().create(true).append(true).mode(0o600).open(&path)
    }

    /// Where a daemon leaves the limits that its flags gave it, for one that starts after a crash.
    pub(crate) fn limits_file(&self) -> PathBuf {
        self.0.join("limits.json")
    }

    pub(crate) fn config(&self) -> PathBuf {
        self.0.join("config.toml")
    }

    /// Returns the config that is read when none is named. A member of the daemon's group may be
    /// unable to read it, and then goes without.
    pub fn default_config(&self) -> Option<PathBuf> {
        let is_system = installed_root().unwrap_or(SYSTEM_ROOT.into()) == self.0;
        let found = [Some(self.config()), is_system.then(|| SYSTEM_CONFIG.into())];
        let found = found.into_iter().flatten().find(|path| path.exists());
        found.filter(|path| !self.is_foreign() || File::open(path).is_ok())
    }

    /// Whether this process can use the root only through another user's daemon.
    pub fn is_foreign(&self) -> bool {
        rustix::fs::access(&self.0, rustix::fs::Access::WRITE_OK) == Err(rustix::io::Errno::ACCESS)
    }

    pub fn forbidden(&self) -> Error {
        ErrorKind::Forbidden.error(format!(
            "the state directory {} belongs to another user. Run mica as that user, join the daemon's group (`mica` by default) and log in again, or use another --root.",
            self.0.display()
        ))
    }

    pub fn socket(&self) -> SocketPath {
        self.socket_named("mica.sock")
    }

    pub(crate) fn socket_named(&self, name: &str) -> SocketPath {
        let path = self.0.join(name);
        match File::options().read(true).custom_flags(libc::O_PATH).open(&self.0) {
            Ok(dir) if path.as_os_str().len() > MAX_SOCKET_PATH => SocketPath {
                path: format!("/proc/self/fd/{}/{name}", dir.as_raw_fd()).into(),
                _dir: Some(dir),
            },
            _ => SocketPath { path, _dir: None },
        }
    }

    pub fn node_file(&self) -> Result<Option<NodeFile>> {
        NodeFile::read(&self.0)
    }

    /// Returns the node file, which gets `new_id` if the root is new or a copy.
    pub(crate) fn identify(&self, _: &RootLock, new_id: String) -> Result<NodeFile> {
        // A copy's records name the original's mounts and device nodes, which may be in use.
        let records =
            [self.mounts(), self.pending_mounts(), self.device_nodes(), self.volume_users()];
        NodeFile::identify(&self.0, new_id, || records.iter().try_for_each(RecordFolder::clear))
    }

    pub(crate) fn save(&self, _: &RootLock, file: &NodeFile) -> Result<()> {
        file.save(&self.0)
    }

    /// Whether any disk is attached or unsaved.
    pub fn has_disks(&self) -> bool {
        has_entries(&self.disks())
    }

    /// Whether it holds the log of another node's disk.
    pub(crate) fn has_mirrored_logs(&self) -> bool {
        has_entries(&self.0.join("mirrors"))
    }

    /// Whether it has a snapshot that the store lacks.
    pub(crate) fn has_unsaved_snapshots(&self) -> bool {
        has_entries(&self.0.join("snapshots"))
    }

    /// Whether it can fork a snapshot while the store is down.
    pub(crate) fn has_templates(&self) -> bool {
        has_entries(&self.0.join("templates"))
    }

    /// Whether it holds data that makes sense only together with its store.
    pub(crate) fn is_bound_to_store(&self) -> bool {
        self.has_disks() || self.has_mirrored_logs() || self.has_unsaved_snapshots()
    }

    /// Creates the folder if it is missing. One of a newer format is refused before it is touched.
    pub fn prepare(&self) -> Result<()> {
        self.node_file()?;
        let created = fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.0);
        created.map_err(|cause| {
            ErrorKind::Failed.error(format!(
                "cannot create the state directory {}: {cause}. Choose another with --root.",
                self.0.display()
            ))
        })
    }

    fn open_lock(&self, name: &str) -> Result<(File, PathBuf)> {
        self.prepare()?;
        let path = self.0.join(name);
        let file = File::options().create(true).append(true).mode(0o600).open(&path);
        Ok((file.map_err(Error::file("open", &path))?, path))
    }

    /// A starting daemon holds this lock until it serves, so that no third daemon can take the root
    /// between an old one and its successor.
    pub(crate) fn lock_start(&self) -> Result<File> {
        let (file, path) = self.open_lock("start.lock")?;
        file.lock().map_err(Error::file("lock", &path)).map(|()| file)
    }

    /// Whether a daemon is on its way up.
    pub fn is_starting(&self) -> bool {
        File::open(self.0.join("start.lock")).is_ok_and(|file| file.try_lock().is_err())
    }

    /// Returns `None` if another process holds the lock.
    pub fn try_lock(&self) -> Result<Option<RootLock>> {
        let (file, path) = self.open_lock("lock")?;
        match file.try_lock() {
            Ok(()) => Ok(Some(RootLock { _file: file })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(Error::file("lock", &path)(error)),
        }
    }

    /// Returns a short text that tells this root from the machine's others.
    pub(crate) fn tag(&self) -> String {
        short_hash(self.0.as_os_str().as_bytes())
    }
}

/// Percent-encodes a socket's path for use in a URI.
pub(crate) fn escape_for_uri(path: &str) -> String {
    const ESCAPED: &AsciiSet =
        &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');
    utf8_percent_encode(path, ESCAPED).to_string()
}

fn has_entries(dir: &Path) -> bool {
    fs::read_dir(dir).is_ok_and(|mut entries| entries.next().is_some())
}
