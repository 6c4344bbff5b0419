//! What a route is, and the table from which both the router and the OpenAPI document are made.

use std::any::TypeId;

use axum::body::Body;
use axum::extract::Query;
use axum::http::{Method, Uri};
use futures::FutureExt;
use futures::future::BoxFuture;
use mica_api::daemon::metrics;
use mica_api::{Error, ErrorKind, Result};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::call::Call;
use crate::failure;

const MAX_BODY_BYTES: usize = 2 << 20;
pub const PLAIN_TEXT: &str = "text/plain";

pub type Describe = fn(&mut SchemaGenerator) -> Schema;

/// The kind of a request's or a reply's body.
#[derive(Clone, Copy)]
pub enum Media {
    Json(Describe),
    /// One JSON value on each line, sent as each becomes known.
    Lines(Describe),
    Other(&'static str),
}

impl Media {
    pub fn content_type(self) -> &'static str {
        match self {
            Self::Json(_) => "application/json",
            Self::Lines(_) => "application/x-ndjson",
            Self::Other(content_type) => content_type,
        }
    }

    /// Whether a caller may ask for it as [`PLAIN_TEXT`]. Browsers and generators of clients know
    /// that type, and not the more exact one.
    pub fn is_text(self) -> bool {
        matches!(self, Self::Lines(_) | Self::Other(metrics::CONTENT_TYPE))
    }
}

pub type Work<T> = BoxFuture<'static, Result<T>>;
/// Parses the URI and the body, and returns the work, which has not started yet.
type Begin<B, T> = Box<dyn Fn(Call, &Uri, B) -> Result<Work<T>> + Send + Sync>;

pub enum Handler {
    /// It runs as an operation, unless its method is GET.
    Json(Begin<Vec<u8>, Value>),
    Stream(Begin<Body, Body>),
}

pub struct Route {
    pub method: Method,
    pub path: String,
    pub id: String,
    pub summary: String,
    pub query: Option<Describe>,
    pub body: Option<Media>,
    pub reply: Media,
    pub handler: Handler,
}

#[derive(Default)]
pub struct Table(pub Vec<Route>);

/// What a route takes, in its body or its query. `()` is nothing.
pub trait Input: DeserializeOwned + JsonSchema + 'static {
    fn describe() -> Option<Describe> {
        (TypeId::of::<Self>() != TypeId::of::<()>()).then_some(Self::json_schema)
    }

    /// An empty body stands for `{}`.
    fn from_body(body: &[u8]) -> Result<Self> {
        let body = match body.trim_ascii() {
            b"" | b"{}" | b"null" if Self::describe().is_none() => b"null",
            _ if Self::describe().is_none() => return Err(invalid("this route takes no body")),
            [] => &b"{}"[..],
            body @ [b'{', ..] => body,
            _ => return Err(invalid("it is not a JSON object")),
        };
        serde_json::from_slice(body).map_err(invalid)
    }

    fn from_query(uri: &Uri) -> Result<Self> {
        match Self::describe() {
            Some(_) => Query::try_from_uri(uri).map(|query| query.0).map_err(invalid),
            None if uri.query().is_some_and(|query| !query.is_empty()) => {
                Err(invalid("this route takes no query"))
            }
            None => Self::from_body(&[]),
        }
    }
}

impl<T: DeserializeOwned + JsonSchema + 'static> Input for T {}

pub fn invalid(cause: impl std::fmt::Display) -> Error {
    ErrorKind::Usage.error(format!("the request is not valid: {cause}."))
}

pub fn named<T: JsonSchema>(generator: &mut SchemaGenerator) -> Schema {
    generator.subschema_for::<T>()
}

pub async fn read_body(body: Body) -> Result<Vec<u8>> {
    let bytes = axum::body::to_bytes(body, MAX_BODY_BYTES).await;
    bytes.map(Into::into).map_err(|_| invalid("it is cut short, or longer than 2 MiB"))
}

impl Table {
    /// Adds a route. `line` is its method, its path and its id in the OpenAPI document. A GET has
    /// its input in the query.
    pub fn json<I: Input, O: Serialize + JsonSchema, F>(
        &mut self,
        line: &str,
        summary: &str,
        handler: impl Fn(Call, I) -> F + Send + Sync + 'static,
    ) where
        F: Future<Output = failure::Result<O>> + Send + 'static,
    {
        let is_get = line.starts_with("GET");
        let encode =
            |reply: O| serde_json::to_value(reply).map_err(|error| ErrorKind::Failed.error(error));
        let handler = Handler::Json(Box::new(move |call: Call, uri, body| {
            let input = if is_get {
                I::from_query(uri)
            } else {
                <()>::from_query(uri).and_then(|()| I::from_body(&body))
            }?;
            let to = call.audience;
            let finish =
                move |reply: failure::Result<O>| encode(reply.map_err(|it| it.to_error(to))?);
            Ok(handler(call, input).map(finish).boxed())
        }));
        let route = self.add(line, summary, Media::Json(named::<O>), handler);
        match is_get {
            true => route.query = I::describe(),
            false => route.body = I::describe().map(|_| Media::Json(named::<I>)),
        }
    }

    /// Adds a route with a body that is not one JSON value. The handler's input is the query.
    pub fn stream<I: Input, F>(
        &mut self,
        line: &str,
        summary: &str,
        (body, reply): (Option<Media>, Media),
        handler: impl Fn(Call, I, Body) -> F + Send + Sync + 'static,
    ) where
        F: Future<Output = failure::Result<Body>> + Send + 'static,
    {
        let handler = Handler::Stream(Box::new(move |call: Call, uri, body| {
            let to = call.audience;
            let reply = handler(call, I::from_query(uri)?, body);
            Ok(reply.map(move |reply| reply.map_err(|it| it.to_error(to))).boxed())
        }));
        let route = self.add(line, summary, reply, handler);
        (route.query, route.body) = (I::describe(), body);
    }

    fn add(&mut self, line: &str, summary: &str, reply: Media, handler: Handler) -> &mut Route {
        let [method, path, id] = line.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{line} is no route")
        };
        let (method, path) = (method.parse().expect("it is a method"), format!("/v1{path}"));
        self.0.push_mut(Route {
            method,
            path,
            id: id.into(),
            summary: summary.into(),
            query: None,
            body: None,
            reply,
            handler,
        })
    }
}
