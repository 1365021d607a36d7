//! Which server is the primary for each bucket: the only one, the one that Sentinel names, or a shard of a Cluster.

use super::error::convert_error;
use super::keys::Bucket;
use super::options::RedisOptions;
use crate::store::error::StoreError;
use redis::aio::MultiplexedConnection;
use redis::io::AsyncDNSResolver;
use redis::io::tcp::TcpSettings;
use redis::{AsyncConnectionConfig, Client, ClientTlsConfig, ConnectionAddr, ConnectionInfo, InfoDict};
use redis::{
    IntoConnectionInfo, ProtocolVersion, RedisConnectionInfo, RedisFuture, RedisResult, TlsCertificates, Value, cmd,
};
use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A server that takes longer to respond has failed.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Address(String, u16);

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.0, self.1)
    }
}

/// The credentials and TLS settings for a kind of server.
#[derive(Clone)]
pub(super) struct Connector {
    info: ConnectionInfo,
    tls_name: Option<String>,
}

/// Resolves every name to this address. The library verifies the host name that it is asked to connect to.
impl AsyncDNSResolver for Address {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        _: &'b str,
        _: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(async move { Ok(Box::new(tokio::net::lookup_host((self.0.as_str(), self.1)).await?) as Box<_>) })
    }
}

impl Connector {
    pub async fn connect(
        &self,
        target: &Address,
        config: AsyncConnectionConfig,
    ) -> Result<MultiplexedConnection, StoreError> {
        let mut address = self.info.addr().clone();
        if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } = &mut address {
            (*host, *port) = (self.tls_name.as_ref().unwrap_or(&target.0).clone(), target.1);
        }
        let config = config
            .set_dns_resolver(target.clone())
            .set_connection_timeout(Some(CONNECT_TIMEOUT))
            .set_response_timeout(Some(RESPONSE_TIMEOUT));
        let client =
            Client::open(self.info.clone().set_addr(address)).map_err(|error| convert_error(target, &error))?;
        client
            .get_multiplexed_async_connection_with_config(&config)
            .await
            .map_err(|error| convert_error(target, &error))
    }
}

pub(super) struct Topology {
    /// For primaries.
    pub connector: Connector,
    /// The name that Sentinel knows the primary by, and how to reach a sentinel.
    sentinel: Option<(String, Connector)>,
    /// The servers to query for the topology: the configured ones, then the Cluster members that they reported.
    seed_nodes: Vec<Address>,
    configured_count: usize,
    seed: Option<(Address, MultiplexedConnection)>,
}

impl Topology {
    pub fn new(options: &RedisOptions) -> Result<Self, StoreError> {
        let (seed_nodes, infos): (Vec<_>, Vec<_>) =
            options.urls.iter().map(|url| parse_url(url)).collect::<Result<_, _>>()?;
        let first =
            infos.into_iter().next().ok_or_else(|| StoreError::InvalidConfig("no Redis URL is given".into()))?;
        if options.tls_name.is_some() && !matches!(first.addr(), ConnectionAddr::TcpTls { .. }) {
            return Err(StoreError::InvalidConfig("--store-tls-name needs a rediss:// URL".into()));
        }
        let build_connector = |info| Connector { info, tls_name: options.tls_name.clone() };
        let settings = first.redis_settings().clone().set_protocol(ProtocolVersion::RESP3);
        let info = with_certificates(first, options)?.set_tcp_settings(TcpSettings::default().set_nodelay(true));
        let sentinel = options.sentinel.clone().map(|name| {
            let password = options.sentinel_password.iter();
            let settings = password.fold(RedisConnectionInfo::default(), RedisConnectionInfo::set_password);
            (name, build_connector(info.clone().set_redis_settings(settings)))
        });
        Ok(Self {
            connector: build_connector(info.set_redis_settings(settings)),
            sentinel,
            configured_count: seed_nodes.len(),
            seed_nodes,
            seed: None,
        })
    }

    /// Returns the primary of each bucket, in bucket order, from the first seed node that responds.
    pub async fn find_primaries(&mut self) -> Result<Vec<Address>, StoreError> {
        let mut result = Err(StoreError::Unavailable("no server was queried".into()));
        let known = self.seed.take().map(|(address, connection)| (address, Some(connection)));
        for (address, connection) in
            known.into_iter().chain(self.seed_nodes.clone().into_iter().map(|target| (target, None)))
        {
            result = self.query_topology(address, connection).await;
            // Only an unreachable server is skipped: any other error is one of configuration.
            if !matches!(result, Err(StoreError::Unavailable(_))) {
                break;
            }
        }
        result
    }

