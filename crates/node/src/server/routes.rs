//! The routes. Each only translates between HTTP and one of the node's parts.

use std::collections::BTreeMap;

use mica_api::ErrorKind;
use mica_api::daemon::metrics;
use mica_api::types::*;
use mica_bucket::Options;
use mica_engine::settings::Edit;
use mica_format::Space;
use mica_format::cipher::Secret;
use mica_store::Subject;

use super::call::{Call, Server};
use super::table::{Input, Media, Table, named, read_body};
use super::{events, openapi, peer_calls, streams};
use crate::attachments::eviction::evict;
use crate::catalog::request::{check_caller, settings};
use crate::catalog::{changes, deletions};
use crate::drain::drain;
use crate::failure::Failure;
use crate::last_runs::Run;
use crate::peers::{nodes, owners};
use crate::storage::drained;
use crate::{doctor, maintenance};

const IMAGE: Media = Media::Other("application/octet-stream");

pub fn table() -> Table {
    let mut table = Table::default();
    names(&mut table, Space::Disk, "Disk");
    names(&mut table, Space::Snapshot, "Snapshot");
    for add in
        [disks, attachments, snapshots, super::groups::routes, watching, node, peers, store, cache]
    {
        add(&mut table);
    }
    table
}

/// The routes that disks and snapshots have alike.
fn names(table: &mut Table, space: Space, title: &str) {
    let subject = move |call: &Call| call.name().map(|name| Subject { space, name });
    table.json(
        &format!("GET /{space}s list{title}s"),
        &format!("List the store's {space}s"),
        move |call, filter: Filter| async move {
            let mut found = call.reports.list(space, &filter, call.audience).await?;
            owners::describe(&*call.storage.engine().await, &filter.prefix, &mut found).await;
            Ok(found)
        },
    );
    table.json(
        &format!("GET /{space}s/{{name}} show{title}"),
        &format!("Describe a {space}"),
        move |call, Show { skip_owner }| async move {
            let mut found = [call.reports.show(&subject(&call)?, call.audience).await?];
            if !skip_owner {
                owners::describe(&*call.storage.engine().await, &call.target, &mut found).await;
            }
            let [found] = found;
            Ok(found)
        },
    );
    table.json(
        &format!("DELETE /{space}s/{{name}} delete{title}"),
        &format!("Delete a {space}"),
        move |call, ()| async move {
            call.catalog
                .delete(&subject(&call)?)
                .await
                .map(|()| Deleted { name: call.target, deleted: true })
        },
    );
    table.json(
        &format!("POST /{space}s/{{name}}/purge purge{title}"),
        &format!("Delete a {space} with its history"),
        move |call, ()| async move {
            call.catalog.purge(&subject(&call)?).await?;
            Ok(Deleted { name: call.target, deleted: true })
        },
    );
    table.json(
        &format!("POST /{space}s/{{name}}/undelete undelete{title}"),
        &format!("Restore a deleted {space}"),
        move |call, ()| async move { call.describe(call.catalog.undelete(subject(&call)?).await).await },
    );
    table.json(
        &format!("POST /delete-{space}s delete{title}s"),
        &format!("Delete the {space}s that have certain labels"),
        move |call, request: DeleteByLabel| async move {
            deletions::by_label(&call.storage, space, request, call.process.via("api")).await
        },
    );
    table.stream(
        &format!("POST /{space}s/{{name}}/warm warm{title}"),
        &format!("Download a {space} into the cache, until the caller goes away"),
        (Some(Media::Json(named::<Warm>)), Media::Lines(named::<Warming>)),
        move |call, (), body| async move {
            let request = Warm::from_body(&read_body(body).await?)?;
            Ok(streams::warm(subject(&call)?, call, request))
        },
    );
}

