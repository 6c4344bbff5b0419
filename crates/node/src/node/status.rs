//! How a node and its disks are doing.

use mica_format::Id;
use mica_store::Subject;

use super::Node;
use crate::api::types::{DiskStatus, Status};
use crate::attachment::Attachment;
use crate::failure::{Audience, hints};
use crate::mount::record::Record;
use crate::mount::table;

const NO_BACKUP: &str =
    "The store is a folder inside the root, so it is no backup. Choose a bucket with --store.";

/// `None` stands for a run of GC.
pub(crate) fn describe_interrupted(subject: Option<Subject>) -> String {
    let held = subject.map_or("the right to run GC".into(), |subject| subject.to_string());
    format!("An interrupted operation still holds {held}, until this node reaches the store again.")
}

impl Node {
    /// Makes no request to the store.
    pub async fn status(&self) -> Status {
        let engine = self.engine().await;
        let known = self.file.lock().store.clone();
        let (([log_bytes, ephemeral_log_bytes], log_limit), mounts) =
            (engine.log_usage(), table::read());
        let embedded = known.as_ref().is_some_and(|known| known.url.is_none());
        let store_id = known.as_ref().and_then(|known| Id::parse(&known.id));
        let interrupted = engine.interrupted_operations().into_iter().map(describe_interrupted);
        let warnings: Vec<_> =
            embedded.then(|| NO_BACKUP.into()).into_iter().chain(interrupted).collect();
        Status {
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").into(),
            node: self.parts.holder.node.to_string(),
            host: self.parts.holder.host.clone(),
            root: self.root.path().into(),
            store: engine.store().url().into(),
            key_id: engine.store().key().zip(store_id).map(|(key, id)| key.slot_name(id)),
            store_id: known.map(|known| known.id).unwrap_or_default(),
            warning: (!warnings.is_empty()).then(|| warnings.join(" ")),
            log_bytes,
            ephemeral_log_bytes,
            log_limit,
            disks: engine
                .statuses()
                .into_iter()
                .map(|status| self.disk_status(&engine, status, &mounts))
                .collect(),
        }
    }

    pub(crate) fn disk_status(
        &self,
        engine: &mica_engine::Engine,
        mut status: mica_engine::DiskStatus,
        mounts: &[table::Entry],
    ) -> DiskStatus {
        let stopped =
            engine.disk(&status.name).and_then(|disk| disk.map_or(Ok(()), |it| it.check_running()));
        let hint = stopped.err().and_then(|it| hints::for_engine(&it, Audience::CommandLine));
        if let (Some(text), Some(hint)) = (&mut status.last_error, hint) {
            *text = format!("{text} {hint}");
        }
        let name = &status.name;
        let unoffered = self.fault_of(name);
        let unoffered =
            unoffered.or(self.check_no_dead_mount(name, mounts).err().map(|it| it.message));
        let mount = self.place_of(name).and_then(|place| mounts.iter().find(|it| it.is_on(&place)));
        let (attached, mountpoint) =
            (self.offered(name), mount.map(|entry| entry.dir.display().to_string()));
        let (link, unreadable) = match Attachment::decode(name, &status.attachment) {
            Ok(Attachment::File { link, .. }) => (link, None),
            other => (None, other.err()),
        };
        let unreadable = unreadable.or_else(|| Record::read(&self.root, name).err());
        let unoffered = unoffered.or(unreadable.map(|error| error.message));
        DiskStatus {
            mountpoint,
            ephemeral: status.is_ephemeral,
            link,
            ..DiskStatus::new(status, attached, unoffered)
        }
    }
}
