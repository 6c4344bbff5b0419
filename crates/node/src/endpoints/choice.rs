//! Which front ends a request to attach allows.

use std::path::PathBuf;

use mica_api::ErrorKind;
use mica_api::types::{Attach, Frontend};
use mica_linux::accounts::Caller;

use super::attachment::Attachment;
use crate::config::parse_address;
use crate::failure::{Failure, Result};
use crate::root::MAX_SOCKET_PATH;

const NBD_PORT: u16 = 10809;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FrontendChoice {
    /// A block device if there can be one, and otherwise an NBD socket.
    Any,
    BlockDevice,
    Exactly(Attachment),
}

/// Gives the choice with which a stored attachment is opened again.
impl From<Attachment> for FrontendChoice {
    fn from(attachment: Attachment) -> Self {
        // The machine may have come back with a kernel that lacks ublk.
        if attachment == Attachment::Ublk { Self::BlockDevice } else { Self::Exactly(attachment) }
    }
}

impl FrontendChoice {
    /// Checks the request's options against each other, and against the caller's rights.
    pub fn of(request: &Attach, caller: &Caller) -> Result<Self> {
        let link_bytes = request.link.as_ref().map_or(0, |link| link.path.as_os_str().len());
        if link_bytes > libc::PATH_MAX as usize {
            return Err(Failure::new(ErrorKind::Usage, "a link's path has at most 4096 bytes."));
        }
        let attachment = match (request.frontend, request.listen.as_deref()) {
            (Frontend::Auto, None) if request.mknod.is_some() => return Ok(Self::BlockDevice),
            (Frontend::Auto, None) => return Ok(Self::Any),
            (Frontend::Nbd, None) => Attachment::Nbd,
            (Frontend::Auto | Frontend::Nbd, Some(listen)) => parse_nbd(listen)?,
            (Frontend::VhostUser, listen) => {
                Attachment::VhostUser(listen.map(parse_vhost).transpose()?)
            }
            (Frontend::Ublk, None) => Attachment::Ublk,
            (Frontend::Loop, None) => Attachment::Loop,
            (Frontend::File, None) => {
                Attachment::File { owner: caller.owner(), link: request.link.clone() }
            }
            (_, Some(_)) => {
                return Err(Failure::worded(ErrorKind::Usage, |to| {
                    let [listen, frontend] = ["listen", "frontend"].map(|it| to.option(it));
                    format!(
                        "a block device or a file has no address. Leave out {listen}, or set {frontend} to nbd."
                    )
                }));
            }
        };
        match &attachment {
            _ if request.mknod.is_some() && !attachment.is_block_device() => {
                return Err(Failure::worded(ErrorKind::Usage, |to| {
                    let [mknod, frontend, listen] =
                        ["mknod", "frontend", "listen"].map(|it| to.option(it));
                    format!(
                        "{mknod} needs a block device. Set {frontend} to auto, ublk or loop, and leave out {listen}."
                    )
                }));
            }
            Attachment::NbdUnix(_) | Attachment::VhostUser(Some(_)) => {
                caller.check_administrator("choose a socket's path")?
            }
            Attachment::NbdTcp(address) if (1..1024).contains(&address.port()) => {
                caller.check_administrator("listen on a port below 1024")?
            }
            _ => {}
        }
        Ok(Self::Exactly(attachment))
    }

    /// Returns what to try, best first.
    pub fn candidates(&self) -> Vec<Attachment> {
        match self {
            Self::Any => vec![Attachment::Ublk, Attachment::Loop, Attachment::Nbd],
            Self::BlockDevice => vec![Attachment::Ublk, Attachment::Loop],
            Self::Exactly(attachment) => vec![attachment.clone()],
        }
    }

