//! Limits on associations and QOS. Each kind is one row of a table: whose jobs it counts, and what of them.
//!
//! As in Slurm, the first to set a limit decides: the partition's QOS, the job's QOS, and then its
//! association and each above it. Only a limit on a group holds at every association that sets it.

use std::collections::BTreeSet;

use muster_proto::v1::limit::Kind;
use muster_proto::v1::qos::Flag;
use muster_proto::v1::{Association, JobSpec, Limit, PartitionConfig, Qos};
use muster_slurm::directory::has_flag;
use muster_slurm::tres::{MILLION, MINUTE_MS};
use muster_slurm::units::{Minutes, Uid};

use super::billing::Bill;
use crate::state::{Held, Holdings, NodeIndex, Payer, Scope, State};

const NODE: &str = "node";

#[derive(Clone, Copy, PartialEq)]
enum Over {
    Group,
    User,
    Account,
    Job,
}

#[derive(Clone, Copy, PartialEq)]
enum Measure {
    Submitted,
    Running,
    PerNode,
    Least,
    /// Times the job's limit.
    Minutes,
    /// What running jobs may yet be charged, if each reaches its limit.
    Committed,
    /// That, and what has been charged. Without `AccountingStorageEnforce=safe`, only the latter.
    Charged,
}

/// The kind, what it counts, and its reason: for CPUs or jobs, and then for any other TRES.
type Row = (Kind, Over, Measure, &'static str, &'static str);

/// In the order in which they are tried.
const TABLE: &[Row] = &[
    (Kind::MaxWall, Over::Job, Measure::Minutes, "MaxWallDurationPerJobLimit", ""),
    (Kind::MaxTres, Over::Job, Measure::Running, "MaxCpuPerJobLimit", "Max*PerJob"),
    (
        Kind::MaxTresMins,
        Over::Job,
        Measure::Minutes,
        "MaxCpuMinutesPerJobLimit",
        "Max*MinutesPerJob",
    ),
    (Kind::MaxTresPerNode, Over::Job, Measure::PerNode, "MaxCpuPerNode", "Max*PerNode"),
    (Kind::MinTres, Over::Job, Measure::Least, "MinCpuNotSatisfied", "Min*"),
    (Kind::GrpSubmitJobs, Over::Group, Measure::Submitted, "GrpSubmitJobsLimit", ""),
    (
        Kind::MaxSubmitJobsPerAccount,
        Over::Account,
        Measure::Submitted,
        "MaxSubmitJobsPerAccount",
        "",
    ),
    (Kind::MaxSubmitJobs, Over::User, Measure::Submitted, "MaxSubmitJobLimit", ""),
    (Kind::GrpJobs, Over::Group, Measure::Running, "GrpJobsLimit", ""),
    (Kind::GrpWall, Over::Group, Measure::Charged, "GrpWallLimit", ""),
    (Kind::MaxJobsPerAccount, Over::Account, Measure::Running, "MaxJobsPerAccount", ""),
    (Kind::MaxJobs, Over::User, Measure::Running, "MaxJobsLimit", ""),
    (Kind::GrpTresMins, Over::Group, Measure::Charged, "GrpCPUMinutesLimit", "Grp*Minutes"),
    (Kind::GrpTres, Over::Group, Measure::Running, "GrpCpuLimit", "Grp*"),
    (
        Kind::GrpTresRunMins,
        Over::Group,
        Measure::Committed,
        "GrpCPURunMinutesLimit",
        "Grp*RunMinutes",
    ),
    (
        Kind::MaxTresPerAccount,
        Over::Account,
        Measure::Running,
        "MaxCpuPerAccount",
        "Max*PerAccount",
    ),
    (Kind::MaxTresPerUser, Over::User, Measure::Running, "MaxCpuPerUserLimit", "Max*PerUser"),
];

/// Where Slurm's name departs from the pattern.
const IRREGULAR: &[(&str, &str)] = &[
    ("AssocGrpMem", "AssocGrpMemLimit"),
    ("AssocGrpNode", "AssocGrpNodeLimit"),
    ("AssocMaxNodePerJob", "AssocMaxNodePerJobLimit"),
    ("QOSGrpMemory", "QOSGrpMemLimit"),
    ("QOSGrpNode", "QOSGrpNodeLimit"),
    ("QOSMaxJobsLimit", "QOSMaxJobsPerUserLimit"),
    ("QOSMaxNodePerJob", "QOSMaxNodePerJobLimit"),
    ("QOSMaxNodePerUser", "QOSMaxNodePerUserLimit"),
    ("QOSMaxSubmitJobLimit", "QOSMaxSubmitJobPerUserLimit"),
];

#[derive(Clone, Copy)]
pub enum Source<'a> {
    Qos(&'a Qos),
    Association(&'a Association),
}

/// A limit that holds for a job.
#[derive(Clone, Copy)]
pub struct Rule<'a> {
    row: &'static Row,
    pub limit: &'a Limit,
    pub source: Source<'a>,
}

