//! Validates the accounts, users, associations and QOS after a batch of edits.

use std::collections::BTreeSet;

use muster_proto::v1::limit::Kind;
use muster_proto::v1::{Account, Association, Limit, Person, Qos};

use super::{Associations, DEPTH, ROOT, parent_account};
use crate::config::ensure;
use crate::limits::{ASSOCIATIONS, LIST_ENTRIES, NAME_BYTES, QOS_COUNT};

/// The most that a QOS may multiply a charge by, in millionths.
const USAGE_FACTOR: u64 = 1_000_000_000_000;

type CheckResult = Result<(), String>;

/// Whether a limit of this kind names a TRES. The other kinds count jobs or time.
pub fn counts_tres(kind: Kind) -> bool {
    kind.as_str_name().contains("TRES")
}

/// Whether an association may have this kind of limit. Only a QOS may have the other kinds.
pub fn is_for_associations(kind: Kind) -> bool {
    kind < Kind::MaxTresPerUser || matches!(kind, Kind::GrpJobsAccrue | Kind::MaxJobsAccrue)
}

impl Associations {
    pub fn check(&self) -> CheckResult {
        let most = self.associations.len().max(self.people.len());
        ensure!(
            most <= ASSOCIATIONS,
            "there may be {ASSOCIATIONS} associations, and as many users"
        );
        ensure!(self.qos.len() <= QOS_COUNT, "there may be {QOS_COUNT} QOS");
        ensure!(
            self.own(ROOT).is_some_and(|it| it.parent.is_empty()),
            "the account root must stay at the top"
        );
        self.accounts.values().try_for_each(|account| self.check_account(account))?;
        self.associations().try_for_each(|association| self.check_association(association))?;
        let memberships = BTreeSet::from_iter(
            self.associations().map(|association| (&*association.user, &*association.account)),
        );
        self.people.values().try_for_each(|person| check_person(person, &memberships))?;
        self.qos.values().try_for_each(|qos| self.check_qos(qos))
    }

    fn check_account(
        &self,
        Account { name, description, organization, coordinators }: &Account,
    ) -> CheckResult {
        lower_case("account", name)?;
        texts(name, [description, organization])?;
        ensure!(coordinators.len() <= LIST_ENTRIES, "account {name} has too many coordinators");
        let stranger = coordinators.iter().find(|person| !self.people.contains_key(*person));
        stranger.map_or(Ok(()), |person| {
            Err(format!("{person:?} coordinates {name}, and is not a user"))
        })?;
        let own = self.own(name).ok_or(format!("account {name} has no association"))?;
        let top = self.lineage(own).take(DEPTH).last();
        let is_rooted = top.is_some_and(|top| top.account == ROOT);
        ensure!(is_rooted, "account {name} is not below root, or is more than {DEPTH} deep");
        Ok(())
    }

    fn check_association(&self, association: &Association) -> CheckResult {
        let Association { account, user, partition, .. } = association;
        let whose = if user.is_empty() {
            format!("account {account:?}")
        } else {
            format!("{user:?} in {account:?}")
        };
        ensure!(self.accounts.contains_key(account), "there is no account {account:?}");
        ensure!(user.is_empty() || self.people.contains_key(user), "there is no user {user:?}");
        texts(account, [&association.comment])?;
        let is_one_kind =
            if user.is_empty() { partition.is_empty() } else { association.parent.is_empty() };
        ensure!(is_one_kind, "{whose}: only a user has a partition, and only an account a parent");
        ensure!(
            account == ROOT || self.own(parent_account(association)).is_some(),
            "{whose} has no parent"
        );
        [partition]
            .into_iter()
            .filter(|name| !name.is_empty())
            .try_for_each(|name| word("partition", name))?;
        ensure!(association.qos.len() <= QOS_COUNT, "{whose} lists too many QOS");
        let listed =
            association.qos.iter().map(|name| name.strip_prefix(['+', '-']).unwrap_or(name));
        let default = Some(&*association.default_qos).filter(|name| !name.is_empty());
        listed.chain(default).try_for_each(|name| self.has_qos(&whose, name))?;
        let is_fit = association.limits.iter().all(|limit| is_for_associations(limit.kind()));
        ensure!(is_fit, "{whose} has a limit that only a QOS can have");
        limits(&whose, &association.limits)
    }

