//! One function for each command.

mod disk;
mod node;
mod service;
mod snapshot;

use clap::CommandFactory;
use mica_node::Result;

use crate::args::{Args, Command, StoreCommand};
use crate::context::Context;
use crate::output;

pub async fn run(args: Args) -> Result<()> {
    let context = || Context::new(args.global);
    match args.command {
        Command::Status => node::status(&context()?).await,
        Command::Disk(command) => disk::run(&context()?, command).await,
        Command::Snapshot(command) => snapshot::run(&context()?, command).await,
        Command::Store(StoreCommand::Init) => node::init_store(&context()?).await,
        Command::Cache(command) => node::cache(&context()?, command).await,
        Command::Service(command) => service::run(&context()?, command).await,
        Command::Daemon { limits, background } => {
            service::daemon(context()?, limits.into(), background).await
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Args::command(), "mica", &mut script);
            output::print(&script)
        }
    }
}
