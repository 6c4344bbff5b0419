//! The keeper itself. It never reads or writes what it holds.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::process::{Child, Stdio};
use std::time::Duration;

use mica_linux::programs::OWN_PROGRAM;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{SocketFlags, accept_with};

use super::wire::{self, Kept, Message, SOCKET};
use crate::published::{devices, files};
use crate::root::Root;
use crate::service::Invocation;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);

#[derive(Default)]
struct State {
    kept: Kept,
    revive: Option<Invocation>,
    revived: Option<Child>,
}

/// Runs the keeper. Standard input is its listening socket, whose file has the number `inode`. It
/// exits once another keeper's socket has replaced that file.
pub fn run(root: &Root, node: &str, inode: u64) -> io::Result<()> {
    let _ = (rustix::process::setsid(), rustix::thread::set_name(c"mica-keeper"));
    let listener = io::stdin().as_fd().try_clone_to_owned()?;
    let mut state = State::default();
    loop {
        state.serve(&accept_with(&listener, SocketFlags::CLOEXEC)?);
        let mut pause = FIRST_PAUSE;
        loop {
            match std::fs::metadata(root.path().join(SOCKET)) {
                Ok(socket) if socket.ino() == inode && !state.kept.is_empty() => state.revive(root),
                Ok(_) => return Ok(()),
                Err(error) if error.kind() == io::ErrorKind::NotFound && !root.has_disks() => {
                    // The root is gone, so no daemon will come. Errors are better than a hang.
                    drop(state);
                    devices::sweep(node, &[]);
                    files::sweep(node, &[]);
                    return Ok(());
                }
                Err(_) => return Ok(()),
            }
            let timeout = Timespec::try_from(pause).ok();
            if poll(&mut [PollFd::new(&listener, PollFlags::IN)], timeout.as_ref()) == Ok(1) {
                break;
            }
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }
}

impl State {
    /// Returns when the daemon has gone.
    fn serve(&mut self, daemon: &OwnedFd) {
        while let Ok((message, descriptors)) = wire::receive(daemon) {
            match message {
                Message::Keep(key) => drop(self.kept.insert(key, descriptors)),
                Message::Forget(key) => drop(self.kept.remove(&key)),
                Message::Revive(invocation) => self.revive = invocation,
                Message::List => self.kept.iter().for_each(|(key, descriptors)| {
                    let _ = wire::send(daemon, &Message::Keep(key.clone()), descriptors);
                }),
                Message::Done => {}
            }
            let _ = wire::send(daemon, &Message::Done, &[]);
        }
    }

    /// Starts a daemon from the keeper's own program, which is the same release as the dead daemon.
    fn revive(&mut self, root: &Root) {
        let is_starting = |child: &mut Child| matches!(child.try_wait(), Ok(None));
        if let Some(invocation) = &self.revive
            && !self.revived.as_mut().is_some_and(is_starting)
            && let Ok(log) = root.open_daemon_log()
        {
            let mut command = invocation.command(OWN_PROGRAM.as_ref());
            self.revived = command.stdin(Stdio::null()).stderr(log).spawn().ok();
        }
    }
}
