//! Requests to the daemon, and what their errors mean in CSI.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use mica_api::client::{CLI_USER_AGENT, Client};
use mica_api::types::{DiskStatus, Filter, Info, Show, Status as NodeStatus};
use mica_api::{Error, ErrorKind, Name};
use reqwest::{Method, RequestBuilder};
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use tonic::{Code, Status};

use crate::Result;

/// Finds the daemon's socket. That is done for each call, since the daemon may come after the driver.
pub type Socket = Arc<dyn Fn() -> SocketPath + Send + Sync>;

/// A path, with whatever has to stay open for that path to work.
pub struct SocketPath(pub Box<dyn AsRef<Path> + Send + Sync>);

impl AsRef<Path> for SocketPath {
    fn as_ref(&self) -> &Path {
        (*self.0).as_ref()
    }
}

#[derive(Clone, Copy)]
pub enum Space {
    Disks,
    Snapshots,
}

impl Display for Space {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(["disks", "snapshots"][*self as usize])
    }
}

/// The connection that one call uses.
pub struct Daemon {
    client: Client,
    /// The node as it was when the call began.
    pub status: NodeStatus,
}

impl Daemon {
    pub async fn connect(socket: Socket) -> Result<Self> {
        let socket = socket();
        let path = socket.as_ref().display().to_string();
        // An orchestrator shows errors to a person, so they should name commands and not routes.
        match Client::connect(socket, CLI_USER_AGENT).await {
            Ok(Some((client, status))) => Ok(Self { client, status }),
            Ok(None) => Err(Status::unavailable(format!(
                "no daemon answers on {path}. Start it, and let the driver see its state directory."
            ))),
            Err(error) if error.kind == ErrorKind::Forbidden => Err(status_of(error)),
            Err(error) => Err(Status::unavailable(error.message)),
        }
    }

    /// Returns the disk, if it was attached on this node when the call began.
    pub fn attached(&self, name: &Name) -> Option<&DiskStatus> {
        self.status.disks.iter().find(|disk| disk.name == name.as_str())
    }

    /// Returns the disk, if it is attached on this node now.
    pub async fn attached_now(&self, name: &Name) -> Result<Option<DiskStatus>> {
        let status: NodeStatus = self.get("status", &[("", ""); 0]).await?;
        Ok(status.disks.into_iter().find(|disk| disk.name == name.as_str()))
    }

    /// This does not wait for the disk's owner, so `owner_state` may be unknown.
    pub async fn show(&self, space: Space, name: &Name) -> Result<Info> {
        self.get(&format!("{space}/{name}"), &Show { skip_owner: true }).await
    }

    pub async fn find(&self, space: Space, name: &Name) -> Result<Option<Info>> {
        unless_missing(self.show(space, name).await)
    }

    pub async fn show_with_owner(&self, disk: &Name) -> Result<Info> {
        self.get(&format!("disks/{disk}"), &Show::default()).await
    }

    pub async fn list(&self, space: Space, filter: &Filter) -> Result<Vec<Info>> {
        self.get(&space.to_string(), filter).await
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str, query: &impl Serialize) -> Result<T> {
        self.send(self.client.request(Method::GET, path).query(query)).await.map_err(status_of)
    }

    /// If the name is taken, this returns what has it. The caller checks whether that will do.
    pub async fn create(
        &self,
        space: Space,
        name: &Name,
        request: &impl Serialize,
    ) -> Result<Info> {
        let request = self.client.request(Method::PUT, &format!("{space}/{name}")).json(request);
        match self.send(request).await {
            // An earlier call, whose driver was killed, may have got there first.
            Err(error) if error.kind == ErrorKind::Conflict => {
                self.find(space, name).await?.ok_or_else(|| status_of(error))
            }
            created => created.map_err(status_of),
        }
    }

    /// It succeeds if there is nothing to delete.
    pub async fn delete(&self, space: Space, name: &Name) -> Result<()> {
        let request = self.client.request(Method::DELETE, &format!("{space}/{name}"));
        if unless_missing(self.send::<IgnoredAny>(request).await.map_err(status_of))?.is_none() {
            // The daemon gives the same answer if the whole bucket is missing. A listing fails then.
            let filter = Filter { prefix: name.to_string(), ..Filter::default() };
            self.list(space, &filter).await.map_err(|it| Status::unavailable(it.message()))?;
        }
        Ok(())
    }

    pub async fn post<T: DeserializeOwned>(
        &self,
        path: &str,
        body: &impl Serialize,
    ) -> mica_api::Result<T> {
        self.send(self.client.request(Method::POST, path).json(body)).await
    }

    /// Posts to one of a disk's routes, and keeps the daemon's own kind of error.
    pub async fn on_disk<T: DeserializeOwned>(
        &self,
        name: &Name,
        action: &str,
        body: &impl Serialize,
    ) -> mica_api::Result<T> {
        self.post(&format!("disks/{name}/{action}"), body).await
    }

    /// A request whose answer is lost may have been carried out. Orchestrators assume that only of
    /// some codes, and `UNAVAILABLE` is one of them.
    async fn send<T: DeserializeOwned>(&self, request: RequestBuilder) -> mica_api::Result<T> {
        let lost = |_| ErrorKind::Unavailable.error("the daemon went away before it answered.");
        let response = request.send().await.map_err(lost)?;
        match response.status().is_success() {
            true => response.json().await.map_err(lost),
            false => Err(response.json().await.unwrap_or_else(lost)),
        }
    }
}

pub fn status_of(error: Error) -> Status {
    let code = match error.kind {
        ErrorKind::Usage => Code::InvalidArgument,
        ErrorKind::NotFound => Code::NotFound,
        ErrorKind::Conflict | ErrorKind::Held | ErrorKind::Refused => Code::FailedPrecondition,
        ErrorKind::Forbidden => Code::PermissionDenied,
        ErrorKind::Unavailable => Code::Unavailable,
        ErrorKind::Failed => Code::Internal,
    };
    Status::new(code, error.message)
}

/// Turns `NOT_FOUND` into `None`.
pub fn unless_missing<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(status) if status.code() == Code::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}
