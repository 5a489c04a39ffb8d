//! Undoes a drain or a change of the configuration. Each node and each partition goes back by itself,
//! so a later change of another is no conflict.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use imbl::OrdMap;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{Config, NodeConfig, NodeRemarks, Outage, PowerSaving, Refusal};
use muster_slurm::config;
use muster_slurm::refusal::{Code, refuse, refuse_with};
use muster_slurm::syntax::{counted, hostlist};

use super::report::UndoReport;
use super::trace::{ChangeTrace, EventSource};
use super::{Reversal, refuse_undo};
use crate::decide::cluster::configure;
use crate::decide::outage::node_changed;
use crate::decide::power::wishes;
use crate::decide::select::CommandContext;
use crate::facts::{ApplyError, Facts};
use crate::policy::access::Permission;
use crate::state::State;

/// A value before the command and after it.
#[derive(Clone)]
struct Replaced<T> {
    before: T,
    after: T,
}

#[derive(Clone, Default)]
pub(super) struct SiteTrace {
    config: Option<Replaced<Arc<Config>>>,
    outages: OrdMap<String, Replaced<Option<Outage>>>,
    remarks: OrdMap<String, Replaced<NodeRemarks>>,
    /// How many jobs lost a node to the command.
    lost_jobs: u64,
    resets_usage: bool,
}

impl SiteTrace {
    pub fn apply(
        &mut self,
        facts: &mut Facts,
        event: &Kind,
        source: EventSource,
    ) -> Result<(), ApplyError> {
        match event {
            _ if source != EventSource::Command => {}
            Kind::Configured(_) | Kind::PartitionUpdated(_) => {
                let before = facts.shared_config();
                facts.apply(event)?;
                self.config = Some(Replaced { before, after: facts.shared_config() });
                return Ok(());
            }
            Kind::NodeChanged(it) => {
                let earlier = self.outages.get(&it.node).map(|known| known.before.clone());
                let before = earlier.unwrap_or_else(|| facts.outage(&it.node).cloned());
                self.outages.insert(it.node.clone(), Replaced { before, after: it.outage.clone() });
            }
            Kind::NodeRemarked(it) => {
                let before = facts.node_remarks(&it.node);
                self.remarks.insert(it.node.clone(), Replaced { before, after: it.clone() });
            }
            Kind::JobEnded(_) => self.lost_jobs += 1,
            Kind::Stopping(it) => {
                self.lost_jobs += u64::from(it.unit.is_some_and(|it| it.step.is_none()))
            }
            Kind::UsageDecayed(_) => self.resets_usage = true,
            _ => {}
        }
        facts.apply(event).map(drop)
    }

    pub fn note_losses(&self, report: &mut UndoReport) {
        if self.lost_jobs > 0 {
            let jobs = counted(self.lost_jobs, "job");
            report.note(format!("the work of {jobs} on the nodes that were set down"));
        }
        if self.resets_usage {
            report.note("the usage that was reset");
        }
        if self.config.is_some() {
            report
                .note("the files on disk, which the next `muster config apply` reads as they are");
        }
    }

    pub fn reverse(
        &self,
        context: CommandContext,
        trace: &ChangeTrace,
        is_at_console: bool,
    ) -> Result<Reversal, Refusal> {
        let state = context.state;
        let needed = match &self.config {
            None => Permission::UpdateNodes,
            Some(it) if unamendable(&it.before) == unamendable(&it.after) => Permission::Amend,
            Some(_) => Permission::Configure,
        };
        if !context.may(needed) {
            return Err(refuse(Code::AccessDenied));
        } else if needed.needs_console() && !is_at_console {
            let detail = "this host is neither a controller nor a console";
            return Err(refuse_with(Code::AccessDenied, detail));
        }
        trace.refuse_if_undone()?;
        let mut reversal =
            Reversal { undone: trace.undone(), events: Vec::new(), lines: Vec::new() };
        if let Some(replaced) = &self.config {
            let restored = revert_config(replaced, state.config())?;
            let differences = config::differences(state.config(), &restored);
            reversal.lines.extend(differences.iter().map(|line| format!("configure {line}")));
            reversal.events = configure_as(state, restored)?;
            if reversal.lines.is_empty() && !reversal.events.is_empty() {
                reversal.lines.push("restore the earlier configuration".into());
            }
        }
        self.revert_nodes(state, &mut reversal)?;
        if reversal.events.is_empty() {
            return Err(refuse_undo(format!("#{} is already changed back", trace.change.index)));
        }
        Ok(reversal)
    }

