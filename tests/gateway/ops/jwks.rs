use super::{build_serve_command, capture_stdout, http_client, run_expecting_failure};
use crate::support::*;
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{self, EcdsaKeyPair, Ed25519KeyPair, KeyPair, RsaKeyPair};
use axum::http::StatusCode;
use base64::Engine;
use parking_lot::Mutex;
use std::sync::Arc;
use tokio::io::{AsyncBufReadExt, BufReader};

/// The status that a valid token gets for a conversation that does not exist.
const ACCEPTED: u16 = 404;

fn encode_base64(bytes: impl AsRef<[u8]>) -> String {
    base64::engine::general_purpose::URL_SAFE_NO_PAD.encode(bytes)
}

type Sign = Box<dyn Fn(&[u8]) -> Vec<u8>>;

/// A key that signs tokens without `jsonwebtoken`, so that the gateway's library is not checked against itself.
struct Signer {
    algorithm: &'static str,
    jwk: Value,
    sign: Sign,
}

impl Signer {
    fn new(algorithm: &'static str, id: &str) -> Self {
        let (jwk, sign): (Value, Sign) = match algorithm {
            "RS256" => {
                let key = RsaKeyPair::generate(aws_lc_rs::rsa::KeySize::Rsa2048).unwrap();
                let (n, e) = (key.public_key().modulus(), key.public_key().exponent());
                let [n, e] =
                    [n.big_endian_without_leading_zero(), e.big_endian_without_leading_zero()].map(encode_base64);
                let sign = move |message: &[u8]| {
                    let mut signed = vec![0; key.public_modulus_len()];
                    key.sign(&signature::RSA_PKCS1_SHA256, &SystemRandom::new(), message, &mut signed).unwrap();
                    signed
                };
                (json!({"kty": "RSA", "alg": "RS256", "use": "sig", "n": n, "e": e}), Box::new(sign))
            }
            "ES256" => {
                let key = EcdsaKeyPair::generate(&signature::ECDSA_P256_SHA256_FIXED_SIGNING).unwrap();
                let (x, y) = key.public_key().as_ref()[1..].split_at(32);
                let jwk = json!({"kty": "EC", "crv": "P-256", "x": encode_base64(x), "y": encode_base64(y)});
                (jwk, Box::new(move |message| key.sign(&SystemRandom::new(), message).unwrap().as_ref().into()))
            }
            _ => {
                let key = Ed25519KeyPair::generate().unwrap();
                let jwk = json!({"kty": "OKP", "crv": "Ed25519", "x": encode_base64(key.public_key())});
                (jwk, Box::new(move |message| key.sign(message).as_ref().into()))
            }
        };
        Self { algorithm, jwk: merge_json(jwk, &json!({"kid": id})), sign }
    }

    fn sign_token_with(&self, header: &Value, claims: &Value) -> String {
        let now = jsonwebtoken::get_current_timestamp();
        let defaults =
            json!({"sub": "ada", "iat": now, "exp": now + 600, "iss": "haip-gateway", "aud": ["api", "haip"]});
        let header = merge_json(json!({"alg": self.algorithm, "kid": self.jwk["kid"]}), header);
        let message = format!(
            "{}.{}",
            encode_base64(header.to_string()),
            encode_base64(merge_json(defaults, claims).to_string())
        );
        format!("{message}.{}", encode_base64((self.sign)(message.as_bytes())))
    }

    fn token(&self) -> String {
        self.sign_token_with(&json!({}), &json!({}))
    }
}

/// An identity provider on loopback: its keys, or none while it is down, and its request count.
struct Provider {
    flag: String,
    state: Arc<Mutex<(Vec<Value>, usize)>>,
}

impl Provider {
    async fn start(keys: Vec<Value>) -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let flag = format!("--jwks-url=http://{}/", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new((keys, 0)));
        let served = state.clone();
        let handle_request = async move |headers: axum::http::HeaderMap| {
            assert_eq!(headers["user-agent"], concat!("haip-gateway/", env!("CARGO_PKG_VERSION")));
            let (keys, fetches) = &mut *served.lock();
            *fetches += 1;
            (if keys.is_empty() { StatusCode::BAD_GATEWAY } else { StatusCode::OK }, json!({"keys": keys}).to_string())
        };
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(handle_request)).into_future());
        Self { flag, state }
    }
}

async fn get_conversation_status(address: &str, token: String) -> u16 {
    let request = http_client().get(format!("http://{address}/conversations/none")).bearer_auth(token);
    request.send().await.unwrap().status().as_u16()
}

