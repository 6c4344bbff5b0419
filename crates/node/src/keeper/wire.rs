//! What a daemon and a keeper say to each other. They may be of different releases.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::retry_on_intr;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socket_with,
};
use serde::{Deserialize, Serialize};

use crate::service::Invocation;

pub const SOCKET: &str = "keeper.sock";
/// The most descriptors under one key. A keeper of release 1 takes no more.
pub const MAX_DESCRIPTORS: usize = 4;
const MAX_BYTES: usize = 128 << 10;

/// The descriptors that a keeper holds, by key.
pub type Kept = BTreeMap<String, Vec<OwnedFd>>;

/// The keeper answers each message with `Done`. Before that, it answers `List` with one `Keep` for
/// each key that it holds.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    /// The descriptors to hold are attached to this message.
    Keep(String),
    Forget(String),
    List,
    /// How to start a daemon if this one goes away.
    Revive(Option<Invocation>),
    Done,
}

pub fn socket() -> io::Result<OwnedFd> {
    Ok(socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

pub fn send(socket: &OwnedFd, message: &Message, descriptors: &[OwnedFd]) -> io::Result<()> {
    let (bytes, descriptors): (_, Vec<_>) =
        (serde_json::to_vec(message)?, descriptors.iter().map(AsFd::as_fd).collect());
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut rights = SendAncillaryBuffer::new(&mut space);
    assert!(rights.push(SendAncillaryMessage::ScmRights(&descriptors)));
    retry_on_intr(|| sendmsg(socket, &[IoSlice::new(&bytes)], &mut rights, SendFlags::NOSIGNAL))?;
    Ok(())
}

pub fn receive(socket: &OwnedFd) -> io::Result<(Message, Vec<OwnedFd>)> {
    let mut bytes = vec![0; MAX_BYTES];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut rights = RecvAncillaryBuffer::new(&mut space);
    let received = retry_on_intr(|| {
        recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut rights, RecvFlags::CMSG_CLOEXEC)
    })?;
    let mut descriptors = Vec::new();
    for message in rights.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            descriptors.extend(rights);
        }
    }
    Ok((serde_json::from_slice(&bytes[..received.bytes])?, descriptors))
}

/// Puts bytes into a file in memory, since descriptors are all that a keeper holds.
pub fn state_file(bytes: &[u8]) -> io::Result<OwnedFd> {
    let mut file = File::from(memfd_create("mica-state", MemfdFlags::CLOEXEC)?);
    file.write_all(bytes).map(|()| file.into())
}

pub fn read_state_file(file: OwnedFd) -> io::Result<Vec<u8>> {
    let file = File::from(file);
    let mut bytes = vec![0; file.metadata()?.len() as usize];
    file.read_exact_at(&mut bytes, 0).map(|()| bytes)
}
