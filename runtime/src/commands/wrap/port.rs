//! A port that stays free for an engine, which may load for minutes before it listens.

use std::{
    io,
    net::{Ipv4Addr, TcpListener},
    ops::Range,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
};

use rand::seq::SliceRandom;

/// Below those that the kernel gives to connections and to listeners on port 0, and below torch's 29500. Holding the
/// port itself would not do: an engine that binds without `SO_REUSEADDR` could not take it over.
const PORTS: Range<u16> = 24_000..29_000;

pub struct Port {
    pub number: u16,
    /// A name in the abstract namespace, which keeps every other `wrap` on this network away until it is dropped.
    _lock: UnixDatagram,
}

impl Port {
    pub fn reserve() -> io::Result<Self> {
        let mut numbers: Vec<_> = PORTS.collect();
        numbers.shuffle(&mut rand::rng());
        Self::first_free(numbers)
    }

    fn first_free(numbers: impl IntoIterator<Item = u16>) -> io::Result<Self> {
        for number in numbers {
            match Self::take(number) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                result => return result,
            }
        }
        Err(io::Error::other(format!("no port from {} to {} is free", PORTS.start, PORTS.end - 1)))
    }

    fn take(number: u16) -> io::Result<Self> {
        let lock = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!("lastword-port-{number}"))?)?;
        TcpListener::bind((Ipv4Addr::LOCALHOST, number))?;
        Ok(Self { number, _lock: lock })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_that_is_reserved_or_has_a_listener_is_passed_over() {
        let reserved = Port::reserve().unwrap();
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let taken = [reserved.number, listener.local_addr().unwrap().port()];
        assert!(Port::first_free(taken).is_err());
        assert!(!taken.contains(&Port::first_free(taken.into_iter().chain(PORTS)).unwrap().number));
    }
}
