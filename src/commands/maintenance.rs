//! `gc`, `verify`, `key` and `doctor`.

use mica_api::types::{AddKey, Check, Collect, Collected, Key, Problem, Verified, Verify};
use mica_api::{ErrorKind, Result};
use mica_bucket::read_key_file;
use mica_node::units::format_size;

use super::names;
use crate::args::KeyCommand;
use crate::context::Context;
use crate::output::{busy, short_time, table, titled};

pub async fn gc(context: &Context, request: Collect, if_permitted: bool) -> Result<()> {
    let client = context.daemon().await?;
    let report: Collected = match busy("Collecting", client.post("gc", &request)).await {
        Err(error) if if_permitted && error.kind == ErrorKind::Forbidden => {
            let skipped = serde_json::json!({"permitted": false});
            return context.output.print(&skipped, |_| {
                "This node may not delete, so it leaves GC to another.".into()
            });
        }
        report => report?,
    };
    names::warn_of_skipped(&report.expired.skipped);
    names::warn_of_skipped(&report.expired_snapshots.skipped);
    context.output.print(&report, describe_collected)
}

fn describe_collected(report: &Collected) -> String {
    let Collected { deleted_objects, deleted_records, kept_objects, .. } = report;
    let verb = if report.dry_run { "Would free" } else { "Freed" };
    let [freed, kept] = [report.freed_bytes, report.kept_bytes].map(format_size);
    let compacted = match report.compacted_disks {
        0 => String::new(),
        count => format!(" Compacted {count} disks."),
    };
    let mut expired = String::new();
    for (noun, done) in
        [("expired disk", &report.expired), ("expired snapshot", &report.expired_snapshots)]
    {
        if !done.deleted.is_empty() {
            let verb = if report.dry_run { "Would delete" } else { "Deleted" };
            expired += &format!(" {verb} {}.", names::enumerate(noun, &done.deleted));
        }
    }
    format!(
        "{verb} {freed} in {deleted_objects} objects, and {deleted_records} old records. {kept} stay, in {kept_objects} objects.{compacted}{expired}"
    )
}

pub async fn verify(context: &Context, request: Verify) -> Result<()> {
    let client = context.daemon().await?;
    let report: Verified = busy("Verifying", client.post("verify", &request)).await?;
    context.output.print(&report, |it| {
        let row = |it: &Problem| {
            let range = it
                .offset
                .zip(it.length)
                .map_or("-".into(), |(offset, length)| format!("{offset}..{}", offset + length));
            [
                format!("{} {}", it.kind, it.name),
                it.point.clone().unwrap_or("-".into()),
                range,
                it.cause.clone(),
            ]
        };
        let depth = if request.data {
            "All data is intact."
        } else {
            "The structure is intact. --data also checks all data."
        };
        let intact = format!(
            "Checked {} disks and snapshots, with {} in {} objects. {depth}",
            it.names,
            format_size(it.bytes),
            it.objects
        );
        titled(
            ["DAMAGED", "POINT", "BYTES", "CAUSE"],
            it.problems.iter().map(row).collect(),
            &intact,
        )
    })?;
    let mut damaged: Vec<_> = report
        .problems
        .iter()
        .map(|problem| format!("{} \"{}\"", problem.kind, problem.name))
        .collect();
    damaged.dedup();
    match report.ok {
        true => Ok(()),
        false => Err(ErrorKind::Failed.error(format!("damage in {}. Put the objects back from a copy of the bucket, or fork an intact point with `disk create --from-disk DISK@POINT`.", damaged.join(", ")))),
    }
}

pub async fn key(context: &Context, command: KeyCommand) -> Result<()> {
    let (client, output) = (context.daemon().await?, &context.output);
    match command {
        KeyCommand::Ls => output.print(&client.get::<Vec<Key>>("keys").await?, |keys| {
            let row = |key: &Key| {
                [
                    key.id.clone(),
                    short_time(&key.added),
                    if key.in_use { "this node's" } else { "" }.into(),
                ]
            };
            titled(["ID", "ADDED", ""], keys.iter().map(row).collect(), "")
        }),
        KeyCommand::Add { file } => {
            let added: Key = client.post("keys", &AddKey { key: read_key_file(&file)? }).await?;
            output.print(&added, |key| {
                format!("{} now opens the store, as key {}.", file.display(), key.id)
            })
        }
        KeyCommand::Remove { id } => {
            if id.is_empty() || !id.chars().all(|c| c.is_ascii_alphanumeric()) {
                return Err(ErrorKind::Usage
                    .error(format!("{id:?} is not the id of a key. See `mica key ls`.")));
            }
            output.confirm(&format!("stop key {id} from opening the store"))?;
            output.print(&client.delete::<Vec<Key>>(&format!("keys/{id}")).await?, |_| {
                format!("Removed key {id}. Daemons that run with it go on, and need another at their next start.")
            })
        }
    }
}

pub async fn doctor(context: &Context) -> Result<()> {
    let mut checks = mica_node::doctor(
        &context.root,
        context.config.store.as_deref(),
        context.config.access.clone(),
    )
    .await?;
    checks.extend(check_peers(context).await);
    context.output.print(&checks, |checks| {
        table(checks.iter().map(|check| {
            [
                if check.warning {
                    "note"
                } else if check.ok {
                    "ok"
                } else {
                    "FAILED"
                }
                .into(),
                check.check.clone(),
                check.detail.clone(),
            ]
        }))
    })?;
    checks
        .into_iter()
        .find(|check| !check.ok)
        .map_or(Ok(()), |check| Err(ErrorKind::Failed.error(check.detail)))
}

/// Only a daemon has the node's port and key. One of release 1 lacks the route, and has no peers.
async fn check_peers(context: &Context) -> Vec<Check> {
    match context.running().await {
        Ok(Some((client, _))) => client.post("doctor/peers", &()).await.unwrap_or_default(),
        _ if context.peers.listen.is_none() => Vec::new(),
        _ => {
            let cause = "they are checked only while the daemon runs. Run `mica service start`.";
            vec![Check::advice("peers", Err(cause.into()))]
        }
    }
}
