//! `rootfs`: a private image for each VM, by reflink, by copy, or as a lazy fork of a snapshot.

mod backends;
mod bench;
mod clone;
mod events;
mod lazy;
mod mark;
mod paths;
mod report;

use std::ffi::OsString;
use std::time::Instant;

use backends::{provision, release};
use clap::ValueEnum;
use events::Events;
use mica_api::{ErrorKind, Result};
use report::{Backend, Report, word};

use crate::args::{Global, RootfsCommand};
use crate::context::Context;
use crate::output::{Output, note};

pub async fn run(global: Global, command: RootfsCommand) -> Result<()> {
    let output = Output { json: global.json, yes: global.yes };
    match command {
        RootfsCommand::Provision { source, dest, backend, events, fork } => {
            let (events, began) =
                (Events::open(events.as_deref(), &[&source, &dest])?, Instant::now());
            let backend = parse_backend(backend);
            let made =
                async { provision(&global, &source, &dest, backend.clone()?, &fork).await }.await;
            let report = Report {
                source: Some(source.to_string_lossy().into()),
                rootfs_backend: backend.ok(),
                rootfs_method: made.as_ref().ok().map(|made| made.method),
                fallback_reason: made.as_ref().ok().and_then(|made| made.fallback_reason.clone()),
                ..Report::new(&dest, began)
            };
            events.append("provision", &report, made.as_ref().err());
            let method = word(made?.method);
            report
                .fallback_reason
                .iter()
                .for_each(|reason| note(&format!("note: this is a full copy, because {reason}.")));
            output.print(&report, |it| {
                format!("Provisioned {} by {method}, in {:.1} ms.", it.dest, it.duration_ms)
            })
        }
        RootfsCommand::Release { dest: Some(dest), events, .. } => {
            let (events, began) = (Events::open(events.as_deref(), &[&dest])?, Instant::now());
            let released = release(&global, &dest).await;
            let report = Report {
                rootfs_method: released.clone().ok().flatten(),
                ..Report::new(&dest, began)
            };
            events.append("release", &report, released.as_ref().err());
            let verb = if released?.is_some() { "Released" } else { "Nothing is at" };
            output.print(&report, |report| format!("{verb} {}.", report.dest))
        }
        RootfsCommand::Release { dest: None, events, .. } => {
            lazy::release_leaked(&Context::new(global)?, &Events::open(events.as_deref(), &[])?)
                .await
        }
        RootfsCommand::Ls => lazy::list(&Context::new(global)?).await,
        RootfsCommand::Bench(args) => bench::run(&global, &output, args).await,
    }
}

/// An empty variable counts as unset.
fn parse_backend(given: Option<OsString>) -> Result<Backend> {
    match given.unwrap_or_default().to_string_lossy().trim() {
        "" => Ok(Backend::Auto),
        text => Backend::from_str(text, true).map_err(|_| {
            ErrorKind::Usage.error(format!(
                "{text:?} is no backend. Set --backend or MICA_ROOTFS_BACKEND to auto, copy, reflink or lazy."
            ))
        }),
    }
}
