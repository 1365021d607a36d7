//! From an HTTP request to a WebSocket. A browser cannot read a failed upgrade, so a rejection is a close frame.

use super::auth::{AuthError, Claims, Principal, TokenRole, parse_bearer_token};
use super::client::{ClientHandler, JoinRequest};
use super::connection_handler::Close;
use super::error::ApiError;
use super::origin::check_origin;
use super::playground;
use super::request::check_name;
use super::socket::{self, Socket};
use super::state::ServerState;
use super::worker::WorkerHandler;
use crate::relay::STORE_UNAVAILABLE;
use crate::wire::{CloseCode, History};
use axum::body::Body;
use axum::extract::{Query, Request, State};
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use axum::response::Response;
use hyper::upgrade::OnUpgrade;
use serde::Deserialize;
use std::sync::Arc;
use tokio_tungstenite::tungstenite::error::{Error, ProtocolError};
use tokio_tungstenite::tungstenite::handshake::server::create_response_with_body;

#[derive(Deserialize)]
struct Params {
    token: Option<String>,
    conversation: Option<String>,
    agent: Option<String>,
    history: Option<String>,
    name: Option<String>,
    subject: Option<String>,
}

pub(super) async fn handle_root(state: State<Arc<ServerState>>, request: Request) -> Result<Response, ApiError> {
    if has_header_value(request.headers(), &header::UPGRADE, "websocket") {
        upgrade_client(state, request).await
    } else {
        Ok(playground::get_page())
    }
}

pub(super) async fn upgrade_client(
    State(state): State<Arc<ServerState>>,
    request: Request,
) -> Result<Response, ApiError> {
    let (response, upgrade) = accept_upgrade(request)?;
    let admission = async {
        let params = upgrade.params?;
        let authorize = |claims: &Claims| match &params.conversation {
            Some(name) if claims.conversation_key(name).is_none() => {
                Err(format!("the token's `conversation` claim does not allow the conversation {name:?}"))
            }
            _ if params.subject.is_some() => {
                Err("the parameter `subject` is only for a service's REST requests".into())
            }
            _ => params.agent.iter().try_for_each(|agent| claims.check_agent(agent)).map_err(|error| error.to_string()),
        };
        let Principal { claims, payload, expires_at } =
            admit_peer(&state, &upgrade.headers, &params, TokenRole::User, authorize).await?;
        let history = params.history.as_deref().map_or(Ok(History::Compact), str::parse).map_err(Close::refused)?;
        let agent = params.agent;
        let conversation = params.conversation.or(claims.conversation.clone());
        agent.iter().try_for_each(|name| check_name("agent", name)).map_err(Close::refused)?;
        conversation.iter().try_for_each(|name| check_name("conversation", name)).map_err(Close::refused)?;
        let permit = state.quotas.open_socket(&claims.sub);
        let permit = permit.map_err(|error| Close::new(CloseCode::TryLater, error.to_string()))?;
        Ok((expires_at, permit, Box::new(JoinRequest { claims, token_payload: payload, conversation, agent, history })))
    };
    match admission.await {
        Ok((expires_at, permit, join_request)) => {
            let create_handler =
                move |state: &Arc<ServerState>, queue| ClientHandler::new(state.clone(), queue, permit, join_request);
            state.tasks.spawn(Socket::serve(
                state.clone(),
                upgrade.pending,
                socket::CLIENT_BUFFERS,
                expires_at,
                create_handler,
            ))
        }
        Err(close) => state.tasks.spawn(socket::reject(upgrade.pending, close)),
    };
    Ok(response)
}

