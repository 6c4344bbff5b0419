//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use crate::rootfs::RootfsCommand;
use clap::{ArgGroup, Parser, Subcommand, ValueEnum};
use mica_node::api::types;
use mica_node::config::{Limits, parse_log_limit};
use mica_node::settings::parse_interval;
use mica_node::units::{parse_size, parse_time};
use mica_node::{Filesystem, Name};

/// Disks that follow VMs and containers: stored in S3, served from a local SSD.
#[derive(Parser)]
#[command(
    name = "mica",
    version,
    after_help = "Exit codes: 0 done, 1 failed, 2 usage, 3 not found, 4 held, in use or already there."
)]
pub struct Args {
    #[command(flatten)]
    pub global: Global,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// The node's folder [default: /var/lib/mica for root, else under $XDG_STATE_HOME]
    #[arg(long, global = true, env = "MICA_ROOT", value_name = "DIR")]
    pub root: Option<std::ffi::OsString>,
    /// s3://bucket/prefix, gs://, az:// or file:///dir [default: the root's last store]
    #[arg(long, global = true, env = "MICA_STORE", value_name = "URL", hide_env_values = true)]
    pub store: Option<String>,
    /// A TOML file of settings [default: config.toml in the root, or the service's in /etc/mica]
    #[arg(long, global = true, env = "MICA_CONFIG", value_name = "FILE")]
    pub config: Option<std::ffi::OsString>,
    /// The key of an encrypted store; given to `store init`, it encrypts the store
    #[arg(long, global = true, env = "MICA_KEY_FILE", value_name = "FILE")]
    pub key_file: Option<std::ffi::OsString>,
    /// Print one JSON value
    #[arg(long, global = true)]
    pub json: bool,
    /// Do not ask before anything destructive
    #[arg(short, long, global = true)]
    pub yes: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Show this node and its attached disks
    Status,
    /// Create, attach and change disks
    #[command(subcommand)]
    Disk(DiskCommand),
    /// Take, import and export snapshots
    #[command(subcommand)]
    Snapshot(SnapshotCommand),
    /// Give each VM a private root filesystem, at the least cost
    #[command(subcommand)]
    Rootfs(RootfsCommand),
    /// Set up the store, and see what it holds
    #[command(subcommand)]
    Store(StoreCommand),
    /// Manage the key files of an encrypted store
    #[command(subcommand)]
    Key(KeyCommand),
    /// Compact disks and delete what nothing needs; safe beside everything else
    Gc {
        /// Keep objects younger than this [default: 24h]
        #[arg(long, value_name = "TIME", value_parser = parse_time)]
        grace: Option<Duration>,
        /// Keep old commits for this long, unless their disk has a `retain` [default: all:24h,daily:7]
        #[arg(long, value_name = "TIME", value_parser = parse_time)]
        keep: Option<Duration>,
        /// Only say what would be deleted
        #[arg(long)]
        dry_run: bool,
        /// Replace the run of a node that is gone
        #[arg(long)]
        force: bool,
    },
    /// Check disks and snapshots in the store, and name what is hurt
    Verify {
        name: Option<Name>,
        /// Download and check every frame, too
        #[arg(long)]
        data: bool,
    },
    /// Check the kernel, the root and the store, with a remedy for each fault
    Doctor,
    /// Look at or empty the node's cache
    #[command(subcommand)]
    Cache(CacheCommand),
    /// Install, start and stop the daemon
    #[command(subcommand)]
    Service(ServiceCommand),
    /// Run the daemon in the foreground
    Daemon(DaemonArgs),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder
    #[command(hide = true)]
    Manual { dir: PathBuf },
    /// Hold a daemon's descriptors
    #[command(hide = true)]
    Keeper { node: String, inode: u64 },
    /// Work on a daemon's devices
    #[command(hide = true)]
    Helper { parent: i32, job: String },
}

#[derive(clap::Args)]
pub struct DaemonArgs {
    #[command(flatten)]
    pub limits: LimitArgs,
    /// Leave the terminal's session
    #[arg(long, hide = true)]
    pub background: bool,
    /// Replace the daemon that is on standard input
    #[arg(long, hide = true)]
    pub succeed: bool,
    /// Serve only if the successor with this process id fails
    #[arg(long, hide = true)]
    pub stand_by: Option<u32>,
}

#[derive(clap::Args)]
pub struct LimitArgs {
    /// The most that the cache holds [default: a tenth of its filesystem, up to 100G]
    #[arg(long, env = "MICA_CACHE_SIZE", value_name = "SIZE", value_parser = parse_size)]
    cache_size: Option<u64>,
    /// Where the cache is [default: cache in the root]
    #[arg(long, env = "MICA_CACHE_DIR", value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// What the cache gives room in: 4K, 8K, 16K, 32K or 64K. A change empties it [default: 64K]
    #[arg(long, env = "MICA_CACHE_LINE", value_name = "SIZE", value_parser = mica_node::config::parse_cache_line)]
    cache_line: Option<u64>,
    /// The most that all logs hold [default: a tenth of the root's filesystem, up to 16G]
    #[arg(long, env = "MICA_LOG_LIMIT", value_name = "SIZE", value_parser = parse_log_limit)]
    log_limit: Option<u64>,
    /// How long a write may wait for its upload to begin [default: 60s]
    #[arg(long, env = "MICA_CHECKPOINT_INTERVAL", value_name = "TIME", value_parser = parse_interval)]
    checkpoint_interval: Option<Duration>,
}

