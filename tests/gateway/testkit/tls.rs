//! The test kit's commands against a gateway with a private certificate.

use super::*;
use crate::ops::tls::{build_tls_flags, issue_certificate};

/// A gateway on TLS, its certificate directory, its URL, and the flag that trusts it.
async fn start_tls_gateway() -> (Gateway, tempfile::TempDir, String, String) {
    let directory = tempfile::tempdir().unwrap();
    issue_certificate(directory.path()).await;
    let [cert, key] = build_tls_flags(directory.path(), directory.path());
    let gateway = Gateway::start(&[&cert, &key]).await;
    let url = format!("wss://{}", gateway.address.replace("127.0.0.1", "localhost"));
    (gateway, directory, url, cert.replace("--tls-cert", "--ca-cert"))
}

#[tokio::test]
async fn check_needs_a_certificate_that_it_trusts() {
    let (_gateway, _folder, url, trust) = start_tls_gateway().await;
    let token = sign_token(&json!({}));
    let arguments = ["check", &url, "--only=hello,resume", "--timeout=30s", "--token", &token];
    assert!(run_expecting_failure(&arguments).await.contains("certificate"));
    let output = haip_command().args(arguments).arg(trust).output().await.unwrap();
    assert!(output.stdout.ends_with(b"2 passed, 0 failed, 0 skipped\n"), "{output:?}");
}

#[tokio::test]
async fn the_proxies_need_a_certificate_that_they_trust() {
    let (mut gateway, directory, url, trust) = start_tls_gateway().await;
    let (proxy_flags, file) = (["--listen", "127.0.0.1:0", "--upstream", &url], directory.path().join("talk.jsonl"));
    let untrusting_proxy = ChildProcess::start(&[&["chaos"][..], &proxy_flags].concat());
    assert!(Client::connect(options(&untrusting_proxy.address().await, json!({})), Join::default()).await.is_err());
    untrusting_proxy.wait_for_output("certificate").await;
    assert!(
        run_expecting_failure(&[&["chaos", "--ca-cert=missing.pem"][..], &proxy_flags].concat())
            .await
            .contains("missing.pem")
    );

    for command in [&["chaos"][..], &["record", file.to_str().unwrap()]] {
        let proxy = ChildProcess::start(&[command, &proxy_flags, &[&trust]].concat());
        gateway.address = proxy.address().await;
        let mut client = connect_client(&gateway.address, "echo").await;
        client.ask("in private").await.unwrap();
        assert_eq!(join_text(&read_frames_until(&mut client, Kind::RunFinished).await), "in private");
        assert_eq!(gateway.http("GET", "/health", &json!({})).send().await.unwrap().status(), 200);
        proxy.stop(0).await;
    }
    assert!(std::fs::read_to_string(file).unwrap().contains("in private"));
}
