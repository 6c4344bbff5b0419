//! Azurite for Azure, and moto for AWS's STS and S3. Each listens on loopback, and has one empty
//! bucket.

use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::time::SystemTime;

use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine};
use tempfile::TempDir;

use crate::real::{Process, StoreAccess, free_port, run, tools_dir, wait_until};

const BUCKET: &str = "disks";
const AZURE_ACCOUNT: &str = "mica";
const AZURE_KEY: &[u8] = b"a key for tests only";

/// Starts a server that gets none of the caller's credentials or proxies, and waits for its port.
fn serve(command: &mut Command, dir: &TempDir, port: u16) -> Process {
    command.env("PATH", std::env::var_os("PATH").unwrap_or_default()).env("HOME", dir.path());
    let mut process =
        Process::spawn(command.current_dir(dir.path()).stdout(Stdio::null()).stderr(Stdio::null()));
    wait_until("the emulator listens", || {
        assert_eq!(process.0.try_wait().unwrap(), None, "{command:?} has ended");
        TcpStream::connect(("127.0.0.1", port)).is_ok()
    });
    process
}

fn put(url: &str, headers: &[String]) {
    let mut curl = Command::new("curl");
    curl.args(["-sS", "--fail-with-body", "--noproxy", "*", "-X", "PUT", url]);
    run(curl.args(headers.iter().flat_map(|header| ["-H", header])));
}

pub struct Azurite {
    port: u16,
    _process: Process,
    _dir: TempDir,
}

impl Azurite {
    pub fn start() -> Self {
        let (dir, port) = (TempDir::with_prefix("mica-azurite-").unwrap(), free_port());
        let mut command = Command::new(tools_dir().join("azurite/node_modules/.bin/azurite-blob"));
        command
            .env_clear()
            .env(
                "AZURITE_ACCOUNTS",
                format!("{AZURE_ACCOUNT}:{}", BASE64_STANDARD.encode(AZURE_KEY)),
            )
            .args(["--blobHost", "127.0.0.1", "--blobPort", &port.to_string()])
            .args(["--disableTelemetry", "--inMemoryPersistence", "--silent"]);
        let server = Self { port, _process: serve(&mut command, &dir, port), _dir: dir };
        server.put(BUCKET, ("restype", "container"), None);
        server
    }

    pub fn access(&self) -> StoreAccess {
        StoreAccess::default()
            .with("MICA_STORE", &format!("az://{BUCKET}/some/prefix"))
            .with("AZURE_STORAGE_ENDPOINT", &self.endpoint())
            .with("AZURE_STORAGE_ACCOUNT_NAME", AZURE_ACCOUNT)
            .with("AZURE_STORAGE_ACCOUNT_KEY", &BASE64_STANDARD.encode(AZURE_KEY))
    }

    /// Moves an object of the store to the archive tier.
    pub fn archive(&self, key: &str) {
        let path = format!("{BUCKET}/some/prefix/{key}");
        self.put(&path, ("comp", "tier"), Some("x-ms-access-tier:Archive"));
    }

    fn endpoint(&self) -> String {
        format!("http://127.0.0.1:{}/{AZURE_ACCOUNT}", self.port)
    }

    /// A PUT without a body, signed with the account's key.
    #[allow(clippy::disallowed_methods, reason = "a real server goes by the real time")]
    fn put(&self, path: &str, (name, value): (&str, &str), header: Option<&str>) {
        let date = format!("x-ms-date:{}", httpdate::fmt_http_date(SystemTime::now()));
        let mut headers: Vec<_> = header
            .into_iter()
            .chain([&*date, "x-ms-version:2023-11-03"])
            .map(String::from)
            .collect();
        // Eleven standard headers come first, and this request has none of them.
        let signed = format!(
            "PUT\n{}{}\n/{AZURE_ACCOUNT}/{AZURE_ACCOUNT}/{path}\n{name}:{value}",
            "\n".repeat(11),
            headers.join("\n")
        );
        let signature =
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, AZURE_KEY), signed.as_bytes());
        let signature = BASE64_STANDARD.encode(signature);
        headers.push(format!("authorization: SharedKey {AZURE_ACCOUNT}:{signature}"));
        put(&format!("{}/{path}?{name}={value}", self.endpoint()), &headers);
    }
}

/// It accepts any credentials, so a test has to look at which ones were sent.
pub struct Moto {
    pub port: u16,
    _process: Process,
    _dir: TempDir,
}

impl Moto {
    pub fn start() -> Self {
        let (dir, port) = (TempDir::with_prefix("mica-moto-").unwrap(), free_port());
        let mut command = Command::new(tools_dir().join("clouds/bin/moto_server"));
        command.env_clear().env("AWS_EC2_METADATA_DISABLED", "true").args([
            "--host",
            "127.0.0.1",
            "--port",
            &port.to_string(),
        ]);
        let server = Self { port, _process: serve(&mut command, &dir, port), _dir: dir };
        put(&format!("http://127.0.0.1:{port}/{BUCKET}"), &[]);
        server
    }

    /// It has no credentials.
    pub fn access(&self) -> StoreAccess {
        StoreAccess::default()
            .with("MICA_STORE", &format!("s3://{BUCKET}/some/prefix"))
            .with("AWS_ENDPOINT_URL", &format!("http://127.0.0.1:{}", self.port))
    }
}
