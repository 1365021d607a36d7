//! Requests as a service and as a user.

use crate::protocol::helpers::*;
use crate::support::*;

pub fn build_service_request(gateway: &Gateway, method: &str, path: &str) -> reqwest::RequestBuilder {
    gateway.http(method, path, &json!({"sub": "backend", "role": "service"}))
}

/// Returns the body of a response with the status 200.
pub async fn fetch_json(request: reqwest::RequestBuilder) -> Value {
    let (status, body) = send_request(request).await;
    assert_eq!(status, 200, "{body}");
    body
}

/// Posts an assistant's message, whose id is its text, to the conversation `name` of `subject`.
pub async fn post_message(gateway: &Gateway, subject: &str, name: &str, text: &str) {
    let request = build_service_request(gateway, "POST", &format!("/conversations/{name}/messages?subject={subject}"));
    fetch_json(request.json(&json!({"id": text, "role": "assistant", "text": text}))).await;
}

/// The string `field` of each element of `list`.
pub fn collect_field(list: &Value, field: &str) -> Vec<String> {
    list.as_array().unwrap().iter().map(|element| element[field].as_str().unwrap().into()).collect()
}

pub async fn list_names(gateway: &Gateway, claims: Value) -> Vec<String> {
    collect_field(&fetch_json(gateway.http("GET", "/conversations", &claims)).await["conversations"], "name")
}

pub async fn read_texts(gateway: &Gateway, name: &str, claims: Value) -> Vec<String> {
    collect_field(
        &fetch_json(gateway.http("GET", &format!("/conversations/{name}"), &claims)).await["messages"],
        "text",
    )
}
