//! `sacctmgr load`: turns a dump file into one change, which is made whole or not at all.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::edit::Kind as Edit;
use muster_proto::v1::{Association, Person};
use muster_slurm::associations;
use muster_slurm::associations::ROOT;

use super::change::{ChangeableEntity, EntityChange, SettingError};
use super::draft::{AssociationsDraft, association};
use super::words::{RequestWord, SacctmgrEntity, matches_keyword, unquoted};
use super::{dump, qos_table, words};
use crate::accounting::association_tree::tree;

#[derive(Default)]
pub struct DumpLoadOptions {
    /// Whether what the file does not name is removed, and what it does not set is cleared.
    pub clean: bool,
    /// Whether the file may be another cluster's.
    pub is_renamed: bool,
}

struct DumpLoader<'a, 'b> {
    draft: &'a mut AssociationsDraft<'b>,
    options: &'a DumpLoadOptions,
    number: usize,
    parent: Option<String>,
    /// The associations that the file has named.
    named: BTreeSet<u32>,
    /// Each user that the file has named, with the line that gave their default account, if one
    /// did.
    users: BTreeMap<String, Option<usize>>,
    /// Each coordinator's line number, user and account. These are applied last, since the account
    /// may come later in the file.
    coordinators: Vec<(usize, String, String)>,
    skipped: BTreeSet<String>,
}

/// Applies a dump file to the draft. An error comes with the number of its line.
pub fn plan(
    draft: &mut AssociationsDraft,
    text: &str,
    options: &DumpLoadOptions,
) -> Result<(), (usize, String)> {
    let text = text.trim_start_matches('\u{feff}');
    if qos_table::is_one(text) {
        return qos_table::load(draft, text).map(|()| report(draft));
    }
    let mut loader = DumpLoader {
        draft,
        options,
        number: 0,
        parent: None,
        named: BTreeSet::new(),
        users: BTreeMap::new(),
        coordinators: Vec::new(),
        skipped: BTreeSet::new(),
    };
    for line in text.lines().flat_map(|line| line.split('\r')) {
        loader.number += 1;
        loader.line(line).map_err(|fault| (loader.number, fault))?;
    }
    loader.finish()
}

impl DumpLoader<'_, '_> {
    fn line(&mut self, line: &str) -> Result<(), String> {
        let pieces = words::split(line, |it| it == ':')?;
        let Some((head, rest)) = pieces.split_first() else { return Ok(()) };
        let (kind, name) = head.split_once('-').ok_or("expected KIND - 'NAME':KEY=VALUE:..., or the heading Name|... of `sacctmgr -P show qos`")?;
        let kind = kind.trim();
        let name = unquoted(name);
        let settings = rejoined(rest);
        let words = Vec::from_iter(settings.iter().map(|it| RequestWord::new(it)));
        let lower = name.to_ascii_lowercase();
        associations::word(kind, name)?;
        match kind {
            _ if matches_keyword(kind, "QOS") => {
                let changes = self.changes(&words, SacctmgrEntity::Qos)?;
                self.draft.put_qos(&lower, &changes);
                Ok(())
            }
            _ if matches_keyword(kind, "Cluster Machine") => self.cluster(&lower, &words),
            _ if !matches_keyword(kind, "Parent Account Project User") => {
                Err(format!("{kind} is not Cluster, Parent, Account, User or QOS"))
            }
            _ => {
                let parent = self.parent.clone().ok_or("a Cluster line must come first")?;
                match kind {
                    _ if matches_keyword(kind, "User") => self.user(name, &parent, words),
                    _ if matches_keyword(kind, "Parent") => self.enter(lower, &words),
                    _ => self.account(&lower, &parent, &words),
                }
            }
        }
    }

    fn cluster(&mut self, name: &str, words: &[RequestWord]) -> Result<(), String> {
        let own = self.draft.cluster;
        if self.parent.replace(ROOT.into()).is_some() {
            return Err("a file holds one cluster".into());
        }
        if name != own && !self.options.is_renamed {
            return Err(format!("the file is for {name}; add cluster={own} to load it here"));
        }
        let changes = self.changes(words, SacctmgrEntity::Cluster)?;
        let mut root = self.start(ROOT, "", "");
        if root.qos.is_empty() {
            root.qos.push(associations::NORMAL.into());
        }
        self.put(root.with(&changes));
        Ok(())
    }

    fn enter(&mut self, name: String, words: &[RequestWord]) -> Result<(), String> {
        if let Some(word) = words.first() {
            return Err(SettingError::Unknown.text(word));
        }
        let own = self.draft.after.own(&name);
        if own.is_none_or(|own| self.options.clean && !self.named.contains(&own.id)) {
            return Err(format!("the parent {name} needs an Account line before this one"));
        }
        self.parent = Some(name);
        Ok(())
    }

    fn account(&mut self, name: &str, parent: &str, words: &[RequestWord]) -> Result<(), String> {
        if self.draft.after.is_within(parent, |above| above == name) {
            return Err(format!("{name} cannot be below itself"));
        }
        let changes = self.changes(words, SacctmgrEntity::Account)?;
        if self.options.clean {
            self.draft.after.accounts.remove(name);
        }
        self.draft.put_account(name, parent, &changes);
        self.put(Association { parent: parent.into(), ..self.start(name, "", "") }.with(&changes));
        Ok(())
    }

