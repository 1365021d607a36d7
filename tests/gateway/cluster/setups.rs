use super::*;

#[tokio::test]
async fn tls_accepts_a_private_ca_a_client_certificate_and_a_password() {
    let (_directory, cert, key) = issue_certificate("IP:127.0.0.1").await;
    let files = format!("tls-cert-file {cert}\ntls-key-file {key}\ntls-ca-cert-file {cert}");
    let redis = Redis::with(&format!(
        "tls-port {{port}}\n{files}\nuser haip on >p@ss,word ~haip:* &haip:* +@all -@dangerous +info"
    ))
    .await;
    let (_, port): (String, u16) = redis.query("CONFIG GET tls-port").await;
    let url = format!("rediss://haip:p%40ss%2Cword@127.0.0.1:{port}/3");

    let flags = ["--store", &url, "--store-cert", &cert, "--store-key", &key, "--store-ca", &cert];
    assert!(run_expecting_failure(&flags[..6]).await.contains("certificate"));
    let fixture = CrossNodeFixture::start(&flags).await;
    fixture.exchange_messages("private", 1).await;
    fixture.assert_both_have("private");
    assert!(!fixture.client_node.output().contains("word"));
    assert_eq!(redis.query::<usize>("DBSIZE").await, 0);
}

#[tokio::test]
async fn a_store_that_cannot_be_used_is_refused_in_one_line_with_no_password() {
    let (redis, mut dead) = (Redis::with("user haip on >right ~* &* +@all").await, Redis::start().await);
    dead.kill().await;
    let (url, twice) = (redis.url(), format!("{},{}", redis.url(), dead.url()));
    let with_password = |redis: &Redis| format!("redis://haip:hunter2@127.0.0.1:{}", redis.port);
    let cases: [(&[&str], &str); 9] = [
        (&["--store", &with_password(&redis)], "invalid username-password pair"),
        (&["--store", &with_password(&dead)], "refused"),
        (&["--store", "redis:/:hunter2@"], "must be redis://"),
        (&["--store", &url, "--store-replicas", "1"], "has 0 replicas online"),
        (&["--store", &url, "--store-sentinel", "chat"], "is not a sentinel"),
        (&["--store", &twice], "one of several URLs"),
        (&["--store", &url, "--store-ca", "missing.pem"], "cannot read missing.pem"),
        (&["--store", &url, "--store-key", "key.pem"], "go together"),
        (&["--store-replicas", "1"], "need --store"),
    ];
    for (flags, cause) in cases {
        let line = run_expecting_failure(flags).await;
        assert!(line.contains(cause) && !line.contains("hunter2"), "{line}");
    }

    let mut unsigned = haip_command();
    unsigned.env_remove("HAIP_JWT_SECRET");
    assert!(
        run_command_expecting_failure(unsigned, &["--store", &url]).await.contains("--store needs HAIP_JWT_SECRET")
    );

    drop(Gateway::start(&["--store", &url]).await);
    let membership = redis.query::<Vec<String>>("KEYS *:nodes").await.concat();
    redis.query::<()>(&format!("HSET {membership} format 999")).await;
    assert!(run_expecting_failure(&["--store", &url]).await.contains("holds data of format 999, and"));
    redis.query::<()>("CONFIG SET maxmemory-policy volatile-lru").await;
    assert!(run_expecting_failure(&["--store", &url]).await.contains("set it to noeviction"));
}

#[tokio::test]
async fn a_tls_cluster_that_announces_ip_addresses_is_verified_by_the_configured_name() {
    let (_directory, cert, key) = issue_certificate("DNS:localhost").await;
    let files = format!("tls-cert-file {cert}\ntls-key-file {key}\ntls-ca-cert-file {cert}\ntls-auth-clients no");
    let cluster = format!("{}\ntls-cluster yes\ncluster-announce-ip 127.0.0.1", Redis::CLUSTER_SETTINGS);
    let redis = Redis::with(&format!("tls-port {{port}}\n{files}\n{cluster}")).await;
    redis.query::<()>("CLUSTER ADDSLOTSRANGE 0 16383").await;
    redis.wait_for_reply("CLUSTER INFO", "cluster_state:ok").await;
    let (_, port): (String, u16) = redis.query("CONFIG GET tls-port").await;
    let url = format!("rediss://localhost:{port}");
    let build_flags = |name| ["--store", &url, "--store-ca", &cert, "--store-tls-name", name];

    assert!(run_expecting_failure(&build_flags("")[..4]).await.contains("not valid for name"));
    assert!(run_expecting_failure(&build_flags("other.test")).await.contains("not valid for name"));
    assert!(
        run_expecting_failure(&["--store", &redis.url(), "--store-tls-name=localhost"])
            .await
            .contains("needs a rediss://")
    );
    let gateway = Gateway::start(&build_flags("localhost")).await;
    assert_echoed(&Peer::client(&gateway, "").await, "verified", 1).await;
}

/// Returns a directory, and the paths in it of a self-signed certificate and its key.
async fn issue_certificate(alternative_name: &str) -> (tempfile::TempDir, String, String) {
    let directory = tempfile::tempdir().unwrap();
    let request = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=redis -out cert -keyout key \
         -addext subjectAltName={alternative_name} -addext basicConstraints=critical,CA:FALSE"
    );
    let mut openssl = tokio::process::Command::new("openssl");
    assert!(openssl.current_dir(&directory).args(request.split_whitespace()).output().await.unwrap().status.success());
    let [cert, key] = ["cert", "key"].map(|name| directory.path().join(name).display().to_string());
    (directory, cert, key)
}

async fn run_expecting_failure(flags: &[&str]) -> String {
    run_command_expecting_failure(haip_command(), flags).await
}

async fn run_command_expecting_failure(mut command: tokio::process::Command, flags: &[&str]) -> String {
    let directory = tempfile::tempdir().unwrap();
    command.args(["serve", "--listen", "127.0.0.1:0", "--data-dir"]).arg(directory.path()).args(flags);
    let output = tokio::time::timeout(TEST_TIMEOUT, command.output()).await.expect("it started").unwrap();
    let text = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && text.lines().count() == 1, "{text}");
    text
}
