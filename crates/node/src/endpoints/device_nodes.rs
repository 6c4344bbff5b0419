//! A second device node for a disk's block device, at a path of the caller's choice, as in a jail.
//!
//! The kernel reuses device numbers, so the node may exist only while the disk has that very device.

use mica_api::ErrorKind;
use mica_api::types::Attach;
use mica_format::Name;
use mica_linux::accounts::{Caller, Owner};
use mica_linux::device_node::DeviceNode;
use serde::{Deserialize, Serialize};

use crate::failure::{Failure, Result};
use crate::helper::Job;
use crate::root::RecordFolder;

pub struct DeviceNodes(pub RecordFolder);

/// It lasts from the attach to the detach, and is saved before the node is made.
#[derive(Serialize, Deserialize)]
struct Record {
    #[serde(rename = "wanted")]
    node: DeviceNode,
    /// The device that the node was made for. It is `None` while there is no node.
    number: Option<u64>,
}

/// Returns the device node that the request asks for, once it is checked.
pub async fn requested_node(request: &Attach, caller: &Caller) -> Result<Option<DeviceNode>> {
    let Some(path) = &request.mknod else {
        return match request.owner {
            Some(_) => Err(Failure::worded(ErrorKind::Usage, |to| {
                format!("{} is for the node that {} makes.", to.option("owner"), to.option("mknod"))
            })),
            None => Ok(None),
        };
    };
    caller.check_administrator("make a device node")?;
    if !path.is_absolute() || path.file_name().is_none() {
        return Err(Failure::worded(ErrorKind::Usage, |to| {
            format!("{} takes the absolute path of the node to make.", to.option("mknod"))
        }));
    }
    let owner = request.owner.as_deref().map_or(Ok(caller.owner()), Owner::parse)?;
    Ok(Some(DeviceNode { path: Job::InspectNode(path.clone()).run().await?, owner }))
}

/// In each method, `number` is that of the disk's block device, if it has one.
impl DeviceNodes {
    pub async fn add(&self, name: &Name, node: DeviceNode, number: Option<u64>) -> Result<()> {
        let earlier = self.0.load::<Record>(name);
        if let Some(other) = earlier.as_ref().filter(|it| it.node.path != node.path) {
            let path = other.node.path.display();
            let message = format!("disk \"{name}\" has the node {path}. Detach it first.");
            return Err(Failure::new(ErrorKind::Conflict, message));
        }
        let made = self.make(name, node, number).await;
        if made.is_err() && earlier.is_none() {
            self.forget(name).await;
        }
        made
    }

    async fn make(&self, name: &Name, node: DeviceNode, number: Option<u64>) -> Result<()> {
        let Some(number) = number else { return Ok(()) };
        self.0.save(name, &Record { node: node.clone(), number: Some(number) })?;
        Job::MakeNode { node, number }.run().await
    }

    /// Makes the recorded node again, for a disk that has a device again.
    pub async fn restore(&self, name: &Name, number: Option<u64>) -> Result<()> {
        match self.0.load::<Record>(name) {
            Some(record) => self.make(name, record.node, number).await,
            None => Ok(()),
        }
    }

    /// Deletes the node, and keeps its record for [`Self::restore`].
    pub async fn remove(&self, name: &Name) {
        let Some(Record { node, number: Some(number) }) = self.0.load(name) else { return };
        let removed = Job::RemoveNode { path: node.path.clone(), number }.run::<()>().await;
        let saved = removed.and_then(|()| Ok(self.0.save(name, &Record { node, number: None })?));
        saved.unwrap_or_else(|error| tracing::error!("disk \"{name}\": {error}"));
    }

    /// Deletes the node and its record.
    pub async fn forget(&self, name: &Name) {
        if self.0.has(name) {
            self.remove(name).await;
            self.0.remove(name);
        }
    }

    /// Deletes the nodes whose devices did not outlive the previous daemon.
    pub async fn remove_stale(&self, number_of: impl Fn(&Name) -> Option<u64>) {
        for (name, record) in self.0.all::<Record>() {
            if record.number != number_of(&name) {
                self.remove(&name).await;
            }
        }
    }
}
