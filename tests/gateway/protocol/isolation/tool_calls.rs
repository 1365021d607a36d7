//! Who answers the agent's tool calls, which session runs them, and the runs that wait for them.

use super::fixture::*;
use crate::protocol::*;

const ASSIGNMENT: &[&str] = &["tool_assignment"];

fn list_answerers(agent: &Peer) -> Vec<Value> {
    agent.frames_of_type("TOOL_DONE").iter().map(|frame| frame["sender"]["subject"].clone()).collect()
}

fn list_assignments(peer: &Peer) -> Vec<Value> {
    peer.frames_of_type("TOOL_ASSIGN").iter().map(|frame| frame["payload"].clone()).collect()
}

fn get_session_id(peer: &Peer) -> String {
    peer.state().session.clone()
}

#[tokio::test]
async fn only_the_subject_of_a_run_answers_its_call_and_only_once() {
    let SharedFixture { gateway, ada, bob, agent, .. } = &SharedFixture::start(&[], &[]).await;
    let (run, own_run) = (start_prompted_run(ada).await, start_prompted_run(bob).await);
    send_tool_result(bob, "pay", &own_run);
    bob.ping().await;
    agent.send_tool_call("AGENT", "pay", &run);
    bob.wait_for_frame("TOOL_CALL", 1).await;
    for envelope in [&run, &own_run, &empty_object()] {
        send_tool_result(bob, "pay", envelope);
    }
    bob.send("SYSTEM", "TOOL_CANCEL", json!({"call_id": "pay"}));
    bob.send("SYSTEM", "TOOL_UPDATE", json!({"call_id": "pay", "status": "RUNNING"}));
    bob.ping().await;
    assert_eq!(bob.error_codes(), ["UNAUTHORIZED"; 6]);

    for session in [&connect_member(gateway, "ada", &[]).await, ada] {
        send_tool_result(session, "pay", &run);
        session.ping().await;
        assert_eq!(session.error_codes(), [""; 0]);
    }
    agent.wait_for_idle().await;
    assert_eq!(list_answerers(agent), ["ada"]);
}

#[tokio::test]
async fn a_run_of_the_agent_belongs_to_the_subject_that_it_answers_or_names() {
    let SharedFixture { ada, bob, agent, .. } = &SharedFixture::start(&[], &[]).await;
    for (count, member) in [(1, ada), (2, bob)] {
        member.send_message("USER", &["hi"]).await;
        agent.wait_for_frame("MESSAGE_END", count).await;
    }
    for (count, payload) in [(1, json!({})), (2, json!({"subject": "ada"})), (3, json!({}))] {
        let (run, call_id) = (json!({"run_id": new_id()}), new_id());
        agent.send_with("SYSTEM", "RUN_STARTED", payload, &run, None);
        agent.send_tool_call("AGENT", &call_id, &run);
        bob.wait_for_frame("TOOL_CALL", count).await;
        for member in [bob, ada] {
            send_tool_result(member, &call_id, &run);
            member.ping().await;
        }
    }
    agent.wait_for_idle().await;
    assert_eq!(list_answerers(agent), ["ada", "ada", "bob"]);
}

#[tokio::test]
async fn a_call_is_assigned_to_the_opener_and_taken_over_within_its_subject() {
    let SharedFixture { gateway, ada, bob, agent, .. } = &SharedFixture::start(&[], ASSIGNMENT).await;
    let second_tab = connect_member(gateway, "ada", ASSIGNMENT).await;
    let without_extension = connect_member(gateway, "ada", &[]).await;
    let run = start_prompted_run(ada).await;
    agent.send_tool_call("AGENT", "locate", &run);
    let call = ada.wait_for_frame("TOOL_CALL", 1).await;
    assert_eq!(ada.wait_for_frame("TOOL_ASSIGN", 1).await.seq() + 1, call.seq());
    let (started_at, assignment) = (Instant::now(), json!({"call_id": "locate", "session": get_session_id(ada)}));
    ada.socket().drop_connection();

    second_tab.wait_for_frame("TOOL_ASSIGN", 2).await;
    assert_waited(started_at, 2000);
    let takeover = json!({"call_id": "locate", "session": get_session_id(&second_tab), "is_takeover": true});
    assert_eq!(list_assignments(&second_tab), [assignment, takeover]);
    bob.wait_for_idle().await;
    assert_eq!(list_assignments(bob), [json!({"call_id": "locate", "session": null})]);
    assert_full_replay(bob).await;
    assert_eq!(without_extension.frame_summaries()[4..], ["TOOL_CALL locate"]);
}

#[tokio::test]
async fn a_call_without_an_assignee_goes_to_the_next_session_unless_it_is_closed() {
    let SharedFixture { mut gateway, agent, .. } = SharedFixture::start(&[], ASSIGNMENT).await;
    let post_run = async |gateway: &Gateway| {
        let request = gateway.http("POST", "/runs", &build_member_claims("eve"));
        json!({"run_id": send_request(request.json(&json!({"sessionId": "c", "prompt": "hi"}))).await.1["runId"]})
    };
    let earlier = post_run(&gateway).await;
    agent.send_tool_call("AGENT", "stale", &earlier);
    agent.finish_run(&earlier);
    agent.ping().await;
    let run = post_run(&gateway).await;
    for name in ["withdrawn", "pending"] {
        agent.send_tool_call("AGENT", name, &run);
    }
    agent.send_with("AGENT", "TOOL_CANCEL", json!({"call_id": "withdrawn"}), &run, None);
    agent.finish_run(&run);
    agent.wait_for_ack().await;
    gateway.restart().await;

    let eve = connect_member(&gateway, "eve", ASSIGNMENT).await;
    eve.wait_for_frame("TOOL_ASSIGN", 1).await;
    eve.wait_for_idle().await;
    assert_eq!(
        list_assignments(&eve),
        [json!({"call_id": "pending", "session": get_session_id(&eve), "is_takeover": true})]
    );
}

#[tokio::test]
async fn waiting_runs_do_not_count_towards_the_limit_and_are_bounded() {
    let Fixture { client, agent, .. } = &Fixture::start(&[]).await;
    let mut runs = Vec::new();
    for index in 0..65 {
        let run = json!({"run_id": new_id()});
        client.send_with_credit("SYSTEM", "RUN_STARTED", json!({}), &run, None).await;
        agent.wait_for_frame("RUN_STARTED", index + 1).await;
        agent.send_tool_call("AGENT", &index.to_string(), &run);
        client.wait_for_frame("TOOL_CALL", index + 1).await;
        runs.push(run);
    }
    assert_eq!(agent.wait_for_frame("RUN_CANCEL", 1).await["payload"], runs[0]);
    assert_eq!(client.wait_for_frame("RUN_FINISHED", 1).await["run_id"], runs[0]["run_id"]);
    send_tool_result(client, "1", &runs[1]);
    assert_eq!(agent.wait_for_frame("TOOL_DONE", 1).await["run_id"], runs[1]["run_id"]);
    assert_eq!((agent.frames_of_type("RUN_CANCEL").len(), client.error_codes()), (1, vec![]));
}
