//! Where the front ends that use a socket listen.

use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;

use mica_api::{Error, ErrorKind};
use mica_format::Name;

use super::endpoint::Resources;
use crate::failure::{Failure, Result};
use crate::root::{MAX_SOCKET_PATH, SOCKETS, short_hash};

/// Returns the path of a disk's socket when the caller has chosen none, and creates its folder.
/// That is in the root, or in `/tmp` if the root's path is too long for a socket.
pub fn default_path(Resources { root, group, .. }: &Resources, name: &Name) -> Result<PathBuf> {
    let (mut dir, mut file) = (root.path().join(SOCKETS), format!("{name}.sock"));
    let user = rustix::process::geteuid().as_raw();
    if dir.join(&file).as_os_str().len() > MAX_SOCKET_PATH {
        dir = format!("/tmp/mica-{user}-{}", root.tag()).into();
        file = format!("{}.sock", short_hash(name.as_str().as_bytes()));
    }
    let prepare = || {
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
        let found = std::fs::symlink_metadata(&dir)?;
        let is_ours = found.is_dir() && found.uid() == user && found.mode() & 0o022 == 0;
        if is_ours {
            group.share(&dir, 0o010).map(|()| dir.join(&file))
        } else {
            Err(io::Error::other("another user can change it"))
        }
    };
    Ok(prepare().map_err(Error::file("put a socket in", &dir))?)
}

pub fn cannot_listen(address: impl std::fmt::Display, cause: io::Error) -> Failure {
    let is_taken = cause.kind() == io::ErrorKind::AddrInUse;
    Failure::worded(if is_taken { ErrorKind::Conflict } else { ErrorKind::Refused }, |to| {
        let listen = to.option("listen");
        format!("cannot listen on {address}: {cause}. Attach the disk with another {listen}.")
    })
}