fn disks(table: &mut Table) {
    table.json(
        "PUT /disks/{name} createDisk",
        "Create an empty disk, a fork, or a cache of a device",
        async |call, request: CreateDisk| {
            check_caller(&request, &call.caller)?;
            let created = call.catalog.create_disk(&call.name()?, &request).await?;
            let info = call.describe(Ok(created.fork)).await?;
            Ok(Info { not_inherited: created.not_inherited, ..info })
        },
    );
    table.json(
        "POST /disks/{name}/resize resizeDisk",
        "Grow a disk",
        async |call, Resize { size }| peer_calls::edit(&call, Edit::Resize(size)).await,
    );
    table.json(
        "POST /disks/{name}/settings setDisk",
        "Change a disk's settings or labels",
        async |call, pairs: BTreeMap<String, String>| {
            peer_calls::edit(&call, settings(pairs.into_iter().collect())).await
        },
    );
    table.json(
        "GET /disks/{name}/history listPoints",
        "List a disk's restore points",
        async |call, History { all }| call.catalog.history(&call.name()?, all).await,
    );
    table.json(
        "POST /disks/{name}/rollback rollBackDisk",
        "Roll a disk back",
        async |call, Rollback { to, live, pinned }| {
            let rolled_back = match live {
                true => call.sandboxes.roll_back(&call.name()?, &to, pinned).await,
                false if pinned => Err(Failure::worded(ErrorKind::Usage, |to| {
                    format!("{} needs {}.", to.option("pinned"), to.option("live"))
                })),
                false => call.catalog.roll_back(&call.name()?, &to).await,
            };
            call.describe(rolled_back).await
        },
    );
    table.json(
        "POST /disks/{name}/rename renameDisk",
        "Give a detached disk and its history another name",
        async |call, RenameDisk { to }| {
            call.describe(
                crate::catalog::rename::rename(&call.catalog, &call.name()?, &to.parse()?).await,
            )
            .await
        },
    );
    table.json(
        "POST /disks/{name}/rescue rescueDisk",
        "Make a new disk of a fenced or failed disk's local data",
        async |call, Rescue { new_name }| {
            let name = call.watch_upload().await?;
            call.describe(call.catalog.rescue(&name, &new_name.parse()?).await).await
        },
    );
}

fn attachments(table: &mut Table) {
    table.json(
        "POST /disks/{name}/attach attachDisk",
        "Attach a disk to this node",
        async |call, request: Attach| {
            call.attachments.attach(&call.name()?, &request, &call.caller).await
        },
    );
    table.json(
        "POST /disks/{name}/detach detachDisk",
        "Save everything and detach a disk",
        async |call, Detach { discard }| {
            call.attachments.detach(&call.watch_upload().await?, discard).await
        },
    );
    table.json(
        "POST /disks/{name}/discard-superseded discardSuperseded",
        "Detach a fenced disk whose new owner has every flushed write",
        async |call, ()| call.attachments.discard_superseded(&call.name()?).await,
    );
    table.json(
        "POST /disks/{name}/cancel-move cancelMove",
        "Call off a disk's move to or from this node",
        async |call, CancelMove { force }| call.attachments.cancel_move(&call.name()?, force).await,
    );
    table.json(
        "POST /disks/{name}/evict evictDisk",
        "Take a disk from a node that is lost or no longer needs it",
        async |call, request: Evict| evict(&call.attachments, &call.name()?, &request).await,
    );
    table.json(
        "POST /disks/{name}/sync syncDisk",
        "Save everything and stay attached",
        async |call, ()| peer_calls::sync(&call).await,
    );
    table.json(
        "POST /disks/{name}/persist persistDisk",
        "Make an ephemeral disk an ordinary one",
        async |call, ()| call.attachments.persist(&call.watch_upload().await?).await,
    );
    table.json(
        "POST /disks/{name}/mount mountDisk",
        "Attach a disk and mount its filesystem",
        async |call, request: Mount| {
            call.mounts.mount(&call.name()?, request, call.caller.clone()).await
        },
    );
    table.json(
        "POST /disks/{name}/unmount unmountDisk",
        "Unmount and detach a disk",
        async |call, ()| call.mounts.unmount(&call.watch_upload().await?).await,
    );
    table.json(
        "POST /unmount unmountFolder",
        "Unmount the disk that is on a directory",
        async |call, Unmount { dir }| call.mounts.unmount_dir(&dir).await,
    );
    table.json(
        "POST /disks/{name}/mount/suspend suspendMount",
        "Unmount a disk, and remember where it was",
        async |call, ()| call.mounts.suspend(&call.watch_upload().await?).await,
    );
    table.json(
        "POST /disks/{name}/mount/resume resumeMount",
        "Mount a disk where it was",
        async |call, ()| call.mounts.resume(&call.name()?).await,
    );
}

