//! The audit's model of limits and preemption. It adds up the running jobs afresh at every start.

use std::collections::BTreeMap;

use muster_proto::v1::edit::Kind as Edit;
use muster_proto::v1::limit::Kind;
use muster_proto::v1::{Association, Edits, JobPreempted, Limit, Qos};

use super::log::{Audit, Story};
use super::queue::LIVE;
use super::{Verdict, require};

/// What the log has put in the directory.
#[derive(Default)]
pub struct Accounts {
    pub revision: u64,
    pub associations: BTreeMap<u32, Association>,
    pub qos: BTreeMap<String, Qos>,
}

impl Accounts {
    pub(super) fn edit(&mut self, edits: &Edits) -> Verdict {
        require!(
            ExactlyOnce,
            edits.revision == self.revision,
            "edits of revision {} are made late",
            edits.revision
        );
        self.revision += 1;
        for edit in edits.edits.iter().flat_map(|edit| &edit.kind) {
            match edit {
                Edit::Association(it) => _ = self.associations.insert(it.id, it.clone()),
                Edit::RemoveAssociation(id) => _ = self.associations.remove(id),
                Edit::Qos(it) => _ = self.qos.insert(it.name.clone(), it.clone()),
                Edit::RemoveQos(name) => _ = self.qos.remove(name),
                _ => {}
            }
        }
        Ok(())
    }

    fn lineage(&self, id: u32) -> impl Iterator<Item = &Association> {
        std::iter::successors(self.associations.get(&id), |below| {
            let above = if below.user.is_empty() { &below.parent } else { &below.account };
            self.associations.values().find(|it| it.account == *above && it.user.is_empty())
        })
    }
}

/// How much of a TRES a running job has. The empty name counts jobs.
fn amount(story: &Story, tres: &str) -> Option<u64> {
    let shares = story.last().allocation.iter().flat_map(|allocation| &allocation.shares);
    Some(match tres {
        "" => 1,
        "cpu" => shares.map(|share| share.cpus.len() as u64).sum(),
        "mem" => shares.map(|share| share.memory_mib).sum(),
        "gres/gpu" => shares.map(|share| share.gpus.len() as u64).sum(),
        _ => return None,
    })
}

impl Audit {
    /// For a job that has just started. Only limits on running jobs are modelled, and no partition's QOS.
    pub(super) fn check_limits(&self, id: u64) -> Verdict {
        let (story, accounts) = (&self.jobs[&id], &self.accounts);
        if !self.config.enforce_limits {
            return Ok(());
        }
        let holds = |limit: &Limit, counts: &dyn Fn(&Story) -> bool| {
            let running =
                self.jobs.values().filter(|it| LIVE[1..].contains(&it.state()) && counts(it));
            let sum: u64 = running.filter_map(|it| amount(it, &limit.tres)).sum();
            let takes_none = amount(story, &limit.tres).is_none_or(|own| own == 0);
            require!(
                Limits,
                takes_none || sum <= limit.value,
                "job {id} starts, and makes {sum} of {limit:?}"
            );
            Ok(())
        };
        let of_qos = accounts.qos.get(&story.spec.qos).map_or(&[][..], |qos| &qos.limits);
        for limit in of_qos {
            let has_qos = |it: &Story| it.spec.qos == story.spec.qos;
            match limit.kind() {
                Kind::GrpJobs | Kind::GrpTres => holds(limit, &has_qos)?,
                Kind::MaxJobs | Kind::MaxTresPerUser => {
                    holds(limit, &|it| has_qos(it) && it.owner == story.owner)?
                }
                _ => {}
            }
        }
        let mut decided = Vec::from_iter(of_qos.iter().map(|limit| (limit.kind, &limit.tres)));
        for above in accounts.lineage(story.spec.association) {
            for limit in &above.limits {
                let is_below =
                    |it: &Story| accounts.lineage(it.spec.association).any(|it| it.id == above.id);
                match limit.kind() {
                    _ if decided.contains(&(limit.kind, &limit.tres)) => {}
                    Kind::GrpJobs | Kind::GrpTres => holds(limit, &is_below)?,
                    Kind::MaxJobs => {
                        decided.push((limit.kind, &limit.tres));
                        holds(limit, &|it| it.spec.association == story.spec.association)?;
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    /// A job makes way once, and only for a waiting one of a higher tier, or of a QOS that lists its own.
    pub(super) fn preempt(&mut self, preempted: &JobPreempted) -> Verdict {
        let (job, by) = (preempted.attempt.unwrap_or_default().job, preempted.by);
        let attempt = self.attempt(preempted.attempt, &LIVE[1..3], "is preempted")?;
        let is_first = attempt.grace_end_ms.replace(preempted.grace_end_ms).is_none();
        let own = attempt.allocation.clone().unwrap_or_default().partition;
        let tier = |name: &String| {
            self.config.partitions.iter().find(|it| it.name == *name).map(|it| it.priority_tier)
        };
        let outranks = |other: &Story| {
            let lists = self
                .accounts
                .qos
                .get(&other.spec.qos)
                .is_some_and(|it| it.preempt.contains(&self.jobs[&job].spec.qos));
            other.state() == LIVE[0]
                && (lists || other.spec.partitions.iter().any(|it| tier(it) > tier(&own)))
        };
        let is_due =
            self.families.get(&by).is_some_and(|ids| ids.iter().any(|id| outranks(&self.jobs[id])));
        require!(Order, is_first && is_due, "job {job} makes way for job {by}");
        Ok(())
    }
}
