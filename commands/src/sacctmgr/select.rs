//! Parses the conditions after `where`, and selects the accounts, users, associations and QOS that
//! match.

use std::collections::BTreeSet;

use muster_client::console::Exit;
use muster_proto::v1::person::Level;
use muster_proto::v1::{Account, Association, Person, Qos};
use muster_slurm::associations::Associations;

use super::change::{self, PREEMPT_MODES, name_of};
use super::words::{AssignmentSign, RequestWord, SacctmgrEntity, complaint};
use crate::accounting::association_tree::tree;

/// The names that one condition accepts. An empty set accepts everything. An empty entry accepts
/// what lacks the field, as `user=` does.
#[derive(Default)]
pub struct NameFilter(BTreeSet<String>);

impl NameFilter {
    pub fn add(&mut self, names: Vec<String>) {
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
pub struct EntityFilter {
    pub accounts: NameFilter,
    pub users: NameFilter,
    pub clusters: NameFilter,
    /// The names of QOS, or of TRES in `show tres`.
    pub qos: NameFilter,
    pub types: NameFilter,
    pub ids: NameFilter,
    pub wckeys: NameFilter,
    default_wckeys: NameFilter,
    partitions: NameFilter,
    parents: NameFilter,
    default_qos: NameFilter,
    default_accounts: NameFilter,
    descriptions: NameFilter,
    organizations: NameFilter,
    preempt_modes: NameFilter,
    level: Option<Level>,
    /// Whether an account also selects its subaccounts.
    pub with_subaccounts: bool,
}

impl EntityFilter {
    pub fn parse(words: &[RequestWord], entity: SacctmgrEntity) -> Result<Self, Exit> {
        let mut filter = Self::default();
        words.iter().try_for_each(|word| filter.take(word, entity))?;
        Ok(filter)
    }

    fn take(&mut self, word: &RequestWord, entity: SacctmgrEntity) -> Result<(), Exit> {
        use SacctmgrEntity::*;
        let is_name = word.sign == AssignmentSign::Bare || word.has("N[ames]");
        let has = |keys| word.sign == AssignmentSign::Is && word.has(keys);
        match entity {
            Account if is_name => self.accounts.add(word.lower_list()),
            User | Coordinator if is_name => self.users.add(word.list()),
            Wckey if is_name => self.wckeys.add(word.lower_list()),
            User | Wckey if has("W[CKeys]") => self.wckeys.add(word.lower_list()),
            User if has("DefaultW[CKey]") => self.default_wckeys.add(word.lower_list()),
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

    /// Whether the filter restricts associations by anything other than their owner.
    pub fn narrows(&self, entity: SacctmgrEntity) -> bool {
        let other = if entity == SacctmgrEntity::User { &self.accounts } else { &self.users };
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
            && self.default_wckeys.admits(&person.default_wckey)
            && (!self.wckeys.is_given() || person.wckeys.iter().any(|key| self.wckeys.admits(key)))
            && self.level.is_none_or(|level| level == person.level())
    }

    pub fn has_qos(&self, qos: &Qos) -> bool {
        self.qos.admits(&qos.name)
            && self.descriptions.admits(&qos.description)
            && self.preempt_modes.admits(name_of(&PREEMPT_MODES, qos.preempt_mode()))
    }

    /// The matching associations, in the order of the tree.
    pub fn associations<'a>(
        &self,
        directory: &'a Associations,
        cluster: &str,
    ) -> Vec<&'a Association> {
        let is_picked = |association: &&Association| {
            let named = |name: &String| self.accounts.admits(name);
            (named(&association.account)
                || self.with_subaccounts && directory.is_within(&association.account, named))
                && self.users.admits(&association.user)
                && self.clusters.admits(cluster)
                && self.partitions.admits(&association.partition)
                && self.parents.admits(&association.parent)
                && self.ids.admits(&association.id.to_string())
                && self.default_qos.admits(directory.default_qos(association).unwrap_or_default())
                && (!self.qos.is_given()
                    || directory.allowed_qos(association).iter().any(|name| self.qos.admits(name)))
                && directory
                    .accounts
                    .get(&association.account)
                    .is_none_or(|account| self.has_account(account))
                && directory
                    .people
                    .get(&association.user)
                    .is_none_or(|person| self.has_person(person))
        };
        tree(directory).into_iter().filter(is_picked).collect()
    }
}

fn unknown(word: &RequestWord) -> Exit {
    complaint(format_args!("Unknown condition: {word}"))
        .and_bare(" Use keyword 'set' to modify value")
}
