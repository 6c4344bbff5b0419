//! The arguments of `mica snapshot`.

use std::path::PathBuf;

use clap::{Subcommand, ValueEnum};
use mica_api::Name;
use mica_node::units::parse_size;

use super::disk::parse_pair;
use super::{DeleteArgs, ListArgs, PublishArgs};

#[derive(Subcommand)]
pub enum SnapshotCommand {
    /// List the snapshots in the store and on this node
    #[command(alias = "list")]
    Ls(ListArgs),
    /// Take a snapshot of a disk; no data is copied
    Create {
        disk: Name,
        #[arg(value_name = "SNAP")]
        name: Name,
        /// Snapshot the disk's last commit in the store, even if another node has the disk attached
        #[arg(long)]
        last_commit: bool,
        /// Keep the snapshot on this node only, and make no request to the store; DISK must be attached here
        #[arg(long, conflicts_with = "last_commit")]
        ephemeral: bool,
        /// Return as soon as this node can use the snapshot, and upload it in the background
        #[arg(long, conflicts_with_all = ["last_commit", "ephemeral"])]
        no_wait: bool,
        #[command(flatten)]
        publish: PublishArgs,
    },
    /// Upload a snapshot that only this node has, and wait until the store has it
    Persist {
        #[arg(value_name = "SNAP")]
        name: Name,
        /// If the store has the name, move it to this snapshot in one step
        #[arg(long)]
        replace: bool,
    },
    /// Delete a snapshot, or all with a label; its forks are not affected
    #[command(alias = "rm")]
    Delete(DeleteArgs),
    /// Restore a deleted snapshot that garbage collection has not yet removed
    Undelete {
        #[arg(value_name = "SNAP")]
        name: Name,
    },
    /// Change a snapshot's protection, expiry or labels
    ///
    /// protect=true forbids deleting or replacing the snapshot. expires=TIME, a time or a duration from now,
    /// lets garbage collection delete it. label.KEY=VALUE sets a label. An empty value restores the default.
    Set {
        #[arg(value_name = "SNAP")]
        name: Name,
        #[arg(required = true, value_name = "KEY=VALUE", value_parser = parse_pair)]
        pairs: Vec<(String, String)>,
    },
    /// Import a raw, qcow2 or fixed VHD image, or build an ext4 image from a directory, a tar file or an OCI image
    Import(ImportArgs),
    /// Download a snapshot into this node's cache
    Warm(WarmArgs),
    /// Download a snapshot as a raw or qcow2 image, or its changes as a qcow2 overlay
    Export(ExportArgs),
    /// List the ranges in which B differs from A; this reads their maps, and none of their data
    Diff {
        /// A snapshot, DISK@POINT or DISK@TIME
        #[arg(value_name = "A")]
        base: String,
        /// The later one, given in the same way
        #[arg(value_name = "B")]
        target: String,
    },
}

#[derive(clap::Args)]
pub struct ExportArgs {
    #[arg(value_name = "SNAP")]
    pub name: Name,
    /// The file to write, or - for standard output
    pub file: PathBuf,
    /// The image's format [default: raw, or qcow2 with --base]
    #[arg(long, ignore_case = true)]
    pub format: Option<ExportFormat>,
    /// Write only what differs from this snapshot, as an overlay
    #[arg(long, value_name = "SNAP")]
    pub base: Option<Name>,
    /// The file that has the base, relative to the overlay; it is raw unless it ends in .qcow2 [default: the base's name with .qcow2]
    #[arg(long, value_name = "FILE", requires = "base")]
    pub backing_file: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum ExportFormat {
    Raw,
    Qcow2,
}

#[derive(clap::Args)]
pub struct ImportArgs {
    /// A file, a block device, a directory, - for standard input, or a container image such as HOST/NAME:TAG
    ///
    /// The format is detected from the content. A file may be compressed with gzip, xz, bzip2 or zstd. If a
    /// tar file or an OVA wraps one disk image, that image is imported. To choose among the images in an OCI
    /// layout or archive, write PATH:TAG.
    pub source: PathBuf,
    #[arg(value_name = "SNAP")]
    pub name: Name,
    /// Upload only what differs from this snapshot
    #[arg(long, value_name = "SNAP")]
    pub base: Option<Name>,
    /// The disk's size [default: the image's size; for a new filesystem, at least twice the size of its files]
    #[arg(long, value_parser = parse_size)]
    pub size: Option<u64>,
    /// The platform to choose from a multi-platform image [default: this machine's]
    #[arg(long, value_name = "OS/ARCH[/VARIANT]")]
    pub platform: Option<String>,
    /// Import a file's bytes as they are, without detecting a format or decompressing them
    #[arg(long)]
    pub raw: bool,
    #[command(flatten)]
    pub publish: PublishArgs,
}

#[derive(clap::Args)]
pub struct WarmArgs {
    pub name: Name,
    /// Download only the boot profile: the data that a boot reads
    #[arg(long)]
    pub profile: bool,
    /// Keep the data in the cache until `cache unpin`
    #[arg(long)]
    pub pin: bool,
}
