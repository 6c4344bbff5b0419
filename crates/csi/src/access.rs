//! What a volume capability asks for, and whether mica can provide it.

use mica_api::types::Filesystem;
use tonic::Status;

use crate::Result;
use crate::parameters::parse_filesystem;
use crate::spec::{Mode, MountVolume, VolumeCapability};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// One workload writes.
    OneWorkload,
    /// Any workloads on one node write.
    OneNode,
    /// Any nodes read, and none writes.
    Readers,
    /// Two nodes write while a VM migrates from one to the other.
    Migration,
}

#[derive(Debug)]
pub struct Access {
    pub sharing: Sharing,
    /// It is `None` for a raw block volume.
    pub mount: Option<MountAccess>,
}

#[derive(Debug)]
pub struct MountAccess {
    pub filesystem: Option<Filesystem>,
    /// The daemon checks these.
    pub options: Vec<String>,
    /// Whether the options have `ro`.
    pub is_read_only: bool,
    /// The group that is to have the use of all files.
    pub group: Option<u32>,
}

impl Access {
    pub fn parse(capability: Option<&VolumeCapability>) -> Result<Self> {
        let invalid = |message: &str| Err(Status::invalid_argument(message));
        let Some(capability) = capability else { return invalid("volume_capability is missing.") };
        let mount = match (&capability.block, &capability.mount) {
            (Some(_), None) => None,
            (None, Some(mount)) => Some(MountAccess::parse(mount)?),
            _ => return invalid("a volume capability needs exactly one of block and mount."),
        };
        let sharing = match capability.access_mode.as_ref().map_or(Mode::Unknown, |it| it.mode()) {
            Mode::SingleNodeSingleWriter => Sharing::OneWorkload,
            Mode::SingleNodeWriter | Mode::SingleNodeMultiWriter => Sharing::OneNode,
            Mode::SingleNodeReaderOnly | Mode::MultiNodeReaderOnly => Sharing::Readers,
            Mode::MultiNodeMultiWriter if mount.is_none() => Sharing::Migration,
            Mode::MultiNodeMultiWriter => {
                return invalid(
                    "a filesystem that two nodes write would be corrupted. Choose an access mode for a single node, or a raw block volume.",
                );
            }
            Mode::MultiNodeSingleWriter => {
                return invalid(
                    "mica has no access mode MULTI_NODE_SINGLE_WRITER, because a reader on another node would not see the writes. Give the readers a clone.",
                );
            }
            Mode::Unknown => return invalid("a volume capability needs a known access mode."),
        };
        Ok(Self { sharing, mount })
    }

    pub fn parse_all(capabilities: &[VolumeCapability]) -> Result<Vec<Self>> {
        capabilities.iter().map(|it| Self::parse(Some(it))).collect()
    }

    pub fn filesystem(&self) -> Option<Filesystem> {
        self.mount.as_ref()?.filesystem
    }
}

impl MountAccess {
    fn parse(mount: &MountVolume) -> Result<Self> {
        let mut flags = mount.mount_flags.iter().flat_map(|it| it.split(',')).map(str::trim);
        let mode = flags.rfind(|it| ["ro", "rw"].iter().any(|mode| it.eq_ignore_ascii_case(mode)));
        let group = match mount.volume_mount_group.as_str() {
            "" => None,
            text => Some(text.parse().ok().filter(|&id| id != u32::MAX).ok_or_else(|| {
                Status::invalid_argument(format!("the mount group {text:?} is not a group id."))
            })?),
        };
        Ok(Self {
            filesystem: parse_filesystem(&mount.fs_type)?,
            options: mount.mount_flags.clone(),
            is_read_only: mode.is_some_and(|it| it.eq_ignore_ascii_case("ro")),
            group,
        })
    }
}
