//! The `mica` command. Nearly all that it does is a request to the daemon.

mod args;
mod commands;
mod context;
mod launch;
mod memory;
mod output;
mod raw;
mod rootfs;

use std::process::ExitCode;

use clap::Parser;
use mica_api::{ErrorKind, Result};
use mica_node::service::supervisor;
use tokio::runtime::Builder;

use crate::args::{Args, Command, ServiceCommand};

/// A build without optimization needs more than the default for a failover.
const STACK_BYTES: usize = 8 << 20;

fn main() -> ExitCode {
    // This comes first, because the settings that are parsed next may not be the daemon's yet.
    let outcome = supervisor::become_daemon().and_then(|()| run(Args::parse()));
    outcome.map_or_else(
        |error| {
            output::error(&error);
            ExitCode::from(error.kind.exit_code())
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run(args: Args) -> Result<()> {
    let mut runtime = match args.command {
        Command::Keeper { .. }
        | Command::Helper { .. }
        | Command::Rootfs(_)
        | Command::Service(ServiceCommand::Supervise { .. }) => Builder::new_current_thread(),
        _ => Builder::new_multi_thread(),
    };
    if matches!(args.command, Command::Daemon(_)) {
        mica_node::daemon::become_io_flusher();
    }
    runtime.thread_name("mica-async").thread_stack_size(STACK_BYTES);
    let runtime = runtime.enable_all().build();
    let runtime =
        runtime.map_err(|error| ErrorKind::Failed.error(format!("cannot start: {error}.")))?;
    let outcome = runtime.block_on(commands::run(args));
    runtime.shutdown_background();
    outcome
}
