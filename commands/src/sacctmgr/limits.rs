//! The keys of limits, with their other names, and how their values are read and written.

use muster_proto::v1::Limit;
use muster_proto::v1::limit::Kind::{self, *};
use muster_slurm::associations::keywords::show_limit;
use muster_slurm::syntax::{duration, size};
use muster_slurm::units::Minutes;

use super::words::matches_keyword;

#[derive(Debug)]
pub struct LimitKeyword {
    pub kind: Kind,
    names: &'static str,
    pub heading: &'static str,
    pub width: i32,
    form: LimitSyntax,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum LimitSyntax {
    Count,
    Time,
    /// Such as `cpu=8,mem=2G`.
    List,
    /// One entry of a TRES list, under a keyword of its own such as `GrpCPUs`.
    Entry(&'static str),
}

use LimitSyntax::{Count, Entry, List, Time};

const fn key(
    kind: Kind,
    names: &'static str,
    heading: &'static str,
    width: i32,
    form: LimitSyntax,
) -> LimitKeyword {
    LimitKeyword { kind, names, heading, width, form }
}

/// The first keyword of each kind covers the whole limit, and later ones are aliases or single
/// entries.
#[rustfmt::skip]
static KEYS: &[LimitKeyword] = &[
    key(GrpJobs, "GrpJ[obs]", "GrpJobs", 7, Count),
    key(GrpJobsAccrue, "GrpJobsA[ccrue]", "GrpJobsAccrue", 13, Count),
    key(GrpSubmitJobs, "GrpS[ubmitJobs]", "GrpSubmit", 9, Count),
    key(GrpTres, "GrpT[RES]", "GrpTRES", 13, List),
    key(GrpTresMins, "GrpTRESM[ins]", "GrpTRESMins", 13, List),
    key(GrpTresRunMins, "GrpTRESR[unMins]", "GrpTRESRunMins", 13, List),
    key(GrpWall, "GrpW[all]", "GrpWall", 11, Time),
    key(MaxJobsAccruePerAccount, "MaxJobsAccruePerA[ccount] MaxJobsAccruePA", "MaxJobsAccruePA", 15, Count),
    key(MaxJobsAccrue, "MaxJobsA[ccrue]", "MaxJobsAccrue", 13, Count),
    key(MaxJobsAccrue, "MaxJobsAccruePerU[ser] MaxJobsAccruePU", "MaxJobsAccruePU", 15, Count),
    key(MaxJobsPerAccount, "MaxJobsPerA[ccount] MaxJobsPA", "MaxJobsPA", 9, Count),
    key(MaxJobs, "MaxJ[obs]", "MaxJobs", 7, Count),
    key(MaxJobs, "MaxJobsPerU[ser] MaxJobsPU", "MaxJobsPU", 9, Count),
    key(MaxSubmitJobsPerAccount, "MaxSubmitJobsPerA[ccount] MaxSubmitJobsPA MaxSubmitPA", "MaxSubmitPA", 11, Count),
    key(MaxSubmitJobs, "MaxS[ubmitJobs]", "MaxSubmit", 9, Count),
    key(MaxSubmitJobs, "MaxSubmitJobsPerU[ser] MaxSubmitJobsPU MaxSubmitPU", "MaxSubmitPU", 11, Count),
    key(MaxTresPerAccount, "MaxTRESPerA[ccount] MaxTRESPA", "MaxTRESPA", 13, List),
    key(MaxTres, "MaxT[RESPerJob] MaxTRESPJ", "MaxTRES", 13, List),
    key(MaxTresPerNode, "MaxTRESPerN[ode] MaxTRESPN", "MaxTRESPerNode", 14, List),
    key(MaxTresPerUser, "MaxTRESPerU[ser] MaxTRESPU", "MaxTRESPU", 13, List),
    key(MinTres, "MinT[RESPerJob]", "MinTRES", 13, List),
    key(MaxTresMins, "MaxTRESM[insPerJob] MaxTRESMinsPJ", "MaxTRESMins", 13, List),
    key(MaxTresRunMinsPerAccount, "MaxTRESRunMinsPerA[ccount] MaxTRESRunMinsPA", "MaxTRESRunMinsPA", 16, List),
    key(MaxTresRunMinsPerUser, "MaxTRESRunMinsPerU[ser] MaxTRESRunMinsPU", "MaxTRESRunMinsPU", 16, List),
    key(MaxWall, "MaxW[allDurationPerJob]", "MaxWall", 11, Time),
    key(GrpTres, "GrpC[PUs]", "GrpCPUs", 8, Entry("cpu")),
    key(GrpTres, "GrpM[emory]", "GrpMem", 7, Entry("mem")),
    key(GrpTres, "GrpN[odes]", "GrpNodes", 8, Entry("node")),
    key(GrpTresMins, "GrpCPUM[ins]", "GrpCPUMins", 11, Entry("cpu")),
    key(GrpTresRunMins, "GrpCPUR[unMins]", "GrpCPURunMins", 13, Entry("cpu")),
    key(MaxTres, "MaxC[PUsPerJob]", "MaxCPUs", 8, Entry("cpu")),
    key(MaxTres, "MaxN[odesPerJob]", "MaxNodes", 8, Entry("node")),
    key(MaxTresMins, "MaxCPUM[insPerJob]", "MaxCPUMins", 11, Entry("cpu")),
    key(MaxTresPerUser, "MaxCPUsPerU[ser] MaxCPUsPU", "MaxCPUsPU", 9, Entry("cpu")),
    key(MaxTresPerUser, "MaxNodesPerU[ser] MaxNodesPU", "MaxNodesPU", 10, Entry("node")),
    key(MinTres, "MinC[PUsPerJob]", "MinCPUs", 8, Entry("cpu")),
];

const COUNTS: &str = "expected a whole number, or -1 for none";

/// Each resource of a limit, with its new value. `None` clears the entry.
pub type LimitEntries = Vec<(String, Option<u64>)>;

impl LimitKeyword {
    pub fn named(word: &str) -> Option<&'static Self> {
        KEYS.iter().find(|key| matches_keyword(word, key.names))
    }

    pub fn of(kind: Kind) -> &'static Self {
        KEYS.iter().find(|key| key.kind == kind).expect("every kind has a key")
    }

