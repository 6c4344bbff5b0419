//! A small VMM and guest with one ring, for messages and descriptors that no real one lets a test make.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use super::wait_until;

const VMM_ADDRESS: u64 = 0x7000_0000_0000;
const AVAILABLE: u64 = 0x1000;
const USED: u64 = 0x2000;
const RING: u16 = 128;

pub struct Vmm {
    /// It starts at the guest's address 0, with the ring's descriptors.
    memory: File,
    kick: OwnedFd,
    socket: Option<UnixStream>,
    inflight: Option<(Vec<u8>, OwnedFd)>,
    offered: u16,
    /// Firecracker does not ask for the table of requests in flight.
    pub tracks_inflight: bool,
    /// Those of the device that the guest accepts.
    pub features: u64,
}

/// Its address, its length, its flags and the next.
pub type Descriptor = (u64, u32, u16, u16);

fn words(values: &[u64]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

impl Default for Vmm {
    fn default() -> Self {
        let memory = File::from(memfd_create("guest", MemfdFlags::CLOEXEC).unwrap());
        memory.set_len(Self::MEMORY_BYTES).unwrap();
        let (kick, features) = (
            eventfd(0, EventfdFlags::CLOEXEC).unwrap(),
            Self::FLUSH_FEATURE | 1 << 28 | 1 << 30 | 1 << 32,
        );
        Self {
            memory,
            kick,
            socket: None,
            inflight: None,
            offered: 0,
            tracks_inflight: true,
            features,
        }
    }
}

impl Vmm {
    pub const MEMORY_BYTES: u64 = 4 << 20;
    pub const FLUSH_FEATURE: u64 = 1 << 9;
    pub const LOG_FEATURE: u64 = 1 << 26;
    pub const EVENT_INDEX_FEATURE: u64 = 1 << 29;
    pub const READ: u32 = 0;
    pub const WRITE: u32 = 1;
    pub const FLUSH: u32 = 4;
    pub const SERIAL: u32 = 8;

    /// As QEMU does after a back end has died: it goes on from the used index. Every message is acknowledged.
    pub fn connect(&mut self, path: &str) -> io::Result<()> {
        self.socket = None;
        let socket = UnixStream::connect(path)?;
        socket.set_read_timeout(Some(Duration::from_secs(120)))?;
        self.socket = Some(socket);
        self.ask(1, &[])?;
        let protocol_features = self.ask(15, &[])?;
        self.tell(16, &protocol_features, None)?;
        self.tell(2, &words(&[self.features]), None)?;
        if self.tracks_inflight && self.inflight.is_none() {
            let (shape, file) =
                self.exchange(31, &words(&[0, 0, 1 | u64::from(RING) << 16]), None)?;
            self.inflight = Some((shape, file.unwrap()));
        }
        if let Some((shape, file)) = &self.inflight {
            self.tell(32, shape, Some(file.as_fd()))?;
        }
        self.tell(
            5,
            &words(&[1, 0, Self::MEMORY_BYTES, VMM_ADDRESS, 0]),
            Some(self.memory.as_fd()),
        )?;
        self.tell(8, &words(&[u64::from(RING) << 32]), None)?;
        self.tell(10, &words(&[u64::from(self.used_index()) << 32]), None)?;
        self.log_used_ring_at(None)?;
        self.tell(12, &words(&[0]), Some(self.kick.as_fd()))?;
        self.tell(18, &words(&[1 << 32]), None)
    }

    /// Sends the ring's addresses, with the one under which its used ring is to be logged.
    pub fn log_used_ring_at(&self, address: Option<u64>) -> io::Result<()> {
        let (flags, logged) = (u64::from(address.is_some()) << 32, address.unwrap_or(0));
        let (used, available) = (VMM_ADDRESS + USED, VMM_ADDRESS + AVAILABLE);
        self.tell(9, &words(&[flags, VMM_ADDRESS, used, available, logged]), None)
    }

    pub fn log_buffers(&self, is_on: bool) -> io::Result<()> {
        self.tell(2, &words(&[self.features | if is_on { Self::LOG_FEATURE } else { 0 }]), None)
    }

    /// Makes `len` bytes of `file`, from `offset` on, the dirty log.
    pub fn set_log(&self, file: &File, offset: u64, len: u64) -> io::Result<()> {
        let layout = words(&[len, offset]);
        let (reply, _) = self.exchange(6, &layout, Some(file.as_fd()))?;
        if reply == layout { Ok(()) } else { Err(io::Error::other("refused")) }
    }

    /// For a test that sends a message in parts, or reads its reply later.
    pub fn socket(&self) -> &UnixStream {
        self.socket.as_ref().unwrap()
    }

    pub fn ask(&self, request: u32, body: &[u8]) -> io::Result<Vec<u8>> {
        self.exchange(request, body, None).map(|(reply, _)| reply)
    }

    /// Fails unless it is acknowledged as done.
    pub fn tell(
        &self,
        request: u32,
        body: &[u8],
        descriptor: Option<BorrowedFd>,
    ) -> io::Result<()> {
        let (ack, _) = self.exchange(request, body, descriptor)?;
        if ack == [0; 8] { Ok(()) } else { Err(io::Error::other("refused")) }
    }

    fn exchange(
        &self,
        request: u32,
        body: &[u8],
        descriptor: Option<BorrowedFd>,
    ) -> io::Result<(Vec<u8>, Option<OwnedFd>)> {
        let mut socket = self.socket();
        let header = [request, 9, body.len() as u32].map(u32::to_le_bytes).concat();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut rights = SendAncillaryBuffer::new(&mut space);
        rights.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
        sendmsg(
            socket,
            &[IoSlice::new(&header), IoSlice::new(body)],
            &mut rights,
            SendFlags::NOSIGNAL,
        )?;

        let (mut header, mut space) =
            ([0; 12], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut rights = RecvAncillaryBuffer::new(&mut space);
        if recvmsg(
            socket,
            &mut [IoSliceMut::new(&mut header)],
            &mut rights,
            RecvFlags::CMSG_CLOEXEC,
        )?
        .bytes
            < 12
        {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        assert_eq!(header[..8], [request, 5].map(u32::to_le_bytes).concat());
        let mut reply = vec![0; u32::from_le_bytes(*header.last_chunk().unwrap()) as usize];
        socket.read_exact(&mut reply)?;
        let descriptor = rights.drain().find_map(|it| {
            if let RecvAncillaryMessage::ScmRights(mut it) = it { it.next() } else { None }
        });
        Ok((reply, descriptor))
    }

    pub fn poke(&self, address: u64, bytes: &[u8]) {
        self.memory.write_all_at(bytes, address).unwrap();
    }

    pub fn peek(&self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.memory.read_exact_at(&mut bytes, address).map(|()| bytes).unwrap()
    }

    /// Where the data of the request `slot` is. Its header and its status lie before that.
    pub fn data_at(slot: u16) -> u64 {
        0x10_000 * (u64::from(slot) + 1)
    }

    /// The descriptors of a sound request, which start at three times `slot`.
    pub fn prepare(&self, slot: u16, kind: u32, offset: u64, len: u32) -> [Descriptor; 3] {
        let (at, head) = (Self::data_at(slot), 3 * slot);
        self.poke(at - 32, &words(&[kind.into(), offset / 512, u64::MAX]));
        [
            (at - 32, 16, 1, head + 1),
            (at, len, if matches!(kind, Self::READ | Self::SERIAL) { 3 } else { 1 }, head + 2),
            (at - 16, 1, 2, 0),
        ]
    }

    pub fn offer(&mut self, slot: u16, chain: &[Descriptor]) {
        for (index, &(address, len, flags, next)) in (3 * u64::from(slot)..).zip(chain) {
            self.poke(
                16 * index,
                &words(&[address, u64::from(len) | u64::from(flags) << 32 | u64::from(next) << 48]),
            );
        }
        self.poke(AVAILABLE + 4 + 2 * u64::from(self.offered % RING), &(3 * slot).to_le_bytes());
        self.offered = self.offered.wrapping_add(1);
        self.poke(AVAILABLE + 2, &self.offered.to_le_bytes());
        self.kick();
    }

    pub fn kick(&self) {
        rustix::io::write(&self.kick, &1u64.to_ne_bytes()).unwrap();
    }

    pub fn submit(&mut self, slot: u16, kind: u32, offset: u64, len: u32) {
        self.offer(slot, &self.prepare(slot, kind, offset, len));
    }

    fn used_index(&self) -> u16 {
        u16::from_le_bytes(self.peek(USED + 2, 2).try_into().unwrap())
    }

    /// The index of the request for which the device wants a kick.
    pub fn event_index(&self) -> u16 {
        u16::from_le_bytes(self.peek(USED + 4 + 8 * u64::from(RING), 2).try_into().unwrap())
    }

    /// The slots of all requests that were ever answered, in that order.
    pub fn answered(&self) -> Vec<u16> {
        let count = usize::from(self.used_index());
        assert!(count <= RING.into());
        self.peek(USED + 4, 8 * count).chunks(8).map(|element| u16::from(element[0]) / 3).collect()
    }

    /// Waits for the answer to a slot that was used once.
    pub fn status(&self, slot: u16) -> u8 {
        wait_until("the request is answered", || self.answered().contains(&slot));
        self.peek(Self::data_at(slot) - 16, 1)[0]
    }
}
