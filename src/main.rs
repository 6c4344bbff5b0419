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
use mica_api::ErrorKind;
use tokio::runtime::Builder;

fn main() -> ExitCode {
    let args = args::Args::parse();
    let mut runtime = match args.command {
        args::Command::Keeper { .. } | args::Command::Helper { .. } | args::Command::Rootfs(_) => {
            Builder::new_current_thread()
        }
        _ => Builder::new_multi_thread(),
    };
    if matches!(args.command, args::Command::Daemon(_)) {
        mica_node::daemon::become_io_flusher();
    }
    let outcome = match runtime.enable_all().thread_name("mica-async").build() {
        Ok(runtime) => {
            let outcome = runtime.block_on(commands::run(args));
            runtime.shutdown_background();
            outcome
        }
        Err(error) => Err(ErrorKind::Failed.error(format!("cannot start: {error}."))),
    };
    outcome.map_or_else(
        |error| {
            output::error(&error);
            ExitCode::from(error.kind.exit_code())
        },
        |()| ExitCode::SUCCESS,
    )
}
