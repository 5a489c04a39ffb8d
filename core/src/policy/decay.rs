//! The decay of usage by `PriorityDecayHalfLife`, in integer arithmetic.

use std::time::Duration;

use muster_slurm::tres::BILLION;

const ONE: u128 = BILLION * BILLION;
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
    let elapsed = elapsed.as_millis();
    let half_life = half_life.as_millis().max(1);
    let mut left =
        ONE.checked_shr((elapsed / half_life).try_into().unwrap_or(u32::MAX)).unwrap_or(0);
    // Each binary digit of the fraction of a half-life is worth a further square root of a half.
    let mut fraction = elapsed % half_life;
    for root in ROOTS_OF_A_HALF {
        fraction *= 2;
        if fraction >= half_life {
            fraction -= half_life;
            left = left * root / ONE;
        }
    }
    (left / BILLION) as u64
}
