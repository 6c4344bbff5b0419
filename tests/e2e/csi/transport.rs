//! The driver's socket, and its way to the daemon.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use mica_csi::Client;
use mica_testkit::real::Process;

use super::*;

fn frame(kind: u8, flags: u8, stream: u8, payload: &[u8]) -> Vec<u8> {
    [&[0, 0, payload.len() as u8, kind, flags, 0, 0, 0, stream], payload].concat()
}

/// Returns the first data on the stream. The test fails if the driver resets it or hangs up.
fn reply(connection: &mut UnixStream, stream: u8) -> Vec<u8> {
    loop {
        let mut head = [0; 9];
        connection.read_exact(&mut head).unwrap();
        let mut payload = vec![0; usize::from(u16::from_be_bytes([head[1], head[2]]))];
        connection.read_exact(&mut payload).unwrap();
        match head[3] {
            0 if head[8] == stream => return payload,
            3 | 7 if payload.last() != Some(&0) => panic!("the driver refuses: {payload:?}"),
            _ => {}
        }
    }
}

#[test]
fn client_that_sends_the_socket_as_its_authority_is_served() {
    let node = lone_node();
    let _driver = Driver::start(&node);
    let mut connection = UnixStream::connect(node.path("csi.sock")).unwrap();
    connection.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    connection.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").unwrap();
    connection.write_all(&frame(4, 0, 0, &[])).unwrap();
    // As in Go's gRPC, the first request puts its fields into HPACK's table, and the second one
    // refers to them.
    let literal =
        |name: u8, value: &str| [&[0x40 | name, value.len() as u8], value.as_bytes()].concat();
    let first = [
        vec![0x83, 0x86],
        literal(4, GetPluginInfoRequest::PATH),
        literal(1, "/var/lib/kubelet/plugins/csi.mica/csi.sock"),
        literal(31, "application/grpc"),
    ];
    for (stream, fields) in [(1, first.concat()), (3, vec![0x83, 0x86, 0xc0, 0xbf, 0xbe])] {
        let (head, rest) = fields.split_at(3);
        let frames =
            [frame(1, 0, stream, head), frame(9, 4, stream, rest), frame(0, 1, stream, &[0; 5])];
        connection.write_all(&frames.concat()).unwrap();
        let reply = reply(&mut connection, stream);
        assert!(String::from_utf8_lossy(&reply).contains(mica_csi::DRIVER_NAME), "{reply:?}");
    }
}

#[test]
fn driver_waits_for_its_daemon_and_keeps_its_socket() {
    let node = lone_node();
    node.fails("csi --endpoint tcp://localhost:1", 2, "unix:///");
    let line = |name| format!("csi --no-start --endpoint unix://{}", node.path(name).display());
    node.sh("echo precious >file");
    node.fails(&line("file"), 1, "cannot listen");
    assert_eq!(node.sh("cat file"), "precious");

    let mut driver =
        Process::spawn(node.command(&line("csi.sock")).stderr(std::process::Stdio::null()));
    let client = Client::new(node.path("csi.sock"));
    let probe = || block_on(client.call(ProbeRequest {})).ok().and_then(|it| it.ready);
    wait_until("the driver answers", || probe() == Some(false));
    assert_eq!(block_on(client.call(delete("d"))).unwrap_err().code(), Code::Unavailable);
    node.fails(&line("csi.sock"), 4, "another program listens");
    node.run("service start");
    wait_until("the driver is ready", || probe() == Some(true));
    node.sh(&format!("kill {}", driver.0.id()));
    assert!(driver.0.wait().unwrap().success());
}
