//! Each source of AWS credentials, and which one wins. STS and S3 are moto's.

use std::collections::BTreeSet;
use std::fs;
use std::sync::{Arc, Mutex};

use mica_testkit::emulators::Moto;
use mica_testkit::http::Message;
use mica_testkit::real::{Proxy, run, wait_until};
use serde_json::json;

use crate::*;

const ROLE: &str = "arn:aws:iam::123456789012:role/disks";
const FAR_FUTURE: &str = "2100-01-01T00:00:00Z";
const DEFAULT_KEYS: &str =
    "[default] # work\naws_access_key_id = FILE\naws_secret_access_key = s3cret\n";

/// moto behind a proxy, which notes who signs and stands in for the services that moto lacks.
struct Aws {
    proxy: Proxy,
    seen: Arc<Mutex<Seen>>,
    _moto: Moto,
}

#[derive(Default)]
struct Seen {
    /// The key ids that signed requests to the bucket.
    signers: BTreeSet<String>,
    /// For each call to STS, the action, who signed it, and the key id that it gave.
    sts_calls: Vec<[String; 3]>,
    metadata_requests: usize,
}

fn between(text: &str, start: &str, end: &str) -> String {
    let rest = text.split_once(start).map_or("", |(_, rest)| rest);
    rest.split(end).next().unwrap().into()
}

fn json_keys(id: &str, expiration: &str) -> String {
    let keys = json!({"Version": 1, "AccessKeyId": id, "SecretAccessKey": "s3cret", "Token": "t",
        "SessionToken": "t", "Expiration": expiration});
    keys.to_string()
}

impl Seen {
    fn answer(&mut self, request: &str, reply: &mut Message) {
        let path = request.split(' ').nth(1).unwrap();
        let signer = between(request, "Credential=", "/");
        let body = if path.starts_with("/disks") {
            self.signers.insert(signer);
            return;
        } else if path == "/" || path.starts_with("/?") {
            let text = String::from_utf8_lossy(&reply.body);
            let action = between(&text, "<Assume", "Response");
            return self.sts_calls.push([action, signer, between(&text, "<AccessKeyId>", "<")]);
        } else if path == "/pod" && request.contains("authorization: pod-token") {
            json_keys("POD", FAR_FUTURE)
        } else if path.starts_with("/federation/credentials") && request.contains("sso-token") {
            let keys = json!({"accessKeyId": "SSO", "secretAccessKey": "s3cret", "sessionToken": "t",
                "expiration": 4_102_444_800_000u64});
            json!({"roleCredentials": keys}).to_string()
        } else if path.starts_with("/latest/") {
            self.metadata_requests += 1;
            if path.ends_with("/word") { json_keys("INSTANCE", FAR_FUTURE) } else { "word".into() }
        } else {
            return *reply = Message::new(404, "");
        };
        *reply = Message::new(200, &body);
        reply.add_header("x-aws-ec2-metadata-token-ttl-seconds", "21600");
    }
}

impl Aws {
    fn start() -> Self {
        let moto = Moto::start();
        let (proxy, seen) = (Proxy::to(moto.port, &moto.access()), Arc::<Mutex<Seen>>::default());
        let noted = seen.clone();
        let sts = format!("http://127.0.0.1:{}/", moto.port);
        proxy.edit_replies(move |request, reply| {
            // STS takes a call's parameters in the query too, but moto only in the body.
            if let Some(query) = request.split(' ').nth(1).unwrap().strip_prefix("/?") {
                let mut curl = Command::new("curl");
                *reply = Message::new(
                    200,
                    &run(curl.args(["-fsS", "--noproxy", "*", "-d", query, &sts])),
                );
            }
            noted.lock().unwrap().answer(request, reply)
        });
        Self { proxy, seen, _moto: moto }
    }

    fn url(&self) -> &str {
        self.proxy.access.get("AWS_ENDPOINT_URL")
    }

    /// A node with these variables and files. Every service has its endpoint on loopback, and a
    /// request for any other host would end at the proxy too.
    fn node(&self, variables: &[(&str, &str)], files: &[(&str, &str)]) -> Node {
        let mut access = self.proxy.access.with("NO_PROXY", "127.0.0.1");
        for name in ["ALL_PROXY", "AWS_EC2_METADATA_SERVICE_ENDPOINT"] {
            access = access.with(name, self.url());
        }
        let node =
            node(&variables.iter().fold(access, |access, (name, value)| access.with(name, value)));
        for (name, text) in files {
            fs::create_dir_all(node.path(name).parent().unwrap()).unwrap();
            fs::write(node.path(name), text).unwrap();
        }
        node
    }

    /// Uses the store from the command and from the daemon.
    fn use_store(&self, node: Node) -> Seen {
        *self.seen.lock().unwrap() = Seen::default();
        node.run("store init");
        node.run("disk ls");
        assert!(!fs::read_to_string(node.root.join("daemon.log")).unwrap().contains("s3cret"));
        std::mem::take(&mut self.seen.lock().unwrap())
    }

    #[track_caller]
    fn assert_signer(&self, node: Node, expected: &str) {
        assert_eq!(self.use_store(node).signers, [expected.into()].into());
    }

