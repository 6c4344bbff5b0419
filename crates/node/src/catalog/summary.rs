//! Looking up disks and snapshots. The store does not know ephemeral disks or those on a device,
//! and each of these hides a disk of its name in the store.

use std::collections::BTreeSet;
use std::sync::Arc;

use mica_engine::{Block, Disk, Engine, LocalSnapshot};
use mica_format::record::Contents;
use mica_format::{Name, Space};
use mica_store::{NameRange, Subject, Summary};

use crate::failure::Result;

pub async fn find(engine: &Engine, subject: &Subject) -> mica_store::Result<Summary> {
    let local = (subject.space == Space::Disk).then(|| match engine.disk(&subject.name) {
        Ok(Some(disk)) if disk.is_ephemeral() => Some(of_attached(engine, &disk)),
        _ => of_device_disk(engine, &subject.name),
    });
    let snapshot =
        (subject.space == Space::Snapshot).then(|| engine.snapshots().get(&subject.name));
    match local.flatten().or(snapshot.flatten().map(of_local_snapshot)) {
        Some(summary) => Ok(summary),
        None => engine.store().summary(subject).await,
    }
}

/// Returns the summaries whose contents match, in the order of their names.
pub async fn list(
    engine: &Engine,
    space: Space,
    range: NameRange<'_>,
    matches: &(dyn Fn(&Contents) -> bool + Sync),
) -> Result<Vec<Summary>> {
    let local = local(engine, space);
    let hidden: BTreeSet<_> = local.iter().map(|it| it.subject.name.clone()).collect();
    let is_wanted =
        |it: &Summary| !hidden.contains(&it.subject.name) && is_match(engine, it, matches);
    let mut summaries = select(engine, local, range, matches);
    summaries.extend(engine.store().summaries_in(space, range, &is_wanted).await?);
    Ok(first_page(summaries, range))
}

/// As [`list`], for the names that only this node knows.
pub fn list_local(
    engine: &Engine,
    space: Space,
    range: NameRange<'_>,
    matches: &(dyn Fn(&Contents) -> bool + Sync),
) -> Vec<Summary> {
    select(engine, local(engine, space), range, matches)
}

fn select(
    engine: &Engine,
    mut local: Vec<Summary>,
    range: NameRange<'_>,
    matches: &(dyn Fn(&Contents) -> bool + Sync),
) -> Vec<Summary> {
    local.retain(|it| {
        let name = it.subject.name.as_str();
        name.starts_with(range.prefix) && name > range.after && is_match(engine, it, matches)
    });
    first_page(local, range)
}

fn first_page(mut summaries: Vec<Summary>, range: NameRange<'_>) -> Vec<Summary> {
    summaries.sort_by(|a, b| a.subject.cmp(&b.subject));
    summaries.truncate(range.limit);
    summaries
}

/// A disk that is attached here may have edits that are not committed yet.
fn is_match(engine: &Engine, summary: &Summary, matches: &dyn Fn(&Contents) -> bool) -> bool {
    match writer(engine, &summary.subject) {
        Some(disk) => matches(&disk.description()),
        None => matches(&summary.head.contents),
    }
}

/// Returns the names that only this node knows.
fn local(engine: &Engine, space: Space) -> Vec<Summary> {
    if space != Space::Disk {
        return engine.snapshots().list().into_iter().map(of_local_snapshot).collect();
    }
    let ephemeral = engine.disks().into_iter().filter(|disk| disk.is_ephemeral());
    let ephemeral = ephemeral.map(|disk| of_attached(engine, &disk));
    let on_devices = engine.device_disks().into_keys();
    ephemeral.chain(on_devices.filter_map(|name| of_device_disk(engine, &name))).collect()
}

/// Returns the disk, if it runs on this node and can be written.
pub fn writer(engine: &Engine, subject: &Subject) -> Option<Arc<Disk>> {
    let disk = engine.disk(&subject.name).ok()?.filter(|_| subject.space == Space::Disk)?;
    (!disk.is_read_only() && disk.check_running().is_ok()).then_some(disk)
}

/// Makes no request to the store.
pub fn of_attached(engine: &Engine, disk: &Disk) -> Summary {
    let held = Some((engine.holder().clone(), disk.claimed_ms()));
    Summary { subject: Subject::disk(disk.name()), head: disk.head(), held }
}

pub fn of_local_snapshot(snapshot: LocalSnapshot) -> Summary {
    Summary { subject: Subject::snapshot(&snapshot.name), head: snapshot.head, held: None }
}

fn of_device_disk(engine: &Engine, name: &Name) -> Option<Summary> {
    let (head, _) = engine.device_disks().remove(name)?;
    let held = (!matches!(engine.disk(name), Ok(None))).then(|| (engine.holder().clone(), 0));
    Some(Summary { subject: Subject::disk(name), head, held })
}
