//! Parses the settings of `sacctmgr add` and `modify` into changes, and applies them to entities.

use muster_client::console::Exit;
use muster_proto::v1::person::Level;
use muster_proto::v1::{Account, Association, Person, PreemptMode, Qos};
pub use muster_slurm::associations::keywords::{FLAGS, LEVELS, PREEMPT_MODES, name_of};
use muster_slurm::associations::{Associations, is_for_associations};
use muster_slurm::syntax::duration;

use super::limits;
use super::limits::{LimitEntries, LimitKeyword};
use super::words::{AssignmentSign, RequestWord, SacctmgrEntity, complaint, matches_keyword};
use crate::accounting::association_tree::PARENT_SHARES;

/// Slurm's keys for what Muster does not have.
pub const UNSUPPORTED: &str = "MinPrioT[hreshold] MaxTRESR[unMins] UsageT[hreshold] Classification Federation Features FedState";

#[derive(Debug)]
pub enum EntityChange {
    Limit(&'static LimitKeyword, Option<LimitEntries>),
    /// `None` stands for `Fairshare=parent`.
    Shares(Option<u32>),
    Priority(Option<u32>),
    Qos(ListChange<String>),
    DefaultQos(String),
    Parent(String),
    Description(String),
    Organization(String),
    DefaultAccount(String),
    Level(Level),
    Flags(ListChange<i32>),
    Preempt(ListChange<String>),
    PreemptMode(PreemptMode),
    Grace(u32),
    UsageFactor(Option<u64>),
    LimitFactor(Option<u64>),
    PreemptExempt(Option<u32>),
    Comment(String),
    Wckeys(ListChange<String>),
    DefaultWckey(String),
    NewName(String),
    ResetUsage,
}

/// Either a replacement for a list, or entries to add to it and remove from it.
#[derive(Debug)]
pub enum ListChange<T> {
    Whole(Vec<T>),
    Parts(Vec<(AssignmentSign, T)>),
}

pub enum SettingError {
    Unknown,
    Unsupported,
    Value(String),
}

impl SettingError {
    pub fn text(&self, word: &RequestWord) -> String {
        match self {
            Self::Unknown => format!("Unknown option: {word}"),
            Self::Unsupported => format!("{} is not supported", word.key),
            Self::Value(why) => format!("Invalid value for {} ({}): {why}", word.key, word.value),
        }
    }
}

impl<T: Into<String>> From<T> for SettingError {
    fn from(why: T) -> Self {
        Self::Value(why.into())
    }
}

pub fn all(
    words: &[RequestWord],
    entity: SacctmgrEntity,
    directory: &Associations,
) -> Result<Vec<EntityChange>, Exit> {
    let change = |word| {
        EntityChange::parse(word, entity, directory).map_err(|fault| match fault {
            SettingError::Unknown => {
                complaint(fault.text(word)).and_bare(" Use keyword 'where' to modify condition")
            }
            _ => Exit::error(fault.text(word)),
        })
    };
    words.iter().map(change).collect()
}

impl EntityChange {
    pub fn parse(
        word: &RequestWord,
        entity: SacctmgrEntity,
        directory: &Associations,
    ) -> Result<Self, SettingError> {
        let text = word.value.to_ascii_lowercase();
        let is_qos = entity == SacctmgrEntity::Qos;
        let qos = |name: &str| known_qos(name, directory);
        if word.has(UNSUPPORTED) {
            return Err(SettingError::Unsupported);
        }
        match entity {
            SacctmgrEntity::Qos if word.has("Fl[ags]") => {
                return listed(word, flag).map(Self::Flags);
            }
            SacctmgrEntity::Qos if word.has("Pre[empt]") => {
                return listed(word, qos).map(Self::Preempt);
            }
            SacctmgrEntity::User if word.has("W[CKeys]") => {
                return listed(word, |key| Ok(key.to_ascii_lowercase())).map(Self::Wckeys);
            }
            _ if !is_qos && word.has("Q[osLevel]") => return listed(word, qos).map(Self::Qos),
            _ if word.sign == AssignmentSign::Bare => return Err(SettingError::Unknown),
            _ if word.sign != AssignmentSign::Is => {
                return Err("only QOS, Flags, Preempt and WCKeys take += and -=".into());
            }
            _ => {}
        }
        if let Some(key) = LimitKeyword::named(word.key) {
            if !is_qos && !is_for_associations(key.kind) {
                return Err("only a QOS has this limit".into());
            }
            return Ok(Self::Limit(key, key.parse(word.value)?));
        }
        Ok(match entity {
            _ if word.has("Pri[ority]") => Self::Priority(number(&text)?),
            _ if word.has("Raw[Usage]") && text == "0" => Self::ResetUsage,
            _ if word.has("Raw[Usage]") => return Err("it can only be set to 0".into()),
            SacctmgrEntity::Account | SacctmgrEntity::Qos if word.has("Des[cription]") => {
                Self::Description(replace_quotes(&text))
            }
            SacctmgrEntity::Account if word.has("O[rganization]") => {
                Self::Organization(replace_quotes(&text))
            }
            SacctmgrEntity::Account if word.has("Pa[rent]") => Self::Parent(text),
            SacctmgrEntity::User if word.has("DefaultA[ccount]") => Self::DefaultAccount(text),
            SacctmgrEntity::User if word.has("Ad[minLevel]") => Self::Level(level(&text)?),
            SacctmgrEntity::User if word.has("DefaultW[CKey]") => Self::DefaultWckey(text),
            SacctmgrEntity::User if word.has("NewN[ame]") => Self::NewName(word.value.into()),
            SacctmgrEntity::Qos if word.has("LimitF[actor]") => Self::LimitFactor(factor(&text)?),
            SacctmgrEntity::Qos if word.has("PreemptE[xemptTime]") => {
                Self::PreemptExempt(exempt(&text)?)
            }
            SacctmgrEntity::Qos if word.has("PreemptM[ode]") => Self::PreemptMode(match &*text {
                "" | "-1" => PreemptMode::Cluster,
                _ => choice(&PREEMPT_MODES, &text)?,
            }),
            SacctmgrEntity::Qos if word.has("Gra[ceTime]") => Self::Grace(grace(&text)?),
            SacctmgrEntity::Qos if word.has("UsageF[actor]") => Self::UsageFactor(factor(&text)?),
            SacctmgrEntity::Qos => return Err(SettingError::Unknown),
            _ if word.has("Com[ment]") => Self::Comment(replace_quotes(word.value)),
            _ if word.has("F[airshare] Sh[ares]") => Self::Shares(match &*text {
                "parent" => None,
                _ => Some(number(&text)?.unwrap_or(1)).filter(|&it| it != PARENT_SHARES),
            }),
            _ if word.has("DefaultQ[OS] DefQ[OS]") => Self::DefaultQos(match &*text {
                "" | "-1" => String::new(),
                name => qos(name)?,
            }),
            _ => return Err(SettingError::Unknown),
        })
    }

