//! How an attached disk is offered to its guest.

use std::net::SocketAddr;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;

use mica_engine::Disk;
use mica_format::Name;
use mica_nbd::Address;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use crate::api::types::{Attach, Attached, Frontend, Link};
use crate::caller::{Caller, Group};
use crate::root::{MAX_SOCKET_PATH, Root, short_hash};
use crate::{Error, ErrorKind, Result};

/// The folder in the root.
pub const SOCKETS: &str = "sockets";
const NBD_PORT: u16 = 10809;

/// Kept with the disk's state, so that a restarted daemon offers it at the same place.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", tag = "kind", content = "at")]
pub enum Attachment {
    /// NBD, on a socket of the node's choice.
    #[default]
    Nbd,
    NbdUnix(PathBuf),
    NbdTcp(SocketAddr),
    /// On a socket of the node's choice, unless there is a path.
    VhostUser(Option<PathBuf>),
    Ublk,
    Loop,
    File {
        owner: (u32, u32),
        link: Option<Link>,
    },
}

/// What a caller asks for.
#[derive(Clone, Debug)]
pub enum Wish {
    /// A block device if there can be one, and otherwise a socket.
    Any,
    Device,
    Exactly(Attachment),
}

impl From<Attachment> for Wish {
    /// A machine may come back with a kernel that lacks ublk.
    fn from(attachment: Attachment) -> Self {
        if attachment == Attachment::Ublk { Self::Device } else { Self::Exactly(attachment) }
    }
}

impl Wish {
    pub fn of(request: &Attach, caller: &Caller) -> Result<Self> {
        if request
            .link
            .as_ref()
            .is_some_and(|link| link.path.as_os_str().len() > libc::PATH_MAX as usize)
        {
            return Err(ErrorKind::Usage.error("a link's path has at most 4096 bytes."));
        }
        let wish = match (request.frontend, request.listen.as_deref()) {
            (Frontend::Auto, None) if request.mknod.is_some() => return Ok(Self::Device),
            (Frontend::Auto, None) => return Ok(Self::Any),
            (Frontend::VhostUser, None) => Attachment::VhostUser(None),
            (Frontend::VhostUser, Some(listen)) => match socket_path(listen)? {
                None => {
                    return Err(ErrorKind::Usage
                        .error("vhost-user needs a Unix socket. Give --listen a path."));
                }
                path => Attachment::VhostUser(path),
            },
            (Frontend::Ublk, None) => Attachment::Ublk,
            (Frontend::Loop, None) => Attachment::Loop,
            (Frontend::File, None) => {
                Attachment::File { owner: caller.owner(), link: request.link.clone() }
            }
            (Frontend::Auto | Frontend::Nbd, listen) => Attachment::parse(listen)?,
            (_, Some(_)) => {
                return Err(ErrorKind::Usage.error(
                    "a block device or a file has no address. Leave out --listen, or use --frontend nbd.",
                ));
            }
        };
        match &wish {
            _ if request.mknod.is_some() && !wish.is_device() => {
                return Err(ErrorKind::Usage.error("--mknod needs a block device. Use --frontend auto, ublk or loop, without --listen."));
            }
            Attachment::NbdUnix(_) | Attachment::VhostUser(Some(_)) => {
                caller.check_administrator("choose a socket's path")?
            }
            Attachment::NbdTcp(address) if (1..1024).contains(&address.port()) => {
                caller.check_administrator("listen on a port below 1024")?
            }
            _ => {}
        }
        Ok(Self::Exactly(wish))
    }

    /// The kinds of block device to try, best first.
    pub fn devices(&self) -> &'static [Frontend] {
        match self {
            Self::Any | Self::Device => &[Frontend::Ublk, Frontend::Loop],
            Self::Exactly(Attachment::Ublk) => &[Frontend::Ublk],
            Self::Exactly(Attachment::Loop) => &[Frontend::Loop],
            Self::Exactly(_) => &[],
        }
    }

    /// Its owner, if it is to be a file.
    pub fn file(&self) -> Option<(u32, u32)> {
        if let Self::Exactly(Attachment::File { owner, .. }) = self { Some(*owner) } else { None }
    }

    /// The socket to settle for.
    pub fn socket(&self) -> Option<Attachment> {
        match self {
            Self::Any => Some(Attachment::Nbd),
            Self::Exactly(attachment) if attachment.is_socket() => Some(attachment.clone()),
            _ => None,
        }
    }

    /// What to note until the disk is offered, so that a daemon which comes next can finish that.
    pub fn first_choice(&self, can_have_device: bool) -> Attachment {
        match self {
            Self::Exactly(attachment) => attachment.clone(),
            _ if can_have_device => Attachment::Ublk,
            _ => Attachment::Nbd,
        }
    }

    /// Whether a disk that is offered as `now` is as it was asked for.
    pub fn is_met_by(&self, now: &Attachment) -> bool {
        match (self, now) {
            (Self::Any, _) => true,
            (Self::Device, _) => now.is_device(),
            (Self::Exactly(Attachment::Nbd), _) => now.is_nbd(),
            (Self::Exactly(Attachment::VhostUser(None)), Attachment::VhostUser(_)) => true,
            (Self::Exactly(Attachment::File { .. }), Attachment::File { .. }) => true,
            (Self::Exactly(Attachment::NbdTcp(wanted)), Attachment::NbdTcp(now))
                if wanted.port() == 0 =>
            {
                now.ip() == wanted.ip()
            }
            (Self::Exactly(wanted), _) => wanted == now,
        }
    }
}

