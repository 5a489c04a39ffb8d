//! Shows the accounts and their fair shares, as far as a reader may see them.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1;
use muster_proto::v1::{Association, ShareView, UserUsage};
use muster_slurm::associations::ROOT;
use muster_slurm::tres::{BILLION, MILLION, MINUTE_MS, Tres};
use muster_slurm::units::Time;
use muster_slurm::usage::Amounts;

use crate::facts::{Job, Payer, rate};
use crate::policy::priority::fair_shares;
use crate::policy::privacy::PrivacyFilter;
use crate::view::report::UsageOwner;

impl PrivacyFilter<'_> {
    /// The reader's associations, those that the reader coordinates, and the accounts above both.
    fn own(&self) -> BTreeSet<u32> {
        let directory = self.state.directory();
        let name = &self.user.name;
        let is_theirs = |association: &&Association| {
            association.user == *name || self.coordinates(&association.account)
        };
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

    /// Deleted entries are left out if accounts are private.
    pub fn directory_with_deleted(&self) -> v1::Directory {
        match self.hidden.directory {
            true => self.directory(),
            false => self.state.directory().with_deleted().into(),
        }
    }

    /// A row of `sreport`, if the reader may see it. An account whose ancestors are hidden is shown
    /// directly below the root.
    pub fn usage(&self, usage_owner: UsageOwner, used: Amounts) -> Option<UserUsage> {
        let UsageOwner { account, user, mut above, wckey, cpus } = usage_owner;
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
            wckey,
            cpus,
        })
    }

    pub fn sees_every_reservation(&self) -> bool {
        !self.hidden.reservations
    }

    pub fn shares(&self, now: Time) -> Vec<ShareView> {
        let directory = self.state.directory();
        let tree = fair_shares(self.state, now);
        let minutes = self.minutes(now);
        let all = tree.values().map(|entry| entry.usage).max().unwrap_or(0);
        let own = (self.hidden.usage || self.hidden.directory).then(|| self.own());
        let seen = tree.iter().filter(|(id, _)| own.as_ref().is_none_or(|own| own.contains(id)));
        let views = seen.map(|(id, entry)| {
            let [used, running] = minutes.get(id).cloned().unwrap_or_default();
            // `Fairshare=parent` shows the shares of the nearest account that has its own.
            let mut lineage =
                directory.association(*id).into_iter().flat_map(|it| directory.lineage(it));
            let sharing = lineage.find(|it| it.shares.is_some()).and_then(|it| tree.get(&it.id));
            ShareView {
                association: *id,
                raw_usage: narrow(entry.usage / 1000),
                shares_billionths: narrow(sharing.unwrap_or(entry).shares),
                cluster_usage_billionths: narrow(
                    (entry.usage * BILLION).checked_div(all).unwrap_or(0),
                ),
                usage_billionths: narrow(entry.level_usage),
                level_billionths: (entry.level < u128::MAX).then(|| narrow(entry.level)),
                factor_billionths: entry.factor.map(narrow),
                used_minutes: by_name(&used, MILLION * MINUTE_MS),
                running_minutes: by_name(&running, MILLION * MINUTE_MS),
            }
        });
        views.collect()
    }

    /// For each association with all below it: what it has been charged, and what its running jobs
    /// may yet be charged.
    pub(super) fn minutes(&self, now: Time) -> BTreeMap<u32, [Tres; 2]> {
        let state = self.state;
        let directory = self.state.directory();
        let charged = directory.associations().map(|association| {
            (association.id, 0, state.meters().used(&Payer::Association(association.id), now))
        });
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

/// Each named amount, counted in `unit`.
pub(super) fn by_name(tres: &Tres, unit: u128) -> BTreeMap<String, u64> {
    let named = tres.iter().filter(|(name, _)| !name.is_empty());
    named.map(|(name, amount)| (name.to_owned(), narrow(amount / unit))).collect()
}

pub(super) fn narrow(amount: u128) -> u64 {
    amount.try_into().unwrap_or(u64::MAX)
}
