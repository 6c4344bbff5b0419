//! The daemon's side of the keeper.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Stdio;
use std::sync::{Arc, Weak};
use std::time::Duration;

use mica_linux::programs::{OWN_PROGRAM, own_command};
use parking_lot::Mutex;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{SocketAddrUnix, bind, connect, listen};

use super::wire::{self, Kept, Message, SOCKET};
use crate::root::Root;
use crate::service::Invocation;

const NEW_SOCKET: &str = "keeper.new";
const PATIENCE: Duration = Duration::from_secs(30);

/// A keeper process is started when there is something to keep, and again if it dies.
pub(crate) struct Keeper {
    root: Root,
    node: String,
    this: Weak<Self>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    kept: Kept,
    revive: Option<Invocation>,
    own: Option<OwnedFd>,
    /// The previous daemon's keeper, which has to stay until this one's has everything.
    inherited: Option<OwnedFd>,
}

fn call(keeper: &OwnedFd, message: &Message, descriptors: &[OwnedFd]) -> io::Result<Kept> {
    wire::send(keeper, message, descriptors)?;
    let mut listed = Kept::new();
    while let (Message::Keep(key), descriptors) = wire::receive(keeper)? {
        listed.insert(key, descriptors);
    }
    Ok(listed)
}

fn dial(root: &Root, name: &str) -> io::Result<OwnedFd> {
    let socket = wire::socket()?;
    connect(&socket, &SocketAddrUnix::new(&root.socket_named(name).path)?)?;
    set_socket_timeout(&socket, Timeout::Recv, Some(PATIENCE))?;
    Ok(socket)
}

/// Whether the previous daemon has died and left a keeper, which may be starting another.
pub fn may_revive(root: &Root) -> bool {
    root.socket().path.exists() && dial(root, SOCKET).is_ok()
}

impl Keeper {
    /// Also returns the descriptors that the previous daemon left. The caller must hold the root's lock.
    pub fn open(root: &Root, node: &str) -> io::Result<(Arc<Self>, Kept)> {
        let inherited = dial(root, SOCKET).ok();
        let left = match inherited.as_ref().map(|keeper| call(keeper, &Message::List, &[])) {
            Some(Ok(left)) => left,
            // That keeper is alive but slow. Without its list, the devices that it holds would seem dead.
            Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => return Err(error),
            _ => Kept::new(),
        };
        let state = Mutex::new(State { inherited, ..State::default() });
        let new = |this: &Weak<Self>| Self {
            root: root.clone(),
            node: node.into(),
            this: this.clone(),
            state,
        };
        Ok((Arc::new_cyclic(new), left))
    }

    /// Records something that the previous daemon's keeper holds, for [`Self::replace_inherited`].
    pub fn inherit(&self, key: &str, descriptors: Vec<OwnedFd>) {
        self.state.lock().kept.insert(key.into(), descriptors);
    }

    /// Replaces the previous daemon's keeper. What was not inherited is closed.
    pub fn replace_inherited(&self) -> io::Result<()> {
        let mut state = self.state.lock();
        if state.inherited.is_some() || !state.kept.is_empty() {
            self.start(&mut state)?;
        }
        Ok(())
    }

    pub fn keep(&self, key: &str, descriptors: Vec<OwnedFd>) -> io::Result<()> {
        let mut state = self.state.lock();
        let tell = |keeper| call(keeper, &Message::Keep(key.into()), &descriptors).is_ok();
        let is_kept = state.own.as_ref().or(state.inherited.as_ref()).is_some_and(tell);
        state.kept.insert(key.into(), descriptors);
        if is_kept { Ok(()) } else { self.start(&mut state) }
    }

    pub fn forget(&self, key: &str) {
        let mut state = self.state.lock();
        state.kept.remove(key);
        state.tell(&Message::Forget(key.into()));
    }

    pub fn set_revival(&self, invocation: Option<Invocation>) {
        let mut state = self.state.lock();
        state.tell(&Message::Revive(invocation.clone()));
        state.revive = invocation;
    }

    /// The new keeper gets the socket's name only once it has everything.
    fn start(&self, state: &mut State) -> io::Result<()> {
        let (path, listener) = (self.root.socket_named(NEW_SOCKET), wire::socket()?);
        let _ = std::fs::remove_file(&path.path);
        bind(&listener, &SocketAddrUnix::new(&path.path)?)?;
        std::fs::set_permissions(&path.path, PermissionsExt::from_mode(0o600))?;
        listen(&listener, 4)?;
        let (keeper, inode) = (dial(&self.root, NEW_SOCKET)?, path.path.metadata()?.ino());
        let mut command = own_command(OWN_PROGRAM.as_ref());
        command.args(["keeper", &self.node, &inode.to_string(), "--root"]).arg(self.root.path());
        let mut child = command.stdin(listener).stderr(Stdio::null()).spawn()?;
        drop(command);
        for (key, descriptors) in &state.kept {
            call(&keeper, &Message::Keep(key.clone()), descriptors)?;
        }
        call(&keeper, &Message::Revive(state.revive.clone()), &[])?;
        std::fs::rename(&path.path, self.root.path().join(SOCKET))?;
        (state.own, state.inherited) = (Some(keeper), None);

        let this = self.this.clone();
        let watch = move || {
            let _ = child.wait();
            this.upgrade().inspect(|this| this.replace_dead());
        };
        std::thread::Builder::new().name("mica-watch".into()).spawn(watch).map(drop)
    }

    fn replace_dead(&self) {
        let mut state = self.state.lock();
        if state.own.as_ref().is_some_and(|own| call(own, &Message::Done, &[]).is_err())
            && let Err(error) = self.start(&mut state)
        {
            tracing::error!("the keeper died, and no other can be started: {error}");
        }
    }
}

impl State {
    /// A failure is ignored: it means that the keeper is dead, and the next one is told everything.
    fn tell(&self, message: &Message) {
        self.own.iter().chain(&self.inherited).for_each(|keeper| drop(call(keeper, message, &[])));
    }
}
