use super::*;

#[tokio::test]
async fn run_streams_the_answer_as_text_or_events() {
    let gateway = Gateway::start(&[]).await;
    let prompt = "two\nlines 😀 \u{1b}[0m";
    assert_eq!(
        RunningCommand::start(&mut build_client_command(&gateway, &["run", prompt])).wait_for_exit(0).await,
        prompt
    );
    let events =
        RunningCommand::start(&mut build_client_command(&gateway, &["run", "--json", prompt])).wait_for_exit(0).await;
    let events: Vec<Value> = events.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!((&events[0]["sequence"], &events.last().unwrap()["result"]["summary"]), (&json!(1), &json!(prompt)));
}

#[tokio::test]
async fn ctrl_c_cancels_a_run_and_a_failed_run_fails_the_command() {
    let gateway = Gateway::start(&["--agent-grace", "200ms"]).await;
    let mut run =
        RunningCommand::start(&mut build_client_command(&gateway, &["run", "-a", "demo", "-c", "c", "hello"]));
    run.wait_for_output("out", "You said").await;
    run.interrupt().await;
    run.wait_for_exit(130).await;
    assert_eq!(run.read("err"), "[cancelled]\n");
    RunningCommand::start(&mut build_client_command(&gateway, &["run", "-a", "absent", "hello"]))
        .expect_failure("AGENT_LOST")
        .await;
}

#[tokio::test]
async fn tail_waits_for_a_conversation_and_follows_it_across_a_kill() {
    let mut gateway = Gateway::start(&["--default-agent", "absent"]).await;
    let tail = RunningCommand::start(&mut build_client_command(&gateway, &["tail", "c", "--json"]));
    tail.wait_for_output("err", "waiting").await;
    RunningCommand::start(&mut build_client_command(&gateway, &["run", "-c", "c", "-a", "echo", "first"]))
        .wait_for_exit(0)
        .await;
    tail.wait_for_output("out", "RUN_FINISHED").await;
    gateway.restart().await;
    RunningCommand::start(&mut build_client_command(&gateway, &["run", "-c", "c", "second"])).wait_for_exit(0).await;
    let both_runs = async || Some(tail.read("out")).filter(|out| out.matches("RUN_FINISHED").count() == 2);
    let lines = wait_until(|| tail.read("out"), both_runs).await;
    let frames = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let text: String = frames.filter_map(|frame| frame["payload"]["text"].as_str().map(String::from)).collect();
    assert_eq!(text, "firstfirstsecondsecond");
    RunningCommand::start(&mut build_client_command(&gateway, &["tail", "c"]))
        .wait_for_output("out", "AGENT     MESSAGE_START {")
        .await;
}

#[tokio::test]
async fn run_goes_to_the_conversation_that_a_shared_token_names() {
    let (gateway, claims) = (Gateway::start(&[]).await, json!({"conversation": "room"}));
    RunningCommand::start(build_client_command(&gateway, &["run", "to all"]).env("HAIP_TOKEN", sign_token(&claims)))
        .wait_for_exit(0)
        .await;
    let transcript = gateway.http("GET", "/conversations/room", &claims).send().await.unwrap();
    assert!(transcript.text().await.unwrap().contains("to all"));
}
