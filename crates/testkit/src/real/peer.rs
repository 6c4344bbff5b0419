//! The servers of a plain file that benchmarks compare mica with.

use std::io::Write;
use std::path::Path;
use std::process::Command;

use super::job::Target;
use super::{Process, wait_until};
use crate::{MIB, noise};

pub struct Peer {
    pub name: String,
    pub target: Target,
    _process: Process,
}

/// How a QEMU program reads and writes its file.
#[derive(Clone, Copy, PartialEq)]
pub enum Caching {
    Buffered,
    /// This also uses io_uring.
    Direct,
}

impl Peer {
    pub fn nbdkit(file: &Path) -> Self {
        Self::start("nbdkit".into(), file, "-f -U SOCKET file FILE")
    }

    pub fn qemu_nbd(file: &Path, caching: Caching) -> Self {
        let (name, options) = qemu_file("qemu-nbd", caching);
        Self::start(name, file, &format!("-t -k SOCKET --image-opts {options}"))
    }

    pub fn qemu_storage_daemon(file: &Path, caching: Caching) -> Self {
        let (name, options) = qemu_file("qemu-storage-daemon", caching);
        let export = "vhost-user-blk,id=disk,node-name=file,writable=on,addr.type=unix";
        let line =
            format!("--blockdev {options},node-name=file --export {export},addr.path=SOCKET");
        Self::start(name, file, &line)
    }

    /// `name` begins with the program. In `line`, SOCKET and FILE stand for those.
    fn start(name: String, file: &Path, line: &str) -> Self {
        let socket = format!("{}.{}.sock", file.display(), name.replace(", ", "-"));
        let fill_in =
            |word: &str| word.replace("SOCKET", &socket).replace("FILE", file.to_str().unwrap());
        let mut command = Command::new(name.split(',').next().unwrap());
        let process = Process::spawn(command.args(line.split(' ').map(fill_in)));
        wait_until("the peer listens", || std::fs::exists(&socket).unwrap());
        let target = match line.contains("vhost-user") {
            true => Target::VhostUser(socket),
            false => Target::Fio(format!("nbd+unix:///?socket={socket}")),
        };
        Self { name, target, _process: process }
    }
}

/// Returns the peer's name and the options for its file, which other peers may serve too.
fn qemu_file(program: &str, caching: Caching) -> (String, String) {
    let options = "driver=file,filename=FILE,locking=off";
    match caching {
        Caching::Buffered => (program.into(), options.into()),
        Caching::Direct => {
            (format!("{program}, direct"), format!("{options},cache.direct=on,aio=io_uring"))
        }
    }
}

/// Longer writes would leave large folios in the page cache, which slow a peer's small writes.
pub fn fill_file(path: &Path, mib: usize) {
    let mut file = std::fs::File::create(path).unwrap();
    for at in 0..mib {
        noise(at as u64, MIB).chunks(4096).for_each(|page| file.write_all(page).unwrap());
    }
}
