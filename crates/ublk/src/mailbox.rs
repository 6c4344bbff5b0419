//! How other threads reach a ring's thread. The kernel accepts the completions of a queue only from
//! the thread that fetched its requests.

use std::io;
use std::os::fd::OwnedFd;

use mica_block::IoError;
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};

use crate::queue::Queue;

/// Identifies a request among all those of one thread.
#[derive(Clone, Copy)]
pub struct RequestId {
    /// The thread's own number for the queue.
    pub queue: u64,
    pub tag: u16,
}

impl RequestId {
    pub fn from_user_data(user_data: u64) -> Self {
        Self { queue: user_data >> u16::BITS, tag: user_data as u16 }
    }

    pub fn user_data(self) -> u64 {
        self.queue << u16::BITS | u64::from(self.tag)
    }
}

pub enum Message {
    Serve(Queue),
    Done(RequestId, Result<(), IoError>),
}

pub struct Mailbox {
    /// An eventfd that is readable while there are messages.
    pub wakeup: OwnedFd,
    messages: Mutex<Vec<Message>>,
}

impl Mailbox {
    pub fn new() -> io::Result<Self> {
        let wakeup = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { wakeup, messages: Mutex::default() })
    }

    pub fn post(&self, message: Message) {
        let mut messages = self.messages.lock();
        messages.push(message);
        if messages.len() == 1 {
            drop(messages);
            let _ = rustix::io::write(&self.wakeup, &1u64.to_ne_bytes());
        }
    }

    pub fn take(&self) -> Vec<Message> {
        let _ = rustix::io::read(&self.wakeup, &mut [0; 8]);
        std::mem::take(&mut *self.messages.lock())
    }
}
