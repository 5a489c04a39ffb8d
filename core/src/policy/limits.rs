//! Limits on associations and QOS. Each kind of limit is one row of a table, which says whose jobs
//! it counts and what it measures.
//!
//! As in Slurm, the first source that sets a limit decides: the partition's QOS, the job's QOS,
//! then the job's association and each association above it. Only a `Grp` limit holds at every
//! association that sets it.

use std::collections::BTreeSet;

use muster_proto::v1::limit::Kind;
use muster_proto::v1::qos::Flag;
use muster_proto::v1::{Association, JobSpec, Limit, PartitionConfig, Qos};
use muster_slurm::associations::has_flag;
use muster_slurm::tres::{MILLION, MINUTE_MS};
use muster_slurm::units::{Minutes, Uid};

use super::billing::JobBill;
use crate::facts::Payer;
use crate::index::{LimitScope, NodePosition, ScopeTres, TresInUse};
use crate::state::State;

const NODE: &str = "node";

#[derive(Clone, Copy, PartialEq)]
enum LimitGroup {
    Group,
    User,
    Account,
    Job,
}

#[derive(Clone, Copy, PartialEq)]
enum LimitMeasure {
    Submitted,
    /// Pending jobs that gain priority by their age. Such a limit holds up no job.
    Accruing,
    Running,
    PerNode,
    Least,
    /// The job's TRES times its time limit.
    Minutes,
    /// What running jobs may yet be charged, if each reaches its time limit.
    Committed,
    /// `Committed` plus what has been charged. Without `AccountingStorageEnforce=safe`, only what
    /// has been charged.
    Charged,
}

/// The kind, whose jobs it counts, what it measures, its pending reason for CPUs or jobs, and the
/// pattern of its reason for any other TRES.
type LimitRow = (Kind, LimitGroup, LimitMeasure, &'static str, &'static str);

/// The limits, in the order in which they are checked.
const TABLE: &[LimitRow] = &[
    (Kind::MaxWall, LimitGroup::Job, LimitMeasure::Minutes, "MaxWallDurationPerJobLimit", ""),
    (Kind::MaxTres, LimitGroup::Job, LimitMeasure::Running, "MaxCpuPerJobLimit", "Max*PerJob"),
    (
        Kind::MaxTresMins,
        LimitGroup::Job,
        LimitMeasure::Minutes,
        "MaxCpuMinutesPerJobLimit",
        "Max*MinutesPerJob",
    ),
    (Kind::MaxTresPerNode, LimitGroup::Job, LimitMeasure::PerNode, "MaxCpuPerNode", "Max*PerNode"),
    (Kind::MinTres, LimitGroup::Job, LimitMeasure::Least, "MinCpuNotSatisfied", "Min*"),
    (Kind::GrpSubmitJobs, LimitGroup::Group, LimitMeasure::Submitted, "GrpSubmitJobsLimit", ""),
    (
        Kind::MaxSubmitJobsPerAccount,
        LimitGroup::Account,
        LimitMeasure::Submitted,
        "MaxSubmitJobsPerAccount",
        "",
    ),
    (Kind::MaxSubmitJobs, LimitGroup::User, LimitMeasure::Submitted, "MaxSubmitJobLimit", ""),
    (Kind::GrpJobs, LimitGroup::Group, LimitMeasure::Running, "GrpJobsLimit", ""),
    (Kind::GrpWall, LimitGroup::Group, LimitMeasure::Charged, "GrpWallLimit", ""),
    (Kind::MaxJobsPerAccount, LimitGroup::Account, LimitMeasure::Running, "MaxJobsPerAccount", ""),
    (Kind::MaxJobs, LimitGroup::User, LimitMeasure::Running, "MaxJobsLimit", ""),
    (
        Kind::GrpTresMins,
        LimitGroup::Group,
        LimitMeasure::Charged,
        "GrpCPUMinutesLimit",
        "Grp*Minutes",
    ),
    (Kind::GrpTres, LimitGroup::Group, LimitMeasure::Running, "GrpCpuLimit", "Grp*"),
    (
        Kind::GrpTresRunMins,
        LimitGroup::Group,
        LimitMeasure::Committed,
        "GrpCPURunMinutesLimit",
        "Grp*RunMinutes",
    ),
    (
        Kind::MaxTresPerAccount,
        LimitGroup::Account,
        LimitMeasure::Running,
        "MaxCpuPerAccount",
        "Max*PerAccount",
    ),
    (
        Kind::MaxTresPerUser,
        LimitGroup::User,
        LimitMeasure::Running,
        "MaxCpuPerUserLimit",
        "Max*PerUser",
    ),
    (
        Kind::MaxTresRunMinsPerAccount,
        LimitGroup::Account,
        LimitMeasure::Committed,
        "MaxCpuRunMinsPerAccount",
        "Max*RunMinsPerAccount",
    ),
    (
        Kind::MaxTresRunMinsPerUser,
        LimitGroup::User,
        LimitMeasure::Committed,
        "MaxCpuRunMinsPerUser",
        "Max*RunMinsPerUser",
    ),
    (Kind::GrpJobsAccrue, LimitGroup::Group, LimitMeasure::Accruing, "", ""),
    (Kind::MaxJobsAccruePerAccount, LimitGroup::Account, LimitMeasure::Accruing, "", ""),
    (Kind::MaxJobsAccrue, LimitGroup::User, LimitMeasure::Accruing, "", ""),
];