    async fn query_topology(
        &mut self,
        address: Address,
        known: Option<MultiplexedConnection>,
    ) -> Result<Vec<Address>, StoreError> {
        let connector = self.sentinel.as_ref().map_or(&self.connector, |(_, connector)| connector);
        let mut seed = match known {
            Some(connection) => connection,
            None => connector.connect(&address, AsyncConnectionConfig::new()).await?,
        };
        let failed = |error| convert_error(&address, &error);
        let unusable = |cause: &str| StoreError::InvalidConfig(format!("Redis at {address} {cause}"));
        let info: InfoDict = cmd("INFO").arg("server").query_async(&mut seed).await.map_err(failed)?;
        let mode: Option<String> = info.get("redis_mode").or_else(|| info.get("server_mode"));
        let primaries = match (mode.as_deref(), &self.sentinel) {
            (Some("sentinel"), Some((name, _))) => {
                let mut query = cmd("SENTINEL");
                query.arg("GET-MASTER-ADDR-BY-NAME").arg(name);
                let found: Option<(String, u16)> = query.query_async(&mut seed).await.map_err(failed)?;
                let unknown =
                    || StoreError::Unavailable(format!("the sentinel at {address} monitors no primary named {name:?}"));
                let (host, port) = found.ok_or_else(unknown)?;
                Bucket::all().map(|_| Address(host.clone(), port)).collect()
            }
            (Some("sentinel"), None) => return Err(unusable("is a sentinel; name its primary with --store-sentinel")),
            (_, Some(_)) => return Err(unusable("is not a sentinel")),
            (Some("cluster"), None) => {
                let ranges = query_slot_ranges(&mut seed, &address).await.map_err(failed)?;
                self.seed_nodes.truncate(self.configured_count);
                for server in ranges.iter().flat_map(|(_, servers)| servers) {
                    if !self.seed_nodes.contains(server) {
                        self.seed_nodes.push(server.clone());
                    }
                }
                let primary = |bucket: Bucket| {
                    let slot = bucket.slot();
                    ranges.iter().find(|(slots, _)| slots.contains(&slot))?.1.first().cloned()
                };
                let primaries = Bucket::all().map(primary).collect::<Option<_>>();
                let unserved =
                    || StoreError::Unavailable(format!("Redis at {address} is in a Cluster with unserved slots"));
                primaries.ok_or_else(unserved)?
            }
            // Nodes that each picked a different one would not see each other.
            _ if self.configured_count > 1 => {
                return Err(unusable("is one of several URLs, but not in a Cluster or a sentinel"));
            }
            _ => Bucket::all().map(|_| address.clone()).collect(),
        };
        self.seed = Some((address, seed));
        Ok(primaries)
    }
}

/// Slots, and their servers with the primary first.
type SlotRange = (std::ops::RangeInclusive<u16>, Vec<Address>);

async fn query_slot_ranges(seed: &mut MultiplexedConnection, address: &Address) -> RedisResult<Vec<SlotRange>> {
    fn parse_first_two<A: redis::FromRedisValue>(values: &[Value]) -> RedisResult<(A, u16)> {
        Ok(redis::from_redis_value(Value::Array(values.iter().take(2).cloned().collect()))?)
    }
    let server = |value: &Value| {
        let (host, port): (Option<String>, _) = parse_first_two(value.as_sequence().unwrap_or_default())?;
        // An empty host means that of the queried server.
        Ok(Address(host.filter(|host| !host.is_empty()).unwrap_or_else(|| address.0.clone()), port))
    };
    let range = |range: &Vec<Value>| {
        let (first, last) = parse_first_two(range)?;
        Ok((first..=last, range.iter().skip(2).map(server).collect::<RedisResult<_>>()?))
    };
    cmd("CLUSTER").arg("SLOTS").query_async::<Vec<Vec<Value>>>(seed).await?.iter().map(range).collect()
}

/// The error never quotes the URL, which may hold a password.
fn parse_url(url: &str) -> Result<(Address, ConnectionInfo), StoreError> {
    let expected = || {
        let form = "redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], or rediss:// for TLS";
        StoreError::InvalidConfig(format!(
            "the store's URL must be {form}, with punctuation in a password percent-encoded"
        ))
    };
    let info = url.into_connection_info().map_err(|_| expected())?;
    match info.addr().clone() {
        ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => Ok((Address(host, port), info)),
        _ => Err(expected()),
    }
}

fn with_certificates(info: ConnectionInfo, options: &RedisOptions) -> Result<ConnectionInfo, StoreError> {
    if options.ca_certificates.is_none() && options.identity.is_none() {
        return Ok(info);
    }
    let client_tls =
        options.identity.clone().map(|(client_cert, client_key)| ClientTlsConfig { client_cert, client_key });
    let client =
        Client::build_with_tls(info, TlsCertificates { client_tls, root_cert: options.ca_certificates.clone() })
            .map_err(|error| StoreError::InvalidConfig(format!("the store's certificates cannot be used: {error}")))?;
    Ok(client.get_connection_info().clone())
}
