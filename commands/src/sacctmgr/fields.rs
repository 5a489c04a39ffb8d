//! The columns of `sacctmgr show`. Those of limits come from the table of their keys.

use std::collections::BTreeSet;

use muster_proto::v1::limit::Kind;
use muster_proto::v1::{Account, Association, Limit, Person, Qos};
use muster_slurm::directory::{Directory, holder};

use super::change::{FLAGS, LEVELS, PREEMPT_MODES, UNSUPPORTED, name_of};
use super::limits::Key;
use super::words::spells;
use crate::table::{BLANK, Value};

/// A column is blank where a row lacks what it shows.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub directory: &'a Directory,
    pub cluster: &'a str,
    /// Whether an association shows what it inherits.
    pub inherits: bool,
    /// Whether its QOS are shown as they were given, with their signs.
    pub raw_qos: bool,
    pub indent: usize,
    pub account: Option<&'a Account>,
    pub person: Option<&'a Person>,
    pub association: Option<&'a Association>,
    pub qos: Option<&'a Qos>,
    /// Its id, its type and its name.
    pub tres: Option<(u32, &'a str, &'a str)>,
    /// The leader's host and port.
    pub control: Option<(&'a str, &'a str)>,
}

type Get = for<'a> fn(&Row<'a>) -> Option<Value<'a>>;

#[derive(Clone, Copy)]
pub enum Field {
    Plain(Get),
    Limit(&'static Key),
}

pub const ACCOUNT: &str = "Account";

/// Names, heading, width and value.
#[rustfmt::skip]
static FIELDS: &[(&str, &str, i32, Get)] = &[
    ("Ac[counts] Acct", ACCOUNT, 10, |row| {
        let name = row.account.map(|it| &it.name).or(row.association.map(|it| &it.account))?;
        Some((" ".repeat(row.indent) + name).into())
    }),
    ("Ad[minLevel]", "Admin", 9, |row| Some(name_of(&LEVELS, row.person?.level()).into())),
    ("Cl[usters]", "Cluster", 10, |row| row.association.and(Some(row.cluster.into()))),
    ("Coo[rdinators]", "Coord Accounts", 20, |row| Some(joined(row.coordination()))),
    ("ControlH[ost]", "ControlHost", 15, |row| Some(row.control?.0.into())),
    ("ControlP[ort]", "ControlPort", 12, |row| Some(row.control?.1.into())),
    ("DefaultA[ccount]", "Def Acct", 10, |row| Some((&row.person?.default_account).into())),
    ("DefaultQ[OS] DefQ[OS]", "Def QOS", 9, |row| {
        row.lineage().map(|it| &it.default_qos).find(|it| !it.is_empty()).map(Value::from)
    }),
    ("DefaultW[CKey]", "Def WCKey", 10, |_| None),
    ("Des[cription]", "Descr", 20, |row| {
        row.account.map(|it| &it.description).or(row.qos.map(|it| &it.description)).map(Value::from)
    }),
    ("Fa[irshare] Sh[ares]", "Share", 9, |row| Some(row.association?.shares.map_or("parent".into(), Value::from))),
    ("Fl[ags]", "Flags", 20, |row| Some(flags(row.qos?).into())),
    ("Gra[ceTime]", "GraceTime", 10, |row| Some(Value::Padded(row.qos?.grace_s.into()))),
    ("ID", "ID", 6, |row| row.association.map(|it| it.id).or(row.tres.map(|it| it.0)).map(Value::from)),
    ("N[ames]", "Name", 10, |row| {
        let name = row.qos.map(|it| &it.name).or(row.person.map(|it| &it.name));
        let name = name.or(row.account.map(|it| &it.name)).map(|it| &**it);
        name.or(row.tres.map(|it| it.2)).map(Value::from)
    }),
    ("O[rganization]", "Org", 20, |row| Some((&row.account?.organization).into())),
    ("ParentI[D]", "ParentID", 8, |row| {
        Some(row.directory.own(holder(row.association?)).map_or(0, |it| it.id).into())
    }),
    ("Pare[ntName]", "ParentName", 10, |row| Some((&row.association?.parent).into())),
    ("Part[itions]", "Partition", 10, |row| Some((&row.association?.partition).into())),
    ("Pre[empt]", "Preempt", 10, |row| Some(row.qos?.preempt.join(",").into())),
    ("PreemptE[xemptTime]", "PreemptExemptTime", 19, |_| None),
    ("PreemptM[ode]", "PreemptMode", 11, |row| Some(name_of(&PREEMPT_MODES, row.qos?.preempt_mode()).into())),
    ("Pri[ority]", "Priority", 10, |row| {
        row.qos.map(|it| it.priority).or_else(|| row.lineage().find_map(|it| it.priority)).map(Value::from)
    }),
    ("Q[OSLevel]", "QOS", 20, |row| Some(match row.inherits && !row.raw_qos {
        true => joined(row.directory.allowed_qos(row.association?)),
        // Not text, so that its signs are not taken for a formula's.
        false => Value::Ranked(0, joined(row.given_qos()).plain().into()),
    })),
    ("RPC", "RPC", 5, |_| None),
    ("T[ype]", "Type", 8, |row| Some(row.tres?.1.into())),
    ("UsageF[actor]", "UsageFactor", 11, |row| {
        Some(format!("{:.6}", row.qos?.usage_factor_millionths.map_or(1.0, |it| it as f64 / 1e6)).into())
    }),
    ("UsageT[hreshold]", "UsageThres", 10, |_| None),
    ("U[sers]", "User", 10, |row| {
        row.person.map(|it| &it.name).or(row.association.map(|it| &it.user)).map(Value::from)
    }),
];

impl Field {
    /// With its heading and width. What Muster does not have is never set, so its column is blank.
    pub fn named(name: &str) -> Option<(Self, String, i32)> {
        let plain = FIELDS.iter().find(|(names, ..)| spells(name, names));
        let plain =
            plain.map(|&(_, heading, width, get)| (Self::Plain(get), heading.into(), width));
        let limit =
            || Key::named(name).map(|key| (Self::Limit(key), key.heading.into(), key.width));
        let unset = || spells(name, UNSUPPORTED).then(|| (Self::Plain(|_| None), name.into(), 13));
        plain.or_else(limit).or_else(unset)
    }

