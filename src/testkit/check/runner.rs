//! Runs the selected rules against a peer.

use super::connector::{self, Connector};
use super::scripted_peer::{RuleError, ScriptedPeer};
use super::{Failure, Finding, Options, Origin, Outcome, PeerUnderTest, RULES, Report, Rule};
use crate::testkit::text::sanitize_text;
use futures::future::join_all;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};
use tokio::net::TcpListener;

/// The interval between connections, since a public server limits each user's connection rate.
const CONNECT_INTERVAL: Duration = Duration::from_millis(60);

/// The reason why no rule could run. It never contains a credential.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct CheckError(String);

/// Checks the server at `url`. The rules run concurrently, each in its own session.
pub async fn server(url: &str, token: Option<&str>, options: &Options) -> Result<Report, CheckError> {
    let request = connector::build_request(url, token).map_err(|cause| CheckError(cause.into()))?;
    let runs = (0..).zip(select_rules(PeerUnderTest::Server, options)?).map(async |(index, (rule, origin))| {
        tokio::time::sleep(CONNECT_INTERVAL * index).await;
        let mut peer =
            ScriptedPeer::new(Connector::Connect(Box::new(request.clone()), options.tls_config.clone()), options);
        run_rule(rule, origin, options, (rule.run)(&mut peer)).await
    });
    build_report(PeerUnderTest::Server, join_all(runs).await)
}

/// Checks a client. The rules run concurrently, each with its own loopback port and client.
///
/// `launch` runs one client against a `ws://` URL until its future is dropped. If it ends sooner, it returns the cause.
pub async fn clients<F>(launch: impl Fn(String) -> F, options: &Options) -> Result<Report, CheckError>
where
    F: Future<Output = String>,
{
    let runs = select_rules(PeerUnderTest::Client, options)?.into_iter().map(async |(rule, origin)| {
        let run = async {
            let to_error = |error| RuleError::Unreachable(format!("cannot listen on loopback: {error}"));
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.map_err(to_error)?;
            let client = launch(format!("ws://{}", listener.local_addr().map_err(to_error)?));
            let mut peer = ScriptedPeer::new(Connector::Accept(listener), options);
            let cause = tokio::select! {
                result = (rule.run)(&mut peer) => return result,
                cause = client => format!("the client ended: {}", sanitize_text(&cause, 600)),
            };
            Err(if peer.has_received() {
                peer.build_failure("a client that keeps running", cause)
            } else {
                RuleError::Unreachable(cause)
            })
        };
        run_rule(rule, origin, options, run).await
    });
    build_report(PeerUnderTest::Client, join_all(runs).await)
}

/// Checks the one client that connects to `listener`, such as a page in a browser. The rules run sequentially.
pub async fn client(listener: TcpListener, options: &Options) -> Result<Report, CheckError> {
    let (mut peer, mut findings) = (ScriptedPeer::new(Connector::Accept(listener), options), Vec::new());
    for (rule, origin) in select_rules(PeerUnderTest::Client, options)? {
        let (finding, connect_error) = run_rule(rule, origin, options, (rule.run)(&mut peer)).await;
        if let Some(cause) = connect_error {
            return Err(CheckError(cause));
        }
        findings.push(finding);
    }
    Ok(Report { subject: PeerUnderTest::Client, findings })
}

fn select_rules(subject: PeerUnderTest, options: &Options) -> Result<Vec<(&'static Rule, Origin)>, CheckError> {
    let mut rules: Vec<_> = RULES.iter().filter_map(|rule| Some((rule, rule.origin(subject)?))).collect();
    let names = |name: &String, (rule, origin): &(&Rule, Origin)| name == rule.name || name == origin.name();
    if let Some(unknown) = options.only.iter().find(|name| !rules.iter().any(|rule| names(name, rule))) {
        let known: Vec<_> = rules.iter().map(|(rule, _)| rule.name).collect();
        return Err(CheckError(format!("no rule is named {unknown:?}; there are haip, gateway, {}", known.join(", "))));
    }
    rules.retain(|rule| options.only.is_empty() || options.only.iter().any(|name| names(name, rule)));
    rules.sort_by_key(|(_, origin)| *origin);
    if rules.iter().all(|(rule, _)| rule.needs_echo && !options.echoes) {
        return Err(CheckError("every selected rule needs a peer that echoes".into()));
    }
    Ok(rules)
}

/// Returns the finding, and the connection error if the peer was unreachable.
async fn run_rule(
    rule: &Rule,
    origin: Origin,
    options: &Options,
    run: impl Future<Output = Result<(), RuleError>>,
) -> (Finding, Option<String>) {
    let started = Instant::now();
    let result = if rule.needs_echo && !options.echoes { Err(RuleError::Skip("it needs an echo")) } else { run.await };
    let (outcome, connect_error) = match result {
        Ok(()) => (Outcome::Passed, None),
        Err(RuleError::Skip(reason)) => (Outcome::Skipped { reason }, None),
        Err(RuleError::Fail(failure)) => (Outcome::Failed(failure), None),
        Err(RuleError::Unreachable(cause)) => {
            let failure = Failure { expected: "a connection".into(), seen: cause.clone(), frames: Vec::new() };
            (Outcome::Failed(failure), Some(cause))
        }
    };
    let seconds = started.elapsed().as_millis() as f64 / 1000.0;
    (Finding { rule: rule.name, origin, summary: rule.summary, seconds, outcome }, connect_error)
}

/// Returns a single error, instead of a failure for each rule, if no rule could reach the peer.
fn build_report(subject: PeerUnderTest, results: Vec<(Finding, Option<String>)>) -> Result<Report, CheckError> {
    let ran = results.iter().filter(|(finding, _)| !matches!(finding.outcome, Outcome::Skipped { .. }));
    let connect_errors: Option<Vec<_>> = ran.map(|(_, connect_error)| connect_error.clone()).collect();
    match connect_errors.and_then(|mut causes| causes.pop()) {
        Some(cause) => Err(CheckError(cause)),
        None => Ok(Report { subject, findings: results.into_iter().map(|(finding, _)| finding).collect() }),
    }
}
