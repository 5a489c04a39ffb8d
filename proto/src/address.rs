//! Where a controller listens. A controller uses three consecutive ports: for agents, for Raft, and
//! for metrics.

use std::fmt;
use std::str::FromStr;

use crate::raft::Member;

/// A controller's name, host and first port, written as `NAME=HOST:PORT`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub name: String,
    pub host: String,
    pub port: u16,
}

impl Address {
    /// The default differs from Slurm's port, so that both can run on one host.
    pub const DEFAULT_PORT: u16 = 6827;
    /// How many ports a controller uses.
    pub const PORTS: u16 = 3;

    pub fn of_member(member: &Member) -> Option<Self> {
        let (host, port) = member.address.rsplit_once(':')?;
        let port = port.parse::<u16>().ok()?.checked_sub(1)?;
        Some(Self { name: member.name.clone(), host: host.to_owned(), port })
    }

    pub fn member(&self, id: u64) -> Member {
        Member { id, name: self.name.clone(), address: self.for_log() }
    }

    pub fn for_agents(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    pub fn for_log(&self) -> String {
        format!("{}:{}", self.host, self.port + 1)
    }

    pub fn metrics_port(&self) -> u16 {
        self.port + 2
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.name, self.for_agents())
    }
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text
            .split_once('=')
            .and_then(|(name, address)| Some((name, address.rsplit_once(':')?)));
        let (name, (host, port)) = parts
            .filter(|(name, (host, _))| !name.is_empty() && is_host(host))
            .ok_or("expected NAME=HOST:PORT")?;
        let port = port
            .parse()
            .ok()
            .filter(|port| (1..=u16::MAX - Self::PORTS + 1).contains(port))
            .ok_or("the port must be from 1 to 65533")?;
        Ok(Self { name: name.to_owned(), host: host.to_owned(), port })
    }
}

/// Whether the text is a host name or an IP address. An IPv6 address needs brackets.
fn is_host(text: &str) -> bool {
    match text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(inner) => inner.parse::<std::net::Ipv6Addr>().is_ok(),
        None => {
            (1..=253).contains(&text.len())
                && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn addresses_round_trip_and_bad_ones_are_refused() {
        for text in ["ctl1=10.0.0.1:6817", "b=[::1]:1", "c=host.example:65533"] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
        }
        assert_eq!("a=h:7".parse::<Address>().unwrap().for_log(), "h:8");
        for text in ["", "h:7", "=h:7", "a=:7", "a=h", "a=h:0", "a=h:65534", "a=h:x"] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_text_is_refused_or_reads_back(text in "[aé=:]{0,3}=?[h=:\\[\\]]{0,4}:(6553[3-6]|[0-9+-]{0,3})") {
            if let Ok(address) = text.parse::<Address>() {
                prop_assert_ne!(address.for_log(), address.for_agents());
                prop_assert_eq!(Address::of_member(&address.member(1)), Some(address.clone()));
                prop_assert_eq!(address.to_string().parse(), Ok(address));
            }
        }
    }
}
