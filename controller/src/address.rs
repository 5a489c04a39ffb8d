//! Where a controller listens: agents reach it on one port, and the log's traffic has the next to itself.

use std::fmt;
use std::str::FromStr;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub name: String,
    pub host: String,
    pub port: u16,
}

impl Address {
    pub fn for_agents(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    pub fn for_log(&self) -> String {
        format!("{}:{}", self.host, self.port + 1)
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
            .filter(|(name, (host, _))| !name.is_empty() && !host.is_empty())
            .ok_or("expected NAME=HOST:PORT")?;
        let port = port
            .parse()
            .ok()
            .filter(|port| (1..u16::MAX).contains(port))
            .ok_or("the port must be from 1 to 65534")?;
        Ok(Self { name: name.to_owned(), host: host.to_owned(), port })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn addresses_round_trip_and_bad_ones_are_refused() {
        for text in ["ctl1=10.0.0.1:6817", "b=[::1]:1", "c=host.example:65534"] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
        }
        assert_eq!("a=h:7".parse::<Address>().unwrap().for_log(), "h:8");
        for text in ["", "h:7", "=h:7", "a=:7", "a=h", "a=h:0", "a=h:65535", "a=h:x"] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_text_is_refused_or_reads_back(text in "[aé=:]{0,3}=?[h=:\\[\\]]{0,4}:(6553[3-6]|[0-9+-]{0,3})") {
            if let Ok(address) = text.parse::<Address>() {
                prop_assert_ne!(address.for_log(), address.for_agents());
                prop_assert_eq!(address.to_string().parse(), Ok(address));
            }
        }
    }
}
