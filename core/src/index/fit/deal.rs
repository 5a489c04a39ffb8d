//! Deals tasks or GPUs to nodes in rounds, at a cost that does not grow with their number.

/// A node's terms in a deal.
#[derive(Clone, Copy)]
pub struct Hand {
    pub least: u32,
    pub most: u32,
    /// Each round raises the node's count to the next multiple of this.
    pub stride: u32,
}

impl Hand {
    pub fn up_to(most: u32) -> Self {
        Self { least: 0, most, stride: 1 }
    }

    fn after(self, rounds: u32) -> u32 {
        rounds.saturating_mul(self.stride).min(self.most).max(self.least)
    }
}

/// How many of `count` items each hand gets. The counts fall short if the hands are too small.
pub fn deal(count: u32, hands: &[Hand]) -> Vec<u32> {
    let dealt = |rounds| hands.iter().map(|hand| u64::from(hand.after(rounds))).sum::<u64>();
    let most_rounds = hands.iter().map(|hand| hand.most).max().unwrap_or(0).min(count);
    let rounds = largest(0, most_rounds, |rounds| dealt(rounds) <= count.into());
    let mut left = u64::from(count).saturating_sub(dealt(rounds)) as u32;
    let in_last_round = |hand: &Hand| {
        let more = left.min(hand.after(rounds.saturating_add(1)) - hand.after(rounds));
        left -= more;
        hand.after(rounds) + more
    };
    hands.iter().map(in_last_round).collect()
}

/// The largest number up to `most` that `fits`, or else `least`. If a number fits, so must all
/// smaller ones.
pub fn largest(mut least: u32, mut most: u32, fits: impl Fn(u32) -> bool) -> u32 {
    while least < most {
        match most - (most - least) / 2 {
            middle if fits(middle) => least = middle,
            middle => most = middle - 1,
        }
    }
    least
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounds_skip_full_hands_and_the_last_round_serves_the_first() {
        let hands = |stride| [9, 2, 9].map(|most| Hand { least: 1, most, stride });
        assert_eq!(deal(9, &hands(1)), [4, 2, 3]);
        assert_eq!(deal(9, &hands(2)), [4, 2, 3]);
        assert_eq!(deal(5, &hands(2)), [2, 2, 1]);
        assert_eq!(deal(13, &hands(u32::MAX)), [9, 2, 2]);
        assert_eq!(deal(u32::MAX, &hands(4)), [9, 2, 9]);
    }
}
