//! Work on the store as a whole: garbage collection, verification and measuring its size.

use std::time::Duration;

use mica_api::ErrorKind;
use mica_api::types::{Amount, Collect, Collected, Prices, Problem, StoreUsage, Verified, Verify};
use mica_engine::{Engine, GcOptions};
use mica_format::{Name, Space};
use mica_store::{Subject, Verifier};

use crate::bill;
use crate::catalog::{deletions, rights};
use crate::failure::{Failure, Result};
use crate::storage::Storage;

const DEFAULT_GRACE: Duration = Duration::from_secs(24 * 3600);

pub async fn collect(storage: &Storage, request: Collect) -> Result<Collected> {
    let Collect { grace_ms, keep_ms, dry_run, force } = request;
    let options = GcOptions {
        grace: grace_ms.map_or(DEFAULT_GRACE, Duration::from_millis),
        keep: keep_ms.map(Duration::from_millis),
        dry_run,
        force,
    };
    if !dry_run {
        // A run that cannot delete would leave its marker behind, which keeps the collector out.
        rights::check_may_delete(&storage.store().await, "collect garbage").await?;
    }
    let expired = deletions::expired(storage, Space::Disk, dry_run).await?;
    let expired_snapshots = deletions::expired(storage, Space::Snapshot, dry_run).await?;
    let (report, compacted_disks) = storage.engine().await.collect(options).await?;
    Ok(Collected {
        dry_run,
        freed_bytes: report.bytes,
        deleted_objects: report.objects,
        deleted_records: report.records,
        kept_bytes: report.kept_bytes,
        kept_objects: report.kept_objects,
        compacted_disks,
        expired,
        expired_snapshots,
    })
}

/// A name in the request stands for both the disk and the snapshot of that name. `report` is called
/// with how many names are done, and how many there are.
pub async fn verify(
    engine: &Engine,
    request: Verify,
    report: impl Fn(u64, u64),
) -> Result<Verified> {
    let name = request.name.as_deref().map(str::parse::<Name>).transpose()?;
    let subjects = match &name {
        Some(name) => {
            [Space::Disk, Space::Snapshot].map(|space| Subject { space, name: name.clone() }).into()
        }
        None => engine.store().all_subjects().await?,
    };
    let (mut verifier, mut checked, mut problems) =
        (Verifier::new(engine.store(), request.data), 0, Vec::new());
    let count = subjects.len() as u64;
    for (done, subject) in (0..).zip(subjects) {
        report(done, count);
        match verifier.check(&subject).await {
            Err(mica_store::Error::NotFound(_)) => continue,
            found => problems.extend(found?.into_iter().map(Problem::from)),
        }
        checked += 1;
    }
    if let Some(name) = name.filter(|_| checked == 0) {
        return Err(Failure::worded(ErrorKind::NotFound, |to| {
            let list = to.operation("disk ls", "GET /v1/disks");
            format!("there is no disk or snapshot \"{name}\". See {list}.")
        }));
    }
    Ok(Verified {
        ok: problems.is_empty(),
        names: checked,
        objects: verifier.checked_objects(),
        bytes: verifier.checked_bytes,
        problems,
    })
}

pub async fn usage(engine: &Engine, mut prices: Prices) -> Result<StoreUsage> {
    if !bill::are_valid(&mut prices) {
        return Err(Failure::new(ErrorKind::Usage, "a price is a number from 0 to a billion."));
    }
    let usage = engine.store().usage().await?;
    let amount = |usage: &mica_store::Usage| Amount { objects: usage.objects, bytes: usage.bytes };
    let bytes = usage.values().map(|usage| usage.bytes).sum();
    Ok(StoreUsage {
        monthly_bill: bill::estimate(prices, bytes, engine.store().tallies(), engine.uptime()),
        store: engine.store().url().into(),
        objects: usage.values().map(|usage| usage.objects).sum(),
        bytes,
        folders: usage.iter().map(|(folder, usage)| (folder.to_string(), amount(usage))).collect(),
    })
}
