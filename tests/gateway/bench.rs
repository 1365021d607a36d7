//! `haip bench`: that each workload runs and that its checks can fail. Nothing here depends on speed.

use crate::support::*;
use std::process::{Output, Stdio};
use tokio::process::Command;

fn build_command(gateway: &Gateway, args: &str) -> Command {
    let mut command = haip_command();
    command.arg("bench").args(args.split(' ')).args(["--url", &format!("http://{}", gateway.address)]);
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn parse_report(output: &Output) -> Value {
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("no report: {output:?}"))
}

async fn run_successfully(gateway: &Gateway, args: &str) -> Value {
    let output = build_command(gateway, &format!("{args} --json --timeout 30s")).output().await.unwrap();
    let report = parse_report(&output);
    assert!(output.status.success() && output.stderr.is_empty(), "{args}: {output:?}");
    assert_eq!((&report["delivered"], &report["left_behind"]), (&report["expected"], &json!(0)), "{args}");
    report
}

#[tokio::test]
async fn paced_workloads_deliver_the_configured_number_of_parts() {
    let gateway = Gateway::start(&[]).await;
    let load = "--conversations 3 --devices 2 --rate 20 --duration 500ms";
    let workloads =
        [("chat --text escaped", 60), ("sse --text non-ascii", 60), ("voice", 90), ("chat --size 64KiB", 60)];
    for (workload, expected) in workloads {
        let report = run_successfully(&gateway, &format!("{workload} {load}")).await;
        assert_eq!(report["delivered"], expected, "{workload}");
        let latency = &report["latency_ms"]["delivery"];
        assert_eq!(latency["samples"], expected);
        assert!(latency["p50"].as_f64() > Some(0.0) && latency["p50"].as_f64() <= latency["max"].as_f64());
    }
}

#[tokio::test]
async fn flat_out_advances_its_window_and_reconnect_resumes() {
    let gateway = Gateway::start(&[]).await;
    let report =
        run_successfully(&gateway, "reconnect --conversations 2 --flat-out 4 --every 100ms --duration 2s").await;
    assert!(report["delivered"].as_u64() > Some(8) && report["resumes"].as_u64() > Some(0), "{report}");
    assert_eq!(report["latency_ms"]["resume"]["samples"], report["resumes"]);
}

#[tokio::test]
async fn cancel_join_and_connect_time_each_of_their_operations() {
    let gateway = Gateway::start(&[]).await;
    let cancels = run_successfully(&gateway, "cancel --conversations 2 --after 2 --duration 500ms").await;
    assert_eq!(cancels["latency_ms"]["cancel"]["samples"], cancels["delivered"]);
    let joins = run_successfully(&gateway, "join --parts 2500 --joins 3 --text escaped --size 20").await;
    assert_eq!((&joins["delivered"], &joins["latency_ms"]["join"]["samples"]), (&json!(3), &json!(3)));
    let connections = run_successfully(&gateway, "connect --connections 30 --concurrency 7").await;
    assert_eq!((&connections["delivered"], &connections["latency_ms"]["connect"]["samples"]), (&json!(30), &json!(30)));
}

#[tokio::test]
async fn rejected_parts_are_lost_and_fail_the_command() {
    let gateway = Gateway::start(&["--max-message-size", "100B"]).await;
    let output = build_command(&gateway, "chat --conversations 1 --duration 500ms --timeout 3s --json").output().await;
    let (status, report) = output.map(|output| (output.status, parse_report(&output))).unwrap();
    assert_eq!((status.code(), &report["delivered"]), (Some(1), &json!(3)), "{report}");
    assert!(report["lost"].as_u64() > Some(0), "{report}");
    assert!(report["first_error"].as_str().unwrap().contains("LIMIT_EXCEEDED"), "{report}");
}

#[tokio::test]
async fn a_truncated_history_fails_the_command() {
    let gateway = Gateway::start(&["--max-conversation-size", "256KiB"]).await;
    let output =
        build_command(&gateway, "join --parts 4000 --size 1KiB --joins 1 --timeout 30s").output().await.unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(!output.status.success() && text.contains("FAILED: 1 lost"), "{output:?}");
    assert!(text.contains("--max-conversation-size"), "{text}");
}

#[tokio::test]
async fn the_worker_uses_worker_url_and_worker_token() {
    let (gateway, other_gateway) = (Gateway::start(&[]).await, Gateway::start(&[]).await);
    let run_expecting_failure = async |args: String| {
        let output = build_command(&gateway, &format!("connect --connections 1 {args}")).output().await.unwrap();
        assert!(!output.status.success() && output.stdout.is_empty());
        String::from_utf8(output.stderr).unwrap()
    };
    let error = run_expecting_failure(format!("--timeout 3s --worker-url http://{}", other_gateway.address)).await;
    assert!(error.contains("waiting for the worker"), "{error}");
    let error = run_expecting_failure(format!("--worker-token {}", sign_token(&json!({})))).await;
    assert!(error.contains("worker cannot connect"), "{error}");
    let tokens = format!("--token {} --worker-token {}", sign_token(&json!({})), sign_token(&json!({"role": "agent"})));
    run_successfully(&gateway, &format!("connect --connections 1 {tokens}")).await;
}