/// A limit that a job would break, with what the job and others count for in the limit's own unit.
/// Where a budget is judged by use, the job counts for 0.
#[derive(Clone, Copy)]
pub struct Excess<'a> {
    pub rule: Rule<'a>,
    pub own: u128,
    pub others: u128,
}

impl Rule<'_> {
    /// The jobs that it counts together with this one. `None` if it is on each job alone.
    pub fn scope(&self, owner: Uid, spec: &JobSpec) -> Option<Scope> {
        Some(match (self.source, self.row.1) {
            (_, Over::Job) => return None,
            (Source::Association(it), Over::Group) => Scope::Association(it.id),
            (Source::Association(_), _) => Scope::Association(spec.association),
            (Source::Qos(qos), Over::Group) => Scope::Qos(qos.name.clone()),
            (Source::Qos(qos), Over::User) => Scope::QosUser(qos.name.clone(), owner),
            (Source::Qos(qos), Over::Account) => {
                Scope::QosAccount(qos.name.clone(), spec.account.clone())
            }
        })
    }

    /// As `sacctmgr` takes it, such as `GrpTRES=cpu=4`.
    pub fn setting(&self) -> String {
        let name = format!("{:?}", self.row.0).replace("Tres", "TRES");
        let is_per_user = matches!((self.source, self.row.1), (Source::Qos(_), Over::User));
        let suffix = if is_per_user && !name.ends_with("User") { "PerUser" } else { "" };
        match &*self.limit.tres {
            "" => format!("{name}{suffix}={}", self.limit.value),
            tres => format!("{name}{suffix}={tres}={}", self.limit.value),
        }
    }

    pub fn reason(&self) -> String {
        let &(_, over, _, for_cpus, pattern) = self.row;
        let (prefix, memory) = match self.source {
            Source::Qos(_) if over == Over::Account => ("", "Memory"),
            Source::Qos(_) => ("QOS", "Memory"),
            Source::Association(_) => ("Assoc", "Mem"),
        };
        let reason = prefix.to_owned()
            + &match self.limit.tres.split('/').next().unwrap_or_default() {
                "" | "cpu" => for_cpus.to_owned(),
                "mem" => pattern.replace('*', memory),
                "node" => pattern.replace('*', "Node"),
                "billing" => pattern.replace('*', "Billing"),
                "license" => pattern.replace('*', "License"),
                _ => pattern.replace('*', "GRES"),
            };
        IRREGULAR
            .iter()
            .find(|(regular, _)| *regular == reason)
            .map_or(reason, |it| it.1.to_owned())
    }
}

/// The limits on one job in one partition.
pub struct Limits<'a> {
    state: &'a State,
    owner: Uid,
    spec: &'a JobSpec,
    rules: Vec<Rule<'a>>,
    denies: bool,
}

impl<'a> Limits<'a> {
    pub fn new(
        state: &'a State,
        owner: Uid,
        spec: &'a JobSpec,
        partition: &PartitionConfig,
    ) -> Self {
        let mut limits = Self { state, owner, spec, rules: Vec::new(), denies: false };
        if !state.config().enforce_limits {
            return limits;
        }
        let directory = state.directory();
        let mut qos = [&partition.qos, &spec.qos].map(|name| directory.qos.get(name));
        if qos[1].is_some_and(|own| has_flag(own, Flag::OverPartQos)) {
            qos.reverse();
        }
        limits.denies = qos.iter().flatten().any(|qos| has_flag(qos, Flag::DenyOnLimit));
        let lineage = directory
            .association(spec.association)
            .into_iter()
            .flat_map(|it| directory.lineage(it));
        let sources = qos.into_iter().flatten().map(|qos| (Source::Qos(qos), &qos.limits));
        let mut decided = BTreeSet::new();
        for (source, set) in sources.chain(lineage.map(|it| (Source::Association(it), &it.limits)))
        {
            for limit in set {
                let Some(row) = TABLE.iter().find(|row| row.0 == limit.kind()) else { continue };
                let (key, is_shared) = (
                    (row.0, &limit.tres),
                    matches!((source, row.1), (Source::Association(_), Over::Group)),
                );
                if if is_shared { !decided.contains(&key) } else { decided.insert(key) } {
                    limits.rules.push(Rule { row, limit, source });
                }
            }
        }
        limits.rules.sort_by_key(|rule| TABLE.iter().position(|row| row.0 == rule.row.0));
        limits
    }

    pub fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    /// The longest time limit that a job may have.
    pub fn max_wall(&self) -> Minutes {
        self.least_minutes(Kind::MaxWall)
    }

    /// The tightest `GrpWall`.
    pub fn group_wall(&self) -> Minutes {
        self.least_minutes(Kind::GrpWall)
    }

    fn least_minutes(&self, kind: Kind) -> Minutes {
        let rules = self.rules.iter().filter(|rule| rule.row.0 == kind);
        let least = rules.map(|rule| rule.limit.value).min();
        least.and_then(|least| least.try_into().ok()).map_or(Minutes::UNLIMITED, Minutes)
    }

