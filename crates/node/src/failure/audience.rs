//! Who reads a message, and what that reader calls mica's operations and options.

use mica_format::Name;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Audience {
    /// A person at a shell, who knows commands and flags.
    CommandLine,
    /// The author of a program, who knows routes and JSON fields.
    Api,
}

impl Audience {
    pub fn pick<T>(self, command_line: T, api: T) -> T {
        match self {
            Self::CommandLine => command_line,
            Self::Api => api,
        }
    }

    /// Names an operation, such as `disk ls` or `GET /v1/disks`.
    pub fn operation(self, command: &str, route: &str) -> String {
        self.pick(format!("`mica {command}`"), format!("`{route}`"))
    }

    pub fn status(self) -> String {
        self.operation("status", "GET /v1/status")
    }

    /// Names an operation on a disk whose command and route end in the same `verb`.
    pub fn on_disk(self, verb: &str, name: &Name) -> String {
        self.operation(&format!("disk {verb} {name}"), &format!("POST /v1/disks/{name}/{verb}"))
    }

    /// Names an option: the flag `--from-disk`, or the field `"from_disk"`.
    pub fn option(self, flag: &str) -> String {
        self.pick(format!("--{flag}"), format!("`\"{}\"`", flag.replace('-', "_")))
    }

    /// Names an option that is turned on: `--keep-log`, or `"keep_log": true`.
    pub fn switch(self, flag: &str) -> String {
        self.pick(format!("--{flag}"), format!("`\"{}\": true`", flag.replace('-', "_")))
    }
}
