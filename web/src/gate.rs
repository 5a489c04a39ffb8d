//! The limits on connections and on the rate of requests, for each address and in all.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

const CONNECTIONS: usize = 768;
const CONNECTIONS_PER_ADDRESS: usize = 256;
pub const REQUESTS_PER_SECOND: u32 = 500;
const SECOND: Duration = Duration::from_secs(1);

/// When an address's present second began, and its requests since. Each of its connections holds this.
type RequestCount = Arc<Mutex<(Instant, u32)>>;

#[derive(Default)]
pub struct AddressGate(HashMap<IpAddr, RequestCount>);

pub struct AdmittedConnection {
    pub peer: SocketAddr,
    count: RequestCount,
}

fn connections(count: &RequestCount) -> usize {
    Arc::strong_count(count) - 1
}

impl AddressGate {
    pub fn admit(&mut self, peer: SocketAddr) -> Option<AdmittedConnection> {
        let is_recent = |count: &RequestCount| count.lock().is_ok_and(|it| it.0.elapsed() < SECOND);
        self.0.retain(|_, count| connections(count) > 0 || is_recent(count));
        if self.0.values().map(connections).sum::<usize>() >= CONNECTIONS {
            return None;
        }
        let count =
            self.0.entry(peer.ip()).or_insert_with(|| Arc::new(Mutex::new((Instant::now(), 0))));
        (connections(count) < CONNECTIONS_PER_ADDRESS)
            .then(|| AdmittedConnection { peer, count: count.clone() })
    }
}

impl AdmittedConnection {
    /// Counts a request, and says whether its address is within the rate.
    pub fn may_ask(&self, now: Instant) -> bool {
        let mut count = self.count.lock().unwrap_or_else(PoisonError::into_inner);
        if now.duration_since(count.0) >= SECOND {
            *count = (now, 0);
        }
        count.1 = count.1.saturating_add(1);
        count.1 <= REQUESTS_PER_SECOND
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peer(host: u8) -> SocketAddr {
        ([127, 0, 0, host], 1).into()
    }

    #[test]
    fn one_address_cannot_take_every_connection() {
        let mut gate = AddressGate::default();
        let mut open = Vec::from_iter(std::iter::from_fn(|| gate.admit(peer(1))));
        assert_eq!(open.len(), CONNECTIONS_PER_ADDRESS);
        open.extend(
            (2..9).flat_map(|host| Vec::from_iter(std::iter::from_fn(|| gate.admit(peer(host))))),
        );
        assert_eq!(open.len(), CONNECTIONS);
        open.pop();
        assert!(gate.admit(peer(9)).is_some());
    }

    #[test]
    fn the_rate_is_for_an_address_and_a_second() {
        let mut gate = AddressGate::default();
        let [first, second, other] = [1, 1, 2].map(|host| gate.admit(peer(host)).unwrap());
        let now = Instant::now() + SECOND;
        assert_eq!((0..1000).filter(|_| first.may_ask(now)).count(), REQUESTS_PER_SECOND as usize);
        assert!(!second.may_ask(now) && other.may_ask(now) && second.may_ask(now + SECOND));
    }
}
