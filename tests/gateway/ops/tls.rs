use super::{build_serve_command, capture_stdout, run_expecting_failure};
use crate::support::*;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use std::path::Path;
use std::sync::Arc;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{TlsConnector, client::TlsStream};

/// Writes `cert.pem` and `key.pem`, and returns a client that trusts only that certificate.
pub async fn issue_certificate(directory: &Path) -> TlsConnector {
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost -out cert.pem \
                   -keyout key.pem -addext subjectAltName=DNS:localhost -addext basicConstraints=critical,CA:FALSE";
    capture_stdout(tokio::process::Command::new("openssl").current_dir(directory).args(request.split_whitespace()))
        .await;
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(directory.join("cert.pem")).unwrap()).unwrap();
    let builder = rustls::ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    Arc::new(builder.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots).with_no_client_auth())
        .into()
}

pub fn build_tls_flags(cert: &Path, key: &Path) -> [String; 2] {
    [format!("--tls-cert={}", cert.join("cert.pem").display()), format!("--tls-key={}", key.join("key.pem").display())]
}

async fn connect(address: &str, connector: &TlsConnector) -> std::io::Result<TlsStream<TcpStream>> {
    connector.connect("localhost".try_into().unwrap(), TcpStream::connect(address).await?).await
}

#[tokio::test]
async fn renewed_certificate_is_reloaded_and_sockets_stay_open() {
    let directory = tempfile::tempdir().unwrap();
    let (old, [cert, key]) =
        (issue_certificate(directory.path()).await, build_tls_flags(directory.path(), directory.path()));
    let mut gateway = Gateway::start(&[&cert, &key]).await;

    // The scripted peers speak plain TCP, so they get a tunnel.
    let tunnel = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = std::mem::replace(&mut gateway.address, tunnel.local_addr().unwrap().to_string());
    let mut secure = connect(&address, &old).await.unwrap();
    tokio::spawn(async move { tokio::io::copy_bidirectional(&mut tunnel.accept().await?.0, &mut secure).await });
    let client = Peer::client(&gateway, "").await;

    std::fs::write(directory.path().join("cert.pem"), "half a renewal").unwrap();
    wait_until(|| gateway.output(), async || gateway.output().contains("no PEM certificate").then_some(())).await;
    connect(&address, &old).await.unwrap();

    let new = issue_certificate(directory.path()).await;
    wait_until(|| "the new certificate".into(), async || connect(&address, &new).await.ok()).await;
    assert!(connect(&address, &old).await.is_err());
    let text = "more than a TLS record holds ".repeat(20_000);
    client.send_message("USER", &[&text]).await;
    client.wait_for_frame("RUN_FINISHED", 1).await;
    assert!(client.text("AGENT") == text);
}

#[tokio::test]
async fn idle_connection_is_closed_with_or_without_tls() {
    let directory = tempfile::tempdir().unwrap();
    issue_certificate(directory.path()).await;
    let [cert, key] = build_tls_flags(directory.path(), directory.path());
    for build_tls_flags in [&["--header-timeout=200ms", &cert, &key][..], &["--header-timeout=200ms"]] {
        let gateway = Gateway::start(build_tls_flags).await;
        let mut silent = TcpStream::connect(&gateway.address).await.unwrap();
        tokio::time::timeout(TEST_TIMEOUT, silent.read_to_end(&mut Vec::new())).await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn mismatched_certificate_and_key_fail_startup() {
    let [first, second, empty] = [(); 3].map(|()| tempfile::tempdir().unwrap());
    issue_certificate(first.path()).await;
    issue_certificate(second.path()).await;
    for (key, cause) in [(&second, "it is not the key of"), (&empty, "key.pem for TLS: No such file")] {
        let line =
            run_expecting_failure(build_serve_command(empty.path()).args(build_tls_flags(first.path(), key.path())))
                .await;
        assert!(line.contains(cause), "{line}");
    }
}

#[tokio::test]
async fn commands_report_untrusted_certificate_and_plaintext_scheme() {
    let directory = tempfile::tempdir().unwrap();
    issue_certificate(directory.path()).await;
    let [cert, key] = build_tls_flags(directory.path(), directory.path());
    let gateway = Gateway::start(&[&cert, &key]).await;
    let address = gateway.address.replace("127.0.0.1", "localhost");
    for command in [&["chat"][..], &["run", "hello"]] {
        for (scheme, cause) in [("https", "no trusted authority"), ("http", "this port speaks TLS")] {
            let line =
                run_expecting_failure(haip_command().args(command).arg(format!("--url={scheme}://{address}"))).await;
            assert!(line.contains(cause), "{line}");
        }
    }
}
