//! What a front end implements, and what it is given to work with.

use std::sync::Arc;

use async_trait::async_trait;
use mica_api::ErrorKind;
use mica_api::types::Attached;
use mica_format::Name;
use mica_linux::accounts::Group;
use mica_linux::block_device::BlockDevice;
use mica_linux::busy;
use mica_queue::Queues;
use mica_store::host::Host;

use super::attachment::Attachment;
use crate::failure::{Failure, Result};
use crate::keeper::Keeper;
use crate::root::Root;

/// What all front ends of a node share.
pub struct Resources {
    pub root: Root,
    pub node_id: String,
    /// Its members may use the endpoints.
    pub group: Group,
    pub host: Arc<dyn Host>,
    pub queues: Arc<Queues>,
    pub keeper: Arc<Keeper>,
}

/// Where a guest reaches one attached disk: a socket, a block device or a file.
#[async_trait]
pub trait Endpoint: Send + Sync {
    fn describe(&self) -> Attached;

    /// Returns what to store so that the endpoint comes back at the same address, if that is more
    /// exact than what was asked for.
    fn bound_to(&self) -> Option<Attachment> {
        None
    }

    fn device(&self) -> Option<&BlockDevice> {
        None
    }

    /// Describes what the guest has done wrong, for the disk's status.
    fn fault(&self) -> Option<String> {
        None
    }

    /// Tells the guest that the disk has grown.
    async fn announce_size(&self, _size_bytes: u64) -> NewSize {
        NewSize::Visible
    }

    /// Fails if a path leads to the endpoint that could lead to another disk once it is closed.
    async fn check_unbound(&self) -> Result<()> {
        Ok(())
    }

    /// Fails if a guest is using the endpoint. Otherwise [`Self::close`] has to follow.
    async fn release(&self) -> Result<()> {
        Ok(())
    }

    /// Removes the endpoint. Once it returns, no request can reach the disk. Unless it
    /// `was_released`, a guest may still be using it, and gets errors.
    async fn close(&self, was_released: bool);

    /// Gives the keeper whatever it still lacks for the next daemon to resume the endpoint.
    async fn hand_over(&self) {}

    /// Called once a new daemon serves, when the previous daemon's guests may reconnect.
    fn expect_guest(&self) {}
}

/// Whether the guest sees a disk's new size.
pub enum NewSize {
    Visible,
    /// It does not yet. The text tells the user what to do.
    Pending(String),
    /// It will only see it on a new endpoint.
    NeedsReopen,
}

pub fn in_use(disk: &Name, users: &[String]) -> Failure {
    let users = busy::list(users);
    let message = format!("disk \"{disk}\" is in use by {users}. End that, and try again.");
    Failure::new(ErrorKind::Conflict, message)
}
