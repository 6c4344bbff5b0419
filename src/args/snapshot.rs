//! `snapshot`.

use std::path::PathBuf;

use clap::Subcommand;
use mica_node::Name;
use mica_node::units::parse_size;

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
    /// Upload a raw, qcow2 or fixed VHD disk, or make a bootable ext4 of a folder, a tar file or an OCI image
    Import(ImportArgs),
    /// Download a snapshot into this node's cache
    Warm(WarmArgs),
    /// Download a snapshot as a sparse raw image
    Export {
        #[arg(value_name = "SNAP")]
        name: Name,
        /// The file to write, or - for standard output
        file: PathBuf,
    },
}

#[derive(clap::Args)]
pub struct ImportArgs {
    /// A file, a block device, a folder, - for standard input, or an image like HOST/NAME:TAG
    ///
    /// The format is told by the content. A file may be compressed with gzip, xz, bzip2 or zstd. A
    /// tar file or an OVA that wraps one disk gives that disk. For one of several images in an OCI
    /// layout or archive, write PATH:TAG.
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
    #[arg(long, value_name = "OS/ARCH[/VARIANT]")]
    pub platform: Option<String>,
    /// Take a file's bytes as they are, without detecting a format or decompressing them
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