pub(super) async fn upgrade_worker(
    State(state): State<Arc<ServerState>>,
    request: Request,
) -> Result<Response, ApiError> {
    let (response, upgrade) = accept_upgrade(request)?;
    let admission = async {
        let params = upgrade.params?;
        let name = params.name.clone().unwrap_or_default();
        let authorize = |claims: &Claims| match &claims.agents {
            Some(names) if !names.contains(&name) => Err(format!("the token's `agents` claim lacks the name {name:?}")),
            _ => Ok(()),
        };
        let principal = admit_peer(&state, &upgrade.headers, &params, TokenRole::Agent, authorize).await?;
        check_name("name", &name).map_err(Close::refused)?;
        if state.registry.is_built_in(&name) {
            return Err(Close::refused(format!("the gateway has a built-in agent with the name {name:?}")));
        }
        Ok((principal, name))
    };
    match admission.await {
        Ok((Principal { claims, expires_at, .. }, name)) => {
            let create_handler =
                move |state: &Arc<ServerState>, queue| WorkerHandler::new(state, queue, name, claims.sub);
            state.tasks.spawn(Socket::serve(
                state.clone(),
                upgrade.pending,
                socket::WORKER_BUFFERS,
                expires_at,
                create_handler,
            ))
        }
        Err(close) => state.tasks.spawn(socket::reject(upgrade.pending, close)),
    };
    Ok(response)
}

struct Upgrade {
    pending: OnUpgrade,
    headers: HeaderMap,
    params: Result<Params, Close>,
}

/// Validates the opening handshake (RFC 6455, section 4.2), and returns the 101 response.
fn accept_upgrade(mut request: Request) -> Result<(Response, Upgrade), ApiError> {
    // Both headers are lists that can span several lines, but tungstenite reads only the first line.
    for (name, value) in [(header::CONNECTION, "upgrade"), (header::UPGRADE, "websocket")] {
        if has_header_value(request.headers(), &name, value) {
            request.headers_mut().insert(name, HeaderValue::from_static(value));
        }
    }
    let mut response = create_response_with_body(&request, Body::empty).map_err(|error| match error {
        Error::Protocol(ProtocolError::MissingSecWebSocketVersionHeader) => {
            ApiError::new(StatusCode::UPGRADE_REQUIRED, "upgrade_required", "`Sec-WebSocket-Version` must be 13")
        }
        error => ApiError::invalid(format!("the path {} requires a WebSocket upgrade: {error}", request.uri().path())),
    })?;
    if split_header(request.headers(), &header::SEC_WEBSOCKET_PROTOCOL).any(|name| name == "haip") {
        response.headers_mut().insert(header::SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static("haip"));
    }
    let params = Query::try_from_uri(request.uri()).map(|Query(params)| params);
    let params = params.map_err(|_| Close::refused("a query parameter is repeated or malformed"));
    let pending = hyper::upgrade::on(&mut request);
    Ok((response, Upgrade { pending, headers: request.into_parts().0.headers, params }))
}

/// The elements of a comma-separated header, over all its lines.
fn split_header<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a str> + use<'a> {
    let lines = headers.get_all(name).into_iter().filter_map(|line| line.to_str().ok());
    lines.flat_map(|line| line.split(',')).map(str::trim)
}

fn has_header_value(headers: &HeaderMap, name: &HeaderName, expected: &str) -> bool {
    split_header(headers, name).any(|value| value.eq_ignore_ascii_case(expected))
}

/// Checks the origin, the token and the store's health.
async fn admit_peer(
    state: &ServerState,
    headers: &HeaderMap,
    params: &Params,
    role: TokenRole,
    authorize: impl FnOnce(&Claims) -> Result<(), String>,
) -> Result<Principal, Close> {
    check_origin(&state.settings, headers).map_err(Close::refused)?;
    let subprotocol_token =
        || split_header(headers, &header::SEC_WEBSOCKET_PROTOCOL).find_map(|name| name.strip_prefix("token."));
    let token = parse_bearer_token(headers).or(params.token.as_deref()).or_else(subprotocol_token);
    let principal = state.auth.authenticate(token, &[role], authorize).await.map_err(|error| match error {
        AuthError::Expired => Close::new(CloseCode::TokenExpired, error.to_string()),
        AuthError::KeyUnavailable => Close::new(CloseCode::TryLater, error.to_string()),
        AuthError::Invalid(reason) => Close::refused(reason),
    })?;
    state.registry.store().check_health().map_err(|_| Close::new(CloseCode::TryLater, STORE_UNAVAILABLE))?;
    Ok(principal)
}
