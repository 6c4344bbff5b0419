//! The routes. Each only translates between HTTP and the node.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post, put};
use axum::{Extension, Json, Router};
use futures::{StreamExt, stream};
use mica_engine::ImportBase;
use mica_engine::settings::Edit;
use mica_format::{Name, Space};
use mica_store::Subject;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::cache::{self, Unpin};
use super::image::{self, Piece};
use super::service::{self, Service};
use super::types::*;
use super::upkeep::{AddKey, Key};
use crate::caller::Caller;
use crate::node::Node;
use crate::{Error, ErrorKind, Result};

pub(super) type App = State<Arc<Service>>;
pub(super) type Reply<T> = Result<Json<T>>;

pub fn router(service: Arc<Service>) -> Router {
    let routes = Router::new()
        .route("/status", get(async |app: App| Json(app.node.status().await)))
        .route("/service", get(service::describe))
        .route("/service/stop", post(service::stop))
        .route("/service/restart", post(service::restart))
        .route("/store", put(service::use_store))
        .route("/store/usage", get(async |app: App| app.node.usage().await.map(Json)))
        .route(
            "/gc",
            post(async |app: App, Input(request)| app.node.collect(request).await.map(Json)),
        )
        .route(
            "/verify",
            post(async |app: App, Input(request)| app.node.verify(request).await.map(Json)),
        )
        .route("/keys", get(async |app: App| app.node.keys().await.map(Json)).post(add_key))
        .route("/keys/{id}", delete(remove_key))
        .route("/cache", get(async |app: App| Json(app.node.cache_info().await)))
        .route(
            "/cache/unpin",
            post(async |app: App, Input(Unpin { name })| app.node.unpin(&name).await.map(Json)),
        )
        .route("/cache/prune", post(async |app: App| Json(app.node.prune_cache().await)))
        .merge(super::stats::routes())
        .merge(names(Space::Disk, "/disks"))
        .route("/disks/{name}", put(create_disk))
        .route("/disks/{name}/attach", post(attach))
        .route("/disks/{name}/detach", post(detach))
        .route("/disks/{name}/mount", post(mount))
        .route(
            "/disks/{name}/unmount",
            post(async |app: App, Named(name)| app.node.unmount(&name).await.map(Json)),
        )
        .route(
            "/disks/{name}/mount/resume",
            post(async |app: App, Named(name)| app.node.remount(&name).await.map(Json)),
        )
        .route(
            "/disks/{name}/mount/suspend",
            post(async |app: App, Named(name)| app.node.suspend_mount(&name).await.map(Json)),
        )
        .route("/unmount", post(unmount_dir))
        .route(
            "/disks/{name}/persist",
            post(async |app: App, Named(name)| app.node.persist(&name).await.map(Json)),
        )
        .route("/disks/{name}/sync", post(sync))
        .route("/disks/{name}/history", get(history))
        .route(
            "/disks/{name}/undelete",
            post(async |app: App, Named(name)| app.node.undelete(&name).await.map(Json)),
        )
        .route("/disks/{name}/rollback", post(roll_back))
        .route("/disks/{name}/rescue", post(rescue))
        .route("/disks/{name}/resize", post(resize))
        .route("/disks/{name}/settings", post(set))
        .merge(names(Space::Snapshot, "/snapshots"))
        .route("/snapshots/{name}", put(create_snapshot))
        .route("/snapshots/{name}/image", put(import).get(export));
    let unknown = async || {
        ErrorKind::NotFound.error(
            "the daemon has no such route. If mica was upgraded, run `mica service restart`.",
        )
    };
    Router::new()
        .nest("/v1", routes)
        .fallback(unknown)
        .layer(middleware::from_fn(to_the_end))
        .layer(middleware::from_fn_with_state(service.clone(), service::admit))
        .with_state(service)
}

/// The routes that disks and snapshots have alike.
fn names(space: Space, path: &str) -> Router<Arc<Service>> {
    #[derive(Deserialize)]
    struct Filter {
        #[serde(default)]
        prefix: String,
    }
    let list = async move |app: App, filter: Query<Filter>| {
        app.node.list(space, &filter.prefix).await.map(Json)
    };
    let show =
        async move |app: App, Named(name)| app.node.show(&Subject { space, name }).await.map(Json);
    let delete = async move |app: App, Named(name)| {
        let deleted = Deleted { name: name.to_string(), deleted: true };
        app.node.delete(&Subject { space, name }).await.map(|()| Json(deleted))
    };
    let warm = async move |app: App, Named(name), Input(request)| {
        cache::warm(app, Subject { space, name }, request)
    };
    Router::new()
        .route(path, get(list))
        .route(&format!("{path}/{{name}}/warm"), post(warm))
        .route(&format!("{path}/{{name}}"), get(show).delete(delete))
}

/// An operation runs to its end even if its caller goes away, so none is left half done.
async fn to_the_end(request: Request, next: Next) -> Response {
    let ended = tokio::spawn(next.run(request)).await;
    ended.unwrap_or_else(|_| ErrorKind::Failed.error("the daemon is stopping.").into_response())
}

async fn create_disk(
    app: App,
    caller: Extension<Caller>,
    Named(name): Named,
    Input(request): Input<CreateDisk>,
) -> Reply<Info> {
    request.check_caller(&caller)?;
    app.node.create_disk(&name, &request).await.map(Json)
}

async fn attach(
    app: App,
    caller: Extension<Caller>,
    Named(name): Named,
    Input(request): Input<Attach>,
) -> Reply<Attached> {
    app.node.attach(&name, &request, &caller).await.map(Json)
}

