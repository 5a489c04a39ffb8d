//! The columns of `sacctmgr show`. The columns of limits come from the table in `limits`.

use std::collections::BTreeSet;

use muster_proto::v1::limit::Kind;
use muster_proto::v1::{Account, Association, Limit, Person, Qos};
use muster_slurm::associations::{Associations, parent_account};

use super::change::{FLAGS, LEVELS, PREEMPT_MODES, UNSUPPORTED, name_of};
use super::limits::LimitKeyword;
use super::words::matches_keyword;
use crate::accounting::association_tree::lineage;
use crate::accounting::qos_ids::QosIds;
use crate::table::{BLANK, CellValue};

/// One row of `sacctmgr show`. A column is blank if the row lacks the part that the column shows.
#[derive(Clone, Copy)]
pub struct EntityRow<'a> {
    pub directory: &'a Associations,
    pub cluster: &'a str,
    pub qos_ids: &'a QosIds,
    /// Whether an association shows what it inherits.
    pub inherits: bool,
    /// Whether the association's QOS are shown as they were given, with their signs.
    pub raw_qos: bool,
    pub indent: usize,
    pub account: Option<&'a Account>,
    pub person: Option<&'a Person>,
    pub association: Option<&'a Association>,
    pub qos: Option<&'a Qos>,
    pub tres: Option<ListedTres<'a>>,
    pub wckey: Option<&'a str>,
    pub problem: Option<&'static str>,
    /// The leader's host and port.
    pub control: Option<(&'a str, &'a str)>,
}

/// A trackable resource. The full name `gres/gpu` has the kind `gres` and the name `gpu`.
#[derive(Clone, Copy)]
pub struct ListedTres<'a> {
    pub id: u64,
    pub full_name: &'a str,
    pub kind: &'a str,
    pub name: &'a str,
}

type EntityGetter = for<'a> fn(&EntityRow<'a>) -> Option<CellValue<'a>>;

#[derive(Clone, Copy)]
pub enum EntityField {
    Plain(EntityGetter),
    Limit(&'static LimitKeyword),
}

pub const ACCOUNT: &str = "Account";

/// Each field's names, heading, width and getter.
#[rustfmt::skip]
static FIELDS: &[(&str, &str, i32, EntityGetter)] = &[
    ("Ac[counts] Acct", ACCOUNT, 10, |row| {
        let name = row.account.map(|it| &it.name).or(row.association.map(|it| &it.account))?;
        Some((" ".repeat(row.indent) + name).into())
    }),
    ("Ad[minLevel]", "Admin", 9, |row| Some(name_of(&LEVELS, row.person?.level()).into())),
    ("Cl[usters]", "Cluster", 10, |row| (row.association.is_some() || row.wckey.is_some()).then(|| row.cluster.into())),
    ("Com[ment]", "Comment", 30, |row| Some((&row.association?.comment).into())),
    ("Coo[rdinators]", "Coord Accounts", 20, |row| Some(joined(row.coordination()))),
    ("ControlH[ost]", "ControlHost", 15, |row| Some(row.control?.0.into())),
    ("ControlP[ort]", "ControlPort", 12, |row| Some(row.control?.1.into())),
    ("DefaultA[ccount]", "Def Acct", 10, |row| Some((&row.person?.default_account).into())),
    ("DefaultQ[OS] DefQ[OS]", "Def QOS", 9, |row| {
        row.lineage().map(|it| &it.default_qos).find(|it| !it.is_empty()).map(CellValue::from)
    }),
    ("DefaultW[CKey]", "Def WCKey", 10, |row| Some((&row.person?.default_wckey).into())),
    ("Des[cription]", "Descr", 20, |row| {
        row.account.map(|it| &it.description).or(row.qos.map(|it| &it.description)).map(CellValue::from)
    }),
    ("Fa[irshare] Sh[ares]", "Share", 9, |row| Some(row.association?.shares.map_or("parent".into(), CellValue::from))),
    ("Fl[ags]", "Flags", 20, |row| Some(flags(row.qos?).into())),
    ("Gra[ceTime]", "GraceTime", 10, |row| Some(CellValue::Padded(row.qos?.grace_s.into()))),
    ("ID", "ID", 6, |row| {
        let id = row.association.map(|it| it.id).or(row.qos.map(|it| row.qos_ids.id(&it.name)));
        id.map(u64::from).or(row.tres.map(|it| it.id)).map(CellValue::from)
    }),
    ("LimitF[actor]", "LimitFactor", 11, |row| Some(format!("{:.6}", row.qos?.limit_factor_millionths? as f64 / 1e6).into())),
    ("Lin[eage]", "Lineage", -20, |row| Some(lineage(row.directory, row.association?).into())),
    ("N[ames]", "Name", 10, |row| {
        let name = row.qos.map(|it| &it.name).or(row.person.map(|it| &it.name));
        let name = name.or(row.account.map(|it| &it.name)).map(|it| &**it);
        name.or(row.tres.map(|it| it.name)).map(CellValue::from)
    }),
    ("O[rganization]", "Org", 20, |row| Some((&row.account?.organization).into())),
    ("ParentI[D]", "ParentID", 8, |row| {
        Some(row.directory.own(parent_account(row.association?)).map_or(0, |it| it.id).into())
    }),
    ("Pare[ntName]", "ParentName", 10, |row| Some((&row.association?.parent).into())),
    ("Part[itions]", "Partition", 10, |row| Some((&row.association?.partition).into())),
    ("Pre[empt]", "Preempt", 10, |row| Some(row.qos?.preempt.join(",").into())),
    ("PreemptE[xemptTime]", "PreemptExemptTime", 19, |row| Some(CellValue::Padded(row.qos?.preempt_exempt_s?.into()))),
    ("PreemptM[ode]", "PreemptMode", 11, |row| Some(name_of(&PREEMPT_MODES, row.qos?.preempt_mode()).into())),
    ("Pri[ority]", "Priority", 10, |row| {
        row.qos.map(|it| it.priority).or_else(|| row.lineage().find_map(|it| it.priority)).map(CellValue::from)
    }),
    ("Q[OSLevel]", "QOS", 20, |row| Some(match row.inherits && !row.raw_qos {
        true => joined(row.directory.allowed_qos(row.association?)),
        // The value is not `Text`, so that its signs are not mistaken for a spreadsheet formula.
        false => CellValue::Ranked(0, joined(row.given_qos()).plain().into()),
    })),
    ("RPC", "RPC", 5, |_| None),
    ("T[ype]", "Type", 8, |row| Some(row.tres?.kind.into())),
    ("UsageF[actor]", "UsageFactor", 11, |row| {
        Some(format!("{:.6}", row.qos?.usage_factor_millionths.map_or(1.0, |it| it as f64 / 1e6)).into())
    }),
    ("UsageT[hreshold]", "UsageThres", 10, |_| None),
    ("U[sers]", "User", 10, |row| {
        row.person.map(|it| &it.name).or(row.association.map(|it| &it.user)).map(CellValue::from)
    }),
    ("Pro[blem]", "Problem", 40, |row| row.problem.map(CellValue::from)),
    ("W[CKeys]", "WCKey", 10, |row| Some(row.wckey.map_or(row.person?.wckeys.join(","), String::from).into())),
];

impl EntityField {
    /// Finds a field, with its heading and width. The column of a setting that Muster lacks is
    /// blank.
    pub fn named(name: &str) -> Option<(Self, String, i32)> {
        let plain = FIELDS.iter().find(|(names, ..)| matches_keyword(name, names));
        let plain =
            plain.map(|&(_, heading, width, get)| (Self::Plain(get), heading.into(), width));
        let limit = || {
            LimitKeyword::named(name).map(|key| (Self::Limit(key), key.heading.into(), key.width))
        };
        let unset =
            || matches_keyword(name, UNSUPPORTED).then(|| (Self::Plain(|_| None), name.into(), 13));
        plain.or_else(limit).or_else(unset)
    }

