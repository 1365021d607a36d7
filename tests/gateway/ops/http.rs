//! HTTP conformance: routing errors, request bodies and the WebSocket opening handshake.

use crate::support::*;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

/// Sends `request` verbatim, and returns the response's status line and headers in lower case.
async fn send_raw_request(gateway: &Gateway, request: &str) -> String {
    let mut stream = BufReader::new(TcpStream::connect(&gateway.address).await.unwrap());
    stream.write_all(request.as_bytes()).await.unwrap();
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        let byte_count = tokio::time::timeout(TEST_TIMEOUT, stream.read_line(&mut head)).await.unwrap().unwrap();
        assert!(byte_count > 0, "the connection closed after {head:?}");
    }
    head.to_lowercase()
}

#[tokio::test]
async fn unknown_path_or_method_gets_the_json_error() {
    let gateway = Gateway::start(&[]).await;
    let cases = [
        ("GET", "/missing", 404, "not_found", None),
        ("POST", "/runs/1/missing", 404, "not_found", None),
        ("GET", "/runs", 405, "method_not_allowed", Some("POST")),
        ("PUT", "/ready", 405, "method_not_allowed", Some("GET,HEAD")),
        ("GET", "/haip/agent", 400, "invalid_request", None),
    ];
    for (method, path, status, code, allow) in cases {
        let response = gateway.http(method, &format!("{path}?token=private"), &json!({})).send().await.unwrap();
        assert_eq!(response.status(), status, "{method} {path}");
        assert_eq!(response.headers()["content-type"], "application/json");
        assert_eq!(response.headers().get("allow").map(|value| value.to_str().unwrap()), allow);
        let error = &response.json::<Value>().await.unwrap()["error"];
        let message = error["message"].as_str().unwrap();
        assert!(error["code"] == code && message.contains(path) && !message.contains("private"), "{error}");
    }
}

#[tokio::test]
async fn only_an_oversized_body_gets_413() {
    let (gateway, token) = (Gateway::start(&["--max-text-size=64"]).await, sign_token(&json!({})));
    let create_chunk = |size: usize| format!("{size:x}\r\n{:size$}\r\n0\r\n\r\n", r#"{"sessionId":"c","prompt":"hi"}"#);
    for (body, status) in [("not a chunk size\r\n".into(), 400), (create_chunk(65), 413), (create_chunk(64), 202)] {
        let request = format!("POST /runs?token={token} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n{body}");
        let head = send_raw_request(&gateway, &request).await;
        assert!(head.starts_with(&format!("http/1.1 {status}")), "{body:?}: {head}");
    }
}

#[tokio::test]
async fn opening_handshake_follows_rfc_6455() {
    let gateway = Gateway::start(&[]).await;
    let cases = [
        ("Connection: keep-alive\r\nConnection: Upgrade\r\nUpgrade: websocket", 13, 101),
        ("Connection: keep-alive,\tupgrade\r\nUpgrade: h2c, WebSocket", 13, 101),
        ("Connection: Upgrade\r\nUpgrade: websocket", 8, 426),
        ("Connection: keep-alive\r\nUpgrade: websocket", 13, 400),
        ("Connection: Upgrade\r\nUpgrade: h2c", 13, 200),
    ];
    for (headers, version, status) in cases {
        let key = "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==";
        let request = format!("GET / HTTP/1.1\r\n{headers}\r\n{key}\r\nSec-WebSocket-Version: {version}\r\n\r\n");
        let head = send_raw_request(&gateway, &request).await;
        assert!(head.starts_with(&format!("http/1.1 {status}")), "{headers:?}: {head}");
        assert_eq!(head.contains("sec-websocket-version: 13\r\n"), status == 426, "{head}");
    }
}