fn snapshots(table: &mut Table) {
    table.json(
        "PUT /snapshots/{name} createSnapshot",
        "Take a snapshot of a disk",
        async |call, request: CreateSnapshot| {
            let name = call.name()?;
            if let Some(taken) = call.sandboxes.snapshot(&name, &request).await? {
                return call.describe(Ok(taken)).await;
            }
            call.describe(call.catalog.create_snapshot(&name, request).await).await
        },
    );
    table.json(
        "POST /snapshots/{name}/settings setSnapshot",
        "Change a snapshot's protection, expiry or labels",
        async |call, pairs: BTreeMap<String, String>| {
            let edit = settings(pairs.into_iter().collect());
            call.describe(call.catalog.edit_snapshot(&call.name()?, edit).await).await
        },
    );
    table.json(
        "POST /snapshots/{name}/persist persistSnapshot",
        "Upload a snapshot that only this node has",
        async |call, PersistSnapshot { replace }| {
            call.describe(call.sandboxes.persist(&call.name()?, replace).await).await
        },
    );
    table.stream(
        "PUT /snapshots/{name}/image importSnapshot",
        "Make a snapshot of a sparse image",
        (Some(IMAGE), Media::Json(named::<Info>)),
        streams::import,
    );
    table.stream(
        "GET /snapshots/{name}/image exportSnapshot",
        "Get a snapshot or its changes as a sparse image",
        (None, IMAGE),
        streams::export,
    );
    table.json(
        "GET /diff listChanges",
        "List the ranges in which two snapshots or restore points differ",
        async |call, query: DiffQuery| changes::diff(&*call.storage.engine().await, query).await,
    );
}

fn watching(table: &mut Table) {
    table.json("GET /status showStatus", "The node and its attached disks", async |call, ()| {
        Ok(call.reports.status(call.audience).await)
    });
    table.json(
        "GET /health checkHealth",
        "The disks that need attention",
        async |call, Lag { max_lag_ms }| {
            Ok(call.reports.status(call.audience).await.health(max_lag_ms))
        },
    );
    table.json(
        "GET /activity showActivity",
        "The running totals of all disks",
        async |call, ()| Ok(call.reports.activity().await),
    );
    table.json(
        "GET /ages showAges",
        "How old the last snapshots, copies, GC and verification are",
        async |call, ()| Ok(call.reports.ages().await),
    );
    table.stream(
        "GET /metrics showMetrics",
        "The running totals, for Prometheus",
        (None, Media::Other(metrics::CONTENT_TYPE)),
        async |call, (), _| Ok(call.reports.metrics().await.into()),
    );
    table.stream(
        "GET /events streamEvents",
        "What happens to the node's disks",
        (None, Media::Lines(named::<Event>)),
        async |call, (), _| Ok(events::stream(call)),
    );
    table.json(
        "GET /operations listOperations",
        "List running operations, and ended ones that had a key or ran in the background",
        async |call, ()| Ok(call.server.operations.list()),
    );
    table.json(
        "GET /operations/{id} showOperation",
        "An operation's progress or result",
        async |call, wait: Wait| {
            let Server { operations, control, .. } = &*call.server;
            Ok(operations.show(&call.target, wait, control.is_ending.wait()).await?)
        },
    );
    table.json(
        "GET /audit listAudit",
        "Who has asked this node for which change, and how that ended",
        async |call, query: AuditQuery| {
            call.caller.check_administrator("read the audit log")?;
            Ok(call.storage.audit().read(query).await?)
        },
    );
    table.json("GET /openapi.json showOpenApi", "This document", async |_, ()| {
        Ok(openapi::document(&self::table()))
    });
}

fn node(table: &mut Table) {
    table.json("POST /drain drainNode", "Detach every disk", async |call, request: Drain| {
        let mut disks = call.storage.engine().await.disks();
        disks.retain(|disk| !disk.is_ephemeral());
        call.meter.watch_uploads(&disks);
        Ok(drain(&call.server.node, request, call.audience).await)
    });
    table.json(
        "POST /undrain undrainNode",
        "Let a drained node be a mirror again",
        async |call, ()| {
            drained::clear(&call.root, &*call.storage.engine().await)?;
            Ok(call.reports.status(call.audience).await)
        },
    );
    table.json(
        "POST /doctor checkNode",
        "Check the kernel, the state directory, the store and the peers",
        async |call, ()| {
            let store = call.storage.store().await;
            let mut checks = doctor::check_node(&call.root, store, call.audience).await;
            checks.extend(nodes::check(call.storage.engine().await.peers()).await);
            Ok(checks)
        },
    );
    table.json("GET /service showService", "How the daemon was started", async |call, ()| {
        Ok(call.server.control.describe())
    });
    table.json("POST /service/stop stopService", "Stop the daemon", async |call, request: Stop| {
        call.caller.check_administrator("stop the daemon")?;
        call.server.control.stop(&call, request, call.audience).await
    });
    table.json(
        "POST /service/restart restartService",
        "Replace the daemon with another program",
        async |call, request: WithPeers<Restart>| {
            call.caller.check_administrator("restart the daemon")?;
            call.server.control.restart(&call, request).await
        },
    );
}

