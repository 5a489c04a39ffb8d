//! A licence of the cluster, with how much of it is taken.

use muster_proto::v1::{Answer, Counted};

pub struct DisplayedLicense<'a> {
    pub all: &'a Counted,
    pub used: u64,
    /// What the reservations that have begun hold.
    pub reserved: u64,
}

impl<'a> DisplayedLicense<'a> {
    pub fn all(answer: &'a Answer) -> impl Iterator<Item = Self> {
        answer.config.iter().flat_map(|config| &config.licenses).map(|all| {
            let sum = |list: &[Counted]| {
                list.iter().filter(|it| it.name == all.name).map(|it| it.count).sum::<u64>()
            };
            let begun = answer.reservations.iter().filter(|it| it.start_ms <= answer.now_ms);
            Self {
                all,
                used: sum(&answer.licenses_used),
                reserved: begun.map(|it| sum(&it.licenses)).sum(),
            }
        })
    }
}
