//! Looking up disks and snapshots. The store does not know ephemeral disks or those on a device,
//! and each of these hides a disk of its name in the store.

use mica_engine::{Disk, Engine};
use mica_format::{Name, Space};
use mica_store::{Subject, Summary};

use crate::failure::Result;

pub async fn find(engine: &Engine, subject: &Subject) -> mica_store::Result<Summary> {
    let local = (subject.space == Space::Disk).then(|| match engine.disk(&subject.name) {
        Ok(Some(disk)) if disk.is_ephemeral() => Some(of_attached(engine, &disk)),
        _ => of_device_disk(engine, &subject.name),
    });
    match local.flatten() {
        Some(summary) => Ok(summary),
        None => engine.store().summary(subject).await,
    }
}

/// Returns the summaries in the order of their names.
pub async fn list(engine: &Engine, space: Space, prefix: &str) -> Result<Vec<Summary>> {
    let mut summaries = engine.store().summaries(space, prefix).await?;
    if space == Space::Disk {
        let ephemeral = engine.disks().into_iter().filter(|disk| disk.is_ephemeral());
        let ephemeral = ephemeral.map(|disk| of_attached(engine, &disk));
        let on_devices = engine.device_disks().into_keys();
        let local = ephemeral.chain(on_devices.filter_map(|name| of_device_disk(engine, &name)));
        for local in local.filter(|it| it.subject.name.as_str().starts_with(prefix)) {
            summaries.retain(|summary| summary.subject != local.subject);
            summaries.push(local);
        }
    }
    summaries.sort_by(|a, b| a.subject.cmp(&b.subject));
    Ok(summaries)
}

/// Makes no request to the store.
pub fn of_attached(engine: &Engine, disk: &Disk) -> Summary {
    let held = Some((engine.holder().clone(), disk.claimed_ms()));
    Summary { subject: Subject::disk(disk.name()), head: disk.head(), held }
}

fn of_device_disk(engine: &Engine, name: &Name) -> Option<Summary> {
    let (head, _) = engine.device_disks().remove(name)?;
    let held = (!matches!(engine.disk(name), Ok(None))).then(|| (engine.holder().clone(), 0));
    Some(Summary { subject: Subject::disk(name), head, held })
}