async fn mount(
    app: App,
    Extension(caller): Extension<Caller>,
    Named(name): Named,
    Input(request): Input<Mount>,
) -> Reply<Mounted> {
    app.node.mount(&name, request, caller).await.map(Json)
}

async fn unmount_dir(app: App, Input(request): Input<Unmount>) -> Reply<Unmounted> {
    app.node.unmount_dir(&request.dir).await.map(Json)
}

async fn detach(app: App, Named(name): Named, Input(request): Input<Detach>) -> Reply<Committed> {
    app.node.detach(&name, request.discard).await.map(Json)
}

async fn sync(app: App, Named(name): Named) -> Reply<Committed> {
    app.node.sync(&name).await.map(Json)
}

async fn add_key(app: App, caller: Extension<Caller>, Input(request): Input<AddKey>) -> Reply<Key> {
    caller.check_administrator("add a key")?;
    app.node.add_key(request.key).await.map(Json)
}

async fn remove_key(app: App, caller: Extension<Caller>, id: Path<String>) -> Reply<Vec<Key>> {
    caller.check_administrator("remove a key")?;
    app.node.remove_key(&id).await.map(Json)
}

#[derive(Deserialize)]
struct Reach {
    #[serde(default)]
    all: bool,
}

async fn history(app: App, Named(name): Named, reach: Query<Reach>) -> Reply<Vec<RestorePoint>> {
    app.node.history(&name, reach.all).await.map(Json)
}

async fn roll_back(app: App, Named(name): Named, Input(request): Input<Rollback>) -> Reply<Info> {
    app.node.roll_back(&name, &request.to).await.map(Json)
}

async fn rescue(app: App, Named(name): Named, Input(request): Input<Rescue>) -> Reply<Info> {
    app.node.rescue(&name, &request.new_name.parse()?).await.map(Json)
}

async fn resize(app: App, Named(name): Named, Input(request): Input<Resize>) -> Reply<Info> {
    app.node.edit(&name, Edit::Resize(request.size)).await.map(Json)
}

async fn set(
    app: App,
    Named(name): Named,
    Input(pairs): Input<BTreeMap<String, String>>,
) -> Reply<Info> {
    app.node.edit(&name, Edit::Set(pairs.into_iter().collect())).await.map(Json)
}

async fn create_snapshot(
    app: App,
    Named(name): Named,
    Input(request): Input<CreateSnapshot>,
) -> Reply<Info> {
    app.node.create_snapshot(&request.disk.parse()?, &name, request.last_commit).await.map(Json)
}

async fn import(
    app: App,
    Named(name): Named,
    Query(options): Query<ImportOptions>,
    body: Body,
) -> Reply<Info> {
    let mut reader = image::Reader::new(body.into_data_stream());
    let imported = app.node.import(&name, options, &mut reader).await;
    tokio::spawn(reader.drain());
    imported.map(Json)
}

async fn export(app: App, Named(name): Named) -> Result<Body> {
    let export = app.node.engine().await.export(&name).await?;
    let data = export
        .data
        .map(|data| data.map(|(offset, bytes)| Piece::Data { offset, bytes }).map_err(Error::from));
    let pieces = data.chain(stream::iter([Ok(Piece::End { size: export.size_bytes })]));
    // Nothing follows an error, least of all the piece that says that the image is whole.
    let until_error = pieces.scan(false, |failed, piece| {
        std::future::ready((!std::mem::replace(failed, piece.is_err())).then_some(piece))
    });
    Ok(Body::from_stream(
        until_error.flat_map(|piece| stream::iter(image::encode(piece).map(Ok::<_, Infallible>))),
    ))
}

impl Node {
    async fn import(
        &self,
        name: &Name,
        options: ImportOptions,
        image: &mut image::Reader,
    ) -> Result<Info> {
        let snapshot = options.base.as_deref().map(str::parse).transpose()?;
        let base =
            snapshot.map(|snapshot| ImportBase { snapshot, is_rearranged: options.rearranged });
        let (_turn, engine) = (self.turn(Subject::snapshot(name)).await, self.engine().await);
        let mut import = engine.import(name, base.as_ref()).await?;
        let received = async {
            loop {
                match image.next().await? {
                    Piece::Data { offset, bytes } => import.write(offset, &bytes).await?,
                    Piece::End { size } => return Ok::<_, Error>(size),
                }
            }
        };
        let head = match received.await {
            Ok(size) => import.finish(size).await?,
            Err(error) => return Err(import.abandon(error).await),
        };
        Ok(self.unheld(&engine, Subject::snapshot(name), head))
    }
}

/// The name in the path.
pub(super) struct Named(pub Name);

impl<S: Send + Sync> FromRequestParts<S> for Named {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let Path(name) = Path::<String>::from_request_parts(parts, state)
            .await
            .map_err(|error| ErrorKind::Usage.error(error))?;
        Ok(Self(name.parse()?))
    }
}

/// A JSON body. An empty one stands for `{}`.
pub(super) struct Input<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Input<T> {
    type Rejection = Error;

    async fn from_request(request: Request, state: &S) -> Result<Self> {
        let body = Bytes::from_request(request, state)
            .await
            .map_err(|error| ErrorKind::Usage.error(error))?;
        let parsed = serde_json::from_slice(if body.is_empty() { b"{}" } else { &body });
        parsed
            .map(Self)
            .map_err(|error| ErrorKind::Usage.error(format!("the request is not valid: {error}.")))
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let status = match self.kind {
            ErrorKind::Failed => StatusCode::INTERNAL_SERVER_ERROR,
            ErrorKind::Usage => StatusCode::BAD_REQUEST,
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::Conflict | ErrorKind::Held => StatusCode::CONFLICT,
        };
        (status, Json(self)).into_response()
    }
}
