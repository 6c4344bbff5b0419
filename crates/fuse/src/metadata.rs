//! Answering the requests that do not touch the disk's data.

use rustix::io::Errno;

use crate::journal::Inbox;
use crate::wire::{self, Access, Attributes, Request};

/// Returns the body of the reply.
pub fn answer(request: &Request, inbox: &mut Inbox, size_bytes: u64) -> Result<Vec<u8>, Errno> {
    if request.opcode == wire::SETATTR {
        let old = inbox.access();
        let new = inbox
            .new_attributes()
            .filter(|_| old.mode != 0)
            .and_then(|it| it.apply(old, size_bytes));
        inbox.set_access(new.ok_or(Errno::PERM)?);
    }
    if inbox.is_shared() && request.opens_for_writing() {
        return Err(Errno::ROFS);
    }
    if matches!(request.opcode, wire::OPEN | wire::RELEASE) {
        inbox.count_open(if request.opcode == wire::OPEN { 1 } else { -1 });
    }
    let attributes = |inode: u64| {
        let Access { mode, uid, gid } = inbox.access();
        let (mode, size) = match mode {
            0 if inode == wire::ROOT => (wire::DIRECTORY | 0o700, 0),
            0 => (wire::REGULAR_FILE | 0o600, size_bytes),
            mode => (mode, size_bytes),
        };
        let (blocks, links, block_bytes) = (size / 512, 1, 4096);
        Attributes {
            inode,
            size,
            blocks,
            mode,
            links,
            uid,
            gid,
            block_bytes,
            ..Attributes::default()
        }
    };
    match request.opcode {
        wire::INIT => Ok(wire::init()),
        wire::LOOKUP => Ok(wire::entry(&attributes(wire::FILE))),
        wire::GETATTR | wire::SETATTR => Ok(wire::attributes(&attributes(request.node))),
        wire::OPEN => Ok(wire::opened(inbox.is_shared())),
        wire::STATFS => Ok(wire::filesystem(size_bytes)),
        wire::RELEASE | wire::DESTROY => Ok(Vec::new()),
        _ => Err(Errno::NOSYS),
    }
}
