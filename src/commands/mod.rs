//! One function for each command.

mod attach;
mod audit;
mod cache;
mod classes;
mod control;
mod copy;
mod csi;
mod daemon;
mod diff;
mod disk;
mod drain;
mod export;
mod group;
mod maintenance;
mod mount;
mod moves;
mod names;
mod nodes;
mod service;
mod setup;
mod snapshot;
mod stats;
mod status;
mod store;
mod supervise;
mod top;
mod upload;

use clap::CommandFactory;
use mica_api::types::{Collect, Verify};
use mica_api::{Error, Result};

use crate::args::{Args, Command, NodeCommand};
use crate::context::Context;
use crate::output;

pub async fn run(args: Args) -> Result<()> {
    let context = || Context::new(args.global.clone());
    match args.command {
        Command::Status { check: false, .. } => status::show(&context()?).await,
        Command::Status { max_lag, .. } => status::check(&context()?, max_lag).await,
        Command::Top { interval, count } => top::run(&context()?, interval, count).await,
        Command::Audit { name, limit } => audit::show(&context()?, name, limit).await,
        Command::Node(NodeCommand::Undrain) => drain::undo(&context()?).await,
        Command::Node(NodeCommand::Ls) => nodes::list(&context()?).await,
        Command::Node(NodeCommand::Forget { node }) => nodes::forget(&context()?, &node).await,
        Command::Node(NodeCommand::Drain { deadline }) => drain::run(&context()?, deadline).await,
        Command::Disk(command) => disk::run(&context()?, command).await,
        Command::Snapshot(command) => snapshot::run(&context()?, command).await,
        Command::Group(command) => group::run(&context()?, command).await,
        Command::Rootfs(command) => crate::rootfs::run(args.global, command).await,
        Command::Store(command) => store::run(&context()?, command).await,
        Command::Key(command) => maintenance::key(&context()?, command).await,
        Command::Gc { grace, keep, dry_run, force, if_permitted } => {
            let [grace_ms, keep_ms] =
                [grace, keep].map(|time| time.map(|time| time.as_millis() as u64));
            maintenance::gc(
                &context()?,
                Collect { grace_ms, keep_ms, dry_run, force },
                if_permitted,
            )
            .await
        }
        Command::Verify { name, data } => {
            maintenance::verify(
                &context()?,
                Verify { name: name.map(|name| name.to_string()), data },
            )
            .await
        }
        Command::Doctor => maintenance::doctor(&context()?).await,
        Command::Cache(command) => cache::run(&context()?, command).await,
        Command::Service(command) => service::run(&context()?, command).await,
        Command::Daemon(daemon) => daemon::run(args.global, daemon).await,
        Command::Csi { endpoint, no_start } => csi::run(args.global, endpoint, no_start).await,
        Command::Keeper { node, inode } => daemon::keeper(&args.global, &node, inode),
        Command::Helper { parent, job } => mica_node::helper::run(parent, &job),
        Command::Manual { dir } => {
            clap_mangen::generate_to(Args::command(), &dir).map_err(Error::file("write to", &dir))
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Args::command(), "mica", &mut script);
            output::print(&script)
        }
    }
}