    /// Parses a limit's value. `-1` clears the limit, and in place of a list it clears every entry.
    pub fn parse(&self, text: &str) -> Result<Option<LimitEntries>, String> {
        let one = |tres: &str, value| Ok(Some(vec![(tres.into(), value)]));
        match self.form {
            Count => one("", amount("", text)?),
            Entry(tres) => one(tres, amount(tres, text)?),
            Time => {
                let limit = duration::parse_limit(text).map_err(|expected| expected.to_string())?;
                one("", (limit != Minutes::UNLIMITED).then_some(limit.0.into()))
            }
            List if matches!(text, "" | "-1") => Ok(None),
            List => text.split(',').map(entry).collect::<Result<_, _>>().map(Some),
        }
    }

    /// The keyword's number among `limits`. A list has none.
    pub fn number(&self, limits: &[Limit]) -> Option<u64> {
        let tres = if let Entry(tres) = self.form { tres } else { "" };
        limits
            .iter()
            .find(|limit| limit.kind() == self.kind && limit.tres == tres)
            .map(|it| it.value)
    }

    /// Writes the limit's value, which is empty if the limit is not set.
    pub fn show(&self, limits: &[Limit]) -> String {
        match self.form {
            Entry(_) => self.number(limits).map(|count| count.to_string()).unwrap_or_default(),
            Count | Time | List => show_limit(self.kind, limits),
        }
    }

    pub fn is_list(&self) -> bool {
        self.form == List
    }

    /// The keyword's first name in full, without a trailing `PerJob` or `Duration`.
    pub fn label(&self) -> String {
        let name = self.names.split(' ').next().unwrap_or_default().replace(['[', ']'], "");
        name.trim_end_matches("PerJob").trim_end_matches("Duration").into()
    }
}

/// One key for each kind.
pub fn kinds() -> impl Iterator<Item = &'static LimitKeyword> {
    KEYS.iter().filter(|key| std::ptr::eq(*key, LimitKeyword::of(key.kind)))
}

pub fn apply(limits: &mut Vec<Limit>, kind: Kind, entries: Option<&LimitEntries>) {
    let is_named = |tres: &String| entries.is_none_or(|all| all.iter().any(|it| it.0 == *tres));
    limits.retain(|limit| limit.kind() != kind || !is_named(&limit.tres));
    // Of two entries for one resource, the later counts.
    let last = std::collections::BTreeMap::from_iter(entries.into_iter().flatten().cloned());
    let set = last.into_iter().filter_map(|(tres, value)| Some((tres, value?)));
    limits.extend(set.map(|(tres, value)| Limit { kind: kind.into(), tres, value }));
    limits.sort_by(|a, b| (a.kind, &a.tres).cmp(&(b.kind, &b.tres)));
}

fn entry(text: &str) -> Result<(String, Option<u64>), String> {
    let (name, value) = text.split_once('=').ok_or("expected a list such as cpu=8,mem=2G")?;
    let name = name.trim();
    let tres = match name.split_once('/') {
        Some((kind, rest)) if matches_keyword(kind, "gres") && !rest.is_empty() => {
            name.to_ascii_lowercase()
        }
        Some((kind, rest)) if matches_keyword(kind, "license") && !rest.is_empty() => {
            format!("license/{rest}")
        }
        None if matches_keyword(name, "cpu mem node billing") => name.to_ascii_lowercase(),
        _ => {
            return Err(format!(
                "{name} is not cpu, mem, node, billing, gres/NAME or license/NAME"
            ));
        }
    };
    let value = amount(&tres, value.trim())?;
    Ok((tres, value))
}

fn amount(tres: &str, text: &str) -> Result<Option<u64>, String> {
    match (tres, text) {
        (_, "-1") => Ok(None),
        ("mem", _) => memory(text).map(Some),
        ("", _) => text.parse().map(Some).map_err(|_| COUNTS.into()),
        _ => count(text).map(Some).ok_or(COUNTS.into()),
    }
}

/// As in Slurm, `2K` of any resource is 2048.
fn count(text: &str) -> Option<u64> {
    let (digits, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let power =
        ["", "K", "M", "G", "T", "P"].iter().position(|it| it.eq_ignore_ascii_case(unit))?;
    digits.parse::<u64>().ok()?.checked_mul(1 << (10 * power))
}

/// Parses every size that `size::format` writes, including halves and the unit `P`.
fn memory(text: &str) -> Result<u64, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let parse = |text: &str| size::parse(text).map(|it| it.0).map_err(|it| it.to_string());
    let (unit, times) = if matches_keyword(unit, "P") { ("T", 1024) } else { (unit, 1) };
    let mib = match number.strip_suffix(".50").or(number.strip_suffix(".5")) {
        Some(whole) => {
            parse(&format!("{whole}{unit}"))? * times + parse(&format!("{times}{unit}"))? / 2
        }
        None => parse(&format!("{number}{unit}"))? * times,
    };
    Ok(mib)
}
