//! Detecting loopback URLs.

use url::{Host, Url};

/// Whether the host of `url` is a loopback address, so that no network can read or change a request.
pub(crate) fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    }
}
