//! The Redis store's configuration.

/// Where Redis is, and how to use it. It has no `Debug`, since it holds passwords.
#[derive(Clone, Default)]
pub struct RedisOptions {
    /// `redis://[[USER]:PASSWORD@]HOST[:PORT][/DB]`, or `rediss://` for TLS: the server, or any of a Cluster's, or
    /// the sentinels. The first URL's scheme, credentials and database are used for every primary.
    pub urls: Vec<String>,
    /// The name under which the sentinels at `urls` monitor the primary.
    pub sentinel: Option<String>,
    /// The sentinels' own password.
    pub sentinel_password: Option<String>,
    /// How many replicas must have a write before it is acknowledged. `None` means one while a primary has any.
    pub replicas: Option<usize>,
    /// The CA certificates to trust instead of the system's, as PEM.
    pub ca_certificates: Option<Vec<u8>>,
    /// A client certificate and its key, as PEM.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
    /// The name to verify in every server's certificate, instead of the host or IP address that is connected to.
    pub tls_name: Option<String>,
}
