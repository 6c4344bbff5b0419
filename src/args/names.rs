//! The arguments that `mica disk` and `mica snapshot` have alike.

use mica_api::Name;

use super::disk::parse_pair;

#[derive(clap::Args)]
pub struct ListArgs {
    /// List only the names that start with this prefix
    #[arg(long, default_value = "", hide_default_value = true)]
    pub prefix: String,
    /// List only those with this label; may be repeated
    #[arg(long = "label", value_name = "K=V", value_parser = parse_pair)]
    pub labels: Vec<(String, String)>,
    /// List only those that the store does not know; this works while the store is down
    #[arg(long)]
    pub local: bool,
}

#[derive(clap::Args)]
pub struct DeleteArgs {
    #[arg(required_unless_present = "labels", conflicts_with = "labels")]
    pub name: Option<Name>,
    /// Delete all that have this label, unless they are attached or protected; may be repeated
    #[arg(long = "label", value_name = "K=V", value_parser = parse_pair)]
    pub labels: Vec<(String, String)>,
    /// Give up the history too, so that the next garbage collection frees the data; this cannot be undone
    #[arg(long)]
    pub purge: bool,
}

#[derive(clap::Args)]
pub struct PublishArgs {
    /// Give the snapshot this label; may be repeated
    #[arg(long = "label", value_name = "K=V", value_parser = parse_pair)]
    pub labels: Vec<(String, String)>,
    /// If the name exists, move it to the new snapshot in one step; forks of the old one go on
    #[arg(long)]
    pub replace: bool,
}