    /// Whether the change applies to the account or user itself, and not to its associations.
    pub fn is_personal(&self) -> bool {
        use EntityChange::*;
        matches!(
            self,
            Description(_)
                | Organization(_)
                | DefaultAccount(_)
                | Level(_)
                | Wckeys(_)
                | DefaultWckey(_)
                | NewName(_)
        )
    }
}

/// An entity that changes can be applied to. Changes for other kinds of entity are skipped.
pub trait ChangeableEntity: Sized {
    fn change(&mut self, change: &EntityChange);

    fn with(mut self, changes: &[EntityChange]) -> Self {
        changes.iter().for_each(|change| self.change(change));
        self
    }
}

impl ChangeableEntity for Account {
    fn change(&mut self, change: &EntityChange) {
        match change {
            EntityChange::Description(text) => self.description.clone_from(text),
            EntityChange::Organization(text) => self.organization.clone_from(text),
            _ => {}
        }
    }
}

impl ChangeableEntity for Person {
    fn change(&mut self, change: &EntityChange) {
        match change {
            EntityChange::DefaultAccount(name) => self.default_account.clone_from(name),
            EntityChange::Level(level) => self.set_level(*level),
            EntityChange::Wckeys(listed) => {
                // As in Slurm, a plain list adds to the user's wckeys, and an empty one changes nothing.
                let had = self.wckeys.clone();
                listed.apply(&mut self.wckeys);
                if let ListChange::Whole(given) = listed {
                    ListChange::Whole([had, given.clone()].concat()).apply(&mut self.wckeys);
                }
                if !self.wckeys.contains(&self.default_wckey) {
                    self.default_wckey = self.wckeys.first().cloned().unwrap_or_default();
                }
            }
            EntityChange::DefaultWckey(key) => {
                self.default_wckey.clone_from(key);
                let added =
                    Vec::from_iter((!key.is_empty()).then(|| (AssignmentSign::Plus, key.clone())));
                ListChange::Parts(added).apply(&mut self.wckeys);
            }
            _ => {}
        }
    }
}

impl ChangeableEntity for Association {
    fn change(&mut self, change: &EntityChange) {
        match change {
            EntityChange::Limit(key, entries) => {
                limits::apply(&mut self.limits, key.kind, entries.as_ref())
            }
            EntityChange::Shares(shares) => self.shares = *shares,
            EntityChange::Priority(priority) => self.priority = *priority,
            EntityChange::DefaultQos(name) => self.default_qos.clone_from(name),
            EntityChange::Comment(text) => self.comment.clone_from(text),
            EntityChange::Parent(name) => self.parent.clone_from(name),
            EntityChange::Qos(listed) => change_qos_list(&mut self.qos, listed),
            _ => {}
        }
    }
}

impl ChangeableEntity for Qos {
    fn change(&mut self, change: &EntityChange) {
        match change {
            EntityChange::Limit(key, entries) => {
                limits::apply(&mut self.limits, key.kind, entries.as_ref())
            }
            EntityChange::Priority(priority) => self.priority = priority.unwrap_or(0),
            EntityChange::Description(text) => self.description.clone_from(text),
            EntityChange::Flags(listed) => listed.apply(&mut self.flags),
            EntityChange::Preempt(listed) => listed.apply(&mut self.preempt),
            EntityChange::PreemptMode(mode) => self.set_preempt_mode(*mode),
            EntityChange::Grace(seconds) => self.grace_s = *seconds,
            EntityChange::UsageFactor(factor) => self.usage_factor_millionths = *factor,
            EntityChange::LimitFactor(factor) => self.limit_factor_millionths = *factor,
            EntityChange::PreemptExempt(seconds) => self.preempt_exempt_s = *seconds,
            _ => {}
        }
    }
}

impl<T: Clone + Ord> ListChange<T> {
    fn apply(&self, list: &mut Vec<T>) {
        match self {
            Self::Whole(entries) => list.clone_from(entries),
            Self::Parts(parts) => parts.iter().for_each(|(sign, entry)| {
                list.retain(|it| it != entry);
                list.extend((*sign == AssignmentSign::Plus).then(|| entry.clone()));
            }),
        }
        list.sort();
        list.dedup();
    }
}

/// Changes an association's QOS list. An explicit list is edited in place. A list that inherits
/// keeps the `+` and `-` signs, so that it goes on inheriting. The signs are also kept if an
/// explicit list would become empty, since an empty list inherits everything.
fn change_qos_list(list: &mut Vec<String>, listed: &ListChange<String>) {
    let ListChange::Parts(parts) = listed else { return listed.apply(list) };
    if list.iter().any(|name| !name.starts_with(['+', '-'])) {
        listed.apply(list);
        if !list.is_empty() {
            return;
        }
    }
    for (sign, name) in parts {
        list.retain(|it| it[1..] != *name);
        list.push(format!("{}{name}", if *sign == AssignmentSign::Plus { '+' } else { '-' }));
    }
    list.sort();
}

fn listed<T>(
    word: &RequestWord,
    read: impl Fn(&str) -> Result<T, SettingError>,
) -> Result<ListChange<T>, SettingError> {
    let mut parts = Vec::new();
    for entry in word.list().iter().filter(|entry| *entry != "-1") {
        parts.push(match (entry.strip_prefix('+'), entry.strip_prefix('-')) {
            (Some(name), _) => (AssignmentSign::Plus, read(name)?),
            (_, Some(name)) => (AssignmentSign::Minus, read(name)?),
            _ => (word.sign, read(entry)?),
        });
    }
    match parts.iter().filter(|(sign, _)| *sign == AssignmentSign::Is).count() {
        plain if plain == parts.len() && word.sign == AssignmentSign::Is => {
            Ok(ListChange::Whole(parts.into_iter().map(|(_, entry)| entry).collect()))
        }
        0 => Ok(ListChange::Parts(parts)),
        _ => Err("either every entry has + or - before it, or none has".into()),
    }
}

fn known_qos(name: &str, directory: &Associations) -> Result<String, SettingError> {
    let name = name.to_ascii_lowercase();
    if directory.qos.contains_key(&name) {
        return Ok(name);
    }
    let valid = Vec::from_iter(directory.qos.keys().cloned()).join(",");
    Err(format!("You gave a bad qos '{name}'. Valid QOS's are {valid}").into())
}

fn flag(name: &str) -> Result<i32, SettingError> {
    choice(&FLAGS, name).map(Into::into)
}

pub fn level(name: &str) -> Result<Level, SettingError> {
    choice(&LEVELS, if matches_keyword(name, "Su[perUser]") { "Admin" } else { name })
}

/// Finds the only choice whose name begins with `word`.
fn choice<T: Copy>(all: &[(&str, T)], word: &str) -> Result<T, SettingError> {
    let mut found = all.iter().filter(|(name, _)| matches_keyword(word, &format!("[{name}]")));
    match (found.next(), found.next()) {
        (Some((_, value)), None) => Ok(*value),
        _ => {
            let names = Vec::from_iter(all.iter().map(|(name, _)| *name)).join(", ");
            Err(format!("{word} is not supported; the choices are {names}").into())
        }
    }
}

fn number(text: &str) -> Result<Option<u32>, SettingError> {
    let number = (text != "-1").then(|| text.parse()).transpose();
    number.map_err(|_| "expected a whole number below 4294967296, or -1".into())
}

/// Parses seconds, or a time as `show qos` prints it.
fn grace(text: &str) -> Result<u32, SettingError> {
    let Some((minutes, seconds)) = text.rsplit_once(':') else {
        return Ok(number(text)?.unwrap_or(0));
    };
    let minutes = duration::parse_limit(&format!("{minutes}:00")).map_err(|it| it.to_string())?;
    let total = minutes.0.checked_mul(60).zip(seconds.parse().ok());
    total.and_then(|(a, b)| a.checked_add(b)).ok_or("expected seconds, or HH:MM:SS".into())
}

/// Parses minutes, or a time as `show qos` prints it.
fn exempt(text: &str) -> Result<Option<u32>, SettingError> {
    if text.matches(':').count() == 2 {
        return grace(text).map(Some);
    }
    let limit = duration::parse_limit(text).map_err(|it| it.to_string())?;
    Ok(limit.duration().map(|time| time.as_secs().try_into().unwrap_or(u32::MAX)))
}

fn factor(text: &str) -> Result<Option<u64>, SettingError> {
    match text.parse::<f64>() {
        Ok(-1.0) => Ok(None),
        Ok(factor @ 0.0..=1e6) => Ok(Some((factor * 1e6).round() as u64)),
        _ => Err("expected a number from 0 to 1000000, or -1".into()),
    }
}

/// As in Slurm, a quote becomes a backtick, so that no text can end its own quotes in a dump.
pub fn replace_quotes(text: &str) -> String {
    text.replace(['\'', '"'], "`")
}
