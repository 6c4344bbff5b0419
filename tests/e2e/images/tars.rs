//! Plain tar files, as GNU tar and bsdtar write them.

use tar::{Builder, EntryType, Header};

use super::*;
use crate::kernel::share_kernel;
use crate::oci::import_and_mount;

#[test]
fn every_sparse_format_and_compression_gives_the_same_filesystem() {
    let node = lone_node();
    node.sh(r"mkdir tree; cd tree; truncate -s 20G sparse hole; echo note >.wh.notes
        for part in $(seq 1 40); do seq $part 2000 | dd of=sparse bs=7001k seek=$part conv=notrunc; done
        name=$(printf 'caf\351'); echo latin >$name; ln -s $name link; ln $name $name$(seq -s- 50)
        touch -hd 2001-02-03 * .wh.notes .");
    import_filesystem(&node, "tree");
    node.sh(r#"mv out.raw expected.raw; debugfs -R "cat $(printf 'caf\351')" expected.raw | grep latin"#);
    for pack in [
        "tar -S --format=gnu -cz",
        "tar -S --format=pax --sparse-version=0.0 -c",
        "tar -S --format=pax --sparse-version=0.1 -cJ",
        "tar -S --format=pax --sparse-version=1.0 -cj",
        "bsdtar -c",
    ] {
        node.sh(&format!("{pack} -f tree.tar -C tree ."));
        assert_imports_as(&node, "tree.tar --size 64M", "expected.raw");
    }
}

#[test]
fn acls_and_attributes_are_kept_in_every_dialect() {
    let Some(_kernel) = share_kernel() else { return };
    let node = lone_node();
    // Group 4 is `adm` on this machine, which is all that GNU tar stores of it.
    node.sh("mkdir -p tree/etc tree/shared tree/plain; cd tree; getent group 4 >etc/group; touch file
        setfacl -m u:70077:rw,g:4:r,g::-,m::rwx file; setfacl -dm g:4:rx shared; setfacl -dm o::- plain
        setfattr -n user.a=b -v 0x0a00ff file");
    let list = |dir| {
        node.sh(&format!("cd {dir}; getfacl -n file shared plain; stat -c %a file shared plain"))
    };
    let packers = ["bsdtar", "tar --acls", "tar --acls --xattrs"];
    for (number, pack) in packers.iter().enumerate() {
        node.sh(&format!("{pack} -cf {number}.tar -C tree ."));
        import_and_mount(&node, &format!("{number}.tar"), &format!("mnt{number}"));
        assert_eq!(list(format!("mnt{number}")), list("tree".into()), "{pack}");
    }
    node.sh("for dir in mnt0 mnt2; do getfattr -e hex -n user.a=b $dir/file | grep 0x0a00ff; done");
    node.sh("tar --acls -cf nameless.tar -C tree file");
    node.fails("snapshot import nameless.tar s", 1, "--xattrs");
}

#[test]
fn global_records_labels_and_old_times_are_kept() {
    let node = lone_node();
    // This is the record that `tar --selinux` writes. It does so only where SELinux runs.
    node.sh("mkdir tree; touch -d '1969-12-31 23:59:58.25 UTC' tree/file
        tar --format=pax --pax-option=uid=1234,RHT.security.selinux:=system_u:object_r:etc_t:s0 -cf tree.tar -C tree file");
    import_filesystem(&node, "tree.tar");
    let found = node.sh("debugfs -R 'stat file' out.raw");
    let label = r#"security.selinux (27) = "system_u:object_r:etc_t:s0\000""#;
    for expected in ["User:  1234", label, "mtime: 0xfffffffe:3b9aca00"] {
        assert!(found.contains(expected), "{expected}: {found}");
    }
}

#[test]
fn tar_needs_no_end_marker_but_must_end_between_files() {
    let node = lone_node();
    node.sh("mkdir tree; seq 200 >tree/file; tar --format=pax -cf whole.tar -C tree file
        head -c 2560 whole.tar >unmarked.tar; cat whole.tar whole.tar >twice.tar");
    import_filesystem(&node, "whole.tar");
    node.sh("mv out.raw expected.raw");
    let warning = assert_imports_as(&node, "unmarked.tar --size 64M", "expected.raw");
    assert!(warning.contains("no end marker"), "{warning}");
    for len in [600, 1024, 1100, 1536, 2000] {
        node.sh(&format!("head -c {len} whole.tar >cut.tar"));
        node.fails("snapshot import cut.tar s", 1, "cut short");
    }
    node.fails("snapshot import twice.tar s", 1, "follows its end marker");
}

#[test]
fn fields_that_do_not_parse_are_refused() {
    let node = lone_node();
    let cases: [(&[(&str, &str)], &str); 6] = [
        (&[], "its uid or its gid"),
        (&[("uid", "nobody")], "its uid or its gid"),
        (&[("uid", "0"), ("mtime", "soon")], "its time"),
        (&[("uid", "0"), ("SCHILY.acl.ace", "owner@:rw::allow")], "NFSv4"),
        (&[("GNU.sparse.size", "9"), ("GNU.sparse.map", "5,1,2,1")], "out of order"),
        (&[("GNU.sparse.size", "9"), ("GNU.sparse.map", "5,1")], "does not match its data"),
    ];
    for (records, words) in cases {
        let (mut builder, mut header) = (Builder::new(Vec::new()), Header::new_ustar());
        header.set_entry_type(EntryType::Regular);
        header.set_mode(0o644);
        header.set_size(2);
        header.as_old_mut().uid = *b"nobody \0";
        builder.append_pax_extensions(records.iter().map(|it| (it.0, it.1.as_bytes()))).unwrap();
        builder.append_data(&mut header, "file", &b"ab"[..]).unwrap();
        fs::write(node.path("bad.tar"), builder.into_inner().unwrap()).unwrap();
        node.fails("snapshot import bad.tar s", 1, words);
    }
}
