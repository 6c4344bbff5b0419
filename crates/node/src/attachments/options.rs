//! Checking that the options of an attach go together.

use mica_api::ErrorKind;
use mica_api::types::Attach;
use mica_engine::{Engine, Survivor, TakeoverMode};
use mica_format::Name;

use crate::failure::{Failure, Result};

pub fn check_incoming(request: &Attach) -> Result<()> {
    let others = [
        (request.failover, "failover"),
        (request.force, "force"),
        (request.read_only, "read-only"),
        (request.create.is_some(), "create"),
        (request.ephemeral, "ephemeral"),
        (request.expect_point.is_some(), "expect-point"),
    ];
    let Some((_, other)) = others.into_iter().find(|(is_set, _)| *is_set && request.incoming)
    else {
        return Ok(());
    };
    Err(Failure::worded(ErrorKind::Usage, |to| {
        format!("{} does not go with {}.", to.option("incoming"), to.option(other))
    }))
}

/// Fails if the request has to create the disk, and this node has it already.
pub fn check_exclusive(engine: &Engine, name: &Name, request: &Attach) -> Result<()> {
    match request.create {
        _ if !request.exclusive => Ok(()),
        None => Err(Failure::worded(ErrorKind::Usage, |to| {
            format!("{} needs {}.", to.option("exclusive"), to.option("create"))
        })),
        Some(_) if matches!(engine.disk(name), Ok(None)) => Ok(()),
        Some(_) => Err(mica_store::Error::Exists(mica_store::Subject::disk(name)).into()),
    }
}

pub fn check_pinned(request: &Attach) -> Result<()> {
    let forks_snapshot = request.create.as_ref().is_some_and(|it| it.from_snapshot.is_some());
    if !request.pinned || (request.ephemeral && forks_snapshot) {
        return Ok(());
    }
    Err(Failure::worded(ErrorKind::Usage, |to| {
        let [pinned, ephemeral, from] =
            ["pinned", "ephemeral", "from-snapshot"].map(|it| to.option(it));
        format!("{pinned} needs {ephemeral} and {from}.")
    }))
}

/// Returns how the request takes the disk from its owner, if it does.
pub fn takeover_mode(request: &Attach) -> Result<Option<TakeoverMode>> {
    let usage = |message: fn([String; 5]) -> String| {
        let options = ["failover", "force", "accept-loss", "read-only", "ephemeral"];
        Err(Failure::worded(ErrorKind::Usage, |to| message(options.map(|it| to.option(it)))))
    };
    match (request.failover, request.force, request.accept_loss) {
        (_, false, true) => usage(|[_, force, accept, ..]| format!("{accept} needs {force}.")),
        (true, force, _) if force || request.read_only || request.ephemeral => {
            usage(|[failover, force, _, read_only, ephemeral]| {
                format!("{failover} goes with none of {force}, {read_only} and {ephemeral}.")
            })
        }
        (true, ..) => Ok(Some(TakeoverMode::Failover)),
        (false, true, false) => Ok(Some(TakeoverMode::Force)),
        (false, true, true) => Ok(Some(TakeoverMode::AcceptLoss)),
        (false, false, false) => Ok(None),
    }
}

/// Returns which of the two to keep if the disk's device and its log have diverged.
pub fn survivor(request: &Attach) -> Result<Option<Survivor>> {
    let usage = |message: fn([String; 3]) -> String| {
        let options = ["keep-device", "keep-log", "read-only"];
        Err(Failure::worded(ErrorKind::Usage, |to| message(options.map(|it| to.option(it)))))
    };
    match (request.keep_device, request.keep_log) {
        (false, false) => Ok(None),
        (true, true) => usage(|[device, log, _]| format!("choose one of {device} and {log}.")),
        _ if request.read_only => usage(|[device, log, read_only]| {
            format!("{device} and {log} do not go with {read_only}.")
        }),
        (true, false) => Ok(Some(Survivor::Device)),
        (false, true) => Ok(Some(Survivor::Log)),
    }
}

/// An existing disk satisfies a request to create one only if it has the same backing.
pub fn check_backing(engine: &Engine, name: &Name, request: &Attach) -> Result<()> {
    match &request.create {
        Some(create) if !engine.has_backing(name, create.device.as_deref()) => {
            Err(Failure::worded(ErrorKind::Conflict, |to| {
                let create = to.option("create");
                format!(
                    "disk \"{name}\" already exists, with another backing. Choose another name, or leave out {create}."
                )
            }))
        }
        _ => Ok(()),
    }
}
