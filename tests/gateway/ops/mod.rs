//! Operator features: configuration, TLS, identity providers and limits.

mod config;
mod deploy;
mod http;
mod jwks;
mod limits;
mod storage_quota;
pub mod tls;

use crate::support::*;

/// Runs `haip` to completion, and returns its standard output.
async fn capture_stdout(command: &mut tokio::process::Command) -> String {
    let output = command.output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Runs a `haip` that must fail with one line on standard error, and returns that line.
pub async fn run_expecting_failure(command: &mut tokio::process::Command) -> String {
    let output = tokio::time::timeout(TEST_TIMEOUT, command.output()).await.expect("the command did not exit").unwrap();
    let text = String::from_utf8(output.stderr).unwrap();
    assert!(matches!(output.status.code(), Some(1 | 2)), "{}: {text}", output.status);
    assert!(text.starts_with("haip: ") && text.lines().count() == 1, "{text}");
    text
}

/// `haip serve` on a free loopback port.
pub fn build_serve_command(directory: &std::path::Path) -> tokio::process::Command {
    let mut command = haip_command();
    command.env("HAIP_LISTEN", "127.0.0.1:0").arg("serve").arg("--data-dir").arg(directory);
    command
}

/// A plain HTTP client.
pub fn http_client() -> reqwest::Client {
    reqwest::Client::builder().tls_certs_only([]).no_proxy().build().unwrap()
}
