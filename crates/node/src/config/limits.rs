//! The settings that a flag, the environment and the config file can each give a daemon.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};

use mica_api::types::Limits;
use mica_engine::units::{format_time, parse_size};

const MIN_LOG_BYTES: u64 = 1 << 20;
const METRICS_PORT: u16 = 9464;

/// Returns each limit as text, under the name of its flag, which is also its key in the config.
pub(crate) fn limits_by_key(limits: &Limits) -> [(&'static str, Option<String>); 6] {
    [
        ("cache-size", limits.cache_size.map(|bytes| bytes.to_string())),
        ("cache-dir", limits.cache_dir.as_ref().map(|dir| dir.display().to_string())),
        ("cache-line", limits.cache_line.map(|bytes| bytes.to_string())),
        ("log-limit", limits.log_limit.map(|bytes| bytes.to_string())),
        ("checkpoint-interval", limits.checkpoint_interval.map(format_time)),
        ("metrics", limits.metrics.map(|address| address.to_string())),
    ]
}

pub fn parse_cache_line(text: &str) -> Result<u64, String> {
    mica_engine::Cache::parse_line(text)
}

/// Parses a host, a port, or both. The host defaults to loopback.
pub(crate) fn parse_address(text: &str, default_port: u16) -> Option<SocketAddr> {
    let host_alone = text.parse::<IpAddr>().ok().map(|host| (host, default_port).into());
    let port_alone =
        text.trim_start_matches(':').parse().ok().map(|port| (Ipv4Addr::LOCALHOST, port).into());
    host_alone
        .or(port_alone)
        .or_else(|| text.to_socket_addrs().ok()?.min_by_key(SocketAddr::is_ipv6))
}

pub fn parse_metrics(text: &str) -> Result<SocketAddr, String> {
    parse_address(text.trim(), METRICS_PORT)
        .ok_or_else(|| format!("{text:?} is no address. Give a port, or HOST:PORT."))
}

pub fn parse_log_limit(text: &str) -> Result<u64, String> {
    let limit = Some(parse_size(text)?).filter(|&bytes| bytes >= MIN_LOG_BYTES);
    limit.ok_or_else(|| format!("{text:?} is too small for the log. Use 1M or more."))
}
