//! What follows `where`, and the accounts, users, associations and QOS that it picks.

use std::collections::BTreeSet;

use muster_client::console::Exit;
use muster_proto::v1::person::Level;
use muster_proto::v1::{Account, Association, Person, Qos};
use muster_slurm::directory::{Directory, ROOT, holder};

use super::change::{self, PREEMPT_MODES, name_of};
use super::words::{Entity, Sign, Word, complaint};

/// Empty picks everything. An empty entry picks what lacks the field, as `user=` does.
#[derive(Default)]
pub struct Names(BTreeSet<String>);

impl Names {
    fn add(&mut self, names: Vec<String>) {
        self.0.extend(if names.is_empty() { vec![String::new()] } else { names });
    }

    pub fn is_given(&self) -> bool {
        !self.0.is_empty()
    }

    pub fn admits(&self, name: &str) -> bool {
        !self.is_given() || self.0.contains(name)
    }

    pub fn iter(&self) -> impl Iterator<Item = &String> {
        self.0.iter()
    }
}

#[derive(Default)]
pub struct Filter {
    pub accounts: Names,
    pub users: Names,
    pub clusters: Names,
    /// Also the names of TRES.
    pub qos: Names,
    pub types: Names,
    pub ids: Names,
    partitions: Names,
    parents: Names,
    default_qos: Names,
    default_accounts: Names,
    descriptions: Names,
    organizations: Names,
    preempt_modes: Names,
    level: Option<Level>,
    /// Whether an account stands for those below it too.
    pub with_subaccounts: bool,
}

impl Filter {
    pub fn parse(words: &[Word], entity: Entity) -> Result<Self, Exit> {
        let mut filter = Self::default();
        words.iter().try_for_each(|word| filter.take(word, entity))?;
        Ok(filter)
    }

    fn take(&mut self, word: &Word, entity: Entity) -> Result<(), Exit> {
        use Entity::*;
        let is_name = word.sign == Sign::Bare || word.has("N[ames]");
        let has = |keys| word.sign == Sign::Is && word.has(keys);
        match entity {
            Account if is_name => self.accounts.add(word.lower_list()),
            User | Coordinator if is_name => self.users.add(word.list()),
            Cluster if is_name => self.clusters.add(word.lower_list()),
            Qos | Tres if is_name => self.qos.add(word.lower_list()),
            Association | Tres if has("I[ds] As[sociations]") => self.ids.add(word.list()),
            Association if word.value.split(',').all(|id| id.parse::<u32>().is_ok()) && is_name => {
                self.ids.add(word.list())
            }
            Tres if has("T[ypes]") => self.types.add(word.lower_list()),
            Account | Qos if has("Des[criptions]") => self.descriptions.add(word.lower_list()),
            Qos if has("PreemptM[ode]") => self.preempt_modes.add(word.lower_list()),
            Qos if has("Q[osLevel]") => self.qos.add(word.lower_list()),
            _ if has("C[lusters]") => self.clusters.add(word.lower_list()),
            Cluster | Qos | Tres => return Err(unknown(word)),
            Account if has("O[rganizations]") => self.organizations.add(word.lower_list()),
            User if has("DefaultA[ccount]") => self.default_accounts.add(word.lower_list()),
            User if has("Ad[minLevel]") => {
                let level = change::level(word.value);
                self.level = Some(level.map_err(|fault| Exit::error(fault.text(word)))?);
            }
            _ if has("A[ccounts] Acct") => self.accounts.add(word.lower_list()),
            _ if has("U[sers]") => self.users.add(word.list()),
            Coordinator => return Err(unknown(word)),
            _ if has("Pare[nts]") => self.parents.add(word.lower_list()),
            _ if has("Part[itions]") => self.partitions.add(word.list()),
            _ if has("Q[osLevel]") => self.qos.add(word.lower_list()),
            _ if has("DefaultQ[OS]") => self.default_qos.add(word.lower_list()),
            _ => return Err(unknown(word)),
        }
        Ok(())
    }

    /// Whether it says more of associations than whose they are.
    pub fn narrows(&self, entity: Entity) -> bool {
        let other = if entity == Entity::User { &self.accounts } else { &self.users };
        [other, &self.clusters, &self.partitions, &self.parents, &self.qos, &self.default_qos]
            .iter()
            .any(|names| names.is_given())
    }

    pub fn has_account(&self, account: &Account) -> bool {
        (self.with_subaccounts || self.accounts.admits(&account.name))
            && self.descriptions.admits(&account.description)
            && self.organizations.admits(&account.organization)
    }

    pub fn has_person(&self, person: &Person) -> bool {
        self.users.admits(&person.name)
            && self.default_accounts.admits(&person.default_account)
            && self.level.is_none_or(|level| level == person.level())
    }

    pub fn has_qos(&self, qos: &Qos) -> bool {
        self.qos.admits(&qos.name)
            && self.descriptions.admits(&qos.description)
            && self.preempt_modes.admits(name_of(&PREEMPT_MODES, qos.preempt_mode()))
    }

    /// In the order of the tree.
    pub fn associations<'a>(
        &self,
        directory: &'a Directory,
        cluster: &str,
    ) -> Vec<&'a Association> {
        let is_picked = |it: &&Association| {
            let named = |name: &String| self.accounts.admits(name);
            (named(&it.account) || self.with_subaccounts && directory.is_within(&it.account, named))
                && self.users.admits(&it.user)
                && self.clusters.admits(cluster)
                && self.partitions.admits(&it.partition)
                && self.parents.admits(&it.parent)
                && self.ids.admits(&it.id.to_string())
                && self.default_qos.admits(directory.default_qos(it).unwrap_or_default())
                && (!self.qos.is_given()
                    || directory.allowed_qos(it).iter().any(|name| self.qos.admits(name)))
                && directory.accounts.get(&it.account).is_none_or(|it| self.has_account(it))
                && directory.people.get(&it.user).is_none_or(|it| self.has_person(it))
        };
        tree(directory).into_iter().filter(is_picked).collect()
    }
}

fn unknown(word: &Word) -> Exit {
    complaint(format_args!("Unknown condition: {word}"))
        .and_bare(" Use keyword 'set' to modify value")
}

/// What is directly below an association: users and then accounts, each by name.
pub fn below<'a>(directory: &'a Directory, association: &Association) -> Vec<&'a Association> {
    let mut children = Vec::from_iter(directory.children(association.id));
    children.sort_by_key(|it| (it.user.is_empty(), &it.user, &it.account));
    children
}

/// Every association, each before those below it. Under `PrivateData` the top may be out of sight.
pub fn tree(directory: &Directory) -> Vec<&Association> {
    let is_top = |it: &&Association| directory.own(holder(it)).is_none();
    let mut unvisited = Vec::from_iter(directory.associations().filter(is_top));
    unvisited.sort_by_key(|it| std::cmp::Reverse((it.account != ROOT, &it.account, &it.user)));
    let mut all = Vec::new();
    while let Some(association) = unvisited.pop() {
        all.push(association);
        unvisited.extend(below(directory, association).into_iter().rev());
    }
    all
}

/// How far each of `listed` is indented: by the number of listed accounts straight above it.
pub fn depths(listed: &[&Association]) -> Vec<usize> {
    let mut accounts = std::collections::BTreeMap::new();
    let depth = |it: &&Association| {
        let depth = accounts.get(holder(it)).map_or(0, |above: &usize| above + 1);
        if it.user.is_empty() {
            accounts.insert(it.account.clone(), depth);
        }
        depth
    };
    listed.iter().map(depth).collect()
}
