//! The kinds of caller that the audit log knows.

use mica_api::types::AuditCaller;
use mica_format::record::Holder;
use mica_linux::process::Process;

/// The process at the other end of a connection, as the kernel names it.
#[derive(Clone, Copy)]
pub struct Connected {
    pub uid: u32,
    /// It is `None` for a process outside the daemon's pid namespace.
    pub pid: Option<u32>,
}

impl Connected {
    pub fn via(self, via: &str) -> AuditCaller {
        let Process { program, parent, login_uid } = self.pid.map(Process::of).unwrap_or_default();
        let (uid, pid) = (Some(self.uid), self.pid);
        AuditCaller { via: via.into(), uid, pid, program, parent, login_uid, ..Default::default() }
    }
}

/// This process, as a command that needs no daemon.
pub fn command() -> AuditCaller {
    let (uid, pid) = (rustix::process::geteuid().as_raw(), Some(std::process::id()));
    Connected { uid, pid }.via("command")
}

pub fn peer(Holder { node, host }: &Holder) -> AuditCaller {
    let (node, host) = (Some(node.to_string()), Some(super::redact::text(host)));
    AuditCaller { via: "peer".into(), node, host, ..Default::default() }
}

pub fn daemon(reason: &str) -> AuditCaller {
    let (pid, reason) = (Some(std::process::id()), Some(reason.into()));
    AuditCaller { via: "daemon".into(), pid, reason, ..Default::default() }
}
