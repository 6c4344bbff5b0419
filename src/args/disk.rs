//! The arguments of `mica disk`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Subcommand, ValueEnum};
use mica_api::Name;
use mica_api::types::{self, Filesystem};
use mica_node::units::{parse_size, parse_time};

use super::{DeleteArgs, ListArgs, WarmArgs};

#[derive(Subcommand)]
pub enum DiskCommand {
    /// List the disks in the store
    #[command(alias = "list")]
    Ls(ListArgs),
    /// Show a disk's size, owner, settings and labels
    Show { name: Name },
    /// Create a disk: empty, as a copy-on-write fork, or as a cache for a local device
    #[command(group(ArgGroup::new("required").args(SOURCES).multiple(true).required(true)))]
    Create {
        name: Name,
        #[command(flatten)]
        source: CreateArgs,
    },
    /// Make this node the disk's writer, and serve the disk as a device or a socket
    Attach(AttachArgs),
    /// Upload all unsaved writes, and release the disk for other nodes
    ///
    /// If the disk is moving to another node, this hands it over instead, and waits for no upload. If it
    /// is moving to this node, this calls the move off.
    Detach {
        name: Name,
        /// Delete the unsaved writes instead of uploading them
        #[arg(long)]
        discard: bool,
    },
    /// Attach a disk and mount it; a disk without any data is formatted first
    Mount(MountArgs),
    /// Unmount a disk, upload all unsaved writes, and release it for other nodes
    #[command(alias = "umount")]
    Unmount {
        #[arg(value_name = "NAME|DIR")]
        target: PathBuf,
    },
    /// Call off a disk's move to or from this node; the disk stays with its owner
    CancelMove {
        name: Name,
        /// Call it off even though the hand-over has begun, because the other node is gone
        #[arg(long)]
        force: bool,
    },
    /// Download a disk into this node's cache
    Warm(WarmArgs),
    /// Upload all unsaved writes, and keep the disk attached
    Sync { name: Name },
    /// Turn an ephemeral disk into an ordinary one, and upload its writes
    Persist { name: Name },
    /// Grow a disk, along with its block device and its mounted filesystem
    Resize {
        name: Name,
        /// The new size, such as 200G
        #[arg(long, value_parser = parse_size)]
        size: u64,
    },
    /// Change a disk's settings or labels
    ///
    /// An empty value restores the default. label.KEY=VALUE sets a label.
    ///
    /// Uploads: checkpoint-interval=TIME overrides the node's interval. max-unsaved=SIZE makes writes wait
    /// while that much data is unsaved. wait-when-behind=true makes writes wait while uploads are behind.
    ///
    /// History: retain=all:24h,hourly:N,daily:7,weekly:N says which old commits garbage collection keeps.
    /// protect=true forbids deleting the disk or rolling it back. expires=TIME, a time or a duration from
    /// now, lets garbage collection delete the disk once it is detached.
    ///
    /// Snapshots: snapshot-every=TIME takes one that often, and snapshot-keep=N keeps the newest N of those.
    ///
    /// Mirroring: mirror=true keeps a copy of the disk's unsaved writes on a peer.
    ///
    /// Space: quota=SIZE is the most that the disk may hold beyond its source. Past it, writes fail.
    ///
    /// Rate limits: iops=N and bandwidth=SIZE limit the requests and the bytes per second.
    ///
    /// Caching: mode=write-back|write-only|write-through|write-around|write-invalidate|pass-through;
    /// promotion=always|nhit, with nhit-threshold and nhit-trigger; seq-cutoff=always|full|never, with
    /// seq-cutoff-threshold.
    ///
    /// Cleaning a backing device: cleaning=alru|acp|nop, with alru-wake, alru-staleness, alru-lines,
    /// alru-idle, alru-dirty-ratio, alru-max-age, acp-wake and acp-lines.
    Set {
        name: Name,
        #[arg(required = true, value_name = "KEY=VALUE", value_parser = parse_pair)]
        pairs: Vec<(String, String)>,
    },
    /// Show cache statistics by IO class, for one attached disk or for the whole node
    Stats {
        name: Option<Name>,
        /// Reset the counters after showing them
        #[arg(long)]
        reset: bool,
        /// Print CSV, with a row for the total and one for each class
        #[arg(long, conflicts_with = "json")]
        csv: bool,
    },
    /// Delete a detached disk, or all with a label; a backing device keeps its data
    #[command(alias = "rm")]
    Delete(DeleteArgs),
    /// Restore a deleted disk that garbage collection has not yet removed
    Undelete { name: Name },
    /// Give a detached disk another name; its settings, labels and history go with it
    ///
    /// If this is interrupted, one of the two names has the disk. Run it again to finish it.
    #[command(alias = "mv")]
    Rename { old: Name, new: Name },
    /// List a disk's restore points, newest first
    History {
        name: Name,
        /// Include the restore points of deleted disks that had the same name
        #[arg(long)]
        all: bool,
    },
    /// Roll a disk back; its current state stays in its history
    Rollback {
        name: Name,
        /// A snapshot, a restore point from `disk history`, or an RFC 3339 time
        #[arg(long, value_name = "SNAP|POINT")]
        to: String,
        /// Roll it back while it is attached here, and keep its device or socket; its guest must be paused
        #[arg(long)]
        live: bool,
        /// Take the version that `mica snapshot warm --pin` has kept on this node, and ask the store nothing
        #[arg(long, requires = "live")]
        pinned: bool,
    },
    /// Save this node's copy of a fenced, failed or ephemeral disk as a new disk
    Rescue {
        name: Name,
        /// The name of the new disk
        #[arg(long = "as", value_name = "NEW")]
        new_name: Name,
    },
}

