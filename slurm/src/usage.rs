//! Amounts of resources over a period, as `sreport` counts them.

use std::collections::BTreeMap;

use crate::units::Time;

pub const CPU: &str = "cpu";
/// In mebibytes.
pub const MEMORY: &str = "mem";
pub const NODE: &str = "node";
/// In millionths.
pub const BILLING: &str = "billing";
pub const GPU: &str = "gres/gpu";

/// Amounts by the name of the resource: those above, `gres/NAME[:TYPE]` and `license/NAME`.
pub type Amounts = BTreeMap<String, u64>;

/// The period from `since` up to `until`. Times count in whole seconds, as `sacct` shows them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Period {
    pub since: Time,
    pub until: Time,
}

pub fn add(total: &mut Amounts, amounts: &Amounts, times: u64) {
    for (name, amount) in amounts {
        let sum = total.entry(name.clone()).or_default();
        *sum = sum.saturating_add(amount.saturating_mul(times));
    }
}
