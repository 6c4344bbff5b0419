//! Folders and OCI images become filesystems.

use std::fs;

use mica_testkit::real::{Process, boot, free_port, wait_until};
use mica_testkit::{MIB, noise};
use serde_json::{Value, json};
use tar::{Builder, EntryType, Header};

use crate::images::import_filesystem;
use crate::kernel::share_kernel;
use crate::*;

/// `cap_dac_override,cap_fowner=ep`. The byte of those two looks like a newline.
const CAPABILITY: &[u8] = b"\x01\0\0\x02\x0a\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

#[derive(Clone, Copy)]
pub enum Item<'a> {
    Folder,
    File(&'a [u8]),
    Link(&'a str),
    HardLink(&'a str),
    /// Set-user-id, with an owner and a capability.
    Special,
}
use Item::*;

/// Paths go in as they are, however odd.
pub fn layer(items: &[(&str, Item)]) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    for (path, item) in items {
        let (mut header, mut records) = (Header::new_ustar(), vec![("path", path.as_bytes())]);
        let (kind, content) = match *item {
            Folder => (EntryType::Directory, &[][..]),
            File(content) => (EntryType::Regular, content),
            Link(_) => (EntryType::Symlink, &[][..]),
            HardLink(_) => (EntryType::Link, &[][..]),
            Special => (EntryType::Regular, &b"special"[..]),
        };
        match item {
            Link(target) | HardLink(target) => records.push(("linkpath", target.as_bytes())),
            Special => records
                .extend([("SCHILY.xattr.security.capability", CAPABILITY), ("uid", b"3000000000")]),
            _ => {}
        }
        header.set_entry_type(kind);
        header.set_mode(if matches!(item, Special) { 0o4750 } else { 0o755 });
        header.set_gid(7);
        header.set_size(content.len() as u64);
        header.set_cksum();
        builder.append_pax_extensions(records).unwrap();
        builder.append(&header, content).unwrap();
    }
    builder.into_inner().unwrap()
}

/// Adds a blob to the layout `layout`, and returns its descriptor.
fn write_blob(node: &Node, bytes: &[u8], kind: &str) -> Value {
    fs::write(node.path("blob"), bytes).unwrap();
    let hex = node.sh("mkdir -p layout/blobs/sha256; hex=$(sha256sum blob | cut -c-64); mv blob layout/blobs/sha256/$hex; echo $hex");
    json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": format!("sha256:{hex}"), "size": bytes.len()})
}

/// `cpu` is `ARCH[/VARIANT]`. Returns the image's descriptor.
fn write_image(node: &Node, layers: &[Vec<u8>], cpu: &str) -> Value {
    let layers: Vec<_> = layers.iter().map(|it| write_blob(node, it, "layer.v1.tar")).collect();
    let digests: Vec<_> = layers.iter().map(|layer| &layer["digest"]).collect();
    let (architecture, variant) = cpu.split_once('/').unwrap_or((cpu, ""));
    let config = json!({"architecture": architecture, "os": "linux", "rootfs": {"type": "layers", "diff_ids": digests}});
    let config = write_blob(node, config.to_string().as_bytes(), "config.v1+json");
    let manifest = json!({"schemaVersion": 2, "config": config, "layers": layers});
    let mut image = write_blob(node, manifest.to_string().as_bytes(), "manifest.v1+json");
    image["platform"] = json!({"os": "linux", "architecture": architecture, "variant": variant});
    image
}

/// Writes the layout `layout`, with the image `v1`.
pub fn write_layout(node: &Node, layers: &[Vec<u8>]) {
    write_index(node, write_image(node, layers, "amd64"));
}

fn write_index(node: &Node, mut image: Value) {
    image["annotations"] = json!({"org.opencontainers.image.ref.name": "v1"});
    fs::write(
        node.path("layout/index.json"),
        json!({"schemaVersion": 2, "manifests": [image]}).to_string(),
    )
    .unwrap();
    fs::write(node.path("layout/oci-layout"), r#"{"imageLayoutVersion": "1.0.0"}"#).unwrap();
}

/// Starts a registry that has the layout's image as `team/app:1`, and returns its address too.
pub fn serve_layout(node: &Node) -> (Process, String) {
    let address = format!("127.0.0.1:{}", free_port());
    let config = json!({"version": "0.1", "storage": {"filesystem": {"rootdirectory": node.path("blobs")}}, "http": {"addr": address}});
    fs::write(node.path("registry.yml"), config.to_string()).unwrap();
    let (mut registry, log) =
        (Command::new("docker-registry"), fs::File::create(node.path("registry.log")).unwrap());
    let registry = Process::spawn(
        registry
            .arg("serve")
            .arg(node.path("registry.yml"))
            .stdout(log.try_clone().unwrap())
            .stderr(log),
    );
    wait_until("the registry listens", || std::net::TcpStream::connect(&address).is_ok());
    node.sh(&format!("skopeo --insecure-policy copy -q --dest-tls-verify=false oci:layout:v1 docker://{address}/team/app:1"));
    (registry, address)
}

/// Imports `source` as `name`, checks the filesystem, and mounts it on the folder `name`.
pub fn import_and_mount(node: &Node, source: &str, name: &str) {
    node.run(&format!("snapshot import {source} {name}"));
    node.sh(&format!(
        "e2fsck -fn {}",
        node.device(&format!("{name} --create --from-snapshot {name}"))
    ));
    node.run(&format!("disk mount {name} {name}"));
}

fn xattr(node: &Node, path: &str, name: &str) -> Vec<u8> {
    let mut value = [0; 4096];
    let len = rustix::fs::lgetxattr(node.path(path), name, &mut value).unwrap();
    value[..len].into()
}

#[test]
fn folder_keeps_owners_modes_links_holes_and_attributes() {
    let Some(_kernel) = share_kernel() else { return };
    let node = lone_node();
    node.sh("mkdir -p tree/dev tree/proc tree/run tree/sys tree/tmp tree/lost+found 'tree/a b/é' tree/many; cd tree
        seq 100000 >file; ln file 'a b/twin'; ln -s /nowhere dangling; ln -s $(seq -s/ 60) long; : >empty
        truncate -s 5G sparse; echo middle | dd of=sparse bs=1M seek=3000 conv=notrunc; truncate -s 9999 hole
        mkfifo fifo; mknod dev/null c 1 3; (cd many; seq 3000 | xargs touch)
        chown 70000:80000 file; chown -h 5:6 dangling; chmod 6711 file; chmod 1777 tmp; chmod 750 .; touch -d 2001-02-03 file");
    // user::rw- user:77:r-- group::r-- mask::r-- other::---
    let acl = [
        (1u16, 6u16, u32::MAX),
        (2, 4, 77),
        (4, 4, u32::MAX),
        (0x10, 4, u32::MAX),
        (0x20, 0, u32::MAX),
    ];
    let acl = acl.map(|(tag, rights, id)| {
        [&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat()
    });
    let acl = [vec![2, 0, 0, 0], acl.concat()].concat();
    let attributes = [
        ("file", "security.capability", CAPABILITY),
        ("a b", "user.note", &[9; 900]),
        ("empty", "system.posix_acl_access", &acl),
    ];
    for (path, name, value) in attributes {
        rustix::fs::lsetxattr(
            node.path("tree").join(path),
            name,
            value,
            rustix::fs::XattrFlags::empty(),
        )
        .unwrap();
    }
    import_and_mount(&node, "tree", "mnt");
    let list = |dir| {
        node.sh(&format!(
            "cd {dir}; find . -name lost+found -prune -o -printf '%p %y %m %U %G %n %l %T@\\n' | sort
            stat -c '%s %t %T' file empty sparse hole dev/null; md5sum file hole; dd if=sparse bs=1M skip=3000 count=1 | md5sum"
        ))
    };
    assert!(list("mnt") == list("tree"));
    for (path, name, value) in attributes {
        assert_eq!(xattr(&node, &format!("mnt/{path}"), name), value);
    }
    assert!(node.run("snapshot ls")[0]["size"].as_u64() < Some(2 << 30));
    node.fails("snapshot import tree small --size 1M", 2, "--size");
}

#[test]
fn layers_replace_hide_and_link_and_none_reaches_outside() {
    let Some(_kernel) = share_kernel() else { return };
    let node = lone_node();
    node.sh("mkdir outside; echo safe >outside/victim");
    let outside = node.path("outside").display().to_string();
    let lower = layer(&[
        ("usr/bin/tool", Special),
        ("bin", Link("usr/bin")),
        ("gone/deep/file", File(b"")),
        ("opaque/old", File(b"")),
        ("opaque/sub/old", File(b"")),
        ("was-folder/file", File(b"")),
        ("was-file", File(b"")),
        ("first", File(b"shared")),
        ("second", HardLink("first")),
        ("escape", Link(&outside)),
        ("up", Link("../../..")),
    ]);
    let upper = layer(&[
        (".wh.gone", File(b"")),
        ("opaque/sub/new", File(b"")),
        ("opaque/.wh..wh..opq", File(b"")),
        ("was-folder", File(b"")),
        ("was-file/", Folder),
        ("first", File(b"replaced")),
        ("bin/alias", HardLink("/bin/tool")),
        ("escape/victim", File(b"hit")),
        ("escape/.wh.other", File(b"")),
        ("../../dots", File(b"")),
        ("up/climbed", File(b"")),
        ("/absolute", File(b"")),
    ]);
    write_layout(&node, &[lower, upper]);
    import_and_mount(&node, "layout", "mnt");
    let found = node.sh("cd mnt; find . -path ./tmp -prune -o -type f -print | sort | xargs");
    assert_eq!(
        found,
        "./absolute ./climbed ./dots ./first ./opaque/sub/new ./second ./usr/bin/alias ./usr/bin/tool ./was-folder"
    );
    assert_eq!(
        node.sh(&format!("cat outside/* mnt{outside}/victim mnt/first mnt/second")),
        "safe\nhitreplacedshared"
    );
    assert_eq!(
        node.sh("test -d mnt/was-file -a ! -e mnt/gone; stat -c '%a %u %g %h' mnt/bin/alias"),
        "4750 3000000000 7 2"
    );
    assert_eq!(xattr(&node, "mnt/usr/bin/tool", "security.capability"), CAPABILITY);

    let hostile = [
        (layer(&[("stolen", HardLink(&format!("{outside}/victim")))]), "links to no file"),
        (layer(&[("loop", Link("loop")), ("loop/file", File(b""))]), "form a loop"),
        (layer(&[(&"d/".repeat(600), Folder)]), "512 folders deep"),
        (layer(&[("file", File(&[1; 5000]))])[..4000].into(), "cut short"),
    ];
    for (bytes, words) in hostile {
        write_layout(&node, &[bytes]);
        node.fails("snapshot import layout bad", 1, words);
    }
    write_layout(&node, &[layer(&[("file", File(b"marker"))])]);
    node.sh("sed -i s/marker/forged/ layout/blobs/sha256/*");
    node.fails("snapshot import layout bad", 1, "does not match its digest");
}

#[test]
fn archives_give_the_same_disk_as_their_layout() {
    let node = lone_node();
    write_layout(
        &node,
        &[layer(&[("a", File(&noise(1, MIB))), ("b", Special)]), layer(&[(".wh.b", File(b""))])],
    );
    node.sh("copy='skopeo --insecure-policy copy -q oci:layout:v1'
        $copy oci-archive:gzip.tar:v1; $copy docker-archive:docker.tar:app:v1
        $copy --dest-compress-format zstd oci:two:zstd; $copy oci:two:gzip
        $copy dir:skopeo; tar cf skopeo.tar -C skopeo .; gzip -k docker.tar; mkdir saved; tar xf docker.tar -C saved");
    node.sh("sed s/special/damaged/ docker.tar >rotten.tar; tar cf plain.tar layout; tar cf cut.tar -C layout blobs");
    node.fails("snapshot import rotten.tar s", 1, "does not match its digest");
    node.fails("snapshot import cut.tar s", 1, "cut short");
    node.fails("snapshot import layout s --platform linux/arm64", 3, "linux/amd64");
    node.run("snapshot import plain.tar plain --size 2049M");
    node.fails("snapshot import two s", 2, "several images");
    node.fails("snapshot import two:v9 s", 3, "no such image");
    node.sh("tar cf layout-dir.tar layout; mkdir up; cp -a skopeo up; tar czf skopeo-dir.tgz ./up/skopeo");
    for (number, source) in [
        "layout",
        "gzip.tar",
        "docker.tar",
        "docker.tar:v1",
        "oci:two:zstd",
        "two:gzip",
        "skopeo",
        "dir:skopeo",
        "skopeo.tar",
        "docker.tar.gz",
        "saved",
        "layout-dir.tar",
        "skopeo-dir.tgz",
    ]
    .iter()
    .enumerate()
    {
        node.run(&format!("snapshot import {source} s{number} --size 64M"));
        node.run(&format!("snapshot export s{number} {number}.raw"));
        node.sh(&format!("cmp 0.raw {number}.raw"));
    }
}

#[test]
fn layer_that_is_no_tar_is_refused_and_a_container_disk_gives_its_disk() {
    let node = lone_node();
    let disk = [vec![0; 1024], noise(1, 3072)].concat();
    for bytes in [&disk[..], &disk[1024..], b"{}"] {
        write_layout(&node, &[layer(&[("file", File(b""))]), bytes.into()]);
        node.fails("snapshot import layout s", 2, "is not a tar file");
    }
    write_layout(&node, &[layer(&[])]);
    node.fails("snapshot import layout s", 2, "holds no files");
    write_layout(&node, &[layer(&[("disk/vm.img", File(&disk))]), layer(&[])]);
    assert_eq!(node.run("snapshot import layout s")["size"], disk.len());
}

#[test]
fn platform_is_chosen_as_containerd_does() {
    let node = lone_node();
    let image = |cpu: &str| write_image(&node, &[layer(&[("cpu", File(cpu.as_bytes()))])], cpu);
    let manifests = ["amd64/v3", "amd64", "arm/v7", "arm64"].map(image);
    let index = json!({"schemaVersion": 2, "manifests": manifests}).to_string();
    write_index(&node, write_blob(&node, index.as_bytes(), "index.v1+json"));
    node.sh("skopeo --insecure-policy copy -q --all oci:layout:v1 dir:all");
    let chosen = |source| {
        let warnings = import_filesystem(&node, source);
        (node.sh("debugfs -R 'cat cpu' out.raw"), warnings.contains("is made for"))
    };
    assert_eq!(chosen("layout"), ("amd64".into(), false));
    assert_eq!(chosen("all --platform linux/amd64/v4"), ("amd64/v3".into(), false));
    assert_eq!(chosen("layout --platform linux/arm64/v8"), ("arm64".into(), false));
    node.fails("snapshot import layout s --platform linux/arm/v6", 3, "linux/arm/v7");

    write_index(&node, image("s390x"));
    node.sh("skopeo --insecure-policy copy -q oci:layout:v1 docker-archive:saved.tar");
    assert_eq!(chosen("layout"), ("s390x".into(), true));
    assert_eq!(chosen("saved.tar"), ("s390x".into(), true));
    assert_eq!(chosen("saved.tar --platform s390x"), ("s390x".into(), false));
}

#[test]
fn new_version_of_a_folder_uploads_only_what_is_new() {
    let node = lone_node();
    node.sh("mkdir tree");
    (0..20).for_each(|seed| {
        fs::write(node.path(&format!("tree/file-{seed}")), noise(seed, MIB - 99)).unwrap()
    });
    node.run("snapshot import tree v1");
    let before = bytes_below(&node.root.join("store"));
    // It comes first, and so moves all the others.
    fs::write(node.path("tree/added"), noise(99, 10_000)).unwrap();
    node.fails("snapshot import tree v2 --base v0", 3, "does not exist");
    node.run("snapshot import tree v2 --base v1");
    assert!(bytes_below(&node.root.join("store")) < before + MIB / 4);
    node.run("snapshot import tree plain");
    node.run("snapshot export v2 v2.raw");
    node.run("snapshot export plain plain.raw");
    node.sh("cmp v2.raw plain.raw");
}

#[test]
fn image_from_a_registry_boots() {
    let node = lone_node();
    let busybox = fs::read(node.sh("command -v busybox")).unwrap();
    let init =
        b"#!/bin/sh\necho \"BOOTED $(busybox cat /etc/*)\"; busybox sleep 1; busybox poweroff -f\n";
    let lower = layer(&[
        ("bin/busybox", File(&busybox)),
        ("bin/sh", Link("busybox")),
        ("etc/old", File(b"old")),
    ]);
    let upper =
        layer(&[("sbin/init", File(init)), ("etc/.wh.old", File(b"")), ("etc/new", File(b"new"))]);
    write_layout(&node, &[lower, upper]);

    let (_registry, address) = serve_layout(&node);

    node.fails(&format!("snapshot import {address}/team/app:2 app"), 3, "has no image");
    node.run(&format!("snapshot import {address}/team/app:1 app"));
    assert!(boot(&node.uri("vm --create --from-snapshot app")).contains("BOOTED new"));
}
