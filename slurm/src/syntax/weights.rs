//! The values of `TRESBillingWeights` and `PriorityWeightTRES`, such as
//! `CPU=0.278,Mem=0.0522G,GRES/gpu=2.5`.

use std::collections::BTreeMap;

use muster_proto::v1::Config;

use super::{ExpectedSyntax, look_up, number};
use crate::tres::{BILLION, MILLION, Tres};

const FORMS: ExpectedSyntax =
    ExpectedSyntax("weights such as CPU=1,Mem=0.25G,GRES/gpu=2.5, with up to nine decimals");
/// Each suffix with its multiplier and divisor: first for a weight of memory, then for any other
/// weight.
const SUFFIXES: [(&str, [(u128, u128); 2]); 5] = [
    ("", [(1, 1), (1, 1)]),
    ("K", [(1 << 10, 1), (1, 1 << 10)]),
    ("M", [(1, 1), (1, 1 << 20)]),
    ("G", [(1, 1 << 10), (1, 1 << 30)]),
    ("T", [(1, 1 << 20), (1, 1 << 40)]),
];

/// The billing weight of one TRES: `per` units of the TRES cost `billionths`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Weight {
    pub tres: String,
    pub billionths: u128,
    pub per: u128,
}

pub fn parse(list: &str) -> Result<Vec<Weight>, ExpectedSyntax> {
    let entries = list.split(',').map(str::trim).filter(|entry| !entry.is_empty());
    entries.map(weight).collect::<Option<_>>().ok_or(FORMS)
}

/// The weight of one TRES in a job's priority.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PriorityWeight {
    pub weight: Weight,
    pub is_negative: bool,
}

impl PriorityWeight {
    /// The points of priority for a factor. Both are in billionths.
    pub fn points(&self, factor: u64) -> i128 {
        let Weight { billionths, per, .. } = self.weight;
        let points = (billionths.saturating_mul(factor.into()) / per / BILLION).cast_signed();
        if self.is_negative { -points } else { points }
    }
}

/// Parses `PriorityWeightTRES`, by the name of each TRES. Those that no job can ask for are left out.
pub fn of_priority(list: &str) -> Result<BTreeMap<String, PriorityWeight>, ExpectedSyntax> {
    const MEASURED: [&str; 6] = ["bb", "energy", "fs", "ic", "pages", "vmem"];
    let mut all = BTreeMap::new();
    for entry in list.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
        let (name, text) = entry.split_once('=').ok_or(FORMS)?;
        let figure = text.strip_prefix('-').unwrap_or(text);
        let kind = name.split_once('/').map_or(name, |(kind, _)| kind).to_ascii_lowercase();
        let weight = match &*kind {
            "billing" => weigh(kind, figure),
            kind if MEASURED.contains(&kind) => continue,
            _ => weight(&format!("{name}={figure}")),
        };
        let weight = weight.ok_or(FORMS)?;
        all.insert(weight.tres.clone(), PriorityWeight { weight, is_negative: figure != text });
    }
    Ok(all)
}

fn weight(entry: &str) -> Option<Weight> {
    let (name, text) = entry.split_once('=')?;
    let tres = match name.split_once('/') {
        Some((kind, name)) if kind.eq_ignore_ascii_case("license") => format!("license/{name}"),
        Some((kind, _)) if kind.eq_ignore_ascii_case("gres") => name.to_ascii_lowercase(),
        _ => look_up(&[("cpu", "cpu"), ("mem", "mem"), ("node", "node")], name)?.to_owned(),
    };
    weigh(tres, text)
}

fn weigh(tres: String, text: &str) -> Option<Weight> {
    let figure = text.trim_end_matches(char::is_alphabetic);
    let (times, per) = look_up(&SUFFIXES, &text[figure.len()..])?[usize::from(tres != "mem")];
    let (whole, decimals) = figure.split_once('.').unwrap_or((figure, ""));
    (decimals.len() <= 9 && figure.len() > usize::from(figure.contains('.'))).then_some(())?;
    let whole = number::<u32>(&format!("0{whole}"))?;
    let decimals = number::<u32>(&format!("{decimals:0<9}"))?;
    Some(Weight {
        tres,
        billionths: (u128::from(whole) * BILLION + u128::from(decimals)) * times,
        per,
    })
}

/// How the prices of a job's resources make its bill. Licences are always added.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BillingRule {
    #[default]
    Sum,
    /// `PriorityFlags=MAX_TRES`: the highest price.
    Most,
    /// `PriorityFlags=MAX_TRES_GRES`: the highest price of those that are not a GRES's, plus all
    /// that are.
    MostAndGres,
}

impl BillingRule {
    pub fn of(config: &Config) -> Self {
        match config.priorities.and_then(|it| it.flags) {
            Some(flags) if flags.max_tres_gres => Self::MostAndGres,
            _ if config.bills_the_most => Self::Most,
            _ => Self::Sum,
        }
    }

    fn adds(self, tres: &str) -> bool {
        match self {
            Self::Sum => true,
            Self::Most => tres.starts_with("license/"),
            Self::MostAndGres => tres.starts_with("license/") || tres.starts_with("gres/"),
        }
    }
}

/// The billing of `tres`, in millionths. Without weights, a job is billed for its CPUs.
pub fn price(weights: &[Weight], rule: BillingRule, tres: &Tres) -> u128 {
    if weights.is_empty() {
        return tres.get("cpu") * MILLION;
    }
    let mut highest = 0_u128;
    let mut added = 0_u128;
    for weight in weights {
        let cost = tres.get(&weight.tres).saturating_mul(weight.billionths) / weight.per;
        match rule.adds(&weight.tres) {
            true => added = added.saturating_add(cost),
            false => highest = highest.max(cost),
        }
    }
    highest.saturating_add(added) / (BILLION / MILLION)
}
