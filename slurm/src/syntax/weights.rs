//! The value of `TRESBillingWeights`, such as `CPU=0.278,Mem=0.0522G,GRES/gpu=2.5`.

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

fn weight(entry: &str) -> Option<Weight> {
    let (name, text) = entry.split_once('=')?;
    let tres = match name.split_once('/') {
        Some((kind, name)) if kind.eq_ignore_ascii_case("license") => format!("license/{name}"),
        Some((kind, _)) if kind.eq_ignore_ascii_case("gres") => name.to_ascii_lowercase(),
        _ => look_up(&[("cpu", "cpu"), ("mem", "mem"), ("node", "node")], name)?.to_owned(),
    };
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

/// The billing of `tres`, in millionths. Without weights, a job is billed for its CPUs.
/// `bills_the_most` is `PriorityFlags=MAX_TRES`.
pub fn price(weights: &[Weight], bills_the_most: bool, tres: &Tres) -> u128 {
    if weights.is_empty() {
        return tres.get("cpu") * MILLION;
    }
    let mut on_nodes = 0_u128;
    let mut licenses = 0_u128;
    for weight in weights {
        let cost = tres.get(&weight.tres).saturating_mul(weight.billionths) / weight.per;
        match (weight.tres.starts_with("license/"), bills_the_most) {
            (true, _) => licenses = licenses.saturating_add(cost),
            (false, true) => on_nodes = on_nodes.max(cost),
            (false, false) => on_nodes = on_nodes.saturating_add(cost),
        }
    }
    on_nodes.saturating_add(licenses) / (BILLION / MILLION)
}
