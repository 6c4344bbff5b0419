//! The same work on each kind of store, and stores that answer oddly.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use mica_testkit::emulators::{Azurite, Moto};
use mica_testkit::http::Message;
use mica_testkit::real::{Proxy, S3Server, free_port};
use mica_testkit::{MIB, assert_same, noise};

use crate::*;

/// Uses every kind of request, and listings of several pages.
fn store_serves(access: &StoreAccess) {
    let (first, second) = (node(access), node(access));
    first.fails("disk ls", 3, "mica store init");
    let elsewhere = access.get("MICA_STORE").replace("disks", "nobucket");
    node(&access.with("MICA_STORE", &elsewhere)).fails("store init", 3, "does not exist");
    first.run("store init");
    first.run("doctor");

    let (mut client, mut data) = (first.attach("d --create --size 16M"), noise(1, 9 * MIB));
    client.write(0, &data);
    for round in 0..20 {
        data[round * 4096] = 7;
        client.write(round as u64 * 4096, &[7]);
        first.run("disk sync d");
    }
    second.fails("disk attach d --frontend nbd", 4, "is attached on node");
    assert_same(&second.attach("d --force").read(0, data.len()), &data);
    client.write(0, b"too late");
    first.fails("disk sync d", 4, "disk rescue");

    second.run("snapshot create d s");
    second.run("disk detach d");
    second.run("disk delete d -y");
    let objects = || second.run("store usage")["objects"].as_u64().unwrap();
    let before = objects();
    second.run("gc --grace 0 --keep 0");
    assert!(objects() + 20 < before);
    second.run("verify --data");
    let third = node(access);
    third.run("disk create fork --from-snapshot s");
    assert_same(&third.attach("fork").read(0, data.len()), &data);
}

#[test]
fn minio_serves_a_store() {
    store_serves(&S3Server::minio().access());
}

#[test]
fn azurite_serves_a_store() {
    store_serves(&Azurite::start().access());
}

/// No GCS emulator has the XML API, which is S3's but for the signature. So the client for GCS
/// talks to an S3 server that checks no signature.
#[test]
fn gcs_client_works_with_the_xml_api() {
    let server = Moto::start();
    let account = serde_json::json!({
        "gcs_base_url": server.access().get("AWS_ENDPOINT_URL"),
        "disable_oauth": true,
        "client_email": "",
        "private_key": "",
        "private_key_id": "",
    });
    let access = StoreAccess::default()
        .with("MICA_STORE", "gs://disks/some/prefix")
        .with("GOOGLE_SERVICE_ACCOUNT_KEY", &account.to_string())
        .with("GOOGLE_BEARER_TOKEN", "token");
    store_serves(&access);
}

/// Writes one chunk of data to a new disk, and commits it.
fn store_chunk(node: &Node, disk: &str) {
    node.attach(&format!("{disk} --create --size 4M")).write(0, &noise(1, 4 * MIB));
    node.run(&format!("disk detach {disk}"));
}

#[test]
fn write_that_equals_an_archived_chunk_is_stored_again_on_azurite() {
    // A chunk has the same key in every store that is not encrypted.
    let (local, _) = folder_pair();
    store_chunk(&local, "d");
    let (_, chunk) = &files_below(&local.path("store/chunks"))[0];
    let key = chunk.strip_prefix(local.path("store")).unwrap().to_str().unwrap();

    let server = Azurite::start();
    let (first, second) = pair(&server.access());
    store_chunk(&first, "old");
    server.archive(key);
    store_chunk(&first, "new");
    assert_same(&second.attach("new").read(0, 4 * MIB), &noise(1, 4 * MIB));
    let verified = second.try_run("verify");
    assert!(verified.code == Some(1) && verified.stdout.contains("archive"), "{verified:?}");
}

#[test]
fn write_that_equals_a_chunk_in_glacier_is_stored_again() {
    let server = S3Server::minio();
    let proxy = Proxy::new(&server);
    let (node, _) = pair(&proxy.access);
    store_chunk(&node, "old");
    for (class, uploads) in [("GLACIER_IR", 0), ("DEEP_ARCHIVE", 4)] {
        proxy.edit_replies(move |request, reply| {
            if request.starts_with("HEAD /disks/some/prefix/chunks") {
                reply.add_header("x-amz-storage-class", class);
            }
        });
        proxy.take();
        store_chunk(&node, class);
        assert_eq!(proxy.take_uploaded_bytes() / MIB, uploads, "{class}");
    }
}

/// Changes the text of each listing.
fn edit_listings(proxy: &Proxy, edit: impl Fn(&str) -> String + Send + Sync + 'static) {
    proxy.edit_replies(move |request, reply| {
        if request.contains("list-type=2") {
            reply.body = edit(str::from_utf8(&reply.body).unwrap()).into();
        }
    });
}

