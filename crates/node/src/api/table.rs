//! What a route is, and the table from which both the router and the OpenAPI document are made.

use std::any::TypeId;
use std::ops::Deref;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::Query;
use axum::http::{Method, Uri};
use futures::FutureExt;
use futures::future::BoxFuture;
use mica_format::Name;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::progress::Meter;
use super::service::Service;
use crate::caller::Caller;
use crate::node::Node;
use crate::{Error, ErrorKind, Result};

const MAX_BODY_BYTES: usize = 2 << 20;
pub const PLAIN_TEXT: &str = "text/plain";

/// One request, as a route sees it.
pub struct Call {
    pub service: Arc<Service>,
    pub caller: Caller,
    /// What stands for the `{…}` of the route's path.
    pub target: String,
    pub meter: Meter,
}

impl Call {
    pub fn name(&self) -> Result<Name> {
        Ok(self.target.parse()?)
    }
}

impl Deref for Call {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.service.node
    }
}

pub type Describe = fn(&mut SchemaGenerator) -> Schema;

/// A body.
#[derive(Clone, Copy)]
pub enum Media {
    Json(Describe),
    /// One JSON value on each line, as they come about.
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
        matches!(self, Self::Lines(_) | Self::Other(crate::metrics::CONTENT_TYPE))
    }
}

type Work<T> = BoxFuture<'static, Result<T>>;
/// Gets the URI and the body. It fails at once if those are not valid.
type Handler<B, T> = Box<dyn Fn(Call, &Uri, B) -> Result<Work<T>> + Send + Sync>;

pub enum Serve {
    /// Unless it is a GET, it is an operation.
    Json(Handler<Vec<u8>, Value>),
    Stream(Handler<Body, Body>),
}

pub struct Route {
    pub method: Method,
    pub path: String,
    pub id: String,
    pub summary: String,
    pub query: Option<Describe>,
    pub body: Option<Media>,
    pub reply: Media,
    pub serve: Serve,
}

#[derive(Default)]
pub struct Table(pub Vec<Route>);

/// What a route takes, in its body or its query. `()` is nothing.
pub trait Input: DeserializeOwned + JsonSchema + 'static {
    fn describe() -> Option<Describe> {
        (TypeId::of::<Self>() != TypeId::of::<()>()).then_some(Self::json_schema)
    }

    /// An empty one stands for `{}`.
    fn from_body(body: &[u8]) -> Result<Self> {
        let body = match body.trim_ascii() {
            b"" | b"{}" | b"null" if Self::describe().is_none() => b"null",
            _ if Self::describe().is_none() => return Err(invalid("this route takes no body")),
            [] => &b"{}"[..],
            body @ [b'{', ..] => body,
            _ => return Err(invalid("it is no JSON object")),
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
    /// `line` is the method, the path, and the operation's id. A GET has its input in the query.
    pub fn json<I: Input, O: Serialize + JsonSchema, F>(
        &mut self,
        line: &str,
        summary: &str,
        handler: impl Fn(Call, I) -> F + Send + Sync + 'static,
    ) where
        F: Future<Output = Result<O>> + Send + 'static,
    {
        let is_get = line.starts_with("GET");
        let encode =
            |reply: O| serde_json::to_value(reply).map_err(|error| ErrorKind::Failed.error(error));
        let serve = Serve::Json(Box::new(move |call, uri, body| {
            let input = if is_get {
                I::from_query(uri)
            } else {
                <()>::from_query(uri).and_then(|()| I::from_body(&body))
            }?;
            Ok(handler(call, input).map(move |reply| reply.and_then(encode)).boxed())
        }));
        let route = self.add(line, summary, Media::Json(named::<O>), serve);
        match is_get {
            true => route.query = I::describe(),
            false => route.body = I::describe().map(|_| Media::Json(named::<I>)),
        }
    }

    /// For bodies that are not one JSON value. The handler's input is the query.
    pub fn stream<I: Input, F>(
        &mut self,
        line: &str,
        summary: &str,
        (body, reply): (Option<Media>, Media),
        handler: impl Fn(Call, I, Body) -> F + Send + Sync + 'static,
    ) where
        F: Future<Output = Result<Body>> + Send + 'static,
    {
        let serve = Serve::Stream(Box::new(move |call, uri, body| {
            Ok(handler(call, I::from_query(uri)?, body).boxed())
        }));
        let route = self.add(line, summary, reply, serve);
        (route.query, route.body) = (I::describe(), body);
    }

    fn add(&mut self, line: &str, summary: &str, reply: Media, serve: Serve) -> &mut Route {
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
            serve,
        })
    }
}
