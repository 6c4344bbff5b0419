//! The command line.

mod copy;
mod disk;
mod group;
mod names;
mod node;
mod rootfs;
mod snapshot;

use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, Subcommand};
pub use copy::*;
pub use disk::*;
pub use group::*;
use mica_api::Name;
use mica_node::settings::parse_interval;
use mica_node::units::parse_time;
pub use names::*;
pub use node::*;
pub use rootfs::*;
pub use snapshot::*;

/// Disks for VMs and containers, stored in S3 and served from a local SSD.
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
    /// The node's state directory [default: /var/lib/mica for the root user, otherwise under $XDG_STATE_HOME]
    #[arg(long, global = true, env = "MICA_ROOT", value_name = "DIR")]
    pub root: Option<std::ffi::OsString>,
    /// Where disks are stored: s3://bucket/prefix, gs://, az:// or file:///dir [default: the node's last store]
    #[arg(long, global = true, env = "MICA_STORE", value_name = "URL", hide_env_values = true)]
    pub store: Option<String>,
    /// The config file, in TOML [default: config.toml in --root, or the service's in /etc/mica]
    #[arg(long, global = true, env = "MICA_CONFIG", value_name = "FILE")]
    pub config: Option<std::ffi::OsString>,
    /// The key file of an encrypted store; with `store init`, it turns encryption on
    #[arg(long, global = true, env = "MICA_KEY_FILE", value_name = "FILE")]
    pub key_file: Option<std::ffi::OsString>,
    /// Print the result as one JSON value
    #[arg(long, global = true)]
    pub json: bool,
    /// Do not ask for confirmation before a destructive action
    #[arg(short, long, global = true)]
    pub yes: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Show this node and its attached disks
    Status {
        /// Health check: exit with 1 if a disk is behind, fenced, failed or without its mirror, or is attached with no daemon running
        #[arg(long)]
        check: bool,
        /// Also fail the check if a write has been unsaved for longer than this
        #[arg(long, value_name = "TIME", value_parser = parse_time, requires = "check")]
        max_lag: Option<Duration>,
    },
    /// Show live I/O statistics for the attached disks
    Top {
        /// The time between updates
        #[arg(long, value_name = "TIME", value_parser = parse_interval, default_value = "1s")]
        interval: Duration,
        /// Exit after this many updates [default: until you press q on a terminal, otherwise 1]
        #[arg(short = 'n', long, value_name = "N", conflicts_with = "json", value_parser = clap::value_parser!(u64).range(1..))]
        count: Option<u64>,
    },
    /// Show who has asked this node for which change, and how that ended
    Audit {
        /// Show only the requests that name this disk or snapshot
        name: Option<Name>,
        /// Show the newest N requests [default: 100]
        #[arg(short = 'n', long, value_name = "N")]
        limit: Option<u16>,
    },
    /// List the store's nodes, or drain this one
    #[command(subcommand)]
    Node(NodeCommand),
    /// Create, attach and change disks
    #[command(subcommand)]
    Disk(DiskCommand),
    /// Take, import and export snapshots
    #[command(subcommand)]
    Snapshot(SnapshotCommand),
    /// Keep several disks at one instant, in a consistency group
    #[command(subcommand)]
    Group(GroupCommand),
    /// Give each VM a private copy of a root filesystem image
    #[command(subcommand)]
    Rootfs(RootfsCommand),
    /// Create or copy the store, or show its size and cost
    #[command(subcommand)]
    Store(StoreCommand),
    /// Manage the key files of an encrypted store
    #[command(subcommand)]
    Key(KeyCommand),
    /// Collect garbage: compact disks and delete unused objects; safe while disks are in use
    Gc {
        /// Keep objects younger than this [default: 24h]
        #[arg(long, value_name = "TIME", value_parser = parse_time)]
        grace: Option<Duration>,
        /// Keep old commits for this long, unless their disk sets `retain` [default: all:24h,daily:7]
        #[arg(long, value_name = "TIME", value_parser = parse_time)]
        keep: Option<Duration>,
        /// Report what would be deleted, and change nothing
        #[arg(long)]
        dry_run: bool,
        /// Take over the unfinished run of a node that is gone, and delete damaged old commits
        #[arg(long)]
        force: bool,
        /// Do nothing, and exit with 0, if this node's credentials may not delete objects
        #[arg(long)]
        if_permitted: bool,
    },
    /// Check disks and snapshots in the store, and report any damage
    Verify {
        name: Option<Name>,
        /// Also download all data and verify its checksums
        #[arg(long)]
        data: bool,
    },
    /// Check the kernel, the state directory, the store and the peers, and suggest a fix for each problem
    Doctor,
    /// Inspect and manage the node's cache
    #[command(subcommand)]
    Cache(CacheCommand),
    /// Install, start and stop the daemon
    #[command(subcommand)]
    Service(ServiceCommand),
    /// Run the daemon in the foreground
    Daemon(DaemonArgs),
    /// Serve Kubernetes or Nomad as a CSI driver, over this node's daemon
    Csi {
        /// The socket to listen on
        #[arg(long, env = "CSI_ENDPOINT", value_name = "unix:///PATH")]
        endpoint: mica_csi::Endpoint,
        /// Wait for a daemon, and never start one; use this in a container, whose end would kill it
        #[arg(long)]
        no_start: bool,
    },
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a directory
    #[command(hide = true)]
    Manual { dir: PathBuf },
    /// Keep a daemon's file descriptors open while it restarts
    #[command(hide = true)]
    Keeper { node: String, inode: u64 },
    /// Open, mount or freeze a device on behalf of a daemon
    #[command(hide = true)]
    Helper { parent: i32, job: String },
}
