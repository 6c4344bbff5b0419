//! The commands for a node as a whole: its daemon, its store and its cache.

use std::path::PathBuf;
use std::time::Duration;

use clap::Subcommand;
use mica_api::Name;
use mica_api::types::{PeerSettings, WithPeers};
use mica_node::bill::parse_price;
use mica_node::config::{
    Limits, parse_log_limit, parse_peer_address, parse_peer_listen, parse_zone,
};
use mica_node::settings::{parse_interval, parse_quota};
use mica_node::units::{parse_size, parse_time};

#[derive(clap::Args)]
pub struct DaemonArgs {
    #[command(flatten)]
    pub limits: LimitArgs,
    /// Detach from the terminal's session
    #[arg(long, hide = true)]
    pub background: bool,
    /// Take over from the daemon that is connected to standard input
    #[arg(long, hide = true)]
    pub succeed: bool,
    /// Serve only if the successor with this process id fails
    #[arg(long, hide = true)]
    pub stand_by: Option<u32>,
}

#[derive(clap::Args)]
pub struct LimitArgs {
    /// The maximum size of the cache [default: a tenth of its filesystem, up to 2T]
    #[arg(long, env = "MICA_CACHE_SIZE", value_name = "SIZE", value_parser = parse_size)]
    cache_size: Option<u64>,
    /// The cache directory [default: cache in --root]
    #[arg(long, env = "MICA_CACHE_DIR", value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// The cache line size: 4K, 8K, 16K, 32K or 64K. Changing it empties the cache [default: 64K]
    #[arg(long, env = "MICA_CACHE_LINE", value_name = "SIZE", value_parser = mica_node::config::parse_cache_line)]
    cache_line: Option<u64>,
    /// The maximum total size of the write-ahead logs [default: a tenth of their filesystem, up to 16G]
    #[arg(long, env = "MICA_LOG_LIMIT", value_name = "SIZE", value_parser = parse_log_limit)]
    log_limit: Option<u64>,
    /// The quota of every ephemeral disk that has none of its own; past it, writes fail [default: none]
    #[arg(long, env = "MICA_EPHEMERAL_QUOTA", value_name = "SIZE", value_parser = parse_quota)]
    ephemeral_quota: Option<u64>,
    /// The longest time between a write and the start of its upload [default: 60s]
    #[arg(long, env = "MICA_CHECKPOINT_INTERVAL", value_name = "TIME", value_parser = parse_interval)]
    checkpoint_interval: Option<Duration>,
    /// Serve /metrics for Prometheus on a loopback port, or on HOST:PORT
    #[arg(long, env = "MICA_METRICS", value_name = "ADDR", value_parser = mica_node::config::parse_metrics)]
    metrics: Option<std::net::SocketAddr>,
    /// Accept connections from the store's other nodes here, which mirrors need [default: open no port]
    #[arg(long, env = "MICA_PEER_LISTEN", value_name = "HOST:PORT", value_parser = parse_peer_listen)]
    peer_listen: Option<std::net::SocketAddr>,
    /// The address that other nodes connect to [default: that of --peer-listen, with the host name for 0.0.0.0]
    #[arg(long, env = "MICA_PEER_ADDRESS", value_name = "HOST:PORT", value_parser = parse_peer_address)]
    peer_address: Option<String>,
    /// The node's rack or availability zone. A mirror goes to another zone if there is one
    #[arg(long, env = "MICA_ZONE", value_name = "NAME", value_parser = parse_zone)]
    zone: Option<String>,
}

/// The daemon's settings, as far as flags and the environment give them.
pub type Flags = WithPeers<Limits>;

impl From<LimitArgs> for Flags {
    fn from(args: LimitArgs) -> Self {
        let LimitArgs { cache_size, cache_line, log_limit, checkpoint_interval, metrics, .. } =
            args;
        let cache_dir = args.cache_dir.map(|dir| std::path::absolute(&dir).unwrap_or(dir));
        Self {
            base: Limits {
                cache_size,
                cache_dir,
                cache_line,
                log_limit,
                checkpoint_interval,
                metrics,
            },
            ephemeral_quota: args.ephemeral_quota,
            peers: PeerSettings {
                listen: args.peer_listen,
                address: args.peer_address,
                zone: args.zone,
            },
        }
    }
}

