//! Opens a TCP connection to whichever of a host's addresses answers first, in the manner of RFC 8305.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::net::{TcpStream, lookup_host};

/// How long an address is tried alone. One that drops packets would otherwise use up the caller's patience.
const HEAD_START: Duration = Duration::from_millis(250);

pub(super) async fn connect(host: &str, port: u16) -> io::Result<TcpStream> {
    let addresses = lookup_host((host, port)).await?.collect();
    race(alternate_families(addresses)).await
}

/// Often a whole family is unreachable, so the other must not wait behind all of its addresses.
fn alternate_families(addresses: Vec<SocketAddr>) -> Vec<SocketAddr> {
    let prefers_ipv6 = addresses.first().is_some_and(SocketAddr::is_ipv6);
    let (preferred, others): (Vec<_>, Vec<_>) =
        addresses.into_iter().partition(|address| address.is_ipv6() == prefers_ipv6);
    let mut others = others.into_iter();
    let mut ordered = Vec::new();
    for address in preferred {
        ordered.push(address);
        ordered.extend(others.next());
    }
    ordered.extend(others);
    ordered
}

/// Starts each attempt when the one before has failed or has had its head start. A slow one may still win.
async fn race(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let mut untried = addresses.into_iter();
    let mut attempts = FuturesUnordered::new();
    let mut failure = io::Error::new(ErrorKind::NotFound, "the name has no address");
    loop {
        attempts.extend(untried.next().map(TcpStream::connect));
        tokio::select! {
            outcome = attempts.next() => match outcome {
                Some(Ok(stream)) => return Ok(stream),
                // A refusal shows that the host is there, which says more than another address's lack of a route.
                Some(Err(_)) if failure.kind() == ErrorKind::ConnectionRefused => {}
                Some(Err(error)) => failure = error,
                None => return Err(failure),
            },
            () = tokio::time::sleep(HEAD_START), if untried.len() > 0 => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn addresses(texts: &[&str]) -> Vec<SocketAddr> {
        texts.iter().map(|text| text.parse().unwrap()).collect()
    }

    #[test]
    fn the_families_take_turns_and_the_resolvers_choice_stays_first() {
        let resolved = addresses(&["[::1]:1", "[::1]:2", "127.0.0.1:3", "127.0.0.1:4", "127.0.0.1:5"]);
        let expected = addresses(&["[::1]:1", "127.0.0.1:3", "[::1]:2", "127.0.0.1:4", "127.0.0.1:5"]);
        assert_eq!(alternate_families(resolved), expected);
    }

    #[tokio::test]
    async fn a_refusal_is_reported_whichever_address_gave_it() {
        // The socket is bound, so that nothing else can listen there.
        let closed = tokio::net::TcpSocket::new_v4().unwrap();
        closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let refusing = closed.local_addr().unwrap();
        // The kernel rejects a link-local address without an interface before it sends anything.
        let unusable = "[fe80::1]:1".parse().unwrap();
        for order in [vec![refusing, unusable], vec![unusable, refusing]] {
            assert_eq!(race(order).await.unwrap_err().kind(), ErrorKind::ConnectionRefused);
        }
    }
}
