use super::{build_serve_command, capture_stdout, run_expecting_failure};
use crate::support::*;

fn write_config_file(text: &str) -> tempfile::NamedTempFile {
    let write_config_file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&write_config_file, text).unwrap();
    write_config_file
}

#[tokio::test]
async fn flag_overrides_variable_overrides_file_and_output_round_trips() {
    let config_file = write_config_file(
        "session_ttl = '1m'\nretention = '2h'\nagent-grace = '3s'\nallow_origin = ['https://a.example']\n\
         default_agent = 'say \"hi\"'\n[channels.VIDEO]\nframes = 7",
    );
    let mut command = haip_command();
    command.env("HAIP_RETENTION", "4h").env("HAIP_AGENT_GRACE", "5s");
    let output =
        capture_stdout(command.args(["config", "--agent-grace", "6s", "--config"]).arg(config_file.path())).await;
    let table: toml::Table = output.parse().unwrap();
    let values = ["session_ttl", "retention", "agent_grace", "default_agent"].map(|key| table[key].as_str().unwrap());
    assert_eq!(values, ["1m", "4h", "6s", "say \"hi\""]);
    assert_eq!(table["channels"]["VIDEO"]["frames"].as_integer(), Some(7));
    assert_eq!(
        capture_stdout(haip_command().args(["config", "--config"]).arg(write_config_file(&output).path())).await,
        output
    );
}

#[tokio::test]
async fn no_secret_is_shown() {
    let config_file = write_config_file("jwks_url = 'https://ada:hunter2@id.example/keys?key=hunter3'");
    let output = capture_stdout(haip_command().args(["config", "--config"]).arg(config_file.path())).await;
    assert!(!output.contains("hunter") && !output.contains(SECRET), "{output}");
    assert!(output.contains("\"https://id.example/keys\"") && output.contains("# Not shown: jwt_secret"), "{output}");
}

#[tokio::test]
async fn an_agent_is_shown_even_where_its_key_is_not_set() {
    let config_file =
        write_config_file("[agents.bot]\nurl = 'http://127.0.0.1:1'\nmodel = 'small'\nkey_env = 'hunter2'");
    let output = capture_stdout(haip_command().args(["config", "--config"]).arg(config_file.path())).await;
    assert!(output.contains("model = \"small\"") && !output.contains("hunter2"), "{output}");
}

#[tokio::test]
async fn no_password_in_a_store_url_is_shown_however_it_is_written() {
    for password in ["hunter2", "hunter 2", "hunter/2", "1#hunter", "hunter@2", "hunter,2", "1?hunter"] {
        let url = format!("redis://ada:{password}@127.0.0.1:1/0");
        let output =
            capture_stdout(haip_command().args(["config", "--store-sentinel-password=hunter3", "--store", &url])).await;
        assert!(!output.contains("hunter"), "{output}");
        assert!(password != "hunter2" || output.contains("store = [\"redis://127.0.0.1:1/0\"]"), "{output}");
    }
}

#[tokio::test]
async fn a_bad_file_gets_one_line_that_names_the_cause() {
    let cases = [
        ("sesion_ttl = '1m'", "unknown key `sesion_ttl`"),
        ("session_ttl = 60", "--session-ttl"),
        ("max_connections = 0", "--max-connections"),
        ("session_ttl = '1m'\nsession-ttl = '2m'", "twice"),
        ("\njwt_secret = hunter2", "line 2"),
        ("[channels.VIDEO]\nframez = 1", "framez"),
        ("[agents.bot]\nurl = 'http://127.0.0.1:1'\nmodel = 'm'\napi_key = 'hunter2'", "unknown field `api_key`"),
        ("[agents.bot]\nurl = 'http://127.0.0.1:1'", "missing field `model`"),
        ("[agents.bot]\nurl = 'hunter2'\nmodel = 'm'", "agent \"bot\": `url` must start"),
    ];
    for (text, cause) in cases {
        let line =
            run_expecting_failure(haip_command().args(["config", "--config"]).arg(write_config_file(text).path()))
                .await;
        assert!(line.contains(cause) && !line.contains("hunter2"), "{line}");
    }
}

