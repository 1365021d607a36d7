//! The Rust client's calls, and `haip conversations`.

use super::fixture::*;
use crate::commands::{RunningCommand, build_client_command};
use crate::support::*;
use haip_gateway::client::{Conversations, NewMessage, Options, Runs};
use haip_gateway::wire::Role;

#[tokio::test]
async fn rust_client_acts_as_a_service() {
    let gateway = Gateway::start(&[]).await;
    let options =
        Options::new(&format!("http://{}", gateway.address), sign_token(&json!({"role": "service"}))).unwrap();
    let (service, subject, name) = (Conversations::new(options.clone()).unwrap(), "a&b/c d", "x/y?z");
    let conversations = service.for_subject(subject);
    let messages = [NewMessage { id: "1", role: Role::User, text: "hello" }];
    assert_eq!(conversations.post_messages(name, Some("bot"), &messages).await, Ok(1));
    assert_eq!(conversations.post_messages(name, None, &messages).await, Ok(0));
    let runs = Runs::new(options).unwrap().for_subject(subject);
    let run_id = runs.start(name, None, "prompt").await.unwrap();
    let transcript = conversations.get(name).await.unwrap();
    assert_eq!((transcript.messages[0].text.as_str(), &transcript.active_run.unwrap().run_id), ("hello", &run_id));
    assert_eq!(runs.cancel(&run_id).await, Ok(true));
    assert_eq!(conversations.list(Some(1), None).await.unwrap().conversations[0].agent, "bot");
    assert_eq!(list_names(&gateway, json!({"sub": subject})).await, [name]);
    assert_eq!(service.for_shared(name).post_messages(name, None, &messages).await, Ok(1));
    assert_eq!(service.delete_subject(subject).await, Ok(1));
    assert!(conversations.get(name).await.is_err());
    assert_eq!(service.for_shared(name).delete(name).await, Ok(()));
}

#[tokio::test]
async fn command_lists_shows_and_deletes() {
    let gateway = Gateway::start(&[]).await;
    let run_command = async |arguments: &[&str], exit_code: i32| {
        let mut command = build_client_command(
            &gateway,
            &["conversations", arguments[0], "--url", &format!("http://{}", gateway.address)],
        );
        RunningCommand::start(command.args(&arguments[1..])).wait_for_exit(exit_code).await
    };
    let parse_json = |text: String| serde_json::from_str::<Value>(&text).unwrap();
    post_message(&gateway, "local", "own", "one\ntwo").await;
    post_message(&gateway, "bob", "other", "private").await;
    let row = run_command(&["list"], 0).await;
    assert!(row.starts_with("own\techo\t") && row.ends_with("\tidle\tone two\n"), "{row}");
    let listing = parse_json(run_command(&["list", "--json", "--subject", "bob"], 0).await);
    assert_eq!(collect_field(&listing["conversations"], "name"), ["other"]);
    assert_eq!(run_command(&["show", "own"], 0).await, "assistant: one\ntwo\n");
    assert_eq!(parse_json(run_command(&["show", "own", "--json"], 0).await)["messages"][0]["text"], "one\ntwo");
    run_command(&["delete", "other"], 1).await;
    assert_eq!(parse_json(run_command(&["delete", "own", "--json"], 0).await), json!({"deleted": "own"}));
    assert_eq!(run_command(&["list"], 0).await, "");
}
