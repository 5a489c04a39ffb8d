//! Keeps a flood of refused requests from filling the log. Refusals that are left out are counted.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_proto::v1::{Caller, RequestRefused};
use muster_slurm::units::{Time, Uid};

const PERIOD: Duration = Duration::from_mins(1);
/// How many refusals are logged in each period, for one user and for all.
const PER_USER: u32 = 20;
const IN_ALL: u32 = 1000;

#[derive(Default)]
pub struct RefusalLimiter {
    since: Time,
    logged: u32,
    users: BTreeMap<Uid, UserRefusals>,
}

#[derive(Default)]
struct UserRefusals {
    logged: u32,
    /// The latest refusal that was left out, with a count of the earlier ones.
    omitted: Option<(Caller, RequestRefused)>,
}

impl RefusalLimiter {
    /// The refusal as it is to be logged, unless there have been too many.
    pub fn admit(
        &mut self,
        caller: Caller,
        mut refused: RequestRefused,
    ) -> Option<(Caller, RequestRefused)> {
        refused.refusal.iter_mut().for_each(muster_slurm::refusal::abridge);
        let account = self.users.entry(Uid(caller.user.as_ref()?.uid)).or_default();
        if account.logged < PER_USER && self.logged < IN_ALL {
            account.logged += 1;
            self.logged += 1;
            return Some((caller, refused));
        }
        refused.omitted = account.omitted.take().map_or(0, |(_, before)| before.omitted + 1);
        account.omitted = Some((caller, refused));
        None
    }

    /// Begins a new period if the last one is over. Returns each user's last refusal that the old
    /// period left out.
    pub fn turn(&mut self, now: Time) -> Vec<(Caller, RequestRefused)> {
        if now.since(self.since) < PERIOD {
            return Vec::new();
        }
        let old = std::mem::replace(self, Self { since: now, ..Self::default() });
        old.users.into_values().filter_map(|account| account.omitted).collect()
    }
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::User;

    use super::*;

    #[test]
    fn a_flood_is_counted_in_full_and_silences_nobody_else() {
        let mut refusals = RefusalLimiter::default();
        let mut refuse = |uid| {
            let caller =
                Caller { user: Some(User { uid, ..User::default() }), ..Caller::default() };
            refusals.admit(caller, RequestRefused::default()).is_some()
        };
        assert_eq!((0..500).filter(|_| refuse(1)).count(), 20);
        assert!(refuse(2));
        assert_eq!(refusals.turn(Time(59_999)), []);
        let omitted = Vec::from_iter(refusals.turn(Time(60_000)).iter().map(|it| it.1.omitted));
        assert_eq!(omitted, [500 - 20 - 1]);
    }
}
