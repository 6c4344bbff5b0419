//! `disk`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Subcommand, ValueEnum};
use mica_node::api::types;
use mica_node::units::{parse_size, parse_time};
use mica_node::{Filesystem, Name};

use super::WarmArgs;

#[derive(Subcommand)]
pub enum DiskCommand {
    /// List the store's disks
    #[command(alias = "list")]
    Ls {
        /// Only names that start with this
        #[arg(long, default_value = "", hide_default_value = true)]
        prefix: String,
        /// Only disks with this label
        #[arg(long = "label", value_name = "K=V", value_parser = parse_pair)]
        labels: Vec<(String, String)>,
    },
    /// Describe a disk
    Show { name: Name },
    /// Create an empty disk, fork one without copying, or cache a local device
    #[command(group(ArgGroup::new("required").args(SOURCES).required(true)))]
    Create {
        name: Name,
        #[command(flatten)]
        source: CreateArgs,
    },
    /// Make this node the disk's writer, and offer it to a guest
    Attach(AttachArgs),
    /// Upload everything and let go of the disk
    Detach {
        name: Name,
        /// Drop the writes that the store lacks, instead of uploading them
        #[arg(long)]
        discard: bool,
    },
    /// Attach a disk and mount its filesystem; a disk that was never written gets one
    Mount(MountArgs),
    /// Unmount a disk, upload everything and let go of it
    #[command(alias = "umount")]
    Unmount {
        #[arg(value_name = "NAME|DIR")]
        target: PathBuf,
    },
    /// Download a disk into this node's cache
    Warm(WarmArgs),
    /// Upload everything and stay attached
    Sync { name: Name },
    /// Make an ephemeral disk an ordinary one, and upload everything
    Persist { name: Name },
    /// Grow a disk, with its device and its mounted filesystem
    Resize {
        name: Name,
        #[arg(long, value_parser = parse_size)]
        size: u64,
    },
    /// Change a disk's settings or labels
    ///
    /// checkpoint-interval=TIME replaces the node's interval. max-unsaved=SIZE makes writes wait
    /// while that much is unsaved. wait-when-behind=true makes them wait while the disk is behind.
    /// retain=all:24h,hourly:N,daily:7,weekly:N says which old commits GC keeps. protect=true
    /// forbids deleting the disk or rolling it back. iops=N and bandwidth=SIZE limit it to so much a second.
    /// label.KEY=VALUE sets a label. An empty value restores the default.
    ///
    /// For the cache: mode=write-back|write-only|write-through|write-around|write-invalidate|pass-through;
    /// promotion=always|nhit, with nhit-threshold and nhit-trigger; seq-cutoff=always|full|never, with
    /// seq-cutoff-threshold. For a device: cleaning=alru|acp|nop, with alru-wake, alru-staleness,
    /// alru-lines, alru-idle, alru-dirty-ratio, alru-max-age, acp-wake and acp-lines.
    Set {
        name: Name,
        #[arg(required = true, value_name = "KEY=VALUE", value_parser = parse_pair)]
        pairs: Vec<(String, String)>,
    },
    /// Show what the cache has done for an attached disk, or for all, by IO class
    Stats {
        name: Option<Name>,
        /// Set the counts back to 0 afterwards
        #[arg(long)]
        reset: bool,
        /// Print CSV, with a row for the total and one for each class
        #[arg(long, conflicts_with = "json")]
        csv: bool,
    },
    /// Delete a disk that is not attached; a device keeps its data
    #[command(alias = "rm")]
    Delete { name: Name },
    /// Bring a deleted disk back, until GC has collected it
    Undelete { name: Name },
    /// List a disk's restore points, newest first
    History {
        name: Name,
        /// Also those of deleted disks that had the name
        #[arg(long)]
        all: bool,
    },
    /// Set a detached disk back; its present state stays in its history
    Rollback {
        name: Name,
        /// A snapshot, a point from `disk history`, or an RFC 3339 time
        #[arg(long, value_name = "SNAP|POINT")]
        to: String,
    },
    /// Make a new disk of what a fenced, failed or ephemeral disk holds on this node
    Rescue {
        name: Name,
        #[arg(long = "as", value_name = "NEW")]
        new_name: Name,
    },
}

