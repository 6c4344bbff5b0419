//! The arguments of `mica rootfs`.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Subcommand;
use mica_api::Name;

use super::disk::parse_pair;

#[derive(Subcommand)]
pub enum RootfsCommand {
    /// Create DEST as a private, writable copy of SOURCE
    Provision {
        /// An image file or a snapshot; write snapshot:NAME if a file has the same name
        source: PathBuf,
        /// The path to create; it must not exist
        dest: PathBuf,
        /// How to make the copy. auto: a reflink if possible, otherwise a copy, and lazy for a snapshot. copy: a full
        /// copy. reflink: a reflink, or fail. lazy: a fork of a snapshot, downloaded on demand [default: auto]
        #[arg(long, env = "MICA_ROOTFS_BACKEND", value_name = "auto|copy|reflink|lazy")]
        backend: Option<OsString>,
        /// Append a JSON line that describes the operation to this file
        #[arg(long, value_name = "FILE")]
        events: Option<PathBuf>,
        #[command(flatten)]
        fork: ForkArgs,
    },
    /// Delete an image that `provision` created
    Release {
        #[arg(required_unless_present = "leaked")]
        dest: Option<PathBuf>,
        /// Release every lazy fork whose DEST was deleted or moved to another directory
        #[arg(long, conflicts_with = "dest")]
        leaked: bool,
        /// Append a JSON line that describes the operation to this file
        #[arg(long, value_name = "FILE")]
        events: Option<PathBuf>,
    },
    /// List this node's lazy forks, and show which are leaked
    #[command(alias = "list")]
    Ls,
    /// Measure the time and the space that each backend takes in DIR
    Bench(BenchArgs),
}

/// The options that only the fork of a snapshot has.
#[derive(Default, PartialEq, clap::Args)]
pub struct ForkArgs {
    /// Make DEST read-only. All such files of one snapshot share their pages in memory
    #[arg(long)]
    pub read_only: bool,
    /// Fork the version that `mica snapshot warm --pin` has kept on this node, and ask the store nothing
    #[arg(long)]
    pub pinned: bool,
    /// Give the fork the snapshot's labels, and the settings that its disk had
    #[arg(long)]
    pub inherit: bool,
    /// Give the fork this label; may be repeated
    #[arg(long = "label", value_name = "K=V", value_parser = parse_pair)]
    pub labels: Vec<(String, String)>,
    /// Give the fork a setting of `mica disk set`, such as quota=2G; may be repeated
    #[arg(long = "set", value_name = "KEY=VALUE", value_parser = parse_pair)]
    pub settings: Vec<(String, String)>,
}

#[derive(clap::Args)]
pub struct BenchArgs {
    /// An image file, or a snapshot
    pub source: PathBuf,
    /// A directory on the filesystem to measure; the benchmark cleans up after itself
    pub dir: PathBuf,
    /// The number of images to provision with each backend
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    pub count: u32,
    /// The number of images to provision at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=256))]
    pub parallel: u32,
    /// A snapshot of the image file, so that the lazy backend is measured too
    #[arg(long, value_name = "SNAP")]
    pub snapshot: Option<Name>,
}