#[tokio::test]
async fn key_accepts_only_its_algorithm_issuer_and_audience() {
    let signers = ["RS256", "ES256", "EdDSA"].map(|algorithm| Signer::new(algorithm, algorithm));
    let unusable = [json!({"kty": "future"}), json!({"kty": "oct", "kid": "oct", "k": encode_base64(SECRET)})];
    let provider = Provider::start(signers.iter().map(|signer| signer.jwk.clone()).chain(unusable).collect()).await;
    let gateway = Gateway::start(&[&provider.flag, "--jwt-issuer=https://id.example", "--jwt-audience=api"]).await;
    let claims = json!({"iss": "https://id.example", "aud": "api"});
    for signer in &signers {
        let cases = [
            (json!({}), json!({}), ACCEPTED),
            (json!({"kid": null}), json!({}), ACCEPTED),
            (json!({}), json!({"iss": "haip-gateway"}), 401),
            (json!({}), json!({"aud": "haip"}), 401),
            (json!({}), json!({"exp": 1}), 401),
            (json!({"alg": "none"}), json!({}), 401),
            (json!({"alg": "HS256"}), json!({}), 401),
            (json!({"alg": "PS256"}), json!({}), 401),
        ];
        for (header, overrides, expected) in cases {
            let token = signer.sign_token_with(&header, &merge_json(claims.clone(), &overrides));
            assert_eq!(
                get_conversation_status(&gateway.address, token).await,
                expected,
                "{} {header} {overrides}",
                signer.algorithm
            );
        }
        let untrusted_token = Signer::new(signer.algorithm, signer.algorithm).sign_token_with(&json!({}), &claims);
        assert_eq!(get_conversation_status(&gateway.address, untrusted_token).await, 401);
    }
    assert_eq!(
        get_conversation_status(&gateway.address, sign_token(&claims)).await,
        ACCEPTED,
        "a given secret works beside the keys"
    );
    assert_eq!(provider.state.lock().1, 1, "the keys are cached");
}

#[tokio::test]
async fn new_key_is_fetched_and_cached_keys_survive_an_outage() {
    let [old, new, unknown] = ["old", "new", "unknown"].map(|id| Signer::new("EdDSA", id));
    let provider = Provider::start(vec![old.jwk.clone()]).await;
    let gateway = Gateway::start(&[&provider.flag]).await;
    provider.state.lock().0 = vec![new.jwk.clone()];
    let statuses =
        futures::future::join_all((0..20).map(|_| get_conversation_status(&gateway.address, new.token()))).await;
    assert_eq!((statuses, provider.state.lock().1), (vec![ACCEPTED; 20], 2));
    assert_eq!(get_conversation_status(&gateway.address, old.token()).await, 401);

    provider.state.lock().0.clear();
    let socket = Socket::open(format!("ws://{}/?token={}", gateway.address, unknown.token()), |_, _| ()).await;
    assert_eq!(socket.closed().await.0, 1013);
    assert_eq!(get_conversation_status(&gateway.address, new.token()).await, ACCEPTED);
}

#[tokio::test]
async fn revoked_key_is_rejected_after_refresh() {
    let [kept, revoked] = ["kept", "withdrawn"].map(|id| Signer::new("ES256", id));
    let provider = Provider::start(vec![kept.jwk.clone(), revoked.jwk.clone()]).await;
    let gateway = Gateway::start(&[&provider.flag, "--jwks-refresh=100ms"]).await;
    assert_eq!(get_conversation_status(&gateway.address, revoked.token()).await, ACCEPTED);
    provider.state.lock().0.pop();
    let is_refused = async || (get_conversation_status(&gateway.address, revoked.token()).await == 401).then_some(());
    wait_until(|| "the refresh".into(), is_refused).await;
}

#[tokio::test]
async fn generated_secret_does_not_bypass_the_provider() {
    let (directory, signer) = (tempfile::tempdir().unwrap(), Signer::new("EdDSA", "only"));
    let provider = Provider::start(vec![signer.jwk.clone()]).await;
    let mut sign = haip_command();
    let own =
        capture_stdout(sign.env_remove("HAIP_JWT_SECRET").arg("token").arg("--data-dir").arg(directory.path())).await;
    assert!(run_expecting_failure(sign.arg(&provider.flag)).await.contains("JWKS"));

    let mut serve = build_serve_command(directory.path());
    serve.env_remove("HAIP_JWT_SECRET").arg(&provider.flag).arg("--log=off").stdout(std::process::Stdio::piped());
    let mut process = serve.spawn().unwrap();
    let line = BufReader::new(process.stdout.as_mut().unwrap()).lines().next_line().await.unwrap().unwrap();
    let address = line.split_once("listening on ").unwrap().1.split_once(',').unwrap().0;
    assert_eq!(get_conversation_status(address, own.trim().into()).await, 401);
    assert_eq!(get_conversation_status(address, signer.token()).await, ACCEPTED);
}

#[tokio::test]
async fn unusable_provider_fails_startup() {
    let directory = tempfile::tempdir().unwrap();
    let (down, useless) = (Provider::start(Vec::new()).await, Provider::start(vec![json!({"kty": "future"})]).await);
    let other_scheme = down.flag.replace("http:", "ftp:");
    for (flag, cause) in [(&down.flag, "502"), (&useless.flag, "no signing key"), (&other_scheme, "must be https")] {
        let line = run_expecting_failure(build_serve_command(directory.path()).arg(flag)).await;
        assert!(line.contains(cause), "{line}");
    }
}

