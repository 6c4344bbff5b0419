//! A client of the driver, which stands in for an orchestrator in tests and benchmarks.

use std::path::Path;

use tonic::client::Grpc;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status};
use tonic_prost::ProstCodec;

use crate::Result;
use crate::spec::Call;

/// Each call has a connection of its own, so it reaches a driver that has been restarted.
#[derive(Clone)]
pub struct Client(String);

impl Client {
    pub fn new(socket: impl AsRef<Path>) -> Self {
        Self(format!("unix://{}", socket.as_ref().display()))
    }

    pub async fn call<R: Call>(&self, request: R) -> Result<R::Response> {
        let (mut grpc, path) = (self.connect().await?, PathAndQuery::from_static(R::PATH));
        Ok(grpc.unary(Request::new(request), path, ProstCodec::default()).await?.into_inner())
    }

    /// Returns all messages of a method that streams.
    pub async fn collect<R: Call>(&self, request: R) -> Result<Vec<R::Response>> {
        let (mut grpc, path) = (self.connect().await?, PathAndQuery::from_static(R::PATH));
        let reply = grpc.server_streaming(Request::new(request), path, ProstCodec::default());
        futures::TryStreamExt::try_collect(reply.await?.into_inner()).await
    }

    async fn connect(&self) -> Result<Grpc<Channel>> {
        let unreachable = |error| Status::unavailable(format!("cannot reach {}: {error}", self.0));
        let endpoint = Endpoint::from_shared(self.0.clone()).map_err(unreachable)?;
        let mut grpc = Grpc::new(endpoint.connect().await.map_err(unreachable)?);
        grpc.ready().await.map_err(unreachable)?;
        Ok(grpc)
    }
}