    fn revert_nodes(&self, state: &State, reversal: &mut Reversal) -> Result<(), Refusal> {
        let mut by_step = BTreeMap::<String, Vec<&String>>::new();
        for (node, Replaced { before, after }) in &self.outages {
            let now = state.outage(node).cloned();
            let outage = revert(before, after, &now, || format!("the state of node {node}"))?;
            // Only a node that is heard from again ends its silence, so a silence that is over
            // must not come back. The leader notices one that is not.
            let outage = match outage.clone() {
                Some(old) if old.silent && !now.as_ref().is_some_and(|it| it.silent) => {
                    old.drained.then_some(Outage { down: false, silent: false, ..old })
                }
                outage => outage,
            };
            if outage == now {
                continue;
            }
            let is_down = |outage: &Option<Outage>| outage.as_ref().is_some_and(|it| it.down);
            if is_down(&outage) && !is_down(&now) && state.jobs_on(node).next().is_some() {
                return Err(refuse_undo(format!("node {node} was down, and now has jobs")));
            }
            let step = match &outage {
                None => "return to service".to_owned(),
                Some(it) if it.down => format!("set down as before ({:?})", it.reason),
                Some(it) => format!("drain as before ({:?})", it.reason),
            };
            by_step.entry(step).or_default().push(node);
            reversal.events.push(node_changed(node, outage));
        }
        for (node, Replaced { before, after }) in &self.remarks {
            let now = state.node_remarks(node);
            let restored = revert(before, after, &now, || format!("the comment of node {node}"))?;
            if *restored != now {
                by_step.entry("restore the comment and the extra".into()).or_default().push(node);
                reversal.events.push(Kind::NodeRemarked(restored.clone()));
            }
        }
        let line =
            |(step, nodes): (String, Vec<&String>)| format!("{}: {step}", hostlist::fold(nodes));
        reversal.lines.extend(by_step.into_iter().map(line));
        Ok(())
    }
}

/// The value that something gets back. It is a conflict if the command changed it, and it has been
/// given a third value since.
pub(super) fn revert<'a, T: PartialEq>(
    before: &'a T,
    after: &T,
    now: &'a T,
    name: impl FnOnce() -> String,
) -> Result<&'a T, Refusal> {
    if before == after {
        Ok(now)
    } else if now == after || now == before {
        Ok(before)
    } else {
        Err(refuse_undo(format!("{} has been changed since", name())))
    }
}

fn revert_config(replaced: &Replaced<Arc<Config>>, now: &Config) -> Result<Config, Refusal> {
    let versions = [&*replaced.before, &*replaced.after, now];
    if replaced.before.cluster_name.is_empty() {
        return Err(refuse_undo("the cluster had no earlier configuration"));
    }
    let [before, after, now] =
        versions.map(|it| Config { nodes: Vec::new(), partitions: Vec::new(), ..it.clone() });
    let settings = revert(&before, &after, &now, || "the configuration".into())?;
    Ok(Config {
        nodes: revert_list(versions.map(|it| &it.nodes[..]), "node", |it| &it.name)?,
        partitions: revert_list(versions.map(|it| &it.partitions[..]), "partition", |it| &it.name)?,
        ..settings.clone()
    })
}

/// Reverts each record by its name. The records come in their earlier order, and then the newer ones.
fn revert_list<T: Clone + PartialEq>(
    versions: [&[T]; 3],
    noun: &str,
    name_of: fn(&T) -> &String,
) -> Result<Vec<T>, Refusal> {
    let by_name = versions.map(|list| BTreeMap::from_iter(list.iter().map(|it| (name_of(it), it))));
    let mut seen = BTreeSet::new();
    let mut reverted = Vec::new();
    for name in [versions[0], versions[2]].into_iter().flatten().map(name_of) {
        if seen.insert(name) {
            let [before, after, now] = by_name.each_ref().map(|it| it.get(name).copied());
            reverted.extend(revert(&before, &after, &now, || format!("{noun} {name}"))?.cloned());
        }
    }
    Ok(reverted)
}

/// The events that give the cluster this configuration. An update of partitions is logged as that,
/// since it files fewer jobs again.
fn configure_as(state: &State, config: Config) -> Result<Vec<Kind>, Refusal> {
    let now = state.config();
    let lacks_qos = |name: &String| !name.is_empty() && !state.directory().qos.contains_key(name);
    let changed =
        Vec::from_iter(config.partitions.iter().filter(|it| !now.partitions.contains(it)));
    if let Some(partition) = changed.iter().find(|it| lacks_qos(&it.qos)) {
        return Err(refuse_undo(format!("there is no QOS {} any longer", partition.qos)));
    }
    let updates = Vec::from_iter(changed.into_iter().cloned().map(Kind::PartitionUpdated));
    let names =
        |config: &Config| Vec::from_iter(config.partitions.iter().map(|it| it.name.clone()));
    let only_updates = names(now) == names(&config)
        && *now == Config { partitions: now.partitions.clone(), ..config.clone() };
    let power = wishes::declare(state, &config);
    let whole = configure::replace(state, config)?.events;
    Ok(if only_updates { updates } else { whole.into_iter().chain(power).collect() })
}

/// What is left of a configuration without all that `scontrol` can create, update or delete.
fn unamendable(config: &Config) -> Config {
    let node = |node: &NodeConfig| NodeConfig {
        features: Vec::new(),
        available_features: Vec::new(),
        gpus: Vec::new(),
        resources: Vec::new(),
        weight: 0,
        address: String::new(),
        hostname: String::new(),
        shards: Vec::new(),
        ..node.clone()
    };
    let power = PowerSaving {
        kept_nodes: Vec::new(),
        kept_partitions: Vec::new(),
        kept_states: Vec::new(),
        ..config.power.clone().unwrap_or_default()
    };
    Config {
        nodes: config.nodes.iter().filter(|it| !it.is_dynamic).map(node).collect(),
        partitions: Vec::new(),
        power: Some(power),
        ..config.clone()
    }
}
