//! The protocol of Docker's volume plugins, which Podman speaks too. It shares the API's socket.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::Next;
use axum::response::Response;
use axum::routing::post;
use axum::{Extension, Router};
use mica_api::ErrorKind;
use mica_api::types::Info;
use mica_format::Name;
use mica_linux::accounts::Caller;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::audited::fields_of;
use super::call::Server;
use crate::audit::Act;
use crate::audit::callers::Connected;
use crate::failure::{Failure, Result};
use crate::volumes::{AUDIENCE, Volumes, no_volume};

/// How long `Get` waits for the store before it answers for a known volume from the root.
const STORE_PATIENCE: Duration = Duration::from_secs(5);
/// Docker waits a minute for `Get`.
const LONGER_THAN_DOCKER_WAITS: Duration = Duration::from_secs(70);

#[derive(Clone, Copy, Debug)]
enum Verb {
    Capabilities,
    Create,
    Remove,
    Mount,
    Unmount,
    Path,
    Get,
    List,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Request {
    name: String,
    opts: Option<BTreeMap<String, String>>,
    #[serde(rename = "ID")]
    id: String,
}

/// Gives the request a token that is cancelled when its caller hangs up. It has to be the outermost
/// layer, since the router's own layers let a request run on after that.
pub async fn watch_for_hang_up(mut request: axum::extract::Request, next: Next) -> Response {
    let hung_up = CancellationToken::new();
    request.extensions_mut().insert(hung_up.clone());
    let _cancel_when_dropped = hung_up.drop_guard();
    next.run(request).await
}

pub fn routes() -> Router<Arc<Server>> {
    use Verb::*;
    let reply = |outcome: Result<Value>| {
        let status =
            if outcome.is_ok() { StatusCode::OK } else { StatusCode::INTERNAL_SERVER_ERROR };
        let body = outcome.unwrap_or_else(|error| json!({"Err": error.message(AUDIENCE)}));
        (status, [(CONTENT_TYPE, "application/vnd.docker.plugins.v1+json")], body.to_string())
    };
    let activate = async move || reply(Ok(json!({"Implements": ["VolumeDriver"]})));
    let verbs = [Capabilities, Create, Remove, Mount, Unmount, Path, Get, List];
    verbs.into_iter().fold(
        Router::new().route("/Plugin.Activate", post(activate)),
        |routes, verb| {
            let serve = async move |server: State<Arc<Server>>,
                                    caller: Extension<Caller>,
                                    process: Extension<Connected>,
                                    hung_up: Extension<CancellationToken>,
                                    body: Bytes| {
                let work = Box::pin(handle(&server.node.volumes, verb, &caller, &body, &hung_up));
                reply(match verb {
                    Capabilities | Path | Get | List => work.await,
                    _ => server.node.storage.audit().record(act(verb, *process, &body), work).await,
                })
            };
            routes.route(&format!("/VolumeDriver.{verb:?}"), post(serve))
        },
    )
}

fn act(verb: Verb, process: Connected, body: &[u8]) -> Act {
    let fields = fields_of(body);
    let action = format!("{verb:?}").to_ascii_lowercase() + "Volume";
    Act::new(process.via("volume-plugin"), action, fields["Name"].as_str().unwrap_or_default())
        .asking(json!({"settings": fields["Opts"], "id": fields["ID"]}))
}

async fn handle(
    volumes: &Volumes,
    verb: Verb,
    caller: &Caller,
    body: &[u8],
    hung_up: &CancellationToken,
) -> Result<Value> {
    caller.check_administrator("use volumes")?;
    let request: Option<Request> = match body.trim_ascii() {
        // Docker sends a request again without its body if the daemon dies during it. It would take
        // an error to mean "no such volume", but takes a timeout as a failure.
        [] if matches!(verb, Verb::Get) => {
            let _ = timeout(LONGER_THAN_DOCKER_WAITS, hung_up.cancelled()).await;
            None
        }
        [] => None,
        body => serde_json::from_slice(body).map_err(|error| {
            Failure::new(ErrorKind::Usage, format!("the request is not valid: {error}."))
        })?,
    };
    let Request { name, opts, id } = request.unwrap_or_default();
    let done = |()| json!({});
    match verb {
        Verb::Capabilities => Ok(json!({"Capabilities": {"Scope": "global"}})),
        Verb::Create => volumes.create(&name.parse()?, opts.unwrap_or_default()).await.map(done),
        Verb::Remove => volumes.remove(&name.parse()?, hung_up).await.map(done),
        Verb::Mount => Ok(json!({"Mountpoint": volumes.mount(&name.parse()?, id, hung_up).await?})),
        Verb::Unmount => volumes.unmount(&name.parse()?, &id).await.map(done),
        Verb::Path => Ok(json!({"Mountpoint": volumes.folder(&name.parse()?).unwrap_or_default()})),
        Verb::Get => Ok(json!({"Volume": get_volume(volumes, &name.parse()?).await?})),
        Verb::List => {
            let all: Vec<_> =
                volumes.list().await?.iter().map(|it| describe_volume(volumes, it)).collect();
            Ok(json!({"Volumes": all}))
        }
    }
}

/// For a volume that the node knows, it fails only if the store says that the volume is gone.
async fn get_volume(volumes: &Volumes, name: &Name) -> Result<Value> {
    let describe = |volume: Option<Info>| {
        volume.map(|disk| describe_volume(volumes, &disk)).ok_or_else(|| no_volume(name))
    };
    let Some(known) = volumes.known.get(name) else {
        return describe(volumes.find(name).await?);
    };
    let error = match timeout(STORE_PATIENCE, volumes.find(name)).await {
        Ok(Ok(volume)) => return describe(volume),
        Ok(Err(error)) => error.message(AUDIENCE).to_owned(),
        Err(_) => "the store does not answer.".into(),
    };
    Ok(json!({
        "Name": name.as_str(),
        "Mountpoint": volumes.folder(name).unwrap_or_default(),
        "CreatedAt": known.created,
        "Status": {"error": error},
    }))
}

fn describe_volume(volumes: &Volumes, disk: &Info) -> Value {
    json!({
        "Name": disk.name,
        "Mountpoint": disk.name.parse().ok().and_then(|name| volumes.folder(&name)).unwrap_or_default(),
        "CreatedAt": disk.created,
        "Status": {"size": disk.size, "used_bytes": disk.used_bytes, "owner_host": disk.owner_host},
    })
}
