//! Which front end a disk has, and where it listens.

use std::net::SocketAddr;
use std::path::PathBuf;

use mica_api::ErrorKind;
use mica_api::types::{Frontend, Link};
use mica_engine::Disk;
use mica_format::Name;
use mica_linux::accounts::Owner;
use serde::{Deserialize, Serialize};

use crate::failure::{Failure, Result};

/// It is stored with the disk's state, so that a restarted daemon opens the same endpoint.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", tag = "kind", content = "at")]
pub enum Attachment {
    /// NBD, on a socket of the node's choice.
    #[default]
    Nbd,
    NbdUnix(PathBuf),
    NbdTcp(SocketAddr),
    /// Without a path, the node chooses the socket.
    VhostUser(Option<PathBuf>),
    Ublk,
    Loop,
    File {
        owner: Owner,
        link: Option<Link>,
    },
}

impl Attachment {
    /// This is stored instead with a disk that was taken from an evicted node, only to be released.
    pub const EVICTED: &str = r#"{"kind":"evicted"}"#;

    pub fn is_evicted(disk: &Disk) -> bool {
        disk.attachment() == Self::EVICTED
    }

    /// Reads the attachment that is stored in the disk's state.
    pub fn of(disk: &Disk) -> Result<Self> {
        Self::decode(disk.name(), &disk.attachment())
    }

    pub fn frontend(&self) -> Frontend {
        match self {
            Self::Nbd | Self::NbdUnix(_) | Self::NbdTcp(_) => Frontend::Nbd,
            Self::VhostUser(_) => Frontend::VhostUser,
            Self::Ublk => Frontend::Ublk,
            Self::Loop => Frontend::Loop,
            Self::File { .. } => Frontend::File,
        }
    }

    pub fn is_block_device(&self) -> bool {
        matches!(self, Self::Ublk | Self::Loop)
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
            Failure::new(ErrorKind::Failed, format!(
                "cannot read which front end disk \"{name}\" had: {cause}. A newer mica may have attached it. Its data is intact: upgrade mica, or detach the disk and attach it again."
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn encoding_is_that_of_release_1() {
        let file = Attachment::File { owner: Owner { uid: 1, gid: 2 }, link: None };
        for (attachment, stored) in [
            (Attachment::Nbd, r#"{"kind":"nbd"}"#),
            (Attachment::VhostUser(None), r#"{"kind":"vhost_user","at":null}"#),
            (file, r#"{"kind":"file","at":{"owner":[1,2],"link":null}}"#),
        ] {
            assert_eq!(attachment.encode(), stored);
            assert_eq!(Attachment::decode(&"d".parse().unwrap(), stored).unwrap(), attachment);
        }
    }
}