const SOURCES: [&str; 4] = ["size", "from_snapshot", "from_disk", "device"];

#[derive(clap::Args)]
#[command(group(ArgGroup::new("source").args(SOURCES).multiple(true)))]
pub struct CreateArgs {
    /// The size, up to 64T; only written data takes space. A fork can be larger than its source
    #[arg(long, value_parser = parse_size)]
    pub size: Option<u64>,
    /// Fork this snapshot
    #[arg(long, value_name = "SNAP", conflicts_with = "from_disk")]
    pub from_snapshot: Option<Name>,
    /// Fork this disk as it is now, or as it was at a restore point or a time
    #[arg(long, value_name = "DISK[@POINT]")]
    pub from_disk: Option<String>,
    /// Cache this block device or file; its data stays where it is
    #[arg(long, value_name = "PATH", conflicts_with_all = ["size", "from_snapshot", "from_disk"])]
    pub device: Option<PathBuf>,
    /// The cache mode: write-back, write-only, write-through, write-around, write-invalidate or pass-through
    /// [default: write-back, or write-through with --device]
    #[arg(long)]
    pub mode: Option<String>,
    /// Give the new disk this label; may be repeated
    #[arg(long = "label", value_name = "K=V", value_parser = parse_pair)]
    pub labels: Vec<(String, String)>,
    /// Give the fork its source's settings and labels; a snapshot has the settings that its disk had
    #[arg(long)]
    pub inherit: bool,
}