const SOURCES: [&str; 4] = ["size", "from_snapshot", "from_disk", "device"];

#[derive(clap::Args)]
#[command(group(ArgGroup::new("source").args(SOURCES)))]
pub struct CreateArgs {
    /// Start empty, up to 64T; only what is written takes space
    #[arg(long, value_parser = parse_size)]
    pub size: Option<u64>,
    /// Start as this snapshot
    #[arg(long, value_name = "SNAP")]
    pub from_snapshot: Option<Name>,
    /// Start as this disk is now, or as it was at a point or time
    #[arg(long, value_name = "DISK[@POINT]")]
    pub from_disk: Option<String>,
    /// Cache this block device or file, with its data in place
    #[arg(long, value_name = "PATH")]
    pub device: Option<PathBuf>,
    /// write-back, write-only, write-through, write-around, write-invalidate or pass-through
    /// [default: write-back, and write-through on a device]
    #[arg(long)]
    pub mode: Option<String>,
    #[arg(long = "label", value_name = "K=V", value_parser = parse_pair)]
    pub labels: Vec<(String, String)>,
}

#[derive(clap::Args)]
#[command(group(ArgGroup::new("creation").args(SOURCES).args(["labels", "mode"]).multiple(true).requires("create")))]
pub struct AttachArgs {
    pub name: Name,
    /// How the guest reaches the disk
    #[arg(long, value_enum, default_value_t = Frontend::Auto, ignore_case = true)]
    pub frontend: Frontend,
    /// A socket's path; for NBD also a loopback port, or HOST:PORT [default: a socket in the root]
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<String>,
    /// Serve the newest commit beside the writer, and refuse writes
    #[arg(long)]
    pub read_only: bool,
    /// Take the disk from a node that is gone; the writes that it had not uploaded are lost from the disk
    #[arg(long, conflicts_with = "read_only")]
    pub force: bool,
    /// Wait this long for another node to let go; with --force, take the disk only after that
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub wait: Option<Duration>,
    /// Refuse a disk that was written or taken over after this point
    #[arg(long, value_name = "POINT")]
    pub expect_point: Option<String>,
    /// How many downloads at once bring a fork's boot profile; 0 turns that off [default: 4]
    #[arg(long, value_name = "N")]
    pub prefetch: Option<u8>,
    /// Make another node for the block device there, as in a jail; a detach removes it
    #[arg(long, value_name = "PATH")]
    pub mknod: Option<PathBuf>,
    /// Who gets that node
    #[arg(long, value_name = "UID:GID", requires = "mknod")]
    pub owner: Option<String>,
    /// Create the disk unless it exists
    #[arg(long, requires = "source")]
    pub create: bool,
    /// Keep the new disk on this node only: nothing is uploaded, and a detach deletes it
    #[arg(long, requires = "create", conflicts_with_all = ["read_only", "force", "expect_point"])]
    pub ephemeral: bool,
    /// If the disk's device and its log no longer fit together: drop the log's writes
    #[arg(long, conflicts_with = "keep_log")]
    pub keep_device: bool,
    /// If they no longer fit together: write what the log has over the device
    #[arg(long)]
    pub keep_log: bool,
    #[command(flatten)]
    pub source: CreateArgs,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Frontend {
    /// The first of ublk, loop and nbd that works here
    Auto,
    /// /dev/mica/NAME; needs root and Linux 6.5
    Ublk,
    /// /dev/mica/NAME through FUSE; needs root
    Loop,
    /// A socket
    Nbd,
    /// A socket on which a VMM finds a virtio block device
    VhostUser,
    /// A regular file in /run/mica through FUSE; needs root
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
    /// An empty folder; it is created if it is missing
    pub dir: PathBuf,
    /// The filesystem that a new disk gets [default: ext4]
    #[arg(long, value_name = "ext4|xfs|btrfs")]
    pub fs: Option<Filesystem>,
    /// Who gets the filesystem's top folder
    #[arg(long, value_name = "USER[:GROUP]")]
    pub owner: Option<String>,
    /// Do not bring the mount back after a reboot
    #[arg(long)]
    pub no_persist: bool,
}

fn parse_pair(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE")?;
    Ok((key.into(), value.into()))
}
