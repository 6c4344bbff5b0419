//! Installing the system service, and removing it.

use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use mica_api::types::PeerSettings;
use mica_api::{Error, ErrorKind, Result};
use mica_linux::accounts::DEFAULT_GROUP;
use mica_linux::programs::{self, OWN_PROGRAM};
use serde::de::IgnoredAny;

use super::copy_timer::{self, CopyTimer};
use super::systemd::{self, COPY_TIMER, SERVICE, TIMERS, systemctl};
use crate::config::Config;
use crate::root::{Root, SYSTEM_CONFIG, write_private};

/// The service runs a copy of mica from here, if others than root could change the original.
const LOCAL_PROGRAM: &str = "/usr/local/bin/mica";

/// The files that setup has replaced, as they were.
#[derive(Default)]
pub struct Installation(Vec<(PathBuf, Option<OldFile>)>);

struct OldFile {
    bytes: Vec<u8>,
    mode: u32,
}

pub fn check_host(root: &Root) -> Result<()> {
    if !rustix::process::geteuid().is_root() {
        return Err(ErrorKind::Failed.error("only root may change the system service. Use sudo."));
    }
    if !systemd::is_running() {
        return Err(ErrorKind::Failed.error(
            "this machine does not run systemd. Use `mica service start`, or have its service manager run `mica daemon`.",
        ));
    }
    match systemd::installed_root().filter(|installed| installed != root.path()) {
        Some(other) => Err(ErrorKind::Conflict.error(format!(
            "the service is installed for the state directory {}. Use that state directory, or uninstall it there first.",
            other.display()
        ))),
        None => Ok(()),
    }
}

impl Installation {
    /// Writes the config, the program and the units. Returns the config's path.
    pub async fn write(&mut self, root: &Root, config: &Config) -> Result<PathBuf> {
        self.write_with_peers(root, config, &PeerSettings::default(), None).await
    }

    #[doc(hidden)]
    pub async fn write_with_peers(
        &mut self,
        root: &Root,
        config: &Config,
        peers: &PeerSettings,
        ephemeral_quota: Option<u64>,
    ) -> Result<PathBuf> {
        let path = Some(root.config()).filter(|own| own.exists()).unwrap_or(SYSTEM_CONFIG.into());
        let text = config.to_toml_with_peers(peers, ephemeral_quota)?;
        // A file that says the same keeps its comments.
        let stored = Config::load_with_peers(&path)
            .and_then(|old| old.base.to_toml_with_peers(&old.peers, old.ephemeral_quota));
        let same = stored.is_ok_and(|old| old == text);
        let old = fs::read(&path).ok();
        if let Some(old) = old.as_ref().filter(|_| !same) {
            self.replace(&path.with_extension("toml.old"), old, 0o600)?;
        }
        self.replace(&path, &old.filter(|_| same).unwrap_or(text.into()), 0o600)?;

        let program = self.place_program()?;
        let [program, root] = [&program, root.path()].map(|path| path.display().to_string());
        if root.contains(char::is_control) {
            return Err(ErrorKind::Usage
                .error("a unit cannot name this state directory. Choose another with --root."));
        }
        for (path, text) in systemd::render(&program, &root) {
            self.replace(&path, text.as_bytes(), 0o644)?;
        }
        if config.group.is_none() && mica_linux::accounts::group_id(DEFAULT_GROUP).is_none() {
            programs::run("groupadd", ["--system", DEFAULT_GROUP]).await?;
        }
        reload().await?;
        systemctl(&["enable", SERVICE]).await?;
        Ok(path)
    }