    pub fn value<'a>(self, row: &EntityRow<'a>) -> CellValue<'a> {
        match self {
            Self::Plain(get) => get(row).unwrap_or(BLANK),
            Self::Limit(key) => {
                let text = key.show(&row.limits(key.kind));
                text.parse::<u64>().map_or(text.into(), CellValue::from)
            }
        }
    }
}

impl<'a> EntityRow<'a> {
    /// The associations whose settings the row shows, the nearest first.
    fn lineage(&self) -> impl Iterator<Item = &'a Association> + use<'a> {
        let directory = self.directory;
        let all = self.association.into_iter().flat_map(move |it| directory.lineage(it));
        all.take(if self.inherits { usize::MAX } else { 1 })
    }

    /// The entries of the QOS lists, from this association up to the nearest explicit list.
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
        all.filter(|limit| limit.kind() == kind && seen.insert(&limit.tres)).cloned().collect()
    }

    /// The accounts that a user coordinates, or the users who coordinate an account.
    fn coordination(&self) -> BTreeSet<&'a str> {
        let directory = self.directory;
        if let Some(person) = self.person {
            let theirs = directory
                .accounts
                .keys()
                .filter(|account| directory.coordinates(&person.name, account));
            return theirs.map(|it| &**it).collect();
        }
        let own = self.account.and_then(|it| directory.own(&it.name));
        let above = own.into_iter().flat_map(|it| directory.lineage(it));
        let accounts = above.filter_map(|ancestor| directory.accounts.get(&ancestor.account));
        accounts.flat_map(|it| &it.coordinators).map(|it| &**it).collect()
    }
}

fn joined<'a>(names: BTreeSet<&str>) -> CellValue<'a> {
    Vec::from_iter(names).join(",").into()
}

pub fn flags(qos: &Qos) -> String {
    let set = FLAGS.iter().filter(|(_, flag)| qos.flags.contains(&(*flag).into()));
    Vec::from_iter(set.map(|(name, _)| *name)).join(",")
}

pub fn shares(association: &Association) -> String {
    association.shares.map_or("parent".into(), |shares| shares.to_string())
}