fn peers(table: &mut Table) {
    table.json("GET /nodes listNodes", "List the store's nodes", async |call, ()| {
        nodes::list(&*call.storage.engine().await).await
    });
    table.json("DELETE /nodes/{id} forgetNode", "Forget a node that is gone", async |call, ()| {
        call.caller.check_administrator("forget a node")?;
        nodes::forget(&*call.storage.engine().await, &call.target).await
    });
    table.json(
        "POST /doctor/peers checkPeers",
        "Check that the peers can be reached both ways",
        async |call, ()| Ok(nodes::check(call.storage.engine().await.peers()).await),
    );
}

fn store(table: &mut Table) {
    table.json(
        "PUT /store useStore",
        "Move the node to another store",
        async |call, request: UseStore<Options>| {
            call.server.control.use_store(&call, request, &call.caller).await
        },
    );
    table.json(
        "GET /store/usage showUsage",
        "The store's size, and an estimate of its bill",
        async |call, prices: Prices| {
            let prices = prices.or(call.prices.clone());
            maintenance::usage(&*call.storage.engine().await, prices).await
        },
    );
    table.json(
        "GET /store/usage/shares showShares",
        "The store's exclusive and shared bytes, by disk or by label",
        async |call, UsageBy { by }| crate::shares::measure(&call.storage.store().await, &by).await,
    );
    table.json(
        "POST /store/copy copyStore",
        "Copy disks and snapshots to another store",
        super::copy::run,
    );
    table.json("POST /gc collect", "Delete what nothing needs", async |call, request: Collect| {
        let store = call.storage.store().await;
        call.meter.watch_requests(store.clone());
        let collected = maintenance::collect(&call.storage, request).await?;
        if !collected.dry_run {
            call.reports.last_runs.record(&store, Run::Gc).await;
        }
        Ok(collected)
    });
    table.json(
        "POST /verify verify",
        "Check disks and snapshots in the store",
        async |call, request: Verify| {
            let report = |done, total| call.meter.count_names(done, total);
            let (engine, is_of_all) = (call.storage.engine().await, request.name.is_none());
            let verified = maintenance::verify(&engine, request, report).await?;
            if is_of_all {
                let problems = verified.problems.len() as u64;
                call.reports.last_runs.record(engine.store(), Run::Verify { problems }).await;
            }
            Ok(verified)
        },
    );
    table.json("GET /keys listKeys", "List the keys that open the store", async |call, ()| {
        call.keys.list().await
    });
    table.json(
        "POST /keys addKey",
        "Let another key open the store",
        async |call, AddKey { key }| {
            call.caller.check_administrator("add a key")?;
            call.keys.add(Secret(key)).await
        },
    );
    table.json(
        "DELETE /keys/{id} removeKey",
        "Stop a key from opening the store",
        async |call, ()| {
            call.caller.check_administrator("remove a key")?;
            call.keys.remove(&call.target).await
        },
    );
}

fn cache(table: &mut Table) {
    table.json(
        "GET /cache showCache",
        "How full the cache is, and what is pinned",
        async |call, ()| Ok(call.cache.info(&*call.storage.engine().await).await),
    );
    table.json("POST /cache/prune pruneCache", "Drop all that is not pinned", async |call, ()| {
        Ok(call.cache.prune(&*call.storage.engine().await).await)
    });
    table.json(
        "POST /cache/unpin unpin",
        "Let a disk or a snapshot be evicted again",
        async |call, Unpin { name }| call.cache.unpin(&*call.storage.engine().await, &name).await,
    );
    table.json("GET /cache/classes listClasses", "List the IO classes", async |call, ()| {
        Ok(call.cache.classes())
    });
    table.json(
        "PUT /cache/classes loadClasses",
        "Replace the IO classes",
        async |call, Rules { text }| {
            call.caller.check_administrator("change the IO classes")?;
            call.cache.replace_classes(text).await
        },
    );
    table.json(
        "GET /stats showNodeStats",
        "What the cache has done for all disks",
        async |call, ()| call.cache.stats(&*call.storage.engine().await, None, false).await,
    );
    table.json(
        "POST /stats/reset resetNodeStats",
        "Return the statistics, and reset them",
        async |call, ()| call.cache.stats(&*call.storage.engine().await, None, true).await,
    );
    table.json(
        "GET /disks/{name}/stats showDiskStats",
        "What the cache has done for a disk",
        async |call, ()| {
            call.cache.stats(&*call.storage.engine().await, Some(&call.name()?), false).await
        },
    );
    table.json(
        "POST /disks/{name}/stats/reset resetDiskStats",
        "Return the statistics, and reset them",
        async |call, ()| {
            call.cache.stats(&*call.storage.engine().await, Some(&call.name()?), true).await
        },
    );
}