    fn place_program(&mut self) -> Result<PathBuf> {
        let own = std::env::current_exe().map_err(Error::file("find", "mica".as_ref()))?;
        let is_roots =
            |path: &Path| path.metadata().is_ok_and(|it| it.uid() == 0 && it.mode() & 0o002 == 0);
        let is_plain =
            |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c));
        if own.starts_with("/usr")
            && own.ancestors().all(is_roots)
            && own.to_str().is_some_and(is_plain)
        {
            return Ok(own);
        }
        let bytes = fs::read(OWN_PROGRAM).map_err(Error::file("read", &own))?;
        self.replace(LOCAL_PROGRAM.as_ref(), &bytes, 0o755).map(|()| LOCAL_PROGRAM.into())
    }

    fn replace(&mut self, path: &Path, bytes: &[u8], mode: u32) -> Result<()> {
        let old = fs::read(path).ok().zip(path.metadata().ok().map(|it| it.mode() & 0o7777));
        let old = old.map(|(bytes, mode)| OldFile { bytes, mode });
        if old.as_ref().is_some_and(|old| old.bytes == bytes && old.mode == mode) {
            return Ok(());
        }
        self.0.push((path.into(), old));
        write(path, bytes, mode).map_err(Error::file("write", path))
    }

    pub async fn finish(self) -> Result<()> {
        systemctl(&["enable", "--now", TIMERS[0], TIMERS[1]]).await?;
        let units = fs::File::open("/etc/systemd/system");
        let _ = units.and_then(|folder| Ok(rustix::fs::syncfs(folder)?));
        Ok(())
    }

    pub async fn undo(self) {
        if self.0.iter().any(|(path, old)| path.ends_with(SERVICE) && old.is_none()) {
            let _ = systemctl(&["disable", "--now", SERVICE]).await;
        }
        for (path, old) in self.0.into_iter().rev() {
            let _ = old
                .map_or_else(|| fs::remove_file(&path), |old| write(&path, &old.bytes, old.mode));
        }
        let _ = reload().await;
    }
}

fn write(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    write_private(path, bytes)?;
    fs::set_permissions(path, PermissionsExt::from_mode(mode))?;
    fs::File::open(path)?.sync_all()
}

async fn reload() -> Result<()> {
    // This fails on a machine without udev, which needs no rule.
    let _ = programs::run("udevadm", ["control", "--reload"]).await;
    systemctl(&["daemon-reload"]).await.map(drop)
}

/// Starts the timer that copies the store. The service must be installed.
#[doc(hidden)]
pub async fn start_copy_timer(timer: &CopyTimer) -> Result<()> {
    for (path, text) in timer.render()? {
        write(&path, text.as_bytes(), 0o644).map_err(Error::file("write", &path))?;
    }
    reload().await?;
    systemctl(&["enable", COPY_TIMER]).await?;
    systemctl(&["restart", COPY_TIMER]).await.map(drop)
}

#[doc(hidden)]
pub async fn remove_copy_timer() -> Result<()> {
    if copy_timer::paths().any(|path| path.exists()) {
        systemctl(&["disable", "--now", COPY_TIMER]).await?;
        for path in copy_timer::paths() {
            let _ = (fs::remove_file(&path), path.parent().map(fs::remove_dir));
        }
        reload().await?;
    }
    Ok(())
}

/// Removes the service. The root, the config and the group stay.
pub async fn uninstall(root: &Root) -> Result<()> {
    let records = root.mounts().all::<IgnoredAny>();
    let mounts: Vec<_> = records.iter().map(|(name, _)| name.as_str()).collect();
    if !mounts.is_empty() {
        return Err(ErrorKind::Conflict
            .error(format!("disks have mounts here: {}. Unmount them first.", mounts.join(", "))));
    }
    if root.has_disks() {
        return Err(ErrorKind::Conflict
            .error("disks are attached, and may have unsaved writes. See `mica status`, and detach them first."));
    }
    if root.has_unsaved_snapshots() {
        return Err(ErrorKind::Conflict
            .error("some snapshots are only on this node. See `mica snapshot ls`, and persist or delete them first."));
    }
    if root.has_mirrored_logs() {
        return Err(ErrorKind::Conflict
            .error("this node is the mirror of other nodes' disks. Run `mica node drain` first."));
    }
    if systemd::installed_root().is_none() {
        return Ok(());
    }
    remove_copy_timer().await?;
    systemctl(&["disable", "--now", SERVICE, TIMERS[0], TIMERS[1]]).await?;
    systemd::paths().for_each(|path| drop(fs::remove_file(path)));
    reload().await
}