#[derive(clap::Args)]
#[command(group(ArgGroup::new("creation").args(SOURCES).args(["labels", "mode", "inherit"]).multiple(true).requires("create")))]
pub struct AttachArgs {
    pub name: Name,
    /// How to serve the disk
    #[arg(long, value_enum, default_value_t = Frontend::Auto, ignore_case = true)]
    pub frontend: Frontend,
    /// Where to listen: a socket path or, for NBD, a loopback port or HOST:PORT [default: a socket in --root]
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<String>,
    /// Serve the newest commit read-only, even while another node writes to the disk
    #[arg(long, conflicts_with_all = ["force", "failover"])]
    pub read_only: bool,
    #[command(flatten)]
    pub takeover: TakeoverArgs,
    /// Move the disk here from its owner: both nodes serve it, until a detach on the owner hands it over
    #[arg(long, conflicts_with_all = ["force", "failover", "read_only", "create", "expect_point"])]
    pub incoming: bool,
    /// Wait this long for another node to release the disk; with --failover or --force, take it over only after the wait
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub wait: Option<Duration>,
    /// Fail if the disk was written or taken over after this restore point
    #[arg(long, value_name = "POINT")]
    pub expect_point: Option<String>,
    /// The number of parallel downloads that prefetch a fork's boot profile and a disk's hot set; 0 turns prefetch off [default: 4]
    #[arg(long, value_name = "N")]
    pub prefetch: Option<u8>,
    /// Also create a device file at this path, for example in a jail; a detach removes it
    #[arg(long, value_name = "PATH")]
    pub mknod: Option<PathBuf>,
    /// The owner of that device file
    #[arg(long, value_name = "UID:GID", requires = "mknod")]
    pub owner: Option<String>,
    /// Create the disk if it does not exist
    #[arg(long, requires = "source")]
    pub create: bool,
    /// With --create, fail if the disk exists
    #[arg(long, requires = "create")]
    pub exclusive: bool,
    /// Keep the new disk on this node only: nothing is uploaded, and a detach deletes it
    #[arg(long, requires = "create", conflicts_with_all = ["read_only", "force", "failover", "expect_point"])]
    pub ephemeral: bool,
    /// Fork the version of the snapshot that `snapshot warm --pin` has pinned here, and ask the store nothing
    #[arg(long, requires_all = ["ephemeral", "from_snapshot"])]
    pub pinned: bool,
    /// If the backing device no longer matches the log, keep the device as it is and delete the log's writes
    #[arg(long, conflicts_with = "keep_log")]
    pub keep_device: bool,
    /// If the backing device no longer matches the log, apply the log's writes to the device anyway
    #[arg(long)]
    pub keep_log: bool,
    #[command(flatten)]
    pub source: CreateArgs,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Frontend {
    /// The first of ublk, loop and nbd that works here
    Auto,
    /// The block device /dev/mica/NAME; needs root and Linux 6.5
    Ublk,
    /// The block device /dev/mica/NAME, as a loop device on FUSE; needs root
    Loop,
    /// A socket for Network Block Device clients
    Nbd,
    /// A vhost-user-blk socket for a virtual machine monitor such as QEMU
    VhostUser,
    /// A regular file in /run/mica, served through FUSE; needs root
    File,
}

impl From<Frontend> for types::Frontend {
    fn from(frontend: Frontend) -> Self {
        match frontend {
            Frontend::Auto => Self::Auto,
            Frontend::Ublk => Self::Ublk,
            Frontend::Loop => Self::Loop,
            Frontend::Nbd => Self::Nbd,
            Frontend::VhostUser => Self::VhostUser,
            Frontend::File => Self::File,
        }
    }
}

#[derive(clap::Args)]
pub struct MountArgs {
    pub name: Name,
    /// The mount point: an empty directory, which is created if it is missing
    pub dir: PathBuf,
    /// The filesystem to create on a disk without any data [default: ext4]
    #[arg(long, value_name = "ext4|xfs|btrfs")]
    pub fs: Option<Filesystem>,
    /// The owner of the filesystem's top directory
    #[arg(long, value_name = "USER[:GROUP]")]
    pub owner: Option<String>,
    /// Mount options, such as noatime,commit=30; may be repeated [default: nosuid,nodev, and with --incoming the owner's]
    #[arg(short, long, value_name = "OPTION,...")]
    pub options: Vec<String>,
    /// Do not mount the disk again after a reboot
    #[arg(long)]
    pub no_persist: bool,
    /// Move the disk here from its owner, and mount it as soon as an unmount there hands it over
    #[arg(long, conflicts_with_all = ["force", "failover"])]
    pub incoming: bool,
    #[command(flatten)]
    pub takeover: TakeoverArgs,
}

#[derive(Clone, Copy, Default, clap::Args)]
pub struct TakeoverArgs {
    /// Take the disk over from its owner, but only if no flushed write is lost
    #[arg(long, conflicts_with = "force")]
    pub failover: bool,
    /// Take the disk over from a node that is gone; unless it is mirrored, the writes that were not uploaded are lost from the disk
    #[arg(long)]
    pub force: bool,
    /// With --force, go back to the last commit if the mirror's log cannot be had
    #[arg(long, requires = "force")]
    pub accept_loss: bool,
}

pub(super) fn parse_pair(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE")?;
    Ok((key.into(), value.into()))
}
