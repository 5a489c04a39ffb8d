//! The accounts and their fair shares, as far as a reader may see them.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::{self, Association, ShareView, UserUsage};
use muster_slurm::directory::ROOT;
use muster_slurm::tres::{BILLION, MILLION, MINUTE_MS, Tres};
use muster_slurm::units::Time;
use muster_slurm::usage::Amounts;

use super::Sight;
use crate::policy::fair_tree::fair_tree;
use crate::report::Spender;
use crate::state::{Job, Payer, rate};

impl Sight<'_> {
    /// Their own associations, those that they coordinate, and the accounts above them.
    fn own(&self) -> BTreeSet<u32> {
        let (directory, name) = (self.state.directory(), &self.user.name);
        let is_theirs = |it: &&Association| it.user == *name || self.coordinates(&it.account);
        let theirs = directory.associations().filter(is_theirs).chain(directory.own(ROOT));
        theirs.flat_map(|it| directory.lineage(it)).map(|it| it.id).collect()
    }

    pub fn directory(&self) -> v1::Directory {
        let mut all = v1::Directory::from(self.state.directory().clone());
        if self.hidden.directory {
            let own = self.own();
            all.associations.retain(|it| own.contains(&it.id));
            let (accounts, users): (BTreeSet<_>, BTreeSet<_>) =
                all.associations.iter().map(|it| (&it.account, &it.user)).unzip();
            all.accounts.retain(|account| accounts.contains(&account.name));
            all.people.retain(|person| users.contains(&person.name));
        }
        all
    }

    /// What was deleted is left out where the accounts are private.
    pub fn directory_with_deleted(&self) -> v1::Directory {
        match self.hidden.directory {
            true => self.directory(),
            false => self.state.directory().with_deleted().into(),
        }
    }

    /// A row of `sreport`, if they may see it. An account whose place they may not see is below the root.
    pub fn usage(&self, spender: Spender, used: Amounts) -> Option<UserUsage> {
        let Spender { account, user, mut above } = spender;
        let manages = above.iter().chain([&account]).any(|name| self.coordinates(name));
        let is_member = || self.state.directory().find(&account, &self.user.name, "").is_some();
        if self.hidden.directory && !(manages || user == self.user.name || is_member()) {
            above.truncate(1);
        }
        (manages || self.sees_usage(&account, &user)).then_some(UserUsage {
            account,
            user,
            used,
            above,
        })
    }

    pub fn shares(&self, now: Time) -> Vec<ShareView> {
        let (tree, minutes) = (fair_tree(self.state, now), self.minutes(now));
        let all = tree.values().map(|place| place.usage).max().unwrap_or(0);
        let own = (self.hidden.usage || self.hidden.directory).then(|| self.own());
        let narrow = |amount: u128| amount.try_into().unwrap_or(u64::MAX);
        let by_name = |tres: &Tres| {
            let named = tres.iter().filter(|(name, _)| !name.is_empty());
            named
                .map(|(name, amount)| (name.to_owned(), narrow(amount / MILLION / MINUTE_MS)))
                .collect()
        };
        let seen = tree.iter().filter(|(id, _)| own.as_ref().is_none_or(|own| own.contains(id)));
        let views = seen.map(|(id, place)| {
            let [used, running] = minutes.get(id).cloned().unwrap_or_default();
            ShareView {
                association: *id,
                raw_usage: narrow(place.usage / 1000),
                shares_billionths: narrow(place.shares),
                cluster_usage_billionths: narrow(
                    (place.usage * BILLION).checked_div(all).unwrap_or(0),
                ),
                usage_billionths: narrow(place.level_usage),
                level_billionths: (place.level < u128::MAX).then(|| narrow(place.level)),
                factor_billionths: place.factor.map(narrow),
                used_minutes: by_name(&used),
                running_minutes: by_name(&running),
            }
        });
        views.collect()
    }

    /// By association, with all below it: what it has been charged, and what its running jobs may yet be.
    fn minutes(&self, now: Time) -> BTreeMap<u32, [Tres; 2]> {
        let (state, directory) = (self.state, self.state.directory());
        let charged = directory
            .associations()
            .map(|it| (it.id, 0, state.meters().used(&Payer::Association(it.id), now)));
        let left = |job: &Job| job.expiry(now).map_or(0, |expiry| expiry.since(now).as_millis());
        let committed =
            state.running().map(|job| (job.spec.association, 1, rate(job).scaled(left(job), 1)));
        let mut sums = BTreeMap::<_, [Tres; 2]>::new();
        for (id, which, amount) in charged.chain(committed) {
            for above in directory.association(id).into_iter().flat_map(|it| directory.lineage(it))
            {
                sums.entry(above.id).or_default()[which].add(&amount);
            }
        }
        sums
    }
}
