//! The arguments of `mica group`.

use clap::Subcommand;
use mica_api::Name;

use super::disk::parse_pair;

#[derive(Subcommand)]
pub enum GroupCommand {
    /// Have disks saved, snapshotted and taken over at one instant, such as a database's data and its WAL
    Create {
        group: Name,
        #[arg(value_name = "DISK", required = true)]
        disks: Vec<Name>,
    },
    /// List the groups and their disks
    Ls,
    /// Add a disk to a group
    Add { group: Name, disk: Name },
    /// Take a disk out of a group; the disk stays
    Remove { group: Name, disk: Name },
    /// Delete a group; its disks stay
    Delete { group: Name },
    /// Take a snapshot SNAP.DISK of each member, all at one instant
    Snapshot {
        group: Name,
        #[arg(value_name = "SNAP")]
        name: Name,
        /// Return as soon as the snapshots are taken, and upload them in the background
        #[arg(long)]
        no_wait: bool,
        /// Give the snapshots this label; may be repeated
        #[arg(long = "label", value_name = "K=V", value_parser = parse_pair)]
        labels: Vec<(String, String)>,
    },
}
