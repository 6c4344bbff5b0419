//! Turning the API's requests into the engine's terms.

use mica_api::ErrorKind;
use mica_api::types::{CreateDisk, ImportOptions};
use mica_engine::settings::Edit;
use mica_engine::{NewFork, SnapshotOptions, Source, expiry};
use mica_format::Name;
use mica_format::record::Point;
use mica_linux::accounts::Caller;
use mica_store::When;

use crate::failure::{Failure, Result};

/// Returns the settings and the labels that the new disk starts with.
pub fn initial_settings(request: &CreateDisk) -> Edit {
    let labels = request.labels.iter().map(|(key, value)| (format!("label.{key}"), value.clone()));
    let mode = request.mode.clone().map(|mode| ("mode".into(), mode));
    settings(request.settings.clone().into_iter().chain(labels).chain(mode).collect())
}

/// `settings` are the request's [`initial_settings`].
pub fn fork<'a>(name: &'a Name, request: &CreateDisk, settings: &'a Edit) -> Result<NewFork<'a>> {
    if request.inherit && request.from_snapshot.is_none() && request.from_disk.is_none() {
        return Err(Failure::worded(ErrorKind::Usage, |to| {
            let [inherit, snapshot, disk] =
                ["inherit", "from-snapshot", "from-disk"].map(|it| to.option(it));
            format!("{inherit} needs {snapshot} or {disk}.")
        }));
    }
    Ok(NewFork { name, settings, size_bytes: request.size, inherit: request.inherit })
}

/// Returns the edit that sets these keys. A duration for `expires` counts from now.
pub fn settings(mut pairs: Vec<(String, String)>) -> Edit {
    expiry::resolve(&mut pairs, jiff::Timestamp::now().as_millisecond().max(0) as u64);
    Edit::Set(pairs)
}

pub fn import_options(request: &ImportOptions) -> Result<SnapshotOptions> {
    let labels = request.labels.as_deref().map(serde_json::from_str).transpose().map_err(|_| {
        Failure::new(
            ErrorKind::Usage,
            r#"write the labels as a JSON object, like {"os": "debian"}."#,
        )
    })?;
    Ok(SnapshotOptions { labels: labels.unwrap_or_default(), replace: request.replace })
}

/// Only an administrator may name a device, because the daemon opens it with its own rights.
pub fn check_caller(request: &CreateDisk, caller: &Caller) -> Result<()> {
    if request.device.is_some() {
        caller.check_administrator("create a disk on a device")?;
    }
    Ok(())
}

/// Returns what a disk that is not on a device starts from.
pub fn source(request: &CreateDisk) -> Result<Source> {
    match (request.size, &request.from_snapshot, &request.from_disk) {
        _ if request.device.is_some() => Err(Failure::worded(ErrorKind::Usage, |to| {
            let [device, ephemeral] = ["device", "ephemeral"].map(|it| to.option(it));
            format!(
                "{device} takes an absolute path, and goes with no other source, nor with {ephemeral}."
            )
        })),
        (Some(size_bytes), None, None) => Ok(Source::Zeros { size_bytes }),
        (_, Some(snapshot), None) => Ok(Source::Snapshot(snapshot.parse()?)),
        (_, None, Some(disk)) => match disk.split_once('@') {
            Some((disk, when)) => Ok(Source::Disk(disk.parse()?, Some(parse_when(when)?))),
            None => Ok(Source::Disk(disk.parse()?, None)),
        },
        _ => Err(Failure::worded(ErrorKind::Usage, |to| {
            let [size, snapshot, disk, device] =
                ["size", "from-snapshot", "from-disk", "device"].map(|it| to.option(it));
            format!("a new disk needs exactly one of {snapshot}, {disk} and {device}, or a {size}.")
        })),
    }
}

/// Parses a restore point's id, an RFC 3339 time, or a time as `disk show` prints it.
pub fn parse_when(text: &str) -> Result<When> {
    let time = || {
        let text = text.trim().to_ascii_uppercase();
        let (time, rest_of_second_ms) = match text.strip_suffix("UTC") {
            // `disk show` leaves out the fraction, and its time has to lead to the commit it shows.
            Some(time) => {
                (format!("{}Z", time.trim_end()), if time.contains('.') { 0 } else { 999 })
            }
            None => (text, 0),
        };
        let ms = time.parse::<jiff::Timestamp>().ok()?.as_millisecond();
        Some(When::Time(ms.max(0) as u64 + rest_of_second_ms))
    };
    Point::parse(text.trim()).map(When::Point).or_else(time).ok_or_else(|| {
        Failure::worded(ErrorKind::Usage, |to| {
            let history = to.operation("disk history", "GET /v1/disks/{name}/history");
            format!("{text:?} is not a point. Give one from {history}, or a time with its zone, like 2030-01-31T14:00:00Z or \"2030-01-31 14:00:00 UTC\".")
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_is_taken_as_it_is_printed_and_never_without_a_zone() {
        let ms = 1_896_098_400_000;
        for (text, expected) in [
            ("2030-01-31T14:00:00Z", ms),
            ("2030-01-31 15:00:00+01:00", ms),
            (" 2030-01-31 14:00:00 utc", ms + 999),
            ("2030-01-31 14:00:00.250 UTC", ms + 250),
        ] {
            assert_eq!(parse_when(text).unwrap(), When::Time(expected), "{text}");
        }
        assert!(parse_when("2030-01-31 14:00:00").is_err());
    }
}
