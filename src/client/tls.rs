//! The TLS configuration of sockets and HTTP requests.

use super::Error;
use crate::user_agent::USER_AGENT;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use rustls::{ClientConfig, RootCertStore};
use std::fmt;
use std::path::Path;
use std::sync::{Arc, LazyLock};
use tokio_tungstenite::Connector;

static SYSTEM_CONFIG: LazyLock<Arc<ClientConfig>> = LazyLock::new(|| build_config(load_system_roots()));

/// The trusted root certificates. The default is the system's, which are loaded on first use.
#[derive(Clone, Debug, Default)]
pub struct TlsConfig(Option<Arc<ClientConfig>>);

impl TlsConfig {
    /// Trusts the certificates in the PEM file at `path`, in addition to the system's.
    pub fn with_ca_file(path: &Path) -> Result<Self, Error> {
        let invalid =
            |cause: &dyn fmt::Display| Error::Options(format!("cannot use the CA file {}: {cause}", path.display()));
        let certificates = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let mut roots = load_system_roots();
        match roots.add_parsable_certificates(certificates.map_err(|error| invalid(&error))?) {
            (0, _) => Err(invalid(&"it contains no PEM certificate")),
            _ => Ok(Self(Some(build_config(roots)))),
        }
    }

    pub(crate) fn websocket_connector(&self, is_secure: bool) -> Connector {
        if is_secure { Connector::Rustls(self.client_config()) } else { Connector::Plain }
    }

    /// Like a socket, the client uses no proxy.
    pub(crate) fn http_client_builder(&self, is_secure: bool) -> reqwest::ClientBuilder {
        let config = if is_secure { self.client_config() } else { build_config(RootCertStore::empty()) };
        reqwest::Client::builder()
            .tls_backend_preconfigured(Arc::unwrap_or_clone(config))
            .no_proxy()
            .user_agent(USER_AGENT)
    }

    fn client_config(&self) -> Arc<ClientConfig> {
        self.0.clone().unwrap_or_else(|| SYSTEM_CONFIG.clone())
    }
}

fn load_system_roots() -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots
}

fn build_config(roots: RootCertStore) -> Arc<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
    let builder = builder.with_safe_default_protocol_versions().expect("the provider has the default versions");
    Arc::new(builder.with_root_certificates(roots).with_no_client_auth())
}
