//! Hosts in network namespaces of their own, joined by a router in another. It needs root.

use std::path::Path;
use std::process::Command;

use super::{Node, run, script};

pub struct Hosts {
    /// The namespaces are called this, and then `router` or a host's number.
    prefix: String,
    count: usize,
}

impl Hosts {
    pub fn new(count: usize) -> Self {
        let hosts = Self { prefix: format!("mica-{:08x}-", fastrand::u32(..)), count };
        let router = hosts.name("router");
        hosts.sh(&format!(
            "ip netns add {router}; nsenter --net=/run/netns/{router} sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward'"
        ));
        for (number, host) in (0..count).map(|number| (number, hosts.name(number))) {
            hosts.sh(&format!(
                "ip netns add {host}
                ip -n {router} link add to{number} type veth peer name eth0 netns {host}
                ip -n {router} address add 10.77.{number}.1/24 dev to{number}; ip -n {router} link set to{number} up
                ip -n {host} address add 10.77.{number}.2/24 dev eth0; ip -n {host} link set eth0 up
                ip -n {host} route add default via 10.77.{number}.1"
            ));
        }
        hosts
    }

    fn name(&self, which: impl std::fmt::Display) -> String {
        format!("{}{which}", self.prefix)
    }

    fn sh(&self, text: &str) {
        script(Path::new("/"), text);
    }

    /// Starts the node's daemon on a host, with a peer address and these further flags.
    pub fn start(&self, host: usize, node: &Node, flags: &str) {
        let start =
            node.command(&format!("service start --peer-listen 10.77.{host}.2:7420 {flags}"));
        let variables = start.get_envs().filter_map(|(name, value)| Some((name, value?)));
        let mut enter = Command::new("nsenter");
        enter.env_clear().envs(variables).arg(format!("--net=/run/netns/{}", self.name(host)));
        run(enter.arg(start.get_program()).args(start.get_args()));
    }

    /// While a host is cut off, the router drops all packets to it without a word.
    pub fn set_cut_off(&self, host: usize, is_cut_off: bool) {
        let verb = if is_cut_off { "add" } else { "del" };
        self.sh(&format!("ip -n {} route {verb} blackhole 10.77.{host}.2/32", self.name("router")));
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        for name in (0..self.count).map(|number| self.name(number)).chain([self.name("router")]) {
            let _ = Command::new("ip").args(["netns", "del", &name]).status();
        }
    }
}