    fn check_qos(&self, qos: &Qos) -> CheckResult {
        let name = &qos.name;
        let whose = format!("QOS {}", qos.name);
        lower_case("QOS", name)?;
        texts(name, [&qos.description])?;
        ensure!(qos.flags.len() + qos.preempt.len() <= QOS_COUNT, "{whose} has too long a list");
        qos.preempt.iter().try_for_each(|other| self.has_qos(&whose, other))?;
        ensure!(
            !self.preemptees(name).contains(name),
            "{whose} would preempt itself, directly or through others"
        );
        ensure!(
            qos.usage_factor_millionths <= Some(USAGE_FACTOR),
            "{whose} has a UsageFactor above a million"
        );
        limits(&whose, &qos.limits)
    }

    fn has_qos(&self, whose: &str, name: &str) -> CheckResult {
        ensure!(self.qos.contains_key(name), "{whose} names the QOS {name:?}, and there is none");
        Ok(())
    }
}

fn check_person(
    Person { name, default_account, wckeys, default_wckey, .. }: &Person,
    memberships: &BTreeSet<(&str, &str)>,
) -> CheckResult {
    word("user", name)?;
    ensure!(wckeys.len() <= LIST_ENTRIES, "user {name} has too many wckeys");
    wckeys.iter().try_for_each(|key| word("wckey", key))?;
    ensure!(
        default_wckey.is_empty() || wckeys.contains(default_wckey),
        "the default wckey of {name} would be {default_wckey:?}, which is not one of theirs"
    );
    let has_none = memberships.range((&**name, "")..).next().is_none_or(|(user, _)| user != name);
    let is_theirs =
        memberships.contains(&(name, default_account)) || has_none && default_account.is_empty();
    ensure!(
        is_theirs,
        "the default account of {name} would be {default_account:?}, which is not one of theirs"
    );
    Ok(())
}

fn limits(whose: &str, limits: &[Limit]) -> CheckResult {
    let kinds = BTreeSet::from_iter(limits.iter().map(|limit| (limit.kind, &limit.tres)));
    ensure!(
        kinds.len() == limits.len() && limits.len() <= LIST_ENTRIES,
        "{whose} repeats a limit, or has too many"
    );
    for limit @ Limit { tres, .. } in limits {
        let is_named = ["gres/", "license/"]
            .iter()
            .any(|kind| tres.strip_prefix(kind).is_some_and(|name| !name.is_empty()));
        let is_tres = ["cpu", "mem", "node", "billing"].contains(&&**tres)
            || is_named && tres.len() <= NAME_BYTES;
        let is_sound = if counts_tres(limit.kind()) { is_tres } else { tres.is_empty() };
        ensure!(
            is_sound && limit.kind() != Kind::Unspecified,
            "{whose} has a limit on {tres:?}, which is not counted"
        );
    }
    Ok(())
}

/// Validates a name. Names become entries of lists and of dump files, and are printed unescaped.
pub fn word(kind: &str, name: &str) -> CheckResult {
    let is_odd = |c: char| c.is_control() || c.is_whitespace() || ",:'\"|=".contains(c);
    let is_sound =
        (1..=255).contains(&name.len()) && !name.contains(is_odd) && !name.starts_with(['+', '-']);
    ensure!(
        is_sound,
        "{kind} {name:.300?}: expected up to 255 bytes, with no space, quote or any of ,:|="
    );
    Ok(())
}

fn lower_case(kind: &str, name: &str) -> CheckResult {
    word(kind, name)?;
    ensure!(name == name.to_ascii_lowercase(), "{kind} {name} is not in lower case");
    Ok(())
}

fn texts<const N: usize>(name: &str, texts: [&String; N]) -> CheckResult {
    let are_lines =
        texts.iter().all(|text| text.len() <= NAME_BYTES && !text.contains(char::is_control));
    ensure!(
        are_lines,
        "{name} has a text that is over {NAME_BYTES} bytes, or holds a control character"
    );
    Ok(())
}