#[test]
fn store_that_lists_out_of_order_is_refused_by_init_doctor_and_the_daemon() {
    let server = S3Server::minio();
    let proxy = Proxy::new(&server);
    let (first, second) = pair(&proxy.access);
    let mut client = first.attach("d --create --size 1M");
    for round in 0..20 {
        client.write(0, &[round]);
        first.run("disk sync d");
    }
    edit_listings(&proxy, |text| {
        let (Some(start), Some(end)) = (text.find("<Contents>"), text.rfind("</Contents>")) else {
            return text.into();
        };
        let (entries, rest) = text[start..].split_at(end + "</Contents>".len() - start);
        let entries: Vec<_> = entries.split_inclusive("</Contents>").collect();
        format!("{}{}{rest}", &text[..start], entries.into_iter().rev().collect::<String>())
    });
    let fresh = node(&proxy.access.with("MICA_STORE", "s3://disks/fresh"));
    fresh.fails("store init", 1, "out of order");
    fresh.fails("disk ls", 3, "mica store init");
    second.fails("doctor", 1, "out of order");
    second.fails("disk attach d --read-only --frontend nbd", 1, "out of order");
    client.write(0, b"kept");
    first.fails("disk detach d", 1, "out of order");

    proxy.edit_replies(|_, _| {});
    first.run("disk detach d");
    assert_eq!(second.attach("d").read(0, 4), b"kept");
}

#[test]
fn listing_ends_where_the_store_says_so_whatever_its_token_is() {
    const LAST: &str = "<IsTruncated>false</IsTruncated>";
    let server = S3Server::minio();
    let proxy = Proxy::new(&server);
    let (node, _) = pair(&proxy.access);
    node.run("disk create d --size 1M");
    for end in [
        "<NextContinuationToken/>",
        "<IsTruncated>false</IsTruncated><NextContinuationToken></NextContinuationToken>",
        "<IsTruncated>false</IsTruncated><NextContinuationToken>same</NextContinuationToken>",
    ] {
        edit_listings(&proxy, move |text| text.replace(LAST, end));
        assert_eq!(node.run("disk ls")[0]["name"], "d", "{end}");
    }
    edit_listings(&proxy, |text| text.replace(LAST, "<IsTruncated>true</IsTruncated>"));
    node.fails("disk ls", 1, "cuts a listing short");
}

fn error_reply(status: u16, code: &str) -> Message {
    Message::new(status, &format!("<Error><Code>{code}</Code><Message>s3cret</Message></Error>"))
}

#[test]
fn passing_errors_are_retried_and_lasting_ones_are_named() {
    let server = S3Server::minio();
    let proxy = Proxy::new(&server);
    let (node, _) = pair(&proxy.access);
    let refuse_puts = |count: usize, status, code: &'static str| {
        let seen = AtomicUsize::new(0);
        proxy.edit_replies(move |request, reply| {
            if request.starts_with("PUT") && seen.fetch_add(1, Relaxed) < count {
                *reply = error_reply(status, code);
            }
        });
    };
    for code in ["IncompleteBody", "ClientDisconnect", "Throttling", "KMS.ThrottlingException"] {
        refuse_puts(3, 400, code);
        node.run(&format!("disk create {code} --size 1M"));
    }
    for (status, code, words) in [
        (403, "RequestTimeTooSkewed", "clock"),
        (400, "KMS.DisabledException", "KMS key"),
        (404, "KMS.NotFoundException", "KMS key"),
        (400, "ExpiredToken", "has expired"),
        (301, "PermanentRedirect", "another region"),
    ] {
        refuse_puts(usize::MAX, status, code);
        let error = node.fails(&format!("disk create {code} --size 1M"), 1, words);
        assert!(!error.contains("s3cret"), "{error}");
    }
}

#[test]
fn no_request_is_sent_before_retry_after_has_passed() {
    let server = S3Server::minio();
    let proxy = Proxy::new(&server);
    let arrivals = Arc::new(Mutex::new(Vec::new()));
    let noted = arrivals.clone();
    proxy.edit_replies(move |_, reply| {
        let mut arrivals = noted.lock().unwrap();
        if arrivals.is_empty() {
            *reply = error_reply(503, "SlowDown");
            reply.add_header("retry-after", "1");
        }
        arrivals.push(Instant::now());
    });
    node(&proxy.access).run("store init");
    let arrivals = arrivals.lock().unwrap();
    assert!(arrivals[1] - arrivals[0] >= Duration::from_secs(1));
}

#[test]
fn dead_proxy_is_named_without_its_password() {
    let server = S3Server::minio();
    let address = format!("127.0.0.1:{}", free_port());
    let access = server.access().with("HTTP_PROXY", &format!("http://me:s3cret@{address}"));
    let error = node(&access).fails("store init", 1, &format!("through the proxy {address}"));
    assert!(!error.contains("s3cret"), "{error}");
    node(&access.with("NO_PROXY", "127.0.0.1")).run("store init");
}

#[test]
fn private_ca_is_asked_for_and_then_trusted() {
    let (server, ca) = S3Server::minio_with_tls();
    let mut node = node(&server.access());
    node.fails("store init", 1, "AWS_CA_BUNDLE");
    node.access = server.access().with("AWS_CA_BUNDLE", "ca.pem");
    node.fails("store init", 1, "ca.pem cannot be read");
    std::fs::write(node.path("ca.pem"), format!("\u{feff}{}", ca.replace('\n', "\r\n"))).unwrap();
    node.run("store init");
    node.run("disk create d --size 1M");

    // As `service setup` saves it.
    let other = crate::node(&server.access());
    let config = format!("[environment]\nSSL_CERT_FILE = '{}'", node.path("ca.pem").display());
    std::fs::write(other.path("mica.toml"), config).unwrap();
    assert_eq!(other.run("disk ls --config mica.toml")[0]["name"], "d");
}
