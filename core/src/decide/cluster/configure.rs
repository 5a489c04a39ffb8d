//! Decides a new configuration, which is accepted only if every live job keeps its partitions and
//! its resources.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::amend::Subject;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{Amend, Config, NodeConfig, Refusal, Setting, Share, User};
use muster_slurm::refusal::{Code, refuse, refuse_with};
use muster_slurm::units::JobId;
use muster_slurm::{config, shape};

use super::nodes;
use crate::decide::Decision;
use crate::index::ResourceAmounts;
use crate::state::State;

/// The most settings in one request. No line of the configuration has this many keys.
const SETTINGS: usize = 256;

pub(in crate::decide) fn configure(state: &State, mut config: Config) -> Result<Decision, Refusal> {
    config::keep_partitions(state.config(), &mut config);
    let reset = super::usage::reset_for(state, &config).filter(|_| *state.config() != config);
    let mut decision = replace(state, config)?;
    decision.events.extend(reset);
    Ok(decision)
}

pub(in crate::decide) fn replace(state: &State, config: Config) -> Result<Decision, Refusal> {
    if *state.config() == config {
        return Ok(Decision::done(Vec::new()));
    }
    let checked = config::check(&config).and_then(|()| keeps_nodes(state, &config));
    checked.map_err(|cause| refuse_with(Code::InvalidConfig, cause))?;
    keeps_partitions(state, &config).map_err(|cause| refuse_with(Code::PartitionInUse, cause))?;
    Ok(Decision::done(vec![Kind::Configured(Box::new(config))]))
}

pub(in crate::decide) fn amend(
    state: &State,
    user: &User,
    request: &Amend,
) -> Result<Decision, Refusal> {
    let subject = request.subject.as_ref().filter(|_| request.settings.len() <= SETTINGS);
    let subject = subject.ok_or_else(|| refuse(Code::Malformed))?;
    let config = config::amend(state.config(), subject, &request.settings)?;
    let is_unknown = |setting: &Setting| {
        setting.key.eq_ignore_ascii_case("QOS")
            && !setting.value.is_empty()
            && !state.directory().qos.contains_key(&setting.value.to_ascii_lowercase())
    };
    if request.settings.iter().any(is_unknown) {
        return Err(refuse(Code::InvalidQos));
    }
    match subject {
        Subject::UpdatePartition(name) if state.format() > 1 => {
            update_partition(state, config, name)
        }
        Subject::CreateNodes(_) => {
            let outages = nodes::declare_new(state, user, &config);
            let mut decision = replace(state, config)?;
            decision.events.extend(outages);
            Ok(decision)
        }
        Subject::DeleteNodes(_) => match keeps_nodes(state, &config) {
            Ok(()) => replace(state, config),
            Err(cause) => Err(refuse_with(Code::NodesBusy, cause)),
        },
        _ => replace(state, config),
    }
}

/// `config` differs from the state's only by an update of the named partition.
fn update_partition(state: &State, config: Config, name: &str) -> Result<Decision, Refusal> {
    config::check_partitions(&config).map_err(|cause| refuse_with(Code::InvalidConfig, cause))?;
    let partitions = config.partitions.into_iter().zip(&state.config().partitions);
    let updated = partitions.filter(|(new, old)| new.name == name && new != *old);
    Ok(Decision::done(updated.map(|(new, _)| Kind::PartitionUpdated(new)).collect()))
}

fn keeps_nodes(state: &State, config: &Config) -> Result<(), String> {
    let sizes: BTreeMap<_, _> = config.nodes.iter().map(|node| (&node.name, node)).collect();
    for (index, NodeConfig { name, .. }) in state.layout().nodes() {
        let runs = state.jobs_on(name).filter_map(|job| job.running());
        let shares =
            runs.flat_map(|run| &run.allocation.shares).filter(|share| share.node == *name);
        let shares: Vec<_> = shares.collect();
        if !shares.is_empty() && !sizes.get(name).is_some_and(|node| holds(node, &shares)) {
            let jobs = some_of(state.usage(index).jobs());
            return Err(format!("node {name} cannot go or shrink while it runs {jobs}"));
        }
    }
    Ok(())
}

fn holds(node: &NodeConfig, shares: &[&Share]) -> bool {
    let gpus = node.gpus.iter().map(|group| group.count).sum();
    let mut load = ResourceAmounts::default();
    let cpus = BTreeSet::from_iter(shares.iter().flat_map(|share| shape::held_cpus(share)));
    shares.iter().for_each(|share| load.add(&ResourceAmounts::of_share(share, node)));
    // A load also counts the shards of whole GPUs, so the GPUs are left out here.
    let is_known = |share: &&Share| {
        let alone = Share { counted: share.counted.clone(), ..Share::default() };
        let known: u64 = ResourceAmounts::of_share(&alone, node).counts.iter().sum();
        known == share.counted.iter().map(|it| it.count).sum::<u64>()
    };
    let has_shards = |gpu: u32| {
        let sharing = shares.iter().filter(|share| share.shared_gpu == Some(gpu));
        let used: u64 = sharing.map(|share| shape::shards(share)).sum();
        node.shards.get(gpu as usize).is_some_and(|all| used <= u64::from(*all))
    };
    cpus.last() < Some(&node.cpus)
        && shares.iter().all(|share| share.gpus.last() < Some(&gpus))
        && shares.iter().all(is_known)
        && shares.iter().filter_map(|share| share.shared_gpu).all(has_shards)
        && ResourceAmounts::capacity(node).covers(&ResourceAmounts { cpus: 0, ..load })
}

fn keeps_partitions(state: &State, config: &Config) -> Result<(), String> {
    let gone = |name: &&String| config.partitions.iter().all(|partition| partition.name != **name);
    for name in state.config().partitions.iter().map(|partition| &partition.name).filter(gone) {
        let users = state.jobs(..).filter(|job| job.spec.partitions.contains(name));
        let mut users = users.map(|job| job.id()).peekable();
        if users.peek().is_some() {
            return Err(format!("partition {name} cannot go while it has {}", some_of(users)));
        }
    }
    Ok(())
}

pub(in crate::decide) fn some_of(mut jobs: impl Iterator<Item = JobId>) -> String {
    let first: Vec<_> = jobs.by_ref().take(10).map(|job| job.to_string()).collect();
    format!("job {}{}", first.join(", "), if jobs.next().is_some() { " and others" } else { "" })
}
