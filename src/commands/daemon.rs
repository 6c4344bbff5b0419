//! `daemon`, and the hidden commands that the daemon runs.

use mica_api::types::WithPeers;
use mica_api::{ErrorKind, Result};
use mica_node::daemon::Start;
use mica_node::service::succession::Line;
use mica_node::service::systemd;

use crate::args::{DaemonArgs, Global};
use crate::context::{self, Context};
use crate::{launch, memory, output};

pub async fn run(global: Global, args: DaemonArgs) -> Result<()> {
    // A process that was started through /proc has the name `exe`.
    let _ = rustix::thread::set_name(c"mica");
    let mut failed_restart = None;
    if let Some(successor) = args.stand_by {
        let Some(failed) = Line::inherited()?.await_successor(successor) else { return Ok(()) };
        failed_restart = Some(failed);
    } else if args.background {
        // In its own session, the daemon survives a Ctrl-C and the closing of the terminal.
        let _ = rustix::process::setsid();
    }
    let log = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    // The journal has its own clock.
    if systemd::is_parent() {
        log.without_time().init()
    } else {
        log.init()
    }
    // After a panic the state in memory is unknown, while the logs on the SSD can always be resumed.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    tokio::spawn(memory::keep_releasing());
    let line = args.succeed.then(Line::inherited).transpose()?;
    let serve = async {
        let context = Context::new(global)?;
        let launch = context.launch(args.limits.into());
        let _ = std::env::set_current_dir("/");
        let start =
            Start { background: args.background, predecessor: line.as_ref(), failed_restart };
        let config = WithPeers {
            base: context.config,
            peers: context.peers,
            ephemeral_quota: context.ephemeral_quota,
        };
        mica_node::daemon::run_with_peers(context.root, config, launch, start).await
    };
    let Err(error) = serve.await else { return Ok(()) };
    line.iter().for_each(|line| line.report(Err(&error)));
    if args.background && error.kind == ErrorKind::Held {
        // The command that started this daemon then waits for the other one, or tries again.
        output::error(&error);
        std::process::exit(launch::EXIT_ROOT_IS_HELD);
    }
    Err(error)
}

pub fn keeper(global: &Global, node: &str, inode: u64) -> Result<()> {
    mica_node::keeper::run(&context::root(global)?, node, inode)
        .map_err(|error| ErrorKind::Failed.error(error))
}
