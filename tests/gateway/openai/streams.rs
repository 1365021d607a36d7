//! The ways in which real servers' streams differ.

use super::*;

const FAILED: &str = "the model failed while answering";
const TRUNCATED: &str = "the model's answer was cut off";
const STALLED: &str = "the model stopped responding";

#[tokio::test]
async fn any_framing_gives_the_same_text() {
    let fixture = ModelFixture::start(vec![], &[]).await;
    let body = format_event(json!({"content": "né 🦀"}), Value::Null) + &format_event(json!({}), json!("stop"));
    let bodies = [
        format!(": OPENROUTER PROCESSING\n\n:\n\n{body}: ping\n\n{DONE}"),
        body.replace('\n', "\r\n"),
        body.replace("data: ", "event: message\nid: 1\ndata:"),
        body.replace("\"choices\"", "\ndata: \"choices\""),
        body.trim_end().into(),
        format!("\u{feff}{body}"),
    ];
    for body in bodies {
        fixture.run_script(vec![send_raw(&body)]).await.assert_finished("né 🦀");
        fixture.run_script(body.bytes().map(|byte| send_raw([byte])).collect()).await.assert_finished("né 🦀");
    }
}

#[tokio::test]
async fn chunks_without_text_add_nothing() {
    let script = vec![
        send_delta(json!({"role": "assistant", "content": null})),
        send_text(""),
        send_text("a"),
        send_delta(json!({})),
        send_delta(Value::Null),
        send_raw("data: {\"choices\":[],\"error\":null,\"usage\":{\"total_tokens\":3}}\n\n"),
        send_raw("data: {\"usage\":{}}\n\n"),
        send_text("b"),
        send_raw(DONE),
    ];
    ModelFixture::start(vec![], &[]).await.run_script(script).await.assert_finished("ab");
}

#[tokio::test]
async fn a_finish_reason_may_share_a_chunk_repeat_or_be_empty() {
    let fixture = ModelFixture::start(vec![], &[]).await;
    let text_with_reason = |text: &str, reason: &str| send_raw(format_event(json!({"content": text}), json!(reason)));
    fixture.run_script(vec![send_text("a"), text_with_reason("b", "stop")]).await.assert_finished("ab");
    fixture
        .run_script(vec![send_text("a"), send_finish("stop"), send_finish("stop"), send_raw(DONE)])
        .await
        .assert_finished("a");
    fixture
        .run_script(vec![text_with_reason("a", ""), text_with_reason("b", ""), send_finish("length")])
        .await
        .assert_finished("ab");
    fixture.run_script(vec![text_with_reason("a", "")]).await.assert_failed("a", TRUNCATED);
}

#[tokio::test]
async fn a_finished_answer_does_not_depend_on_how_the_stream_closes() {
    let fixture = ModelFixture::start(vec![], &[]).await;
    for close in [Step::Disconnect, Step::Hang, Step::Repeat(": ping\n\n".into())] {
        fixture.run_script(vec![send_text("a"), send_finish("stop"), close]).await.assert_finished("a");
    }
}

#[tokio::test]
async fn an_error_after_200_fails_the_run_even_if_done_follows() {
    let fixture = ModelFixture::start(vec![], &["--log", "haip_gateway=trace"]).await;
    let errors = [
        send_raw("data: {\"error\":{\"message\":\"SECRET\"}}\n\n"),
        send_raw("data: {\"error\":\"SECRET\"}\n\n"),
        send_raw("data: {\"object\":\"error\",\"message\":\"SECRET\",\"code\":400}\n\n"),
        send_raw("error: {\"message\":\"SECRET\"}\n\n"),
        send_raw("data: <html>SECRET\n\n"),
        send_finish("error"),
        send_raw(format!("data: {}", "SECRET".repeat(3 << 20))),
    ];
    for error in errors {
        fixture.run_script(vec![send_text("so far"), error, send_raw(DONE)]).await.assert_failed("so far", FAILED);
    }
    let log = fixture.gateway.output();
    assert!(log.contains("reported an error") && !log.contains("SECRET"), "{log}");
}

#[tokio::test]
async fn a_truncated_stream_fails_the_run() {
    let fixture = ModelFixture::start(vec![], &[]).await;
    for end in [vec![], vec![Step::Disconnect], vec![send_raw("data: {\"choices\":[{\"del")]] {
        fixture.run_script([vec![send_text("so far")], end].concat()).await.assert_failed("so far", TRUNCATED);
    }
}

