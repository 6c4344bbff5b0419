//! The settings with which a node joins its peers.

use std::net::{SocketAddr, ToSocketAddrs};

use mica_api::types::PeerSettings;

const MAX_ADDRESS_BYTES: usize = 259;
const MAX_ZONE_BYTES: usize = 63;

/// Returns each setting as text, under the name of its flag, which is also its key in the config.
pub(crate) fn peers_by_key(peers: &PeerSettings) -> [(&'static str, Option<String>); 3] {
    [
        ("peer-listen", peers.listen.map(|address| address.to_string())),
        ("peer-address", peers.address.clone()),
        ("zone", peers.zone.clone()),
    ]
}

pub fn parse_peer_listen(text: &str) -> Result<SocketAddr, String> {
    let found =
        text.trim().to_socket_addrs().ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
    found.ok_or_else(|| format!("{text:?} is no address. Give HOST:PORT, like 10.0.0.5:7420."))
}

/// The host is not looked up, since only other nodes may be able to.
pub fn parse_peer_address(text: &str) -> Result<String, String> {
    let is_name = |host: &str| {
        !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    let is_valid = |text: &&str| match text.parse::<SocketAddr>() {
        Ok(address) => address.port() > 0 && !address.ip().is_unspecified(),
        Err(_) => text
            .rsplit_once(':')
            .is_some_and(|(host, port)| is_name(host) && matches!(port.parse::<u16>(), Ok(1..))),
    };
    let valid = Some(text.trim()).filter(|text| text.len() <= MAX_ADDRESS_BYTES).filter(is_valid);
    valid.map(str::to_ascii_lowercase).ok_or_else(|| {
        format!("{text:?} is no address that another node can connect to. Give HOST:PORT, like db1.internal:7420.")
    })
}

/// Zones are compared without regard to letter case.
pub fn parse_zone(text: &str) -> Result<String, String> {
    let is_valid = |zone: &&str| {
        (1..=MAX_ZONE_BYTES).contains(&zone.len()) && !zone.contains(char::is_control)
    };
    let zone = Some(text.trim()).filter(is_valid).map(str::to_lowercase);
    zone.ok_or_else(|| {
        format!("a zone has 1 to {MAX_ZONE_BYTES} bytes, and no control characters.")
    })
}

#[test]
fn peer_address_needs_a_port_and_a_host_that_others_can_reach() {
    assert_eq!(parse_peer_address(" DB1.internal:7420 ").as_deref(), Ok("db1.internal:7420"));
    assert!(parse_peer_address("[fd00::1]:7420").is_ok());
    for text in ["db1", ":7420", "db1:0", "0.0.0.0:7420", "db 1:7420", "db1:70000", "fd00::1"] {
        assert!(parse_peer_address(text).is_err(), "{text}");
    }
}
