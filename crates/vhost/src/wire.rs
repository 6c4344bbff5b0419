//! The messages of vhost-user, in the machine's byte order.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::net::UnixStream;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::fault::{Fault, require};

pub const GET_FEATURES: u32 = 1;
pub const SET_FEATURES: u32 = 2;
pub const SET_OWNER: u32 = 3;
pub const RESET_OWNER: u32 = 4;
pub const SET_MEM_TABLE: u32 = 5;
pub const SET_LOG_BASE: u32 = 6;
pub const SET_LOG_FD: u32 = 7;
pub const SET_VRING_NUM: u32 = 8;
pub const SET_VRING_ADDR: u32 = 9;
pub const SET_VRING_BASE: u32 = 10;
pub const GET_VRING_BASE: u32 = 11;
pub const SET_VRING_KICK: u32 = 12;
pub const SET_VRING_CALL: u32 = 13;
pub const SET_VRING_ERR: u32 = 14;
pub const GET_PROTOCOL_FEATURES: u32 = 15;
pub const SET_PROTOCOL_FEATURES: u32 = 16;
pub const GET_QUEUE_NUM: u32 = 17;
pub const SET_VRING_ENABLE: u32 = 18;
pub const SET_BACKEND_REQ_FD: u32 = 21;
pub const GET_CONFIG: u32 = 24;
pub const SET_CONFIG: u32 = 25;
pub const GET_INFLIGHT_FD: u32 = 31;
pub const SET_INFLIGHT_FD: u32 = 32;
pub const GET_MAX_MEM_SLOTS: u32 = 36;
pub const ADD_MEM_REG: u32 = 37;
pub const REM_MEM_REG: u32 = 38;
/// The back end sends this message on its own channel to the VMM.
const CONFIG_CHANGED: u32 = 2;

/// This virtio feature says that the back end has protocol features.
pub const HAS_PROTOCOL_FEATURES: u64 = 1 << 30;
/// While this virtio feature is set, the back end logs its writes to the requests' buffers.
pub const LOG_ALL: u64 = 1 << 26;
/// This flag of [`RingAddresses`] has the writes to the used ring logged.
pub const LOG_USED_RING: u32 = 1;

pub const REPLY_ACK: u64 = 1 << 3;
const MULTIQUEUE: u64 = 1;
const LOG_SHMFD: u64 = 1 << 1;
const BACKEND_REQ: u64 = 1 << 5;
const CONFIG: u64 = 1 << 9;
const INFLIGHT_SHMFD: u64 = 1 << 12;
const CONFIGURE_MEM_SLOTS: u64 = 1 << 15;
pub const PROTOCOL_FEATURES: u64 = MULTIQUEUE
    | LOG_SHMFD
    | REPLY_ACK
    | BACKEND_REQ
    | CONFIG
    | INFLIGHT_SHMFD
    | CONFIGURE_MEM_SLOTS;

const VERSION: u32 = 1;
const VERSION_MASK: u32 = 3;
const IS_REPLY: u32 = 4;
const NEEDS_REPLY: u32 = 8;
const HEADER_BYTES: usize = 12;
const MAX_BODY_BYTES: u32 = 8192;
const MAX_DESCRIPTORS: usize = 32;

#[derive(Clone, Copy, FromBytes, Serialize, Deserialize)]
#[repr(C)]
pub struct Region {
    pub guest_address: u64,
    pub len: u64,
    pub vmm_address: u64,
    pub file_offset: u64,
}

/// The addresses of the three parts are in the VMM's address space, not the guest's.
#[derive(Clone, Copy, Default, FromBytes, Serialize, Deserialize)]
#[repr(C)]
pub struct RingAddresses {
    pub index: u32,
    #[serde(default)]
    pub flags: u32,
    pub descriptors: u64,
    pub used: u64,
    pub available: u64,
    /// The guest address under which the dirty log has the used ring.
    #[serde(default)]
    pub used_in_log: u64,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, Serialize, Deserialize)]
#[repr(C)]
pub struct LogLayout {
    pub len: u64,
    pub file_offset: u64,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, Serialize, Deserialize)]
#[repr(C, packed)]
pub struct InflightLayout {
    pub len: u64,
    pub file_offset: u64,
    pub queues: u16,
    pub queue_size: u16,
}

pub struct Message {
    pub request: u32,
    pub needs_reply: bool,
    pub body: Vec<u8>,
    pub descriptors: Vec<OwnedFd>,
}

