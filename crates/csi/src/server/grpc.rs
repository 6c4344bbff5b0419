//! A table of gRPC methods, which takes the place of generated code.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::future::BoxFuture;
use futures::{FutureExt, Stream, TryFutureExt};
use tonic::body::Body;
use tonic::codegen::{Service, http};
use tonic::server::Grpc;
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;

use crate::Result;
use crate::spec::Call;

type Method =
    Box<dyn Fn(http::Request<Body>) -> BoxFuture<'static, http::Response<Body>> + Send + Sync>;

#[derive(Default)]
pub struct Methods(HashMap<&'static str, Method>);

impl Methods {
    /// Adds a method that answers with a stream of messages.
    pub fn streaming<R: Call, F, S>(&mut self, handler: impl Fn(R) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<S>> + Send + 'static,
        S: Stream<Item = Result<R::Response>> + Send + 'static,
    {
        let handler = Handler(Arc::new(move |request| handler(request).boxed()));
        let method = move |request: http::Request<Body>| {
            let handler = Handler(handler.0.clone());
            let mut grpc = Grpc::new(ProstCodec::<R::Response, R>::default());
            async move { grpc.server_streaming(handler, request).await }.boxed()
        };
        self.0.insert(R::PATH, Box::new(method));
    }

    /// Adds a method that answers with one message. On the wire, that is a stream of one.
    pub fn unary<R: Call, F>(&mut self, handler: impl Fn(R) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<R::Response>> + Send + 'static,
    {
        self.streaming(move |request| {
            handler(request).map_ok(|response| futures::stream::iter([Ok(response)]))
        });
    }
}

struct Handler<R, S>(Arc<dyn Fn(R) -> BoxFuture<'static, Result<S>> + Send + Sync>);

impl<R, S: 'static> Service<Request<R>> for Handler<R, S> {
    type Response = Response<S>;
    type Error = Status;
    type Future = BoxFuture<'static, Result<Response<S>>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<R>) -> Self::Future {
        (self.0)(request.into_inner()).map_ok(Response::new).boxed()
    }
}

#[derive(Clone)]
pub struct Router(pub Arc<Methods>);

impl Service<http::Request<Body>> for Router {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let path = request.uri().path();
        let Some(method) = self.0.0.get(path) else {
            let unknown = Status::unimplemented(format!("mica does not serve {path}."));
            return std::future::ready(Ok(unknown.into_http())).boxed();
        };
        method(request).map(Ok).boxed()
    }
}
