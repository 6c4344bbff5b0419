//! The way of a request: who is admitted, which route serves it, and how that answers.

use std::os::fd::AsFd;
use std::sync::Arc;

use axum::extract::connect_info::{ConnectInfo, Connected};
use axum::extract::{RawPathParams, Request, State};
use axum::http::header::{ACCEPT, CONTENT_TYPE};
use axum::http::{Method, StatusCode};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, on};
use axum::serve::IncomingStream;
use axum::{Json, RequestPartsExt, Router};
use tokio::net::UnixListener;

use super::operations::Terms;
use super::progress::Meter;
use super::routes;
use super::service::Service;
use super::table::{Call, PLAIN_TEXT, Route, Serve, invalid, read_body};
use crate::caller::Caller;
use crate::volume::plugin;
use crate::{Error, ErrorKind, Result};

impl Route {
    async fn answer(&self, service: Arc<Service>, request: Request) -> Result<Response> {
        let (mut parts, body) = request.into_parts();
        let parameters = parts.extract::<RawPathParams>().await.map_err(invalid)?;
        let target = parameters.iter().next().map(|(_, value)| value.into()).unwrap_or_default();
        let caller = parts.extensions.remove().ok_or_else(|| service.node.root.forbidden())?;
        let (meter, uri) = (Meter::default(), &parts.uri);
        let call = Call { service: service.clone(), caller, target, meter: meter.clone() };
        match &self.serve {
            Serve::Stream(handler) => {
                let as_text = self.reply.is_text()
                    && parts.headers.get(ACCEPT).is_some_and(|wanted| wanted == PLAIN_TEXT);
                let content_type = if as_text { PLAIN_TEXT } else { self.reply.content_type() };
                Ok(([(CONTENT_TYPE, content_type)], handler(call, uri, body)?.await?)
                    .into_response())
            }
            Serve::Json(handler) if self.method == Method::GET => {
                Ok(Json(handler(call, uri, Vec::new())?.await?).into_response())
            }
            Serve::Json(handler) => {
                let body = read_body(body).await?;
                let terms = Terms::of(&parts, &body)?;
                service.operations.run(&service.node, terms, meter, handler(call, uri, body)?).await
            }
        }
    }
}

pub fn router(service: Arc<Service>) -> Router {
    let add = |router: Router<_>, route: Route| {
        let filter = MethodFilter::try_from(route.method.clone()).expect("it is a known method");
        let (path, route) = (route.path.clone(), Arc::new(route));
        let answer =
            move |State(service), request| async move { route.answer(service, request).await };
        router.route(&path, on(filter, answer))
    };
    let unknown = async || {
        ErrorKind::NotFound.error(
            "the daemon has no such route. If mica was upgraded, run `mica service restart`.",
        )
    };
    let other_method = async || {
        (
            StatusCode::METHOD_NOT_ALLOWED,
            ErrorKind::Usage.error("the route has no such method. See /v1/openapi.json."),
        )
    };
    (routes::table().0.into_iter().fold(plugin::routes(), add))
        .fallback(unknown)
        .method_not_allowed_fallback(other_method)
        .layer(middleware::from_fn(to_the_end))
        .layer(middleware::from_fn_with_state(service.clone(), admit))
        .with_state(service)
}

/// `None` if the kernel does not say who it is.
#[derive(Clone)]
pub struct Peer(Option<Caller>);

impl Connected<IncomingStream<'_, UnixListener>> for Peer {
    fn connect_info(stream: IncomingStream<'_, UnixListener>) -> Self {
        Self(Caller::of(stream.io().as_fd()).ok())
    }
}

/// Goes by the peer's credentials, whatever the socket's permissions are.
async fn admit(
    State(service): State<Arc<Service>>,
    ConnectInfo(Peer(caller)): ConnectInfo<Peer>,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    let caller = caller.filter(|caller| service.node.devices.group.admits(caller));
    request.extensions_mut().insert(caller.ok_or_else(|| service.node.root.forbidden())?);
    Ok(next.run(request).await)
}

/// A request runs to its end even if its caller goes away, so none is left half done.
async fn to_the_end(request: Request, next: Next) -> Response {
    let ended = tokio::spawn(next.run(request)).await;
    ended
        .unwrap_or_else(|_| ErrorKind::Unavailable.error("the daemon is stopping.").into_response())
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        (StatusCode::from_u16(self.kind.http_status()).unwrap_or_default(), Json(self))
            .into_response()
    }
}
