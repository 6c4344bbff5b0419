//! Pulling from a real registry, through a proxy that asks for a login and makes requests fail.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::json;

use super::*;
use crate::oci::{Item, layer, serve_layout, write_layout};

/// `team:secret` and `other:wrong` in base64.
const LOGIN: &str = "dGVhbTpzZWNyZXQ=";
const OTHER_LOGIN: &str = "b3RoZXI6d3Jvbmc=";

#[derive(Clone, Copy)]
enum Fault {
    /// The status and the body of the reply.
    Refuse(u16, &'static str),
    /// The reply ends after this many bytes of its body.
    Cut(usize),
    /// As `Cut`, in a reply that does not state its length.
    CutUnsized(usize),
    IgnoreRange,
}

#[derive(Default)]
struct Proxy {
    /// Each is for the next request whose head has the text.
    faults: VecDeque<(String, Fault)>,
    needs_login: bool,
    ranges: Vec<String>,
}

impl Proxy {
    /// Returns its state and its address.
    fn start(registry: String) -> (Arc<Mutex<Self>>, String) {
        let (listener, proxy) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::default());
        let (address, shared): (_, Arc<Mutex<Self>>) =
            (listener.local_addr().unwrap().to_string(), Arc::clone(&proxy));
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                // A client that has gone concerns only itself.
                let _ = shared.lock().unwrap().answer(client, &registry);
            }
        });
        (proxy, address)
    }

    fn answer(&mut self, mut client: TcpStream, registry: &str) -> io::Result<()> {
        let lines = BufReader::new(&client).lines().map_while(Result::ok);
        let mut head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let has = |text: &str| head.iter().any(|line| line.contains(text));
        let fault = match self.needs_login && !has(LOGIN) {
            true => Some(Fault::Refuse(401, "")),
            false => self.faults.pop_front_if(|(text, _)| has(text)).map(|(_, fault)| fault),
        };
        self.ranges.extend(head.iter().filter_map(|it| Some(it.strip_prefix("range: ")?.into())));
        match fault {
            Some(Fault::Refuse(status, body)) => {
                let challenge = "www-authenticate: Basic realm=\"test\"\r\n";
                let challenge = if status == 401 { challenge } else { "" };
                return write!(
                    client,
                    "HTTP/1.1 {status} No\r\n{challenge}connection: close\r\n\r\n{body}"
                );
            }
            Some(Fault::IgnoreRange) => head.retain(|line| !line.starts_with("range:")),
            _ => {}
        }
        let (mut server, mut reply) = (TcpStream::connect(registry)?, Vec::new());
        write!(server, "{}\r\nconnection: close\r\n\r\n", head.join("\r\n"))?;
        server.read_to_end(&mut reply)?;
        let body_at = reply.windows(4).position(|it| it == b"\r\n\r\n").unwrap() + 4;
        let (head, body) = (String::from_utf8_lossy(&reply[..body_at]), &reply[body_at..]);
        let (head, body) = match fault {
            Some(Fault::Cut(len)) => (head.into(), &body[..len]),
            Some(Fault::CutUnsized(len)) => (head.replace("Content-Length", "X-Was"), &body[..len]),
            _ => (head.into(), body),
        };
        client.write_all(&[head.as_bytes(), body].concat())
    }
}

/// With the image in `layout`, and its filesystem in `expected.raw`.
fn node_with_image() -> Node {
    let node = lone_node();
    write_layout(&node, &[layer(&[("file", Item::File(&noise(1, MIB)))])]);
    import_filesystem(&node, "layout");
    node.sh("mv out.raw expected.raw");
    node
}

#[test]
fn pull_rides_through_refusals_and_resumes_blobs() {
    let node = node_with_image();
    let (_registry, address) = serve_layout(&node);
    let manifest =
        node.sh(&format!("skopeo inspect --raw --tls-verify=false docker://{address}/team/app:1"));
    let manifest: serde_json::Value = serde_json::from_str(&manifest).unwrap();
    let (blob, (proxy, address)) =
        (manifest["layers"][0]["digest"].as_str().unwrap(), Proxy::start(address));
    let faults = [
        ("/manifests/", Fault::Refuse(503, "")),
        ("/manifests/", Fault::Refuse(429, r#"{"errors": [{"code": "TOOMANYREQUESTS"}]}"#)),
        ("/blobs/", Fault::Refuse(429, "slow down")),
        (blob, Fault::Cut(100_000)),
        (blob, Fault::CutUnsized(200_000)),
        (blob, Fault::Refuse(502, "")),
    ];
    let source = format!("{address}/team/app:1 --size 64M");
    let pull = |faults: &[(&str, Fault)]| {
        proxy.lock().unwrap().faults = faults.iter().map(|it| (it.0.into(), it.1)).collect();
        assert_imports_as(&node, &source, "expected.raw");
        assert!(proxy.lock().unwrap().faults.is_empty());
        std::mem::take(&mut proxy.lock().unwrap().ranges)
    };
    assert_eq!(pull(&faults), ["bytes=100000-", "bytes=300000-", "bytes=300000-"]);
    assert_eq!(pull(&[(blob, Fault::Cut(5000)), (blob, Fault::IgnoreRange)]), ["bytes=5000-"]);

    let denied = Fault::Refuse(403, r#"{"errors": [{"code": "DENIED"}]}"#);
    proxy.lock().unwrap().faults.push_back(("/manifests/".into(), denied));
    node.fails(&format!("snapshot import {source} s"), 1, "refuses access");
}

#[test]
fn login_of_the_images_namespace_is_sent_from_podmans_file() {
    let mut node = node_with_image();
    // The logins of whoever runs the test stay out of it.
    node.access = node.access.with("XDG_RUNTIME_DIR", node.path("run").to_str().unwrap());
    let (_registry, address) = serve_layout(&node);
    let (proxy, address) = Proxy::start(address);
    proxy.lock().unwrap().needs_login = true;
    let source = format!("{address}/team/app:1 --size 64M");
    node.sh("mkdir -p .config/containers .docker");
    let save =
        |file, auths| fs::write(node.path(file), json!({"auths": auths}).to_string()).unwrap();

    save(".docker/config.json", json!({format!("{address}/another"): {"auth": LOGIN}}));
    node.fails(&format!("snapshot import {source} s"), 1, "refuses access");
    save(".docker/config.json", json!({&address: {"auth": OTHER_LOGIN}}));
    let auths = json!({
        &address: {"auth": OTHER_LOGIN},
        format!("{address}/another"): {"auth": OTHER_LOGIN},
        format!("{address}/team"): {"auth": LOGIN},
    });
    save(".config/containers/auth.json", auths);
    assert_imports_as(&node, &source, "expected.raw");
    node.sh(r"sed -i '1s/^/\xef\xbb\xbf/; s/$/\r/' .config/containers/auth.json");
    assert_imports_as(&node, &source, "expected.raw");
    node.sh("truncate -s 30 .config/containers/auth.json");
    node.fails(&format!("snapshot import {source} s"), 1, "containers/auth.json");
}