impl From<LimitArgs> for Limits {
    fn from(
        LimitArgs { cache_size, cache_dir, cache_line, log_limit, checkpoint_interval }: LimitArgs,
    ) -> Self {
        let cache_dir = cache_dir.map(|dir| std::path::absolute(&dir).unwrap_or(dir));
        Self { cache_size, cache_dir, cache_line, log_limit, checkpoint_interval }
    }
}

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
    /// forbids deleting the disk or rolling it back. label.KEY=VALUE sets a label. An empty value restores the default.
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
    /// For NBD: a socket's path, a loopback port, or HOST:PORT [default: a socket in the root]
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<String>,
    /// Serve the newest commit beside the writer, and refuse writes
    #[arg(long)]
    pub read_only: bool,
    /// Take the disk from a node that is gone; what that node had not uploaded is left behind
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
    /// Create the disk unless it exists
    #[arg(long, requires = "source")]
    pub create: bool,
    /// Keep the new disk on this node only: nothing is uploaded, and a detach deletes it
    #[arg(long, requires = "create", conflicts_with_all = ["read_only", "force", "expect_point"])]
    pub ephemeral: bool,
    /// If someone else wrote to the disk's device: drop the writes that the log had for it
    #[arg(long, conflicts_with = "keep_log")]
    pub keep_device: bool,
    /// If someone else wrote to the disk's device: write the log over it all the same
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

#[derive(Subcommand)]
pub enum SnapshotCommand {
    /// List the store's snapshots
    #[command(alias = "list")]
    Ls,
    /// Keep a disk as it is now, without copying
    Create {
        disk: Name,
        #[arg(value_name = "SNAP")]
        name: Name,
        /// Take what the store has, even if another node holds the disk
        #[arg(long)]
        last_commit: bool,
    },
    /// Delete a snapshot; its forks are not affected
    #[command(alias = "rm")]
    Delete {
        #[arg(value_name = "SNAP")]
        name: Name,
    },
    /// Upload a raw or qcow2 image, or make a bootable ext4 of a folder, a tar file or an OCI image
    Import(ImportArgs),
    /// Download a snapshot into this node's cache
    Warm(WarmArgs),
    /// Download a snapshot as a sparse raw image
    Export {
        #[arg(value_name = "SNAP")]
        name: Name,
        file: PathBuf,
    },
}

#[derive(clap::Args)]
pub struct ImportArgs {
    /// A file, a block device, a folder, - for standard input, or an image like HOST/NAME:TAG
    ///
    /// The format is told by the content. For one of several images in an OCI layout or archive,
    /// write PATH:TAG.
    pub source: PathBuf,
    #[arg(value_name = "SNAP")]
    pub name: Name,
    /// Upload only what differs from this snapshot
    #[arg(long, value_name = "SNAP")]
    pub base: Option<Name>,
    /// The disk's size [default: the image's; for a new filesystem, twice its files or more]
    #[arg(long, value_parser = parse_size)]
    pub size: Option<u64>,
    /// Which of an OCI index's images to take [default: this machine's]
    #[arg(long, value_name = "OS/ARCH")]
    pub platform: Option<String>,
    /// Take a file's bytes as they are, whatever format they look like
    #[arg(long)]
    pub raw: bool,
}

#[derive(clap::Args)]
pub struct WarmArgs {
    pub name: Name,
    /// Only what a boot reads
    #[arg(long)]
    pub profile: bool,
    /// Keep it in the cache until `cache unpin`
    #[arg(long)]
    pub pin: bool,
}

#[derive(Subcommand)]
pub enum StoreCommand {
    /// Create the store at --store, and make it this root's
    Init,
    /// Count the store's objects and bytes
    Usage,
}

#[derive(Subcommand)]
pub enum KeyCommand {
    /// List the keys that open the store
    #[command(alias = "list")]
    Ls,
    /// Let another key file open the store; no data is rewritten
    Add { file: PathBuf },
    /// Stop a key from opening the store
    #[command(alias = "rm")]
    Remove { id: String },
}

#[derive(Subcommand)]
pub enum CacheCommand {
    /// Show how full the cache is, and what is pinned
    Status,
    /// Drop all that is not pinned; unsaved writes are not in the cache
    Prune,
    /// List the IO classes, or replace them
    Classes {
        /// Lines of ID,RULE,PRIORITY,SHARE, as in Open CAS's CSV
        #[arg(long, value_name = "FILE")]
        load: Option<PathBuf>,
        /// Leave only class 0
        #[arg(long, conflicts_with = "load")]
        clear: bool,
    },
    /// Let a disk or a snapshot be evicted again
    Unpin {
        /// A name, or disk:NAME or snapshot:NAME
        name: String,
    },
}

#[derive(Subcommand)]
pub enum ServiceCommand {
    /// Test the store, and install or upgrade the system service
    Setup(LimitArgs),
    /// Start the daemon unless it runs
    Start(LimitArgs),
    /// Stop the daemon
    Stop {
        /// Stop although disks are attached; their logs are kept, and devices in use pause
        #[arg(long)]
        force: bool,
    },
    /// Replace the daemon with this version of mica; guests only notice a pause
    Restart(LimitArgs),
    /// Exit with 0 only while a daemon runs
    Status,
    /// Show the daemon's log
    Logs {
        /// Go on as it grows
        #[arg(short, long)]
        follow: bool,
        #[arg(short = 'n', long, value_name = "N", default_value_t = 200)]
        lines: u32,
    },
    /// Remove the system service; the config and the root stay
    Uninstall,
    /// Start a mount unit
    #[command(hide = true)]
    Mount { name: Name },
    /// Stop a mount unit
    #[command(hide = true)]
    Unmount { name: Name },
}

fn parse_pair(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE")?;
    Ok((key.into(), value.into()))
}