    /// The command and the daemon each call STS once, and sign with nothing but what it gives.
    #[track_caller]
    fn assert_assumes(&self, node: Node, expected: [&str; 2]) {
        let Seen { signers, sts_calls, .. } = self.use_store(node);
        assert!(
            sts_calls.len() == 2 && sts_calls.iter().all(|call| call[..2] == expected),
            "{sts_calls:?}"
        );
        assert_eq!(signers, sts_calls.into_iter().map(|[.., id]| id).collect());
    }
}

#[test]
fn profiles_are_read_as_the_aws_cli_reads_them() {
    let aws = Aws::start();
    let credentials = (".aws/credentials", DEFAULT_KEYS);
    aws.assert_signer(aws.node(&[], &[credentials]), "FILE");
    let keys = [("AWS_ACCESS_KEY_ID", "VARIABLE"), ("AWS_SECRET_ACCESS_KEY", "s3cret")];
    aws.assert_signer(aws.node(&keys, &[credentials]), "VARIABLE");

    let config = format!(
        "\u{feff}[profile \"my work\"]\r\nservices = m\r\naws_access_key_id = WORK\r\naws_secret_access_key = s3cret\r\n\
         [services m]\r\ns3 =\r\n  endpoint_url = {}\r\n",
        aws.url()
    );
    let variables = [("AWS_PROFILE", "my work"), ("AWS_ENDPOINT_URL", "")];
    aws.assert_signer(aws.node(&variables, &[credentials, (".aws/config", &config)]), "WORK");

    let config = format!(
        "[default]\nrole_arn = {ROLE}\nsource_profile = base\n[profile base]\naws_access_key_id = BASE\naws_secret_access_key = s3cret"
    );
    aws.assert_assumes(aws.node(&[], &[(".aws/config", &config)]), ["Role", "BASE"]);

    let config = "[default]\nsso_session = s\nsso_account_id = 1\nsso_role_name = r\n\
        [sso-session s]\nsso_region = us-east-1\nsso_start_url = http://127.0.0.1/start";
    aws.node(&[], &[(".aws/config", config)]).fails("store init", 1, "aws sso login");
    // The file is named after the SHA-1 of the session's name.
    let cache = ".aws/sso/cache/a0f1490a20d0211c997b44bc357e1972deab8ae3.json";
    let login = json!({"accessToken": "sso-token", "expiresAt": FAR_FUTURE}).to_string();
    aws.assert_signer(aws.node(&[], &[(".aws/config", config), (cache, &login)]), "SSO");

    aws.node(&[("AWS_PROFILE", "typo")], &[credentials]).fails("store init", 1, "\"typo\"");
    let broken = (".aws/credentials", "[default]\ns3cret");
    assert!(!aws.node(&[], &[broken]).fails("store init", 1, "line 2").contains("s3cret"));

    // These credentials have always just expired, so the daemon keeps asking the program.
    let config = (".aws/config", "[default]\ncredential_process = cat \"$HOME/keys\"");
    let node = aws.node(&[], &[config, ("keys", &json_keys("FIRST", "2020-01-01T00:00:00Z"))]);
    node.run("disk ls");
    fs::write(node.path("new"), json_keys("SECOND", FAR_FUTURE)).unwrap();
    fs::rename(node.path("new"), node.path("keys")).unwrap();
    wait_until("the daemon has renewed its credentials", || {
        node.run("disk ls");
        aws.seen.lock().unwrap().signers.contains("SECOND")
    });
    assert!(aws.seen.lock().unwrap().signers.contains("FIRST"));
}

#[test]
fn workload_identities_are_used_and_the_metadata_service_only_if_allowed() {
    let aws = Aws::start();
    let web = [("AWS_WEB_IDENTITY_TOKEN_FILE", "token"), ("AWS_ROLE_ARN", ROLE)];
    let files = [("token", "a.b.c"), (".aws/credentials", DEFAULT_KEYS)];
    aws.assert_assumes(aws.node(&web, &files), ["RoleWithWebIdentity", ""]);

    let (pod, gone) = (format!("{}/pod", aws.url()), format!("{}/gone", aws.url()));
    let uri = "AWS_CONTAINER_CREDENTIALS_FULL_URI";
    let eks = [(uri, &*pod), ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", "token")];
    aws.assert_signer(aws.node(&eks, &[("token", "pod-token")]), "POD");
    let ecs = [(uri, &*pod), ("AWS_CONTAINER_AUTHORIZATION_TOKEN", "pod-token")];
    aws.assert_signer(aws.node(&ecs, &[]), "POD");

    for node in [
        aws.node(&[(uri, &gone)], &[]),
        aws.node(&[web[0], web[1], ("AWS_ENDPOINT_URL_STS", &gone)], &files),
    ] {
        node.fails("store init", 1, "gave no credentials (HTTP 404)");
    }

    let config = format!("[default]\nrole_arn = {ROLE}\ncredential_source = Ec2InstanceMetadata");
    let (profile, allowed) =
        ((".aws/config", &*config), ("root/config.toml", "instance-metadata = true"));
    aws.node(&[], &[]).fails("store init", 1, "instance-metadata = true");
    aws.node(&[], &[profile]).fails("store init", 1, "instance-metadata = true");
    assert_eq!(aws.seen.lock().unwrap().metadata_requests, 0);
    aws.assert_signer(aws.node(&[], &[allowed]), "INSTANCE");
    aws.assert_assumes(aws.node(&[], &[profile, allowed]), ["Role", "INSTANCE"]);
}
