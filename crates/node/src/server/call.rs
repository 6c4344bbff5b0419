//! What a route is given to work with.

use std::ops::Deref;
use std::sync::Arc;

use mica_api::types::Info;
use mica_format::Name;
use mica_linux::accounts::Caller;

use super::control::Control;
use super::operations::Operations;
use super::progress::Meter;
use crate::audit::callers::Connected;
use crate::catalog::Changed;
use crate::failure::{Audience, Result};
use crate::node::Node;

/// What all requests share.
pub struct Server {
    pub node: Arc<Node>,
    pub control: Control,
    pub operations: Operations,
}

/// One request. It dereferences to the node.
pub struct Call {
    pub server: Arc<Server>,
    pub caller: Caller,
    pub process: Connected,
    pub audience: Audience,
    /// The value of the `{…}` in the route's path.
    pub target: String,
    pub meter: Meter,
}

impl Call {
    pub fn name(&self) -> Result<Name> {
        Ok(self.target.parse()?)
    }

    /// Returns the disk's name, and makes its upload the operation's progress.
    pub async fn watch_upload(&self) -> Result<Name> {
        let name = self.name()?;
        if let Ok(Some(disk)) = self.storage.engine().await.disk(&name) {
            self.meter.watch_uploads(&[disk]);
        }
        Ok(name)
    }

    /// Makes the reply to a request that has changed a disk or a snapshot.
    pub async fn describe(&self, changed: Result<Changed>) -> Result<Info> {
        Ok(self.reports.show_changed(changed?, self.audience).await)
    }
}

impl Deref for Call {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.server.node
    }
}
