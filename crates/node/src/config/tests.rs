use std::collections::BTreeMap;

use super::*;

fn parse(bytes: &[u8]) -> Result<Config, String> {
    Config::decode(bytes, Path::new("/etc/mica"))
}

#[test]
fn files_load_as_people_save_them() {
    let text = "Cache_Size = \" 2 GiB \"\r\ncache-dir = 'fast'\r\n[S3]\r\nRegion = \"eu\"\r\n";
    let utf16: Vec<u8> =
        format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.as_bytes(), format!("\u{feff}{text}").as_bytes(), &utf16] {
        let config = parse(bytes).unwrap();
        assert_eq!(config.limits.cache_size, Some(2 << 30));
        assert_eq!(config.limits.cache_dir, Some("/etc/mica/fast".into()));
        assert_eq!(config.access.variables["AWS_REGION"], "eu");
    }
}

#[test]
fn written_config_reads_back_the_same() {
    let text = br#"store = 's3://b/p'
        mount-roots = ['/a "b"', '/c']
        log-limit = '1.5G'
        checkpoint-interval = '1500ms'
        metrics = 9100
        prices.storage-per-gb-month = 0.015
        s3.secret-access-key = 'x"\n%'"#;
    let first = parse(text).unwrap();
    let second = parse(first.to_toml().unwrap().as_bytes()).unwrap();
    assert_eq!(second.mount_roots, Some(vec!["/a \"b\"".into(), "/c".into()]));
    assert_eq!((second.store, second.limits), (first.store, first.limits));
    assert_eq!(second.prices.storage_per_gb_month, Some(0.015));
    assert_eq!(second.access.variables, first.access.variables);
}

#[test]
fn unknown_key_suggests_the_nearest() {
    assert!(parse(b"cahce-size = '1G'").unwrap_err().contains("\"cache-size\""));
    assert!(parse(b"endpoint = 'x'").unwrap_err().contains("\"s3.endpoint\""));
}

#[test]
fn syntax_error_names_the_line_but_not_its_text() {
    let error = parse(b"[s3]\nsecret-access-key = hunter2hunter2").unwrap_err();
    assert!(error.contains("line 2") && !error.contains("hunter2"), "{error}");
}

#[test]
fn deep_nesting_is_refused() {
    assert!(parse(format!("store = {}", "[".repeat(100_000)).as_bytes()).is_err());
}

const ACCESS_KEY: &str = "AWS_ACCESS_KEY_ID=id AWS_SECRET_ACCESS_KEY=secret";

fn variables(line: &str) -> BTreeMap<String, String> {
    let pairs = line.split_whitespace().filter_map(|pair| pair.split_once('='));
    pairs.map(|(name, value)| (name.into(), value.into())).collect()
}

/// The variables that the service reads from its config, after a setup in this environment.
fn saved(store: &str, line: &str) -> Result<BTreeMap<String, String>> {
    let all = variables(&format!(
        "AWS_CONFIG_FILE=/dev/null AWS_SHARED_CREDENTIALS_FILE=/dev/null {line}"
    ));
    let given = Options::default().under_variables(all.clone());
    let access = given.for_service(&store.parse()?, &|name| all.get(name).cloned())?;
    let text = Config { access, ..Config::default() }.to_toml()?;
    Ok(Config::decode(text.as_bytes(), "/".as_ref()).unwrap().access.variables)
}

#[test]
fn service_gets_every_setting_that_its_store_was_tested_with() {
    let s3 = "AWS_SERVER_SIDE_ENCRYPTION=aws:kms AWS_SSE_KMS_KEY_ID=k AWS_REQUEST_PAYER=true \
            AWS_VIRTUAL_HOSTED_STYLE_REQUEST=true AWS_CA_BUNDLE=/ca.pem";
    for (store, line) in [
        ("s3://b", &*format!("{ACCESS_KEY} {s3}")),
        (
            "s3://b",
            "AWS_WEB_IDENTITY_TOKEN_FILE=/token AWS_ROLE_ARN=arn AWS_ENDPOINT_URL_STS=https://sts",
        ),
        ("gs://b", "GOOGLE_APPLICATION_CREDENTIALS=/key.json SSL_CERT_FILE=/ca.pem"),
        ("az://b", "AZURE_CLIENT_ID=c AZURE_TENANT_ID=t AZURE_FEDERATED_TOKEN_FILE=/token"),
    ] {
        assert_eq!(saved(store, line).unwrap(), variables(line));
    }
}

#[test]
fn proxy_for_the_endpoints_scheme_is_saved() {
    let plain = "AWS_ENDPOINT_URL=http://s3";
    for (line, expected) in [
        (
            "HTTP_PROXY=a https_proxy=b no_proxy=c".into(),
            "AWS_PROXY_URL=b AWS_PROXY_EXCLUDES=c".into(),
        ),
        (format!("{plain} HTTP_PROXY=a HTTPS_PROXY=b"), format!("{plain} AWS_PROXY_URL=a")),
        (
            format!("{plain} HTTPS_PROXY=b"),
            format!("{plain} AWS_PROXY_URL=b AWS_PROXY_EXCLUDES=s3"),
        ),
    ] {
        let found = saved("s3://b", &format!("{ACCESS_KEY} {line}")).unwrap();
        assert_eq!(found, variables(&format!("{ACCESS_KEY} {expected}")));
    }
}

#[test]
fn what_the_service_cannot_keep_is_named() {
    let dir = tempfile::tempdir().unwrap();
    let profile = |name: &str, text: &str| {
        let path = dir.path().join(name);
        std::fs::write(&path, format!("[default]\n{text}")).unwrap();
        format!("AWS_CONFIG_FILE={}", path.display())
    };
    for (line, words) in [
        (format!("{ACCESS_KEY} AWS_SESSION_TOKEN=t"), "temporary token"),
        (
            profile("a", "aws_access_key_id=a\naws_secret_access_key=b\naws_session_token=t"),
            "temporary token",
        ),
        (profile("b", "sso_account_id = 1"), "SSO"),
        (profile("c", "credential_process = true"), "others than root"),
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI=http://127.0.0.1".into(), "container"),
        (format!("{ACCESS_KEY} SSL_CERT_DIR=/home/me/certs"), "SSL_CERT_DIR"),
    ] {
        let error = saved("s3://b", &line).unwrap_err();
        assert!(error.message.contains(words), "{error}");
    }
}
