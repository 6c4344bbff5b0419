//! The arguments of `store copy`, and those that put it on a timer.

use std::ffi::OsString;
use std::time::Duration;

use mica_node::units::parse_time;

#[derive(clap::Args)]
pub struct CopyArgs {
    /// The destination: s3://bucket/prefix, gs://bucket, az://container or file:///dir
    pub url: String,
    /// A name, or disk:NAME or snapshot:NAME [default: every disk and snapshot]
    #[arg(value_name = "NAME")]
    pub names: Vec<String>,
    /// Copy the disks' restore points too, from the last one that was copied on
    #[arg(long)]
    pub history: bool,
    /// Delete the copies of disks and snapshots that the source has deleted
    #[arg(long)]
    pub delete: bool,
    /// The destination's key file [default: the one in --to-config, or else the source's]
    #[arg(long, env = "MICA_TO_KEY_FILE", value_name = "FILE")]
    pub to_key_file: Option<OsString>,
    /// A config file with the destination's endpoint and credentials [default: those of the source]
    #[arg(long, env = "MICA_TO_CONFIG", value_name = "FILE")]
    pub to_config: Option<OsString>,
    /// Do not encrypt the destination, even if the source is encrypted
    #[arg(long)]
    pub to_plain: bool,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Copies")]
pub struct CopyTimerArgs {
    /// Run `store copy` to this URL on a timer, or stop that with `none` [default: as it was]
    #[arg(long, value_name = "URL")]
    pub copy_to: Option<String>,
    /// The time between two copies [default: 1h]
    #[arg(long, value_name = "TIME", value_parser = parse_copy_interval, requires = "copy_to")]
    pub copy_every: Option<Duration>,
    /// Give `store copy` this as --to-config
    #[arg(long, value_name = "FILE", requires = "copy_to")]
    pub copy_config: Option<OsString>,
    /// Give `store copy` this as --to-key-file
    #[arg(long, value_name = "FILE", requires = "copy_to")]
    pub copy_key_file: Option<OsString>,
    /// Give `store copy` --to-plain
    #[arg(long, requires = "copy_to")]
    pub copy_plain: bool,
    /// Give `store copy` --history
    #[arg(long, requires = "copy_to")]
    pub copy_history: bool,
    /// Give `store copy` --delete
    #[arg(long, requires = "copy_to")]
    pub copy_delete: bool,
}

fn parse_copy_interval(text: &str) -> Result<Duration, String> {
    let interval = Some(parse_time(text)?).filter(|it| *it >= Duration::from_secs(60));
    interval.ok_or_else(|| format!("{text:?} is too short a time between copies. Use 1m or more."))
}