#[tokio::test]
async fn tool_call_deltas_are_joined_and_forwarded() {
    let fixture = ModelFixture::start(vec![], &[]).await;
    let call = |index: u32, id: Option<&str>, name: Option<&str>, arguments: &str| {
        send_delta(
            json!({"tool_calls": [{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}]}),
        )
    };
    let interleaved = vec![
        call(0, Some("a"), Some("weather"), ""),
        call(1, Some("b"), Some("time"), ""),
        call(0, None, None, "{\"city\":"),
        call(0, Some("a"), None, "\"Oslo\"}"),
        send_finish("tool_calls"),
    ];
    let complete_at_one_index = vec![
        call(0, Some("a"), Some("weather"), "{\"city\":\"Oslo\"}"),
        call(0, Some("b"), Some("time"), "{}"),
        send_finish("stop"),
    ];
    for script in [interleaved, complete_at_one_index] {
        let outcome = fixture.run_script(script).await;
        outcome.assert_finished("");
        let calls: Value = outcome.tool_calls.iter().map(|call| json!([call["tool"], call["params"]])).collect();
        assert_eq!(calls, json!([["weather", {"city": "Oslo"}], ["time", {}]]));
    }
    for invalid_arguments in ["{\"city\":", "[1]"] {
        let outcome = fixture
            .run_script(vec![call(0, Some("a"), Some("weather"), invalid_arguments), send_finish("length")])
            .await;
        outcome.assert_failed("", FAILED);
        assert!(outcome.tool_calls.is_empty());
    }
}

#[tokio::test]
async fn reasoning_and_keep_alives_prevent_a_stall_and_add_no_text() {
    let fixture = ModelFixture::start(vec![], &["--openai-stall-timeout", "2s"]).await;
    let progress_steps = [
        send_delta(json!({"reasoning": "hm"})),
        send_delta(json!({"reasoning_content": "hm"})),
        send_raw(": ping\n\n"),
    ];
    let delayed_steps =
        progress_steps.iter().cycle().take(30).flat_map(|step| [step.clone(), Step::Wait(Duration::from_millis(100))]);
    fixture.run_script(delayed_steps.chain([send_text("42"), send_raw(DONE)]).collect()).await.assert_finished("42");
}

#[tokio::test]
async fn a_stall_or_endless_keep_alives_fail_the_run_and_abort_the_request() {
    let stalls = [Step::Hang, Step::Repeat(": ping\n\n".into()), Step::Repeat(format_event(json!({}), Value::Null))];
    let stall = async |step| {
        let fixture = ModelFixture::start(vec![], &["--openai-stall-timeout", "1s"]).await;
        fixture.run_script(vec![send_text("so far"), step]).await.assert_failed("so far", STALLED);
        fixture.mock.wait_for_disconnect().await;
    };
    futures::future::join_all(stalls.map(stall)).await;
}

#[tokio::test]
async fn the_finish_reason_decides_the_outcome_and_its_chunk_keeps_its_text() {
    let fixture = ModelFixture::start(vec![], &[]).await;
    let finish_with = async |reason: &str| {
        let chunk = format_event(json!({"content": "half"}), json!(reason));
        fixture.run_script(vec![send_raw(chunk), send_raw(DONE)]).await
    };
    for reason in ["stop", "length", "eos", "end_turn", "model_length"] {
        finish_with(reason).await.assert_finished("half");
    }
    for reason in ["abort", "network_error", "insufficient_system_resource", "function_call_filter: MALFORMED"] {
        finish_with(reason).await.assert_failed("half", FAILED);
    }
    for reason in ["content_filter", "content_filter: PROHIBITED_CONTENT", "SAFETY", "sensitive"] {
        finish_with(reason).await.assert_rejected("half", "the model withheld the rest of its answer");
    }
}

#[tokio::test]
async fn content_blocks_add_their_text_and_not_their_reasoning() {
    let thinking = json!({"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]});
    let script = vec![
        send_delta(json!({"content": [thinking, {"type": "reasoning", "text": "hm"}]})),
        send_delta(json!({"content": [{"type": "text", "text": "for"}, thinking, {"type": "text", "text": "ty"}]})),
        send_delta(json!({"content": []})),
        send_text("-two"),
        send_raw(DONE),
    ];
    ModelFixture::start(vec![], &[]).await.run_script(script).await.assert_finished("forty-two");
}

#[tokio::test]
async fn a_surrogate_pair_split_between_deltas_is_joined() {
    let fixture = ModelFixture::start(vec![], &[]).await;
    let split_pair = |first: Value, second: Value| {
        let escape = |delta| format_event(delta, Value::Null).replace("HIGH", r"\ud83e").replace("LOW", r"\udd80");
        vec![send_raw(escape(first)), send_text(""), send_raw(escape(second)), send_raw(DONE)]
    };
    let cases = [
        (json!({"content": "aHIGH"}), json!({"content": "LOWb"}), "a🦀b"),
        (json!({"content": [{"type": "text", "text": "HIGH"}]}), json!({"content": "LOW"}), "🦀"),
        (json!({"reasoning": "HIGH"}), json!({"reasoning": "LOW", "content": "a"}), "a"),
        (json!({"content": "aHIGH"}), json!({}), "a\u{fffd}"),
    ];
    for (first, second, expected) in cases {
        fixture.run_script(split_pair(first, second)).await.assert_finished(expected);
    }
    let build_call =
        |arguments| json!({"tool_calls": [{"index": 0, "function": {"name": "f", "arguments": arguments}}]});
    let outcome = fixture.run_script(split_pair(build_call("{\"a\":\"HIGH"), build_call("LOW\"}"))).await;
    assert_eq!(outcome.tool_calls[0]["params"], json!({"a": "🦀"}));
}