impl Message {
    pub fn field<T: FromBytes>(&self, at: usize) -> Result<T, Fault> {
        let read = self.body.get(at..).and_then(|rest| T::read_from_prefix(rest).ok());
        read.map(|(value, _)| value).ok_or(Fault::Invalid("a message is too short"))
    }

    pub fn descriptor(&mut self) -> Result<OwnedFd, Fault> {
        self.descriptors.pop().ok_or(Fault::Invalid("a message lacks its descriptor"))
    }
}

/// What has arrived of one message. It stays here until the message is answered, so that another
/// daemon can take over at any point before that.
#[derive(Default)]
pub struct Inbox {
    pub bytes: Vec<u8>,
    pub descriptors: Vec<OwnedFd>,
}

impl Inbox {
    /// Returns a copy of the message, or `None` once the VMM has hung up. It is safe to cancel.
    pub async fn receive(&mut self, socket: &UnixStream) -> Result<Option<Message>, Fault> {
        if self.fill(socket, HEADER_BYTES).await.is_err() {
            return Ok(None);
        }
        let mut header = [0u32; 3];
        header.as_mut_bytes().copy_from_slice(&self.bytes[..HEADER_BYTES]);
        let [request, flags, len] = header;
        require(
            flags & VERSION_MASK == VERSION && len <= MAX_BODY_BYTES,
            "it does not speak vhost-user",
        )?;
        self.fill(socket, HEADER_BYTES + len as usize).await?;
        Ok(Some(Message {
            request,
            needs_reply: flags & NEEDS_REPLY != 0,
            body: self.bytes[HEADER_BYTES..].into(),
            descriptors: self
                .descriptors
                .iter()
                .map(OwnedFd::try_clone)
                .collect::<Result<_, _>>()?,
        }))
    }

    /// Reads until `len` bytes are here.
    async fn fill(&mut self, socket: &UnixStream, len: usize) -> io::Result<()> {
        while self.bytes.len() < len {
            let mut buffer = vec![0; len - self.bytes.len()];
            let receive = || {
                let mut space =
                    [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
                let mut rights = RecvAncillaryBuffer::new(&mut space);
                let received = recvmsg(
                    socket,
                    &mut [IoSliceMut::new(&mut buffer)],
                    &mut rights,
                    RecvFlags::CMSG_CLOEXEC,
                )?;
                for message in rights.drain() {
                    if let RecvAncillaryMessage::ScmRights(rights) = message {
                        self.descriptors.extend(rights);
                        self.descriptors.truncate(MAX_DESCRIPTORS);
                    }
                }
                self.bytes.extend(&buffer[..received.bytes]);
                Ok(received.bytes)
            };
            if socket.async_io(Interest::READABLE, receive).await? == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(())
    }
}

pub async fn reply(
    socket: &UnixStream,
    request: u32,
    body: &[u8],
    mut descriptor: Option<&OwnedFd>,
) -> io::Result<()> {
    let message = [[request, VERSION | IS_REPLY, body.len() as u32].as_bytes(), body].concat();
    let mut rest = &message[..];
    while !rest.is_empty() {
        let send = || {
            let descriptors = descriptor.map(AsFd::as_fd);
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut rights = SendAncillaryBuffer::new(&mut space);
            if descriptors.is_some() {
                rights.push(SendAncillaryMessage::ScmRights(descriptors.as_slice()));
            }
            Ok(sendmsg(socket, &[IoSlice::new(rest)], &mut rights, SendFlags::NOSIGNAL)?)
        };
        let sent = socket.async_io(Interest::WRITABLE, send).await?;
        (rest, descriptor) = (&rest[sent..], None);
    }
    Ok(())
}

/// This polls, because waiting for readiness would also wake up for an unread message.
pub async fn until_hung_up(socket: &UnixStream) {
    while poll(&mut [PollFd::new(socket, PollFlags::RDHUP)], Some(&Timespec::default())) != Ok(1) {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// Tells the VMM that the configuration has changed, and returns whether that was sent.
pub fn announce_config(channel: &OwnedFd) -> bool {
    let message = [CONFIG_CHANGED, VERSION, 0];
    rustix::net::send(channel, message.as_bytes(), SendFlags::NOSIGNAL | SendFlags::DONTWAIT)
        .is_ok()
}
