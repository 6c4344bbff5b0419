//! The TCP port on which Prometheus scrapes the node. Anyone may reach it, so it serves only metrics.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use axum::http::header;
use axum::routing::get;
use mica_api::daemon::metrics::CONTENT_TYPE;
use mica_api::{ErrorKind, Result};
use tokio::net::TcpListener;

use crate::reports::Reports;

pub async fn listen(address: SocketAddr) -> Result<TcpListener> {
    crate::ports::bind(address).await.map_err(|cause| {
        ErrorKind::Refused.error(format!(
            "cannot serve metrics on {address}: {cause}. Give --metrics another address."
        ))
    })
}

pub async fn serve(listener: TcpListener, reports: Arc<Reports>) {
    let scrape =
        move || async move { ([(header::CONTENT_TYPE, CONTENT_TYPE)], reports.metrics().await) };
    let _ = axum::serve(listener, Router::new().route("/metrics", get(scrape))).await;
}