    /// The limits on what has been charged.
    pub fn budgets(&self) -> impl Iterator<Item = Rule<'a>> {
        self.rules.iter().copied().filter(|rule| rule.row.2 == Measure::Charged)
    }

    /// Whether all of a budget has been charged.
    pub fn is_spent(&self, budget: Rule) -> bool {
        let charged = self.charged(budget.source, &budget.limit.tres);
        charged >= u128::from(budget.limit.value) * MILLION * MINUTE_MS
    }

    /// The limit that refuses so many new tasks: one on submissions or, with `DenyOnLimit`, one that the
    /// job would break by itself.
    pub fn refusal(&self, bill: &Bill, time: Minutes, tasks: u64) -> Option<Rule<'a>> {
        self.rules.iter().copied().find(|rule| match rule.row.2 {
            Measure::Submitted => {
                let held = self.held(rule, self.state.holdings()).map_or(0, |held| held.submitted);
                tasks > 0 && held + tasks > rule.limit.value
            }
            _ => {
                self.denies
                    && rule.row.2 != Measure::Charged
                    && self.excess(*rule, bill, time, None).is_some()
            }
        })
    }

    /// The limit that the job would break if it started now, for `time`, beside `holdings`. Without
    /// those it is judged as if no other job ran, or ever had.
    pub fn breach(
        &self,
        bill: &Bill,
        time: Minutes,
        holdings: Option<&Holdings>,
    ) -> Option<Excess<'a>> {
        self.rules.iter().find_map(|rule| self.excess(*rule, bill, time, holdings))
    }

    /// A job that takes none of something is not held up by a limit on it.
    fn excess(
        &self,
        rule: Rule<'a>,
        bill: &Bill,
        time: Minutes,
        holdings: Option<&Holdings>,
    ) -> Option<Excess<'a>> {
        let (tres, value) = (&*rule.limit.tres, u128::from(rule.limit.value));
        let own = bill.tres.get(tres);
        let held = holdings.and_then(|holdings| self.held(&rule, holdings));
        let (now, minutes) = (self.state.now(), u128::from(time.0));
        let charged = || holdings.map_or(0, |_| self.charged(rule.source, tres));
        let over_time = |charged: u128| {
            let own = bill.rate().get(tres).saturating_mul(minutes * MINUTE_MS);
            let committed = held.map_or(0, |held| held.committed(now).get(tres));
            (own, charged.saturating_add(committed), MILLION * MINUTE_MS)
        };
        let (own, others, unit) = match rule.row.2 {
            Measure::Submitted => return None,
            Measure::Least => return (own < value).then_some(Excess { rule, own, others: 0 }),
            // A node counts once, however many jobs share it. One that is not placed may yet share any.
            Measure::Running
                if tres == NODE
                    && let Some(Held { nodes, .. }) = held =>
            {
                let shared = match &bill.nodes[..] {
                    [] => nodes.len(),
                    placed => placed.iter().filter(|node| nodes.contains_key(*node)).count(),
                };
                (own.saturating_sub(shared as u128), nodes.len() as u128, 1)
            }
            Measure::Running => (own, held.map_or(0, |held| held.running.get(tres)), 1),
            Measure::PerNode => (bill.per_node.get(tres), 0, 1),
            Measure::Minutes => (own * minutes, 0, 1),
            Measure::Committed => over_time(0),
            Measure::Charged if self.state.config().judges_by_use => {
                let used = charged() / (MILLION * MINUTE_MS);
                return (own > 0 && used >= value).then_some(Excess { rule, own: 0, others: used });
            }
            Measure::Charged => over_time(charged()),
        };
        (own > 0 && own.saturating_add(others) > value * unit).then(|| Excess {
            rule,
            own: own.div_ceil(unit),
            others: others.div_ceil(unit),
        })
    }

    /// The nodes that count towards a limit already, if it is one on a group's nodes.
    pub fn nodes_held(&self, rule: &Rule, holdings: &Holdings) -> Option<BTreeSet<NodeIndex>> {
        let is_on_nodes = rule.row.2 == Measure::Running && rule.limit.tres == NODE;
        Some(self.held(rule, holdings).filter(|_| is_on_nodes)?.nodes.keys().copied().collect())
    }

    fn held<'h>(&self, rule: &Rule, holdings: &'h Holdings) -> Option<&'h Held> {
        holdings.get(&rule.scope(self.owner, self.spec)?)
    }

    fn charged(&self, source: Source, tres: &str) -> u128 {
        let payers = match source {
            Source::Qos(qos) => vec![Payer::Qos(qos.name.clone())],
            Source::Association(it) => {
                self.state.directory().subtree(it.id).into_iter().map(Payer::Association).collect()
            }
        };
        payers.iter().map(|payer| self.state.meters().used(payer, self.state.now()).get(tres)).sum()
    }
}
