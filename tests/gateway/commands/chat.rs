use super::*;
use haip_gateway::client::{Options, Worker};

#[tokio::test]
async fn piped_chat_is_echoed_unchanged_across_a_kill() {
    let mut gateway = Gateway::start(&[]).await;
    let mut chat = RunningCommand::start(&mut build_client_command(&gateway, &["chat"]));
    let (first, second) =
        ("naïve 😀 \u{1b}[31m\"text\"\r\n\n", format!("{}\nno line end", numbered_strings(0..5000).join(" ")));
    chat.write_stdin(first).await;
    chat.wait_for_output("out", first).await;
    gateway.kill().await;
    chat.write_stdin(&second).await;
    chat.wait_for_output("err", "[reconnecting").await;
    gateway.restart().await;
    assert_eq!(chat.wait_for_exit(0).await, first.to_owned() + &second);
    assert!(chat.read("err").ends_with("[reconnected]\n"));
}

#[tokio::test]
async fn answer_without_a_run_continues_after_a_kill() {
    let mut gateway = Gateway::start(&[]).await;
    let options = Options::new(&format!("ws://{}", gateway.address), sign_token(&json!({"role": "agent"}))).unwrap();
    let mut worker = Worker::connect(options, "bot").await.unwrap();
    let mut chat = RunningCommand::start(&mut build_client_command(&gateway, &["chat", "--agent", "bot", "--whole"]));
    chat.write_stdin("two\nlines\n").await;
    drop(chat.child.stdin.take());
    let mut bot = with_timeout(worker.accept()).await.unwrap();
    while !matches!(with_timeout(bot.next_event()).await.unwrap(), haip_gateway::client::Event::Frame(f) if f.text() == "two\nlines\n")
    {
    }
    let mut answer = bot.stream_text(None);
    answer.write("before, ").await.unwrap();
    chat.wait_for_output("out", "before, ").await;
    gateway.restart().await;
    answer.write("after").await.unwrap();
    answer.end().await.unwrap();
    assert_eq!(chat.wait_for_exit(0).await, "before, after");
}

#[tokio::test]
async fn terminal_output_is_escaped_and_ctrl_c_cancels() {
    let gateway = Gateway::start(&[]).await;
    // An answer that would set the window's title and clear the screen, for the chat to find in history.
    let hostile = "a\u{1b}]0;title\u{7}b\u{9b}2Jc";
    let mut earlier = RunningCommand::start(&mut build_client_command(&gateway, &["chat", "-c", "c", "-a", "demo"]));
    earlier.write_stdin(format!("{hostile}\n")).await;
    earlier.wait_for_output("out", hostile).await;
    earlier.interrupt().await;
    earlier.wait_for_exit(130).await;

    let inner = build_client_command(&gateway, &[]);
    let mut terminal = Command::new("python3");
    terminal.args(["-c", "import pty, sys; pty.spawn(sys.argv[1:])"]).arg(inner.as_std().get_program());
    for (name, value) in inner.as_std().get_envs() {
        match value {
            Some(value) => terminal.env(name, value),
            None => terminal.env_remove(name),
        };
    }
    let mut chat = RunningCommand::start(terminal.args(["chat", "-c", "c"]));
    chat.wait_for_output("out", r"You said: “a\u001b]0;title\u0007b\u009b2Jc”").await;
    chat.write_stdin("hello\n").await;
    chat.wait_for_output("out", "You said: “hello”").await;
    chat.write_stdin("\u{3}").await;
    chat.wait_for_output("out", "[cancelled]\r\n> ").await;
    chat.write_stdin("\u{4}").await;
    assert!(!chat.wait_for_exit(0).await.contains(['\u{1b}', '\u{7}', '\u{9b}']));
    let conversation = gateway.http("GET", "/conversations/c", &json!({"sub": "local"})).send().await.unwrap();
    let conversation: Value = conversation.json().await.unwrap();
    assert!(
        conversation["activeRun"].is_null() && conversation["messages"][3]["interrupted"] == true,
        "{conversation}"
    );
}

#[tokio::test]
async fn chat_reports_the_cause_of_each_failure() {
    let mut gateway = Gateway::start(&["--max-message-size", "100"]).await;
    for (input, cause) in [(vec![b'x'; 200], "limit of 100 bytes"), (vec![0xff], "not UTF-8")] {
        let mut chat = RunningCommand::start(&mut build_client_command(&gateway, &["chat"]));
        chat.write_stdin(input).await;
        chat.expect_failure(cause).await;
    }
    RunningCommand::start(&mut build_client_command(&gateway, &["chat", "--token", "nonsense"]))
        .expect_failure("token is malformed")
        .await;
    RunningCommand::start(&mut build_client_command(&gateway, &["chat", "--url", "localhost:80"]))
        .expect_failure("must begin with")
        .await;
    RunningCommand::start(&mut build_client_command(&gateway, &["chat", "--ca-cert", "absent.pem"]))
        .expect_failure("absent.pem")
        .await;

    let mut chat = RunningCommand::start(&mut build_client_command(&gateway, &["chat", "--reconnect-for", "100ms"]));
    chat.write_stdin("up\n").await;
    chat.wait_for_output("out", "up\n").await;
    gateway.kill().await;
    chat.wait_for_output("err", "haip: gave up after 100ms").await;
    chat.wait_for_exit(1).await;
    RunningCommand::start(&mut build_client_command(&gateway, &["chat"]))
        .expect_failure("cannot reach the gateway")
        .await;
}

#[tokio::test]
async fn chat_fails_when_the_conversation_has_another_agent() {
    let gateway = Gateway::start(&[]).await;
    RunningCommand::start(&mut build_client_command(&gateway, &["run", "-c", "c", "first"])).wait_for_exit(0).await;
    let chat = RunningCommand::start(&mut build_client_command(&gateway, &["chat", "-c", "c", "-a", "demo"]));
    chat.expect_failure(r#"agent is "echo", not "demo""#).await;
}

#[tokio::test]
async fn chat_command_in_the_startup_banner_connects() {
    let (directory, redis) = (tempfile::tempdir().unwrap(), Redis::start().await);
    let config = directory.path().join("it's $odd.toml");
    std::fs::write(&config, "jwt_issuer = 'elsewhere'").unwrap();
    let (config, store) = (format!("--config={}", config.display()), format!("--store={}", redis.url()));
    for flags in [&[config.as_str()][..], &[&config, &store]] {
        let gateway = Gateway::start(flags).await;
        let words = async || shlex::split(gateway.output().split_once("Terminal:")?.1.split_once('\n')?.0);
        let mut chat = RunningCommand::start(haip_command().args(&wait_until(|| gateway.output(), words).await[1..]));
        chat.write_stdin("hello\n").await;
        assert_eq!(chat.wait_for_exit(0).await, "hello\n");
    }
}
