//! Users and groups: who is calling, what they may do, and who owns a file.

use std::fs;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::Path;

use rustix::fs::{AtFlags, chownat};
use rustix::process::{Gid, Uid, geteuid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use serde::{Deserialize, Serialize};

use crate::{ErrorKind, Result};

pub const DEFAULT_GROUP: &str = "mica";
const MAX_GROUPS: usize = 65536;

/// The user and the group that own a file. It is stored as the pair `[uid, gid]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "[u32; 2]", into = "[u32; 2]")]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}

impl From<[u32; 2]> for Owner {
    fn from([uid, gid]: [u32; 2]) -> Self {
        Self { uid, gid }
    }
}

impl From<Owner> for [u32; 2] {
    fn from(Owner { uid, gid }: Owner) -> Self {
        [uid, gid]
    }
}

impl Owner {
    /// Parses `USER[:GROUP]`, each a name or a number. The group defaults to the user's own.
    pub fn parse(text: &str) -> Result<Self> {
        let unknown = |what: &str, name: &str| {
            ErrorKind::Usage.error(format!(
                "there is no {what} {name:?} on this node. Give a name or a number."
            ))
        };
        let (user, group) = text.split_once(':').unwrap_or((text, ""));
        let (user, group) = (user.trim(), group.trim());
        let known =
            uzers::get_user_by_name(user).or_else(|| uzers::get_user_by_uid(parse_id(user)?));
        let uid = known.as_ref().map(|user| user.uid()).or(parse_id(user));
        let uid = uid.ok_or_else(|| unknown("user", user))?;
        let gid = match group {
            "" => known.map_or(uid, |user| user.primary_group_id()),
            _ => group_id(group).ok_or_else(|| unknown("group", group))?,
        };
        Ok(Self { uid, gid })
    }

    /// Gives the file that `descriptor` refers to this owner.
    pub(crate) fn take(self, descriptor: impl AsFd) -> rustix::io::Result<()> {
        let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
        chownat(descriptor, "", Some(uid), Some(gid), AtFlags::EMPTY_PATH)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Caller {
    /// The caller is root, or the user that the daemon runs as.
    Administrator,
    User {
        uid: u32,
        gid: u32,
        groups: Vec<u32>,
    },
}

/// A peer outside this PID namespace has the process id 0, which rustix's type cannot hold.
fn peer_credentials(socket: BorrowedFd) -> io::Result<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let mut bytes = size_of_val(&peer) as libc::socklen_t;
    let (fd, into) = (socket.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: `into` has room for `bytes` bytes, and the kernel writes no more.
    #[expect(unsafe_code)]
    let failed =
        unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, into, &mut bytes) };
    if failed == 0 { Ok(peer) } else { Err(io::Error::last_os_error()) }
}

impl Caller {
    /// Returns the credentials that the other end of the socket had when it connected.
    pub fn of(socket: BorrowedFd) -> io::Result<Self> {
        let peer = peer_credentials(socket)?;
        if peer.uid == 0 || peer.uid == geteuid().as_raw() {
            return Ok(Self::Administrator);
        }
        let mut groups = vec![0u32; MAX_GROUPS];
        let mut bytes = size_of_val(&groups[..]) as libc::socklen_t;
        let (fd, into) = (socket.as_raw_fd(), groups.as_mut_ptr().cast());
        // SAFETY: `into` has room for `bytes` bytes, and the kernel writes no more.
        #[expect(unsafe_code)]
        let failed = unsafe {
            libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERGROUPS, into, &mut bytes)
        };
        if failed != 0 {
            return Err(io::Error::last_os_error());
        }
        let groups = groups[..bytes as usize / size_of::<u32>()].to_vec();
        Ok(Self::User { uid: peer.uid, gid: peer.gid, groups })
    }

    pub fn owner(&self) -> Owner {
        match self {
            Self::Administrator => [geteuid().as_raw(), rustix::process::getegid().as_raw()].into(),
            Self::User { uid, gid, .. } => [*uid, *gid].into(),
        }
    }

    pub fn check_administrator(&self, action: &str) -> Result<()> {
        match self {
            Self::Administrator => Ok(()),
            Self::User { .. } => {
                Err(ErrorKind::Forbidden.error(format!("only root may {action}. Use sudo.")))
            }
        }
    }

    /// Does `work` with the caller's rights, on a thread that ends with it.
    pub(crate) fn act<T: Send>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send,
    ) -> io::Result<T> {
        let Self::User { uid, gid, groups } = self else { return work() };
        let as_caller = || {
            let (uid, gid) = (Uid::from_raw(*uid), Gid::from_raw(*gid));
            set_thread_groups(&groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
            set_thread_res_gid(gid, gid, gid)?;
            set_thread_res_uid(uid, uid, uid)?;
            work()
        };
        std::thread::scope(|scope| scope.spawn(as_caller).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

/// The group whose members may use a daemon that runs as root, if there is one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Group(Option<u32>);

impl Group {
    /// Looks up the configured group. Without one it takes the default group, which need not exist.
    pub fn find(name: Option<&str>) -> Result<Self> {
        if !geteuid().is_root() {
            return Ok(Self(None));
        }
        match (group_id(name.unwrap_or(DEFAULT_GROUP)), name) {
            (None, Some(name)) => Err(ErrorKind::Usage.error(format!(
                "there is no group {name:?}. Create it, or correct `group` in the config."
            ))),
            (id, _) => Ok(Self(id)),
        }
    }

    pub fn id(self) -> Option<u32> {
        self.0
    }

    pub fn admits(self, caller: &Caller) -> bool {
        match caller {
            Caller::Administrator => true,
            Caller::User { gid, groups, .. } => {
                self.0.is_some_and(|id| id == *gid || groups.contains(&id))
            }
        }
    }

    /// Adds the permissions in `mode` for the group.
    pub fn share(self, path: &Path, mode: u32) -> io::Result<()> {
        let Some(id) = self.0 else { return Ok(()) };
        chown(path, None, Some(id))?;
        fs::set_permissions(path, PermissionsExt::from_mode(path.metadata()?.mode() | mode))
    }

    /// Lets the group traverse `dir` to reach the folder `sockets`. Every other file and folder in
    /// `dir` is made private first.
    pub fn allow_traversal(self, dir: &Path, sockets: &str) -> io::Result<()> {
        if self.0.is_none() {
            return Ok(());
        }
        for entry in fs::read_dir(dir)?.flatten().filter(|entry| entry.file_name() != sockets) {
            if let Some(found) = entry.metadata().ok().filter(|it| it.is_file() || it.is_dir()) {
                fs::set_permissions(
                    entry.path(),
                    PermissionsExt::from_mode(found.mode() & !0o077),
                )?;
            }
        }
        self.share(dir, 0o010)
    }
}

/// This may wait for a directory service.
pub fn user_name(uid: u32) -> Option<String> {
    uzers::get_user_by_uid(uid).map(|user| user.name().to_string_lossy().into())
}

pub fn group_id(text: &str) -> Option<u32> {
    uzers::get_group_by_name(text).map(|group| group.gid()).or_else(|| parse_id(text))
}

/// Refuses the largest number, which `chown` takes to mean "no change".
fn parse_id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn owner_is_parsed_by_name_or_number_and_stored_as_a_pair() {
        let parse = |text| Owner::parse(text).ok().map(<[u32; 2]>::from);
        assert_eq!(parse("root"), Some([0, 0]));
        assert_eq!(parse(" 70001 : 7"), Some([70001, 7]));
        assert_eq!(parse("70001"), Some([70001, 70001]));
        assert_eq!((parse("4294967295"), parse("0:no such group")), (None, None));
        assert_eq!(serde_json::to_string(&Owner { uid: 1, gid: 2 }).unwrap(), "[1,2]");
    }
}
