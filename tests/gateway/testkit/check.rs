//! The checker passes correct peers, and each of its rules fails a peer that violates it.

use super::broken::{BrokenPeer, list_defects};
use super::*;
use futures::future::join_all;
use haip_gateway::testkit::Direction;
use haip_gateway::testkit::check::{self, Outcome, PeerUnderTest, RULES, Report};
use haip_gateway::wire::Credit;
use std::collections::HashMap;

/// A broken peer takes this long to fail, and a correct one must respond sooner even on a loaded machine.
const TIMEOUT: Duration = Duration::from_secs(7);

fn options_for_rules(rules: &[&str]) -> check::Options {
    check::Options { timeout: TIMEOUT, only: rules.iter().map(|rule| rule.to_string()).collect(), ..Default::default() }
}

/// An echo client on the Rust library. Returns the error that stopped it.
async fn run_echo_client(url: String) -> String {
    let mut options = Options::new(&url, "any").unwrap();
    options.max_unread = Credit::new(100, 1 << 20);
    let (mut client, mut texts) = (Client::start(options, Join::default()), HashMap::<String, String>::new());
    loop {
        let frame = match client.next_event().await {
            Ok(Event::Frame(frame)) => frame,
            Ok(_) => continue,
            Err(error) => return error.to_string(),
        };
        let text = texts.entry(frame.topic().into()).or_default();
        text.push_str(&frame.text());
        if let Some(audio) = &frame.audio {
            client.send_audio(&new_id(), &audio.mime, &audio.bytes, None).await.unwrap();
        } else if frame.kind == Kind::MessageEnd {
            client.send_text(text, None).await.unwrap();
        }
    }
}

fn list_rules(subject: PeerUnderTest) -> impl Iterator<Item = &'static str> {
    RULES.iter().filter(move |rule| rule.origin(subject).is_some()).map(|rule| rule.name)
}

fn assert_all_passed(report: &Report) {
    let passed = report.findings.iter().filter(|finding| finding.outcome == Outcome::Passed);
    assert_eq!(passed.count(), list_rules(report.subject).count(), "{report}");
}

fn assert_detected(defect: &str, expected: &str, report: &Report) {
    let Outcome::Failed(failure) = &report.findings[0].outcome else { panic!("{defect}: {report}") };
    assert!(failure.expected.contains(expected) && !failure.frames.is_empty(), "{defect}: {report}");
}

/// Each rule for `subject` with each of its defects, and text from the expectation that the defect must fail.
fn list_cases(subject: PeerUnderTest) -> impl Iterator<Item = (&'static str, (&'static str, &'static str))> {
    let cases = list_rules(subject).flat_map(|rule| std::iter::repeat(rule).zip(list_defects(rule)));
    cases.filter(move |(_, (defect, _))| subject == PeerUnderTest::Server || !defect.contains("/server-"))
}

async fn run_check(address: &str, flags: &[&str]) -> (bool, String) {
    let mut command = haip_command();
    command.args(["check", &format!("ws://{address}/haip/websocket"), "--timeout", "7s"]).args(flags);
    let output = command.env("HAIP_TOKEN", sign_token(&json!({}))).output().await.unwrap();
    (output.status.success(), String::from_utf8(output.stdout).unwrap())
}

#[tokio::test]
async fn the_gateway_passes_every_rule() {
    let gateway = Gateway::start(&[]).await;
    let (passed, output) = run_check(&gateway.address, &[]).await;
    let count = list_rules(PeerUnderTest::Server).count();
    assert!(passed && output.ends_with(&format!("{count} passed, 0 failed, 0 skipped\n")), "{output}");
    let (haip, additions) = output.split_once("This gateway's additions").unwrap();
    assert!(haip.contains("ok    replay ") && additions.contains("ok    last-frame "), "{output}");
}

#[tokio::test]
async fn the_rust_client_passes_every_rule() {
    assert_all_passed(&check::clients(run_echo_client, &options_for_rules(&[])).await.unwrap());
}