impl Attachment {
    /// `listen` is a socket's path, or a host, a port or both. The host defaults to loopback.
    pub fn parse(listen: Option<&str>) -> Result<Self> {
        let Some(listen) = listen.map(str::trim) else { return Ok(Self::Nbd) };
        if let Some(path) = socket_path(listen)? {
            return Ok(Self::NbdUnix(path));
        }
        let text = listen.strip_prefix("tcp://").or(listen.strip_prefix("tcp:")).unwrap_or(listen);
        crate::config::parse_address(text, NBD_PORT).map(Self::NbdTcp).ok_or_else(|| {
            ErrorKind::Usage.error(format!(
                "cannot listen on {listen:?}. Give a port, HOST:PORT, or the path of a socket."
            ))
        })
    }

    fn is_device(&self) -> bool {
        matches!(self, Self::Ublk | Self::Loop)
    }

    fn is_socket(&self) -> bool {
        self.is_nbd() || matches!(self, Self::VhostUser(_))
    }

    fn is_nbd(&self) -> bool {
        matches!(self, Self::Nbd | Self::NbdUnix(_) | Self::NbdTcp(_))
    }

    pub fn encode(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    /// Reads what [`Self::encode`] gave for the disk `name`. An empty text means that no front end
    /// was chosen, and stands for the default.
    pub fn decode(name: &Name, stored: &str) -> Result<Self> {
        if stored.is_empty() {
            return Ok(Self::default());
        }
        serde_json::from_str(stored).map_err(|cause| {
            ErrorKind::Failed.error(format!(
                "cannot read which front end disk \"{name}\" had: {cause}. A newer mica may have attached it. Its data is intact: upgrade mica, or detach the disk and attach it again."
            ))
        })
    }

    /// The front end that is stored in the disk's state.
    pub fn of(disk: &Disk) -> Result<Self> {
        Self::decode(disk.name(), &disk.attachment())
    }

    pub fn address(&self, root: &Root, name: &Name, group: Group) -> Result<Address> {
        match self {
            Self::NbdUnix(path) | Self::VhostUser(Some(path)) => Ok(Address::Unix(path.clone())),
            Self::NbdTcp(address) => Ok(Address::Tcp(*address)),
            _ => own_socket(root, name, group).map(Address::Unix),
        }
    }
}

/// `None` if `listen` is no absolute path.
fn socket_path(listen: &str) -> Result<Option<PathBuf>> {
    match listen.trim().strip_prefix("unix:").unwrap_or(listen.trim()) {
        path if !path.starts_with('/') => Ok(None),
        path if path.len() <= MAX_SOCKET_PATH => Ok(Some(path.into())),
        path => Err(ErrorKind::Usage.error(format!(
            "{path} is too long for a socket. Use at most {MAX_SOCKET_PATH} bytes."
        ))),
    }
}

/// Under the root, unless that path is too long for a socket.
fn own_socket(root: &Root, name: &Name, group: Group) -> Result<PathBuf> {
    let (mut dir, mut file) = (root.path().join(SOCKETS), format!("{name}.sock"));
    let user = rustix::process::geteuid().as_raw();
    if dir.join(&file).as_os_str().len() > MAX_SOCKET_PATH {
        (dir, file) = (
            format!("/tmp/mica-{user}-{}", root.tag()).into(),
            format!("{}.sock", short_hash(name.as_str().as_bytes())),
        );
    }
    let prepare = || {
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
        let found = std::fs::symlink_metadata(&dir)?;
        let is_ours = found.is_dir() && found.uid() == user && found.mode() & 0o022 == 0;
        if is_ours {
            group.share(&dir, 0o010).map(|()| dir.join(&file))
        } else {
            Err(std::io::Error::other("another user can change it"))
        }
    };
    prepare().map_err(Error::file("put a socket in", &dir))
}

/// A path as part of a URI.
pub fn escape(path: &str) -> String {
    const ESCAPED: &AsciiSet =
        &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');
    utf8_percent_encode(path, ESCAPED).to_string()
}

pub fn describe(name: &Name, address: &Address) -> Attached {
    let (path, uri) = match address {
        Address::Unix(path) => {
            let socket = escape(&path.to_string_lossy());
            (Some(path.clone()), format!("nbd+unix:///{name}?socket={socket}"))
        }
        Address::Tcp(address) => (None, format!("nbd://{address}/{name}")),
    };
    Attached { uri: Some(uri), ..Attached::new(name, Frontend::Nbd, path) }
}
