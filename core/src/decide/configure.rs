//! A new configuration is taken only if every live job still has its partitions and its resources.

use muster_proto::v1::event::Kind;
use muster_proto::v1::{Config, Refusal};

use super::Decision;
use crate::refusal::{Code, refuse_with};
use crate::state::State;
use crate::units::JobId;

pub(super) fn configure(state: &State, config: Config) -> Result<Decision, Refusal> {
    if *state.config() == config {
        return Ok(Decision::done(Vec::new()));
    }
    let checked = crate::config::check(&config).and_then(|()| keeps_live_jobs(state, &config));
    checked.map_err(|cause| refuse_with(Code::InvalidConfig, cause))?;
    Ok(Decision::done(vec![Kind::Configured(config)]))
}

fn keeps_live_jobs(state: &State, config: &Config) -> Result<(), String> {
    let sizes: std::collections::BTreeMap<_, _> =
        config.nodes.iter().map(|node| (&node.name, node)).collect();
    for (index, node) in state.layout().nodes() {
        let usage = state.usage(index);
        if !usage.is_idle() && !sizes.get(&node.name).is_some_and(|size| usage.fits(size)) {
            return Err(format!(
                "node {} cannot go or shrink while it runs {}",
                node.name,
                some_of(usage.jobs())
            ));
        }
    }
    let gone = |name: &&String| config.partitions.iter().all(|partition| partition.name != **name);
    for name in state.config().partitions.iter().map(|partition| &partition.name).filter(gone) {
        let mut users = state
            .jobs(..)
            .filter(|job| job.spec.partitions.contains(name))
            .map(|job| job.id())
            .peekable();
        if users.peek().is_some() {
            return Err(format!("partition {name} cannot go while it has {}", some_of(users)));
        }
    }
    Ok(())
}

fn some_of(mut jobs: impl Iterator<Item = JobId>) -> String {
    let first: Vec<_> = jobs.by_ref().take(10).map(|job| job.to_string()).collect();
    format!("job {}{}", first.join(", "), if jobs.next().is_some() { " and others" } else { "" })
}