    fn user(&mut self, name: &str, account: &str, words: Vec<RequestWord>) -> Result<(), String> {
        let mut partition = "";
        let mut rest = Vec::new();
        for word in words {
            if word.has("Pa[rtition]") {
                partition = word.value;
                associations::word("partition", partition)?;
            } else if word.has("Coo[rdinator]") {
                let accounts = word.lower_list().into_iter();
                self.coordinators.extend(accounts.map(|it| (self.number, name.into(), it)));
            } else {
                rest.push(word);
            }
        }
        let changes = self.changes(&rest, SacctmgrEntity::User)?;
        if self.options.clean && !self.users.contains_key(name) {
            self.draft.after.edit(&Edit::Person(Person { name: name.into(), ..Person::default() }));
        }
        let default = self.users.entry(name.into()).or_default();
        if changes
            .iter()
            .any(|change| matches!(change, EntityChange::DefaultAccount(name) if !name.is_empty()))
        {
            *default = Some(self.number);
        }
        self.draft.put_person(name, &changes);
        self.put(self.start(account, name, partition).with(&changes));
        Ok(())
    }

    /// The association to which a line's settings are added.
    fn start(&self, account: &str, user: &str, partition: &str) -> Association {
        let old = self.draft.after.find(account, user, partition);
        let kept = old.filter(|old| !self.options.clean || self.named.contains(&old.id));
        kept.cloned().unwrap_or_else(|| association(account, user, partition))
    }

    fn put(&mut self, association: Association) {
        self.named.insert(self.draft.after.id_for(&association));
        self.draft.put_association(association);
    }

    fn changes(
        &mut self,
        words: &[RequestWord],
        entity: SacctmgrEntity,
    ) -> Result<Vec<EntityChange>, String> {
        let mut changes = Vec::new();
        for word in words {
            match EntityChange::parse(word, entity, &self.draft.after) {
                Ok(change) => changes.push(change),
                Err(SettingError::Unsupported) if matches!(word.value, "" | "-1") => {
                    self.skipped.insert(word.key.into());
                }
                Err(fault) => return Err(fault.text(word)),
            }
        }
        Ok(changes)
    }

    fn finish(mut self) -> Result<(), (usize, String)> {
        if self.parent.is_none() {
            return Err((self.number.max(1), "the file has no Cluster line".into()));
        }
        if self.options.clean {
            self.remove_the_rest();
        }
        let Self { draft, users, coordinators, skipped, .. } = self;
        for (number, user, account) in coordinators {
            draft.after.own(&account).ok_or((number, format!("there is no account {account}")))?;
            draft.set_coordinator(&account, &user, true);
        }
        let asked = draft.after.people.clone();
        draft.settle_default_accounts();
        for (user, number) in users.iter().filter_map(|(user, number)| Some((user, (*number)?))) {
            if let Some(person) =
                asked.get(user).filter(|&person| draft.after.people.get(user) != Some(person))
            {
                let account = &person.default_account;
                return Err((number, format!("{user} is not in their default account, {account}")));
            }
        }
        draft.say(format!("For cluster {}", draft.cluster));
        draft.list("Skipped, being unsupported and unset", skipped);
        report(draft);
        Ok(())
    }

    /// Removes what the file did not name. The user root stays, so that someone can still run jobs
    /// and repair the associations.
    fn remove_the_rest(&mut self) {
        let before = self.draft.before;
        let is_roots =
            |association: &Association| association.account == ROOT && association.user == ROOT;
        for old in before
            .associations()
            .filter(|association| !self.named.contains(&association.id) && !is_roots(association))
        {
            self.draft.after.edit(&Edit::RemoveAssociation(old.id));
            if old.user.is_empty() {
                self.draft.after.accounts.remove(&old.account);
            }
        }
        let gone =
            before.people.keys().filter(|name| *name != ROOT && !self.users.contains_key(*name));
        self.draft.remove_people(&gone.collect());
        if let Some(root) = self.draft.after.accounts.get_mut(ROOT) {
            root.coordinators.clear();
        }
    }
}

/// Rejoins settings that were split at a colon in their value, since Slurm does not quote
/// `gres/gpu:a100=2` or `12:00:00`. This is safe because no key has a slash or begins with a digit,
/// and a list of TRES never ends with a name.
fn rejoined(pieces: &[&str]) -> Vec<String> {
    let mut settings: Vec<String> = Vec::new();
    for piece in pieces {
        let is_open = |last: &str| {
            let tail = last.rsplit(['=', ',']).next().unwrap_or_default();
            let is_tres =
                tail.split_once('/').is_some_and(|(kind, _)| matches_keyword(kind, "gres"));
            is_tres || piece.starts_with(|it: char| it.is_ascii_digit())
        };
        match settings.last_mut() {
            Some(last) if is_open(last) => last.extend([":", piece]),
            _ => settings.push(piece.to_string()),
        }
    }
    settings
}

/// Lists what differs, as lines of a dump.
fn report(draft: &mut AssociationsDraft) {
    let before = draft.before;
    let after = &draft.after;
    let cluster = draft.cluster;
    let line = |directory, association| {
        let line = dump::line(directory, cluster, association);
        format!("{:10} {}", associations::parent_account(association), line.trim_end())
    };
    let mut added = Vec::new();
    let mut changed = Vec::new();
    for association in tree(after) {
        let new = line(after, association);
        match before.association(association.id) {
            None => added.push(new),
            Some(old) if line(before, old) != new => changed.push(new),
            Some(_) => {}
        }
    }
    let removed =
        tree(before).into_iter().filter(|association| after.association(association.id).is_none());
    let removed = Vec::from_iter(removed.map(|it| line(before, it)));
    let qos = after.qos.values().filter(|qos| before.qos.get(&qos.name) != Some(qos));
    let qos = Vec::from_iter(qos.map(|it| it.name.clone()));
    for (heading, lines) in
        [("QOS", qos), ("Adding", added), ("Changing", changed), ("Removing", removed)]
    {
        draft.list(heading, lines);
    }
    if draft.edits().edits.is_empty() {
        draft.say(" Nothing new added.");
    }
}
