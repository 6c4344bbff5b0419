//! What the daemon asks of a real S3 server, and what it does when that fails.

mod credentials;
mod providers;

use std::fs;

use mica_testkit::real::{Fault, Nbd, Proxy, S3Server, wait_until};
use mica_testkit::{MIB, assert_same, noise};

use crate::*;

#[test]
fn cold_attach_of_16_tib_takes_few_requests_and_an_idle_disk_none() {
    let server = S3Server::minio();
    let proxy = Proxy::new(&server);
    let (first, second) = pair(&proxy.access);
    let mut client = first.attach("d --create --size 16T");
    (0..500).for_each(|step| client.write(step << 35, &noise(step, 4096)));
    first.run("disk set d checkpoint-interval=100ms");
    first.run("disk detach d");
    proxy.take();

    let mut client = second.attach("d");
    let seen = proxy.take();
    assert!(
        seen.len() <= 8
            && seen.iter().map(|seen| seen.sent_bytes + seen.received_bytes).sum::<usize>() < MIB,
        "{seen:#?}"
    );
    second.run("status");

    // A disk that is in use polls the store for a takeover. Once this one has, the idle disk,
    // which was attached earlier, has let its own time for that pass.
    let other_proxy = Proxy::new(&server);
    let other = node(&other_proxy.access);
    let mut busy = other.attach("busy --create --size 1M");
    other_proxy.take();
    busy.read(0, 512);
    wait_until("the disk in use polls", || {
        other_proxy
            .take()
            .iter()
            .any(|seen| seen.line.contains("busy") && seen.line.contains("list-type"))
    });
    let seen = proxy.take();
    assert!(seen.is_empty(), "{seen:#?}");
    assert_same(&client.read(499 << 35, 4096), &noise(499, 4096));
}

#[test]
fn only_cold_reads_wait_for_a_store_that_hangs_or_refuses() {
    let server = S3Server::minio();
    let proxy = Proxy::new(&server);
    let ((first, second), data) = (pair(&proxy.access), noise(1, 8 * MIB));
    first.attach("d --create --size 8M").write(0, &data);
    first.run("disk detach d");
    let mut client = second.attach("d");
    for (fault, at) in [(Fault::Hang, 0), (Fault::Refuse("", 503), 4 * MIB)] {
        proxy.set(fault);
        let cold = client.send(Nbd::READ, at as u64, 4096, &[]).unwrap();
        client.write(at as u64 + 8192, &[7; 512]);
        client.flush();
        assert_eq!(client.read(at as u64 + 8192, 512), [7; 512]);
        proxy.set(Fault::None);
        let mut found = vec![0; 4096];
        assert_eq!(client.receive().unwrap(), (cold, 0));
        std::io::Read::read_exact(&mut client.stream, &mut found).unwrap();
        assert_same(&found, &data[at..at + 4096]);
    }
}

#[test]
fn detach_never_succeeds_while_the_store_refuses_and_a_restart_needs_no_store() {
    let server = S3Server::minio();
    let proxy = Proxy::new(&server);
    let (first, second) = pair(&proxy.access);
    first.run("service start --checkpoint-interval 200ms");
    let mut client = first.attach("d --create --size 1M");
    proxy.set(Fault::Refuse("", 403));
    client.write(0, b"precious");
    first.fails("disk detach d", 1, "refused the credentials");
    assert_eq!(client.read(0, 8), b"precious");

    first.run("service restart");
    assert_eq!(first.attach("d").read(0, 8), b"precious");
    wait_until("the disk is behind", || first.status_of("d")["state"] == "behind");
    assert_eq!(first.status_of("d")["unsaved_bytes"], 8);
    proxy.set(Fault::None);
    wait_until("it uploads unasked", || first.status_of("d")["unsaved_bytes"] == 0);
    first.run("disk detach d");
    assert_eq!(second.attach("d").read(0, 8), b"precious");
}

#[test]
fn import_or_export_with_one_failed_part_leaves_nothing() {
    let server = S3Server::minio();
    let proxy = Proxy::new(&server);
    let (first, second) = pair(&proxy.access);
    fs::write(first.path("image.raw"), noise(1, 40 * MIB)).unwrap();
    proxy.set(Fault::RefuseOne("PUT /disks/some/prefix/chunks", 404, 4));
    first.fails("snapshot import image.raw s", 3, "bucket");
    assert_eq!(first.run("snapshot ls"), serde_json::json!([]));
    first.run("snapshot import image.raw s");

    // A GET that lags is sent twice, so every request for this object has to fail.
    let seen = proxy.take();
    let chunks = seen.iter().filter_map(|it| it.line.strip_prefix("PUT "));
    let chunk = chunks.filter(|it| it.contains("/chunks/")).nth(6).unwrap();
    proxy.set(Fault::Refuse(format!("GET {}", chunk.split(' ').next().unwrap()).leak(), 404));
    second.fails("snapshot export s out.raw", 1, "missing");
    assert!(files_below(second.dir.path()).iter().all(|(_, path)| path.starts_with(&second.root)));
}

#[test]
fn credentials_that_rotate_are_picked_up_without_a_restart() {
    let server = S3Server::garage();
    let proxy = Proxy::new(&server);
    let other_key = S3Server::SECOND_KEY.map(String::from);
    let keys = [
        [server.access().get("AWS_ACCESS_KEY_ID"), server.access().get("AWS_SECRET_ACCESS_KEY")]
            .map(String::from),
        other_key,
    ];
    let files = [
        (".aws/credentials", "[default]\naws_access_key_id = ID\naws_secret_access_key = SECRET"),
        ("root/config.toml", "[s3]\naccess-key-id = 'ID'\nsecret-access-key = 'SECRET'"),
    ];
    for (index, (file, template)) in files.into_iter().enumerate() {
        let node =
            node(&proxy.access.without("AWS_ACCESS_KEY_ID").without("AWS_SECRET_ACCESS_KEY"));
        let save = |[id, secret]: &[String; 2]| {
            fs::write(node.path(file), template.replace("ID", id).replace("SECRET", secret))
                .unwrap()
        };
        fs::create_dir(node.path(file).parent().unwrap()).unwrap();
        save(&keys[0]);
        proxy.set(Fault::None);
        node.run("store init");
        let (mut client, pid) = (node.attach(&format!("d{index} --create --size 1M")), node.pid());
        proxy.set(Fault::Refuse(S3Server::KEY_ID, 403));
        client.write(0, b"data");
        node.fails(&format!("disk sync d{index}"), 1, "credentials");
        save(&keys[1]);
        wait_until("uploads go on", || node.status_of(&format!("d{index}"))["unsaved_bytes"] == 0);
        assert_eq!(node.pid(), pid);
    }
}

#[test]
fn doctor_finds_a_store_that_hides_what_it_accepted() {
    let server = S3Server::minio();
    let proxy = Proxy::new(&server);
    let (node, _) = pair(&proxy.access);
    node.run("doctor");
    proxy.set(Fault::Refuse("GET /disks/some/prefix/probes", 404));
    node.fails("doctor", 1, "completed uploads");
    assert_eq!(node.pid(), None);
}