    /// Whether a disk that is attached as `now` needs no change to satisfy this choice.
    pub fn is_met_by(&self, now: &Attachment) -> bool {
        use Attachment::{File, Nbd, NbdTcp, VhostUser};
        match (self, now) {
            (Self::Any, _) => true,
            (Self::BlockDevice, _) => now.is_block_device(),
            (Self::Exactly(wanted @ (Nbd | VhostUser(None) | File { .. })), _) => {
                wanted.frontend() == now.frontend()
            }
            (Self::Exactly(NbdTcp(wanted)), NbdTcp(now)) if wanted.port() == 0 => {
                now.ip() == wanted.ip()
            }
            (Self::Exactly(wanted), _) => wanted == now,
        }
    }
}

/// `listen` is a socket's path, or a host, a port or both. The host defaults to loopback.
fn parse_nbd(listen: &str) -> Result<Attachment> {
    let listen = listen.trim();
    if let Some(path) = parse_socket_path(listen)? {
        return Ok(Attachment::NbdUnix(path));
    }
    let text = listen.strip_prefix("tcp://").or(listen.strip_prefix("tcp:")).unwrap_or(listen);
    parse_address(text, NBD_PORT).map(Attachment::NbdTcp).ok_or_else(|| {
        Failure::new(
            ErrorKind::Usage,
            format!(
                "cannot listen on {listen:?}. Give a port, HOST:PORT, or the path of a socket."
            ),
        )
    })
}

fn parse_vhost(listen: &str) -> Result<PathBuf> {
    parse_socket_path(listen.trim())?.ok_or_else(|| {
        Failure::worded(ErrorKind::Usage, |to| {
            format!("vhost-user needs a Unix socket. Give {} a path.", to.option("listen"))
        })
    })
}

/// Returns `None` if `listen` is not an absolute path.
fn parse_socket_path(listen: &str) -> Result<Option<PathBuf>> {
    match listen.strip_prefix("unix:").unwrap_or(listen) {
        path if !path.starts_with('/') => Ok(None),
        path if path.len() <= MAX_SOCKET_PATH => Ok(Some(path.into())),
        path => Err(Failure::new(
            ErrorKind::Usage,
            format!("{path} is too long for a socket. Use at most {MAX_SOCKET_PATH} bytes."),
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(
        frontend: Frontend,
        listen: &str,
        caller: &Caller,
    ) -> Result<FrontendChoice, ErrorKind> {
        let listen = (!listen.is_empty()).then(|| listen.into());
        let request = Attach { frontend, listen, ..Attach::default() };
        FrontendChoice::of(&request, caller).map_err(|failure| failure.kind)
    }

    #[test]
    fn only_an_administrator_chooses_a_path_or_a_low_port() {
        let user = Caller::User { uid: 1, gid: 1, groups: Vec::new() };
        for (frontend, listen) in
            [(Frontend::Auto, "unix:/s"), (Frontend::VhostUser, "/s"), (Frontend::Nbd, "80")]
        {
            assert!(choose(frontend, listen, &Caller::Administrator).is_ok());
            assert_eq!(choose(frontend, listen, &user), Err(ErrorKind::Forbidden));
        }
        assert_eq!(choose(Frontend::VhostUser, "1234", &user), Err(ErrorKind::Usage));
        assert_eq!(choose(Frontend::Loop, "1234", &user), Err(ErrorKind::Usage));
    }

    #[test]
    fn repeated_attach_accepts_whatever_its_request_leaves_open() {
        let now = Attachment::NbdTcp("127.0.0.1:4000".parse().unwrap());
        for (frontend, listen, is_met) in [
            (Frontend::Auto, "", true),
            (Frontend::Nbd, "", true),
            (Frontend::Nbd, "tcp://127.0.0.1:0", true),
            (Frontend::Nbd, "4000", true),
            (Frontend::Nbd, "4001", false),
            (Frontend::Nbd, "0.0.0.0:0", false),
            (Frontend::VhostUser, "", false),
        ] {
            let choice = choose(frontend, listen, &Caller::Administrator).unwrap();
            assert_eq!(choice.is_met_by(&now), is_met, "{frontend:?} {listen}");
        }
    }
}
