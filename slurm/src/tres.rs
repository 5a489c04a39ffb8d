//! Amounts of trackable resources, by the names that limits and billing weights give them.

use std::collections::BTreeMap;

use muster_proto::v1::Allocation;
use serde::{Deserialize, Serialize};

pub const MILLION: u128 = 1_000_000;
pub const BILLION: u128 = 1_000_000_000;
pub const MINUTE_MS: u128 = 60_000;
/// One unit for one second, as meters count it: in millionths, times milliseconds.
pub const METERED_SECOND: u128 = MILLION * 1000;

/// Writes millionths as a decimal number without trailing zeros.
pub fn decimal_of_millionths(millionths: i128) -> String {
    let (sign, size) = (if millionths < 0 { "-" } else { "" }, millionths.unsigned_abs());
    let text = format!("{sign}{}.{:06}", size / MILLION, size % MILLION);
    text.trim_end_matches('0').trim_end_matches('.').into()
}

/// The TRES that every `Tres` has. The empty name counts jobs, so that job counts and wall time are
/// metered like any TRES.
const FIXED: [&str; 5] = ["", "cpu", "mem", "node", "billing"];

/// An amount of each trackable resource (TRES). The amounts are wide enough to be multiplied by a
/// time and a factor.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tres {
    fixed: [u128; FIXED.len()],
    /// GRES and licences. No stored amount is 0.
    named: BTreeMap<String, u128>,
}

impl Tres {
    pub fn of_job(cpus: u64, memory_mib: u64, nodes: u64) -> Self {
        Self { fixed: [1, cpus, memory_mib, nodes, 0].map(u128::from), named: BTreeMap::new() }
    }

    /// The TRES of an allocation. Billing is rounded down to a whole number, as Slurm shows it.
    pub fn of_allocation(Allocation { shares, charge, .. }: &Allocation) -> Self {
        let cpus = shares.iter().map(|share| share.cpus.len() as u64).sum();
        let mut tres =
            Self::of_job(cpus, shares.iter().map(|it| it.memory_mib).sum(), shares.len() as u64);
        if let Some(charge) = charge {
            tres.set("billing", u128::from(charge.billing_millionths) / MILLION);
            charge.named.iter().for_each(|(name, count)| tres.set(name, (*count).into()));
        }
        tres
    }

    pub fn get(&self, name: &str) -> u128 {
        match FIXED.iter().position(|fixed| *fixed == name) {
            Some(index) => self.fixed[index],
            None => self.named.get(name).copied().unwrap_or(0),
        }
    }

    pub fn set(&mut self, name: &str, amount: u128) {
        match FIXED.iter().position(|fixed| *fixed == name) {
            Some(index) => self.fixed[index] = amount,
            None if amount == 0 => drop(self.named.remove(name)),
            None => drop(self.named.insert(name.to_owned(), amount)),
        }
    }

    pub fn named(&self) -> impl Iterator<Item = (&str, u128)> {
        self.named.iter().map(|(name, amount)| (&**name, *amount))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, u128)> {
        FIXED.into_iter().zip(self.fixed).chain(self.named())
    }

    /// Adds some of a GRES. One with a model counts both with and without the model in its name.
    pub fn add_gres(&mut self, name: &str, model: &str, more: u64) {
        if more > 0 {
            let typed =
                (!model.is_empty()).then(|| format!("gres/{name}:{}", model.to_ascii_lowercase()));
            for name in typed.into_iter().chain([format!("gres/{name}")]) {
                self.set(&name, self.get(&name) + u128::from(more));
            }
        }
    }

    pub fn is_nothing(&self) -> bool {
        self.fixed == [0; FIXED.len()] && self.named.is_empty()
    }

    pub fn add(&mut self, other: &Self) {
        self.combine(other, u128::saturating_add);
    }

    pub fn subtract(&mut self, other: &Self) {
        self.combine(other, u128::saturating_sub);
    }

    /// Takes the greater of each amount.
    pub fn raise(&mut self, other: &Self) {
        self.combine(other, u128::max);
    }

    /// Multiplies each amount by `times / over`.
    pub fn scaled(&self, times: u128, over: u128) -> Self {
        // Dividing such wide integers is slow.
        let scale = |amount: u128| match (amount, over) {
            (0, _) | (_, 1) => amount.saturating_mul(times),
            _ => (amount / over).saturating_mul(times).saturating_add(amount % over * times / over),
        };
        let named = self.named.iter().map(|(name, amount)| (name.clone(), scale(*amount)));
        Self {
            fixed: self.fixed.map(scale),
            named: named.filter(|(_, amount)| *amount > 0).collect(),
        }
    }

    fn combine(&mut self, other: &Self, with: impl Fn(u128, u128) -> u128) {
        self.fixed = std::array::from_fn(|index| with(self.fixed[index], other.fixed[index]));
        other.named().for_each(|(name, amount)| self.set(name, with(self.get(name), amount)));
    }
}
