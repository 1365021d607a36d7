//! Flags, tables and keys.

use super::*;
use tempfile::NamedTempFile;

fn create_file(text: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    file
}

/// A gateway with two keys in its environment, and its log.
async fn start_gateway_with_keys(flags: &[&str]) -> (Gateway, NamedTempFile) {
    let (mut gateway, log) = (Gateway::start(&[]).await, create_file(""));
    gateway.kill().await;
    let mut command = haip_command();
    command.args(["serve", "--log", "trace", "--listen", &gateway.address, "--data-dir"]).arg(gateway.data_dir());
    command.args(flags).envs([("OPENAI_API_KEY", "sk-default"), ("OWN_KEY", "sk-own\n")]);
    let output = log.reopen().unwrap();
    gateway.process = command.stdout(output.try_clone().unwrap()).stderr(output).spawn().unwrap();
    let read_log = || std::fs::read_to_string(&log).unwrap();
    wait_until(read_log, async || read_log().contains("listening on").then_some(())).await;
    (gateway, log)
}

fn get_bearer_token(request: &Request) -> Option<&str> {
    request.get_header("authorization")?.strip_prefix("Bearer ")
}

#[tokio::test]
async fn each_agent_sends_its_own_settings_and_no_other_key() {
    let mock = MockModel::start(vec![send_text("hi"), send_raw(DONE)]).await;
    let url = &mock.url;
    let config = create_file(&format!(
        "[agents.keyed]\nurl = '{url}/api/?v=1'\nmodel = 'b'\nkey_env = 'OWN_KEY'\nsystem = 'Rhyme.'\n\
         stall_timeout = '1m'\nmax_history = '8KiB'\noptions = {{ temperature = 0.5, stop = ['x'] }}\n\
         [agents.keyless]\nurl = '{url}/v1/chat/completions'\nmodel = 'c'\n"
    ));
    let flags = ["--openai-url", url, "--openai-model", "a", "--config", config.path().to_str().unwrap()];
    let (gateway, _log) = start_gateway_with_keys(&flags).await;
    for query in ["", "agent=keyed", "agent=keyless"] {
        send_prompt(&Peer::client(&gateway, query).await, "hello").await.assert_finished("hi");
    }
    let requests = mock.requests();
    assert_eq!(requests.iter().map(get_bearer_token).collect::<Vec<_>>(), [Some("sk-default"), Some("sk-own"), None]);
    let paths: Vec<_> = requests.iter().map(|request| request.head.split(' ').nth(1).unwrap()).collect();
    assert_eq!(paths, ["/v1/chat/completions", "/api/chat/completions?v=1", "/v1/chat/completions"]);
    let user_agent = concat!("user-agent: haip-gateway/", env!("CARGO_PKG_VERSION"), "\r\n");
    assert!(requests[0].head.contains(user_agent), "{}", requests[0].head);
    let messages = json!([{"role": "system", "content": "Rhyme."}, {"role": "user", "content": "hello"}]);
    let expected = json!({"model": "b", "stream": true, "messages": messages, "temperature": 0.5, "stop": ["x"]});
    assert_eq!(requests[1].body, expected);
}

#[tokio::test]
async fn an_error_status_or_redirect_does_not_leak_the_key() {
    let (mock, redirect_target) = (MockModel::start(vec![]).await, MockModel::start(vec![send_raw(DONE)]).await);
    let (gateway, log) = start_gateway_with_keys(&["--openai-url", &mock.url, "--openai-model", "a"]).await;
    let fixture = ModelFixture { mock, gateway };
    for status in ["401 sk-default".into(), format!("307 Moved\r\nlocation: {}", redirect_target.url)] {
        let outcome =
            fixture.run_script(vec![Step::Status(status), send_raw("{\"error\":\"bad key sk-default\"}")]).await;
        outcome.assert_failed("", UNAVAILABLE);
    }
    assert!(redirect_target.requests().is_empty());
    let log = std::fs::read_to_string(&log).unwrap();
    assert!(log.contains("HTTP status 401") && !log.contains("sk-default"), "{log}");
}

#[tokio::test]
async fn the_default_agent_flag_takes_precedence() {
    let fixture = ModelFixture::start(vec![send_text("model"), send_raw(DONE)], &["--default-agent", "echo"]).await;
    send_prompt(&Peer::client(&fixture.gateway, "").await, "hello").await.assert_finished("hello");
    send_prompt(&Peer::client(&fixture.gateway, "agent=openai").await, "hello").await.assert_finished("model");
}

#[tokio::test]
async fn invalid_settings_fail_startup_with_a_one_line_error() {
    let table = "[agents.a]\nurl = 'http://127.0.0.1:1'\nmodel = 'm'\n";
    let flags = "openai_url = 'http://127.0.0.1:1'\nopenai_model = 'm'\n";
    let cases = [
        ("openai_url = 'http://127.0.0.1:1'".into(), "requires --openai-model"),
        ("openai_model = 'm'".into(), "require --openai-url"),
        (flags.replace("http://", ""), "must start with http://"),
        (format!("{flags}{}", table.replace(".a]", ".openai]")), "remove one"),
        (table.replace("model = 'm'", ""), "missing field `model`"),
        (table.replace("'m'", "''"), "`model` is empty"),
        (format!("{table}key = 'sk-secret'"), "line 4: unknown field `key`"),
        (format!("{table}key_env = 'sk-secret'"), "must name an environment variable"),
        (format!("{table}key_env = 'HAIP_UNSET_KEY'"), "`key_env` is HAIP_UNSET_KEY"),
        (format!("{table}stall_timeout = 'soon'"), "line 4: expected a duration"),
        (format!("{table}protocol = 'grpc'"), "expected one of `openai`, `ai-sdk`, `ag-ui`"),
        (format!("{table}protocol = 'ai-sdk'"), "`model` applies only to"),
        (table.replace("model = 'm'", "protocol = 'ag-ui'\noptions = {}"), "`options` applies only to"),
        (table.replace("model = 'm'", "protocol = 'ag-ui'").replace("http", "ws"), "must start with http://"),
        (format!("{table}options.stream = false"), "`stream` cannot be set"),
    ];
    for (config, expected) in cases {
        let (config, directory, mut command) = (create_file(&config), tempfile::tempdir().unwrap(), haip_command());
        command.args(["serve", "--listen", "127.0.0.1:0", "--config"]).arg(config.path());
        let output = command.arg("--data-dir").arg(directory.path()).output();
        let output = tokio::time::timeout(TEST_TIMEOUT, output).await.expect(expected).unwrap();
        let error = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && error.lines().count() == 1, "{error}");
        assert!(error.contains(expected) && !error.contains("sk-secret"), "{error}");
    }
}
