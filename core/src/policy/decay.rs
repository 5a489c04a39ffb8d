//! Powers of a half in integer arithmetic, for `PriorityDecayHalfLife` and for classic fair share.

use std::time::Duration;

use muster_slurm::tres::BILLION;

pub(super) const ONE: u128 = BILLION * BILLION;
/// The square root of a half, the square root of that, and so on, in units of [`ONE`].
const ROOTS_OF_A_HALF: [u128; 48] = {
    let mut roots = [(ONE / 2 * ONE).isqrt(); 48];
    let mut place = 1;
    while place < roots.len() {
        roots[place] = (roots[place - 1] * ONE).isqrt();
        place += 1;
    }
    roots
};

/// The fraction that is left after `elapsed` with this half-life, in billionths.
pub fn remainder(elapsed: Duration, half_life: Duration) -> u64 {
    (power_of_a_half(elapsed.as_millis(), half_life.as_millis().max(1)) / BILLION) as u64
}

/// A half to the power of `above` divided by `below`, in units of [`ONE`].
pub(super) fn power_of_a_half(above: u128, below: u128) -> u128 {
    let mut left = ONE.checked_shr((above / below).try_into().unwrap_or(u32::MAX)).unwrap_or(0);
    // Each binary digit of the exponent's fraction is worth a further square root of a half.
    let mut fraction = above % below;
    for root in ROOTS_OF_A_HALF {
        fraction *= 2;
        if fraction >= below {
            fraction -= below;
            left = left * root / ONE;
        }
    }
    left
}