#[derive(Subcommand)]
pub enum StoreCommand {
    /// Create the store at --store, and make it this node's store
    Init,
    /// Copy disks and snapshots to another store, which is created if there is none
    ///
    /// It copies only what has changed, and resumes a copy that was interrupted. It never overwrites a disk that was used in the destination.
    Copy(super::CopyArgs),
    /// Count the store's objects and bytes, and estimate the monthly bill
    ///
    /// A price that you leave out comes from the config file, or else is that of S3 Standard in US dollars.
    Usage {
        /// Instead, show the exclusive and shared bytes of each disk and snapshot, or of each value of a label
        #[arg(long, value_name = "disk|label:KEY", conflicts_with_all = ["storage_per_gb_month", "per_1000_puts", "per_1000_gets", "download_per_gb"])]
        by: Option<String>,
        /// The price of storing one GB for a month
        #[arg(long, value_name = "PRICE", value_parser = parse_price)]
        storage_per_gb_month: Option<f64>,
        /// The price of 1,000 PUT or LIST requests
        #[arg(long, value_name = "PRICE", value_parser = parse_price)]
        per_1000_puts: Option<f64>,
        /// The price of 1,000 GET or HEAD requests
        #[arg(long, value_name = "PRICE", value_parser = parse_price)]
        per_1000_gets: Option<f64>,
        /// The price of downloading one GB
        #[arg(long, value_name = "PRICE", value_parser = parse_price)]
        download_per_gb: Option<f64>,
    },
}

#[derive(Subcommand)]
pub enum NodeCommand {
    /// List the nodes that have a peer address or hold a disk, and ask each whether it is up
    #[command(alias = "list")]
    Ls,
    /// Remove the registration of a node that is gone, so that its key is no longer accepted
    Forget {
        /// The node's id or host name
        node: String,
    },
    /// Unmount and detach every disk, and move every mirror elsewhere; -y also deletes ephemeral disks
    Drain {
        /// Retry until this much time has passed [default: try each disk once]
        #[arg(long, value_name = "TIME", value_parser = parse_time)]
        deadline: Option<Duration>,
    },
    /// Let a drained node be a mirror again; attaching a disk does so too
    Undrain,
}

#[derive(Subcommand)]
pub enum KeyCommand {
    /// List the keys that open the store
    #[command(alias = "list")]
    Ls,
    /// Add a key file that opens the store; no data is rewritten
    Add { file: PathBuf },
    /// Remove a key, so that it no longer opens the store
    #[command(alias = "rm")]
    Remove { id: String },
}

#[derive(Subcommand)]
pub enum CacheCommand {
    /// Show how full the cache is, and what is pinned
    Status,
    /// Evict everything that is not pinned; unsaved writes are in the log, and are not affected
    Prune,
    /// List the IO classes, or replace them
    Classes {
        /// Replace the classes with those in this file: lines of ID,RULE,PRIORITY,SHARE, as in Open CAS's CSV
        #[arg(long, value_name = "FILE")]
        load: Option<PathBuf>,
        /// Remove every class except class 0
        #[arg(long, conflicts_with = "load")]
        clear: bool,
    },
    /// Allow a pinned disk or snapshot to be evicted again
    Unpin {
        /// A name, or disk:NAME or snapshot:NAME
        name: String,
    },
}

#[derive(Subcommand)]
pub enum ServiceCommand {
    /// Test the store, and install or upgrade the system service
    Setup {
        #[command(flatten)]
        limits: LimitArgs,
        #[command(flatten)]
        copy: super::CopyTimerArgs,
    },
    /// Start the daemon if it is not running
    Start(LimitArgs),
    /// Stop the daemon
    Stop {
        /// Stop even if disks are attached or mirrored here; their logs are kept, and I/O to devices in use pauses
        #[arg(long)]
        force: bool,
    },
    /// Replace the daemon with this version of mica; attached disks only pause
    Restart(LimitArgs),
    /// In a privileged container: keep a daemon running that outlives it, and run a command beside that
    ///
    /// A daemon from an earlier container hands over to this one's, and attached disks only pause.
    Supervise {
        /// Create the store if it is missing
        #[arg(long)]
        init_store: bool,
        /// The command to run once the daemon serves, such as `mica csi`
        #[arg(last = true, required = true)]
        command: Vec<std::ffi::OsString>,
    },
    /// Report whether the daemon is running; exit with 0 only if it is
    Status,
    /// Show the daemon's messages
    Logs {
        /// Keep printing new messages as they arrive
        #[arg(short, long)]
        follow: bool,
        /// The number of recent lines to show
        #[arg(short = 'n', long, value_name = "N", default_value_t = 200)]
        lines: u32,
    },
    /// Remove the system service; the config file and the state directory stay
    Uninstall,
    /// Start a mount unit
    #[command(hide = true)]
    Mount { name: Name },
    /// Stop a mount unit
    #[command(hide = true)]
    Unmount { name: Name },
}