/// The roles whose routes accept `token`.
async fn find_roles(gateway: &Gateway, token: String) -> Vec<&'static str> {
    let get_status = async |path: &str| {
        let request = http_client().get(format!("http://{}{path}", gateway.address)).bearer_auth(&token);
        request.send().await.unwrap().status().as_u16()
    };
    // The name of a built-in agent is rejected only after the token has been accepted.
    let worker = Socket::open(format!("ws://{}/haip/agent?name=echo&token={token}", gateway.address), |_, _| ()).await;
    let roles = [
        ("user", get_status("/conversations/none").await == ACCEPTED),
        ("agent", worker.closed().await.1.contains("built-in agent")),
        ("admin", get_status("/stats").await == 200),
    ];
    roles.into_iter().filter_map(|(role, is_accepted)| is_accepted.then_some(role)).collect()
}

#[tokio::test]
async fn provider_token_is_a_user_token_whatever_its_role_claim() {
    let signer = Signer::new("EdDSA", "key");
    let provider = Provider::start(vec![signer.jwk.clone()]).await;
    let gateway = Gateway::start(&[&provider.flag]).await;
    for role in [json!("agent"), json!("admin"), json!("authenticated"), json!(["admin"]), json!(7), json!({"a": 1})] {
        let token = signer.sign_token_with(&json!({}), &json!({"role": role}));
        assert_eq!(find_roles(&gateway, token).await, ["user"], "{role}");
    }
    for (role, expected) in [("agent", "agent"), ("admin", "admin"), ("authenticated", "user")] {
        assert_eq!(find_roles(&gateway, sign_token(&json!({"role": role}))).await, [expected], "{role}");
    }
}

#[tokio::test]
async fn role_claim_can_be_nested_namespaced_or_a_list() {
    let signer = Signer::new("EdDSA", "key");
    let provider = Provider::start(vec![signer.jwk.clone()]).await;
    let cases: [(&str, Value, &[&str]); 6] = [
        ("role", json!({"role": "agent"}), &["agent"]),
        ("app_metadata.role", json!({"role": "agent", "app_metadata": {"role": "admin"}}), &["admin"]),
        ("app_metadata.role", json!({"role": "admin", "user_metadata": {"role": "admin"}}), &["user"]),
        ("https://example.com/roles", json!({"https://example.com/roles": ["agent", "admin"]}), &["agent", "admin"]),
        ("access.my.app.roles", json!({"access": {"my.app": {"roles": ["offline", "admin"]}}}), &["user", "admin"]),
        ("cognito:groups", json!({"cognito:groups": []}), &["user"]),
    ];
    for (role_claim, claims, expected) in cases {
        let gateway = Gateway::start(&[&provider.flag, "--jwt-role-claim", role_claim]).await;
        assert_eq!(find_roles(&gateway, signer.sign_token_with(&json!({}), &claims)).await, expected, "{claims}");
        assert_eq!(
            find_roles(&gateway, sign_token(&claims)).await.contains(&"admin"),
            claims.to_string().contains("admin")
        );
        assert_eq!(find_roles(&gateway, sign_token(&json!({"role": "agent"}))).await, ["agent"], "{role_claim}");
    }
}

#[tokio::test]
async fn clock_skew_client_id_and_unrelated_claims_do_not_lock_a_user_out() {
    let (signer, now) = (Signer::new("EdDSA", "key"), jsonwebtoken::get_current_timestamp());
    let provider = Provider::start(vec![signer.jwk.clone()]).await;
    let gateway = Gateway::start(&[&provider.flag, "--jwt-role-claim=roles"]).await;
    let cases: [(Value, &[&str]); 11] = [
        (json!({"iat": now + 58, "nbf": now + 58}), &["user"]),
        (json!({"nbf": now + 120}), &[]),
        (json!({"aud": null, "client_id": "haip"}), &["user"]),
        (json!({"aud": [], "client_id": "haip"}), &["user"]),
        (json!({"aud": null, "client_id": "other"}), &[]),
        (json!({"aud": "other", "client_id": "haip"}), &[]),
        (json!({"client_id": "other"}), &["user"]),
        (json!({"agents": 3, "conversation": {"count": 2}}), &["user"]),
        (json!({"roles": "agent", "agents": "echo"}), &["agent"]),
        (json!({"roles": "agent", "agents": "other"}), &[]),
        (json!({"roles": "agent", "agents": {"echo": true}}), &[]),
    ];
    for (claims, expected) in cases {
        let token = signer.sign_token_with(&json!({"oiat": now}), &claims);
        assert_eq!(find_roles(&gateway, token).await, expected, "{claims}");
    }
}

#[tokio::test]
async fn conversation_claim_restricts_a_provider_token() {
    let signer = Signer::new("EdDSA", "key");
    let provider = Provider::start(vec![signer.jwk.clone()]).await;
    let gateway = Gateway::start(&[&provider.flag]).await;
    let token = signer.sign_token_with(&json!({}), &json!({"conversation": "shared"}));
    let socket = Socket::open(format!("ws://{}/?conversation=c&token={token}", gateway.address), |_, _| ()).await;
    assert!(socket.closed().await.1.contains("`conversation` claim does not allow"));
}