#[tokio::test]
async fn a_bad_flag_port_or_directory_gets_one_line_that_names_the_cause() {
    let (directory, bound_address) =
        (tempfile::tempdir().unwrap(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let bound_address = bound_address.local_addr().unwrap().to_string();
    let cases: [(&[&str], &str); 7] = [
        (&["--listen", &bound_address], "in use"),
        (&["--listen", "127.0.0.1:99999"], "HOST:PORT"),
        (&["--lisen", "x"], "--listen"),
        (&["--log", "verbose"], "--log"),
        (&["--jwt-secret", "short"], "at least 32"),
        (&["--tls-cert", "cert.pem"], "--tls-key"),
        (&["--config", "missing.toml"], "missing.toml"),
    ];
    for (flags, cause) in cases {
        let line = run_expecting_failure(build_serve_command(directory.path()).args(flags)).await;
        assert!(line.contains(cause), "{line}");
    }
    let regular_file = write_config_file("");
    let line = run_expecting_failure(&mut build_serve_command(regular_file.path())).await;
    assert!(
        line.contains("cannot use the data directory") && line.contains(regular_file.path().to_str().unwrap()),
        "{line}"
    );
    assert!(
        run_expecting_failure(haip_command().args(["token", "--role=admin", "--agents", "bot"]))
            .await
            .contains("--role admin")
    );
}

/// `haip config` makes the same check as `haip serve`, and opens no port.
#[tokio::test]
async fn listening_beyond_loopback_needs_tls_or_a_proxy() {
    let open = ["config", "--listen", "0.0.0.0:8080"];
    assert!(run_expecting_failure(haip_command().args(open)).await.contains("--behind-proxy"));
    capture_stdout(haip_command().args(open).arg("--behind-proxy")).await;
    capture_stdout(haip_command().args(open).env("HAIP_BEHIND_PROXY", "true")).await;
    capture_stdout(haip_command().args(open).args(["--tls-cert", "cert.pem", "--tls-key", "key.pem"])).await;
}

#[tokio::test]
async fn json_logs_name_the_session_and_hold_no_token_or_text() {
    let gateway = Gateway::start(&["--log-format", "json", "--log", "debug"]).await;
    let client = Peer::client(&gateway, "").await;
    client.send_message("USER", &["confidential"]).await;
    client.wait_for_frame("RUN_FINISHED", 1).await;
    let (output, session) = (gateway.output(), client.state().session.clone());
    let lines = output.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    assert!(lines.filter(|line| line["level"] == "DEBUG").any(|line| line.to_string().contains(&session)), "{output}");
    assert!(!output.contains("confidential") && !output.contains("eyJ"), "{output}");
}

#[tokio::test]
async fn completions_include_the_flags() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(capture_stdout(haip_command().args(["completions", shell])).await.contains("session-ttl"));
    }
}

#[tokio::test]
async fn the_manual_has_a_row_for_every_flag_with_its_default() {
    let manual = include_str!("../../../docs/configuration.md");
    let parse_row = |line: &'static str| {
        let mut cells = line.strip_prefix("| `--")?.split(" | ");
        Some((cells.next()?.split([' ', '`']).next()?, cells.next()?))
    };
    let rows: std::collections::BTreeMap<_, _> = manual.lines().filter_map(parse_row).collect();
    let help = capture_stdout(haip_command().args(["serve", "--help"])).await;
    let mut flags: Vec<_> = help.lines().filter_map(|line| line.strip_prefix("      --")?.split(' ').next()).collect();
    flags.sort_unstable();
    assert_eq!(rows.keys().copied().collect::<Vec<_>>(), flags);

    let defaults: toml::Table = capture_stdout(haip_command().arg("config")).await.parse().unwrap();
    for (key, value) in defaults.iter().filter(|(key, _)| *key != "data_dir") {
        let Some(default) = value.as_str().map(String::from).or(value.as_integer().map(|number| number.to_string()))
        else {
            continue;
        };
        assert_eq!(rows[key.replace('_', "-").as_str()], format!("`{default}`"), "the default of {key}");
    }
}

#[tokio::test]
async fn the_example_file_loads() {
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/haip.toml");
    assert!(
        capture_stdout(haip_command().args(["config", "--config", example])).await.contains("log_format = \"json\"")
    );
}