    pub fn value<'a>(self, row: &Row<'a>) -> Value<'a> {
        match self {
            Self::Plain(get) => get(row).unwrap_or(BLANK),
            Self::Limit(key) => {
                let text = key.show(&row.limits(key.kind));
                text.parse::<u64>().map_or(text.into(), Value::from)
            }
        }
    }
}

impl<'a> Row<'a> {
    /// The associations whose settings it shows, the nearest first.
    fn lineage(&self) -> impl Iterator<Item = &'a Association> + use<'a> {
        let directory = self.directory;
        let all = self.association.into_iter().flat_map(move |it| directory.lineage(it));
        all.take(if self.inherits { usize::MAX } else { 1 })
    }

    /// The entries of each list, up to the nearest that takes the place of those above it.
    fn given_qos(&self) -> BTreeSet<&'a str> {
        let mut given = BTreeSet::new();
        for Association { qos, .. } in self.lineage() {
            given.extend(qos.iter().map(String::as_str));
            if qos.iter().any(|name| !name.starts_with(['+', '-'])) {
                break;
            }
        }
        given
    }

    fn limits(&self, kind: Kind) -> Vec<Limit> {
        let is_group = kind.as_str_name().starts_with("GRP_");
        let holders = self.lineage().take(if is_group { 1 } else { usize::MAX });
        let all = holders.map(|it| &it.limits).chain(self.qos.map(|it| &it.limits)).flatten();
        let mut seen = BTreeSet::new();
        all.filter(|it| it.kind() == kind && seen.insert(&it.tres)).cloned().collect()
    }

    /// The accounts that a user coordinates, or the users who coordinate an account.
    fn coordination(&self) -> BTreeSet<&'a str> {
        let directory = self.directory;
        if let Some(person) = self.person {
            let theirs =
                directory.accounts.keys().filter(|it| directory.coordinates(&person.name, it));
            return theirs.map(|it| &**it).collect();
        }
        let own = self.account.and_then(|it| directory.own(&it.name));
        let above = own.into_iter().flat_map(|it| directory.lineage(it));
        let accounts = above.filter_map(|it| directory.accounts.get(&it.account));
        accounts.flat_map(|it| &it.coordinators).map(|it| &**it).collect()
    }
}

fn joined<'a>(names: BTreeSet<&str>) -> Value<'a> {
    Vec::from_iter(names).join(",").into()
}

pub fn flags(qos: &Qos) -> String {
    let set = FLAGS.iter().filter(|(_, flag)| qos.flags.contains(&(*flag).into()));
    Vec::from_iter(set.map(|(name, _)| *name)).join(",")
}

pub fn shares(association: &Association) -> String {
    association.shares.map_or("parent".into(), |shares| shares.to_string())
}
