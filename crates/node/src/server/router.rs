//! The path of a request: who is admitted, which route serves it, and how that answers.

use std::os::fd::AsFd;
use std::sync::Arc;

use axum::extract::connect_info::{ConnectInfo, Connected};
use axum::extract::{RawPathParams, Request, State};
use axum::http::header::{ACCEPT, CONTENT_TYPE, USER_AGENT};
use axum::http::{HeaderMap, Method, StatusCode};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, on};
use axum::serve::IncomingStream;
use axum::{Extension, Json, RequestPartsExt, Router};
use mica_api::client::CLI_USER_AGENT;
use mica_api::{ErrorKind, Result};
use mica_linux::accounts::Caller;
use tokio::net::UnixListener;

use super::call::{Call, Server};
use super::operations::Submission;
use super::progress::Meter;
use super::table::{Handler, PLAIN_TEXT, Route, invalid, read_body};
use super::{audited, routes, volume_plugin};
use crate::audit::{Act, callers};
use crate::failure::Audience;

/// Serves the API until `stop` completes, and then until the running requests have ended.
pub async fn serve(
    listener: UnixListener,
    server: Arc<Server>,
    stop: impl Future<Output = ()> + Send + 'static,
) {
    let add = |router: Router<_>, route: Route| {
        let filter = MethodFilter::try_from(route.method.clone()).expect("it is a known method");
        let (path, route) = (route.path.clone(), Arc::new(route));
        let handler = move |State(server), Extension(caller), Extension(process), request| async move {
            answer(&route, server, caller, process, request).await
        };
        router.route(&path, on(filter, handler))
    };
    let unknown = async |headers: HeaderMap| {
        let remedy = audience(&headers)
            .pick("If mica was upgraded, run `mica service restart`.", "See /v1/openapi.json.");
        ErrorKind::NotFound.error(format!("the daemon has no such route. {remedy}"))
    };
    let other_method = async || {
        let error = ErrorKind::Usage.error("the route has no such method. See /v1/openapi.json.");
        (StatusCode::METHOD_NOT_ALLOWED, error)
    };
    let router = (routes::table().0.into_iter().fold(volume_plugin::routes(), add))
        .fallback(unknown)
        .method_not_allowed_fallback(other_method)
        .layer(middleware::from_fn(run_to_the_end))
        .layer(middleware::from_fn_with_state(server.clone(), admit))
        .with_state(server)
        .layer(middleware::from_fn(volume_plugin::watch_for_hang_up))
        .into_make_service_with_connect_info::<Credentials>();
    let _ = axum::serve(listener, router).with_graceful_shutdown(stop).await;
}

fn audience(headers: &HeaderMap) -> Audience {
    let is_cli = headers.get(USER_AGENT).is_some_and(|agent| agent == CLI_USER_AGENT);
    if is_cli { Audience::CommandLine } else { Audience::Api }
}

async fn answer(
    route: &Route,
    server: Arc<Server>,
    caller: Caller,
    process: callers::Connected,
    request: Request,
) -> Result<Response> {
    let (mut parts, body) = request.into_parts();
    let parameters = parts.extract::<RawPathParams>().await.map_err(invalid)?;
    let target = parameters.iter().next().map(|(_, value)| value.into()).unwrap_or_default();
    let (meter, uri, audience) = (Meter::default(), &parts.uri, audience(&parts.headers));
    let call =
        Call { server: server.clone(), caller, process, audience, target, meter: meter.clone() };
    let act = |call: &Call| Act::new(process.via("api"), &route.id, &call.target);
    match &route.handler {
        Handler::Stream(handler) => {
            let as_text = route.reply.is_text()
                && parts.headers.get(ACCEPT).is_some_and(|wanted| wanted == PLAIN_TEXT);
            let content_type = if as_text { PLAIN_TEXT } else { route.reply.content_type() };
            let reply = if route.method == Method::GET {
                handler(call, uri, body)?.await?
            } else {
                let (audit, act) = (server.node.storage.audit(), act(&call));
                let prepare = |body| handler(call, uri, body);
                audited::stream(audit, act, (route, uri, body), prepare).await?
            };
            Ok(([(CONTENT_TYPE, content_type)], reply).into_response())
        }
        Handler::Json(handler) if route.method == Method::GET => {
            Ok(Json(handler(call, uri, Vec::new())?.await?).into_response())
        }
        Handler::Json(handler) => {
            let body = read_body(body).await?;
            let submission = Submission::of(&parts, &body)?;
            let act = act(&call).asking(audited::fields_of(&body));
            let (work, node) = (handler(call, uri, body)?, server.node.clone());
            let work =
                Box::pin(async move { audited::json(node.storage.audit(), act, work).await });
            server.operations.run(&*server.node.host, submission, meter, work).await
        }
    }
}

/// Who is at the other end of a connection. It is `None` if the kernel does not say.
#[derive(Clone)]
struct Credentials(Option<(Caller, callers::Connected)>);

impl Connected<IncomingStream<'_, UnixListener>> for Credentials {
    fn connect_info(stream: IncomingStream<'_, UnixListener>) -> Self {
        let process = stream.io().peer_cred().ok().map(|peer| callers::Connected {
            uid: peer.uid(),
            pid: peer.pid().and_then(|pid| pid.try_into().ok()).filter(|&pid| pid > 0),
        });
        Self(Caller::of(stream.io().as_fd()).ok().zip(process))
    }
}

/// Admits a request by its caller's credentials, whatever the socket's permissions are.
async fn admit(
    State(server): State<Arc<Server>>,
    ConnectInfo(Credentials(caller)): ConnectInfo<Credentials>,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    let Some((caller, process)) = caller.filter(|(caller, _)| server.node.group.admits(caller))
    else {
        let for_api = "only the daemon's user and the members of its group may use this socket.";
        let for_cli = server.node.root.forbidden();
        return Err(audience(request.headers()).pick(for_cli, ErrorKind::Forbidden.error(for_api)));
    };
    request.extensions_mut().insert(caller);
    request.extensions_mut().insert(process);
    Ok(next.run(request).await)
}

/// A request runs to its end even if its caller goes away, so that none is left half done.
async fn run_to_the_end(request: Request, next: Next) -> Response {
    let ended = tokio::spawn(next.run(request)).await;
    ended
        .unwrap_or_else(|_| ErrorKind::Unavailable.error("the daemon is stopping.").into_response())
}
