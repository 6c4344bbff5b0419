//! Which function answers each method, and what it locks.

use std::future::ready;
use std::sync::Arc;

use futures::TryFutureExt;
use futures::stream::BoxStream;
use tonic::Status;

use super::grpc::{Methods, Router};
use super::locks::Locks;
use crate::controller::{self, changes, groups, snapshots, volumes};
use crate::daemon::{Daemon, Socket};
use crate::spec::*;
use crate::{Result, identity, node};

pub fn router(socket: Socket) -> Router {
    let mut table = Table { methods: Methods::default(), socket, locks: Arc::default() };
    for add in [identity, volumes, snapshots, node] {
        add(&mut table);
    }
    Router(Arc::new(table.methods))
}

fn identity(table: &mut Table) {
    table.constant::<GetPluginInfoRequest>(identity::info);
    table.constant::<GetPluginCapabilitiesRequest>(identity::capabilities);
    let socket = table.socket.clone();
    table.methods.unary(move |_: ProbeRequest| {
        let probe = identity::probe(socket.clone());
        async { Ok(probe.await) }
    });
}

fn volumes(table: &mut Table) {
    table.constant::<ControllerGetCapabilitiesRequest>(controller::capabilities);
    table.change(controller::create::volume, |it| ("volume", &it.name));
    table.change(volumes::delete, |it| ("volume", &it.volume_id));
    table.change(volumes::expand, |it| ("volume", &it.volume_id));
    table.change(volumes::modify, |it| ("volume", &it.volume_id));
    table.change(volumes::unpublish, |it| ("volume", &it.volume_id));
    table.query(volumes::publish);
    table.query(volumes::validate);
    table.query(volumes::list);
    table.query(volumes::get);
}

fn snapshots(table: &mut Table) {
    table.change(snapshots::create, |it| ("snapshot", &it.name));
    table.change(snapshots::delete, |it| ("snapshot", &it.snapshot_id));
    table.query(snapshots::list);
    table.query(snapshots::get);
    table.constant::<GroupControllerGetCapabilitiesRequest>(groups::capabilities);
    table.change(groups::create, |it| ("group snapshot", &it.name));
    table.change(groups::delete, |it| ("group snapshot", &it.group_snapshot_id));
    table.query(groups::get);
    table.stream(changes::allocated);
    table.stream(changes::delta);
}

fn node(table: &mut Table) {
    const MOUNTS: &str = "the mounts of volume";
    table.constant::<NodeGetCapabilitiesRequest>(node::capabilities);
    table.query(node::info);
    table.change(node::stage::stage, |it| (MOUNTS, &it.volume_id));
    table.change(node::release::unstage, |it| (MOUNTS, &it.volume_id));
    table.change(node::publish::publish, |it| (MOUNTS, &it.volume_id));
    table.change(node::publish::unpublish, |it| (MOUNTS, &it.volume_id));
    table.change(node::size::expand, |it| (MOUNTS, &it.volume_id));
    table.query(node::size::stats);
}

struct Table {
    methods: Methods,
    socket: Socket,
    locks: Arc<Locks>,
}

impl Table {
    /// Adds a method that needs no daemon.
    fn constant<R: Call>(&mut self, response: fn() -> R::Response) {
        self.methods.unary(move |_: R| ready(Ok(response())));
    }

    /// Adds a method that changes nothing.
    fn query<R: Call, F>(&mut self, handler: fn(Daemon, R) -> F)
    where
        F: Future<Output = Result<R::Response>> + Send + 'static,
    {
        let socket = self.socket.clone();
        self.methods.unary(move |request| {
            Daemon::connect(socket.clone()).and_then(move |daemon| handler(daemon, request))
        });
    }

    /// Adds a method that changes nothing, and answers with a stream.
    fn stream<R: Call, F>(&mut self, handler: fn(Daemon, R) -> F)
    where
        F: Future<Output = Result<BoxStream<'static, Result<R::Response>>>> + Send + 'static,
    {
        let socket = self.socket.clone();
        self.methods.streaming(move |request| {
            Daemon::connect(socket.clone()).and_then(move |daemon| handler(daemon, request))
        });
    }

    /// Adds a method that changes the thing whose kind and name `subject` returns.
    fn change<R: Call, F>(
        &mut self,
        handler: fn(Daemon, R) -> F,
        subject: fn(&R) -> (&'static str, &String),
    ) where
        F: Future<Output = Result<R::Response>> + Send + 'static,
    {
        let (socket, locks) = (self.socket.clone(), self.locks.clone());
        self.methods.unary(move |request: R| {
            let (socket, locks, (kind, name)) = (socket.clone(), locks.clone(), subject(&request));
            let subject = format!("{kind} {:?}", name.chars().take(256).collect::<String>());
            async move {
                let lock = locks.acquire(subject.clone()).await?;
                // The daemon goes on when a caller gives up. So does this task, which keeps the lock.
                let task = tokio::spawn(async move {
                    let _lock = lock;
                    let connected = Daemon::connect(socket);
                    let outcome = connected.and_then(move |it| handler(it, request)).await;
                    log(R::PATH, &subject, outcome.as_ref().err());
                    outcome
                });
                task.await.unwrap_or_else(|error| Err(Status::internal(error.to_string())))
            }
        });
    }
}

fn log(path: &str, subject: &str, failure: Option<&Status>) {
    let method = path.rsplit('/').next().unwrap_or(path);
    match failure {
        None => tracing::info!("{method} for {subject} is done"),
        Some(it) => tracing::warn!("{method} for {subject} has failed: {:?}", it.message()),
    }
}