/// The pending reasons where Slurm's name departs from the pattern.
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
pub enum LimitSource<'a> {
    Qos(&'a Qos),
    Association(&'a Association),
}

/// A limit that holds for a job.
#[derive(Clone, Copy)]
pub struct LimitRule<'a> {
    row: &'static LimitRow,
    pub limit: &'a Limit,
    pub source: LimitSource<'a>,
}

/// A limit that a job would break, with the amounts of the job and of other jobs in the limit's own
/// unit. If a budget is judged by past use alone, the job's amount is 0.
#[derive(Clone, Copy)]
pub struct LimitExcess<'a> {
    pub rule: LimitRule<'a>,
    pub own: u128,
    pub others: u128,
}

impl LimitRule<'_> {
    /// The scope whose jobs the limit counts together. `None` if the limit applies to each job
    /// alone.
    pub fn scope(&self, owner: Uid, spec: &JobSpec) -> Option<LimitScope> {
        Some(match (self.source, self.row.1) {
            (_, LimitGroup::Job) => return None,
            (LimitSource::Association(it), LimitGroup::Group) => LimitScope::Association(it.id),
            (LimitSource::Association(_), _) => LimitScope::Association(spec.association),
            (LimitSource::Qos(qos), LimitGroup::Group) => LimitScope::Qos(qos.name.as_str().into()),
            (LimitSource::Qos(qos), LimitGroup::User) => {
                LimitScope::QosUser(qos.name.as_str().into(), owner)
            }
            (LimitSource::Qos(qos), LimitGroup::Account) => {
                LimitScope::QosAccount(qos.name.as_str().into(), spec.account.as_str().into())
            }
        })
    }

    /// The limit as `sacctmgr` takes it, such as `GrpTRES=cpu=4`.
    pub fn setting(&self) -> String {
        let name = format!("{:?}", self.row.0).replace("Tres", "TRES");
        let is_per_user =
            matches!((self.source, self.row.1), (LimitSource::Qos(_), LimitGroup::User));
        let suffix = if is_per_user && !name.ends_with("User") { "PerUser" } else { "" };
        match &*self.limit.tres {
            "" => format!("{name}{suffix}={}", self.limit.value),
            tres => format!("{name}{suffix}={tres}={}", self.limit.value),
        }
    }

    pub fn reason(&self) -> String {
        let &(_, over, _, for_cpus, pattern) = self.row;
        let (prefix, memory) = match self.source {
            LimitSource::Qos(_) if pattern.contains("RunMinsPer") => ("", "Memory"),
            LimitSource::Qos(_) if over == LimitGroup::Account => ("", "Memory"),
            LimitSource::Qos(_) => ("QOS", "Memory"),
            LimitSource::Association(_) => ("Assoc", "Mem"),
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
pub struct JobLimits<'a> {
    state: &'a State,
    owner: Uid,
    spec: &'a JobSpec,
    rules: Vec<LimitRule<'a>>,
    denies: bool,
}

impl<'a> JobLimits<'a> {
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
        let sources = qos.into_iter().flatten().map(|qos| (LimitSource::Qos(qos), &qos.limits));
        let mut decided = BTreeSet::new();
        for (source, set) in
            sources.chain(lineage.map(|it| (LimitSource::Association(it), &it.limits)))
        {
            for limit in set {
                let Some(row) = TABLE.iter().find(|row| row.0 == limit.kind()) else { continue };
                let key = (row.0, &limit.tres);
                let is_shared =
                    matches!((source, row.1), (LimitSource::Association(_), LimitGroup::Group));
                if if is_shared { !decided.contains(&key) } else { decided.insert(key) } {
                    limits.rules.push(LimitRule { row, limit, source });
                }
            }
        }
        limits.rules.sort_by_key(|rule| TABLE.iter().position(|row| row.0 == rule.row.0));
        limits
    }

    pub fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    /// The scopes in which other jobs count against these limits.
    pub fn scopes(&self) -> impl Iterator<Item = LimitScope> {
        self.rules.iter().filter_map(|rule| rule.scope(self.owner, self.spec))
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
    pub fn budgets(&self) -> impl Iterator<Item = LimitRule<'a>> {
        self.rules.iter().copied().filter(|rule| rule.row.2 == LimitMeasure::Charged)
    }

    /// Each scope with a limit on its accruing jobs, and that limit.
    pub fn accrual_limits(&self) -> impl Iterator<Item = (LimitScope, u64)> {
        let rules = self.rules.iter().filter(|rule| rule.row.2 == LimitMeasure::Accruing);
        rules.filter_map(|rule| Some((rule.scope(self.owner, self.spec)?, rule.limit.value)))
    }

    /// The limit's value for this job, whose QOS may have a `LimitFactor`.
    fn value(&self, rule: &LimitRule) -> u128 {
        let is_scaled = matches!(rule.source, LimitSource::Association(_))
            && matches!(rule.row.0, Kind::GrpTres | Kind::MaxTres);
        let factor = self.own_qos().filter(|_| is_scaled).and_then(|it| it.limit_factor_millionths);
        u128::from(rule.limit.value) * factor.map_or(MILLION, u128::from) / MILLION
    }

    fn own_qos(&self) -> Option<&'a Qos> {
        self.state.directory().qos.get(&self.spec.qos)
    }

    /// Whether all of a budget has been charged.
    pub fn is_spent(&self, budget: LimitRule) -> bool {
        let charged = self.charged(budget.source, &budget.limit.tres);
        charged >= u128::from(budget.limit.value) * MILLION * MINUTE_MS
    }

    /// The limit that refuses the submission of `tasks` more tasks. That is a limit on submitted
    /// jobs or, with `DenyOnLimit`, a limit that the job would break by itself.
    pub fn refusal(&self, bill: &JobBill, time: Minutes, tasks: u64) -> Option<LimitRule<'a>> {
        self.rules.iter().copied().find(|rule| match rule.row.2 {
            LimitMeasure::Submitted => {
                let held =
                    self.held(rule, self.state.tres_in_use()).map_or(0, |held| held.submitted);
                tasks > 0 && held + tasks > rule.limit.value
            }
            _ => {
                self.denies
                    && rule.row.2 != LimitMeasure::Charged
                    && self.excess(*rule, bill, time, None).is_some()
            }
        })
    }

    /// The limit that the job would break if it started now and ran for `time`. If `tres_in_use` is
    /// `None`, the job is judged as if no other job ran or ever had.
    pub fn breach(
        &self,
        bill: &JobBill,
        time: Minutes,
        tres_in_use: Option<&TresInUse>,
    ) -> Option<LimitExcess<'a>> {
        self.rules.iter().find_map(|rule| self.excess(*rule, bill, time, tres_in_use))
    }

    /// A limit on a TRES never holds up a job that takes none of that TRES.
    fn excess(
        &self,
        rule: LimitRule<'a>,
        bill: &JobBill,
        time: Minutes,
        tres_in_use: Option<&TresInUse>,
    ) -> Option<LimitExcess<'a>> {
        let tres = &*rule.limit.tres;
        let value = self.value(&rule);
        let own = bill.tres.get(tres);
        let held = tres_in_use.and_then(|tres_in_use| self.held(&rule, tres_in_use));
        let now = self.state.now();
        let minutes = u128::from(time.0);
        let charged = || tres_in_use.map_or(0, |_| self.charged(rule.source, tres));
        let over_time = |charged: u128| {
            let is_safe = self.own_qos().is_some_and(|qos| has_flag(qos, Flag::UsageFactorSafe));
            let rate = bill.rate().get(tres);
            let rate = if is_safe { rate } else { rate.min(bill.plain_rate().get(tres)) };
            let own = rate.saturating_mul(minutes * MINUTE_MS);
            let committed = held.map_or(0, |held| held.committed(now).get(tres));
            (own, charged.saturating_add(committed), MILLION * MINUTE_MS)
        };
        let (own, others, unit) = match rule.row.2 {
            LimitMeasure::Submitted | LimitMeasure::Accruing => return None,
            LimitMeasure::Least => {
                return (own < value).then_some(LimitExcess { rule, own, others: 0 });
            }
            // A node counts once, however many jobs share it. A job that is not yet placed may
            // share any of the nodes.
            LimitMeasure::Running
                if tres == NODE
                    && let Some(ScopeTres { nodes, .. }) = held =>
            {
                let shared = match &bill.nodes[..] {
                    [] => nodes.len(),
                    placed => placed.iter().filter(|node| nodes.contains_key(*node)).count(),
                };
                (own.saturating_sub(shared as u128), nodes.len() as u128, 1)
            }
            LimitMeasure::Running => (own, held.map_or(0, |held| held.running.get(tres)), 1),
            LimitMeasure::PerNode => (bill.per_node.get(tres), 0, 1),
            LimitMeasure::Minutes => (own * minutes, 0, 1),
            LimitMeasure::Committed => over_time(0),
            LimitMeasure::Charged if self.state.config().judges_by_use => {
                let used = charged() / (MILLION * MINUTE_MS);
                return (own > 0 && used >= value).then_some(LimitExcess {
                    rule,
                    own: 0,
                    others: used,
                });
            }
            LimitMeasure::Charged => over_time(charged()),
        };
        (own > 0 && own.saturating_add(others) > value * unit).then(|| LimitExcess {
            rule,
            own: own.div_ceil(unit),
            others: others.div_ceil(unit),
        })
    }

    /// The nodes that already count towards a limit on a group's nodes. `None` for any other limit.
    pub fn nodes_held(
        &self,
        rule: &LimitRule,
        tres_in_use: &TresInUse,
    ) -> Option<BTreeSet<NodePosition>> {
        let is_on_nodes = rule.row.2 == LimitMeasure::Running && rule.limit.tres == NODE;
        Some(self.held(rule, tres_in_use).filter(|_| is_on_nodes)?.nodes.keys().copied().collect())
    }

    fn held<'h>(&self, rule: &LimitRule, tres_in_use: &'h TresInUse) -> Option<&'h ScopeTres> {
        tres_in_use.get(&rule.scope(self.owner, self.spec)?)
    }

    fn charged(&self, source: LimitSource, tres: &str) -> u128 {
        let payers = match source {
            LimitSource::Qos(qos) => vec![Payer::Qos(qos.name.clone())],
            LimitSource::Association(it) => {
                self.state.directory().subtree(it.id).into_iter().map(Payer::Association).collect()
            }
        };
        payers.iter().map(|payer| self.state.meters().used(payer, self.state.now()).get(tres)).sum()
    }
}
