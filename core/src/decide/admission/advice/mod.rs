//! Advice for the owner of a refused job. The advice is printed after Slurm's message and changes
//! no decision.

mod shortfall;

use std::collections::BTreeSet;

use muster_proto::v1::{JobSpec, NodeConfig, Resources, User};
use muster_slurm::refusal::Code;
use muster_slurm::syntax::{constraint, gres};
use muster_slurm::units::Uid;

use crate::index::{Partition, admits};
use crate::state::State;

/// The most names, or partitions, that the advice lists.
const NAMED: usize = 5;
/// How many characters of a name are compared and printed.
const SIGNIFICANT: usize = 64;

/// `spec` has the defaults that were filled in before the refusal. Unless `is_timed`, its time
/// limit is a default.
pub(in crate::decide) fn advise(
    state: &State,
    owner: &User,
    spec: &JobSpec,
    is_timed: bool,
    code: Code,
) -> Vec<String> {
    let layout = state.layout();
    let nothing = Resources::default();
    let asked = spec.resources.as_ref().unwrap_or(&nothing);
    let nodes = || layout.nodes().map(|(_, node)| node);
    let advice = match code {
        Code::InvalidPartition => {
            let is_missing = |name: &&String| layout.find_partition(name).is_none();
            let names = shown(state).map(|it| &*it.config.name).collect();
            unknown("partition", spec.partitions.iter().filter(is_missing), names)
        }
        Code::InvalidAccount => account(state, owner, spec),
        Code::InvalidQos => qos(state, spec),
        Code::InvalidFeature => match constraint::parse(&asked.constraint) {
            Err(expected) => Some(expected.to_string()),
            Ok(_) => {
                let names = nodes().flat_map(|node| &node.features).map(String::as_str).collect();
                unknown("feature", constraint::features(&asked.constraint), names)
            }
        },
        Code::InvalidGres => {
            let names = nodes().flat_map(resource_names).collect();
            unknown("generic resource", asked.counted.iter().map(|it| &it.name), names)
        }
        Code::InvalidLicense => licenses(state, spec),
        Code::InvalidReservation => {
            let open = state.reservations().filter(|it| admits(state, it, owner, spec));
            unknown("reservation for you", [&spec.reservation], open.map(|it| &*it.name).collect())
        }
        Code::InvalidNodeName => named_nodes(state, asked),
        Code::NoSuchNodes | Code::TooManyCpus | Code::InvalidNodeCount | Code::InvalidTimeLimit => {
            return shortfall::advise(state, Uid(owner.uid), spec, is_timed);
        }
        _ => None,
    };
    Vec::from_iter(advice)
}

fn shown(state: &State) -> impl Iterator<Item = &Partition> {
    state.layout().partitions().iter().filter(|partition| !partition.config.hidden)
}

fn resource_names(node: &NodeConfig) -> impl Iterator<Item = &str> {
    let others = node.resources.iter().flat_map(|it| &it.has).map(|it| &*it.name);
    others.chain((!node.gpus.is_empty()).then_some(gres::GPU))
}

/// Advice about the first name in `asked` that is not among `names`.
fn unknown(
    kind: &str,
    asked: impl IntoIterator<Item = impl AsRef<str>>,
    names: BTreeSet<&str>,
) -> Option<String> {
    let asked = asked.into_iter().find(|name| !names.contains(name.as_ref()))?;
    let asked = asked.as_ref();
    Some(format!("there is no {kind} '{asked:.SIGNIFICANT$}'; {}", nearest(asked, names)))
}

/// Suggests the names that a typo would explain, or else the first few of all names.
fn nearest(asked: &str, names: BTreeSet<&str>) -> String {
    let plain = |name: &str| format!("{name:.SIGNIFICANT$}").to_lowercase();
    let asked = plain(asked);
    let distance = |name: &str| match plain(name) {
        name if name == asked => 0,
        name if name.contains(&asked) || asked.contains(&name) => 1,
        name => strsim::osa_distance(&asked, &name),
    };
    let ranked = BTreeSet::from_iter(names.iter().map(|name| (distance(name), *name)));
    let Some(&(least, _)) = ranked.first() else { return "there are none".into() };
    let is_typo = least <= asked.len().div_ceil(3);
    let chosen = ranked.iter().filter(|(distance, _)| !is_typo || *distance == least).take(NAMED);
    let chosen = Vec::from_iter(chosen.map(|(_, name)| *name));
    match (is_typo, names.len() - chosen.len()) {
        (true, _) => format!("did you mean {}?", chosen.join(" or ")),
        (false, 0) => format!("choose from {}", chosen.join(", ")),
        (false, more) => format!("choose from {} and {more} more", chosen.join(", ")),
    }
}

/// Suggests only the owner's accounts, since other accounts may be private.
fn account(state: &State, owner: &User, JobSpec { account, .. }: &JobSpec) -> Option<String> {
    let own = state.directory().associations().filter(|it| it.user == owner.name);
    let own = BTreeSet::from_iter(own.filter(|it| !it.user.is_empty()).map(|it| &*it.account));
    Some(if !state.config().enforce_associations || own.contains(&**account) {
        format!("the account {account:.SIGNIFICANT$} may not use this partition")
    } else if own.is_empty() {
        format!("{} is in no account; `sacctmgr add user` puts a user in one", owner.name)
    } else {
        format!(
            "{} is in no account '{account:.SIGNIFICANT$}'; {}",
            owner.name,
            nearest(account, own)
        )
    })
}

fn qos(state: &State, spec: &JobSpec) -> Option<String> {
    let directory = state.directory();
    match directory.association(spec.association).filter(|_| state.config().enforce_qos) {
        Some(own) => unknown("QOS for this account", [&spec.qos], directory.allowed_qos(own)),
        None => unknown("QOS", [&spec.qos], directory.qos.keys().map(String::as_str).collect()),
    }
}

fn licenses(state: &State, spec: &JobSpec) -> Option<String> {
    let all = &state.config().licenses;
    let asked = &spec.licenses;
    let names = all.iter().map(|it| &*it.name).collect();
    unknown("licence", asked.iter().map(|it| &it.name), names).or_else(|| {
        let wanted = state.layout().licenses(asked);
        let (kind, has) =
            all.iter().enumerate().find(|(kind, has)| wanted.count(*kind) > has.count)?;
        let name = &has.name;
        let count = has.count;
        Some(format!(
            "it needs {} of the licence {name}, and there are {count}",
            wanted.count(kind)
        ))
    })
}

fn named_nodes(state: &State, asked: &Resources) -> Option<String> {
    let layout = state.layout();
    let lists = [&asked.required_nodes, &asked.excluded_nodes];
    let [required, excluded] = lists.map(|list| layout.resolve(list).unwrap_or_default());
    if let Some(name) = required.unknown.as_ref().or(excluded.unknown.as_ref()) {
        return Some(format!("there is no node '{name:.SIGNIFICANT$}'; `sinfo -N` lists them"));
    }
    let both = required.first_shared(&excluded)?;
    Some(format!("{} is both required and excluded", layout.node(both).name))
}
