//! MinIO and Garage on loopback, each with one empty bucket.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use super::{Process, StoreAccess, free_port, run, tool, wait_until};

const BUCKET: &str = "disks";
const KEY_ID: &str = "GK0123456789abcdef01234567";
const SECRET: &str = "5ec2e75ec2e75ec2e75ec2e75ec2e75ec2e75ec2e75ec2e75ec2e75ec2e75ec2";

pub struct S3Server {
    pub port: u16,
    scheme: &'static str,
    process: Process,
    dir: TempDir,
}

impl S3Server {
    pub const KEY_ID: &str = KEY_ID;
    /// Another id and secret that Garage accepts.
    pub const SECOND_KEY: [&str; 2] = [
        "GK76543210fedcba9876543210",
        "07e107e107e107e107e107e107e107e107e107e107e107e107e107e107e107e1",
    ];

    pub fn minio() -> Self {
        let server = Self::start_minio(TempDir::with_prefix("mica-minio-").unwrap(), "http");
        wait_until("MinIO is ready", || minio_is_healthy(server.port));
        server
    }

    /// Also returns, as PEM, the private CA that has signed its certificate.
    pub fn minio_with_tls() -> (Self, String) {
        let dir = TempDir::with_prefix("mica-minio-").unwrap();
        let new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
        let make = format!(
            "mkdir -p .minio/certs; {new} -subj /CN=ca -keyout ca.key -out ca.pem
            {new} -subj /CN=minio -CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 \
            -addext basicConstraints=CA:FALSE -keyout .minio/certs/private.key -out .minio/certs/public.crt"
        );
        super::script(dir.path(), &make);
        let ca = dir.path().join("ca.pem");
        let server = Self::start_minio(dir, "https");
        let mut curl = tool("curl");
        curl.args(["-sf", "--noproxy", "*", "--cacert"]).arg(&ca);
        curl.arg(format!("https://127.0.0.1:{}/minio/health/cluster", server.port));
        wait_until("MinIO is ready", || curl.status().unwrap().success());
        (server, fs::read_to_string(ca).unwrap())
    }

    fn start_minio(dir: TempDir, scheme: &'static str) -> Self {
        let port = free_port();
        fs::create_dir_all(dir.path().join("data").join(BUCKET)).unwrap();
        let mut command = tool("minio");
        command
            .args(["server", "--quiet", "--address", &format!("127.0.0.1:{port}")])
            .arg(dir.path().join("data"));
        command.envs([
            ("MINIO_ROOT_USER", KEY_ID),
            ("MINIO_ROOT_PASSWORD", SECRET),
            ("MINIO_BROWSER", "off"),
            ("MINIO_UPDATE", "off"),
        ]);
        let process = Process::spawn(
            command.env("HOME", dir.path()).stdout(Stdio::null()).stderr(Stdio::null()),
        );
        Self { port, scheme, process, dir }
    }

    /// Garage has no conditional writes.
    pub fn garage() -> Self {
        let (dir, port) = (TempDir::with_prefix("mica-garage-").unwrap(), free_port());
        let (config, path, rpc) =
            (dir.path().join("garage.toml"), dir.path().display(), free_port());
        let text = format!(
            "metadata_dir = '{path}/meta'\ndata_dir = '{path}/data'\ndb_engine = 'sqlite'\nreplication_factor = 1\n\
             rpc_bind_addr = '127.0.0.1:{rpc}'\nrpc_public_addr = '127.0.0.1:{rpc}'\nrpc_secret = '{SECRET}'\n\
             [s3_api]\ns3_region = 'us-east-1'\napi_bind_addr = '127.0.0.1:{port}'\n"
        );
        fs::write(&config, text).unwrap();
        let garage = |line: &str| {
            let mut command = tool("garage");
            command.arg("-c").arg(&config).args(line.split(' '));
            command
        };
        let process = Process::spawn(garage("server").stdout(Stdio::null()).stderr(Stdio::null()));
        wait_until("Garage is ready", || {
            TcpStream::connect(("127.0.0.1", port)).is_ok()
                && garage("status").output().unwrap().status.success()
        });
        let id = run(&mut garage("node id -q"));
        run(&mut garage(&format!("layout assign -z here -c 10G {}", &id[..16])));
        run(&mut garage("layout apply --version 1"));
        run(&mut garage(&format!("bucket create {BUCKET}")));
        for [id, secret] in [[KEY_ID, SECRET], Self::SECOND_KEY] {
            run(&mut garage(&format!("key import --yes -n {id} {id} {secret}")));
            run(&mut garage(&format!("bucket allow --read --write {BUCKET} --key {id}")));
        }
        Self { port, scheme: "http", process, dir }
    }

    /// Lets everything else have the cores first, as if it ran on another machine.
    pub fn give_way(&self) {
        let tasks = format!("/proc/{}/task", self.process.0.id());
        super::script(tasks.as_ref(), "for task in *; do chrt --idle -p 0 $task; done");
    }

    /// MinIO's client with the credentials of `access`. The server's alias is `s3`.
    pub fn mc(&self, access: &StoreAccess, line: &str) -> Command {
        let [id, secret] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"].map(|it| access.get(it));
        let mut command = tool("mc");
        command
            .env("MC_HOST_s3", format!("{}://{id}:{secret}@127.0.0.1:{}", self.scheme, self.port));
        command.env("HOME", self.dir.path()).env("NO_PROXY", "*").current_dir(self.dir.path());
        command.args(line.split(' ')).stdin(Stdio::null());
        command
    }

    /// Makes a user of MinIO with one of the policies in `packaging/iam`, for the store of
    /// [`Self::access`].
    pub fn user(&self, name: &str, policy: impl AsRef<Path>) -> StoreAccess {
        let (root, secret) = (self.access(), &SECRET[..40]);
        let text = fs::read_to_string(policy).unwrap();
        let text = text.replace("BUCKET", BUCKET).replace("PREFIX", "some/prefix");
        fs::write(self.dir.path().join(format!("{name}.json")), text).unwrap();
        for line in [
            format!("admin user add s3 {name} {secret}"),
            format!("admin policy create s3 {name} {name}.json"),
            format!("admin policy attach s3 {name} --user {name}"),
        ] {
            run(&mut self.mc(&root, &line));
        }
        root.with("AWS_ACCESS_KEY_ID", name).with("AWS_SECRET_ACCESS_KEY", secret)
    }

    /// For a store under a prefix of the bucket.
    pub fn access(&self) -> StoreAccess {
        StoreAccess::default()
            .with("MICA_STORE", &format!("s3://{BUCKET}/some/prefix"))
            .with("AWS_ENDPOINT_URL", &format!("{}://127.0.0.1:{}", self.scheme, self.port))
            .with("AWS_ACCESS_KEY_ID", KEY_ID)
            .with("AWS_SECRET_ACCESS_KEY", SECRET)
    }
}

fn minio_is_healthy(port: u16) -> bool {
    let ask = || {
        let mut stream = TcpStream::connect(("127.0.0.1", port))?;
        stream.write_all(
            b"GET /minio/health/cluster HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n\r\n",
        )?;
        let mut reply = String::new();
        stream.read_to_string(&mut reply).map(|_| reply)
    };
    ask().is_ok_and(|reply| reply.split(' ').nth(1) == Some("200"))
}