#[tokio::test]
async fn one_client_runs_all_rules_sequentially() {
    let mut check = ChildProcess::start(&["check", "--client", "--listen", "127.0.0.1:0", "--timeout", "7s"]);
    tokio::spawn(run_echo_client(format!("ws://{}", check.address().await)));
    assert!(check.process.wait().await.unwrap().success(), "{}", check.output());
    check.wait_for_output(&format!("{} passed", list_rules(PeerUnderTest::Client).count())).await;
}

#[tokio::test]
async fn each_rule_detects_each_of_its_defects_in_a_server() {
    let (gateway, token) = (Gateway::start(&[]).await, sign_token(&json!({})));
    join_all(list_cases(PeerUnderTest::Server).map(async |(rule, (defect, expected))| {
        let address = start_proxy(&gateway.address, BrokenPeer::new(defect, Direction::Down)).await;
        assert_detected(
            defect,
            expected,
            &check::server(&format!("ws://{address}/"), Some(&token), &options_for_rules(&[rule])).await.unwrap(),
        );
    }))
    .await;
}

#[tokio::test]
async fn each_rule_detects_each_of_its_defects_in_a_client() {
    join_all(list_cases(PeerUnderTest::Client).map(async |(rule, (defect, expected))| {
        let launch = async |url: String| {
            let address = start_proxy(url.trim_start_matches("ws://"), BrokenPeer::new(defect, Direction::Up)).await;
            run_echo_client(format!("ws://{address}")).await
        };
        assert_detected(defect, expected, &check::clients(launch, &options_for_rules(&[rule])).await.unwrap());
    }))
    .await;
}

#[tokio::test]
async fn a_failure_shows_in_every_format_and_in_the_exit_status() {
    let gateway = Gateway::start(&[]).await;
    let address = start_proxy(&gateway.address, BrokenPeer::new("hello", Direction::Down)).await;
    let mut outputs = Vec::new();
    for format in ["text", "json", "junit"] {
        let (passed, output) = run_check(&address, &["--only=hello,audio,ack", "--no-echo", "--format", format]).await;
        assert!(!passed && !output.contains("eyJ"), "{output}");
        outputs.push(output);
    }
    let text = ["FAIL  hello", "expected: a haip_version of 1.x", "got  1 HAI", "1 passed, 1 failed, 1 skipped"];
    assert!(text.iter().all(|piece| outputs[0].contains(piece)), "{}", outputs[0]);
    let report: Value = serde_json::from_str(&outputs[1]).unwrap();
    let row = |index: usize| {
        ["rule", "origin", "outcome"].map(|key| report["findings"][index][key].as_str().unwrap()).join(" ")
    };
    assert_eq!([0, 1, 2].map(row), ["hello haip failed", "audio haip skipped", "ack gateway passed"]);
    let xml = [r#"<testsuite name="haip" tests="2" failures="1" skipped="1">"#, "<failure message=", "&quot;0.9&quot;"];
    assert!(xml.iter().all(|piece| outputs[2].contains(piece)), "{}", outputs[2]);
}

#[tokio::test]
async fn a_peer_that_cannot_be_checked_is_one_error() {
    let gateway = Gateway::start(&[]).await;
    let url = format!("ws://{}/?token=hidden", gateway.address);
    for (arguments, cause) in [
        (&["check", &url][..], "refused the connection: 1008"),
        (&["check", &url, "--only", "rejoin"], "no rule is named \"rejoin\""),
        (&["check", &format!("{url}&conversation=c")], "leave `conversation` out"),
        (&["check", &gateway.address], "expected a URL"),
        (
            &["check", "--client", "--", "sh", "-c", "echo no $HAIP_URL >&2; exit 3"],
            "exit status: 3. no ws://127.0.0.1:",
        ),
    ] {
        let error = run_expecting_failure(arguments).await;
        assert!(error.contains(cause) && !error.contains("hidden"), "{error}");
    }
}

#[tokio::test]
async fn the_gateway_passes_with_the_public_deployment_limits() {
    let gateway = Gateway::start(&[concat!("--config=", env!("CARGO_MANIFEST_DIR"), "/deploy/haip.toml")]).await;
    let (url, token) = (format!("ws://{}", gateway.address), sign_token(&json!({})));
    assert_all_passed(&check::server(&url, Some(&token), &options_for_rules(&[])).await.unwrap());
}
