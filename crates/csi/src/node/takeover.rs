//! Attaching a volume's disk to this node, which may mean taking it from another.

use mica_api::types::{Attach, Attached, Info, NodeState};
use mica_api::{Error, ErrorKind, Name};
use tonic::Status;

use crate::access::Sharing;
use crate::daemon::{Daemon, Space, status_of};
use crate::parameters::Failover;
use crate::spec::Map;
use crate::{Result, fencing};

pub struct Attacher<'a> {
    pub daemon: &'a Daemon,
    pub name: &'a Name,
    pub sharing: Sharing,
    pub publish_context: &'a Map,
    /// What the volume's context says. The disk's label comes first, since only that can change.
    pub failover: Option<Failover>,
}

impl Attacher<'_> {
    pub async fn attach(&self) -> Result<Attached> {
        let read_only = self.sharing == Sharing::Readers;
        let held = match self.request(Attach { read_only, ..Attach::default() }).await {
            Err(error) if error.kind == ErrorKind::Held && !read_only => error,
            attached => return attached.map_err(status_of),
        };
        match self.sharing {
            // The orchestrator has not given up on this owner, so it keeps the disk however slow it is.
            Sharing::Migration => self.move_here().await.map_err(status_of),
            _ => self.replace_owner(held).await,
        }
    }

    async fn replace_owner(&self, held: Error) -> Result<Attached> {
        self.check_given_up(&self.daemon.show(Space::Disks, self.name).await?, &held)?;
        let refusal = match self.fail_over().await {
            Err(error) if error.kind == ErrorKind::Held => error,
            attached => return attached.map_err(status_of),
        };
        let disk = self.daemon.show_with_owner(self.name).await?;
        self.check_given_up(&disk, &held)?;
        if let Some(group) = disk.group() {
            let why = format!("the other members of its group \"{group}\" would lose writes too");
            return Err(self.waits(&why, &refusal));
        }
        if disk.owner_state == Some(NodeState::Up) {
            // An owner that answers need lose nothing. A move makes this node its mirror.
            self.move_here().await.map_err(status_of)?;
            return self.fail_over().await.map_err(status_of);
        }
        if Failover::of(&disk)?.or(self.failover).unwrap_or_default() == Failover::Lossless {
            return Err(self.waits("its failover is lossless and not last-commit", &refusal));
        }
        let forced = Attach { force: true, accept_loss: true, ..Attach::default() };
        let attached = self.request(forced).await.map_err(status_of)?;
        tracing::warn!("volume \"{}\" may have gone back to its last commit", self.name);
        Ok(attached)
    }

    fn waits(&self, why: &str, refusal: &Error) -> Status {
        Status::failed_precondition(format!(
            "the volume waits for its node, because {why}: {refusal} The command for that is `mica disk attach {}`, on this node.",
            self.name
        ))
    }

    fn check_given_up(&self, disk: &Info, held: &Error) -> Result<()> {
        let Some(owner) = &disk.owner else {
            // Another member of its group is held, and nobody has given up on that.
            return Err(status_of(held.clone()));
        };
        if *owner != self.daemon.status.node && !fencing::is_given_up(disk, self.publish_context) {
            return Err(Status::failed_precondition(format!(
                "the volume has changed hands since it was published to this node, so it stays where it is: {held}"
            )));
        }
        Ok(())
    }

    async fn fail_over(&self) -> mica_api::Result<Attached> {
        self.request(Attach { failover: true, ..Attach::default() }).await
    }

    async fn move_here(&self) -> mica_api::Result<Attached> {
        self.request(Attach { incoming: true, ..Attach::default() }).await
    }

    async fn request(&self, attach: Attach) -> mica_api::Result<Attached> {
        self.daemon.on_disk(self.name, "attach", &attach).await
    }
}
