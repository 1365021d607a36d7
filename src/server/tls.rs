//! TLS from a pair of PEM files, which are read again when they are renewed.

use parking_lot::RwLock;
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use tokio_rustls::TlsAcceptor;

/// The files are polled, not watched, since renewals swap symbolic links and whole directories.
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);

/// A certificate and its key. New connections use the last valid pair that the files contained.
pub struct Tls {
    cert: PathBuf,
    key: PathBuf,
    current: RwLock<(PemFiles, TlsAcceptor)>,
}

#[derive(PartialEq)]
struct PemFiles {
    chain: Vec<u8>,
    key: Vec<u8>,
}

/// Why a certificate or its key cannot be used.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("cannot use {} for TLS: {reason}", path.display())]
pub struct TlsError {
    path: PathBuf,
    reason: String,
}

impl Tls {
    /// Reads a PEM certificate chain, with the server's own first, and its PEM private key.
    pub fn from_files(cert: &Path, key: &Path) -> Result<Self, TlsError> {
        let pems = PemFiles::read(cert, key)?;
        let acceptor = pems.build_acceptor(cert, key)?;
        Ok(Self { cert: cert.into(), key: key.into(), current: RwLock::new((pems, acceptor)) })
    }

    pub(super) fn acceptor(&self) -> TlsAcceptor {
        self.current.read().1.clone()
    }

    pub(super) async fn reload_periodically(self: Arc<Self>) {
        let mut last_error = None;
        loop {
            tokio::time::sleep(RELOAD_INTERVAL).await;
            let tls = self.clone();
            let Ok(failure) = tokio::task::spawn_blocking(move || tls.reload().err()).await else { return };
            if let Some(error) = failure.as_ref().filter(|_| failure != last_error) {
                tracing::warn!(%error, "reloading the TLS certificate failed; the previous one stays in use");
            }
            last_error = failure;
        }
    }

    fn reload(&self) -> Result<(), TlsError> {
        let pems = PemFiles::read(&self.cert, &self.key)?;
        if pems != self.current.read().0 {
            let acceptor = pems.build_acceptor(&self.cert, &self.key)?;
            *self.current.write() = (pems, acceptor);
            tracing::info!("a renewed TLS certificate is in use");
        }
        Ok(())
    }
}

impl PemFiles {
    fn read(cert: &Path, key: &Path) -> Result<Self, TlsError> {
        let read = |path| std::fs::read(path).map_err(|error| create_error(path, error));
        Ok(Self { chain: read(cert)?, key: read(key)? })
    }

    /// The PEM reader's own errors are left out, since they can quote the key.
    fn build_acceptor(&self, cert: &Path, key: &Path) -> Result<TlsAcceptor, TlsError> {
        let chain = CertificateDer::pem_slice_iter(&self.chain).collect::<Result<Vec<_>, _>>().ok();
        let chain =
            chain.filter(|chain| !chain.is_empty()).ok_or_else(|| create_error(cert, "it has no PEM certificate"))?;
        let private_key = PrivateKeyDer::from_pem_slice(&self.key)
            .map_err(|_| create_error(key, "it has no unencrypted PEM private key"))?;
        let config = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, private_key));
        let mut config = config.map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => create_error(key, format!("it is not the key of {}", cert.display())),
            rustls::Error::InvalidCertificate(_) => create_error(cert, error),
            _ => create_error(key, error),
        })?;
        config.alpn_protocols = vec![b"http/1.1".into()];
        Ok(Arc::new(config).into())
    }
}

fn create_error(path: &Path, reason: impl Display) -> TlsError {
    TlsError { path: path.into(), reason: reason.to_string() }
}
